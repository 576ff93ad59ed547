"""When a function is worth compiling for another signature."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field

from tpusim.channels.findings import Finding

_COMPILATIONS_MAX = 10
_EXECUTIONS_PER_COMPILATION_MIN = 50
_REQUESTS_MIN = 2


@dataclass
class Profile:
    """The history of one function."""

    executions: int = 0
    is_megamorphic: bool = False
    requests: Counter[Hashable] = field(default_factory=Counter)

    def count_execution(self, compilations: int) -> bool:
        """Whether this is the execution at which the function turns megamorphic, which it then stays."""
        self.executions += 1
        is_wasteful = (
            compilations > _COMPILATIONS_MAX and self.executions < _EXECUTIONS_PER_COMPILATION_MIN * compilations
        )
        turns = is_wasteful and not self.is_megamorphic
        self.is_megamorphic |= turns
        return turns

    def wants_lazily(self, signature: Hashable) -> bool:
        """Count a request for a signature that is not compiled, and say whether it now should be."""
        if self.is_megamorphic:
            return False
        self.requests[signature] += 1
        return self.executions == 1 or self.requests[signature] >= _REQUESTS_MIN


def megamorphic(place: str, compilations: int, executions: int, *, is_lazy: bool) -> Finding:
    outcome = "From now on its new signatures run on the host" if is_lazy else "It has no fallback, so this will go on"
    return Finding(
        "megamorphic",
        f"{place} is megamorphic: it was compiled {compilations} times in {executions} executions. {outcome}.",
        remedy="pad its inputs to a few fixed shapes, and keep changing values out of sizes and axes.",
        places=[place],
    )
