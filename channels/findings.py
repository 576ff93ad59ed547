"""What the simulator tells its user, as data."""

from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Finding:
    """One thing the user should know. Code decides by the fields; `message` is only for people."""

    kind: str
    cause: str
    remedy: str = ""
    places: Sequence[str] = ()  # The ops, programs and source lines that it is about.
    details: Sequence[str] = ()  # Further lines.
    code: str = ""  # Tells one mistake from others of its kind, where some part of tpusim needs to.
    message: str = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "places", tuple(map(str, self.places)))
        object.__setattr__(self, "details", tuple(self.details))
        fix = [f"fix: {self.remedy}"] if self.remedy else []
        object.__setattr__(self, "message", "\n  ".join([self.cause, *self.details, *fix]))
