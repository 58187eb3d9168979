"""The training layers on one NVIDIA card, both ways in bf16: Upslope beside compiled PyTorch and Liger-Kernel."""

import argparse
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from common import GIB
from timing import at_its_best, median_seconds
from torch import Tensor, nn

import upslope.torch as up

TOKENS, WIDTH, VOCABULARY = 32768, 4096, 128256


def both_ways(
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
    """Several calls are queued at a time, as in a model."""
    return median_seconds(lambda: [run() for _ in range(repeats)], 1, 3) / repeats


def in_turn(runs: Sequence[Callable[[], None]]) -> list[float]:
    rounds = [[seconds_of(run, 5) for run in runs] for _ in range(3)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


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
        q, k, v = self.qkv(x).unflatten(2, (3, 32, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.proj(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def transformer_layer() -> None:
    options = {"hidden_dropout": 0, "attention_dropout": 0, "fuse_qkv_params": True, "attn_input_format": "bshd"}
    ours, theirs, x = up.TransformerLayer(WIDTH, 4 * WIDTH, 32, **options), PlainLayer(), normal(8, 2048, WIDTH)
    runs = [both_ways(layer, [x], list(layer.parameters())) for layer in (ours, theirs)]
    runs[1] = at_its_best([theirs], runs[1])
    runs.append(both_ways(torch.compile(ours, fullgraph=True), [x], list(ours.parameters())))
    eager, their_time, compiled = in_turn(runs)
    for name, own in {"TransformerLayer": eager, "the same, compiled": compiled}.items():
        print(f"{name}: {own * 1e3:.2f} ms against {their_time * 1e3:.2f} ms: {their_time / own:.2f}x", flush=True)


def llama() -> None:
    """Llama-3.2-1B's shape, with random weights. Liger comes last, since it changes transformers for every model."""
    import transformers
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, tie_word_embeddings=True, use_cache=False, **sizes)
    changes: dict[str, Any] = {
        "patched": up.patch,
        "plain": lambda model: None,
        "Liger": lambda model: apply_liger_kernel_to_llama(model=model),
    }
    for name, change in changes.items():
        torch.compiler.reset()
        model = transformers.LlamaForCausalLM(config).train()
        change(model)
        for how in ("eager", "each layer compiled"):
            for shape in ((4, 2048), (1, 1024)):
                ids = torch.randint(VOCABULARY, shape)

                def step(model: Any = model, ids: Tensor = ids) -> None:
                    model(ids, labels=ids).loss.backward()
                    model.zero_grad()

                print(f"Llama-1B, {shape} tokens, {name}, {how}: {seconds_of(step) * 1e3:.1f} ms", flush=True)
            for layer in model.model.layers:
                layer.compile(dynamic=False)


def kernels() -> None:
    import liger_kernel.transformers as liger
    from liger_kernel.ops.geglu import LigerGELUMulFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    x, other = normal(8 * TOKENS, WIDTH), normal(8 * TOKENS, WIDTH)  # so large that the host keeps up
    place = torch.empty_like(x)
    bandwidth = 2 * x.nbytes / seconds_of(lambda: place.copy_(x.detach()))
    print(f"copy: {bandwidth / 1e9:.0f} GB/s")

    # `passes` counts the least that must be read and written, in sizes of the first input.
    def compare(name: str, ours: Any, theirs: Any, inputs: list[Tensor], passes: float) -> None:
        runs = [both_ways(f, inputs, list(f.parameters()) if isinstance(f, nn.Module) else []) for f in (ours, theirs)]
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
        seconds = seconds_of(both_ways(lambda w, x, loss=loss: loss(w, x, target), [weight, x]), 1)
        free, total = torch.cuda.mem_get_info()
        print(
            f"fused linear cross entropy, {name}: {seconds * 1e3:.0f} ms in {(total - free) / GIB:.2f} GiB", flush=True
        )


def main() -> None:
    parts = {part.__name__: part for part in (fused_linear_cross_entropy, kernels, transformer_layer, llama)}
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
