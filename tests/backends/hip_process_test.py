"""HIP as whole processes meet it: which libraries are found, which GPU the C ABI serves, and the command."""

import ctypes as c
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

BUILD = Path(os.environ["TALLY_BUILD"])
CUDA_FOLDER, HIP_FOLDER = BUILD / "stand_in", BUILD / "stand_in/hip"
CLEAN = {k: v for k, v in os.environ.items() if k not in ("TALLYALLOC_CONF", "LD_LIBRARY_PATH", "ROCM_PATH")}
BOTH = {"LD_LIBRARY_PATH": f"{CUDA_FOLDER}:{HIP_FOLDER}"}
CUDA, HIP, CPU, PINNED, ALL = 0, 1, 2, 1, -1
NO_DEVICE = 6
MIB = 2**20


class Library:
    def __init__(self):
        self.raw = c.CDLL(str(BUILD / "lib/libtallyalloc.so"))
        self.raw.tally_malloc.restype = c.c_void_p
        self.raw.tally_last_error.restype = c.c_char_p

    def malloc(self, size, stream=None):
        return c.c_void_p(self.raw.tally_malloc(c.c_size_t(size), 0, stream))

    def allocate(self, size, kind, index, status=0):
        block = c.c_void_p()
        found = self.raw.tally_allocate(c.byref(block), c.c_size_t(size), c.c_size_t(0), kind, index, None)
        assert found == status, self.raw.tally_last_error()
        return block

    def figures(self, kind, index=ALL):
        words = (c.c_uint64 * 4)()
        assert self.raw.tally_get_figures(kind, index, words, c.c_size_t(c.sizeof(words))) == 0
        return dict(zip(("requested", "allocated", "pending", "reserved"), words, strict=True))


def held_by_hip(hip, device):
    free, total = c.c_size_t(), c.c_size_t()
    assert hip.hipSetDevice(device) == hip.hipMemGetInfo(c.byref(free), c.byref(total)) == 0
    return total.value - free.value


def in_new_process(**environment):
    """The library has one allocator, and makes one choice of GPU, for the life of a process."""

    def decorate(body):
        def test(self):
            if os.environ.get("TALLY_TEST_CHILD"):
                return body(self)
            command = [sys.executable, __file__, f"{type(self).__name__}.{body.__name__}"]
            done = subprocess.run(command, env=CLEAN | environment | {"TALLY_TEST_CHILD": "1"}, capture_output=True)
            return self.assertEqual(done.returncode, 0, done.stderr.decode())

        return test

    return decorate


def run(*arguments, **environment):
    command = [BUILD / "bin/tallyalloc", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=CLEAN | environment)


class CAbi(unittest.TestCase):
    @in_new_process(**BOTH, STAND_IN_DEVICES="2")
    def test_one_process_uses_cuda_hip_and_the_cpu_at_once(self):
        tally, cuda, hip = Library(), c.CDLL("libcuda.so.1"), c.CDLL("libamdhip64.so.7")
        sizes = {(CUDA, 0): 3 * MIB, (CUDA, 1): 1000, (HIP, 0): 5 * MIB, (HIP, 1): 7 * MIB + 1, (CPU, 0): 100}
        blocks = {device: tally.allocate(size, *device) for device, size in sizes.items()}
        self.assertEqual(hip.hipMemsetD32Async(blocks[HIP, 0], 1, c.c_size_t(MIB), None), 0)

        def each_type(name):
            return [tally.figures(kind)[name] for kind in (CUDA, HIP, CPU, ALL)]

        self.assertEqual(each_type("requested"), [3 * MIB + 1000, 12 * MIB + 1, 100, 15 * MIB + 1101])
        self.assertEqual(each_type("allocated"), [3 * MIB + 1024, 12 * MIB + 512, 128, 15 * MIB + 1664])
        held = [cuda.stand_in_held_bytes(0) + cuda.stand_in_held_bytes(1), held_by_hip(hip, 0) + held_by_hip(hip, 1)]
        self.assertEqual(each_type("reserved")[:2], held)

        self.assertEqual(tally.raw.tally_enable_peer_access(HIP, 1, 0), 0)
        self.assertEqual(hip.hipMemsetD32Async(blocks[HIP, 1], 1, c.c_size_t(1), None), 0)
        self.assertEqual(hip.hipDeviceEnablePeerAccess(0, 0), 704)  # it is enabled already

        for index in (0, 1):
            self.assertEqual(tally.raw.tally_deallocate(blocks[HIP, index], None), 0)
        self.assertEqual(tally.raw.tally_release_device(HIP, ALL), 0)
        self.assertEqual(each_type("requested"), [3 * MIB + 1000, 0, 100, 3 * MIB + 1100])
        self.assertEqual(each_type("reserved")[:2], [held[0], 0])
        self.assertEqual(held_by_hip(hip, 0) + held_by_hip(hip, 1), 0)

        tally.malloc(512)
        self.assertEqual(tally.figures(CUDA, 0)["requested"], 3 * MIB + 512)

    @in_new_process(**BOTH)
    def test_the_pluggable_route_serves_a_hip_program_even_beside_a_cuda_driver(self):
        hip, tally = c.CDLL("libamdhip64.so.7"), Library()
        side = c.c_void_p()
        self.assertEqual(hip.hipStreamCreateWithFlags(c.byref(side), 1), 0)
        block = tally.malloc(8 * MIB)
        self.assertEqual(hip.hipMemsetD32Async(block, 1, c.c_size_t(MIB), side), 0)
        self.assertEqual(tally.raw.tally_record_stream(block, side), 0)
        tally.raw.tally_free(block, c.c_size_t(8 * MIB), 0, None)
        self.assertEqual(tally.figures(HIP, 0)["pending"], 8 * MIB)
        self.assertNotEqual(tally.malloc(8 * MIB).value, block.value)
        self.assertEqual(hip.hipStreamSynchronize(side), 0)
        self.assertEqual(tally.malloc(8 * MIB).value, block.value)

        pinned = tally.allocate(MIB, CPU, PINNED)
        self.assertEqual(hip.hipMemsetD32Async(pinned, 1, c.c_size_t(1), None), 0)
        self.assertNotIn("libcuda", Path("/proc/self/maps").read_text())

    @unittest.skipIf(Path("/dev/nvidiactl").exists(), "this machine has an NVIDIA GPU")
    @in_new_process(LD_LIBRARY_PATH=str(HIP_FOLDER))
    def test_a_machine_with_only_hip_gets_its_gpu_and_pinned_memory_through_it(self):
        tally = Library()
        pinned = tally.allocate(MIB, CPU, PINNED)
        tally.malloc(MIB)
        self.assertEqual([tally.figures(kind)["requested"] for kind in (CUDA, HIP, CPU)], [0, MIB, MIB])
        self.assertEqual(c.CDLL("libamdhip64.so.7").hipMemsetD32Async(pinned, 1, c.c_size_t(1), None), 0)

    @in_new_process(**BOTH, STAND_IN_HIP_VERSION="405")
    def test_pytorch_for_rocm_is_never_given_memory_of_cuda(self):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "libc10_hip.so").symlink_to(HIP_FOLDER / "libamdhip64.so.7")
            c.CDLL(f"{folder}/libc10_hip.so")
        tally = Library()
        tally.allocate(MIB, CPU, PINNED, NO_DEVICE)
        self.assertIn(b"the HIP runtime is version 4.5", tally.raw.tally_last_error())

    @in_new_process(**BOTH, STAND_IN_DEVICES="0")
    def test_without_any_gpu_the_error_has_both_reasons(self):
        tally = Library()
        tally.allocate(MIB, CPU, PINNED, NO_DEVICE)
        self.assertRegex(tally.raw.tally_last_error(), b"CUDA_ERROR_NO_DEVICE.*; HIP finds no device")


@unittest.skipIf(Path("/dev/kfd").exists(), "this machine has an AMD GPU")
class RealLibraryWithoutAGpu(unittest.TestCase):
    def setUp(self):
        self.info = run("info")
        if "libamdhip64.so.7, .6 or .5 is neither" in self.info.stdout:
            self.skipTest("HIP's runtime is not installed")

    def test_the_command_says_so(self):
        self.assertEqual((self.info.returncode, self.info.stderr), (0, ""))
        self.assertIn("\nhip: not available: HIP finds no device\n", self.info.stdout)
        done = run("replay", "--backend", "hip", Command.trace)
        self.assertEqual(done.returncode, 2)
        self.assertIn("HIP finds no device", done.stderr)

    @in_new_process()
    def test_the_library_says_so_each_time_and_goes_on(self):
        tally = Library()
        for _ in range(2):
            tally.allocate(MIB, HIP, 0, NO_DEVICE)
            self.assertRegex(tally.raw.tally_last_error(), b"For HIP: HIP finds no device$")
        self.assertIsNotNone(tally.allocate(MIB, CPU, 0).value)


class Command(unittest.TestCase):
    trace = Path(__file__).parents[2] / "bench/traces/small_ops.csv.gz"

    def test_info_gives_both_versions_and_the_mode(self):
        done = run("info", **BOTH, STAND_IN_HIP_VERSION="604")
        self.assertRegex(done.stdout, r"\nHIP +\d+\.\d+ +6\.4\n")
        self.assertRegex(done.stdout, r"\nhip: 1 device\n.*\n +segments: the default on HIP")

    def test_the_runtime_is_found_under_rocm_path_and_a_damaged_one_is_named(self):
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder, "lib/libamdhip64.so.7")
            library.parent.mkdir()
            library.symlink_to(HIP_FOLDER / library.name)
            if "\nhip: 1 device\n" not in run("info", ROCM_PATH=folder).stdout:
                self.assertRegex(run("info").stdout, r"\nHIP +\S+ +7\.")  # the system's comes first
            library.unlink()
            for major in (5, 6, 7):
                library.with_suffix(f".{major}").write_text("not a library")
            done = run("info", ROCM_PATH=folder, LD_LIBRARY_PATH=str(library.parent))
            self.assertIn(f"hip: not available: no HIP runtime: {library}: file too short", done.stdout)


if __name__ == "__main__":
    unittest.main()
