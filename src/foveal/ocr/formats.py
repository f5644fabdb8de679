"""The text of a document in each format. It is valid after every page, with its `ending`."""

import html
import json
from collections.abc import Callable
from typing import NamedTuple

from foveal.ocr.page import Page, sanitized

UNFINISHED = "This document is not finished. The same command resumes it."
HEAD = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src 'self' file: data:; style-src 'unsafe-inline'">
<title>{}</title>
<style>
body {{ max-width: 48rem; margin: 2rem auto; padding: 0 1rem; font: 1rem/1.5 system-ui; }}
section + section {{ border-top: 1px solid #ccc; }}
table {{ border-collapse: collapse; }}
th, td {{ padding: 0.25rem 0.5rem; border: 1px solid #ccc; }}
img {{ max-width: 100%; }}
</style>
"""


class Format(NamedTuple):
    suffix: str
    opening: Callable[[str], str]  # From the source's name.
    page: Callable[[int, Page, str | None], str]  # From its number, its content and any problem.
    between: str
    ending: Callable[[bool], str]  # From whether it is finished.


def _markdown(number: int, page: Page, problem: str | None) -> str:
    warning = problem and f"> **Page {number} is incomplete:** `{problem.replace('`', ' ')}`"
    return "\n\n".join(filter(None, (f"<!-- page {number} -->", warning, page.markdown()))) + "\n"


def _html(number: int, page: Page, problem: str | None) -> str:
    warning = (
        f"<p><strong>Page {number} is incomplete:</strong> {html.escape(problem)}</p>"
        if problem
        else ""
    )
    return f'<section id="page-{number}">{warning}{sanitized(page.html())}</section>\n'


def _json(number: int, page: Page, problem: str | None) -> str:
    return json.dumps(
        {"page": number, "problem": problem, "elements": page.elements()}, ensure_ascii=False
    )


FORMATS = {
    "markdown": Format(
        ".md", lambda _: "", _markdown, "\n", lambda ends: "" if ends else f"\n> **{UNFINISHED}**\n"
    ),
    "html": Format(
        ".html",
        lambda name: HEAD.format(html.escape(name)),
        _html,
        "",
        lambda ends: "" if ends else f"<p><strong>{UNFINISHED}</strong></p>\n",
    ),
    "json": Format(
        ".json",
        lambda name: f'{{"source": {json.dumps(name)}, "pages": [\n',
        _json,
        ",\n",
        lambda ends: f'\n], "is_finished": {json.dumps(ends)}}}\n',
    ),
}
