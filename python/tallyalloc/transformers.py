"""Puts tallyalloc's figures into the logs of the transformers `Trainer`."""

from typing import Any

from transformers import TrainerCallback

from ._logged import figures

__all__ = ["MemoryCallback"]


class MemoryCallback(TrainerCallback):  # type: ignore[misc]
    """Adds keys such as `memory/allocated_mib` to each entry of the log."""

    @classmethod
    def add_to(cls, trainer: Any) -> None:
        """The trainer calls TensorBoard and the like before any callback that it is given. This goes ahead of them."""
        trainer.callback_handler.callbacks.insert(0, cls())

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any] | None = None, **_: Any) -> None:
        now = figures(state.global_step)
        if logs is not None:
            logs.update(now)
        if state.log_history:
            state.log_history[-1].update(now)
