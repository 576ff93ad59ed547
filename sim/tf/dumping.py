"""Writing each stage of a graph's compilation for `--dump`."""

from itertools import count

from tpusim.runtime.session import Session
from tpusim.tf.graph.ir import Graph


class GraphDumper:
    """A session has one: `session.state(GraphDumper)`."""

    def __init__(self, session: Session) -> None:
        self._dumper = session.dumper
        self._splits = count(1)

    def write_graph(self, stage: str, graph: Graph) -> None:
        if self._dumper.is_on:
            from tpusim.tf.graph.writer import format_graph

            self._dumper.write(f"{self._dumper.next_stem(stage)}.pbtxt", format_graph(graph).encode())

    def write_split(self, graph: Graph) -> None:
        """A picture of a split graph's clusters: split.svg, then split_2.svg for a second graph, and so on."""
        if self._dumper.is_on:
            from tpusim.tf.pictures.split import split_svg

            if picture := split_svg(graph):
                number = next(self._splits)
                self._dumper.write("split.svg" if number == 1 else f"split_{number}.svg", picture.encode())
