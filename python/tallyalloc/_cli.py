"""The `tallyalloc` command. What needs no Python goes to the native program."""

import argparse
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

from . import _adapter, _launcher
from ._errors import InstallError
from ._reports import NATIVE
from ._toolchain import Torch

_PACKAGE = Path(__file__).parent
_MORE_HELP = {
    "build-adapter": "Compile the PyTorch adapter ahead of its first use",
    "sample": "Print the path of a trace to try the other commands on",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="tallyalloc")
    commands = parser.add_subparsers(dest="subcommand", required=True)

    run = commands.add_parser(
        "run",
        usage="%(prog)s [OPTIONS] -- COMMAND [ARGUMENT ...]",
        description="Installs tallyalloc in every Python process under COMMAND that imports torch.",
        allow_abbrev=False,
    )
    run.add_argument("--conf", action="append", default=[], metavar="SETTINGS", help="on top of TALLYALLOC_CONF")
    run.add_argument("--cpu", action="store_true", help="serve CPU tensors too")
    run.add_argument("--pinned", action="store_true", help="serve pinned tensors too")
    run.add_argument("--route", choices=("adapter", "pluggable"), default="adapter", help="pluggable needs no compiler")
    run.add_argument("--trace", metavar="FILE", help="record a trace in each process, with its id in the name")
    run.add_argument("--env", action="store_true", help="print the environment variables for a shell, and run nothing")
    run.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    build = commands.add_parser("build-adapter", description=_MORE_HELP["build-adapter"] + ". Needs no GPU or nvcc.")
    build.add_argument("--cache", type=Path, metavar="FOLDER", help="by default TALLYALLOC_CACHE, or the user's cache")
    commands.add_parser("sample", description=_MORE_HELP["sample"] + ".")
    return parser


def _run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if bool(command) == options.env:
        raise ValueError("run takes either a command, as in `tallyalloc run -- python train.py`, or --env")
    choices = [name for name in ("cpu", "pinned") if getattr(options, name)]
    if options.route == "pluggable":
        choices.append("pluggable")
    variables = _launcher.environment(choices, options.conf, options.trace)
    if command:
        return _launcher.run(command, variables)
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")
    return 0


def _build_adapter(cache: Path | None) -> int:
    try:
        import torch
    except ImportError as error:
        raise InstallError(f"the adapter is built against torch, which cannot be imported: {error}") from error
    for path in _adapter.build_ahead(Torch.of(torch), cache):
        print(path)
    return 0


def _native(arguments: list[str]) -> int:
    if arguments in (["-h"], ["--help"]):
        text = subprocess.run([NATIVE, "--help"], capture_output=True, text=True, check=True).stdout
        print(text.rstrip(), *(f"  {name:<28}{about}" for name, about in _MORE_HELP.items()), sep="\n")
        return 0
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(NATIVE, ["tallyalloc", *arguments])


def main() -> int:
    arguments = sys.argv[1:]
    if not arguments or arguments[0] not in ("run", *_MORE_HELP):
        return _native(arguments)
    options = _parser().parse_args(arguments)
    try:
        if options.subcommand == "run":
            return _run(options)
        if options.subcommand == "build-adapter":
            return _build_adapter(options.cache)
    except (ValueError, RuntimeError) as error:
        print(f"tallyalloc: {error}", file=sys.stderr)
        return 2 if isinstance(error, ValueError) else 3
    print(next((_PACKAGE / "samples").iterdir()))
    return 0
