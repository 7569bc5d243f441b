"""The named shapes, and shapes drawn at random."""

import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import kinds
from trace_writer import GIB, Job

Shape = partial[None]

_LLAMA = partial(kinds.generate, layers=32, hidden=4096, kv_width=1024, prompt=512, tokens=2000, token_ms=25)
_OFFLOAD = partial(kinds.offload, count=1500, weight_mib=32)

NAMED: dict[str, Shape] = {
    "generate_batch_8": partial(_LLAMA, batch=8),
    "generate_batch_32": partial(_LLAMA, batch=32),
    "generate_batch_64": partial(_LLAMA, batch=64, tokens=4000, token_ms=35),
    "generate_batch_256": partial(_LLAMA, batch=256, layers=24, hidden=2048, kv_width=256, tokens=1000),
    "generate_small_model": partial(
        kinds.generate, layers=12, hidden=768, kv_width=768, batch=16, prompt=64, tokens=900, token_ms=8
    ),
    "rollouts": partial(kinds.rollouts, rounds=6, layers=16, hidden=2048, batch=64, tokens=1500, rows=2048),
    "train_small_model": partial(kinds.train, layers=6, hidden=384, rows=2048, steps=200, step_ms=30),
    "offload_under_1_mib": partial(_OFFLOAD, least_kib=512, most_kib=1024),
    "offload_1_to_4_mib": partial(_OFFLOAD, least_kib=1126, most_kib=4096),
    "keep_outputs": partial(kinds.keep_outputs, batches=3000, widest_mib=64, least_kib=512, most_kib=4096),
    "graphs_rising": partial(kinds.graphs, count=64, hidden=4096, rising=True),
    "graphs_falling": partial(kinds.graphs, count=64, hidden=4096, rising=False),
    "streams_128": partial(kinds.streams, count=128, busy=8, requests=8000, usual_mib=16),
    "random_lifetimes": partial(kinds.random_lifetimes, requests=20000, at_once=64, most_mib=400, request_ms=20),
    "accumulate": partial(kinds.accumulate, results=8, appends=8000, piece_kib=1024, append_ms=5),
    "seesaw": partial(kinds.seesaw, gib=4, small_mib=8, large_mib=512, rounds=100, round_ms=300),
    "features_then_gram": partial(kinds.features_then_gram, images=1200, dense_mib=24, pooled_kib=1536),
    "empty_each_step": partial(kinds.empty_each_step, layers=16, hidden=2048, rows=8192, steps=60, step_ms=400),
    "autotune": partial(kinds.autotune, sizes=40, activation_mib=100, most_gib=12),
    "tiles": partial(kinds.tiles, tile_kib=1300, count=2400, rounds=25),
    "small_tenant": partial(kinds.small_tenant, requests=4000, hidden=384),
    "stream_per_request": partial(kinds.stream_per_request, requests=1000, buffer_mib=64),
    "reload": partial(kinds.reload, models=30, most_layers=32, hidden=4096, run_ms=2000),
}


def drawn(seed: int) -> Shape:
    """The seeds go through the kinds in turn. Every shape fits on the simulated device."""
    draw = random.Random(seed)

    def spread(least: float, most: float) -> int:
        return round(least * math.pow(most / least, draw.random()))

    def model() -> dict[str, Any]:
        return {"layers": spread(6, 32), "hidden": 128 * spread(4, 24)}

    def neighbours() -> dict[str, int]:
        least = spread(128, 8192)
        return {"least_kib": least, "most_kib": least * spread(1, 4)}

    def generation() -> Shape:
        size, tokens, prompt = model(), spread(200, 2000), spread(16, 1024)
        kv_width = size["hidden"] // draw.choice((1, 4, 8))
        batch = min(spread(1, 256), 40 * GIB // (4 * size["layers"] * kv_width * (prompt + tokens)))
        return partial(
            kinds.generate, **size, kv_width=kv_width, batch=batch, prompt=prompt, tokens=tokens, token_ms=spread(8, 40)
        )

    def with_values(kind: Callable[..., None], **ranges: tuple[int, int]) -> Shape:
        return partial(kind, **{name: spread(*ends) for name, ends in ranges.items()})

    shapes = (
        generation(),
        partial(
            with_values(kinds.rollouts, layers=(6, 16), batch=(8, 64), tokens=(300, 1200), rows=(512, 4096)),
            rounds=4,
            hidden=128 * spread(6, 16),
        ),
        partial(with_values(kinds.train, rows=(512, 8192), step_ms=(30, 600)), **model(), steps=100),
        partial(with_values(kinds.offload, count=(100, 400), weight_mib=(12, 128)), **neighbours()),
        partial(with_values(kinds.keep_outputs, batches=(300, 1500), widest_mib=(8, 512)), **neighbours()),
        partial(with_values(kinds.graphs, count=(16, 128)), hidden=1024 * spread(2, 8), rising=draw.random() < 0.7),
        with_values(kinds.streams, count=(4, 256), busy=(2, 16), requests=(1000, 4000), usual_mib=(4, 64)),
        with_values(
            kinds.random_lifetimes, requests=(3000, 20000), at_once=(16, 256), most_mib=(32, 512), request_ms=(1, 30)
        ),
        with_values(kinds.accumulate, results=(1, 32), appends=(1000, 6000), piece_kib=(64, 2048), append_ms=(2, 30)),
        with_values(
            kinds.seesaw, gib=(1, 8), small_mib=(2, 32), large_mib=(128, 1024), rounds=(20, 80), round_ms=(100, 2000)
        ),
        generation(),
        with_values(kinds.features_then_gram, images=(200, 1000), dense_mib=(12, 48), pooled_kib=(256, 4096)),
        partial(with_values(kinds.empty_each_step, rows=(1024, 8192), step_ms=(100, 1000)), **model(), steps=40),
        with_values(kinds.autotune, sizes=(5, 30), activation_mib=(20, 400), most_gib=(2, 16)),
        partial(
            with_values(kinds.reload, models=(8, 30), run_ms=(500, 8000)), most_layers=24, hidden=512 * spread(2, 8)
        ),
        with_values(kinds.stream_per_request, requests=(200, 3000), buffer_mib=(4, 256)),
    )
    return shapes[seed % len(shapes)]


def describe(shape: Shape) -> str:
    return f"{shape.func.__name__}({', '.join(f'{key}={value}' for key, value in shape.keywords.items())})"


def play(shape: Shape, seed: int) -> Job:
    job = Job(seed)
    shape(job)
    return job
