"""The package's own exceptions."""


class InstallError(RuntimeError):
    """tallyalloc could not be put under PyTorch. The message says why, and what to do."""

    __module__ = "tallyalloc"
