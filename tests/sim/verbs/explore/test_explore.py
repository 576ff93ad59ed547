import math
import re

import pytest

import tpusim
from support.graphs import Builder
from support.programs import command, messages, replicated, round_trip, rows, save, script
from tpusim.tf.graph.dtypes import DType
from tpusim.tf.graph.ir import Shape

FLOAT, SCALAR = DType.FLOAT, Shape(())


def later(g, after=(), ops=3):
    """Some host work, which puts what follows it later in the usual order."""
    value = g.const(1.0, after=after)
    for _ in range(ops):
        value = g.Abs(value)
    return [value]


def read(g, variable, **options):
    return g.ReadVariableOp(variable, dtype=FLOAT, **options)


def lost_update(g):
    """Two read-modify-writes that usually do not overlap."""
    total = g.variable("v", 0.0)
    writes = [
        g.AssignVariableOp(total, g.AddV2(read(g, total, after=after), g.const(1.0))) for after in ((), later(g, ops=9))
    ]
    read(g, total, after=writes, name="y")


def read_before_initialisation(g):
    g.variable("v", 0.0)
    late = g.VarHandleOp(shared_name=b"late", dtype=FLOAT, shape=SCALAR)
    write = g.AssignVariableOp(late, g.const(1.0))
    g.Identity(read(g, late, after=later(g)), after=[write], name="y")


def unordered_infeed(g):
    g.variable("v", 0.0)
    feeds = [g.InfeedEnqueue(g.const(x), device_ordinal=0, after=after) for x, after in ((1.0, ()), (5.0, later(g)))]

    def body(x):
        first = g.InfeedDequeue(dtype=FLOAT, shape=SCALAR)
        return g.Sub(first, g.InfeedDequeue(dtype=FLOAT, shape=SCALAR, after=[first]))

    g.Identity(g.replicate(body, [g.const(0.0)])[0], after=feeds, name="y")


def feed_behind_a_flag(g):
    """The host feeds the core only if it sees a flag, which nothing orders before the look."""
    flag = g.variable("v", 0.0)
    raised = g.AssignVariableOp(flag, g.const(1.0), name="raise")

    def feed(f, x):
        return [f.Identity(x, after=[f.InfeedEnqueue(x, device_ordinal=0)])]

    seen = read(g, flag, after=later(g), name="look")
    fed = g.cond(g.Greater(seen, g.const(0.0)), feed, lambda f, x: [x], seen)
    result = g.replicate(lambda x: g.InfeedDequeue(dtype=FLOAT, shape=SCALAR), [g.const(0.0)])
    g.Identity(result[0], after=[fed, raised], name="y")


def clusters_in_either_order(g):
    """The producer feeds the consumer through the host. On one core, the consumer must not start first."""
    g.variable("v", 0.0)
    produced = g.replicate(
        lambda x: g.Identity(x, after=[g.OutfeedEnqueue(x)]), [g.placeholder("x")], cluster="producer"
    )
    relay = g.InfeedEnqueue(g.OutfeedDequeue(dtype=FLOAT, shape=SCALAR, device_ordinal=0), device_ordinal=0)
    slow = g.AddV2(later(g)[0], read(g, g.VarHandleOp(shared_name=b"v", dtype=FLOAT, shape=SCALAR)))
    consumed = g.replicate(lambda x: g.AddV2(x, g.InfeedDequeue(dtype=FLOAT, shape=SCALAR)), [slow], cluster="consumer")
    g.AddV2(produced[0], consumed[0], after=[relay], name="y")


def both_flags_missed(g):
    """Either flag would do, so it takes two particular reorderings, among several that are harmless."""
    flags = [g.variable(name, 0.0) for name in ("v", "w", "p", "q")]
    reset = [f"{name}/init" for name in "wpq"]
    writes = [g.AssignVariableOp(flag, g.const(1.0), after=reset, name=f"raise_{n}") for n, flag in enumerate(flags)]
    looks = [read(g, flag, after=later(g, reset), name=f"look_{n}") for n, flag in enumerate(flags)]
    g.Maximum(looks[0], looks[3], after=[*writes, *looks], name="y")


def explore(tmp_path, build, **options):
    g = Builder()
    build(g)
    inputs = {"x": 2.0} if "x" in g.nodes else {}
    program = {"program": save(g, tmp_path), "inputs": inputs, "fetch": "y", "init": "v/init"}
    assert tpusim.run(**program).ok
    return tpusim.explore(**program, **options)


@pytest.mark.parametrize(
    ("bug", "status", "changes"),
    [
        (lost_update, "order_dependent", 1),
        (read_before_initialisation, "runtime_error", 1),
        (unordered_infeed, "order_dependent", 1),
        (feed_behind_a_flag, "deadlock", 1),
        (clusters_in_either_order, "deadlock", 1),
        (both_flags_missed, "order_dependent", 2),
    ],
)
def test_a_planted_bug_is_found_shrunk_and_replays(tmp_path, bug, status, changes):
    report = explore(tmp_path, bug, record=tmp_path / "found.tpurec")
    assert (report.status, report.exit_code) == (status, 1)
    assert f"It takes {changes} change" in messages(report)
    again = tpusim.replay(tmp_path / "found.tpurec")
    assert (again.status, again.digest) == (status, report.digest)


def test_the_schedule_names_just_the_events_that_matter(tmp_path):
    pairs = re.findall(
        r"'raise_(\d)' runs after ReadVariableOp 'look_(\d)'", messages(explore(tmp_path, both_flags_missed))
    )
    assert sorted(pairs) == [("0", "0"), ("3", "3")]


def additions(*counts):
    def build(g):
        variables = [g.variable(f"v{index or ''}", 0.0) for index in range(len(counts))]
        adds = [
            g.AssignAddVariableOp(variable, g.const(0.1 * (n + 1)), after=[f"{variable.node}/init"])
            for variable, count in zip(variables, counts, strict=True)
            for n in range(count)
        ]
        read(g, variables[0], after=adds, name="y")

    return build


@pytest.mark.parametrize("counts", [(1,), (3,), (4,), (3, 2), (2, 2, 2)])
def test_exhaustive_search_meets_each_distinct_order_once(tmp_path, counts):
    report = explore(tmp_path, additions(*counts))
    assert report.ok
    assert f"Exhaustive: {math.prod(map(math.factorial, counts))} distinct order" in messages(report)


def test_too_many_orders_are_sampled_and_it_says_so(tmp_path):
    report = explore(tmp_path, additions(8), schedules=30)
    assert report.ok
    assert "Sampled: there are too many orders for 30 runs" in messages(report)


def test_sampling_finds_and_shrinks_a_bug_among_many_orders(tmp_path):
    def build(g):
        both_flags_missed(g)
        noise = g.variable("noise", 0.0)
        adds = [g.AssignAddVariableOp(noise, g.const(1.0), after=["noise/init"]) for _ in range(30)]
        g.NoOp(after=adds, name="busy")

    first, second = (explore(tmp_path, build, schedules=25, target="busy", seed=3) for _ in range(2))
    assert first.status == "order_dependent"
    assert "priority sampling with seed 3" in messages(first)
    assert "It takes 2 changes" in messages(first)
    assert first.findings == second.findings


def test_correct_programs_are_silent(tmp_path):
    looping = replicated(lambda g, x: g.repeat(20, lambda f, x: [f.Neg(f.Cos(f.Neg(x), host="0"))], x)[0], replicas=4)
    for g, replicas in ((round_trip(8), 8), (looping, 4)):
        report = tpusim.explore(save(g, tmp_path), inputs=rows(replicas), fetch="y", steps=2)
        assert report.ok
        assert "Exhaustive: 1 distinct order" in messages(report)
    assert tpusim.explore("infeed_pipeline").ok
    assert tpusim.explore("host_round_trip", schedules=10).ok


def test_a_callback_that_counts_its_calls_depends_on_the_order(tmp_path):
    body = """
        import itertools
        with tpusim.Simulator() as sim:
            tickets = itertools.count()
            draw = lambda x: tpusim.outside_compilation(lambda x: next(tickets), x, returns=np.int32(0))
            step = tpusim.replicate(sim, replicas=3)(lambda x: -draw(-x))
            print("printed", step(np.zeros(3)))
    """
    done = command("explore", script(tmp_path, body))
    assert done.returncode == 1
    assert done.stdout.startswith("order_dependent")
    assert "printed" not in done.stdout


def test_a_script_that_varies_by_itself_is_not_blamed_on_the_order(tmp_path):
    body = """
        with tpusim.Simulator() as sim:
            step = tpusim.replicate(sim, replicas=2)(lambda x: -tpusim.outside_compilation(np.sort, -x, returns=x))
            step(np.random.default_rng().normal(size=(2, 3)))
    """
    with pytest.raises(tpusim.InputError, match="Two runs in the same order"):
        tpusim.explore(script(tmp_path, body))


def test_an_exit_status_that_depends_on_the_order_is_found(tmp_path):
    body = """
        log = []
        with tpusim.Simulator() as sim:
            note = lambda x: tpusim.outside_compilation(lambda x: log.append(float(x)), -x, returns=())
            tpusim.replicate(sim, replicas=2)(note)(np.arange(2.0))
        raise SystemExit(0 if log == [0, -1] else 3)
    """
    report = tpusim.explore(script(tmp_path, body))
    assert (report.status, report.exit_code) == ("runtime_error", 3)
    assert "It takes 1 change to the usual order" in messages(report)


def test_a_failure_in_the_usual_order_is_said_to_be_one():
    report = tpusim.explore("deadlock")
    assert report.status == "deadlock"
    assert "fails in the usual order" in messages(report)


@pytest.mark.parametrize(
    ("reply", "status"),
    [("np.roll(x, ticket)", "order_dependent"), ("x * np.float32(1 + 1e-6 * ticket)", "ok")],
)
def test_large_results_are_compared_value_by_value(tmp_path, reply, status):
    body = f"""
        tickets = iter(range(2))

        def reply(x):
            ticket = next(tickets)
            return {reply}

        with tpusim.Simulator() as sim:
            step = tpusim.replicate(sim, replicas=2)(lambda x: tpusim.outside_compilation(reply, x + 1, returns=x) * 2)
            step(np.tile(np.random.normal(size=300_000), (2, 1)))
    """
    assert tpusim.explore(script(tmp_path, body)).status == status
