"""Calls into the engine: keywords become its flags, and its messages name keywords again."""

import inspect
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

Progress = Callable[[str, float, int], object]
ACCELERATE = "For the rest of diffusers' interface, load its own pipeline and call upslope.accelerate(pipe)"


@dataclass
class Listener:
    on_progress: Progress | None = None
    on_step: Any = None
    noise: Any = None

    def progress(self, stage: str, done: float, total: int) -> None:
        if self.on_progress:
            self.on_progress(stage, done, total)

    def step(self, step: int, timestep: float) -> None:
        changes = self.on_step(step, timestep, {}) if self.on_step else None
        if isinstance(changes, Mapping) and changes:
            raise ValueError(
                f"callback_on_step_end returned {list(changes)}, but it cannot change a job's tensors. {ACCELERATE}"
            )

    def warning(self, message: str) -> None:
        own = itertools.takewhile(
            lambda caller: caller.frame.f_globals.get("__package__") == "upslope", inspect.stack(0)
        )
        warnings.warn(_in_keywords(message), stacklevel=len(list(own)) + 1)


def as_flags(keywords: Mapping[str, object]) -> list[tuple[str, str]]:
    return [
        (name, _as_text(name, value))
        for name, given in keywords.items()
        for value in (given if isinstance(given, list | tuple | np.ndarray) else [given])
        if value is not None
    ]


@contextmanager
def errors_in_keywords() -> Iterator[None]:
    """Rewords the engine's errors. One from a callback has come through more frames, and stays as it is."""
    try:
        yield
    except (ValueError, RuntimeError, MemoryError) as error:
        caller = error.__traceback__ and error.__traceback__.tb_next
        if caller and caller.tb_next is None:
            error.args = (_in_keywords(str(error)),)
        raise


def _as_text(name: str, value: object) -> str:
    if hasattr(value, "save_pretrained") or hasattr(value, "state_dict"):
        raise ValueError(f"{name} is a {type(value).__name__}, but upslope.Pipeline takes only files. {ACCELERATE}")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _in_keywords(message: str) -> str:
    message = message.replace(
        "is no setting of the library's. Leave it out", f"is no keyword of upslope.Pipeline. {ACCELERATE}"
    )
    return re.sub(r"(?<![^\s(])--(?=[a-z])", "", message).replace("the flag", "the keyword")
