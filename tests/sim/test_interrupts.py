"""A run that is stopped, or whose terminal is of little use, still reports and shows no traceback."""

import json
import os
import signal
import subprocess
import sys

import pytest

import tpusim
from support.programs import command, script

ENDLESS = """
    import time
    with tpusim.Simulator() as sim:
        step = tpusim.replicate(sim)(lambda x: tpusim.outside_compilation(np.sin, x * 2, returns=x) + 1)
        for _ in range(3):
            step(np.ones(8))
        while True:
            print("stepped", flush=True)
            time.sleep(0.01)
"""
STOPS = {
    "Ctrl-C": (lambda process: process.send_signal(signal.SIGINT), 130),
    "SIGTERM": (lambda process: process.terminate(), -signal.SIGTERM),
    "a closed pipe": (lambda process: process.stdout.close(), 141),
}


@pytest.mark.parametrize("cause", STOPS)
def test_a_stopped_run_writes_what_it_has(tmp_path, cause):
    stop, code = STOPS[cause]
    files = "--json", "r.json", "--html", "r.html", "--trace", "r.pftrace", "--record", "r.tpurec"
    with subprocess.Popen(
        [sys.executable, "-m", "tpusim", "run", script(tmp_path, ENDLESS), *files],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits "ignore".
    ) as process:
        process.stdout.readline()
        stop(process)
        try:
            assert process.wait(30) == code
        finally:
            process.kill()
        assert "Traceback" not in process.stderr.read()
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["status"], report["launches"], report["digest"]) == ("interrupted", 3, "")
    assert cause in report["findings"][0]["message"]
    assert cause in (tmp_path / "r.html").read_text()
    assert (tmp_path / "r.pftrace").stat().st_size
    assert tpusim.replay(tmp_path / "r.tpurec").launches == 3


@pytest.mark.parametrize("verb", [tpusim.run, tpusim.compile, tpusim.estimate, tpusim.explore])
def test_every_verb_replaces_an_earlier_ok_when_it_is_interrupted(tmp_path, verb):
    source = "with tpusim.Simulator() as sim:\n    tpusim.replicate(sim)(np.sin)(np.ones(8))\n"
    assert verb(script(tmp_path, source), json=tmp_path / "r.json").ok
    with pytest.raises(KeyboardInterrupt):
        verb(script(tmp_path, source + "raise KeyboardInterrupt"), json=tmp_path / "r.json")
    assert json.loads((tmp_path / "r.json").read_text())["status"] == "interrupted"


@pytest.mark.parametrize(("name", "encoding"), [("訓練.py", "cp1252"), (os.fsdecode(b"caf\xe9.py"), "utf-8")])
def test_any_name_can_be_shown_in_any_encoding(tmp_path, name, encoding):
    body = "lambda x: tpusim.cond(x > 0, tpusim.cross_replica_sum, abs, x)"
    script(tmp_path, f"tpusim.replicate(tpusim.Simulator())({body})(np.arange(8.0))", name)
    files = "--json", "r.json", "--html", "r.html", "--trace", "r.pftrace"
    for words in (("run", name, "--record", "r.tpurec"), ("replay", "r.tpurec")):
        done = command(*words, *files, cwd=tmp_path, env=os.environ | {"PYTHONIOENCODING": encoding}, errors="replace")
        assert "The program hangs" in done.stdout + done.stderr
        assert "Traceback" not in done.stderr


def test_a_summary_that_cannot_be_printed_is_one_line_and_the_report_is_written(tmp_path):
    with open("/dev/full", "w") as full:
        words = [sys.executable, "-m", "tpusim", "run", "collectives", "--json", "r.json"]
        done = subprocess.run(words, cwd=tmp_path, stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert done.returncode
    assert "No space left on device" in done.stderr
    assert (tmp_path / "r.json").exists()
