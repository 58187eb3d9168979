"""A transformer's single pass and a VAE's decoder on PyTorch's tensors, for programs with their own sampler.

`upslope.accelerate` is built on these. Nothing here needs diffusers.
"""

from upslope.standalone._decoder import Decoder
from upslope.standalone._snapshot import Compare
from upslope.standalone._transformer import Lora, Transformer, Update

__all__ = ["Compare", "Decoder", "Lora", "Transformer", "Update"]
