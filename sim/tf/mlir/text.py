"""From a user's text to its operations.

TensorFlow parses and verifies the text, since only it knows each op's own syntax, and prints it in the generic form.
"""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from tpusim.channels.faults import InputError
from tpusim.support.files import read_bytes
from tpusim.tf import extra
from tpusim.tf.dialect.literals import STRING, parse_number
from tpusim.tf.dialect.operations import Operation
from tpusim.tf.dialect.parser import ParseError, parse_module
from tpusim.tf.mlir.replicas import MAX_REPLICAS

MAX_NESTING = 200  # MLIR's parser recurses, and would end the process.

_BYTECODE = b"ML\xefR"
# A string need not be closed, or each quote of a damaged line would start the search again.
_BRACKET = re.compile(rf"{STRING}?|//[^\n]*|->|(=\s*+)?(\bloc\s*\()|[<>(){{}}\[\]]")
_REPLICAS = re.compile(r'(?s)(?<!")tf_device\.replicate\b.*?(?:[{,]\s*"?n"?\s*=\s*(0x[0-9A-Fa-f]+|\d+)|\Z)')
_DIAGNOSTIC = re.compile(r"^(?:-:(\d+):\d+|\S*): error: (.*)", re.MULTILINE)
_SHOWN_MAX = 400


def read_module(path: Path) -> Operation:
    data = read_bytes(path)
    if data.startswith(_BYTECODE):
        raise InputError(f"{path} is MLIR bytecode. Print it as text first, as `tf-opt` does.")
    try:
        text = data.decode("utf-16" if data.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: The file is not UTF-8 text, so it is no MLIR module.") from None
    if not text.strip():
        raise InputError(f"{path}: The file is empty.")
    if not extra.is_available():
        raise InputError(f"{path} is an MLIR module. To read one, {extra.INSTALL_EXTRA}.")
    module = module_of(text, lambda line: f"{path}:{line}" if line else str(path))
    if len(inner := module.regions[0].operations) > 1 and all(each.name == "builtin.module" for each in inner):
        raise inner[1].error(f"is the second of {len(inner)} modules, as in a log of several passes. Keep one of them")
    return module


def module_of(text: str, source_of: Callable[[int], str]) -> Operation:
    """`source_of` gives the place that messages name for a line of the text. Line 0 is an unknown one."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # MLIR notes an op's line only if the op has no location of its own, and those hold the names of nodes.
    bare = "".join(_without_locations(text, source_of))
    _check_replicas(bare, source_of)
    module = _parsed(bare, source_of)
    if bare != text:
        for operation, located in zip(module.walk(), _parsed(text, source_of).walk(), strict=True):
            operation.label = located.label
    return module


def _without_locations(text: str, source_of: Callable[[int], str]) -> Iterator[str]:
    """The pieces of a text with the same lines. It also checks how deep the brackets go."""
    depth, kept_to = 0, 0
    location: tuple[int, int] | None = None  # Its start, and the depth outside it.
    for found in _BRACKET.finditer(text):
        if found[2] and not found[1] and not location:
            location = found.start(), depth
        if found[2] or (found.end() - found.start() == 1 and found[0] != '"'):
            depth = max(depth + (1 if found[0][-1] in "<({[" else -1), 0)
        if depth > MAX_NESTING:
            place = source_of(text.count("\n", 0, found.start()) + 1)
            raise InputError(f"{place}: Brackets nest deeper than the limit of {MAX_NESTING}.")
        if location and depth == location[1]:
            yield text[kept_to : location[0]] + " " + "\n" * text.count("\n", location[0], found.end())
            kept_to, location = found.end(), None
    yield text[kept_to:]


def _check_replicas(text: str, source_of: Callable[[int], str]) -> None:
    """MLIR's parser makes each replica's results before anything looks at their number."""
    for found in _REPLICAS.finditer(text):
        if found[1] and (len(found[1]) > _SHOWN_MAX or parse_number(found[1], None) > MAX_REPLICAS):
            place = source_of(text.count("\n", 0, found.start()) + 1)
            raise InputError(f"{place}: tf_device.replicate has more replicas than the limit of {MAX_REPLICAS}.")


def _parsed(text: str, source_of: Callable[[int], str]) -> Operation:
    try:
        return parse_module(_generic_form(text, source_of), source_of)
    except ParseError as error:
        raise InputError(f"{source_of(error.line)}: {error}.") from None


def _generic_form(text: str, source_of: Callable[[int], str]) -> str:
    import tensorflow as tf

    # No call returns that form, but one pass writes it to a file.
    with TemporaryDirectory(prefix="tpusim-") as folder:
        file = Path(folder, "generic.mlir")
        snapshot = f'snapshot-op-locations{{filename="{file}" print-op-generic=true print-debuginfo=true}}'
        try:
            tf.mlir.experimental.run_pass_pipeline(text, snapshot)
        except tf.errors.OpError as error:
            found = _DIAGNOSTIC.search(error.message)
            line, problem = (int(found[1] or 0), found[2]) if found else (0, error.message)
            is_at_end = line >= text.rstrip().count("\n") + 1 and text.count("{") > text.count("}")
            hint = " The file may be cut off." if is_at_end else ""
            problem = problem.strip().rstrip(".")[:_SHOWN_MAX]
            raise InputError(f"{source_of(line)}: TensorFlow refuses the module: {problem}.{hint}") from None
        return file.read_text(encoding="utf-8", errors="replace")
