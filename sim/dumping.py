"""Writing each stage of a compilation to a folder."""

import re
from itertools import count
from pathlib import Path

from tpusim.devices.faults import InputError
from tpusim.devices.hlo.ir import Module
from tpusim.graph.ir import Graph
from tpusim.writing import write_bytes


class Dumper:
    """Files are numbered in the order in which the stages ran. Without a folder it writes nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._numbers = count()
        self._splits = count(1)
        if folder:
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(f"Cannot make the folder {folder}: {error.strerror}.") from None

    def write_graph(self, stage: str, graph: Graph) -> None:
        if self._folder:
            from tpusim.graph.writer import format_graph

            write_bytes(self._folder / f"{self._stem(stage)}.pbtxt", format_graph(graph).encode())

    def write_split(self, graph: Graph) -> None:
        """A picture of a split graph's clusters: split.svg, then split_2.svg for a second graph, and so on."""
        if self._folder:
            from tpusim.pictures.split import split_svg

            if picture := split_svg(graph):
                number = next(self._splits)
                write_bytes(self._folder / ("split.svg" if number == 1 else f"split_{number}.svg"), picture.encode())

    def write_module(self, module: Module) -> None:
        if self._folder:
            from tpusim.devices.hlo.text import format_module
            from tpusim.recordings.provenance import portable_module

            stem = self._stem(module.name)
            write_bytes(self._folder / f"{stem}.hlo.txt", format_module(module).encode())
            write_bytes(self._folder / f"{stem}.hlo.pb", portable_module(module))

    def _stem(self, name: str) -> str:
        return f"{next(self._numbers):02}_{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:100]}"
