"""PyTorch modules and optimisers, under TransformerEngine's and Liger-Kernel's arguments and parameter names."""

from upslope.torch import liger
from upslope.torch._context import generate_positional_ids_for_cp, get_batch_on_this_cp_rank, pad_thd_sequences_for_cp
from upslope.torch._export import export_onnx
from upslope.torch._fused import (
    GEGLUMLP,
    FusedAddRMSNorm,
    GroupNorm,
    ModulatedRMSNorm,
    SwiGLUMLP,
    geglu,
    rotary_pos_emb,
    swiglu,
)
from upslope.torch._inspection import Inspection
from upslope.torch._losses import JSD, CrossEntropyLoss, CrossEntropyOutput, FusedLinearCrossEntropyLoss, KLDIVLoss
from upslope.torch._modules import (
    DotProductAttention,
    FusedScaleMaskSoftmax,
    LayerNorm,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    MultiheadAttention,
    RMSNorm,
    RotaryPositionEmbedding,
    TransformerLayer,
)
from upslope.torch._optimisers import (
    FusedAdam,
    FusedSGD,
    multi_tensor_applier,
    multi_tensor_l2norm,
    multi_tensor_scale,
    multi_tensor_unscale_l2norm,
)
from upslope.torch._patch import patch

__all__ = [
    "CrossEntropyLoss",
    "CrossEntropyOutput",
    "DotProductAttention",
    "FusedAdam",
    "FusedAddRMSNorm",
    "FusedLinearCrossEntropyLoss",
    "FusedSGD",
    "FusedScaleMaskSoftmax",
    "GEGLUMLP",
    "GroupNorm",
    "Inspection",
    "JSD",
    "KLDIVLoss",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "ModulatedRMSNorm",
    "MultiheadAttention",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "SwiGLUMLP",
    "TransformerLayer",
    "export_onnx",
    "geglu",
    "generate_positional_ids_for_cp",
    "get_batch_on_this_cp_rank",
    "liger",
    "multi_tensor_applier",
    "multi_tensor_l2norm",
    "multi_tensor_scale",
    "multi_tensor_unscale_l2norm",
    "pad_thd_sequences_for_cp",
    "patch",
    "rotary_pos_emb",
    "swiglu",
]
