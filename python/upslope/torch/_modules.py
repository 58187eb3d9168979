"""TransformerEngine's modules. `options` are its further arguments, which docs/layers.md lists."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from upslope._groups import as_group
from upslope.torch._layer import Layer

# True hides. Cross-attention's padding has the queries' and the keys'.
Mask: TypeAlias = Tensor | tuple[Tensor, Tensor] | None


class _OneInput(Layer):
    def __init__(self, kind: str, options: dict[str, Any]) -> None:
        if isinstance(options.get("parameters_split"), Mapping):
            options["parameters_split"] = list(options["parameters_split"].items())
        super().__init__(kind, options)

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None, **options: Any) -> Any:
        """The output; then the bias with `return_bias`, and the norm's output with `return_layernorm_output`."""
        return self._run({"input": inp}, {}, options | {"is_first_microbatch": is_first_microbatch})


class Linear(_OneInput):
    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__("Linear", {"in_features": in_features, "out_features": out_features} | options)


class LayerNormLinear(_OneInput):
    def __init__(self, in_features: int, out_features: int, eps: float = 1e-5, **options: Any) -> None:
        sizes = {"in_features": in_features, "out_features": out_features}
        super().__init__("LayerNormLinear", sizes | {"eps": eps} | options)


class LayerNormMLP(_OneInput):
    def __init__(self, hidden_size: int, ffn_hidden_size: int, eps: float = 1e-5, **options: Any) -> None:
        sizes = {"hidden_size": hidden_size, "ffn_hidden_size": ffn_hidden_size}
        super().__init__("LayerNormMLP", sizes | {"eps": eps} | options)


class _Norm(_OneInput):
    def __init__(self, kind: str, shape: int | Sequence[int] | None, eps: float, options: dict[str, Any]) -> None:
        by_its_older_name = options.pop("hidden_size", None)
        is_sequence_parallel = bool(options.pop("sequence_parallel", False))
        super().__init__(kind, {"normalized_shape": shape or by_its_older_name, "eps": eps} | options)
        for parameter in self.parameters():
            vars(parameter)["sequence_parallel"] = is_sequence_parallel  # a lone norm has no group to sum over


class LayerNorm(_Norm):
    def __init__(self, normalized_shape: int | Sequence[int] | None = None, eps: float = 1e-5, **options: Any) -> None:
        super().__init__("LayerNorm", normalized_shape, eps, options)


class RMSNorm(_Norm):
    def __init__(self, normalized_shape: int | Sequence[int] | None = None, eps: float = 1e-5, **options: Any) -> None:
        super().__init__("RMSNorm", normalized_shape, eps, options)


class FusedScaleMaskSoftmax(Layer):
    """A row whose keys are all hidden gives zeros. The sums are always fp32, and `mask_func` is not called."""

    def __init__(self, mask_func: object = None, softmax_in_fp32: bool = True) -> None:
        super().__init__("ScaledSoftmax", {})

    def forward(self, inp: Tensor, mask: Tensor | None, attn_mask_type: str, scale: float | None = None) -> Tensor:
        return self._run({"input": inp}, {"attention_mask": mask}, {"attn_mask_type": attn_mask_type, "scale": scale})


class _Attending(Layer):
    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: object = None, cp_stream: object = None, cp_comm_type: str = "p2p"
    ) -> None:
        self._layer(cp_comm_type=cp_comm_type)
        self._options["cp_comm_type"] = cp_comm_type
        self.cp_group = as_group(cp_group)

    def _attend(self, values: dict[str, Any], masks: Mapping[str, Mask], options: dict[str, Any]) -> Any:
        others: dict[str, Any] = {}
        for name, mask in masks.items():
            others[name], others[f"{name}_kv"] = mask if isinstance(mask, tuple | list) else (mask, None)
        if (source := options.pop("encoder_output", None)) is not None:
            values["encoder_output"] = source
        if (angles := options.pop("rotary_pos_emb", None)) is not None:
            pair = angles if isinstance(angles, tuple) else (angles, angles)
            if pair[0] is not pair[1] and source is None:
                raise ValueError(f"{self._kind}: self-attention takes one rotary_pos_emb for its queries and keys")
            options["rotary_channels"] = pair[0].shape[-1]
            for ending, table in zip(("", "_kv"), pair if source is not None else pair[:1], strict=False):
                table = table.flatten(1).float()
                table = table[:, ::2] if self._options.get("rotary_pos_interleaved") else table.chunk(2, 1)[0]
                others |= {f"rotary_cosines{ending}": table.cos(), f"rotary_sines{ending}": table.sin()}
        return self._run(values, others, options)


class DotProductAttention(_Attending):
    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        **options: Any,
    ) -> None:
        sizes = {"num_attention_heads": num_attention_heads, "kv_channels": kv_channels}
        options |= {"num_gqa_groups": num_gqa_groups, "attention_dropout": attention_dropout}
        super().__init__("DotProductAttention", sizes | options)

    def forward(
        self, query_layer: Tensor, key_layer: Tensor, value_layer: Tensor, attention_mask: Mask = None, **options: Any
    ) -> Tensor:
        values = {"query_layer": query_layer, "key_layer": key_layer, "value_layer": value_layer}
        return self._attend(values, {"attention_mask": attention_mask}, options)


class MultiheadAttention(_Attending):
    def __init__(
        self, hidden_size: int, num_attention_heads: int, kv_channels: int | None = None, **options: Any
    ) -> None:
        sizes = {"hidden_size": hidden_size, "num_attention_heads": num_attention_heads, "kv_channels": kv_channels}
        super().__init__("MultiheadAttention", sizes | options)

    def forward(
        self, hidden_states: Tensor, attention_mask: Mask = None, encoder_output: Tensor | None = None, **options: Any
    ) -> Any:
        options["encoder_output"] = encoder_output
        return self._attend({"hidden_states": hidden_states}, {"attention_mask": attention_mask}, options)


class TransformerLayer(_Attending):
    def __init__(self, hidden_size: int, ffn_hidden_size: int, num_attention_heads: int, **options: Any) -> None:
        sizes = {"hidden_size": hidden_size, "ffn_hidden_size": ffn_hidden_size}
        super().__init__("TransformerLayer", sizes | {"num_attention_heads": num_attention_heads} | options)

    def forward(self, hidden_states: Tensor, attention_mask: Mask = None, **options: Any) -> Tensor:
        masks = {"attention_mask": attention_mask, "enc_dec_attn_mask": options.pop("enc_dec_attn_mask", None)}
        return self._attend({"hidden_states": hidden_states}, masks, options)


class RotaryPositionEmbedding(nn.Module):
    """The angles [tokens, 1, 1, dim] for `rotary_pos_emb`."""

    inv_freq: Tensor

    def __init__(
        self, dim: int, rotary_percent: float = 1.0, *, rotary_base: float = 1e4, interleaved: bool = False
    ) -> None:
        super().__init__()
        dim = int(dim * min(rotary_percent, 1))
        self.interleaved = interleaved
        self.register_buffer("inv_freq", rotary_base ** -(torch.arange(0, dim, 2, dtype=torch.float32) / dim))

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        positions = torch.arange(offset, offset + max_seq_len, device=self.inv_freq.device)
        angles = positions[:, None] * self.inv_freq.float()
        return (angles.repeat_interleave(2, 1) if self.interleaved else angles.repeat(1, 2))[:, None, None]
