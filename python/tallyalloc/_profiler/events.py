"""What a profile has recorded."""

from dataclasses import dataclass
from typing import NamedTuple

from .. import _core
from .._lines import Site


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}({self.line}): {self.function}"


class Event(NamedTuple):
    time_us: float
    #: "allocate", "free", "record_stream", "move", "grow", "return", "release", "out_of_memory", "step", "pause",
    #: "resume" or "bring_back".
    kind: str
    device: str
    #: Of a block, and otherwise 0.
    address: int
    #: As the ledger counts it: a block's is rounded up.
    size: int
    requested: int
    stream: int
    #: As torch numbers its pools. (0, 0) is none.
    pool: tuple[int, int]
    #: From the outermost on. A block keeps those that it was allocated under.
    tags: tuple[str, ...]
    #: From the innermost frame on. For an allocation or out-of-memory, if stacks were asked for. Otherwise
    #: it is the user's line alone, if the setting `lines` is on.
    stack: tuple[Frame, ...]
    thread: int
    #: On the device, after the event.
    allocated: int
    reserved: int

    @property
    def tag(self) -> str:
        return "/".join(self.tags)


@dataclass(frozen=True)
class History:
    events: list[Event]
    #: How many came before those.
    dropped: int

    def note(self) -> str:
        """Empty if nothing is missing."""
        text = f"The first {self.dropped} of {self.dropped + len(self.events)} events were dropped: raise max_events."
        return text if self.dropped else ""


def read(recording: _core.Recording) -> History:
    rows, dropped, numbered = recording.contents()
    stacks = {number: tuple(map(Frame._make, frames)) for number, frames in numbered.items()}

    def stack_of(kind: str, number: int, site: Site) -> tuple[Frame, ...]:
        if number in stacks or site is None or kind not in ("allocate", "out_of_memory"):
            return stacks.get(number, ())
        return (Frame(*site[:3]),)

    events = [Event._make((it[0] / 1000, *it[1:9], stack_of(it[1], it[9], it[-1]), *it[10:-1])) for it in rows]
    return History(events, dropped)
