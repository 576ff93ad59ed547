"""The ops that show tensors to people: StringFormat, the prints and Assert."""

import sys
from collections.abc import Sequence
from types import MappingProxyType

from tpusim.devices.hlo.types import Array, ArrayType
from tpusim.tf.graph.ir import Node
from tpusim.tf.kernels.abbreviation import summarize_ends, summarize_start
from tpusim.tf.kernels.kernel import SCALAR, HostOp, failure, string_array


def print_text(node: Node, inputs: Sequence[Array]) -> None:
    text, stream = printed_text(node, inputs), node.text("output_stream")
    if not stream.startswith("file://"):
        print(text, end="", file=sys.stdout if stream == "stdout" else sys.stderr, flush=True)
        return
    try:
        with open(stream.removeprefix("file://"), "a", encoding="utf-8", newline="") as file:
            file.write(text)
    except OSError as error:
        raise failure(node, f"it cannot append to {stream}: {error.strerror}.") from None


def printed_text(node: Node, inputs: Sequence[Array]) -> str:
    """What a PrintV2 or Print node writes, with its line ending."""
    if node.op == "Print":
        text = node.attrs["message"] + b"".join(_bracketed(node, inputs[1:])) + b"\n"
    elif inputs[0].ndim == 0:
        text = inputs[0].item() + node.attrs["end"]
    else:
        raise failure(node, f"it prints one string, not {ArrayType.of(inputs[0])}.", "format the tensor first.")
    return str(text, errors="replace")


def _bracketed(node: Node, data: Sequence[Array]) -> list[bytes]:
    return [b"[%s]" % summarize_start(array, node.attrs["summarize"]) for array in data]


def string_format(node: Node, inputs: Sequence[Array]) -> list[Array]:
    first, *rest = node.attrs["template"].split(node.attrs["placeholder"])
    if len(rest) != len(inputs):
        raise failure(node, f"its template has {len(rest)} placeholders for {len(inputs)} inputs.", "make them agree.")
    count = node.attrs["summarize"]
    parts = (summarize_ends(array, count) + after for array, after in zip(inputs, rest, strict=True))
    return [string_array([first + b"".join(parts)], ())]


def check_assertion(node: Node, inputs: Sequence[Array]) -> list[Array]:
    condition, *data = inputs
    if condition.ndim != 0:
        raise failure(node, f"its condition is {ArrayType.of(condition)}.", "reduce it to a scalar.")
    if not condition:
        raise failure(node, "assertion failed: " + b" ".join(_bracketed(node, data)).decode(errors="replace"))
    return []


OPS = MappingProxyType(
    {
        "Assert": HostOp(check_assertion, lambda node, inputs: []),
        "StringFormat": HostOp(string_format, lambda node, inputs: [SCALAR]),
    }
)
