"""Runs clang-tidy on the given files, a target of the build at a time.

Most of its time goes to the standard library's headers, so reading those once for each target makes it several times
as fast. Files that do not compile together, as when two use one private name, are checked one by one.

usage: tidy.py BUILD_FOLDER CHECKS FILE...    where CHECKS changes the list in .clang-tidy
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BUILD = Path(sys.argv[1]).resolve()
TIDY = ["clang-tidy-19", "--quiet", f"--checks={sys.argv[2]}", "--extra-arg=-Wno-error", "--extra-arg=-Wthread-safety"]


def read_build() -> tuple[dict[Path, list[str]], dict[Path, Path]]:
    """Each file's flags, and the unit that it is compiled in."""
    flags, units = {}, {}
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"].replace("-isystem ", "-isystem"))
        file = Path(entry["file"])
        parts = re.findall(r'^#include "(.+)"', file.read_text(), re.M) if file.parent.name == "Unity" else [file]
        for part in parts:
            flags[Path(part).resolve()] = [it for it in words if it.startswith(("-I", "-isystem", "-D", "-std="))]
            units[Path(part).resolve()] = file if file.parent.name == "Unity" else file.parent
    return flags, units


def tidy(*arguments: str | Path) -> tuple[bool, str]:
    done = subprocess.run([*TIDY, *arguments], capture_output=True, text=True)
    return done.returncode == 0, done.stdout + (done.stderr if done.returncode else "")


def check(files: list[Path], flags: dict[Path, list[str]]) -> bool:
    passed, report = False, "[clang-diagnostic-error]"
    if len(files) > 1:
        folder = BUILD / "lint" / files[0].parent.relative_to(Path.cwd())
        folder.mkdir(parents=True, exist_ok=True)
        for source, mirror in zip(files[0].parents, (folder, *folder.parents), strict=False):
            if source.is_relative_to(Path.cwd()) and (source / ".clang-tidy").exists():
                shutil.copy(source / ".clang-tidy", mirror)
        # It is by this name that the analyzer knows to look into the included files.
        unit = folder / f"UnifiedSource-{files[0].stem}.cpp"
        unit.write_text("".join(f'#include "{it}"  // NOLINT(bugprone-suspicious-include)\n' for it in files))
        merged = dict.fromkeys(flag for file in files for flag in flags[file])
        passed, report = tidy(unit, "--", *merged)
        if "[clang-diagnostic-error]" in report:
            print(f"Checking {files[0].parent} file by file:", report.partition("\n")[0], flush=True)
    if "[clang-diagnostic-error]" in report:
        # A file that this configuration does not build borrows the flags of its nearest neighbour.
        results = [tidy(it, "--", *flags[it]) if it in flags else tidy("-p", BUILD, it) for it in files]
        passed, report = all(ok for ok, _ in results), "".join(text for _, text in results)
    print(report, end="", flush=True)
    return passed


def main() -> int:
    shutil.rmtree(BUILD / "lint", ignore_errors=True)
    flags, units = read_build()
    groups: dict[Path, list[Path]] = defaultdict(list)
    for file in (Path(name).resolve() for name in sys.argv[3:]):
        alone = file.suffix != ".cpp" or file not in flags or "int main(" in file.read_text()
        groups[file if alone else units[file]].append(file)
    largest_first = sorted(groups.values(), key=len, reverse=True)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return 0 if all(list(pool.map(lambda files: check(files, flags), largest_first))) else 1


if __name__ == "__main__":
    sys.exit(main())
