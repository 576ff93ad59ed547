import subprocess
import sys

import numpy as np
import pytest

import tpusim
from support.programs import command, script
from tpusim.testing import assert_within

pytest_plugins = ["pytester"]

SUITE = """
import numpy as np, pytest, tpusim

@pytest.mark.tpu("v5e-4")
def test_step(tpu, tpu_golden):
    tpusim.replicate(tpu)(lambda x: tpusim.cross_replica_sum(x * {factor}))(np.arange(4.0))
    assert tpu_golden.check(tpu).tpu == "v5e-4"

def test_program(tpu_golden):
    assert tpu_golden.check("deadlock").status == "deadlock"
"""


def test_goldens_are_made_on_request_and_then_guard_the_values(pytester):
    def run(factor, *flags):
        pytester.makepyfile(test_model=SUITE.format(factor=factor))
        return pytester.runpytest_subprocess("-p", "no:hypothesispytest", *flags)

    missing = run(2)
    missing.assert_outcomes(failed=2)
    missing.stdout.fnmatch_lines(["*no golden recording*--tpusim-update*"])
    run(2, "--tpusim-update").assert_outcomes(passed=2)
    # In a process of its own, since pytester forgets what a test imports, and ml_dtypes cannot be loaded twice.
    assert command("replay", "goldens/test_model/test_step.tpurec").returncode == 0
    changed = run(3.5)
    changed.assert_outcomes(passed=1, failed=1)
    changed.stdout.fnmatch_lines(["*core 0's results*", "*: *12.0", "*: *21.0"])


def test_each_test_has_a_golden_of_its_own_and_mistakes_are_named(pytester):
    suite = """
        import numpy as np, pytest, tpusim

        @pytest.mark.parametrize("sign", ["+", "*", "x" * 300])
        def test_sign(tpu, tpu_golden, sign):
            tpusim.replicate(tpu)(lambda x: x + ord(sign[0]))(np.zeros(8))
            tpu_golden.check(tpu)

        def test_own_simulator(tpu_golden):
            tpu_golden.check(tpusim.Simulator())
    """
    pytester.makepyfile(test_model=suite)
    pytester.runpytest_subprocess("-p", "no:hypothesispytest", "--tpusim-update")
    first, _, _ = (pytester.path / "goldens/test_model").iterdir()
    first.write_bytes(first.read_bytes()[:-1])
    result = pytester.runpytest_subprocess("-p", "no:hypothesispytest")
    result.assert_outcomes(passed=2, failed=2)
    result.stdout.fnmatch_lines(["*tpurec is damaged*", "*--tpusim-update*", "*Only the `tpu` fixture*"])


@pytest.mark.tpu("v3-8")
def test_each_budget_holds_at_its_limit_and_fails_below(tpu):
    step = tpusim.replicate(tpu, replicas=2)(lambda x: -tpusim.outside_compilation(np.sort, x * 2, returns=x))
    for width in (4, 4, 8):
        step(np.ones((2, width)))
    report = tpu.report()
    used = {
        "host_round_trips": 3 * 2,
        "host_bytes": 2 * 2 * 4 * (4 + 4 + 8),
        "recompilations": 1,
        "peak_bytes": report.memory["peak_bytes"],
        "step_seconds": report.simulated_seconds / 3,
    }
    assert_within(tpu, **used)
    for name, limit in used.items():
        with pytest.raises(AssertionError, match=f"{name} is"):
            assert_within(report, **{name: 0.99 * limit})
    with pytest.raises(AssertionError, match="step_seconds is"):
        assert_within(report, step_seconds=used["step_seconds"], steps=2)


def test_loading_the_plugin_costs_other_projects_nothing():
    code = "import sys, tpusim.testing; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_failed_run_is_within_no_budget():
    with pytest.raises(AssertionError, match="The program hangs"):
        assert_within(tpusim.run("deadlock"))


def test_an_update_lists_what_it_changed_and_what_now_fails(pytester):
    suite = """
        import numpy as np, pytest, tpusim

        def run(tpu, tpu_golden, function):
            try:
                tpusim.replicate(tpu)(function)(np.arange(8.0))
            except tpusim.Deadlock:
                pass
            tpu_golden.check(tpu)

        def test_same(tpu, tpu_golden):
            run(tpu, tpu_golden, np.sin)

        def test_values(tpu, tpu_golden):
            run(tpu, tpu_golden, lambda x: x * {factor})

        def test_ending(tpu, tpu_golden):
            run(tpu, tpu_golden, lambda x: tpusim.cond(x > {least}, tpusim.cross_replica_sum, abs, x))
    """

    def update(**values):
        pytester.makepyfile(test_model=suite.format(**values))
        return pytester.runpytest_subprocess("-p", "no:hypothesispytest", "--tpusim-update").stdout

    update(factor=2, least=-1).fnmatch_lines(["*wrote 3 of 3 goldens*", "new: goldens/test_model/test_ending.tpurec"])
    update(factor=3.5, least=3).fnmatch_lines(
        [
            "*wrote 2 of 3 goldens*",
            "NOW FAILS: goldens/test_model/test_ending.tpurec",
            "  It ended well, and now ends with deadlock*",
            "changed: goldens/test_model/test_values.tpurec",
            "*step 1, in core 1's results*",
        ]
    )


def test_a_simulator_that_ran_nothing_makes_no_golden_and_meets_no_budget(tpu, tpu_golden):
    with pytest.raises(AssertionError, match="ran nothing"):
        assert_within(tpu, host_round_trips=0)
    with pytest.raises(pytest.fail.Exception, match="ran nothing"):
        tpu_golden.check(tpu)


def test_a_script_that_fails_before_its_first_step_makes_no_golden(tpu_golden, tmp_path):
    with pytest.raises(pytest.fail.Exception, match="ModuleNotFoundError"):
        tpu_golden.check(script(tmp_path, "import no_such_module"))
