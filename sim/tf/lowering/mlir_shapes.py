"""Reads the `host_mlir_module` in which the MLIR bridge records how the host computes an exchange's results.

The bridge writes one function, with one op to a line in MLIR's generic form. Only that much is understood.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from tpusim.devices.builder.ops import BuildError
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Function, Node, Ref, Shape
from tpusim.tf.graph.ops import OpSignature, element_kind, make_node, signature
from tpusim.tf.graph.verify import attrs_problem

_HEADER = re.compile(r"func\.func (?:private )?@host_func\((.*)\{\s*$", re.MULTILINE)
_OP = re.compile(r'(?:(%[\w.$-]+)(?::\d+)? = )?"tf\.(\w+)"\(([^)]*)\)(.*) : \((.*?)\) -> (.*)')
_VALUE = re.compile(r"(%[\w.$-]+)(?:#(\d+))?")
_TYPE = re.compile(r"tensor<(\*x|(?:[\d?]+x)*)(complex<f\d+>|[\w!.]+)")
_ATTR = re.compile(r'(\w+) = ("[^"]*"|dense<.*?> : tensor<[^>]*>|\[[^\]]*\]|[^,} ]+)')
_DTYPES = {
    "f16": DType.HALF,
    "bf16": DType.BFLOAT16,
    "f32": DType.FLOAT,
    "f64": DType.DOUBLE,
    "i1": DType.BOOL,
    **{f"{sign}i{bits}": DType.of(np.dtype(f"{sign}int{bits}")) for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "complex<f32>": DType.COMPLEX64,
    "complex<f64>": DType.COMPLEX128,
    "!tf_type.string": DType.STRING,
    "!tf_type.resource": DType.RESOURCE,
    "!tf_type.variant": DType.VARIANT,
}


def read_host_function(module: str) -> Function:
    """Each node has the shapes that the text declares, in `_output_shapes`. Raises BuildError."""
    if not (header := _HEADER.search(module)):
        raise _unreadable("it has no function host_func")
    parameters = header[1].partition("->")[0]
    nodes = [
        make_node(name, "_Arg", attrs={"T": dtype, "index": index})
        for index, (name, (dtype, _)) in enumerate(
            zip(re.findall(r"(%\w+):", parameters), _types(parameters), strict=False)
        )
    ]
    for line in map(str.strip, module[header.end() :].strip().splitlines()):
        is_return = line.startswith(("return", "func.return"))
        found = _OP.match(line)
        refs = _refs(line.partition(" : ")[0] if is_return or not found else found[3])
        if missing := [ref for ref in refs if not any(n.name == ref.node and ref.slot < len(n.dtypes) for n in nodes)]:
            raise _unreadable(f"'{missing[0].node}' is not defined before '{line[:60]}'")
        if is_return:
            return Function(tuple(nodes), "host_func", refs)
        if not found:
            raise _unreadable(f"'{line[:60]}' is not a plain op")
        nodes.append(_node(found[1] or f"effect_{len(nodes)}", found[2], refs, found[4], found[5], found[6]))
    raise _unreadable("host_func does not return")


def _unreadable(cause: str) -> BuildError:
    return BuildError(
        f"its result shapes cannot be read from its host_mlir_module: {cause}", "state them in _output_shapes"
    )


def _refs(text: str) -> tuple[Ref, ...]:
    return tuple(Ref(name, int(slot or 0)) for name, slot in _VALUE.findall(text))


def _types(text: str) -> Iterator[tuple[DType, Shape]]:
    for sizes, element in _TYPE.findall(re.sub(r"(resource|variant)<tensor<[^>]*>>", r"\1", text)):
        if element not in _DTYPES:
            raise _unreadable(f"the element type {element} is not known")
        dims = None if sizes == "*x" else tuple(-1 if size == "?" else int(size) for size in sizes.split("x")[:-1])
        yield _DTYPES[element], Shape(dims)


def _node(name: str, op: str, inputs: Sequence[Ref], attributes: str, takes: str, gives: str) -> Node:
    if (declared := signature(op)) is None:
        raise _unreadable(f"the op {op} is not known")
    results = list(_types(gives))
    attrs = _derived(declared, [dtype for dtype, _ in _types(takes)], [dtype for dtype, _ in results])
    try:
        for key, text in _ATTR.findall(attributes):
            if key in declared.attrs and key not in attrs:
                attrs[key] = _attribute(declared.attrs[key].kind, text)
    except (ValueError, LookupError, OverflowError):
        raise _unreadable(f"an attribute of {op} has a form that is not understood") from None
    if problem := attrs_problem(declared, declared.with_defaults(attrs)):
        raise _unreadable(f"{op} {problem}")
    return make_node(name, op, inputs, attrs | {"_output_shapes": tuple(shape for _, shape in results)})


def _derived(declared: OpSignature, takes: Sequence[DType], gives: Sequence[DType]) -> dict[str, Any]:
    """MLIR leaves out the attributes that the types imply. An op has at most one list on each side."""
    attrs: dict[str, Any] = {}
    for specs, dtypes in ((declared.inputs, takes), (declared.outputs, gives)):
        start = 0
        for spec in specs:
            is_list = isinstance(spec.type, str) and declared.attrs[spec.type].kind == "list(type)"
            count = len(dtypes) - len(specs) + 1 if is_list or spec.number else 1
            own, start = tuple(dtypes[start : start + count]), start + count
            if spec.number:
                attrs[spec.number] = count
            if isinstance(spec.type, str) and (own or is_list):
                attrs[spec.type] = own if is_list else own[0]
    return attrs


def _attribute(kind: str, text: str) -> Any:
    if kind.startswith("list"):
        items = filter(str.strip, text[1:-1].split(","))
        return tuple(_attribute(element_kind(kind), item.partition(" : ")[0].strip()) for item in items)
    match kind:
        case "int":
            return int(text)
        case "float":
            return float(text)
        case "bool":
            return text == "true"
        case "string":
            return text[1:-1].encode()
        case "type":
            return _DTYPES[text]
        case "shape":
            sizes = text.partition("<")[2].rstrip(">")
            return Shape(None if sizes == "*" else tuple(-1 if s == "?" else int(s) for s in sizes.split("x") if s))
        case "tensor":
            return _dense(text)
    raise ValueError(kind)


def _dense(text: str) -> Any:
    """Only integers and booleans can decide a shape, so any other constant stands as zeros."""
    values, _, type_ = text.removeprefix("dense<").rpartition("> : ")
    ((dtype, shape),) = _types(type_)
    if dtype.numpy.kind not in "biu":
        return np.broadcast_to(np.array(b"" if dtype is DType.STRING else 0, dtype.numpy), shape.dims or ())
    if values.startswith('"0x'):
        flat = np.frombuffer(bytes.fromhex(values[3:-1]), dtype.numpy)
    else:
        flat = np.array([int(each) for each in re.findall(r"-?\d+", values.replace("true", "1").replace("false", "0"))])
    array = flat.astype(dtype.numpy)
    return np.broadcast_to(array[0], shape.dims or ()) if array.size == 1 else array.reshape(shape.dims or ())
