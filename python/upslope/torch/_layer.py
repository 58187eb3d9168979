"""What TransformerEngine's modules share. Their maths, options and parameter names are in src/upslope/layers."""

import json
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from upslope import _core
from upslope._groups import as_group
from upslope.torch._function import autocast, call

# ruff: noqa: SIM905 (a name on each line would fill a screen)

# These tune how TransformerEngine works, and never what it gives.
HINTS = frozenset(
    "checkpoint_core_attention cp_global_ranks cp_stream fast_zero_fill get_rng_state_tracker layer_number "
    "max_seqlen_kv max_seqlen_q micro_batch_size name pad_between_seqs rng_tracker_name save_original_input seq_length "
    "symmetric_ar_type ub_bulk_dgrad ub_bulk_wgrad ub_name ub_overlap_ag ub_overlap_rs ub_overlap_rs_dgrad "
    "ub_tp_comm_overlap".split()
)
# These are served only when they are off.
ABSENT_FEATURES = frozenset("delay_wgrad_compute fp8_grad fp8_output inference_params return_max_logit".split())
# A call may change these for itself.
CALL_OPTIONS = frozenset(
    "attn_mask_type bottom_right_diagonal core_attention_bias_type enc_dec_attn_mask_type "
    "enc_dec_bottom_right_diagonal enc_dec_window_size qkv_format rotary_channels scale self_attn_mask_type "
    "window_size".split()
)
CALL_TENSORS = frozenset(
    "alibi_slopes core_attention_bias cu_seqlens_kv cu_seqlens_kv_padded cu_seqlens_q cu_seqlens_q_padded".split()
)
NORMS = ("LayerNorm", "RMSNorm")


@lru_cache(maxsize=256)
def _built(kind: str, options: str) -> Any:
    return _core.Layer(kind, options)


class Layer(nn.Module):
    def __init__(self, kind: str, options: dict[str, Any]) -> None:
        super().__init__()
        self._kind = kind
        options = self._served(options)
        device = options.pop("device", None)
        dtype = options.pop("params_dtype", None) or options.pop("dtype", None)
        normal = partial(nn.init.normal_, std=0.023)
        self._initialisers: dict[str, Callable[[Tensor], object]] = {"zeros": nn.init.zeros_, "ones": nn.init.ones_}
        self._initialisers |= {name: options.pop(name, normal) for name in ("init_method", "output_layer_init_method")}
        self.fuse_wgrad_accumulation = options.pop("fuse_wgrad_accumulation", False)
        self.tp_group = as_group(options.pop("tp_group", None))
        self.cp_group = as_group(options.pop("cp_group", None))
        if self.tp_group is not None:
            options["tp_size"] = self.tp_group.size
        self._options = options

        self._names = []
        for name, shape, _, axis, _ in self._layer().parameters():
            parameter = nn.Parameter(torch.empty(shape, dtype=dtype, device=device))
            vars(parameter).update(tensor_model_parallel=axis >= 0, partition_dim=axis, partition_stride=1)
            path, _, leaf = name.rpartition(".")
            self._holder(path).register_parameter(leaf, parameter)
            self._names.append(name)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """A shard is cut from a draw of the whole, so ranks with one seed hold what a lone rank would."""
        for name, shape, initial, axis, runs in self._layer().parameters():
            parameter = self._tensor(name)
            if axis < 0 or self.tp_group is None:
                self._initialisers[initial](parameter)
                continue
            ranks = self.tp_group.size
            shape[axis] *= ranks
            whole = parameter.new_empty(shape)
            self._initialisers[initial](whole)
            parts = whole.split([run * ranks for run in runs], axis)
            parameter.copy_(torch.cat([part.chunk(ranks, axis)[self.tp_group.rank] for part in parts], axis))

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        self.tp_group = as_group(tp_group)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options.items())

    def _served(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        for name in ABSENT_FEATURES.intersection(arguments):
            if arguments[name]:
                raise ValueError(f"{self._kind}: {name} is not served. Leave it out")
        skipped = HINTS | ABSENT_FEATURES
        return {name: value for name, value in arguments.items() if value is not None and name not in skipped}

    def _layer(self, **changes: object) -> Any:
        return _built(self._kind, json.dumps(self._options | changes, default=repr))

    def _holder(self, path: str) -> nn.Module:
        module: nn.Module = self
        for name in filter(None, path.split(".")):
            if not hasattr(module, name):
                module.add_module(name, nn.Module())
            module = getattr(module, name)
        return module

    def _tensor(self, name: str) -> Any:
        path, _, leaf = name.rpartition(".")
        return getattr(self._holder(path), leaf)  # which need not be a Parameter, as under FSDP

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(self, values: dict[str, Any], others: dict[str, Any], arguments: Mapping[str, Any]) -> Any:
        """`values` are the inputs whose type the layer computes in, and `arguments` the rest of the call's."""
        arguments = self._served(arguments)
        is_first_microbatch = arguments.pop("is_first_microbatch", False)
        others |= {name: arguments.pop(name) for name in CALL_TENSORS.intersection(arguments)}
        if unknown := sorted(arguments.keys() - CALL_OPTIONS):
            raise ValueError(f"{self._kind}: the argument {unknown[0]} is unknown, or not served")
        for name, value in values.items():
            if not isinstance(value, Tensor):
                raise ValueError(f"{self._kind}: {name} is {type(value).__name__}, but must be a tensor")

        parameters = {name: self._tensor(name) for name in self._names}
        matrices = {name: x for name, x in parameters.items() if x.ndim == 2 and self._kind not in NORMS}
        sums = self._standing_sums(matrices, is_first_microbatch)
        if self._kind not in NORMS:
            values = dict(zip([*values, *matrices], autocast(*values.values(), *matrices.values()), strict=True))
        tensors = parameters | values | others
        names = list(tensors)
        drops = self.training and "num_attention_heads" in self._options
        seed = int(torch.randint(2**62, (), device="cpu")) if drops else 0
        function = self._layer(**arguments).function(names, self.training, seed, self.tp_group, self.cp_group)
        outputs = call(function, list(tensors.values()), tuple(map(sums.get, names)) if sums else ())
        return outputs[0] if len(outputs) == 1 else outputs

    def _standing_sums(self, weights: Mapping[str, Any], are_new: bool) -> dict[str, Tensor]:
        if not self.fuse_wgrad_accumulation or not torch.is_grad_enabled():
            return {}
        sums = {name: getattr(x, "main_grad", None) for name, x in weights.items() if x.requires_grad}
        for name, main_grad in sums.items():
            if main_grad is None:
                raise ValueError(f"{self._kind}: fuse_wgrad_accumulation needs an fp32 {name}.main_grad")
            if are_new:
                main_grad.zero_()
        return sums  # type: ignore[return-value]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **options: Any) -> None:
        # TransformerEngine keeps its fp8 scales there, which are of no use here.
        for path in self._layer().stateful_paths():
            state_dict.pop(f"{prefix}{path}_extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)
