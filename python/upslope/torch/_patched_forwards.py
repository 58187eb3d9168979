"""The fused forwards that `patch` installs. Each falls back to the original wherever its result could differ."""

import inspect
import warnings
from collections.abc import Callable
from functools import update_wrapper
from types import CellType, FunctionType
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from upslope.torch._function import autocast
from upslope.torch._fused import causal_attention, gated_mlp, geglu, rms_norm, rotary_pos_emb, swiglu
from upslope.torch._hooks import has_users_forward_hook, must_be_called
from upslope.torch._losses import FusedLinearCrossEntropyLoss

# Makes a fused forward from a class's original one.
Forward: TypeAlias = Callable[[Any], Callable[..., Any]]


def is_original(function: Any, package: str = "transformers.") -> bool:
    """Whether `package` defines this function and all its wrappers. It checks globals, since wrappers copy names."""
    author = getattr(function, "__globals__", {}).get("__name__", "")
    if not author.startswith(package):
        return False
    return not hasattr(function, "__wrapped__") or is_original(function.__wrapped__, package)


def _if_original(function: Any) -> Any:
    """Returns the function if it is transformers' or PyTorch's own, so that a later replacement can be detected."""
    return function if is_original(function) or is_original(function, "torch.") else None


def guarded(original: Any, make: Forward) -> Callable[..., Any]:
    """Returns a forward that runs the fused code unless the class's original forward has since been replaced."""
    own = original.forward
    fused = make(own) if is_original(own) else own

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        return (fused if original.forward is own else original.forward)(self, *arguments, **options)

    return update_wrapper(forward, own)  # Trainer and generate read the signature.


def _is_transformed() -> bool:
    """Whether torch.func, forward-mode AD or a tracer is active. None of them can see inside a custom kernel."""
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    )


def _are_plain(*tensors: Tensor) -> bool:
    """Whether the kernels support these tensors' classes, dtypes and devices."""
    return (torch.compiler.is_compiling() or not _is_transformed()) and all(
        type(x) in (Tensor, nn.Parameter)
        and x.dtype in (torch.float32, torch.bfloat16, torch.float16)
        and x.device.type in ("cpu", "cuda", "npu")
        for x in tensors
    )


def _say_unfused(part: str, why: str) -> None:
    if not torch.compiler.is_compiling():  # A warning would break the graph.
        warnings.warn(f"patch leaves {part} unfused: {why}", stacklevel=2)


def _is_left_to_compiler(x: Tensor) -> bool:
    """Triton can fuse a norm or a gate with the additions around it, but cannot fuse one of Upslope's kernels."""
    return x.is_cuda and torch.compiler.is_compiling()


def _is_too_short_for_a_call(x: Tensor) -> bool:
    """For a small tensor in a compiled graph, calling Upslope's kernel costs more host time than it saves."""
    return _is_left_to_compiler(x) and x.numel() < 2**23


def _with_globals(function: Any, names: dict[str, Any]) -> Any:
    """Copies a function and its wrappers, and overrides these global names in the copy."""
    theirs, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is not None:
        cells = tuple(CellType(_with_globals(inner, names)) if x.cell_contents is inner else x for x in cells or ())
    else:
        theirs = theirs | names
        del theirs["__name__"]  # Otherwise Dynamo would look these names up in the class's module.
    # Dynamo caches by code object and stores its output in the globals, so each copy needs its own of both.
    copy = FunctionType(function.__code__.replace(), theirs, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _watch(function: Any, *others: str) -> Callable[[], bool]:
    """Returns a check that the globals which `function` reads, and the `others`, have not been replaced."""
    theirs = function.__globals__
    read = [(name, theirs[name]) for name in (*others, *function.__code__.co_names) if name in theirs]
    return lambda: all(theirs[name] is value for name, value in read)


_OTHER_TENSORS = "its tensors are not plain fp32, bf16 or fp16 ones on a cpu, cuda or npu"


def norm(own: Any) -> Any:
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        if _is_left_to_compiler(hidden_states):
            return own(self, hidden_states)
        if not _are_plain(hidden_states, self.weight):
            _say_unfused("a norm", _OTHER_TENSORS)
            return own(self, hidden_states)
        if _is_other_norm(hidden_states, self.weight, self.variance_epsilon):
            return own(self, hidden_states)
        x = hidden_states.to(torch.promote_types(hidden_states.dtype, self.weight.dtype))
        return rms_norm(x, self.weight, epsilon=self.variance_epsilon, offset=0)[0]

    return forward


def zero_centred_norm(own: Any) -> Any:
    def forward(self: Any, x: Tensor) -> Tensor:
        if _is_left_to_compiler(x):
            return own(self, x)
        if not _are_plain(x, self.weight):
            _say_unfused("a norm", _OTHER_TENSORS)
            return own(self, x)
        if _is_other_norm(x, self.weight, self.eps):
            return own(self, x)
        return rms_norm(x, self.weight, epsilon=self.eps, offset=1)[0]

    return forward


def _is_other_norm(x: Tensor, weight: Tensor, epsilon: Any) -> bool:
    if is_other := weight.shape != x.shape[-1:] or isinstance(epsilon, Tensor):
        _say_unfused("a norm", "its weight is not one for each channel, or its epsilon is a tensor")
    return is_other


def _gate() -> tuple[Callable[[Any], bool], Callable[[Any, Tensor, Tensor], Tensor]]:
    from transformers.activations import ACT2FN

    silu, swish, gelu = (type(ACT2FN[name]) for name in ("silu", "swish", "gelu_pytorch_tanh"))

    known = [(kind, _if_original(kind.forward)) for kind in (silu, swish, gelu)]

    def is_known(activation: Any) -> bool:
        if any(type(activation) is kind and kind.forward is own for kind, own in known) and not must_be_called(
            activation
        ):
            return True
        _say_unfused("an MLP", "its activation is hooked, or is neither SiLU nor GELU's tanh form")
        return False

    def gated(activation: Any, gate: Tensor, value: Tensor) -> Tensor:
        kind = type(activation)
        if not _are_plain(gate, value) or gate.dtype != value.dtype or gate.shape != value.shape:
            _say_unfused("an MLP", _OTHER_TENSORS)
            return activation(gate) * value
        if _is_left_to_compiler(gate):
            # Recompute this result: it is a fifth of a layer's activations, and its inputs are saved anyway.
            return checkpoint(lambda a, b: activation(a) * b, gate, value, use_reentrant=False)
        return (geglu if kind is gelu else swiglu)(gate, value)

    return is_known, gated


def _plain_linear_check() -> Callable[[Any], bool]:
    """Returns a check that a module is an unmodified nn.Linear with no hooks, which need not be called."""
    forward, product = _if_original(nn.Linear.forward), torch._C._nn.linear
    return lambda module: (
        type(module) is nn.Linear
        and nn.Linear.forward is forward
        and nn.functional.linear is product
        and not must_be_called(module)
    )


def mlp(own: Any) -> Any:
    from transformers.activations import ACT2FN

    is_known, gated = _gate()
    is_bare, gelu = _plain_linear_check(), type(ACT2FN["gelu_pytorch_tanh"])

    def in_one_call(self: Any, x: Tensor) -> Tensor | None:
        """Fuses the activation into the matmuls. It saves tensors for the backward pass, so inference skips it."""
        parts = self.gate_proj, self.up_proj, self.down_proj
        if not torch.is_grad_enabled() or _is_too_short_for_a_call(x):
            return None
        if not all(is_bare(part) and part.bias is None for part in parts):
            return None
        gate, up, down = (part.weight for part in parts)
        if not _are_plain(x, gate, up, down) or gate.shape != up.shape:
            return None
        x, *weights = autocast(x, gate, up, down)
        if any(weight.dtype != x.dtype for weight in weights):
            return None
        return gated_mlp(x, *weights, is_gelu=type(self.act_fn) is gelu)[0]

    def forward(self: Any, *arguments: Tensor, **options: Tensor) -> Tensor:
        if not is_known(self.act_fn):
            return own(self, *arguments, **options)
        (x,) = (*arguments, *options.values())  # The families name this argument differently.
        if (y := in_one_call(self, x)) is not None:
            return y
        return self.down_proj(gated(self.act_fn, self.gate_proj(x), self.up_proj(x)))

    return forward


def mlp_of_one_projection(own: Any) -> Any:
    is_known, gated = _gate()

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        if not is_known(self.activation_fn):
            return own(self, hidden_states)
        return self.down_proj(gated(self.activation_fn, *self.gate_up_proj(hidden_states).chunk(2, -1)))

    return forward


def _has_faster_backward(q: Tensor) -> bool:
    """Whether Upslope's attention has the faster backward pass for these queries. It has the same forward pass."""
    return (
        _is_left_to_compiler(q)
        and not _is_too_short_for_a_call(q)
        and q.dtype == torch.bfloat16
        and q.shape[3] in (64, 128)
        and torch.cuda.get_device_capability(q.device) == (9, 0)
    )


# transformers' SDPA function ignores these arguments.
_PASSING_OPTIONS = (
    *("position_ids", "cache_position", "use_cache", "num_items_in_batch", "sliding_window"),
    *("output_hidden_states", "output_router_logits"),
)


class _AttentionFunctions:
    """A proxy for transformers' AttentionInterface, which gives plain causal attention to Upslope's kernels."""

    def __init__(self, theirs: Any) -> None:
        self._theirs, self._sdpa = theirs, _if_original(theirs["sdpa"])
        self._kernel = torch._C._nn.scaled_dot_product_attention

    def __getitem__(self, name: str) -> Any:
        return self._chosen(self._theirs[name])

    def get_interface(self, name: str, default: Any) -> Any:
        return self._chosen(self._theirs.get_interface(name, default))

    def _chosen(self, function: Any) -> Any:
        is_plain = function is self._sdpa and nn.functional.scaled_dot_product_attention is self._kernel
        return self._attend if is_plain else function

    def _attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Any:
        scale = options.get("scaling")
        is_plain = (
            mask is None
            and getattr(module, "is_causal", False)
            and isinstance(scale, float)
            and not options.get("dropout")
            and all(x is None or name in ("scaling", "dropout", *_PASSING_OPTIONS) for name, x in options.items())
            and q.requires_grad
            and q.shape[2:] == k.shape[2:] == v.shape[2:]
            and not torch.are_deterministic_algorithms_enabled()
            and _are_plain(q, k, v)
        )
        if is_plain:
            qkv = autocast(q, k, v)
            if all(x.dtype == qkv[0].dtype for x in qkv) and _has_faster_backward(qkv[0]):
                return causal_attention(*(x.transpose(1, 2) for x in qkv), scale=scale)[0], None
        return self._sdpa(module, q, k, v, mask, **options)


def attention(own: Any) -> Any:
    """Runs a copy of the original forward that calls the fused RoPE and attention. Other models keep transformers'."""
    inner = inspect.unwrap(own)
    theirs = inner.__globals__
    if "apply_rotary_pos_emb" not in inner.__code__.co_names:
        return own
    unfused = theirs["apply_rotary_pos_emb"]
    is_customised = not is_original(unfused) or not is_original(theirs["rotate_half"])
    is_unchanged = _watch(inner, "rotate_half")

    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
        if _is_too_short_for_a_call(q):
            return unfused(q, k, cos, sin)
        # Tables in a wider dtype would promote the result, but under autocast the next matmul casts it back.
        keeps_type = q.dtype == k.dtype and (cos.dtype == q.dtype or torch.is_autocast_enabled(q.device.type))
        are_trained = cos.requires_grad or sin.requires_grad
        are_whole = cos.ndim == 3 and cos.shape == sin.shape and cos.shape[2] > 1
        if _are_plain(q, k, cos, sin) and keeps_type and are_whole and not are_trained:
            return rotary_pos_emb(q, k, cos, sin)
        _say_unfused("a rotary embedding", f"its tables are trained or of other shapes, or {_OTHER_TENSORS}")
        return unfused(q, k, cos, sin)

    names: dict[str, Any] = {"apply_rotary_pos_emb": rotate}
    if "ALL_ATTENTION_FUNCTIONS" in theirs:
        names["ALL_ATTENTION_FUNCTIONS"] = _AttentionFunctions(theirs["ALL_ATTENTION_FUNCTIONS"])
    fused = _with_globals(inner, names)

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        if is_customised or not is_unchanged():
            _say_unfused("a rotary embedding", "a function of its model's file was replaced")
            return own(self, *arguments, **options)
        return fused(self, *arguments, **options)

    return forward


def decoder(own: Any) -> Any:
    """Skips the mask that transformers builds for plain causal attention when compiled, which doubles its time."""
    inner = inspect.unwrap(own)
    masked = inner.__globals__.get("create_causal_mask")
    if not is_original(masked):
        return own
    is_unchanged = _watch(inner)

    def mask_if_special(**options: Any) -> Any:
        is_special = any(options.get(name) is not None for name in ("or_mask_function", "and_mask_function"))
        return masked(**options) if is_special else None  # type: ignore[misc]

    maskless = _with_globals(own, {"create_causal_mask": mask_if_special})

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        others = ("attention_mask", "position_ids", "past_key_values", "is_causal")
        is_plain = (
            torch.compiler.is_compiling()
            and len(arguments) < 2
            and all(options.get(name) is None for name in others)
            and self.config._attn_implementation == "sdpa"
            and getattr(self.config, "is_causal", True)
            and is_unchanged()
        )
        return (maskless if is_plain else own)(self, *arguments, **options)

    return forward


class _DeferredHead:
    """A proxy for the model in its own forward, which defers lm_head's matmul to the fused loss."""

    def __init__(self, model: Any, softcap: float | None) -> None:
        self._model, self._softcap = model, softcap

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def lm_head(self, hidden: Tensor) -> Tensor:
        self._hidden = hidden
        return hidden[..., :0]

    def loss_function(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **rest: object,
    ) -> Tensor:
        head, hidden = self._model.lm_head, self._hidden.flatten(0, -2)
        targets = pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
        reduction = "mean" if num_items_in_batch is None else "sum"
        fused = FusedLinearCrossEntropyLoss(ignore_index=ignore_index, reduction=reduction, softcap=self._softcap)
        total = fused(head.weight, hidden, targets.flatten().to(hidden.device), head.bias)
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(total.device)
        if num_items_in_batch is None:  # PyTorch's mean over no tokens is NaN.
            return total.where((targets != ignore_index).any().to(total.device), torch.nan)
        return total / num_items_in_batch


def loss(own: Any, is_capped: bool = False) -> Any:
    from transformers.loss import loss_utils

    positional = list(inspect.signature(own).parameters)[1:]
    calls_loss_function = "loss_function" in inspect.unwrap(own).__code__.co_names
    original = (loss_utils.ForCausalLMLoss, loss_utils.fixed_cross_entropy)
    is_customised = not calls_loss_function or not all(map(is_original, original))
    is_bare, cross_entropy = _plain_linear_check(), _if_original(nn.functional.cross_entropy)

    def obstacle(self: Any) -> str | None:
        head = self.lm_head
        if (
            is_customised
            or self.loss_function is not original[0]
            or loss_utils.fixed_cross_entropy is not original[1]
            or nn.functional.cross_entropy is not cross_entropy
        ):
            return "the model has a loss_function of its own"
        if not is_bare(head):
            return "lm_head is wrapped or hooked, and so must be called"
        return None if _are_plain(head.weight) else _OTHER_TENSORS

    def forward(self: Any, *arguments: Any, skip_logits: bool | None = None, **options: Any) -> Any:
        given = dict(zip(positional, arguments, strict=False)) | options
        if skip_logits and given.get("labels") is None:
            raise ValueError("skip_logits needs labels, since the call would otherwise give nothing")
        if given.get("labels") is None or not (self.training if skip_logits is None else skip_logits):
            return own(self, *arguments, **options)
        is_watched = skip_logits is None and has_users_forward_hook(self)
        if why := "a hook on the model may read its logits" if is_watched else obstacle(self):
            _say_unfused("the loss", why)
            return own(self, *arguments, **options)
        wants_dict = options.pop("return_dict", None)
        softcap = self.config.final_logit_softcapping if is_capped else None
        result = own(_DeferredHead(self, softcap), *arguments, return_dict=True, **options)
        if not (self.config.return_dict if wants_dict is None else wants_dict):
            # Each item keeps its index.
            return tuple(None if name == "logits" else value for name, value in result.items())
        return type(result)(**{name: value for name, value in result.items() if name != "logits"})

    return forward


def capped_loss(own: Any) -> Any:
    return loss(own, is_capped=True)
