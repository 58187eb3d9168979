"""Groups of ranks, from a launcher or from torch.distributed."""

import os
import sys
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

from upslope import _core
from upslope._core import Group


class Links:
    """Messages between hosts over a Gloo group of our own, whatever the caller's backend. It connects on first use."""

    def __init__(self, store: Callable[[], Any], rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size

    @cached_property
    def _gloo(self) -> Any:
        import torch.distributed as dist

        return dist.ProcessGroupGloo(self._store(), self._rank, self._size)

    def send(self, memory: memoryview, peer: int, tag: int) -> Any:
        return self._gloo.send([_as_tensor(memory)], peer, tag)

    def receive(self, memory: memoryview, peer: int, tag: int) -> Any:
        return self._gloo.recv([_as_tensor(memory)], peer, tag)


def _as_tensor(memory: memoryview) -> Any:
    import torch

    return torch.frombuffer(memory, dtype=torch.uint8)


def world() -> Group:
    """Every rank of the job: torch.distributed's, those that torchrun, mpirun or srun started, or this one alone."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return from_torch(None)
    return _launched()


@cache
def _launched() -> Group:
    size = int(os.environ.get("WORLD_SIZE") or 1)
    if size <= 1:
        return _core.launched_group()

    # The default group is left for the caller to make.
    def store() -> Any:
        import torch.distributed as dist

        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return dist.PrefixStore(f"upslope/launched/{restart}", next(dist.rendezvous("env://"))[0])

    if "RANK" not in os.environ:
        raise ValueError(f"WORLD_SIZE is {size}, but RANK is not set. Set both, as torchrun does, or neither")
    rank = int(os.environ["RANK"])
    return _core.linked_group(Links(store, rank, size), rank, size)


def from_torch(process_group: Any) -> Group:
    import torch.distributed as dist

    if process_group is None and not dist.is_initialized():
        raise ValueError("there is no default group. Call torch.distributed.init_process_group first")
    if not isinstance(process_group, dist.ProcessGroup | None):
        raise TypeError(f"a group of torch.distributed that this rank is in was wanted, but {process_group!r} came")
    return _of_process_group(dist.group.WORLD if process_group is None else process_group)


@cache
def _of_process_group(process_group: Any) -> Group:
    import torch.distributed as dist

    store = dist.PrefixStore("upslope", dist.distributed_c10d._get_process_group_store(process_group))
    rank, size = process_group.rank(), process_group.size()
    return _core.linked_group(Links(lambda: store, rank, size), rank, size)


def as_group(group: Any) -> Group | None:
    """An argument that may be a Group, a group of torch.distributed, or None."""
    return group if group is None or isinstance(group, Group) else from_torch(group)
