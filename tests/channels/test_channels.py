from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpusim.channels.collectives import Meetings
from tpusim.channels.faults import ChannelError
from tpusim.channels.hangs import explain
from tpusim.channels.keys import Channel, Direction, tensor_key, transfer_key
from tpusim.channels.messages import Expected, Message, check_message
from tpusim.channels.rendezvous import Queues
from tpusim.channels.waits import ChannelWait, Stall, name_cores

channels = st.builds(Channel, st.sampled_from("ab"), st.integers(0, 1), st.sampled_from(Direction), st.integers(0, 1))


@given(st.lists(st.tuples(channels, st.booleans()), max_size=60))
def test_each_channel_is_a_fifo_of_its_own(operations):
    queues, model = Queues(), defaultdict(list)
    for number, (channel, puts) in enumerate(operations):
        if puts:
            queues.put(channel, number)
            model[channel].append(number)
        else:
            assert queues.take(channel) == (model[channel].pop(0) if model[channel] else None)
    assert sorted(queues) == sorted((channel, item) for channel, items in model.items() for item in items)


def test_keys_are_spelled_as_tensorflow_spells_them():
    assert tensor_key("host_compute_channel_0_args", Direction.TO_HOST, 2) == "host_compute_channel_0_args_dtoh_2"
    assert transfer_key("a_dtoh_0_htod_12") == "a_dtoh_0"


@pytest.mark.parametrize("sent", [[np.zeros(3, np.int32)], [np.zeros((3, 1), np.float32)], []])
def test_a_message_must_be_what_was_declared(sent):
    message = Message(Channel("k_htod_0", 5, Direction.TO_CORE), tuple(sent), 0.0, "the sender")
    with pytest.raises(ChannelError, match=r"(?s)On k, the host sent .* core 5 expects float32\[3\].*sender.*receiver"):
        check_message(message, [Expected(np.dtype("f4"), (3,))], "the receiver")


@given(st.permutations([4, 0, 2]))
def test_a_meeting_gives_arrivals_in_group_order_to_the_last_one(order):
    meetings = Meetings()
    assert meetings.arrive(7, (4, 7, 2), "another", "stray") is None
    answers = [meetings.arrive(core, (4, 0, 2), "sum", f"from {core}") for core in order]
    assert answers == [None, None, ["from 4", "from 0", "from 2"]]


def test_cores_are_named_in_runs():
    assert name_cores([3]) == "core 3"
    assert name_cores([5, 0, 1, 2, 2]) == "cores 0-2, 5"


def test_two_ends_that_both_receive_first_are_a_cycle():
    waits = tuple(ChannelWait(Channel(tensor_key("k", way, 0), 0, way), "here") for way in Direction)
    (finding,) = explain(Stall(waits, (), (), {0: frozenset({"k_dtoh_0"})})).findings
    assert "a cycle: core 0 sends on k only after it hears on k" in finding.message
