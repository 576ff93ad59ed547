"""No output takes the place of an input, and a write that fails costs nothing that was there."""

import json
import os
import resource
import signal
import stat
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tpusim
from support.programs import command, round_trip, rows, save, script

STEPS = """
    import os, sys
    with tpusim.Simulator() as sim:
        step = tpusim.replicate(sim)(np.tanh)
        for n in range({steps}):
            step(np.random.normal(size=(8, 256)))
        {then}
"""
FLAGS = ("record", "json", "outputs", "trace", "html")


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def job(name="job.py", steps=1, then=""):
    return script(Path(), STEPS.format(steps=steps, then=then), name)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def refused(verb, *arguments, **options):
    before = contents()
    with pytest.raises(tpusim.InputError, match="overwrite") as caught:
        verb(*arguments, **options)
    assert contents() == before
    return str(caught.value)


@pytest.mark.parametrize("flag", FLAGS)
@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_no_output_replaces_the_program_by_any_name(flag, link):
    link(job(), "alias.json")
    for name in ("job.py", "./sub/../job.py", "alias.json"):
        Path("sub").mkdir(exist_ok=True)
        assert "also an input" in refused(tpusim.run, "job.py", **{flag: name})


def test_no_output_replaces_another_input():
    graph = save(round_trip(), Path())
    np.savez("x.npz", **rows())
    Path("chip.toml").write_text('name = "mine"\n')
    Path("settings.json").write_text("{}")
    tpusim.run(job(), record="a.tpurec")
    refused(tpusim.run, graph, inputs="x.npz", fetch="y", outputs="x.npz")
    refused(tpusim.run, "job.py", tpu="chip.toml", json="chip.toml")
    refused(tpusim.estimate, "job.py", tpu=["v3-8", "chip.toml"], html="chip.toml")
    refused(tpusim.run, "job.py", args=["--config=settings.json"], json="settings.json")
    refused(tpusim.explore, "job.py", record="job.py")
    refused(tpusim.replay, "a.tpurec", trace="a.tpurec")
    refused(tpusim.diff, "a.tpurec", "a.tpurec", json="a.tpurec")
    refused(tpusim.Simulator, record="job.py")


def test_files_that_only_look_like_outputs_are_kept():
    Path("config.json").write_text('{"rate": 0.1}')
    Path("__init__.py").touch()
    np.savez("weights.npz", w=np.ones(3))
    refused(tpusim.run, job(then="open('config.json').close()"), json="config.json")
    refused(tpusim.run, job(), json="__init__.py")
    before = contents()
    with pytest.raises(tpusim.InputError, match=r"no outputs, so weights\.npz was left"):
        tpusim.run("job.py", outputs="weights.npz")
    assert contents() == before


def test_two_outputs_cannot_share_a_file():
    assert "given to --json" in refused(tpusim.run, job(), json="out", html="./out")


def test_a_dump_does_not_replace_the_graph_that_it_is_of():
    assert tpusim.compile(save(round_trip(), Path()), fetch="y", dump="dump").ok
    refused(tpusim.compile, min(Path("dump").glob("*.pbtxt")), fetch="y", dump="dump")


@pytest.mark.parametrize("flag", FLAGS)
def test_a_flag_that_swallowed_a_scripts_name_does_not_destroy_it(flag):
    job("train.py"), job("other.py")
    before = contents()
    done = command("run", f"--{flag}", "train.py", "other.py")
    assert (done.returncode, contents()) == (2, before)
    assert "would overwrite train.py" in done.stderr


def test_an_output_replaces_an_earlier_one_whatever_its_name_and_keeps_its_mode():
    graph, files = save(round_trip(), Path()), {flag: f"the_{flag}" for flag in FLAGS}
    tpusim.run(graph, inputs=rows(), fetch="y", **files)
    for name in files.values():
        os.chmod(name, 0o600)
    before = contents()
    tpusim.run(graph, inputs=rows(seed=1), fetch="y", steps=2, **files)
    assert {path.name for path, data in contents().items() if data != before.get(path)} == set(files.values())
    assert {stat.S_IMODE(os.stat(name).st_mode) for name in files.values()} == {0o600}


def test_a_link_is_followed_and_stays_a_link():
    Path("store").mkdir()
    os.symlink("store/report.json", "latest.json")
    tpusim.run(job(), json="latest.json")
    assert Path("latest.json").is_symlink()
    assert json.loads(Path("store/report.json").read_text())["launches"] == 1


def test_outputs_land_where_the_command_was_typed():
    Path("sub").mkdir()
    job(then="os.chdir('sub')")
    words = [word for flag in FLAGS for word in (f"--{flag}", f"the_{flag}")]
    assert command("run", "job.py", *words).returncode == 0
    assert {path.name for path in Path().glob("the_*")} == {f"the_{flag}" for flag in FLAGS}
    assert not any(Path("sub").iterdir())


def test_a_report_on_standard_output_follows_what_the_script_printed():
    job(then="print('first')")
    with open("log", "w") as log:
        subprocess.run(
            [sys.executable, "-m", "tpusim", "run", "job.py", "--json", "/dev/stdout"], stdout=log, check=True
        )
    first, _, report = Path("log").read_text().partition("\n")
    assert (first, json.loads(report)["status"]) == ("first", "ok")


def test_a_second_run_cannot_write_a_recording_that_is_being_written():
    with tpusim.Simulator(record="shared.tpurec") as sim:
        step = tpusim.replicate(sim)(np.sin)
        step(np.ones(8))
        second = command("run", job(), "--record", "shared.tpurec")
        step(np.zeros(8))
    assert second.returncode == 2
    assert "another run is writing it" in second.stderr
    assert tpusim.replay("shared.tpurec").digest == sim.report().digest


@pytest.mark.parametrize(("flag", "room"), [("record", 50_000), ("html", 2_000), ("json", 100), ("trace", 100)])
def test_a_full_disk_leaves_the_older_file(flag, room):
    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    tpusim.run(job(), **{flag: "out"})
    job(steps=20)
    before = contents()
    done = command("run", "job.py", f"--{flag}", "out", preexec_fn=fill_the_disk)
    assert (done.returncode, contents()) == (2, before)
    assert done.stderr.endswith("out: File too large.\n")


def test_one_output_that_fails_does_not_cost_the_others():
    Path("gone").mkdir()
    with pytest.raises(tpusim.InputError, match="there is no folder"):
        tpusim.run(job(then="os.rmdir('gone')"), json="gone/report.json", html="page.html")
    assert Path("page.html").stat().st_size


def test_a_killed_run_leaves_what_it_recorded_and_the_older_recording():
    tpusim.run(job(steps=5), record="run.tpurec")
    assert command("run", job(steps=2, then="os.kill(os.getpid(), 9)"), "--record", "run.tpurec").returncode == -9
    (older,) = Path().glob(".run.tpurec.*.old")
    assert [tpusim.replay(each).launches for each in ("run.tpurec", older)] == [2, 5]
