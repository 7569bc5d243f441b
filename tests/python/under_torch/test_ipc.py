"""Tensors sent to another process."""

import ctypes
import os
import resource
import struct

import pytest
import rig
import tallyalloc
from receiver import Receiver
from rig import block, driver, everywhere, ours, pages, pattern, stand_in_only, torch
from support import KIB, MIB


def forbid_reaching_into_other_processes():
    """As container runtimes do: pidfd_getfd and ptrace fail, here and in all children."""
    ptrace = {"x86_64": 101, "aarch64": 117}[os.uname().machine]
    load_number, jump_if, give, allow, eperm = 0x20, 0x15, 0x06, 0x7FFF0000, 0x00050001
    steps = [
        (load_number, 0, 0, 0),
        (jump_if, 2, 0, 438),
        (jump_if, 1, 0, ptrace),
        (give, 0, 0, allow),
        (give, 0, 0, eperm),
    ]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc, no_new_privileges, set_seccomp = ctypes.CDLL(None, use_errno=True), 38, 22
    assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert libc.prctl(set_seccomp, 2, struct.pack("HP", len(steps), ctypes.addressof(program)), 0, 0) == 0
    assert libc.syscall(438, -1, 0, 0) == -1 and ctypes.get_errno() == 1


@everywhere
def test_both_processes_see_the_same_bytes_and_the_memory_comes_back():
    small = [pattern(100 + seed, seed).cuda() for seed in range(5)]
    large = pattern(9 * MIB).cuda()
    with Receiver() as there:
        assert there("answer = torch.cuda.get_allocator_backend()") == torch.cuda.get_allocator_backend()
        seen = there("answer = [it.cpu().numpy().tobytes() for it in tensors]", tensors=[*small, large[KIB:]])
        assert seen == [it.cpu().numpy().tobytes() for it in (*small, large[KIB:])]
        assert there(
            "answer = again.data_ptr() == tensors[0].data_ptr(), torch.cuda.memory_reserved()", again=small[0]
        ) == (True, 0)
        there("tensors[-1].copy_(new); torch.cuda.synchronize()", new=pattern(9 * MIB - KIB, 7))
        assert torch.equal(large.cpu()[KIB:], pattern(9 * MIB - KIB, 7))

        # What the receiver holds stays put, whatever the sender does.
        del large, small
        for size in (3 * MIB, 20 * MIB, 9 * MIB):
            pattern(size, 8).cuda()
            torch.cuda.empty_cache()
        assert there("answer = torch.equal(tensors[-1].cpu(), new)")

        # A miss collects what it has finished with, even with work still queued there.
        there("tensors[-1].copy_(tensors[-1].clone()); del tensors, again")
        assert torch.cuda.memory_allocated() > 9 * MIB
        block(100 * MIB)
        assert torch.cuda.memory_allocated() == 0
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0
    assert rig.REAL_GPU or driver.held_bytes(0) == 0


@ours
@pytest.mark.setup(env={"STAND_IN_MEMORY_MIB": "8192"})
def test_thousands_of_pages_go_without_ptrace_rights_or_many_descriptors(allocator):
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
    forbid_reaching_into_other_processes()
    # Requests of this size get a page each, and the large one then takes all those pages.
    pieces = [block(2 * MIB) for _ in range(1500)] if allocator == "pages" else []
    del pieces
    large = block(3000 * MIB)
    assert allocator != "pages" or rig.REAL_GPU or driver.outstanding(b"handles") == 1500
    places = [slice(at * MIB, at * MIB + KIB) for at in (0, 1500, 2999)]
    for seed, place in enumerate(places):
        large[place].copy_(pattern(KIB, seed))
    with Receiver() as there:
        seen = there("answer = [large[it].cpu().tolist() for it in places]; del large", large=large, places=places)
    assert seen == [pattern(KIB, seed).tolist() for seed in range(3)]


@pytest.mark.parametrize("sender", ["tallyalloc", "native"])
def test_segments_pass_to_and_from_pytorchs_own_allocator(sender):
    with Receiver() as there:
        if sender == "tallyalloc":
            tallyalloc.install(mode="segments")
        else:
            there("import tallyalloc; tallyalloc.install()")
        tensor = pattern(MIB).cuda()
        assert there("answer = tensor.cpu().tolist(); del tensor", tensor=tensor[-9:]) == pattern(MIB)[-9:].tolist()
        assert there("answer = torch.cuda.get_allocator_backend()") != torch.cuda.get_allocator_backend()


@pages
@stand_in_only
def test_the_receivers_peers_reach_the_pages_and_a_capture_is_not_disturbed():
    tensor = pattern(3 * MIB).cuda()
    reaches = "ctypes.CDLL('libcuda.so.1').stand_in_can_access(1, ctypes.c_uint64(address), ctypes.c_uint64(9))"
    with Receiver() as there:
        assert not there(f"address = tensor.data_ptr(); answer = {reaches}", tensor=tensor)
        assert there(f"torch.empty(1, device='cuda:1').to('cuda:0'); answer = {reaches}")
        there(
            "graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()\n"
            "with torch.cuda.stream(side):\n"
            "    graph.capture_begin(capture_error_mode='relaxed')\n"
            "    with torch.cuda.stream(torch.cuda.Stream()):\n"
            "        del tensor\n"
            "    graph.capture_end()"
        )
        assert there(f"answer = {reaches}")
        assert not there(f"del graph; torch.cuda.empty_cache(); answer = {reaches}")


def open_handle(description):
    return torch.UntypedStorage._new_shared_cuda(*description[:-1], False)


@pages
def test_a_handle_that_cannot_be_opened_says_why():
    torch.cuda.init()
    with Receiver() as there:
        good = there("tensor = torch.empty(1 << 20, device='cuda'); answer = tensor.untyped_storage()._share_cuda_()")
        assert there("answer = tensor.untyped_storage()._share_cuda_()")[1] == good[1]
        handle = good[1]
        for wrong, complaint in (
            (handle[:-1], "damaged, or from another version"),
            (handle[:2] + b"\1" + handle[3:], "another version"),
            (handle[:11] + bytes(16) + handle[27:], "the handle is damaged"),
            (handle[:-8] + bytes(8), "has been freed"),
        ):
            with pytest.raises(RuntimeError, match=complaint):
                open_handle((good[0], wrong, *good[2:]))
    with pytest.raises(RuntimeError, match="cannot reach the process that shared"):
        open_handle(good)
    assert rig.REAL_GPU or (driver.outstanding(b"reservations"), driver.outstanding(b"handles")) == (0, 0)
