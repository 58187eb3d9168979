"""Measures the error of two-step jobs against diffusers in fp32, at the real models' sizes on random weights."""

import argparse
import gc
import inspect
import json
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from common import upslope
from PIL import Image, ImageSequence
from real_models import MODELS, convert, make
from safetensors.torch import load_file

DATA = Path(__file__).parents[1] / "tests/data"
sys.path.append(str(DATA.parent / "reference"))
import pipelines  # noqa: E402

PHOTO, OTHER, MASK = DATA / "photo.png", DATA / "inputs/other.png", DATA / "inputs/mask.png"
JOB: dict[str, Any] = {"prompt": "a red ball moving left in the snow", "num_inference_steps": 2}
PICTURE = JOB | {"height": 1024, "width": 1024}
CLIP = JOB | {"height": 480, "width": 832, "num_frames": 5, "guidance_scale": 1.0}
INPAINTING = JOB | {"image": PHOTO, "mask": MASK, "strength": 0.5, "num_inference_steps": 4}
CONTROL = {"video": DATA / "inputs/clip-9.webp", "mask": DATA / "inputs/mask-9.webp", "num_frames": 9}


@dataclass
class Case:
    flags: dict[str, Any]
    pipeline: str = ""  # The model's own pipeline is used unless this names another.
    config: dict[str, Any] = field(default_factory=dict)  # These changes to the transformer's config add no weight.


CASES: dict[str, dict[str, Case]] = {
    "flux-kontext": {"editing": Case(PICTURE | {"image": PHOTO})},
    "flux-fill": {"inpainting": Case(PICTURE | {"image": PHOTO, "mask": MASK})},
    "klein-4b": {
        "text": Case(PICTURE),
        "references": Case(PICTURE | {"image": [PHOTO, OTHER]}),
    },
    "klein-9b": {"text": Case(PICTURE)},
    "krea-2": {"text": Case(PICTURE)},
    "qwen-image": {
        "text": Case(PICTURE | {"negative_prompt": "grass"}, "QwenImagePipeline"),
        "Edit-2509": Case(PICTURE | {"image": PHOTO}, "QwenImageEditPlusPipeline"),
        "Edit-2511": Case(PICTURE | {"image": OTHER}, "QwenImageEditPlusPipeline", {"zero_cond_t": True}),
    },
    "qwen-image-2.1": {"editing": Case(PICTURE | {"image": PHOTO})},
    "z-image": {
        "text": Case(PICTURE | {"guidance_scale": 4.0}),
        "inpainting": Case(INPAINTING | {"guidance_scale": 0.0}),
    },
    "wan-flf2v-14b": {"two frames": Case(CLIP | {"image": PHOTO, "last_image": OTHER})},
    "wan-vace-1.3b": {"control": Case(CLIP | CONTROL | {"reference_image": PHOTO})},
}


def job_for(name: str) -> dict[str, Any]:
    if name.startswith("wan"):
        return CLIP | ({"image": PHOTO} if "i2v" in name else {})
    return PICTURE | {"guidance_scale": 3.5, "max_sequence_length": 256}


def theirs(pipeline: Any, job: dict[str, Any], dtype: torch.dtype) -> torch.Tensor:
    convert(pipeline, dtype)
    return pipelines.run(pipeline, DATA, torch.Generator().manual_seed(42), "pt", job).cpu()


def variant_for(pipeline: Any, case: Case) -> Any:
    kind = pipelines.pipeline_for(case.pipeline or type(pipeline).__name__, case.flags)
    for module in pipeline.transformer.modules():
        vars(module).update({key: value for key, value in case.config.items() if hasattr(module, key)})
    pipeline.transformer.register_to_config(**case.config)
    if kind is type(pipeline):
        return pipeline
    taken = inspect.signature(kind.__init__).parameters
    return kind(**{key: value for key, value in {**pipeline.config, **pipeline.components}.items() if key in taken})


def enlarged(value: Any, folder: Path, job: dict[str, Any]) -> Any:
    """Replaces each of the tests' small pictures and clips with a copy of a realistic size."""
    if isinstance(value, list):
        return [enlarged(item, folder, job) for item in value]
    if not isinstance(value, Path):
        return value
    frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open(value))]
    # diffusers misaligns a control clip of another size than the result.
    size = (job["width"], job["height"]) if len(frames) > 1 else (16 * frames[0].width, 16 * frames[0].height)
    first, *rest = (frame.resize(size) for frame in frames)
    first.save(folder / value.name, save_all=bool(rest), append_images=rest, lossless=True)
    return folder / value.name


def change_json(path: Path, changes: dict[str, Any]) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def compare(program: str, name: str, folder: Path) -> None:
    pipeline, cases = make(name, folder), CASES.get(name, {"": Case(job_for(name))})
    expected = {}
    for title, case in cases.items():
        case.flags = {flag: enlarged(value, folder, case.flags) for flag, value in case.flags.items()}
        variant = pipelines.prepared(variant_for(pipeline, case))
        expected[title] = {
            "diffusers bf16": theirs(variant, case.flags, torch.bfloat16),
            "exact": theirs(variant, case.flags, torch.float32),
        }
    del pipeline, variant
    gc.collect()
    torch.cuda.empty_cache()
    for title, case in cases.items():
        change_json(folder / "model_index.json", {"_class_name": case.pipeline} if case.pipeline else {})
        change_json(folder / "transformer/config.json", case.config)
        results, output = expected[title], folder / "out.safetensors"
        for dtype in ("bf16", "fp32"):
            upslope(program, "generate", model=folder, device="cuda", dtype=dtype, output=output, **case.flags)
            results[dtype] = load_file(output)["video"].clone()
        exact = results.pop("exact")
        errors = (f"{kind} {(result - exact).norm() / exact.norm():.2e}" for kind, result in results.items())
        print(f"error of {name} {title}:", ", ".join(errors), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("models", nargs="*", choices=MODELS)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    for name in args.models or MODELS:
        with tempfile.TemporaryDirectory() as folder:
            compare(args.program, name, Path(folder))


if __name__ == "__main__":
    main()
