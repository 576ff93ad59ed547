from support.paths import ROOT
from tpusim.tf.graph.ops import signature
from tpusim.tf.lowering.ops import FAMILIES, RULES


def test_the_manual_lists_exactly_the_built_in_ops():
    manual = (ROOT / "docs" / "ops.md").read_text(encoding="utf-8")
    rows = manual.partition("| Family | Ops |\n|---|---|\n")[2].splitlines()
    assert rows == [f"| {each.title} | {', '.join(f'`{op}`' for op in sorted(each.rules))} |" for each in FAMILIES]


def test_each_rule_is_for_one_real_op():
    assert sum(len(family.rules) for family in FAMILIES) == len(RULES)
    assert [op for op in RULES if signature(op) is None] == []
