"""A script passes only if all of it ran on the simulator and ended well."""

import json
import textwrap
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

import tpusim
from support.programs import command, script

HANGS = """
import _thread, asyncio, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

sim = tpusim.Simulator()
step = tpusim.replicate(sim, replicas=2)(lambda x: tpusim.cond(x > 0, tpusim.cross_replica_sum, abs, x))

def hang(delay=0):
    time.sleep(delay)
    step(np.array([1.0, -1.0]))

def wrapped():
    try:
        hang()
    except tpusim.Deadlock as fault:
        raise RuntimeError from fault

async def forget(awaitable):
    asyncio.ensure_future(awaitable)
    await asyncio.sleep(0.5)

def outlive_the_main_thread():
    while threading.main_thread().is_alive():
        time.sleep(0.01)
    threading.main_thread().join()

def catch(function):
    try:
        function()
    except tpusim.Deadlock:
        pass
"""


def kinds(report):
    return [finding.kind for finding in report.findings]


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("(thread := threading.Thread(target=hang)).start(); thread.join()", "deadlock"),
        ("(thread := threading.Thread(target=hang, daemon=True)).start(); thread.join(); sys.exit(0)", "deadlock"),
        ("threading.Thread(target=hang, args=[0.2]).start()", "deadlock"),
        ("threading.Thread(target=lambda: 1 / 0).start()", "runtime_error"),
        ("ThreadPoolExecutor().submit(hang, 0.2)", "deadlock"),
        ("with ThreadPoolExecutor() as pool: pool.map(hang, [0])", "deadlock"),
        ("threading.excepthook = print; threading.Thread(target=hang).start()", "deadlock"),
        ("_thread.start_new_thread(hang, ()); time.sleep(0.5)", "deadlock"),
        ("with ThreadPool(1) as pool: pool.apply_async(hang).wait()", "deadlock"),
        ("with ThreadPool(1) as pool: pool.map_async(hang, [0]).wait()", "deadlock"),
        ("asyncio.run(forget(asyncio.to_thread(hang)))", "deadlock"),
        ("ThreadPoolExecutor().submit(wrapped)", "runtime_error"),
        ("raise asyncio.CancelledError", "runtime_error"),
        ("with ThreadPool(1) as pool: catch(pool.apply_async(hang).get)", "ok"),
        ("catch(lambda: asyncio.run(asyncio.to_thread(hang)))", "ok"),
        ("threading.Thread(target=outlive_the_main_thread).start()", "ok"),
        ("threading.Thread(target=catch, args=[hang]).start()", "ok"),
        ("catch(ThreadPoolExecutor().submit(hang).result)", "ok"),
        ("assert ThreadPoolExecutor().submit(hang).exception()", "ok"),
        ("threading.Thread(target=sys.exit).start()", "ok"),
        ("threading.Thread(target=time.sleep, args=[30], daemon=True).start()", "ok"),
    ],
)
def test_what_ends_a_thread_uncaught_fails_the_run(tmp_path, ending, status):
    result = Future.result
    report = tpusim.run(script(tmp_path, HANGS + ending))
    assert (report.status, report.exit_code) == (status, status != "ok")
    assert Future.result is result


@pytest.mark.parametrize(("ending", "is_shown"), [("hang()", True), ("step(np.ones(2))", False)])
def test_a_hang_shows_what_failed_unseen_in_a_pool(tmp_path, capfd, ending, is_shown):
    body = "with ThreadPoolExecutor() as pool:\n    pool.submit(lambda: {}['my reader'])\n"
    tpusim.run(script(tmp_path, HANGS + body + ending))
    assert ("KeyError: 'my reader'" in capfd.readouterr().err) == is_shown


def test_a_thread_that_outlives_a_failed_script_ends_quietly(tmp_path, monkeypatch):
    monkeypatch.setattr(threading, "excepthook", (uncaught := []).append)
    body = "threading.Thread(target=hang, args=[1], name='late').start()\nraise KeyError"
    assert tpusim.run(script(tmp_path, HANGS + body)).status == "runtime_error"
    for each in threading.enumerate():
        if each.name == "late":
            each.join()
    assert not uncaught


def test_threads_take_turns_on_a_simulator():
    with tpusim.Simulator() as sim, ThreadPoolExecutor(4) as pool:
        step = tpusim.replicate(sim)(lambda x: tpusim.cross_replica_sum(x @ x)[0, 0])
        totals = pool.map(lambda n: step(np.full((8, 256, 256), float(n)))[0], range(12))
        assert list(totals) == [8 * 256 * n * n for n in range(12)]
    assert (sim.report().status, sim.report().compilations) == ("ok", 1)


def test_a_simulator_that_a_script_drops_is_freed_and_stays_in_the_report(tmp_path):
    body = """
        import gc, weakref
        for _ in range(3):
            sim = tpusim.Simulator()
            tpusim.replicate(sim)(np.sin)(np.ones(8))
            sessions = [*locals().get("sessions", []), weakref.ref(sim._simulation.engine.session)]
            del sim
            gc.collect()
        assert sessions[0]() is None
    """
    report = tpusim.run(script(tmp_path, body))
    assert (report.status, report.launches) == ("ok", 3)


def test_a_simulator_made_in_a_thread_takes_the_flags_and_is_in_the_report(tmp_path):
    body = "import threading\nrun = lambda: tpusim.replicate(tpusim.Simulator())(np.sin)(np.ones(4))\n"
    report = tpusim.run(script(tmp_path, body + "threading.Thread(target=run).start()"), tpu="v5e-4")
    assert (report.status, report.tpu, report.launches) == ("ok", "v5e-4", 1)


@pytest.mark.parametrize(
    ("code", "status", "exit_code"), [(0, "ok", 0), (3, "runtime_error", 3), (256, "runtime_error", 1)]
)
def test_a_script_that_exits_with_an_error_is_not_ok(tmp_path, code, status, exit_code):
    report = tpusim.run(script(tmp_path, HANGS + f"step(np.ones(2)); sys.exit({code})"))
    assert (report.status, report.exit_code) == (status, exit_code)


@pytest.mark.parametrize(
    ("own", "flags", "ignored"),
    [
        ("'v3-8'", {"tpu": "v5e-8"}, ["--tpu v5e-8"]),
        ("'v5e-8'", {"tpu": "v3-8"}, ["--tpu v3-8"]),
        ("precision='tpu', seed=1", {"precision": "exact", "seed": 0}, ["--precision exact", "--seed 0"]),
        ("'v5e-8'", {"tpu": "v5litepod-8"}, []),
        ("'v5e-8'", {}, []),
        ("", {"tpu": "v5e-8"}, []),
    ],
)
def test_a_flag_that_the_script_overrides_is_named(tmp_path, own, flags, ignored):
    report = tpusim.run(script(tmp_path, f"tpusim.replicate(tpusim.Simulator({own}))(np.sin)(np.ones(8))"), **flags)
    assert [each.message.partition(" had no effect")[0] for each in report.findings] == ignored


def test_an_estimate_names_an_overridden_slice_too(tmp_path):
    source = script(tmp_path, "tpusim.replicate(tpusim.Simulator('v3-8'))(np.sin)(np.ones(8))")
    assert "flag_ignored" in kinds(tpusim.estimate(source, tpu="v5e-8"))
    assert "flag_ignored" not in kinds(tpusim.estimate(source))


def run_with_jax(folder, body):
    """In a process of its own, since JAX settles on its devices once."""
    pytest.importorskip("jax")
    source = script(folder, "import jax\n" + textwrap.dedent(body))
    done = command("run", source, "--tpu", "v5e-4", "--json", folder / "r.json")
    return done, json.loads((folder / "r.json").read_text())


def test_a_jax_script_that_imports_tpusim_runs_on_the_slice(tmp_path):
    body = """
        try:
            print(jax.numpy.arange(4.0).sum(), jax.devices()[0].platform, jax.device_count())
        except tpusim.OutOfMemory:
            pass
        print(tpusim.estimate(lambda x: x @ x, jax.ShapeDtypeStruct((128, 128), "float32"), tpu="v4-8").status)
        print(jax.numpy.ones(2).sum(), jax.device_count())
    """
    done, report = run_with_jax(tmp_path, body)
    assert done.stdout.split() == ["6.0", "tpu", "4", "ok", "2.0", "4"], done.stderr
    assert (report["status"], report["launches"] > 0) == ("ok", True)


def test_jax_beside_a_simulator_that_ran_nothing_is_unverified(tmp_path):
    done, report = run_with_jax(tmp_path, "with tpusim.Simulator(): jax.numpy.ones(2).sum()")
    assert (done.returncode, report["status"]) == (1, "unverified")
    assert "tpusim.simulate_jax()" in done.stderr


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("with tpusim.Simulator(): import model", "unverified"),
        ("with tpusim.simulate_jax(): pass\nimport model", "unverified"),
        ("import model\nif False: tpusim.replay", "unverified"),
        ("def debug(sim: tpusim.Simulator): pass\nimport model", "ok"),
        ("tpusim.run('collectives')\nimport model", "ok"),
    ],
)
def test_jax_in_another_module_does_not_pass_unseen(tmp_path, body, status):
    pytest.importorskip("jax")
    (tmp_path / "model.py").write_text("import jax\nprint(jax.numpy.ones(2).sum().device.platform)")
    done = command("run", script(tmp_path, body))
    assert done.stderr.startswith(status)
    assert done.stdout.endswith("tpu\n" if "def debug" in body else "cpu\n")


def test_jax_as_a_scenarios_oracle_is_only_a_finding(tmp_path):
    body = "assert tpusim.replicate(tpusim.Simulator())(np.abs)(np.ones(4))[0] == jax.numpy.abs(-1)"
    done, report = run_with_jax(tmp_path, body)
    assert (done.returncode, [each["kind"] for each in report["findings"]]) == (0, ["not_simulated"])
