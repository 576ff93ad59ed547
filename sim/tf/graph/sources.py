"""The user's source lines, to and from a GraphDef's `debug_info`."""

import re
from typing import Any

from tpusim.tf.graph.ir import Graph

LIBRARY_FILE = re.compile(r"(site|dist)-packages[/\\]|tensorflow[/\\]python[/\\]|__autograph_generated_file|^<frozen")


def read_sources(info: Any) -> dict[tuple[str, str], str]:
    """`file:line` of the innermost frame of the user's own, by (function, node). The main graph is function ""."""
    traces = {key: info.traces_by_id.get(number) for key, number in info.name_to_trace_id.items()}
    sources = {}
    for key, trace in {**info.traces, **traces}.items():
        if trace is None:
            continue
        frames = [*trace.file_line_cols, *(info.frames_by_id[each] for each in trace.frame_id)]
        lines = [
            f"{info.files[f.file_index]}:{f.line}" for f in frames if 0 <= f.file_index < len(info.files) and f.line
        ]
        if lines:
            node, _, function = key.partition("@")
            sources[function, node] = next(
                (line for line in reversed(lines) if not LIBRARY_FILE.search(line)), lines[-1]
            )
    return sources


def write_sources(graph: Graph, info: Any) -> None:
    files: dict[str, int] = {}
    for function, body in (("", graph), *graph.functions.items()):
        for node in body.nodes:
            file, _, line = node.source.rpartition(":")
            if file and line.isdecimal():
                trace = info.traces[f"{node.name}@{function}"]
                trace.file_line_cols.add(file_index=files.setdefault(file, len(files)), line=int(line))
    if files:
        info.files.extend(files)
