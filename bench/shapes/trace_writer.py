"""Writes a made-up job as a trace of format version 2."""

import random
from pathlib import Path

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


class Job:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.time_us = 0.0
        self._lines = ["# tallyalloc trace 2", "time_us,op,id,size,stream,device,thread,pool"]
        self._blocks = 0

    def allocate(self, size: float, after_us: float = 20, stream: int = 0, pool: int | None = None) -> int:
        self._blocks += 1
        self.time_us += after_us
        self._add("alloc", f"{self._blocks},{max(1, int(size))},{stream}", pool)
        return self._blocks

    def free(self, *blocks: int) -> None:
        for block in blocks:
            self.time_us += 2
            self._add("free", f"{block},,")

    def end_step(self) -> None:
        self._add("step")

    def empty_cache(self) -> None:
        self._add("release")

    def create_pool(self, pool: int) -> None:
        self._add("pool_create", pool=pool)

    def save(self, path: Path) -> None:
        path.write_text("\n".join([*self._lines, ""]))

    def _add(self, op: str, block: str = ",,", pool: int | None = None) -> None:
        self._lines.append(f"{int(self.time_us)},{op},{block},cuda:0,0,{pool or ''}")
