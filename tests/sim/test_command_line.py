import json
import os
import pty
import re
import subprocess
import sys
from importlib.metadata import version

import ml_dtypes
import numpy as np
import pytest

import tpusim
from support.graphs import Builder
from support.programs import command, round_trip, rows, save, script
from tpusim.cli import main
from tpusim.frontends.bundled import bundled_scenarios
from tpusim.tf.graph.dtypes import DType


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(round_trip(), tmp_path)
    np.savez("in.npz", **rows())
    return tmp_path


def test_a_run_prints_a_summary_and_writes_its_files(folder, capsys):
    assert (
        main(["run", "graph.pb", "--inputs", "in.npz", "--fetch", "y:0", "--outputs", "out.npz", "--json", "r.json"])
        == 0
    )
    printed = capsys.readouterr().out
    for line in (
        r"outputs +y:0 +float32\[2,3\]",
        "core ops .*Exp",
        "host ops .*Sin",
        r"host_compute_channel_\S+ +4 messages +48 B",
        "simulated",
    ):
        assert re.search(line, printed), printed
    np.testing.assert_allclose(np.load("out.npz")["y:0"][0], np.exp(np.sin(rows()["x"] ** 2)).sum(0), rtol=1e-5)
    report = json.loads((folder / "r.json").read_text())
    assert report["status"] == "ok"
    assert set(report["time"]) == {"compute", "collective", "host_wait", "launch"}
    assert [device["kind"] for device in report["devices"]] == ["host", "core", "core"]


def test_compile_shows_the_split_without_inputs_and_dumps_each_stage(folder, capsys):
    assert main(["compile", "graph.pb", "--dump", "stages"]) == 0
    assert re.search("(?s)core ops.*Exp.*host ops.*Sin.*channels +host_compute_channel_c_", capsys.readouterr().out)
    names = " ".join(sorted(os.listdir("stages")))
    assert re.search(r"input.pbtxt .*extract_outside_compilation.pbtxt .*\.hlo\.pb .*\.hlo\.txt", names)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("absent.pb --fetch y", "no file absent.pb"),
        ("deadlok", "Did you mean deadlock"),
        ("graph.pb --inputs in.npz", "Nothing to run"),
        ("graph.pb --inputs in.npz --fetch z:0", "no node 'z'"),
        ("graph.pb --inputs in.npz --fetch y:1", "has 1 outputs"),
        ("graph.pb --fetch y", "No value was given for 'x' (float32[2,3])"),
        ("graph.pb --inputs wide.npz --fetch y", "has the shape [2,4], but the program takes [2,3]"),
        ("graph.pb --inputs graph.pb --fetch y", "not a whole .npz"),
        ("graph.pb --inputs pickled.npz --fetch y", "pickled.npz"),
        ("graph.pb --inputs in.npz --fetch y --tpu v9-8", "Unknown TPU"),
        ("graph.pb --inputs in.npz --fetch y --steps 0", "at least 1"),
        ("graph.pb --inputs in.npz --fetch y --cores 2", "does not apply to a graph"),
        ("graph.pb --inputs in.npz --fetch y --record nowhere/r", "no folder nowhere"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(folder, capsys, words, complaint):
    np.savez("wide.npz", **rows(width=4))
    np.savez("pickled.npz", x=np.array([{}]))
    before = set(os.listdir())
    assert main(["run", *words.split(), "--outputs", "out.npz", "--json", "r.json"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line
    assert set(os.listdir()) == before


def test_a_fault_exits_with_1_and_still_writes_the_report(folder):
    done = command("run", "deadlock", "--json", "r.json", "--outputs", "out.npz")
    assert (done.returncode, json.loads((folder / "r.json").read_text())["status"]) == (1, "deadlock")
    assert "Traceback" not in done.stderr
    assert not (folder / "out.npz").exists()


def test_types_that_npz_lacks_are_widened(folder):
    g = Builder()
    g.Cast(g.const(1.5), DstT=DType.BFLOAT16, name="file")
    g.AsString(g.const(7), name="text")
    g.Identity(g.placeholder("narrow", dtype=DType.BFLOAT16), name="same")
    np.savez("in.npz", narrow=np.array(2.5, ml_dtypes.bfloat16))
    assert (
        main(["run", str(save(g, folder)), "--inputs", "in.npz", "--fetch", "file,text,same", "--outputs", "o.npz"])
        == 0
    )
    outputs = np.load("o.npz")
    assert (outputs["file"].dtype, outputs["file"], outputs["text"], outputs["same"]) == (np.float32, 1.5, b"7", 2.5)


def test_a_script_gets_its_arguments_flags_seed_and_exit_code(folder):
    body = """
        import random, sys
        with tpusim.Simulator() as sim:
            print(sys.argv[1:], __name__, sim.slice.name, random.random() == random.Random(7).random())
        sys.exit(5)
    """
    done = command("run", script(folder, body), "--tpu", "v5e-4", "--seed", "7", "--", "--tpu", "x")
    assert (done.returncode, done.stdout) == (5, "['--tpu', 'x'] __main__ v5e-4 True\n")


def test_a_script_s_own_exception_shows_only_its_frames(folder):
    done = command("run", script(folder, "def f():\n    return 1 / 0\nf()\n"))
    assert done.returncode == 1
    assert re.findall(r'File ".*?(\w+\.py)", line (\d+)', done.stderr) == [("script.py", "5"), ("script.py", "4")]


def test_a_reader_that_leaves_early_causes_no_traceback():
    words = [sys.executable, "-m", "tpusim", "scenarios"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_scenarios_are_listed(capsys):
    assert main(["scenarios"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(bundled_scenarios())


def test_a_long_run_shows_progress_on_a_terminal_and_then_erases_it(folder):
    body = """
        with tpusim.Simulator() as sim:
            tpusim.replicate(sim)(lambda x: -x)(np.zeros(8))
            input()
            print("done")
    """
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "tpusim", "run", script(folder, body)]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        while b"tpusim: 1 launch" not in shown:
            shown += os.read(ours, 4096)
        process.stdin.write(b"\n")
        process.stdin.flush()
        while b"digest" not in shown:
            shown += os.read(ours, 4096)
    os.close(ours)
    assert b"\r\x1b[Kdone\r\n" in shown


def test_a_base_run_imports_no_framework_and_no_ray(folder):
    code = (
        "import sys, tpusim; assert tpusim.run('graph.pb', inputs='in.npz', fetch='y').ok;"
        "print({'jax', 'ray', 'tensorflow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_version_is_shown():
    assert command("--version").stdout == f"tpusim {version('tpusim')}\n"


def test_a_script_that_gives_the_tpu_no_work_is_told_so(tmp_path):
    report = tpusim.run(script(tmp_path, "np.ones(3).sum()", name="TRAIN.PY"))
    assert (report.status, [finding.kind for finding in report.findings]) == ("ok", ["nothing_simulated"])
