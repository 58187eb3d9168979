"""TransformerEngine's activation checkpointing."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.utils import checkpoint as pytorch

from upslope.torch import _fp8


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: Callable[[], Any] | None = None,
    tp_group: object = None,
    use_reentrant: bool = True,
    context_fn: Callable[[], Any] = pytorch.noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    **kwargs: Any,
) -> Any:
    """Runs `function` again for its backward, with the same draws and the same `autocast`.

    PyTorch's form without re-entry serves every call that the other does, so `use_reentrant` changes nothing.
    """
    if distribute_saved_activations:
        raise ValueError("checkpoint: distribute_saved_activations is not served. Use sequence_parallel")
    if get_rng_state_tracker is not None:
        context_fn = partial(_with_tracker, get_rng_state_tracker(), context_fn)
    how = {"context_fn": context_fn, "determinism_check": determinism_check, "debug": debug}
    function = partial(function, **kwargs)
    if not torch.compiler.is_compiling():  # which traces it only once
        function = _fp8.with_gradients(_fp8.state.gradients)(function)
    return pytorch.checkpoint(function, *args, use_reentrant=False, **how)


def _with_tracker(tracker: Any, context_fn: Callable[[], Any]) -> tuple[Any, Any]:
    first, again = context_fn()
    return first, _Rewound(tracker, again)


class _Rewound(ExitStack):
    """Within it, the tracker draws as it did when this was made. Each backward of a retained graph enters it anew."""

    def __init__(self, tracker: Any, inner: Any) -> None:
        super().__init__()
        self._tracker, self._inner, self._at_first = tracker, inner, dict(tracker.get_states())

    def __enter__(self) -> Any:
        self.callback(self._tracker.set_states, dict(self._tracker.get_states()))
        self._tracker.set_states(dict(self._at_first))
        return self.enter_context(self._inner)
