"""Refuses a module that was changed in a way that Upslope's pass would not follow."""

from collections.abc import Collection
from typing import Any

from torch.nn import Module

KNOWN_PACKAGES = ("diffusers.", "torch.nn.", "peft.")


def is_known(kind: type, method: str) -> bool:
    """Whether a class comes from one of the libraries, and nobody has replaced its method."""
    return all(item.__module__.startswith(KNOWN_PACKAGES) for item in (kind, getattr(kind, method)))


def is_own_forward(module: Module, forward: Any) -> bool:
    return getattr(forward, "__func__", None) is type(module).forward


def change_to(module: Module, processors: Collection[str], is_called: bool) -> str | None:
    """Says what was done to a module. One that `is_called` still runs its hooks, and so may have them."""
    own = vars(module)
    if own.get("_cache_config") is not None:
        return "has a cache from enable_cache(). Call disable_cache(), and give accelerate() a preset"
    if hooks := getattr(own.get("_diffusers_hook"), "hooks", None):
        return f"has diffusers' hook {', '.join(hooks)}. Of the ways to offload, only enable_model_cpu_offload() works"
    if not is_known(type(module), "forward"):
        return f"is a {type(module).__name__} whose forward is not diffusers' own"
    if own.get("fused_projections"):
        return "was changed by fuse_qkv_projections(). Upslope fuses them itself, so call unfuse_qkv_projections()"
    if (processor := own.get("processor") or module._modules.get("processor")) is not None:
        kind = type(processor)
        if kind.__name__ not in processors or not is_known(kind, "__call__"):
            return f"has the attention processor {kind.__name__}, from IP-Adapter or set_attn_processor()"
    if is_called:
        return None
    if "_hf_hook" in own:
        return "has a hook from enable_sequential_cpu_offload() or a device_map. Use enable_model_cpu_offload()"
    if module._forward_hooks or module._forward_pre_hooks:
        return "has a forward hook, which would never be called"
    if "forward" in own and not is_own_forward(module, own["forward"]):
        return "has a replaced forward, which would never be called"
    return None


def require_unchanged(name: str, root: Module, processors: Collection[str], is_called: bool) -> None:
    for path, module in root.named_modules(prefix=name):
        if change := change_to(module, processors, is_called and module is root):
            raise ValueError(f"Upslope cannot run this model: {path} {change}")
