"""`read_document` and /v1/ocr read a page as the command does."""

import base64
import io
import json

import pytest
from mistralai.client import Mistral
from PIL import Image

from foveal import LLM, InputError, read_document
from support.documents import locked_pdf, pdf_of, printed, save_reader
from support.media_files import data_url
from support.servers import running_server

MARKDOWN = """## Sales

1 < 2 & so on

| Region | Units |
| --- | --- |
| North | 120 |

![Image](img-{}-0.png)"""


@pytest.fixture(scope="module")
def reader(vision_folder, tmp_path_factory):
    return save_reader(vision_folder, tmp_path_factory.mktemp("reader") / "model")


@pytest.fixture(scope="module")
def server(reader):
    with running_server(reader) as server:
        yield server


def body_of(data, **fields):
    return {"document": {"type": "document_url", "document_url": data_url(data)}, **fields}


def test_the_function_yields_pages_in_order(reader, tmp_path):
    (path := tmp_path / "a.pdf").write_bytes(pdf_of(4))
    pages = [*read_document(reader, path, pages="2-", dpi=200, num_threads=1)]
    assert [(page.number, page.markdown, page.problems) for page in pages] == [
        (index + 1, MARKDOWN.format(index), []) for index in (1, 2, 3)
    ]
    assert pages[0].figures["img-1-0.png"].size == (160, 80)

    llm = LLM(reader, num_threads=1)
    [page] = read_document(llm, printed(), prompt="Loop")
    assert "repeat itself" in page.problems[0]
    assert [page.markdown for page in read_document(llm, locked_pdf(), password="tulip")] == [""]
    for document, keywords, message in (
        (locked_pdf(), {}, "needs a password"),
        (locked_pdf(), {"password": "rose"}, "password is wrong"),
        (path, {"pages": [5]}, "a page"),
        (path, {"dtype": "float32"}, "dtype cannot be given"),
    ):
        with pytest.raises(InputError, match=message):
            next(read_document(llm, document, **keywords))


def test_mistral_s_client_reads_a_pdf(server, reader):
    client = Mistral(api_key="none", server_url=server.url)
    body = body_of(pdf_of(3), model=str(reader), pages=[0, 2], include_image_base64=True)
    reply = client.ocr.process(**body)
    assert [(page.index, page.markdown) for page in reply.pages] == [
        (index, MARKDOWN.format(index)) for index in (0, 2)
    ]
    [figure] = reply.pages[1].images
    data = base64.b64decode(figure.image_base64.partition(",")[2])
    assert Image.open(io.BytesIO(data)).width == figure.bottom_right_x - figure.top_left_x
    assert (figure.id, reply.usage_info.pages_processed) == ("img-2-0.png", 2)

    [page] = client.ocr.process(**body | {"pages": [0]}, table_format="html").pages
    assert "[tbl-0-0.html](tbl-0-0.html)" in page.markdown
    assert "<td>North</td>" in page.tables[0].content


def test_a_stream_has_the_pages_of_the_whole_reply(server):
    whole = server.request("/v1/ocr", body := body_of(pdf_of(2)))[2]
    text = server.request("/v1/ocr", body | {"stream": True})[2]
    start, *pages, done = (json.loads(line[6:]) for line in text.splitlines() if "{" in line)
    assert (start["page_count"], done["usage_info"]) == (2, whole["usage_info"])
    assert [event["page"] for event in pages] == whole["pages"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (body_of(locked_pdf()), "needs a password"),
        (body_of(locked_pdf(), password="rose", stream=True), "password is wrong"),
        (body_of(pdf_of(1)[:99]), "cut off"),
        (body_of(pdf_of(1), pages=[1]), "a page"),
        (body_of(pdf_of(1), document_annotation_format={}), "not supported"),
        ({"document": {"type": "file", "file_id": "a"}}, "data URL"),
    ],
)
def test_a_bad_request_is_told_why(server, body, message):
    status, _, reply = server.request("/v1/ocr", body)
    assert status == 400 and message in reply["error"]["message"]
