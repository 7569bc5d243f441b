"""Runs the ONNX Runtime example in turns on its own arena and on tallyalloc, and compares memory and time."""

import argparse
import statistics
import subprocess


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="embed, as built from examples/onnxruntime")
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--batches", type=int, default=60)
    options = parser.parse_args()

    runs: dict[str, list[dict[str, str]]] = {"arena": [], "tallyalloc": []}
    for number in range(options.rounds):
        for name in list(runs)[:: -1 if number % 2 else 1]:
            command = [options.program, options.model, name, str(options.batches)]
            lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
            runs[name].append(dict(line.split() for line in lines[:3]))
    if len({it["outputs"] for results in runs.values() for it in results}) != 1:
        raise SystemExit("the outputs differ")
    for key in ("seconds", "peak_resident_mib"):
        theirs, ours = ([float(it[key]) for it in results] for results in runs.values())
        ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
        print(
            f"{key}: {statistics.median(ratios):.2f} times the arena's (from {min(ratios):.2f} to {max(ratios):.2f}); "
            f"{statistics.median(ours):g} against {statistics.median(theirs):g}"
        )


if __name__ == "__main__":
    main()
