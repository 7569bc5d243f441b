"""Puts tallyalloc's figures into the logs of Lightning."""

import importlib.util
import sys
from typing import Any

from ._logged import figures

__all__ = ["MemoryCallback"]

# It is published under two names, and a trainer takes only the callbacks of its own.
if importlib.util.find_spec("lightning") is None or (
    "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
):
    from pytorch_lightning import Callback
else:
    from lightning.pytorch import Callback


class MemoryCallback(Callback):  # type: ignore[misc]
    """Logs keys such as `memory/allocated_mib`, every `log_every_n_steps`."""

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        # Not through pl_module.log(), which would put each figure in a tensor on the device.
        if (trainer.fit_loop.total_batch_idx + 1) % max(trainer.log_every_n_steps, 1) == 0:
            now = figures(trainer.fit_loop.total_batch_idx)
            for logger in trainer.loggers:
                logger.log_metrics(now, step=trainer.global_step)
