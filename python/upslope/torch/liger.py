"""Liger-Kernel's two norms whose names, less its prefix, are TransformerEngine's in `upslope.torch`."""

from upslope.torch._fused import LayerNorm, RMSNorm

__all__ = ["LayerNorm", "RMSNorm"]
