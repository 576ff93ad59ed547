import re
import subprocess
import sys
from functools import partial

import pytest

import tpusim
from support.paths import ROOT


def code_in(*pages):
    """The names that these pages set as code."""
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    return re.findall(r"`([^`\n]+)`", re.sub(r"(?s)```.*?```", "", text))


def test_every_public_name_exists_and_has_an_entry_in_the_manual():
    pages = [ROOT / "docs" / name for name in ("reference.md", "scenarios.md", "estimating.md")]
    entry = re.compile(r"(?:@|with )?(?:tpusim\.)?(\w+)(\(.*)?")
    documented = {found[1] for code in code_in(*pages) if (found := entry.fullmatch(code))}
    assert [name for name in tpusim.__all__ if not (getattr(tpusim, name) and name in documented)] == []


def test_the_map_has_every_folder():
    packages = (path.parent for top in ("channels", "devices", "sim") for path in (ROOT / top).rglob("__init__.py"))
    folders = {f"{package.relative_to(ROOT).as_posix()}/" for package in packages}
    assert folders - set(code_in(ROOT / "docs" / "architecture.md")) == set()


def test_the_files_that_the_manual_names_exist():
    named = code_in(ROOT / "README.md", *(ROOT / "docs").glob("*.md"))
    paths = (
        code for code in named if re.fullmatch(r"(\.ci|benchmarks|channels|devices|sim|tests|tools)/[\w./-]*", code)
    )
    assert sorted({path for path in paths if not (ROOT / path).exists()}) == []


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
