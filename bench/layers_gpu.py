"""Times the layers' forward and backward passes against compiled PyTorch and Liger-Kernel on one NVIDIA card."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from common import GIB
from timing import at_its_best, median_seconds
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import upslope.torch as up

TOKENS, WIDTH, VOCABULARY = 32768, 4096, 128256


def forward_backward(
    forward: Callable[..., Any], inputs: Sequence[Tensor], weights: Sequence[Tensor] = ()
) -> Callable[[], None]:
    def outputs() -> tuple[Tensor, ...]:
        found = forward(*inputs)
        return found if isinstance(found, tuple) else (found,)

    upstream = [torch.randn_like(y) for y in outputs()]

    def run() -> None:
        torch.autograd.grad(outputs(), [*inputs, *weights], upstream)

    return run


def seconds_of(run: Callable[[], object], repeats: int = 10) -> float:
    """Times one call. Several are queued between synchronisations, as they would be in a model."""
    return median_seconds(lambda: [run() for _ in range(repeats)], 1, 3) / repeats


def in_turn(runs: Sequence[Callable[[], object]], rounds: int = 6) -> list[float]:
    """Times the runs in turn. The GPU throttles as it heats, so round one is dropped and the order alternates."""
    times: list[list[float]] = [[] for _ in runs]
    for number in range(1 + rounds):
        for run, own in list(zip(runs, times, strict=True))[:: -1 if number % 2 else 1]:
            own.append(seconds_of(run, 5))
    return [statistics.median(own[1:]) for own in times]


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, requires_grad=True)


class PlainLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.proj = nn.Linear(WIDTH, WIDTH)
        inner = 4 * WIDTH
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, inner), nn.GELU("tanh"), nn.Linear(inner, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        # Under a default device, PyTorch 2.11 cannot compile unflatten().
        q, k, v = (y.view(*y.shape[:2], 32, -1).transpose(1, 2) for y in self.qkv(x).chunk(3, 2))
        x = x + self.proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def print_ratios(ours: dict[str, Callable[[], None]], peers: dict[str, Callable[[], None]]) -> None:
    times = dict(zip([*ours, *peers], in_turn([*ours.values(), *peers.values()]), strict=True))
    best = min(times[name] for name in peers)
    for name, seconds in times.items():
        print(f"{name}: {seconds * 1e3:.2f} ms: {best / seconds:.2f}x", flush=True)


def layer_beside(peers: dict[str, tuple[nn.Module, list[nn.Module]]], in_fp8: bool) -> None:
    """Each peer comes with its parts that are compiled. A graph break is an error, since it would leave one eager."""
    options = {"hidden_dropout": 0, "attention_dropout": 0, "fuse_qkv_params": True, "attn_input_format": "bshd"}
    layer, x = up.TransformerLayer(WIDTH, 4 * WIDTH, 32, **options), normal(8, 2048, WIDTH)
    runs = {}
    for name, (peer, parts) in peers.items():
        # Use the same weights, because the GPU's power draw, and so its clock, depends on the values.
        for theirs, own in zip(peer.parameters(), layer.parameters(), strict=True):
            theirs.data.copy_(own.detach().view_as(theirs))
        runs[name] = at_its_best(parts, forward_backward(peer, [x], list(peer.parameters())), fullgraph=True)
    forms = {"TransformerLayer": layer, "the same, compiled": torch.compile(layer, fullgraph=True)}
    with up.autocast(in_fp8):
        print_ratios(
            {name: forward_backward(form, [x], list(layer.parameters())) for name, form in forms.items()}, runs
        )


def transformer_layer() -> None:
    peer = PlainLayer()
    layer_beside({"compiled PyTorch": (peer, [peer])}, in_fp8=False)


def fp8() -> None:
    """Times the layer in fp8 against torchao. Both scale each tensor by its amax, and use e5m2 for gradients."""
    from torchao.float8 import convert_to_float8_training

    whole, by_part = (convert_to_float8_training(PlainLayer()) for _ in range(2))
    linears: list[nn.Module] = [part for part in by_part.modules() if isinstance(part, nn.Linear)]
    layer_beside(
        {"torchao, compiled whole": (whole, [whole]), "torchao, with its linear layers compiled": (by_part, linears)},
        in_fp8=True,
    )


def packed() -> None:
    """Causal attention within 64 sequences of 64 to 2,048 tokens."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention
    from torch.nn.attention.varlen import varlen_attn

    lengths = torch.randint(64, 2049, (64,), generator=torch.Generator("cuda").manual_seed(0))
    ends, longest, tokens = F.pad(lengths.cumsum(0), (1, 0)).int(), int(lengths.max()), int(lengths.sum())
    qkv = [normal(tokens, 32, 128) for _ in range(3)]
    ours = up.DotProductAttention(32, 128, qkv_format="thd", attn_mask_type="padding_causal")
    owner = torch.arange(64).repeat_interleave(lengths)
    blocks = torch.compile(create_block_mask)(
        lambda b, h, i, j: (owner[i] == owner[j]) & (i >= j), 1, 1, tokens, tokens
    )
    flex = torch.compile(flex_attention)

    def nested(*qkv: Tensor) -> Tensor:
        jagged = (torch.nested.nested_tensor_from_jagged(x, ends, min_seqlen=64, max_seqlen=longest) for x in qkv)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            y = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in jagged), is_causal=True)
        return y.transpose(1, 2).values()

    forms: dict[str, Any] = {
        "DotProductAttention": lambda *x: ours(*x, cu_seqlens_q=ends, max_seqlen_q=longest),
        "the same without max_seqlen_q": lambda *x: ours(*x, cu_seqlens_q=ends),
    }
    peers: dict[str, Any] = {
        "varlen_attn": lambda *x: varlen_attn(*x, ends, ends, longest, longest, window_size=(-1, 0)),
        "nested tensors on cuDNN": nested,
        "flex_attention": lambda *x: flex(*(y.transpose(0, 1)[None] for y in x), block_mask=blocks),
    }
    print_ratios(*({name: forward_backward(form, qkv) for name, form in each.items()} for each in (forms, peers)))


def attention_backward_at(name: str, shape: tuple[int, int, int, int], groups: int, is_causal: bool) -> None:
    batch, tokens, heads, dim = shape
    qkv = [normal(batch, tokens, count, dim) for count in (heads, groups, groups)]
    mask = "causal" if is_causal else "no_mask"
    ours = up.DotProductAttention(heads, dim, num_gqa_groups=groups, qkv_format="bshd", attn_mask_type=mask)(*qkv)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        by_head = (x.transpose(1, 2) for x in qkv)
        theirs = F.scaled_dot_product_attention(*by_head, is_causal=is_causal, enable_gqa=True).transpose(1, 2)
    dy = torch.randn(shape)
    runs = [partial(torch.autograd.grad, y, qkv, dy.view(y.shape), retain_graph=True) for y in (ours, theirs)]
    teraflop = 10 * batch * heads * dim * tokens**2 / (2 if is_causal else 1) / 1e12
    own, other = (teraflop / seconds for seconds in in_turn(runs))
    print(f"attention's backward pass, {name}: {own:.0f} TFLOP/s against cuDNN's {other:.0f}", flush=True)


def attention_backward() -> None:
    """The rates count five products, and only the half of them that a causal mask leaves."""
    attention_backward_at("Llama-1B's", (4, 2048, 32, 64), groups=8, is_causal=True)
    attention_backward_at("the layer's", (8, 2048, 32, 128), groups=32, is_causal=True)
    attention_backward_at("Z-Image's", (1, 4224, 30, 128), groups=30, is_causal=False)


def kernels() -> None:
    import liger_kernel.transformers as liger
    from liger_kernel.ops.geglu import LigerGELUMulFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    # The inputs are large enough to hide the host's launch time.
    x, other = normal(8 * TOKENS, WIDTH), normal(8 * TOKENS, WIDTH)
    place = torch.empty_like(x)
    bandwidth = 2 * x.nbytes / seconds_of(lambda: place.copy_(x.detach()))
    print(f"copy: {bandwidth / 1e9:.0f} GB/s")

    # `passes` is the least memory traffic that the op needs, as a multiple of the first input's size.
    def compare(name: str, ours: Any, theirs: Any, inputs: list[Tensor], passes: float) -> None:
        runs = [
            forward_backward(f, inputs, list(f.parameters()) if isinstance(f, nn.Module) else [])
            for f in (ours, theirs)
        ]
        our_time, their_time = in_turn(runs)
        share = passes * inputs[0].nbytes / our_time / bandwidth
        peer = f"Liger {their_time * 1e3:.3f} ms: {their_time / our_time:.2f}x"
        print(f"{name}: {our_time * 1e3:.3f} ms, {share:.0%} of a copy; {peer}", flush=True)

    compare("RMSNorm", up.liger.RMSNorm(WIDTH), liger.LigerRMSNorm(WIDTH), [x], 5)
    compare("add and RMSNorm", up.FusedAddRMSNorm(WIDTH), liger.LigerFusedAddRMSNorm(WIDTH), [x, other], 8)
    compare("LayerNorm", up.liger.LayerNorm(WIDTH), liger.LigerLayerNorm(WIDTH), [x], 5)
    compare("SwiGLU", up.swiglu, LigerSiLUMulFunction.apply, [x, other], 8)
    compare("GeGLU", up.geglu, LigerGELUMulFunction.apply, [x, other], 8)
    q, k = (normal(128, 2048, heads, 128).transpose(1, 2) for heads in (32, 8))
    cos, sin = torch.randn(2, 1, 2048, 128)
    ours, theirs = (lambda q, k, f=f: f(q, k, cos, sin) for f in (up.rotary_pos_emb, liger.liger_rotary_pos_emb))
    compare("RoPE", ours, theirs, [q, k], 5)
    target = torch.randint(VOCABULARY, (16384,))
    losses = [lambda z, f=f: f(z, target) for f in (up.CrossEntropyLoss(), liger.LigerCrossEntropyLoss())]
    compare("cross entropy", losses[0], losses[1], [normal(len(target), VOCABULARY)], 3)


def fused_linear_cross_entropy() -> None:
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    weight, x, target = normal(VOCABULARY, WIDTH), normal(TOKENS, WIDTH), torch.randint(VOCABULARY, (TOKENS,))
    weight.data *= 0.02
    for name, loss in {
        "upslope": up.FusedLinearCrossEntropyLoss(),
        "Liger, with fp32 sums like ours": LigerFusedLinearCrossEntropyLoss(accum_dtype=torch.float32),
        "Liger, with bf16 sums": LigerFusedLinearCrossEntropyLoss(),
    }.items():
        torch.cuda.empty_cache()
        seconds = seconds_of(forward_backward(lambda w, x, loss=loss: loss(w, x, target), [weight, x]), 1)
        free, total = torch.cuda.mem_get_info()
        print(
            f"fused linear cross entropy, {name}: {seconds * 1e3:.0f} ms in {(total - free) / GIB:.2f} GiB", flush=True
        )


def main() -> None:
    every = (fused_linear_cross_entropy, kernels, transformer_layer, fp8, packed, attention_backward)
    parts = {part.__name__: part for part in every}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=parts)
    chosen = parser.parse_args().parts or parts
    torch.set_default_device("cuda")
    torch.set_default_dtype(torch.bfloat16)
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
