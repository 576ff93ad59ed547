"""The two orders in which the parts can run."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from tpusim.tf.graph.ir import Function, Node, Ref
from tpusim.tf.graph.ops import make_node
from tpusim.tf.passes.edit import Library, Names, argument, identity_n, outputs, with_arguments, with_functions
from tpusim.tf.passes.embedding.step import Pieces, pick
from tpusim.tf.passes.embedding.tags import Part

_Step: TypeAlias = dict[Ref, Ref]  # For one step, where each value of the original function now is.
_ON_SPARSE_CORES = {Part.FORWARD, Part.BACKWARD}


class _Block:
    """A list of calls in the making. Each waits for those earlier ones that it could otherwise disturb."""

    def __init__(self, names: Names, pieces: Pieces, after: Sequence[str] = ()) -> None:
        self.nodes: list[Node] = []
        self._names, self._pieces, self._after = names, pieces, tuple(after)
        self._calls: list[tuple[str, Part, _Step]] = []

    def run(self, step: _Step, *parts: Part) -> None:
        for part in parts:
            piece = self._pieces[part]
            earlier = [
                name
                for name, other, its_step in self._calls
                if its_step is step
                or other is part
                or {other, part} == _ON_SPARSE_CORES
                or piece.conflicts_with(self._pieces[other])
            ]
            call = self._add(part, "StatefulPartitionedCall", [piece.function], pick(step, piece.inputs), earlier)
            self._calls.append((call.name, part, step))
            step.update(zip(piece.outputs, outputs(call), strict=True))

    def then(self, name: str, op: str, functions: Sequence[Function], inputs: Sequence[Ref], **attrs: Any) -> list[Ref]:
        """A node that follows all before it, and precedes all after it."""
        node = self._add(name, op, functions, inputs, [each for each, _, _ in self._calls], **attrs)
        self._calls, self._after = [], (node.name,)
        return outputs(node)

    def _add(
        self,
        name: str,
        op: str,
        functions: Sequence[Function],
        inputs: Sequence[Ref],
        after: Iterable[str],
        **attrs: Any,
    ) -> Node:
        node = with_functions(Node(self._names.fresh(name), op, attrs=attrs), functions)
        self.nodes.append(make_node(node.name, op, inputs, node.attrs, control=(*self._after, *after)))
        return self.nodes[-1]

    def function(self, name: str, arguments: Sequence[Node], results: Iterable[Ref]) -> Function:
        effects = tuple(node.name for node in self.nodes)
        return with_arguments(Function(tuple(self.nodes), name, tuple(results), effects), arguments)


def sequence(function: Function, pieces: Pieces) -> Function:
    """The same function, as a call of each part in turn."""
    block = _Block(Names(node.name for node in function.arguments), pieces)
    step = {Ref(node.name): Ref(node.name) for node in function.arguments}
    block.run(step, *Part)
    return replace(
        block.function(function.name, function.arguments, pick(step, function.results)), attrs=function.attrs
    )


class Pipeline:
    """Rewrites a loop so that the TensorCores work on one step while the SparseCores end the last and start the next.

    if there is a step 0:
        N0 F0
        if there is a step 1:
            T0 N1 F1
            while there is a step i:  B(i-2) T(i-1) N(i) F(i)
            B(n-2)
        T(n-1) B(n-1)
    """

    def __init__(self, condition: Function, body: Function, pieces: Pieces, library: Library) -> None:
        self._condition, self._body, self._pieces, self._library = condition, body, pieces, library
        self._state = [Ref(node.name) for node in body.arguments]
        # These are handed on as they are, so that the later passes still see which of them are constants.
        self._fixed = [ref for ref, result in zip(self._state, body.results, strict=True) if ref == result]
        started = (*self._state, *pieces[Part.NON_TPU].outputs, *pieces[Part.FORWARD].outputs)
        self._started = [ref for ref in started if ref not in self._fixed]  # What a step has before T.
        self._unapplied = [ref for ref in pieces[Part.BACKWARD].inputs if ref not in self._fixed]

    def nodes_for(self, loop: Node, names: Names) -> list[Node]:
        block = _Block(names, self._pieces, loop.control)
        first = dict(zip(self._state, loop.inputs, strict=True))
        results = self._choose(block, "has_step_0", first, first, self._state, self._some_steps, self._no_steps)
        return [*block.nodes, identity_n(loop.name, results, loop.dtypes, [block.nodes[-1].name])]

    def _no_steps(self, block: _Block, step: _Step) -> list[Ref]:
        return pick(step, self._state)

    def _some_steps(self, block: _Block, step: _Step) -> list[Ref]:
        block.run(step, Part.NON_TPU, Part.FORWARD)
        passed = [*self._fixed, *self._started]
        return self._choose(block, "has_step_1", self._next(step), step, passed, self._many_steps, self._last_step)

    def _last_step(self, block: _Block, step: _Step) -> list[Ref]:
        block.run(step, Part.CORE, Part.BACKWARD)
        return pick(step, self._body.results)

    def _many_steps(self, block: _Block, step: _Step) -> list[Ref]:
        state = self._carried(step, self._advance(block, step))
        layout = [self._unapplied, self._started]
        functions = [self._define("goes_on", layout, self._goes_on), self._define("overlapped", layout, self._overlap)]
        ended = block.then("pipeline", "While", functions, state)
        behind, ahead = self._steps([*state[: len(self._fixed)], *ended[len(self._fixed) :]], layout)
        block.run(behind, Part.BACKWARD)
        return self._last_step(block, ahead)

    def _goes_on(self, block: _Block, behind: _Step, ahead: _Step) -> list[Ref]:
        return [self._test(block, self._next(ahead))]

    def _overlap(self, block: _Block, behind: _Step, ahead: _Step) -> list[Ref]:
        block.run(behind, Part.BACKWARD)
        return self._carried(ahead, self._advance(block, ahead))

    def _advance(self, block: _Block, step: _Step) -> _Step:
        """Give the TensorCores this step, and start the next."""
        block.run(step, Part.CORE)
        following = self._next(step)
        block.run(following, Part.NON_TPU, Part.FORWARD)
        return following

    def _next(self, step: _Step) -> _Step:
        """The state that the next step starts from. Until T has run, what it will give keeps its old value."""
        return {ref: step.get(result, step[ref]) for ref, result in zip(self._state, self._body.results, strict=True)}

    def _carried(self, behind: _Step, ahead: _Step) -> list[Ref]:
        return [*pick(ahead, self._fixed), *pick(behind, self._unapplied), *pick(ahead, self._started)]

    def _steps(self, values: Sequence[Ref], layout: Sequence[Sequence[Ref]]) -> list[_Step]:
        """The inverse of listing the fixed values, and then each step's own."""
        rest = iter(values)
        fixed = {ref: next(rest) for ref in self._fixed}
        return [fixed | {ref: next(rest) for ref in refs} for refs in layout]

    def _test(self, block: _Block, state: _Step) -> Ref:
        return block.then("condition", "StatefulPartitionedCall", [self._condition], pick(state, self._state))[0]

    def _choose(
        self,
        block: _Block,
        name: str,
        tested: _Step,
        step: _Step,
        passed: Sequence[Ref],
        *branches: Callable[[_Block, _Step], list[Ref]],
    ) -> list[Ref]:
        own = [ref for ref in passed if ref not in self._fixed]
        functions = [self._define(branch.__name__.lstrip("_"), [own], branch) for branch in branches]
        answer = self._test(block, tested)
        dtype = self._condition.dtype(self._condition.results[0])
        return block.then(name, "If", functions, [answer, *pick(step, [*self._fixed, *own])], Tcond=dtype)

    def _define(self, name: str, layout: Sequence[Sequence[Ref]], fill: Callable[..., list[Ref]]) -> Function:
        names = Names()
        refs = [*self._fixed, *(ref for refs in layout for ref in refs)]
        arguments = [argument(names.fresh(ref.node), self._body.dtype(ref)) for ref in refs]
        block = _Block(names, self._pieces)
        results = fill(block, *self._steps([Ref(node.name) for node in arguments], layout))
        return self._library.add(block.function(f"{self._body.name}_{name}", arguments, results))
