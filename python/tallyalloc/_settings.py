"""Settings as Python values, and the text that the library reads."""

import os
from collections.abc import Mapping

from . import _core

Value = str | int | float | bool | os.PathLike[str]


def _entry(key: str, value: Value) -> str:
    if isinstance(value, bool):
        text = "on" if value else "off"
    elif isinstance(value, int | float):
        text = str(value)
    elif isinstance(value, str | os.PathLike):
        text = os.fspath(value)
    else:
        raise TypeError(f"{key} takes text, a number, a bool or a path, not {type(value).__name__}")
    if not key.isidentifier():
        raise ValueError(f"unknown setting {key!r}")
    if "," in text or "\0" in text:
        raise ValueError(f"bad value {text!r} for {key}: a setting cannot contain a comma or a null")
    return f"{key}={text}"


def as_text(settings: Mapping[str, Value]) -> str:
    return ",".join(_entry(key, value) for key, value in settings.items())


def apply(text: str) -> dict[str, str]:
    """Changes all the settings in `text`, or raises ValueError and changes none. Gives every earlier value."""
    before = os.fsdecode(_core.configure(os.fsencode(text)))
    return dict(entry.split("=", 1) for entry in before.split(","))
