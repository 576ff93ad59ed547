"""Mistakes with files get one line, exit code 2 and no output."""

import sys

import numpy as np
import pytest

from support.programs import round_trip, rows, save
from tpusim.cli import main

X = rows()["x"]
FILES = {
    "nested.toml": "base = " + "[" * 5000,
    "huge.toml": 'base = "v5e"\nhbm_bytes = ' + "9" * 400,
    "kind.pbtxt": 'node { name: "y" op: "NoOp" attr { key: "_tpu_replicate" value { i: 1 } } }',
}
ARRAYS = {
    "rows.npz": {"x": X},
    "unnamed.npz": {"arr_0": X},
    "twice.npz": {"x": X, "x:0": -X},
    "dates.npz": {"x": X.astype(np.int64).astype("M8[s]")},
    "pickled.npz": {"x": X.astype(object)},
}


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("graph.pb --inputs unnamed.npz", "The inputs have no names"),
        ("graph.pb --inputs twice.npz", "give 'x:0' twice"),
        ("graph.pb --inputs dates.npz", "but the program takes float32[2,3]"),
        ("graph.pb --inputs pickled.npz", "Save numbers or fixed-width text"),
        ("graph.pb --tpu nested.toml", "Cannot use the chip file"),
        ("graph.pb --tpu huge.toml", "Cannot use the chip file"),
        ("kind.pbtxt", "'_tpu_replicate' that is not of the kind string"),
        (".", "saved_model.pb"),
        ("a" * 300, "There is no file"),
        ("graph.pb --json " + "a" * 300, "Cannot write"),
        pytest.param(
            "graph.pb --inputs rows.npz --record /dev/full",
            "No space left",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full"),
        ),
    ],
    ids=lambda text: text[:40],
)
def test_the_message_names_the_cause(tmp_path, monkeypatch, capsys, words, complaint):
    monkeypatch.chdir(tmp_path)
    save(round_trip(), tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    for name, arrays in ARRAYS.items():
        np.savez(name, **arrays)
    before = set(tmp_path.iterdir())
    assert main(["run", *words.split(), *["--fetch", "y"] * (words != "."), "--outputs", "out.npz"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert complaint in line
    assert set(tmp_path.iterdir()) == before
