"""Whether a module may be fused away, so that it is never called."""

from collections.abc import Callable

from torch import nn
from torch.nn.modules import module as every_module


class PassiveHook:
    """A hook of ours, which needs no call that would not be made anyway."""

    def __init__(self, call: Callable[[], None]) -> None:
        self._call = call

    def __call__(self, *arguments: object) -> None:
        self._call()


def must_be_called(module: nn.Module) -> bool:
    """Whether something waits for this module's call: a hook, or a `forward` of its own, as accelerate gives it."""
    tables = (
        *(module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks),
        *(every_module._global_forward_pre_hooks, every_module._global_forward_hooks),
        *(every_module._global_backward_pre_hooks, every_module._global_backward_hooks),
    )
    hooks = [hook for table in tables for hook in table.values()]
    return "forward" in module.__dict__ or not all(isinstance(hook, PassiveHook) for hook in hooks)


def has_users_forward_hook(module: nn.Module) -> bool:
    """Whether anything but FSDP, or a hook of ours, is shown this module's output."""
    return any(
        not isinstance(hook, PassiveHook) and not str(getattr(hook, "__module__", "")).startswith("torch.distributed.")
        for hook in module._forward_hooks.values()
    )
