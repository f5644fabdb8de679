"""What one API key can learn of another, and what a web page can reach."""

import pytest

from support.helpers import picture
from support.servers import image_part, running_server, said

CHAT = "/v1/chat/completions"
SECRET = "The cat sat on the mat in the rain. " * 9
ANN, BOB = {"Authorization": "Bearer ann"}, {"x-api-key": "bob"}


@pytest.fixture(scope="module")
def keyed(vision_folder):
    with running_server(vision_folder, "--api-key", "ann", "bob") as server:
        yield server


@pytest.fixture(scope="module")
def open_server(text_folder):
    with running_server(text_folder, "--allowed-hosts", "Proxy.example:8443") as server:
        yield server


@pytest.mark.parametrize("path", [CHAT, "/tokenize"])
def test_an_image_s_uuid_is_one_key_s(keyed, path):
    name = {"uuid": f"passport{path}"}
    sent = {"messages": said([image_part(picture()) | name]), "max_tokens": 1}
    again = sent | {"messages": said([{"type": "image_url", "image_url": None} | name])}
    statuses = [
        keyed.request(path, *asked)[0] for asked in [(sent, ANN), (again, ANN), (again, BOB)]
    ]
    assert statuses == [200, 200, 400]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": said(f"1{SECRET}"), "max_tokens": 1}),
        ("/v1/completions", {"prompt": SECRET, "max_tokens": 1}),
        ("/invocations", {"prompt": f"2{SECRET}", "max_tokens": 1}),
        ("/v1/responses", {"input": f"3{SECRET}", "max_output_tokens": 1}),
        ("/v1/messages", {"messages": said(f"4{SECRET}"), "max_tokens": 1}),
    ],
)
def test_a_cached_prompt_is_one_key_s(keyed, path, body):
    def cached(key, **more):
        usage = keyed.request(path, body | more, key)[2]["usage"]
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
        return details["cached_tokens"] if details else usage["cache_read_input_tokens"]

    assert cached(ANN) == 0 < cached(ANN)
    assert [cached(BOB, cache_salt=salt) for salt in ("", "0", "0:")] == [0, 0, 0]


def test_a_stored_response_is_one_key_s(keyed):
    made = keyed.request("/v1/responses", {"input": "a", "max_output_tokens": 9}, ANN)[2]
    uses = [
        (
            "/v1/responses",
            {"input": "b", "max_output_tokens": 1, "previous_response_id": made["id"]},
        ),
        ("/v1/responses/input_tokens", {"input": [{"id": made["output"][0]["id"]}]}),
        (f"/v1/responses/{made['id']}", None),
    ]
    for key, status in (BOB, 404), (ANN, 200):
        assert [keyed.request(*use, key)[0] for use in uses] == [status] * 3
        assert keyed.request(*uses[-1], key, "DELETE")[0] == status


@pytest.mark.parametrize(
    ("host", "status"),
    [
        *((name, 200) for name in ("localhost:1", "LOCALHOST.", "[::1]:80", "proxy.example")),
        *((name, 200) for name in ("127.0.0.1", "host.docker.internal:8000", "a.localhost")),
        *((name, 403) for name in ("page.example:8000", "localhost.page.example", "", "[")),
        ("127.0.0.1.page.example", 403),
    ],
)
def test_a_server_with_no_key_answers_only_for_its_own_names(open_server, host, status):
    found = open_server.request("/v1/models", headers={"Host": host})
    assert found[0] == status
    assert status == 200 or "--allowed-hosts" in found[2]["error"]["message"]


def test_a_foreign_host_is_refused_by_default_unless_there_is_a_key(text_folder, keyed):
    with running_server(text_folder) as server:
        assert server.request("/", headers={"Host": "page.example"})[0] == 403
    assert keyed.request("/v1/models", headers=ANN | {"Host": "page.example"})[0] == 200
