"""Times the 8-bit and sparse attention that cards other than Hopper use, against SageAttention and cuDNN.

The shape is Wan-1.3B's at 832x480x81, in bf16. Both sides' times include quantising. It needs `sageattention` 1.x,
whose kernel is written in Triton.
"""

import argparse
import os
from collections.abc import Callable
from typing import Any

import torch
from common import upslope
from sageattention import sageattn
from timing import median_seconds, normal
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

TOKENS, HEADS, DIM = 32760, 12, 128
LAYERS = 10
SPARSE = {"attention_share": 0.3, "dense_blocks": 0}
SPARSE_OPS = ("sparse_attention", "pool_tokens", "matmul", "softmax", "keep_blocks")

# Each variant's flags, and the ops that its attention consists of.
VARIANTS: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {
    "8 bits": ({"attention_bits": 8}, ("lossy_attention",)),
    "sparse": (SPARSE, SPARSE_OPS),
    "sparse in 8 bits": ({"attention_bits": 8, **SPARSE}, SPARSE_OPS),
}


def peer_seconds(attend: Callable[..., object]) -> float:
    """Returns the time of one call, in the better of two layouts."""

    def in_layout(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> float:
        return median_seconds(lambda: [attend(q, k, v) for _ in range(LAYERS)], 3, 3) / LAYERS

    qkv = normal(3, 1, TOKENS, HEADS, DIM).transpose(2, 3)
    return min(in_layout(*qkv), in_layout(*qkv.contiguous()))


def own_seconds(program: str, flags: dict[str, Any], names: tuple[str, ...]) -> float:
    report = upslope(
        program, "bench", device="cuda", model="wan-1.3b", stages="denoise", layers=LAYERS, warmups=3, **flags
    )
    # An op has two rows if some of its calls are composed.
    rows = [row for row in report["stages"]["denoise"]["ops"] if row["op"] in names]
    if [row["composed"] for row in rows if row["op"] == names[0]] != [False]:
        raise SystemExit(f"{report['hardware']} has no kernel for {names[0]}")
    return float(sum(row["seconds"] for row in rows)) / LAYERS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--hopper", action="store_true", help="time Hopper's own kernels instead")
    args = parser.parse_args()
    if not args.hopper:
        os.environ["UPSLOPE_CUDA_PORTABLE"] = "1"
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        cudnn = peer_seconds(scaled_dot_product_attention)
    sage = peer_seconds(sageattn)
    print(f"{torch.cuda.get_device_name()}: cuDNN {cudnn * 1e3:.2f} ms, SageAttention {sage * 1e3:.2f} ms", flush=True)
    for name, (flags, ops) in VARIANTS.items():
        own = own_seconds(args.program, flags, ops)
        print(f"{name}: {own * 1e3:.2f} ms, {sage / own:.2f}x SageAttention, {cudnn / own:.2f}x cuDNN", flush=True)


if __name__ == "__main__":
    main()
