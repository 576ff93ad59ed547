"""Taking this machine's folders out of text that gets shared."""

import os
import re
from dataclasses import fields, is_dataclass, replace
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any, TypeVar

_Value = TypeVar("_Value")

# Where an absolute path can start. TensorFlow's devices look like one, but for the colon in /job:worker.
_ROOT = re.compile(r"""(?<![^\s'"`(\[{<>=,;:])(?:file://|\w+:///(?=/))?(/(?=[^\s/:]+/)|[A-Za-z]:\\)""")
_FILE_NAME = re.compile(r"""[^\s/\\'"]*\.\w""")
_QUOTED_FOLDERS = re.compile(r"""[^'"\n]*/(?=[^'"\n/]*['"])""")
_FOLDER = re.compile(r"""[^\s/\\:'"`<>,;]+[/\\]+""")
# The folders of a `file:line` may be another machine's, and hold spaces.
_SOURCE_FOLDERS = re.compile(r"""(?:[^/\\:'"`\n]+[/\\](?=\S))+(?=[^/\\:'"`\n]+\.\w+:\d)""")
_NAME_LENGTH_MAX = 255


def shown_path(path: PurePath, start: Path | None) -> str:
    """Relative to `start` if it lies under that, and otherwise its name."""
    if not path.is_absolute():
        return str(path)
    return str(path.relative_to(start)) if start and path.is_relative_to(start) else path.name


def without_folders(value: _Value, start: Path | None = None) -> _Value:
    """A text, or a report with all its texts, in which each absolute path is as `shown_path` gives it."""
    own: Any = value
    if isinstance(value, str):
        own = _in_text(value, start)
    elif type(value) is tuple:
        own = tuple(without_folders(each, start) for each in own)
    elif is_dataclass(value) and not isinstance(value, type):
        parts = {each.name: getattr(value, each.name) for each in fields(value) if each.compare}
        own = replace(value, **{name: without_folders(part, start) for name, part in parts.items()})
    return value if isinstance(value, str) and own == value else own


def _in_text(text: str, start: Path | None) -> str:
    pieces, position = [], 0
    while root := _ROOT.search(text, position):
        end = _end_of_folders(text, root.start(1), root.end())
        if not _is_a_path(text, root, end):
            pieces.append(text[position:end])
            position = end
            continue
        if text[root.start() - 1 : root.start()] in ("'", '"') and (quoted := _QUOTED_FOLDERS.match(text, end)):
            end = quoted.end()
        folder = (Path if root[1] == "/" else PureWindowsPath)(text[root.start(1) : end])
        is_inside = start is not None and folder.is_relative_to(start) and folder != start
        pieces += [text[position : root.start()], f"{shown_path(folder, start)}{os.sep}" * is_inside]
        position = end
    return "".join([*pieces, text[position:]])


def _is_a_path(text: str, root: re.Match[str], end: int) -> bool:
    """A weight's name, such as /params/dense/kernel, starts in no folder of this machine and has no suffix."""
    first_folder = text[root.start(1) : text.find("/", root.end())]
    is_named_as_one = root[1] != "/" or _FILE_NAME.match(text, end) or text.endswith("directory: '", 0, root.start())
    return bool(is_named_as_one) or os.path.isdir(first_folder)


def _end_of_folders(text: str, begin: int, position: int) -> int:
    """Prose does not say where a path ends, so a folder has spaces in it only if it exists, or holds a source line."""
    while True:
        slash = text.find("/", position, position + _NAME_LENGTH_MAX + 1)
        if slash >= 0 and os.path.isdir(text[begin:slash]):
            position = slash + 1
        elif folder := _FOLDER.match(text, position) or _SOURCE_FOLDERS.match(text, position):
            position = folder.end()
        else:
            return position
