"""Times diffusers on a GPU, alternating with `upslope bench`."""

import gc
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
from common import print_ops, upslope
from torch.nn.attention import SDPBackend, sdpa_kernel


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def release_memory() -> None:
    """Gives back what PyTorch no longer uses, since a large peer must leave the card before Upslope's turn."""
    gc.collect()
    torch.cuda.empty_cache()


def median_seconds(work: Callable[[], object], warmups: int, repeats: int) -> float:
    times = []
    for _ in range(warmups + repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warmups:])


def at_its_best(blocks: Iterable[Any], work: Callable[[], object], **options: Any) -> Callable[[], None]:
    """Compiles each block, and returns a function that runs `work` with cuDNN's attention."""
    for block in blocks:
        block.compile(**options)

    def run() -> None:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            work()

    return run


def compare(
    program: str,
    make_peer: Callable[[], Callable[[], object]],
    variants: dict[str, dict[str, Any]],
    rounds: int,
    **flags: Any,
) -> None:
    """Times both sides. `flags` give `upslope bench` one stage, warm-ups and repeats, and each variant adds more."""
    theirs = []
    ours: dict[str, list[Any]] = {name: [] for name in variants}
    for _ in range(rounds):
        theirs.append(median_seconds(make_peer(), flags["warmups"], flags["repeats"]))
        release_memory()
        for name, more in variants.items():
            ours[name].append(upslope(program, "bench", device="cuda", **flags, **more)["stages"][flags["stages"]])
    for name, stages in ours.items():
        own, other = statistics.median(stage["seconds"] for stage in stages), statistics.median(theirs)
        print(f"{name}: {own * 1e3:.1f} ms against {other * 1e3:.1f} ms: {other / own:.2f}x", flush=True)
        print_ops(stages[-1])
