import subprocess
import sys
from functools import partial

import pytest

import tpusim
from support.paths import ROOT


def test_every_public_name_exists_and_is_documented():
    manual = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    assert [name for name in tpusim.__all__ if not (getattr(tpusim, name) and name in manual)] == []


@pytest.mark.parametrize(
    "source",
    [path for folder in ("devices", "sim") for path in (ROOT / folder).rglob("*.proto")],
    ids=lambda path: path.name,
)
def test_descriptor_sets_match_their_sources(source, tmp_path):
    pytest.importorskip("grpc_tools")
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{tmp_path / 'fresh'}", source.name]
    subprocess.run(command, cwd=source.parent, check=True)
    assert (tmp_path / "fresh").read_bytes() == source.with_suffix(".binpb").read_bytes()


@pytest.mark.parametrize("keyword", ["keeps_timeline", "dump", "sed"])
def test_only_documented_keywords_are_taken(keyword):
    for call in (tpusim.Simulator, partial(tpusim.run, "collectives"), partial(tpusim.estimate, "collectives")):
        with pytest.raises(tpusim.InputError, match=f"'{keyword}' does not apply"):
            call(**{keyword: 1})
