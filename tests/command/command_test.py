"""The tallyalloc command and the shared library, as a user meets them."""

import contextlib
import json
import os
import pty
import random
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

BUILD = Path(os.environ["TALLY_BUILD"])
STAND_IN = os.environ.get("TALLY_STAND_IN")
TRACES = Path(__file__).parents[2] / "bench" / "traces"
SMALL = TRACES / "small_ops.csv.gz"
CLEAN = {k: v for k, v in os.environ.items() if k not in ("NO_COLOR", "TALLYALLOC_CONF")}


def run(*arguments, stdin=None, **environment):
    command = [BUILD / "bin" / "tallyalloc", *arguments]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, env=CLEAN | environment, check=False)


def on_terminal(*arguments, **environment):
    ours, theirs = pty.openpty()
    command = [BUILD / "bin" / "tallyalloc", *arguments]
    output = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=CLEAN | environment):
        os.close(theirs)
        with contextlib.suppress(OSError):  # how a terminal says that the other end has closed
            while chunk := os.read(ours, 4096):
                output += chunk
    os.close(ours)
    return output.decode()


def churn():
    """A trace on three streams that makes pages move."""
    chance = random.Random(1)
    rows, live = ["time_us,op,id,size,stream"], []
    for block in range(600):
        size = chance.randrange(1, chance.choice([5000, 20 << 20]))
        rows.append(f"{block},alloc,{block},{size},{chance.randrange(3)}")
        live.append(block)
        if len(live) > 20:
            rows.append(f"{block},free,{live.pop(chance.randrange(20))},,")
        if block % 50 == 49:
            rows.append(f"{block},step,,,")
    return "\n".join(rows)


class Replay(unittest.TestCase):
    def figures(self, *arguments, says="", **options):
        done = run("replay", "--json", *arguments, **options)
        self.assertEqual(done.returncode, 0)
        self.assertRegex(done.stderr, rf"\A{says}\Z")
        return json.loads(done.stdout)

    def test_json_has_the_agreed_keys(self):
        result = self.figures(SMALL)
        expected = {
            "trace": "small_ops",
            "allocator": "tallyalloc",
            "allocations": 90709,
            "frees": 90707,
            "peak_live_bytes": 135619080,
            "releases": 0,
            "out_of_memory": False,
        }
        self.assertEqual({key: result[key] for key in expected}, expected)
        self.assertEqual(result["efficiency"], 135619080 / result["peak_reserved_bytes"])
        self.assertLessEqual(result["final_live_bytes"], result["final_reserved_bytes"])
        self.assertGreaterEqual(result["driver_ms"], 0.058 * result["driver_calls"]["create"] - 1e-9)
        self.assertLess(result["late_driver_share"], 1)

    def test_conf_goes_on_top_of_the_environment(self):
        segments = {"TALLYALLOC_CONF": "mode:segments"}
        self.assertEqual(self.figures(SMALL, **segments)["allocator"], "tallyalloc-segments")
        self.assertEqual(self.figures("--conf", "mode=pages", SMALL, **segments)["allocator"], "tallyalloc")

    def test_the_table_is_plain_in_a_pipe_and_says_what_is_simulated(self):
        done = run("replay", SMALL, SMALL, "--conf", "log=1")
        self.assertRegex(done.stdout, r"small_ops +129.34 MiB(.*\n)+mean +99\.\d\d%(.*\n)+.*simulated")
        self.assertIn("all cuda", done.stderr)
        self.assertNotRegex(done.stdout + done.stderr, "[\x1b\r]")

    def test_a_terminal_gets_a_progress_bar_and_colour_unless_refused(self):
        arguments = ("replay", SMALL, "--conf", "log=1")
        shown = on_terminal(*arguments)
        self.assertRegex(shown, r"small_ops \[[#.]{30}\] \d+%")
        self.assertIn("\x1b[36mall cuda", shown)
        self.assertNotIn("\x1b[36m", on_terminal(*arguments, NO_COLOR="1"))

    def test_running_out_of_memory_is_status_1_with_the_figures_so_far(self):
        done = run("replay", SMALL, "--device-memory", "64MiB", "--json")
        self.assertEqual(done.returncode, 1)
        self.assertTrue(json.loads(done.stdout)["out_of_memory"])
        self.assertIn("CUDA out of memory", done.stderr)

    def test_bad_input_is_status_2_with_the_cause(self):
        for arguments, cause in [
            (["-"], "standard input:2: free of id 1"),
            (["missing.csv"], "missing.csv: cannot open"),
            ([], "TRACE is required"),
            ([SMALL, "--conf", "moovs=off"], "did you mean 'moves'"),
            ([SMALL, "--loop", "-1"], "--loop"),
            ([SMALL, "--device-memory", "lots"], "'lots'"),
            ([SMALL, "--backend", "tpu"], "no 'tpu' back end"),
            ([SMALL, "--verify"], "no memory to verify"),
            ([SMALL, "--frobnicate"], "--frobnicate"),
        ]:
            with self.subTest(arguments):
                done = run("replay", *arguments, stdin="time_us,op,id,size,stream\n0,free,1,,\n")
                self.assertEqual((done.returncode, done.stdout), (2, ""))
                self.assertIn(cause, done.stderr)

    def test_a_replay_never_overwrites_its_trace_and_an_odd_name_stays_text(self):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, 'a"\x1b[2J.csv')
            path.write_text(churn())
            self.assertEqual(self.figures(path, TALLYALLOC_CONF=f"trace={path}")["trace"], path.stem)
            self.assertEqual(run("replay", path, "--conf", f"trace={path}").returncode, 2)
            self.assertEqual(path.read_text(), churn())
            self.assertIn('a"\\x1b[2J', run("replay", path).stdout)

    def check_verification(self, backend, **environment):
        for mode in ("pages", "segments"):
            arguments = ("-", "--backend", backend, "--verify", "--conf", f"mode={mode}")
            says = "tallyalloc: mode=pages has a risk here.*\n" if (backend, mode) == ("hip", "pages") else ""
            result = self.figures(*arguments, says=says, stdin=churn(), **environment)
            self.assertEqual(result["verified_blocks"], 600)
            self.assertEqual(result["pages_moved"] > 0, mode == "pages")

    def test_patterns_survive_on_the_cpu(self):
        self.check_verification("cpu")

    @unittest.skipUnless(STAND_IN, "built without CUDA")
    def test_patterns_survive_on_cuda(self):
        self.check_verification("cuda", LD_LIBRARY_PATH=STAND_IN, STAND_IN_MEMORY_MIB="4096")

    @unittest.skipUnless((BUILD / "stand_in/hip/libamdhip64.so.7").exists(), "built without HIP")
    def test_patterns_survive_on_hip(self):
        self.check_verification("hip", LD_LIBRARY_PATH=f"{STAND_IN}/hip", STAND_IN_MEMORY_MIB="4096")


class Info(unittest.TestCase):
    def test_lists_each_back_end_or_why_it_is_missing(self):
        done = run("info", "--conf", "mode=segments")
        self.assertEqual(done.returncode, 0)
        self.assertRegex(done.stdout, r"\ncuda: (not available: .+|\d+ devices?)\n")
        self.assertRegex(done.stdout, r"cpu: 1 device\n.*\n +segments: set by mode=segments")

    @unittest.skipUnless(STAND_IN, "built without CUDA")
    def test_gives_both_cuda_versions_and_the_reason_for_each_mode(self):
        done = run("info", LD_LIBRARY_PATH=STAND_IN, STAND_IN_DEVICES="2")
        self.assertEqual(done.returncode, 0)
        self.assertRegex(done.stdout, r"CUDA +\d+\.\d +\d+\.\d\n")
        self.assertRegex(done.stdout, r"device 1: .*\n +pages: .*\n +through the C ABI, segments: ")


class Library(unittest.TestCase):
    path = BUILD / "lib" / "libtallyalloc.so"

    def test_exports_only_the_c_abi_and_needs_neither_abseil_nor_a_driver(self):
        symbols = subprocess.check_output(["nm", "-D", "--defined-only", "-j", self.path], text=True)
        self.assertIn("tally_malloc", symbols.split())
        self.assertEqual([name for name in symbols.split() if not name.startswith("tally_")], [])
        needed = subprocess.check_output(["readelf", "-d", self.path], text=True)
        self.assertNotRegex(needed, "NEEDED.*(absl|cuda)")

    def test_a_process_that_loads_it_leaves_a_trace_named_for_its_rank(self):
        job = (
            "import ctypes as c, sys; lib = c.CDLL(sys.argv[1]); block = c.c_void_p();"
            "sys.exit(lib.tally_allocate(c.byref(block), c.c_size_t(999), c.c_size_t(0), 2, 0, None))"
        )
        with tempfile.TemporaryDirectory() as folder:
            environment = CLEAN | {"TALLYALLOC_CONF": f"trace={folder}/%r%%.csv", "RANK": "3"}
            subprocess.run([sys.executable, "-c", job, self.path], env=environment, check=True)
            done = run("replay", "--json", Path(folder, "3%.csv"))
            self.assertEqual(json.loads(done.stdout)["final_live_bytes"], 999)


if __name__ == "__main__":
    unittest.main()
