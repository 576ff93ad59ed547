"""Writes a Module as an HloModuleProto."""

import itertools
import re
from typing import Any

from tpusim.devices.hlo.elements import kind
from tpusim.devices.hlo.ir import Computation, Instruction, Module
from tpusim.devices.hlo.notes import write_notes
from tpusim.devices.hlo.opcodes import OPCODES
from tpusim.devices.hlo.placement import placement_attributes, write_placed_type
from tpusim.devices.hlo.types import TupleType, array_types
from tpusim.devices.hlo.wire import array_paths, messages, write_literal, write_type


def serialize_module(module: Module) -> bytes:
    writer = _Writer()
    computations = [writer.computation(each) for each in module.entry.reachable()]
    arguments = [
        {"parameter_number": number, "parameter_shape_index": path}
        for number, *path in array_paths(TupleType(module.entry.parameter_types))
    ]
    results = list(array_paths(module.entry.result_type))
    aliases = [
        {"output_shape_index": results[result], "kind": "MAY_ALIAS", **arguments[argument]}
        for result, argument in module.aliases
    ]
    layouts = {
        "parameters": write_placed_type(TupleType(module.entry.parameter_types), module.host_arguments)["tuple_shapes"],
        "result": write_placed_type(module.entry.result_type, module.host_results),
    }
    proto = messages().Module(
        name=module.name,
        entry_computation_name=computations[-1]["name"],
        entry_computation_id=computations[-1]["id"],
        computations=computations,
        host_program_shape=computations[-1]["program_shape"] | layouts,
        input_output_alias={"entries": aliases},
        buffer_donor={"entries": [arguments[argument] for argument in module.donors]},
    )
    data: bytes = proto.SerializeToString(deterministic=True)
    return data + write_notes(module.notes)


class _Writer:
    """XLA wants ids and names that are unique in the module, and names in a small alphabet."""

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._computation_ids: dict[Computation, int] = {}
        self._names: set[str] = set()

    def computation(self, computation: Computation) -> dict[str, Any]:
        ids = [next(self._ids) for _ in computation.instructions]
        instructions = [
            self._instruction(computation, each, id_, ids)
            for each, id_ in zip(computation.instructions, ids, strict=True)
        ]
        self._computation_ids[computation] = own_id = next(self._ids)
        return {
            "name": self._unique(computation.name, own_id),
            "id": own_id,
            "root_id": ids[computation.root],
            "instructions": instructions,
            "program_shape": {
                "parameters": [instructions[position]["shape"] for position in computation.parameters],
                "parameter_names": [instructions[position]["name"] for position in computation.parameters],
                "result": instructions[computation.root]["shape"],
            },
        }

    def _unique(self, name: str, id_: int) -> str:
        name = re.sub(r"[^\w.-]|^(?![A-Za-z_])", "_", name, flags=re.ASCII)
        while name in self._names:
            name = f"{name}.{id_}"
        self._names.add(name)
        return name

    def _instruction(self, owner: Computation, instruction: Instruction, id_: int, ids: list[int]) -> dict[str, Any]:
        origin = instruction.origin
        located = re.fullmatch(r"(.*):([1-9]\d{0,8})", origin.source, re.ASCII)
        file, line = located.groups() if located else (origin.source, 0)
        fields = {
            "name": self._unique(instruction.name, id_),
            "opcode": instruction.opcode,
            "shape": write_type(instruction.type),
            "id": id_,
            "operand_ids": [ids[operand] for operand in instruction.operands],
            "called_computation_ids": [self._computation_ids[called] for called in instruction.called],
            "metadata": {"op_type": origin.op, "op_name": origin.node, "source_file": file, "source_line": int(line)},
        }
        for name in OPCODES[instruction.opcode].attrs:
            if name in instruction.attrs:
                fields.update(_attribute(instruction, name))
        if frontend := {**instruction.attrs.get("frontend_attributes", {}), **placement_attributes(instruction)}:
            fields["frontend_attributes"] = {"map": frontend}
        if instruction.opcode == "compare" and not _takes_floats(owner, instruction):
            fields["comparison_type"] = ""  # Integers have a total order, but an older XLA refuses to be told so.
        if instruction.opcode == "outfeed":
            fields["outfeed_shape"] = write_type(owner.instructions[instruction.operands[0]].type)
        if instruction.logical_core is not None:
            fields["sharding"] = {
                "type": "MAXIMAL",
                "tile_assignment_dimensions": [1],
                "tile_assignment_devices": [instruction.logical_core],
            }
        return fields


def _takes_floats(owner: Computation, instruction: Instruction) -> bool:
    return any(kind(each.dtype) == "f" for each in array_types(owner.instructions[instruction.operands[0]].type))


def _attribute(instruction: Instruction, name: str) -> dict[str, Any]:
    value = instruction.attrs[name]
    match name:
        case "literal":
            value = write_literal(value, instruction.type)
        case "replica_groups":
            return {"collective_device_list": {name: [{"replica_ids": group} for group in value]}}
        case "source_target_pairs":
            value = [{"source": source, "target": target} for source, target in value]
        case "frontend_attributes":
            value = {"map": dict(value)}
    return {name: value}
