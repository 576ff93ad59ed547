"""The rule for each built-in op, one file per family."""

from types import MappingProxyType

from tpusim.tf.lowering.ops import (
    arithmetic,
    communication,
    control,
    indexing,
    layout,
    lists,
    neural,
    products,
    random,
    reductions,
    sharding,
    slicing,
    special,
    variables,
    windows,
)

FAMILIES = (
    arithmetic.family,
    special.family,
    reductions.family,
    layout.family,
    slicing.family,
    slicing.padding,
    sharding.family,
    sharding.manual,
    indexing.family,
    products.family,
    neural.family,
    windows.family,
    random.family,
    variables.family,
    lists.family,
    control.forwarding,
    control.control,
    communication.transfers,
    communication.collectives,
)
RULES = MappingProxyType({op: rule for family in FAMILIES for op, rule in family.rules.items()})
CALL_RULE = RULES["PartitionedCall"]
LIST_ARITHMETIC = MappingProxyType(lists.gradients.rules)
