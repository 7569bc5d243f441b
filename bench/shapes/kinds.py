"""Kinds of job that the recorded traces lack. Each function plays one, and its arguments give the shape."""

import math
from collections import deque
from collections.abc import Iterator

from trace_writer import GIB, KIB, MIB, Job

VOCABULARY = 32000


def _keep(job: Job, gib: float) -> None:
    """Memory that stays for the whole job."""
    for _ in range(round(gib * GIB / (64 * MIB))):
        job.allocate(64 * MIB)


def _load_model(job: Job, layers: int, hidden: int, item: int = 2) -> list[int]:
    attention, feed_forward = [hidden**2] * 4, [hidden**2 * 8 // 3] * 3
    counts = [VOCABULARY * hidden, *[*attention, *feed_forward, hidden] * layers]
    return [job.allocate(count * item) for count in counts]


def _decode(job: Job, layers: int, row: int, growth: int, prompt: int, tokens: int, token_us: float) -> None:
    """Each token replaces each layer's keys and values by copies that are `growth` bytes longer."""
    pause = token_us / (5 * layers + 1)
    caches = [[job.allocate(prompt * growth) for _ in "kv"] for _ in range(layers)]
    for token in range(1, tokens + 1):
        state = job.allocate(row, pause)
        for cache in caches:
            query = job.allocate(row, pause)
            for _ in "kv":
                cache.append(job.allocate((prompt + token) * growth, pause))
                job.free(cache.pop(0))
            ended = query, job.allocate(row * 8 // 3, pause), state
            state = job.allocate(row, pause)
            job.free(*ended)
        job.free(state)
        job.end_step()
    for cache in caches:
        job.free(*cache)


def _train_step(job: Job, layers: int, hidden: int, tokens: int, step_us: float) -> None:
    pause, row = step_us / (13 * layers), 2 * tokens * hidden
    saved, gradients = [], []
    for _ in range(layers):
        workspace = job.allocate(3 * row, pause)
        saved.append([job.allocate(rows * row, pause) for rows in (1, 1, 3, 1, 4, 4)])
        job.free(workspace)
    logits, their_gradient = (job.allocate(4 * tokens * VOCABULARY, pause) for _ in range(2))
    job.free(logits)
    flowing = job.allocate(row, pause)
    job.free(their_gradient)
    while saved:
        ended = job.allocate(4 * row, pause), flowing, *saved.pop()
        gradients += [job.allocate(2 * hidden**2 * width, pause) for width in (4, 4, 3, 1)]
        flowing = job.allocate(row, pause)
        job.free(*ended)
    job.free(flowing, *gradients)
    job.end_step()


def generate(
    job: Job, layers: int, hidden: int, kv_width: int, batch: int, prompt: int, tokens: int, token_ms: float
) -> None:
    """transformers' generate(), whose cache grows by concatenation."""
    _load_model(job, layers, hidden)
    _decode(job, layers, 2 * batch * hidden, 2 * batch * kv_width, prompt, tokens, 1000 * token_ms)


def rollouts(job: Job, rounds: int, layers: int, hidden: int, batch: int, tokens: int, rows: int) -> None:
    """Reinforcement learning, which generates and trains in turn."""
    for item in (2, 4, 4, 4):
        _load_model(job, layers, hidden, item)
    for _ in range(rounds):
        prompt, length = job.random.randint(100, 500), job.random.randint(tokens // 2, tokens)
        _decode(job, layers, 2 * batch * hidden, batch * hidden, prompt, length, 30_000)
        for _ in range(20):
            _train_step(job, layers, hidden, int(rows * job.random.uniform(0.5, 1)), 1e6)


def train(job: Job, layers: int, hidden: int, rows: int, steps: int, step_ms: float) -> None:
    """Training on batches of changing length."""
    for _ in range(3):
        _load_model(job, layers, hidden, 4)
    for _ in range(steps):
        _train_step(job, layers, hidden, int(rows * job.random.uniform(0.3, 1)), 1000 * step_ms)


def offload(job: Job, count: int, weight_mib: float, least_kib: int, most_kib: int) -> None:
    """Weights are offloaded, the small block beside each stays, and large blocks take their place."""
    weights = []
    for _ in range(count):
        weights.append(job.allocate(weight_mib * MIB))
        job.allocate(job.random.uniform(least_kib, most_kib) * KIB)
    job.end_step()
    job.free(*weights)
    job.end_step()
    job.empty_cache()
    for _ in range(int(count * weight_mib / 512)):
        job.allocate(512 * MIB)
    job.end_step()


def keep_outputs(job: Job, batches: int, widest_mib: float, least_kib: int, most_kib: int) -> None:
    """Inference on batches of changing size, which keeps each one's output."""
    _keep(job, 1)
    for _ in range(batches):
        wide = widest_mib * MIB * job.random.uniform(0.25, 1)
        state = job.allocate(wide / 4, 1500)
        for _ in range(6):
            ended = job.allocate(wide, 1500), job.allocate(wide, 1500), state
            state = job.allocate(wide / 4, 1500)
            job.free(*ended)
        job.allocate(job.random.uniform(least_kib, most_kib) * KIB)
        job.free(state)
        job.end_step()


def graphs(job: Job, count: int, hidden: int, rising: bool) -> None:
    """A CUDA graph for each batch size, all in one pool. An eager run comes before each capture."""
    _load_model(job, 2, hidden)
    job.create_pool(1)
    for batch in sorted(range(8, 8 * count + 1, 8), reverse=not rising):
        for pool in (None, 1):
            row = 2 * batch * hidden
            state = job.allocate(row, stream=1, pool=pool)
            for _ in range(16):
                *ended, result = (job.allocate(rows * row, stream=1, pool=pool) for rows in (3, 7, 1))
                job.free(*ended, state)
                state = result
            job.free(state)
            job.end_step()


def streams(job: Job, count: int, busy: int, requests: int, usual_mib: float) -> None:
    """A server that runs each request on the stream that has been idle the longest."""

    def serve(stream: int) -> Iterator[bool]:
        wide = usual_mib * MIB * min(4, job.random.lognormvariate(-1, 0.7))
        state = job.allocate(wide / 4, 200, stream)
        for _ in range(12):
            yield True
            ended = job.allocate(wide, 200, stream), state
            yield True
            state = job.allocate(wide / 4, 200, stream)
            job.free(*ended)
        job.free(state)

    _keep(job, 8)
    idle = deque(range(1, count + 1))
    running: dict[int, Iterator[bool]] = {}
    while requests > 0 or running:
        while idle and requests > 0 and len(running) < busy:
            running[idle[0]] = serve(idle[0])
            idle.popleft()
            requests -= 1
        stream = job.random.choice(list(running))
        if not next(running[stream], False):
            del running[stream]
            idle.append(stream)
    job.end_step()


def random_lifetimes(job: Job, requests: int, at_once: int, most_mib: float, request_ms: float) -> None:
    """Buffers from 2 MiB up, each freed at a random time."""
    _keep(job, 14)
    live = []
    for number in range(requests):
        live.append(job.allocate(2 * MIB * math.pow(most_mib / 2, job.random.random()), 1000 * request_ms))
        if len(live) > at_once:
            job.free(live.pop(job.random.randrange(len(live))))
        if number % 10 == 0:
            job.end_step()


def accumulate(job: Job, results: int, appends: int, piece_kib: int, append_ms: float) -> None:
    """Results that grow by torch.cat in a random order and at different rates, as an evaluation loop's do."""
    _keep(job, 2)
    pieces = [piece_kib * KIB * job.random.uniform(0.2, 1) for _ in range(results)]
    lengths, blocks = [1] * results, [job.allocate(piece) for piece in pieces]
    for _ in range(appends):
        which = job.random.randrange(results)
        lengths[which] += 1
        ended = job.allocate(pieces[which], 1000 * append_ms), blocks[which]
        blocks[which] = job.allocate(lengths[which] * pieces[which])
        job.free(*ended)
        job.end_step()


def seesaw(job: Job, gib: float, small_mib: float, large_mib: float, rounds: int, round_ms: float) -> None:
    """The same memory is needed as many small blocks, some of which stay a while, and then as a few large ones."""
    _keep(job, 2)
    survivors: list[int] = []
    for _ in range(rounds):
        count = int(gib * GIB / (small_mib * MIB))
        small = [job.allocate(small_mib * MIB * job.random.uniform(0.5, 1.5)) for _ in range(count)]
        job.random.shuffle(small)
        job.free(*survivors, *small[count // 16 :])
        survivors = small[: count // 16]
        job.time_us += 1000 * round_ms
        job.free(*[job.allocate(large_mib * MIB) for _ in range(int(gib * GIB / (large_mib * MIB)))])
        job.end_step()


def features_then_gram(job: Job, images: int, dense_mib: float, pooled_kib: int) -> None:
    """Each image leaves dense features and a pooled vector. The dense ones then make way for two large matrices."""
    _load_model(job, 12, 1024)
    dense = []
    for _ in range(images):
        pixels = job.allocate(dense_mib * MIB / 2, 4000)
        dense.append(job.allocate(dense_mib * MIB, 4000))
        job.allocate(pooled_kib * KIB)
        job.free(pixels)
        job.end_step()
    job.free(*dense)
    job.empty_cache()
    job.free(*[job.allocate(images * dense_mib * MIB / 2, 1e5) for _ in range(2)])
    job.end_step()


def empty_each_step(job: Job, layers: int, hidden: int, rows: int, steps: int, step_ms: float) -> None:
    """Training with empty_cache() after each step."""
    for item in (2, 4, 4):
        _load_model(job, layers, hidden, item)
    for _ in range(steps):
        _train_step(job, layers, hidden, int(rows * job.random.uniform(0.6, 1)), 1000 * step_ms)
        job.empty_cache()


def autotune(job: Job, sizes: int, activation_mib: float, most_gib: float) -> None:
    """cudnn.benchmark: at each new size of input, each layer tries a huge workspace and then empties the cache."""
    _keep(job, 1)
    for _ in range(sizes):
        widest = activation_mib * MIB * job.random.uniform(0.4, 1)
        for is_new in (True, False, False, False, False):
            saved = []
            for layer in range(20):
                saved.append(job.allocate(widest / (1 + layer // 5), 1000))
                if is_new:
                    job.free(job.allocate(job.random.uniform(1, most_gib) * GIB, 30_000))
                    job.end_step()
                    job.empty_cache()
            job.free(*saved)
            job.end_step()


def tiles(job: Job, tile_kib: int, count: int, rounds: int) -> None:
    """Half of a sparse volume's equal tiles make way for one dense block, and are then made again."""
    half = count // 2
    live = [job.allocate(tile_kib * KIB) for _ in range(count)]
    for _ in range(rounds):
        job.random.shuffle(live)
        job.free(*live[half:])
        job.free(job.allocate(half * tile_kib * KIB, 2e5))
        live[half:] = [job.allocate(tile_kib * KIB, 300) for _ in range(half)]
        job.end_step()


def small_tenant(job: Job, requests: int, hidden: int) -> None:
    """A small encoder that serves requests of any length."""
    _load_model(job, 6, hidden, 4)
    for _ in range(requests):
        length, batch = job.random.randint(16, 384), job.random.randint(1, 8)
        row, square = 4 * batch * length * hidden, 48 * batch * length**2
        state = job.allocate(row, 50)
        for _ in range(3):
            scores, attention = job.allocate(square, 50), job.allocate(square, 50)
            job.free(scores)
            ended = attention, job.allocate(4 * row, 50), state
            state = job.allocate(row, 50)
            job.free(*ended)
        job.free(state)
        job.end_step()


def stream_per_request(job: Job, requests: int, buffer_mib: float) -> None:
    """Each request has a new stream, and waits for its one buffer."""
    for request in range(requests):
        job.free(job.allocate(buffer_mib * MIB, 3000, stream=request + 1))
        job.end_step()


def reload(job: Job, models: int, most_layers: int, hidden: int, run_ms: float) -> None:
    """A sweep that loads a model, runs it, keeps a few results, drops it, and half of the time empties the cache."""
    for _ in range(models):
        layers, width = job.random.randint(most_layers // 2, most_layers), hidden * job.random.randint(2, 4) // 4
        weights = _load_model(job, layers, width)
        for _ in range(4):
            _train_step(job, layers, width, job.random.randint(256, 1024), 250 * run_ms)
            job.allocate(job.random.uniform(0.1, 4) * MIB)
        job.free(*weights)
        job.end_step()
        if job.random.random() < 0.5:
            job.empty_cache()
