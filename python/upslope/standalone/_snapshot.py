"""Recognises tensors that were seen before."""

from enum import Enum
from typing import Any

import torch


class Compare(Enum):
    """What a conditioning must share with an earlier one to count as the same."""

    VALUES = "values"  # This is always right, but waits for the device.
    # It has the same memory, and PyTorch has counted no change to it. Only a tensor that was made under
    # inference_mode(), and so has no such count, makes the host wait.
    VERSIONS = "versions"
    ADDRESSES = "addresses"  # It has the same memory, and the caller knows that nothing has written to that.


def version_of(x: torch.Tensor) -> int | None:
    return None if x.is_inference() else x._version


def _outline(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Returns `value` with each tensor's shape, type and device in its place, and appends those tensors."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value.shape, value.dtype, value.device
    if isinstance(value, dict):
        return {key: _outline(value[key], tensors) for key in sorted(value)}
    return [_outline(item, tensors) for item in value] if isinstance(value, list | tuple) else value


class Snapshot:
    """Tensors and plain values, in any nesting of lists and dicts, as they were at one time."""

    def __init__(self, value: Any) -> None:
        tensors: list[torch.Tensor] = []
        self._outline = _outline(value, tensors)
        self._held = [x.detach() for x in tensors]  # No other tensor can get the address of one that is held.
        self._versions = [version_of(x) for x in tensors]
        self._copies = [x.clone() for x in self._held]

    def matches(self, value: Any, compare: Compare) -> bool:
        tensors: list[torch.Tensor] = []
        if _outline(value, tensors) != self._outline:
            return False
        if compare is Compare.VALUES:
            return all(map(torch.equal, tensors, self._copies))
        for x, held, version, copy in zip(tensors, self._held, self._versions, self._copies, strict=True):
            if x.data_ptr() != held.data_ptr() or x.stride() != held.stride():
                return False
            if compare is Compare.ADDRESSES:
                continue
            # On the host a comparison waits for nothing, and also sees what was written through NumPy or `.data`.
            if version_of(x) != version or ((version is None or x.is_cpu) and not torch.equal(x, copy)):
                return False
        return True
