"""Seeded lists of what a program would like to do. `writer.py` makes a program of such a list.

A wish names things by numbers, which pick among whatever exists by then. So any wish can be dropped from a list, and
the rest still make a program.
"""

import random
from typing import NamedTuple

KIB, MIB = 1 << 10, 1 << 20


class Wish(NamedTuple):
    kind: str
    #: Any number of choices are drawn from this.
    seed: int
    #: For a capture: what is captured.
    body: tuple = ()


class Plan(NamedTuple):
    wishes: tuple
    #: It runs with expandable_segments:False, as vLLM and SGLang do.
    segments: bool

    @property
    def pauses(self):
        return any(it.kind in PAUSES for it in self.wishes)


ALWAYS = {"allocate": 30, "free": 24, "progress": 12, "synchronize": 2}
#: Each program has some of these, so that rare ones meet often enough.
SOMETIMES = (
    {"read_elsewhere": 14, "hand_over": 8},
    {"empty_cache": 4, "empty_cache_under_a_library": 1},
    {"capture": 8, "replay": 14, "drop_graph": 3, "free_used": 8},
    {"library_capture": 5, "replay": 8, "drop_graph": 2, "free_used": 4},
    {"receive": 5, "arrive": 1},
    {"allocate_in_pool": 6, "drop_pool": 2},
    {"spike": 2, "idle": 4},
    {"read_on_peer": 5},
    {"free_in_thread": 6},
)
#: A pause waits for the device, which would hide other faults. So only some programs have these.
PAUSES = {"pause_tensors": 4, "resume_tensors": 3, "take_turns": 3, "allocate_in_region": 10}
OTHER_USERS = {"library_takes_memory": 3, "neighbour_takes_memory": 1}
CAPTURED = {
    "scratch": 5,
    "output": 4,
    "workspace": 5,
    "input": 5,
    "pool_scope": 3,
    "empty_cache": 4,
    "library_body": 1,
    "free": 2,
    "allocate_in_thread": 1,
}


def size_from(dice):
    return dice.choice(
        [
            dice.randint(1, 64 * KIB),
            dice.randint(1, MIB),
            dice.randint(MIB + 1, 10 * MIB),
            dice.randint(10 * MIB, 64 * MIB),
            dice.choice([2, 4, 16, 16, 32, 32]) * MIB,
        ]
    )


def plan(seed):
    dice = random.Random(seed)
    weights = dict(ALWAYS)
    for group in SOMETIMES:
        if dice.random() < 0.5:
            weights |= group

    def draw(table, count):
        return [Wish(kind, dice.getrandbits(32)) for kind in dice.choices(list(table), list(table.values()), k=count)]

    wishes = [Wish("external_stream", 0)] if dice.random() < 0.25 else []
    for wish in draw(weights, dice.randint(20, 90)):
        body = draw(CAPTURED, dice.randint(1, 9)) if wish.kind.endswith("capture") else ()
        wishes.append(wish._replace(body=tuple(body)))
    segments = dice.random() < 0.25
    for wish in draw(PAUSES, dice.randint(4, 14)) if dice.random() < 0.3 else ():
        wishes.insert(dice.randint(len(wishes) // 4, len(wishes)), wish)
    for wish in draw(OTHER_USERS, dice.randint(1, 4)) if dice.random() < 0.4 else ():
        wishes.insert(dice.randint(len(wishes) // 4, len(wishes)), wish)
    return Plan(tuple(wishes), segments)
