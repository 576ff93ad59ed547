"""The scenarios that come with tpusim."""

import ast
from importlib.resources import files
from pathlib import Path


def bundled_scenarios() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(str(files("tpusim.scenarios"))).glob("[a-z]*.py"))}


def headline(script: Path) -> str:
    return (ast.get_docstring(ast.parse(script.read_bytes())) or "").partition("\n")[0]
