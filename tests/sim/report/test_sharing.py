"""Reports, pages, traces, dumps and recordings get shared, so they name none of this machine's folders."""

import os
from pathlib import Path

import pytest

import tpusim
from support.programs import command, messages, script
from support.recordings import stored_tracks
from tpusim.report.folders import without_folders

PRIVATE = "top secret"
FAILURES = {
    "none": "pass",
    "the script's own": "open(Path(__file__).with_name('missing.csv'))",
    "a callback's": "call(lambda x: open(Path(__file__).with_name('missing.csv')))",
    "a compile error": "tpusim.replicate(sim)(lambda x: x @ np.ones(3))(np.ones((8, 2)))",
    "a hang": "tpusim.replicate(sim)(lambda x: tpusim.cond(x > 0, tpusim.cross_replica_sum, abs, x))(np.arange(8.0))",
}
SOURCE = """
    from pathlib import Path

    def call(function):
        tpusim.replicate(sim)(lambda x: tpusim.outside_compilation(function, x * 2, returns=x) + 1)(np.ones(8))

    with tpusim.Simulator() as sim:
        call(np.sin)
        {failure}
"""


@pytest.mark.parametrize("failure", FAILURES)
def test_no_file_names_a_folder(tmp_path, monkeypatch, failure):
    (private := tmp_path / PRIVATE).mkdir()
    (shared := tmp_path / "shared").mkdir()
    monkeypatch.chdir(shared)
    source = script(private, SOURCE.format(failure=FAILURES[failure]))
    report = tpusim.run(source, record=shared / "r.tpurec", json="r.json", html="r.html", trace="r.pftrace")
    tpusim.replay(shared / "r.tpurec", json="again.json", html="again.html")
    tpusim.diff(shared / "r.tpurec", shared / "r.tpurec", json="diff.json")
    tpusim.estimate(source, json="estimate.json", html="estimate.html")
    tpusim.compile(source, dump=shared)
    texts = {path.name: path.read_bytes() for path in shared.iterdir()}
    texts["records"] = b"".join(track.SerializeToString() for track in stored_tracks(shared / "r.tpurec"))
    assert [name for name, text in texts.items() if b"secret" in text or tmp_path.name.encode() in text] == []
    assert report.ok == (failure == "none")
    assert b"script.py:" in texts["r.json"]


def test_a_chip_file_is_named_without_its_folder(tmp_path):
    (private := tmp_path / PRIVATE).mkdir()
    (private / "chip.toml").write_text('base = "v5e"\ntopology = "2x4"\n')
    source = script(tmp_path, SOURCE.format(failure="pass"))
    done = command("run", source, "--tpu", private / "chip.toml", "--json", "r.json", "--html", "r.html", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert not [name for name in ("r.json", "r.html") if "secret" in (tmp_path / name).read_text()]


def test_a_file_under_the_working_folder_keeps_the_way_to_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    report = tpusim.run(script(tmp_path, f"open({str(tmp_path / 'data' / 'missing.csv')!r})"))
    assert messages(report).endswith(f"'data{os.sep}missing.csv'")


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("Add 'a/b' (/home/me/my work (2)/f.py:3) and (/work/lib/g.py:4)", "Add 'a/b' (f.py:3) and (lib/g.py:4)"),
        (r"Add (C:\Users\me\f.py:3)", "Add (f.py:3)"),
        ("No such file: '/home/me/data.csv'", "No such file: 'data.csv'"),
        ("see file:///home/me/page.html", "see page.html"),
        ("path:/tmp/me/a.npz, a->/tmp/me/b, PATH=/usr/bin:/tmp/me/bin", "path:a.npz, a->b, PATH=bin:bin"),
        ("sqlite:////tmp/me/a.db", "a.db"),
        ("Cannot read '/home/me/My Data/run 1/x.npz' or 'a/b'", "Cannot read 'x.npz' or 'a/b'"),
        ("No such file or directory: '/nowhere/me/checkpoints'", "No such file or directory: 'checkpoints'"),
        ("no key /params/dense/kernel", None),
        ("on /job:worker/replica:0/task:0/device:TPU:1", None),
        ("fetch dense/out:0, or a / b at f.py:3, 12 GB/s", None),
        ("https://example.com/a/b", None),
    ],
)
def test_only_absolute_paths_lose_their_folders(text, shown):
    assert without_folders(text, Path("/work")) == (shown or text)
