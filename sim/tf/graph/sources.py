"""The user's source lines, to and from a GraphDef's `debug_info`."""

from typing import Any

from tpusim.devices.common.user_frames import users_line
from tpusim.tf.graph.ir import Graph


def read_sources(info: Any) -> dict[tuple[str, str], str]:
    """`file:line` of the innermost frame of the user's own, by (function, node). The main graph is function ""."""
    traces = {key: info.traces_by_id.get(number) for key, number in info.name_to_trace_id.items()}
    sources = {}
    for key, trace in {**info.traces, **traces}.items():
        if trace is None:
            continue
        frames = [*trace.file_line_cols, *(info.frames_by_id[each] for each in trace.frame_id)]
        known = (f for f in reversed(frames) if 0 <= f.file_index < len(info.files) and f.line)
        if line := users_line((info.files[f.file_index], f.line) for f in known):
            node, _, function = key.partition("@")
            sources[function, node] = line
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
