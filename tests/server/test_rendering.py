"""A model's Markdown as HTML."""

import re
from html import unescape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.ocr.rendering import TAGS, to_html


def text_of(html):
    return unescape(re.sub("<[^>]*>", "", html)).strip()


@pytest.mark.parametrize(
    "text",
    [
        "p <0.05, and vector<int> for <name>",
        "Use the <table> and <b> tags",
        "<script>alert(1)</script><!-- note -->",
        "4*5*6 and (a+b)*(c+d)*e and 2**3**4",
        "It costs $5 or $6, or $1,000-$2,000",
        "Set $HOME and $PATH, or $A/$B",
        "[1]: Smith",
        "[run](javascript:alert(1)) ![own](/metrics) ![](data:image/png;base64,AAAA)",
    ],
)
def test_text_stays_as_typed(text):
    html = to_html(text)
    assert (text_of(html), re.findall(r"<(\w+)", html)) == (text, ["p"])


@pytest.mark.parametrize(
    ("markdown", "part"),
    [
        ("one\ntwo", "one<br>"),
        ("**A**rt, *so* **2**", "<strong>A</strong>rt, <em>so</em> <strong>2</strong>"),
        ("H<sub>2</sub>O<br>ice", "H<sub>2</sub>O<br>ice"),
        ("|a|\n|--:|\n|1|", '<td align="right">1</td>'),
        ("|a|b|\n|-|-|\n|1|2|3|4|", "<td>2 | 3|4</td>"),
        ("> |a|b|\n> |-|-|\n> |1|2 \\| 3|", "<td>2 | 3</td>"),
        ('<table>\n<tr><td colspan="2"><0.05</td>\n</tr></table>', '<td colspan="2">&lt;0.05</td>'),
        ("![cat](https://example.com/a.png)", '<a href="https://example.com/a.png" rel='),
        ("$x^2$", "<msup><mi>x</mi><mn>2</mn></msup>"),
        (r"\(a_1 < b_1\)", "</msub><mo>&lt;</mo><msub>"),
        (r"$$\binom{n}{k}$$", '<mfrac linethickness="0">'),
        ("So:\n\\[\na\n=\n- b\n\\]\nEnd", '<math display="block"><mrow><mi>a</mi><mo>=</mo>'),
        ("1. So:\n   $$\n   a\n   + b\n   $$", "<mi>a</mi><mo>+</mo><mi>b</mi>"),
        (r"See \[1\]", "See [1]"),
        (r"`$x$` costs $5, as does `$y`", "<code>$x$</code> costs $5, as does <code>$y</code>"),
        (r"$\text{<b>}$", "<mtext>&lt;b&gt;</mtext>"),
        (r"$x^1^2$", "<code>x^1^2</code>"),
        (r"$\def\a{\a\a}\a$", r"<code>\def\a{\a\a}\a</code>"),
    ],
)
def test_what_models_write_is_rendered(markdown, part):
    assert part in to_html(markdown)


PIECES = r"""< > </ <img <a <table> </table> <td <b> </b> <script> src=x onerror=x style=x href=x
    " ' ` $ $$ \( \) \[ \] \text{ \href{ \style{ } [ ![ ]( ) javascript:x http://x * | - &lt;"""


@settings(max_examples=150)
@given(st.lists(st.sampled_from([*PIECES.split(), " ", "\n", "\n\n"]), max_size=25).map("".join))
def test_nothing_runs_or_loads(markdown):
    for name, attributes in re.findall(r'<(\w+)((?: [\w-]+="[^"]*")*)>', to_html(markdown)):
        assert name in TAGS.split() and name not in ("img", "script")
        assert not re.search(r' (on\w+|style|src)="| href="(?!http://)', attributes)
