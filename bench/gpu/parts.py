"""Runs the parts of a GPU bundle, each in under 8 minutes, and writes PART.json for each.

With no part named it makes the first run, which settles the most and takes under 8 minutes in all.
"""

import argparse
import functools
import importlib.util
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

import cpp_examples
import live
import pausing
from live import Result

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = ROOT / "package/tallyalloc"
SECONDS = 450
#: The parts of the first run, and for each the second of the run by which it has to end.
FIRST_RUN = {"doctor": 70, "prices": 140, "differential": 240, "live-sft_varlen": SECONDS}
Part = Callable[[float], Result]


@functools.cache
def prepare() -> None:
    """Compiles what depends on this machine's Python and torch. It takes half a minute, once."""
    os.environ.update(
        PYTHONPATH=str(PACKAGE.parent),
        TALLY_BUILD=str(ROOT),
        TALLY_REAL_GPU="1",
        TALLYALLOC_CACHE=str(ROOT / "adapter-cache"),
    )
    module = PACKAGE / f"_core{sysconfig.get_config_var('EXT_SUFFIX')}"
    if not module.exists():
        import nanobind

        binding = Path(nanobind.source_dir()).parent
        includes = [ROOT / "core", PACKAGE / "src", PACKAGE / "include", sysconfig.get_path("include")]
        includes += [binding / "include", binding / "ext/robin_map/include"]
        command = ["c++", "-std=c++20", "-O1", "-fPIC", "-shared", "-fvisibility=hidden", "-fno-strict-aliasing"]
        command += [f"@{ROOT / 'core/definitions'}", *(f"-I{folder}" for folder in includes)]
        command += map(str, [*ROOT.glob("core/**/*.cpp"), binding / "src/nb_combined.cpp", *PACKAGE.glob("lib/*")])
        subprocess.run([*command, "-Wl,--disable-new-dtags,-rpath,$ORIGIN/lib", "-o", str(module)], check=True)
    subprocess.run([sys.executable, "-m", "tallyalloc", "build-adapter"], check=True, stdout=subprocess.DEVNULL)


def with_torch(part: Part) -> Part:
    def run(deadline: float) -> Result:
        if importlib.util.find_spec("torch") is None:
            return {"passed": None, "skipped": "this Python has no torch"}
        prepare()
        return part(deadline)

    return run


def doctor(settings: str, deadline: float) -> Result:
    command = [str(PACKAGE / "bin/tallyalloc"), "doctor", "--json", "--conf", settings]
    done = subprocess.run(command, capture_output=True, text=True, timeout=deadline - time.monotonic())
    return {"passed": done.returncode == 0, "report": json.loads(done.stdout or "{}"), "errors": done.stderr}


def prices(deadline: float) -> Result:
    """What the driver's calls cost, alone and in a whole job, beside what the simulator charges."""
    report = doctor("", deadline)["report"]
    result: Result = {"driver_calls": report.get("driver_calls", [])}
    for backend in ("cuda", "sim"):
        command = [str(PACKAGE / "bin/tallyalloc"), "replay", "--backend", backend, "--json"]
        command.append(str(ROOT / "bench/traces/quantize_layerwise.csv.gz"))
        done = subprocess.run(command, capture_output=True, text=True, timeout=deadline - time.monotonic())
        result[f"replay_on_{backend}"] = json.loads(done.stdout) if done.returncode == 0 else None
    return result | {"passed": all(result.values())}


def differential(deadline: float) -> Result:
    with tempfile.NamedTemporaryFile("r") as counts:
        left = deadline - time.monotonic()
        command = [sys.executable, str(ROOT / "tests/python/differential/run.py"), "--json", counts.name]
        # The last program has to have time to end.
        command += ["--programs", "2000", "--seconds", str(max(left - 40, 1))]
        done = subprocess.run(command, capture_output=True, text=True, timeout=left)
        found = json.loads(counts.read() or "{}")
    return {"passed": done.returncode == 0, "counts": found, "listing": done.stdout, "errors": done.stderr[-4000:]}


def replay(settings: str, deadline: float) -> Result:
    program, traces = PACKAGE / "bin/tallyalloc", sorted(ROOT.glob("bench/traces/**/*.csv.gz"))
    result: Result = {"passed": True, "traces": []}
    result["info"] = subprocess.run([program, "info"], capture_output=True, text=True).stdout
    for trace in traces:
        command = [str(program), "replay", "--backend", "cuda", "--verify", "--json", "--conf", settings, str(trace)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=deadline - time.monotonic())
        result["passed"] &= done.returncode == 0
        result["traces"].append(json.loads(done.stdout or "{}") | {"trace": trace.name, "errors": done.stderr})
    return result


def compare(deadline: float) -> Result:
    traces = sorted(ROOT.glob("bench/traces/*.csv.gz"))
    command = [str(PACKAGE / "bin/tallyalloc"), "compare", "--backend", "cuda", "--json", *map(str, traces)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=deadline - time.monotonic())
    return {"passed": done.returncode == 0, "records": json.loads(done.stdout or "[]"), "errors": done.stderr}


def tests(file: Path, deadline: float) -> Result:
    with tempfile.NamedTemporaryFile() as report:
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--junitxml={report.name}"]
        done = subprocess.run([*command, str(file)], timeout=deadline - time.monotonic())
        outcomes = {
            case.get("name"): next((f"{it.tag}: {it.text}" for it in case), "passed")
            for case in ElementTree.parse(report.name).iter("testcase")
        }
    return {"passed": done.returncode == 0, "tests": outcomes}


def all_parts() -> dict[str, Part]:
    parts: dict[str, Part] = {
        "doctor": functools.partial(doctor, ""),
        "doctor-segments": functools.partial(doctor, "mode=segments"),
        "replay": functools.partial(replay, ""),
        "replay-segments": functools.partial(replay, "mode=segments"),
        "replay-releases": functools.partial(replay, "moves=completed,release_threshold=64GiB"),
        "compare": compare,
        "prices": prices,
        "differential": with_torch(differential),
        "pausing": with_torch(pausing.measure),
        "examples": functools.partial(cpp_examples.build_and_run, ROOT / "examples", ROOT / "prefix"),
    }
    for file in sorted(ROOT.glob("tests/python/under_torch/test_*.py")):
        parts[file.stem.replace("_", "-", 1)] = with_torch(functools.partial(tests, file))
    for workload in live.WORKLOADS:
        parts[f"live-{workload}"] = with_torch(functools.partial(live.compare, workload))
    return parts


def save(folder: Path, name: str, result: Result) -> bool:
    (folder / f"{name}.json").write_text(json.dumps(result, indent=1) + "\n")
    verdict = {True: "passed", False: "FAILED", None: f"NOT RUN: {result.get('skipped', 'nothing was measured')}"}
    print(f"{name}: {verdict[result['passed']]}", flush=True)
    return result["passed"] is not False


def main() -> int:
    parts = all_parts()
    parser = argparse.ArgumentParser(prog="run.sh", description=__doc__, epilog=f"The parts: {' '.join(parts)}")
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT", "results"), help="$OUT, or else ./results")
    parser.add_argument("names", nargs="*", metavar="PART", help="`test` and `live` are all of that kind, `all` all")
    options = parser.parse_args()
    chosen = [] if options.names else list(FIRST_RUN)
    for name in options.names:
        matching = [name] if name in parts else [part for part in parts if name == "all" or part.startswith(f"{name}-")]
        chosen += matching or parser.error(f"there is no part {name!r}; the parts are {' '.join(parts)}")
    options.out.mkdir(parents=True, exist_ok=True)

    passed, began = True, time.monotonic()
    for name in chosen:
        start = time.monotonic()
        deadline = start + SECONDS if options.names else began + FIRST_RUN[name]
        try:
            result = parts[name](deadline)
        except subprocess.TimeoutExpired:
            result = {"passed": False, "error": f"not done in {deadline - start:.0f} s"}
        except (subprocess.CalledProcessError, ModuleNotFoundError) as error:
            result = {"passed": False, "error": f"cannot be prepared: {error}"}
        passed &= save(options.out, name, result | {"seconds": round(time.monotonic() - start, 1)})
    if any(name.startswith("live-") for name in chosen):
        so_far = {
            path.stem.removeprefix("live-"): json.loads(path.read_text()) for path in options.out.glob("live-*.json")
        }
        overall = save(options.out, "live", live.summary(so_far))
        # The target for time is on the mean of all the workloads.
        passed &= overall or len(so_far) < len(live.WORKLOADS)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
