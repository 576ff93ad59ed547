"""Reading, writing and printing modules, sound and damaged."""

import contextlib
import random
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from support.instructions import Listing, array, binary, matrix_product, single, window
from tpusim.channels.faults import CompileError, InputError
from tpusim.devices.executors.numpy import compile_computation
from tpusim.devices.hlo.elements import DTYPES
from tpusim.devices.hlo.ir import RENDEZVOUS_KEY, Module, Origin
from tpusim.devices.hlo.reader import MAX_CALL_DEPTH, parse_module
from tpusim.devices.hlo.text import format_module
from tpusim.devices.hlo.types import TOKEN, TupleType
from tpusim.devices.hlo.wire import messages
from tpusim.devices.hlo.writer import serialize_module

VECTOR, MATRIX = array("float32", 4), array("float32", 2, 2)


def proto_of(computation):
    return messages().Module.FromString(serialize_module(Module("test", computation)))


def entry_of(proto):
    return parse_module(proto.SerializeToString()).entry


def sample():
    listing, add = Listing(VECTOR), binary("add", "float32")
    zero = listing.constant(np.float32(0))
    square = listing(
        "reshape", MATRIX, listing("reduce-window", VECTOR, 0, zero, called=[add], window=window(2, low=1))
    )
    product = listing("call", MATRIX, square, square, called=[matrix_product(MATRIX, MATRIX)])
    listing("reduce", array("float32", 2), product, zero, called=[add], dimensions=(1,))
    return listing.done()


def summed():
    attrs = {"replica_groups": (), "channel_id": 1, "use_global_device_ids": True}
    return proto_of(single("all-reduce", VECTOR, VECTOR, called=[binary("add", "float32")], **attrs))


def test_a_module_comes_back_whole():
    listing = Listing(TupleType((VECTOR, VECTOR)))
    transfer = {"channel_id": 3, "is_host_transfer": True, "frontend_attributes": {RENDEZVOUS_KEY: "key"}}
    first, in_flight = listing.element(0, 0), TupleType((VECTOR, array("uint32"), TOKEN))
    listing("send-done", TOKEN, listing("send", in_flight, first, listing("after-all", TOKEN), **transfer), **transfer)
    moved = listing("collective-permute", VECTOR, first, source_target_pairs=((0, 1),), channel_id=0)
    listing.instructions[moved] = replace(
        listing.instructions[moved], origin=Origin("Op", "n", "a.py:7"), logical_core=1
    )
    listing.tuple(first, moved)
    module = Module("whole", listing.done(), aliases=((1, 0),), donors=(1,))
    text = format_module(parse_module(serialize_module(module)))
    assert text == format_module(module)
    assert "collective-permute(%get-tuple-element.1), source_target_pairs={{0,1}}" in text
    assert "logical_core=1  // Op 'n' (a.py:7)" in text


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_literals_of_every_type(dtype):
    listing, value = Listing(), np.array([[1, 0, -1], [1, 1, 0]]).astype(dtype)
    listing.constant(value)
    assert entry_of(proto_of(listing.done())).instructions[0].attrs["literal"].tobytes() == value.tobytes()


def test_a_literal_follows_its_layout():
    listing = Listing()
    listing.constant(np.int32([[1, 2, 3], [4, 5, 6]]))
    proto = proto_of(listing.done())
    proto.computations[0].instructions[0].literal.shape.layout.minor_to_major[:] = [0, 1]
    assert entry_of(proto).instructions[0].attrs["literal"].tolist() == [[1, 3, 5], [2, 4, 6]]


@pytest.mark.parametrize(
    "form",
    [
        {"replica_groups": [{"replica_ids": [0, 2]}, {"replica_ids": [1, 3]}]},
        {"collective_device_list": {"replica_groups": [{"replica_ids": [0, 2]}, {"replica_ids": [1, 3]}]}},
        {
            "iota_collective_device_list": {
                "num_replica_groups": 2,
                "num_devices_per_group": 2,
                "iota_reshape_dims": [2, 2],
                "iota_transpose_perm": [1, 0],
            }
        },
        {"mesh_axes_replica_group_list": {"mesh": {"axes": [{"size": 2}] * 2}, "axes": [{"mesh_axis_index": 0}]}},
        {
            "mesh_axes_replica_group_list": {
                "mesh": {"axes": [{"size": 4}], "device_ids": [0, 2, 1, 3]},
                "axes": [{"sub_axis_info": {"pre_size": 2, "size": 2}}],
            }
        },
    ],
)
def test_every_form_of_replica_groups(form):
    proto = summed()
    proto.computations[-1].instructions[1].MergeFrom(messages().Instruction(**form))
    assert entry_of(proto).instructions[1].attrs["replica_groups"] == ((0, 2), (1, 3))


def test_an_asynchronous_pair_is_one_instruction():
    proto = summed()
    entry = proto.computations[-1]
    start = entry.instructions[1]
    start.opcode, entry.root_id = "all-reduce-start", 2**40
    entry.instructions.add(name="done", opcode="all-reduce-done", shape=start.shape, id=2**40, operand_ids=[start.id])
    _, reduce = entry_of(proto).instructions
    assert (reduce.opcode, reduce.operands, reduce.attrs["channel_id"]) == ("all-reduce", (0,), 1)


def test_a_bitcast_follows_the_layouts():
    proto = proto_of(single("reshape", array("int32", 3, 2), array("int32", 2, 3)))
    cast = proto.computations[0].instructions[1]
    cast.opcode, cast.shape.layout.minor_to_major[:] = "bitcast", [0, 1]
    x = np.arange(6, dtype=np.int32).reshape(2, 3)
    assert_array_equal(compile_computation(entry_of(proto))([x]), x.T)


def test_order_in_the_file_and_unknown_fields_do_not_matter():
    proto = proto_of(sample())
    proto.computations[-1].instructions.reverse()
    proto.computations.reverse()
    entry = parse_module(proto.SerializeToString() + b"\xf8\x7f\x01").entry
    assert compile_computation(entry)([np.float32([1, 0, 0, 2])]).tolist() == [4, 4]


def test_the_source_is_the_users_innermost_line():
    proto = proto_of(single("negate", VECTOR, VECTOR))
    index = proto.stack_frame_index
    index.file_names.extend(["train.py", "/lib/site-packages/flax/linear.py"])
    for frame, (file, line) in enumerate([(1, 10), (1, 20), (2, 30)]):
        index.file_locations.add(file_name_id=file, line=line)
        index.stack_frames.add(file_location_id=frame + 1, parent_frame_id=frame)
    proto.computations[0].instructions[1].metadata.stack_frame_id = 3
    assert entry_of(proto).instructions[1].origin.source == "train.py:20"


def test_everything_unknown_is_named_at_once():
    listing = Listing(VECTOR)
    for target in ("Sharding", "tpu_custom_call"):
        listing("custom-call", VECTOR, 0, custom_call_target=target)
    listing("negate", VECTOR, 0)
    proto = proto_of(listing.done())
    last = proto.computations[0].instructions[-1]
    last.opcode, last.metadata.source_file, last.metadata.source_line = "teleport", "a.py", 3
    with pytest.raises(CompileError) as caught:
        entry_of(proto)
    kernel, opcode = (finding.message for finding in caught.value.findings)
    assert "Pallas" in kernel
    assert "(a.py:3): the opcode 'teleport'" in opcode


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda each: each[2].operand_ids.append(999), "refers to id 999"),
        (lambda each: each[2].operand_ids.append(each[3].id), "depends on itself"),
        (lambda each: each[3].operand_ids.append(each[0].id), "takes 1 operands"),
        (lambda each: each[0].shape.dimensions.append(-1), "negative"),
        (lambda each: each[0].shape.dimensions.append(2**60), "more than"),
        (lambda each: each[1].literal.ClearField("f32s"), "literal has 0 bytes"),
        (lambda each: each[5].dimensions.append(7), r"\[1, 7\] must be distinct axes of float32\[2,2\]"),
        (lambda each: each[5].shape.dimensions.append(1), r"give float32\[2\]"),
        (lambda each: setattr(each[0], "parameter_number", 2), "numbered"),
        (lambda each: setattr(each[1], "id", each[0].id), "same id"),
    ],
)
def test_damage_is_named(damage, cause):
    proto = proto_of(sample())
    damage(proto.computations[-1].instructions)
    with pytest.raises(InputError, match=cause):
        entry_of(proto)


def test_deep_nesting_is_refused():
    computation = single("negate", VECTOR, VECTOR)
    for _ in range(MAX_CALL_DEPTH):
        computation = single("call", VECTOR, VECTOR, called=[computation])
    with pytest.raises(InputError, match="nest"):
        entry_of(proto_of(computation))


def test_a_corrupted_file_is_refused_or_runs():
    data, generator, ran = serialize_module(Module("test", sample())), random.Random(0), 0
    for _ in range(1000):
        damaged = bytearray(data)
        damaged[generator.randrange(len(data))] = generator.choice([0, 1, 2, 3, 4, 11, 127, 255])
        with contextlib.suppress(InputError, CompileError):
            compile_computation(parse_module(bytes(damaged)).entry)([np.ones(4, np.float32)])
            ran += 1
    assert 0 < ran < 1000
