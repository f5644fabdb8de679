"""JSON as clients write it."""

import re

# An escaped backslash and a whole pair are matched too, so that neither is taken for a half.
_ESCAPES = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.I)


def without_half_pairs(text: bytes | bytearray) -> bytes:
    """Puts U+FFFD for each half of a surrogate pair, as a browser does.

    JavaScript and Java leave such a half wherever they cut a string inside an emoji.
    """
    return _ESCAPES.sub(lambda found: rb"\ufffd" if found[1] else found[0], text)
