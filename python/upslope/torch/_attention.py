"""What TransformerEngine's attending modules share, and the attention at their core."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import Tensor

from upslope.torch._arguments import CALLS, by_name, refuse
from upslope.torch._layer import Layer
from upslope.torch._rotary import of_pairs

# True hides. Cross-attention's padding has the queries' and the keys'.
Mask: TypeAlias = Tensor | tuple[Tensor, Tensor] | None


class Attending(Layer):
    def set_context_parallel_group(
        self, cp_group: Any, cp_global_ranks: object = None, cp_stream: object = None, cp_comm_type: str = "p2p"
    ) -> None:
        self._change({"cp_group": cp_group, "cp_comm_type": cp_comm_type})

    def _angles(self, given: Any) -> tuple[Tensor, Tensor]:
        """The queries' and the keys'."""
        return given if isinstance(given, tuple) else (given, given)

    def _require_padding(self, name: str, pair: Any, options: Mapping[str, Any]) -> None:
        """Only a padding mask has a second tensor, for the keys."""
        own = "attn_mask_type" if "attn_mask_type" in self._settings else "self_attn_mask_type"
        key = own if name == "attention_mask" else f"{name}_type"
        kind = options.get(key) or self._settings[key]
        if len(pair) != 2 or (
            pair[1] is not None and "padding" not in kind and (kind == "arbitrary" or pair[0] is None)
        ):
            raise ValueError(f"{self._kind}: {name} has {len(pair)} items, but must be one mask, or two for padding")

    def _attend(self, values: dict[str, Any], masks: Mapping[str, Mask], options: dict[str, Any]) -> Any:
        others: dict[str, Any] = {}
        for name, mask in masks.items():
            if isinstance(mask, (tuple, list)):
                self._require_padding(name, mask, options)
            others[name], others[f"{name}_kv"] = mask if isinstance(mask, (tuple, list)) else (mask, None)
        if (source := options.pop("encoder_output", None)) is not None:
            values["encoder_output"] = source
        if (angles := options.pop("rotary_pos_emb", None)) is not None:
            pair = self._angles(angles)
            options["rotary_channels"] = pair[0].shape[-1]
            for ending, table in zip(("", "_kv"), pair if source is not None else pair[:1], strict=False):
                table = of_pairs(table.flatten(1).float(), self._settings["rotary_pos_interleaved"])
                others |= {f"rotary_cosines{ending}": table.cos(), f"rotary_sines{ending}": table.sin()}
        return self._run(values, others, options)


class DotProductAttention(Attending):
    _kind = "DotProductAttention"

    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Mask = None,
        *arguments: Any,
        **options: Any,
    ) -> Tensor:
        options = by_name(self._kind, CALLS[self._kind], arguments, options)
        refuse(self._kind, options, ("encoder_output", "rotary_pos_emb"), "is for MultiheadAttention")
        given = [query_layer, key_layer, value_layer]
        axis = options.pop("qkv_interleave_dim", -3)
        for name, count in (("qkv_layer", 3), ("kv_layer", 2)):
            if (packed := options.pop(name, None)) is not None:
                if packed.shape[axis] != count or any(x is not None for x in given[-count:]):
                    raise ValueError(
                        f"{self._kind}: {name} must have {count} along axis {axis}, and come in their place"
                    )
                given[-count:] = packed.unbind(axis)
        values = dict(zip(("query_layer", "key_layer", "value_layer"), given, strict=True))
        return self._attend(values, {"attention_mask": attention_mask}, options)
