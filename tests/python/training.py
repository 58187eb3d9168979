"""Small folders of pictures and clips, and `upslope train` on them."""

import json
import subprocess

import numpy as np
from PIL import Image
from pipeline_training import ALPHA, RANK, RATE, SEED, STEPS
from safetensors.torch import load_file
from support import DATA, PROGRAM

FFMPEG = [PROGRAM.parents[1] / "libexec/upslope/ffmpeg", "-v", "error"]
RECIPE = ["--lora_rank", RANK, "--lora_alpha", ALPHA, "--learning_rate", RATE, "--seed", SEED]
RECIPE += ["--max_train_steps", STEPS]


def encode(path, frames, *flags):
    height, width, channels = frames.shape[1:]
    source = ["-f", "rawvideo", "-pix_fmt", "rgba" if channels == 4 else "rgb24", "-s", f"{width}x{height}", "-r", "16"]
    subprocess.run([*FFMPEG, *source, "-i", "-", *flags, path], input=frames.tobytes(), check=True)


def write_random(stem, width, height, frames=1, seed=0, caption=None):
    """Writes a picture, or a lossless clip at 16 fps, and returns its frames."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (frames, height, width, 3), np.uint8)
    pictures = [Image.fromarray(frame) for frame in pixels]
    if frames == 1:
        pictures[0].save(stem.with_suffix(".png"))
    else:
        encode(stem.with_suffix(".mkv"), pixels, "-c:v", "ffv1")
    if caption:
        stem.with_suffix(".txt").write_text(caption)
    return pictures


def command(name, model, *flags):
    return [str(word) for word in (PROGRAM, name, "--model", DATA / model, "--device=cpu", "--dtype=fp32", *flags)]


def attempt(name, model, *flags):
    return subprocess.run(command(name, model, *flags), capture_output=True, text=True)


def succeed(name, model, *flags):
    """Returns the command's report, with what it printed under "said"."""
    run = attempt(name, model, *flags, "--json")
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout) | {"said": run.stderr}


def refusal(name, model, *flags):
    run = attempt(name, model, *flags)
    assert run.returncode == 2, run.stderr
    return run.stderr


def logged(run, key):
    entries = [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]
    return [entry[key] for entry in entries if key in entry]


def trained_weights(run):
    tensors = load_file(run / "checkpoint.safetensors")
    return {name.removeprefix("weight/"): x for name, x in tensors.items() if name.startswith("weight/")}
