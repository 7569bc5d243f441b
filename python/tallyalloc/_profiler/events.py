"""What a profile has recorded."""

from dataclasses import dataclass
from typing import NamedTuple

from .. import _core

#: Address, requested bytes, stream, pool and tags.
Block = tuple[int, int, int, tuple[int, int], tuple[str, ...]]


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"{self.file}({self.line}): {self.function}"


class Event(NamedTuple):
    time_us: float
    #: "allocate", "free", "record_stream", "move", "grow", "return", "release" or "out_of_memory".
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
    #: From the innermost frame on. For an allocation or out-of-memory, if stacks were asked for.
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
    return History([Event._make((it[0] / 1000, *it[1:9], stacks.get(it[9], ()), *it[10:])) for it in rows], dropped)
