"""Puts the fused ops into a Hugging Face model."""

import inspect
from functools import update_wrapper
from types import FunctionType, MethodType
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn.functional import pad

from upslope.torch._fused import SwiGLUMLP, rms_norm, rotary_pos_emb
from upslope.torch._losses import FusedLinearCrossEntropyLoss

FAMILIES = ("Llama", "Qwen2", "Qwen3")
Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model, *, fused_linear_cross_entropy: bool = True) -> Model:
    """Changes this Llama, Qwen2 or Qwen3 model in place, and no other. Its parameters and their names stay.

    In training mode, a call with labels then gives a loss and no logits, unless `fused_linear_cross_entropy` is off.
    """
    forwards = {"RMSNorm": _norm, "MLP": _mlp, "Attention": _attention}
    forwards |= {"ForCausalLM": _loss} if fused_linear_cross_entropy else {}
    by_class = {family + ending: make for family in FAMILIES for ending, make in forwards.items()}
    found = [module for module in model.modules() if type(module).__name__ in by_class]
    if not found:
        raise ValueError(f"patch takes a model of {', '.join(FAMILIES)}, but this is {type(model).__name__}")
    for module in found:
        module.forward = MethodType(by_class[type(module).__name__](module), module)  # type: ignore[method-assign]
    return model


def _norm(module: Any) -> Any:
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, epsilon=self.variance_epsilon, offset=0)[0]

    return forward


def _mlp(module: Any) -> Any:
    return SwiGLUMLP.forward if module.config.hidden_act in ("silu", "swish") else type(module).forward


def _attention(module: Any) -> Any:
    """The class's own code, to which the rotary function's name means ours. Other models keep theirs."""
    own = inspect.unwrap(type(module).forward)
    names = own.__globals__ | {"apply_rotary_pos_emb": rotary_pos_emb}
    del names["__name__"]  # or Dynamo would look these names up in the class's module
    # Dynamo caches by code object, and puts what it compiled in the globals, so each needs its own.
    forward = FunctionType(own.__code__.replace(), names, own.__name__, own.__defaults__, own.__closure__)
    forward.__kwdefaults__ = own.__kwdefaults__
    return forward


def _loss(module: Any) -> Any:
    from transformers.modeling_outputs import CausalLMOutputWithPast

    own = type(module).forward
    positional = list(inspect.signature(own).parameters)[1:]

    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        given = dict(zip(positional, arguments, strict=False)) | options
        labels, shifted = given.pop("labels", None), given.pop("shift_labels", None)
        # A head that is wrapped, as by a LoRA, must be called.
        if not self.training or labels is None or type(self.lm_head) is not nn.Linear:
            return own(self, *arguments, **options)
        items = given.pop("num_items_in_batch", None)
        wants_tuple = given.pop("return_dict", None) is False
        given.pop("logits_to_keep", None)
        outputs = self.model(**given)
        hidden = outputs.last_hidden_state
        targets = pad(labels[..., 1:], (0, 1), value=-100) if shifted is None else shifted
        loss = FusedLinearCrossEntropyLoss(reduction="mean" if items is None else "sum")(
            self.lm_head.weight, hidden.flatten(0, -2), targets.flatten().to(hidden.device), self.lm_head.bias
        )
        rest = {name: outputs.get(name) for name in ("past_key_values", "hidden_states", "attentions")}
        result = CausalLMOutputWithPast(loss=loss if items is None else loss / items, **rest)
        return result.to_tuple() if wants_tuple else result

    return update_wrapper(forward, own)
