"""Users' text, made safe to show."""

import html
import re

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """XML admits no control characters, and UTF-8 none of the surrogates that stand for a file name's odd bytes."""
    return _UNPRINTABLE.sub("\ufffd", text)


def escaped(text: object) -> str:
    return html.escape(printable(str(text)))


def shortened(text: str, length: int) -> str:
    """Names differ at their ends, so it is the middle that goes."""
    return text if len(text) <= length else f"{text[: length // 2]}…{text[length // 2 + 1 - length :]}"
