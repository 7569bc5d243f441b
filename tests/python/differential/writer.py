"""Writes a program that PyTorch's allocator runs right every time, and not by the luck of where a block lands.

The programs are sloppy wherever PyTorch forgives it. What it forgives follows from one rule: freed memory is given only
to a request of the same stream and the same band (up to 1 MiB, or more), and stays mapped until the cache is emptied.
So the writer tracks which streams and graphs may still use each such *bin*. Before a request from one it writes the
wait that a real program would have, or leaves the request out.
"""

import random
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from habits import MIB, size_from

ALLOCATING = ("main", "main", "main", "side", "other_side")
#: These only copy or compute.
BYSTANDERS = ("copier", "replayer")
MOST_LIVE = 400 * MIB
REGIONS = ("weights", "cache")


class Step(NamedTuple):
    text: str
    #: The program asks for something that may wait for the device.
    may_wait: bool = False


@dataclass(eq=False)
class Tensor:
    name: str
    size: int
    stream: str
    #: None if a graph writes it.
    value: int | None
    #: "" for ordinary memory.
    pool: str = ""
    #: The streams that have work on it which its own has not waited for.
    busy: set = field(default_factory=set)
    recorded: set = field(default_factory=set)
    freed: bool = False

    @property
    def bin(self):
        return self.stream, self.size <= MIB


@dataclass(eq=False)
class Graph:
    name: str
    #: Its pool, or "" for one that a library has captured.
    pool: str
    uses: list = field(default_factory=list)
    outputs: list = field(default_factory=list)

    @property
    def freed(self):
        return [it for it in self.uses if it.freed]


class Writer:
    def __init__(self):
        self.steps = []
        self.lines = None  # those of the capture that is being written
        self.count = 0
        self.tensors = []
        #: These are not among `tensors` meanwhile.
        self.paused = []
        self.graphs = []
        self.mem_pools = []
        self.external = False
        self.peer = False
        self.dropped_a_graph = False
        #: For each bin, the streams that may still have work on memory in it.
        self.busy = defaultdict(set)
        #: The streams that have had any work.
        self.active = {"main"}

    def say(self, text, may_wait=False):
        if self.lines is None:
            self.steps.append(Step(text, may_wait))
        else:
            self.lines.append(text)

    def name(self, prefix):
        self.count += 1
        return f"{prefix}{self.count}"

    def wait(self, stream, others):
        self.active.add(stream)
        for other in sorted(others - {stream}):
            self.say(f"{stream}.wait_stream({other})")

    def is_in_a_graph(self, bin):
        return any(it.bin == bin and not it.pool.startswith("graph") for graph in self.graphs for it in graph.freed)

    def open_bin(self, bin):
        """Makes a request from it safe. False if that cannot be done."""
        if self.is_in_a_graph(bin):
            return False
        self.wait(bin[0], self.busy.pop(bin, set()))
        return True

    def new_tensor(self, dice, stream, pool=""):
        return Tensor(self.name("t"), size_from(dice), stream, dice.randint(1, 255), pool)

    def pick(self, dice, suits=lambda _: True):
        found = [it for it in self.tensors if suits(it)]
        return dice.choice(found) if found else None

    def forget(self, tensor):
        self.tensors.remove(tensor)
        tensor.freed = True
        self.busy[tensor.bin] |= tensor.busy - tensor.recorded

    def drop(self, graph):
        self.graphs.remove(graph)
        for tensor in graph.freed:
            self.busy[tensor.bin] |= tensor.busy
        self.dropped_a_graph |= bool(graph.pool)
        self.say(f"del {graph.name}")

    def before_memory_goes(self, suits=lambda _: True):
        for graph in [it for it in self.graphs if any(map(suits, it.freed))]:
            self.drop(graph)
        # cudaFree waits for its own device only.
        if self.peer:
            self.say("peer.synchronize()", True)

    # ---- Wishes ----

    def external_stream(self, dice):
        self.external = True
        self.say("external = external_stream()")

    def streams(self, usual):
        return (*usual, "external") if self.external else usual

    def allocate(self, dice, pool="", region=""):
        tensor = self.new_tensor(dice, dice.choice(self.streams(ALLOCATING)), pool)
        if sum(it.size for it in self.tensors + self.paused) < MOST_LIVE and self.open_bin(tensor.bin):
            scope = f", pool={pool}" if pool else f", region={region!r}" if region else ""
            self.say(f"{tensor.name} = make({tensor.size}, {tensor.value}, {tensor.stream}{scope})")
            self.tensors.append(tensor)

    def allocate_in_pool(self, dice):
        if not self.mem_pools or dice.random() < 0.2:
            self.mem_pools.append(self.name("pool"))
            self.say(f"{self.mem_pools[-1]} = torch.cuda.MemPool()")
        self.allocate(dice, dice.choice(self.mem_pools))

    def drop_pool(self, dice):
        if self.mem_pools:
            pool = self.mem_pools.pop(dice.randrange(len(self.mem_pools)))
            self.before_memory_goes(lambda it: it.pool == pool)
            self.say(f"del {pool}", True)

    def free(self, dice, suits=lambda _: True, how="del {0}"):
        if tensor := self.pick(dice, suits):
            if tensor.value is not None and not tensor.busy:
                self.say(f"check({tensor.name}, {tensor.value}, {tensor.stream})")
            self.say(how.format(tensor.name))
            self.forget(tensor)

    def free_used(self, dice):
        self.free(dice, lambda it: any(it in graph.uses for graph in self.graphs))

    def free_in_thread(self, dice):
        self.free(dice, how='free_in_thread("{0}")')

    def read(self, dice, stream):
        tensor = self.pick(dice, lambda it: it.value is not None)
        if tensor is None or stream == tensor.stream:
            return None
        self.wait(stream, {tensor.stream})
        self.say(f"check({tensor.name}, {tensor.value}, {stream})")
        tensor.busy.add(stream)
        if dice.random() < 0.3:
            self.say(f"{tensor.name}.record_stream({stream})")
            tensor.recorded.add(stream)
        return tensor

    def read_elsewhere(self, dice):
        return self.read(dice, dice.choice(self.streams(("copier", "copier", "main", "side"))))

    def hand_over(self, dice):
        if tensor := self.read_elsewhere(dice):
            self.free(dice, lambda it: it is tensor)

    def read_on_peer(self, dice):
        if not self.peer:
            self.peer = True
            self.say(f"peer = peer_stream(by_extension={dice.random() < 0.3})")
        if (tensor := self.read(dice, "peer")) and dice.random() < 0.5:
            self.free(dice, lambda it: it is tensor)

    def progress(self, dice):
        self.say(f"progress({dice.choice(self.streams(ALLOCATING))})")

    def synchronize(self, dice):
        self.say("synchronize()", True)
        self.busy.clear()
        for tensor in self.tensors + self.paused + [it for graph in self.graphs for it in graph.freed]:
            tensor.busy.clear()

    def empty_cache(self, dice):
        self.before_memory_goes()
        self.dropped_a_graph = False
        self.say("torch.cuda.empty_cache()", True)

    def empty_cache_under_a_library(self, dice):
        """Only a wait for the whole device covers a stream that PyTorch has never been shown."""
        tensor = self.pick(dice, lambda it: it.value is not None and all(it not in each.uses for each in self.graphs))
        if tensor:
            self.empty_cache(dice)
            self.say(f"check_in_a_library({tensor.name}, {tensor.value}, after={tensor.stream})")
            self.say(f"del {tensor.name}")
            self.forget(tensor)
            self.empty_cache(dice)
            self.say("wait_for_the_library()", True)

    def receive(self, dice):
        self.say("receive()")

    def arrive(self, dice):
        self.say("progress(network)")

    def spike(self, dice):
        if self.open_bin(("main", False)):
            self.say("spike()")

    def idle(self, dice):
        if self.open_bin(("main", True)):
            self.say("idle()")

    def before_others_take(self, dice):
        """Mostly there is idle memory, and the work on many streams has ended."""
        if self.open_bin(("main", False)):
            self.say(f"make({dice.randint(24, 96)} * MIB, 1, main)")
        for stream in sorted(self.active):
            if dice.random() < 0.85:
                self.say(f"progress({stream})")

    def library_takes_memory(self, dice):
        if self.open_bin(("main", True)):
            self.before_others_take(dice)
            self.say("library_takes_memory()")

    def neighbour_takes_memory(self, dice):
        self.before_others_take(dice)
        self.say("neighbour_takes_memory()")

    def allocate_in_region(self, dice):
        self.allocate(dice, region=dice.choice(REGIONS))

    def pause_tensors(self, dice):
        if chosen := [it for it in self.tensors if dice.random() < 0.5]:
            self.say(f"pause({', '.join(it.name for it in chosen)})", True)
            self.tensors = [it for it in self.tensors if it not in chosen]
            self.paused += chosen

    def resume_tensors(self, dice):
        if not (chosen := [it for it in self.paused if dice.random() < 0.7]):
            return
        self.paused = [it for it in self.paused if it not in chosen]
        self.tensors += chosen
        self.free_unread(dice, chosen[1:])
        self.say(f"resume({', '.join(it.name for it in chosen if not it.freed)})", True)

    def free_unread(self, dice, tensors):
        for it in [it for it in tensors if dice.random() < 0.2]:
            self.say(f"del {it.name}")
            self.forget(it)

    def take_turns(self, dice):
        """Pauses a region or all memory. Until the resume, tensors are only made and freed."""
        region = dice.choice((None, None, *REGIONS))
        self.say(f"pause({region!r})", True)
        self.free_unread(dice, self.tensors)
        for _ in range(dice.randint(0, 3)):
            self.allocate(dice, region=dice.choice(("", *REGIONS)))
        if dice.random() < 0.3:
            self.empty_cache(dice)
        self.say(f"resume({region!r})", True)

    def replay(self, dice):
        if not (awake := [it for it in self.graphs if all(each not in self.paused for each in it.uses)]):
            return
        graph, stream = dice.choice(awake), dice.choice(("main", "side", "replayer"))
        self.wait(stream, self.active)
        self.say(f"replay({graph.name}, {stream})")
        for tensor, value in graph.outputs:
            if not tensor.freed:
                self.say(f"check({tensor.name}, {value}, {stream})")
        for tensor in graph.uses:
            if stream != tensor.stream:
                tensor.busy.add(stream)
                # The events of a record_stream were recorded at the free, and cover no later replay.
                tensor.recorded.discard(stream)

    def drop_graph(self, dice):
        if self.graphs:
            self.drop(dice.choice(self.graphs))

    def capture(self, dice, body):
        stream = dice.choice(("side", "side", "other_side") + ("external",) * 3 * self.external)
        empties = dice.random() < 0.4
        if empties:
            self.before_memory_goes()
            self.synchronize(dice)
            self.dropped_a_graph = False
        # PyTorch makes small tensors for its generators as a capture begins.
        if not (self.open_bin((stream, True)) and self.open_bin(("main", True))):
            return
        graph = Graph(self.name("graph"), "")
        shared = [it for it in self.graphs if it.pool]
        other = dice.choice(shared) if shared and dice.random() < 0.4 else None
        graph.pool = other.pool if other else graph.name
        pool = f", pool={other.name}.pool()" if other else ""
        self.write_body(
            graph, stream, body, f"with capture({stream}{pool}, empties={empties}) as {graph.name}:", empties
        )

    def library_capture(self, dice, body):
        stream = dice.choice(self.streams(("side", "other_side")))
        if self.open_bin((stream, True)) and self.open_bin((stream, False)):
            graph = Graph(self.name("graph"), "")
            # A capture in which no tensor is made cannot be known of.
            body = [body[0]._replace(kind="output"), *body]
            self.write_body(graph, stream, body, f"with library_capture({stream}) as {graph.name}:", False)

    def write_body(self, graph, stream, body, opening, may_wait):
        self.graphs.append(graph)
        self.active.add(stream)
        self.lines = []
        for wish in body:
            getattr(self, f"captured_{wish.kind}")(random.Random(wish.seed), graph, stream)
        lines, self.lines = self.lines or ["pass"], None
        self.say("\n    ".join([opening, *lines]), may_wait)

    # ---- Wishes inside a capture ----

    def captured_output(self, dice, graph, stream, scope=""):
        tensor = self.new_tensor(dice, stream, scope or graph.pool)
        if (scope or not graph.pool) and (self.is_in_a_graph(tensor.bin) or self.busy[tensor.bin]):
            return None
        self.say(f"{tensor.name} = make({tensor.size}, {tensor.value}, {stream}{f', pool={scope}' if scope else ''})")
        self.tensors.append(tensor)
        graph.uses.append(tensor)
        graph.outputs.append((tensor, tensor.value))
        tensor.value = None
        return tensor

    def captured_scratch(self, dice, graph, stream):
        if tensor := self.captured_output(dice, graph, stream):
            self.say(f"del {tensor.name}")
            self.forget(tensor)

    def captured_pool_scope(self, dice, graph, stream):
        if graph.pool:
            pool = self.name("lasting_pool")
            self.say(f"{pool} = torch.cuda.MemPool()")
            self.captured_output(dice, graph, stream, pool)

    def captured_workspace(self, dice, graph, stream):
        def is_unused(tensor):
            return not tensor.pool.startswith("graph") and all(tensor not in it.uses for it in self.graphs)

        if tensor := self.pick(dice, is_unused):
            self.say(f"fill({tensor.name}, 0xEE, {stream})")
            tensor.value = None
            graph.uses.append(tensor)

    def captured_input(self, dice, graph, stream):
        if tensor := self.pick(dice):
            self.say(f"check({tensor.name}, {tensor.value}, {stream})")
            graph.uses.append(tensor)

    def captured_empty_cache(self, dice, graph, stream):
        # PyTorch would free the pools of dropped graphs, which no capture allows.
        in_other_pools = any(it.pool not in ("", each.pool) for each in self.graphs for it in each.freed)
        if graph.pool and not self.dropped_a_graph and not in_other_pools:
            self.say("torch.cuda.empty_cache()")

    def captured_library_body(self, dice, graph, stream):
        inner = "other_side" if stream != "other_side" else "side"
        tensor = self.new_tensor(dice, inner)
        if graph.pool and not self.is_in_a_graph(tensor.bin) and not self.busy[tensor.bin]:
            self.say(f"library_body({tensor.size}, {inner})")

    def captured_free(self, dice, graph, stream):
        if tensor := self.pick(dice, lambda it: not it.recorded):
            self.say(f'free_in_thread("{tensor.name}")')
            self.forget(tensor)

    def captured_allocate_in_thread(self, dice, graph, stream):
        tensor = self.new_tensor(dice, "main")
        if graph.pool and not self.is_in_a_graph(tensor.bin) and not self.busy[tensor.bin]:
            self.say(f"{tensor.name} = in_thread(make, {tensor.size}, {tensor.value}, main)")
            self.tensors.append(tensor)


def write(wishes):
    writer = Writer()
    for wish in wishes:
        getattr(writer, wish.kind)(random.Random(wish.seed), *([wish.body] if wish.kind.endswith("capture") else []))
    if writer.paused:
        writer.say("resume()", True)
    for tensor in writer.tensors + writer.paused:
        if tensor.value is not None:
            writer.say(f"check({tensor.name}, {tensor.value}, {tensor.stream})")
    return writer.steps
