"""Makes a tiny model of each family, with sizes that divide by little, and stores what diffusers makes with it.

Each file in models/ has MODELS, which build pipelines, and JOBS. An entry NAME of JOBS is stored as NAME.safetensors.
Each of its jobs has the flags of `upslope generate`, with files named from tests/data. It runs on the model NAME,
unless it names a `model`. One in 7 of a video's values is stored, unless the file's EVERY has another number for NAME.
"""

import argparse
import importlib
import json
import shutil
from functools import partial
from pathlib import Path

import torch
from common import disturb_norms, save_results
from pipelines import INPUTS, generate

LEAST_CHANGE = 5e-3  # Five times the bound of the tests.

FAMILIES = [
    importlib.import_module(f"models.{file.stem}") for file in sorted(Path(__file__).parent.glob("models/*.py"))
]
MODELS = {name: build for family in FAMILIES for name, build in family.MODELS.items()}
JOBS = {name: jobs for family in FAMILIES for name, jobs in family.JOBS.items()}
EVERY = dict.fromkeys(JOBS, 7) | {name: n for family in FAMILIES for name, n in getattr(family, "EVERY", {}).items()}


def make_model(name, folder):
    torch.manual_seed(0)
    shutil.rmtree(folder, ignore_errors=True)
    pipeline = MODELS[name]()
    for part in pipeline.components.values():
        if isinstance(part, torch.nn.Module):
            disturb_norms(part)
            part.to(torch.bfloat16)
    pipeline.save_pretrained(folder)


def results(data, name, dtype):
    made = {}
    for job, flags in JOBS[name].items():
        run = partial(generate, data, dtype, **{"model": name} | flags)
        made[f"{job}.latents"] = latents = run(output_type="latent")
        made[f"{job}.video"] = run().flatten()[:: EVERY[name]]
        if dtype == torch.float32:
            check_sensitivity(f"{name} {job}", flags, partial(run, output_type="latent"), latents)
    return made


def check_sensitivity(title, flags, run, latents):
    """Prints how far the latents move with another prompt, and with each input's negative. Every input must matter."""
    others = {"prompt": run(prompt="the other")} | {flag: run(inverted=flag) for flag in INPUTS if flag in flags}
    changes = {flag: float((other - latents).norm() / latents.norm()) for flag, other in others.items()}
    print(f"{title}:", ", ".join(f"{flag} {change:.3f}" for flag, change in changes.items()))
    faint = [flag for flag, change in changes.items() if flag != "prompt" and not change > LEAST_CHANGE]
    assert not faint, f"{title} hardly depends on {faint}, so a test of it would show nothing"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "data")
    parser.add_argument("names", nargs="*", choices=MODELS | JOBS)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    names = args.names or list(MODELS | JOBS)
    for name in filter(MODELS.__contains__, names):
        make_model(name, args.output / name)
    for name in filter(JOBS.__contains__, names):
        metadata = {"jobs": json.dumps(JOBS[name]), "every": str(EVERY[name])}
        save_results(args.output / f"{name}.safetensors", {}, partial(results, args.output, name), metadata)
