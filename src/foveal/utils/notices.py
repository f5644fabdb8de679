"""Warnings about what requests contain, which every request would otherwise repeat."""

import logging

logger = logging.getLogger("foveal")

MAX_NOTICES = 100  # Clients choose the subjects, and must not fill the log or the memory.
_given: set[tuple[str, str]] = set()


def warn_once(message: str, subject: str) -> None:
    """`message` has `%a` in the place of the subject, which keeps a client's text on one line."""
    notice = message, subject[:80]
    if notice not in _given and len(_given) < MAX_NOTICES:
        _given.add(notice)
        logger.warning(*notice)
