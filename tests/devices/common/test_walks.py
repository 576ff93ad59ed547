import pytest

from tpusim.devices.common.walks import Cycle, needs_first, reachable

DIAMOND = {"a": "bc", "b": "d", "c": "d", "d": "", "e": "a"}


def test_each_vertex_is_reached_once_even_in_a_cycle():
    assert "".join(reachable("a", (DIAMOND | {"d": "a"}).get)) == "acdb"


def test_needs_come_first_and_otherwise_the_given_order_holds():
    assert "".join(needs_first("cea", DIAMOND.get)) == "dcbae"


def test_a_cycle_is_named_without_the_way_to_it():
    with pytest.raises(Cycle) as caught:
        list(needs_first("e", (DIAMOND | {"d": "a"}).get))
    assert caught.value.args == ("a", "b", "d")


@pytest.mark.parametrize("walk", [needs_first, reachable])
def test_a_chain_may_be_deeper_than_the_stack(walk):
    assert sorted(walk([5000], lambda n: [n - 1] if n else [])) == list(range(5001))
