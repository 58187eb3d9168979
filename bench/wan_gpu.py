"""Times Wan2.1 against diffusers at 832x480x81 on one NVIDIA card, in bf16 on random weights.

decode   the VAE
presets  50 guided steps of the 1.3B model and their decoding
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from common import WAN_SIZE, latent_shape, upslope
from passes_gpu import wan
from real_models import make
from timing import at_its_best, compare, median_seconds, normal

STEPS = 50
PROMPT = "a red ball moving left in the snow, " * 5


class Bench:
    def __init__(self, program: str, folder: Path) -> None:
        self.program = program
        self.pipeline = make("wan-1.3b", folder)
        self.latents = normal(*latent_shape(**WAN_SIZE))
        self.job: dict[str, Any] = {"model": folder, "prompt": PROMPT, "output": folder / "out.safetensors", **WAN_SIZE}
        self.peer_pass = at_its_best(*wan(self.pipeline.transformer, 512))
        torch.backends.cudnn.benchmark = True
        for parameter in self.pipeline.vae.parameters():
            if parameter.ndim == 5:
                parameter.data = parameter.data.contiguous(memory_format=torch.channels_last_3d)

    def peer_decode(self) -> None:
        self.pipeline.vae.decode(self.latents)

    def decode(self) -> None:
        compare(
            self.program,
            lambda: self.peer_decode,
            {"decode": {}},
            1,
            model="wan-1.3b",
            stages="decode",
            warmups=1,
            repeats=3,
        )

    def presets(self) -> None:
        theirs = 2 * STEPS * median_seconds(self.peer_pass, 2, 5) + median_seconds(self.peer_decode, 1, 1)
        for preset in ("fast", "fastest"):
            report = upslope(self.program, "generate", **self.job, num_inference_steps=STEPS, preset=preset)
            ours = report["seconds"]["denoise"] + report["seconds"]["decode"]
            print(
                f"{preset}, {report['passes']} passes: {ours:.1f} s against {theirs:.1f} s: {theirs / ours:.2f}x",
                flush=True,
            )


def main() -> None:
    parts = ["decode", "presets"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program")
    parser.add_argument("parts", nargs="*", choices=parts)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    print(torch.cuda.get_device_name(), "torch", torch.__version__, "cuDNN", torch.backends.cudnn.version())
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(args.program, Path(folder))
        for name in args.parts or parts:
            getattr(bench, name)()


if __name__ == "__main__":
    main()
