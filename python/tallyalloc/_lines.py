"""The setting `lines`: blocks carry the user's line, and an optimizer's step marks a step."""

import atexit
import functools
import os
import sys
import sysconfig
import weakref
from collections.abc import Callable
from typing import Any

from . import _core, _module_paths, _settings
from ._startup.tallyalloc_import_watcher import after_importing
from ._text import encodable

Site = tuple[str, int, str, str, str, str, str] | None


def names_of(site: Site, summed: bool = False) -> tuple[str, str, str, str]:
    """Its line, its module's class, that module's path, and its library's line."""
    return (f"{site[0]}:{site[1]}", site[3], site[6] if summed else site[4], site[5]) if site else ("", "", "", "")


class _State:
    on = False
    hooked = False
    #: The program calls step() itself.
    marks_by_hand = False
    #: Of several optimizers, one marks the steps. Another takes over once that one has stopped stepping.
    leader: Callable[[], object] = staticmethod(lambda: None)
    steps_of_others = 0
    #: None until the first backward pass. An iteration has one, however often it steps, as DeepSpeed does.
    backward_since_step: bool | None = None


def are_on() -> bool:
    return _State.on


def step() -> None:
    """Marks the end of an iteration, for `growth()` and for traces. Optimizers mark none from then on."""
    _State.marks_by_hand = True
    _core.mark_step()


def _after_optimizer_step(optimizer: object, *_: object) -> None:
    if sys.modules["torch"].compiler.is_dynamo_compiling() or _State.marks_by_hand or not _State.on:
        return
    if _State.leader() is not optimizer:
        _State.steps_of_others += 1
        if _State.leader() is not None and _State.steps_of_others <= 1000:
            return
        _State.leader = weakref.ref(optimizer)
    _State.steps_of_others = 0
    if _State.backward_since_step is not False:
        _core.mark_step()
    if _State.backward_since_step:
        _State.backward_since_step = False


def _hook_into_torch() -> None:
    torch = sys.modules["torch"]
    sys.modules["torch.optim.optimizer"].register_optimizer_step_post_hook(_after_optimizer_step)
    _module_paths.follow(torch)
    run_backward = torch.autograd._engine_run_backward

    @functools.wraps(run_backward)
    def run_backward_from_here(*args: Any, **kwargs: Any) -> Any:
        _State.backward_since_step = True
        _core.set_in_backward(True)
        try:
            return run_backward(*args, **kwargs)
        finally:
            _core.set_in_backward(False)

    torch.autograd._engine_run_backward = run_backward_from_here


def _switch(on: bool) -> None:
    def folders(*paths: str | None) -> list[str]:
        return [encodable(os.path.join(os.path.abspath(it), "")) for it in paths if it is not None]

    torch = sys.modules.get("torch")
    runtime = folders(
        *map(sysconfig.get_path, ("stdlib", "scripts")),
        *(os.path.dirname(it) for it in (__file__, getattr(torch, "__file__", None)) if it),
    )
    _core.set_lines(on, runtime, folders(os.path.dirname(sys.argv[0]) if sys.argv else None, os.curdir))
    _State.on = on


def follow_setting() -> None:
    on = _settings.apply("")["lines"] == "on"
    if on != _State.on:
        _switch(on)
    if on and not _State.hooked:
        _State.hooked = True
        after_importing("torch", _hook_into_torch)
        # The frames of other threads are destroyed while Python shuts down.
        atexit.register(_core.set_lines, False, [], [])
