"""What a host kernel is, and the pieces that the kernels share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from tpusim.channels.faults import RuntimeFault
from tpusim.devices.hlo.types import Array
from tpusim.tf.graph.ir import Node, Shape

Kernel: TypeAlias = Callable[[Node, Sequence[Array]], list[Array]]
ShapeRule: TypeAlias = Callable[[Node, Sequence[Shape]], list[Shape]]

SCALAR = Shape(())
VECTOR = Shape((-1,))


@dataclass(frozen=True)
class HostOp:
    kernel: Kernel
    shapes: ShapeRule


def failure(node: Node, problem: str, remedy: str = "") -> RuntimeFault:
    return RuntimeFault(f"{node.origin} failed on the host: {problem}", remedy=remedy, places=[node.origin])


def string_array(items: Iterable[bytes], shape: tuple[int, ...]) -> Array:
    return np.fromiter(items, object).reshape(shape)


def quoted(text: bytes) -> str:
    return repr(text.decode(errors="replace"))


def like_first_input(node: Node, inputs: Sequence[Shape]) -> list[Shape]:
    return [inputs[0]]
