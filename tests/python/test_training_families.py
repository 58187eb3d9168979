"""LoRAs of every family, from raw folders with buckets, against diffusers with PEFT."""

import functools
from dataclasses import dataclass, field

import pipelines
import pytest
import torch
from pipeline_training import Run, Sample
from safetensors.torch import load_file
from support import DATA, error
from training import RECIPE, logged, succeed, trained_weights, write_random

pytestmark = pytest.mark.long

CAPTIONS = ["a red ball", "snow", "a star moving left in the grass"]
QKVO = ["to_q", "to_k", "to_v", "to_out.0"]
JOINT = [f"attn.{name}" for name in (*QKVO, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")]
FLUX = JOINT + [f"{mlp}.{layer}" for mlp in ("ff", "ff_context") for layer in ("net.0.proj", "net.2")]
KLEIN = r".*\.(to_[qkv]|to_out\.0|to_qkv_mlp_proj)|single_transformer_blocks.*\.to_out"


@dataclass
class Family:
    model: str
    targets: list | str
    unguided: dict = field(default_factory=lambda: {"guidance_scale": 1.0})
    token: int = 16  # in pixels
    frames: int = 1
    control: str = ""  # This is the pipeline's keyword for the second file of a pair.
    takes: tuple = ()  # These keywords get the clip's first frame and its last.
    dropout: float = 0.0


FAMILIES = {
    "flux": Family("flux-odd", FLUX, dropout=0.3),
    "kontext": Family("flux-kontext-odd", FLUX, {"guidance_scale": 1.0, "_auto_resize": False}, 32, control="image"),
    "fill": Family("flux-fill-odd", FLUX, control="mask_image", takes=("image",)),
    "sd3.5": Family("sd35-odd", JOINT),
    "z-image": Family("z-image-odd", QKVO, {"guidance_scale": 0.0}, dropout=0.3),
    "klein": Family("klein-odd", KLEIN),
    "klein-edit": Family("klein-odd", KLEIN, token=32, control="image"),
    "qwen-image": Family("qwen-image-odd", QKVO, {}),
    "qwen-edit": Family("qwen-edit-odd", QKVO, {}, 32, control="image"),
    "qwen-edit-2511": Family("qwen-edit-2511-odd", QKVO, {}, 32, control="image"),
    "qwen-image-2.1": Family("qwen-image21-odd", QKVO, {}, 32),
    "qwen-image-2.1-edit": Family("qwen-image21-odd", QKVO, {"output_resolution": 91}, 32, control="image"),
    "krea2": Family("krea2-odd", QKVO, {"guidance_scale": 0.0}),
    "wan-i2v": Family("wan-i2v-odd", QKVO, frames=5, takes=("image",)),
    "wan-flf2v": Family("wan-flf2v-odd", QKVO, frames=5, takes=("image", "last_image")),
    "wan-vace": Family("wan-vace-odd", QKVO, frames=5, control="video"),
    "wan-a14b": Family("wan-a14b-odd", QKVO, frames=5),
    "wan-i2v-a14b": Family("wan-i2v-a14b-odd", QKVO, frames=5, takes=("image",)),
}
# Each of the others is a small change to one of these.
USUAL = ["flux", "kontext", "sd3.5", "z-image", "klein-edit", "qwen-edit-2511", "wan-i2v", "wan-a14b"]


def cases(usual):
    return [pytest.param(name, marks=() if name in usual else pytest.mark.slow) for name in FAMILIES]


def write_samples(family, folder):
    """Each file has the size of a bucket already, so both sides see the same pixels."""
    samples = []
    for i, sides in enumerate([(4, 2), (2, 4), (3, 3)]):
        width, height = (family.token * side for side in sides)
        # Wan attends to its text's padding too. With a few words among that, cross-attention's gradients would be as
        # small as Adam's epsilon, and rounding would decide their steps.
        caption = " ".join([CAPTIONS[i]] * (20 if family.model.startswith("wan") else 1))
        frames = write_random(folder / f"clips/{i}", width, height, family.frames, i, caption)
        inputs = dict(zip(family.takes, (frames[0], frames[-1]), strict=False))
        if family.control:
            control = write_random(folder / f"before/{i}", width, height, family.frames, 10 + i)
            inputs[family.control] = control if family.frames > 1 else control[0]
        if family.model == "flux-kontext-odd":
            inputs["max_area"] = width * height
        samples.append(Sample(frames, caption, inputs))
    return samples


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    """Gives a family's flags of `train`, and the losses and the weights that they should give."""

    @functools.cache
    def trained(name):
        family, folder = FAMILIES[name], tmp_path_factory.mktemp(name)
        samples = write_samples(family, folder)
        run = Run(DATA / family.model, samples, family.targets, family.unguided, name == "sd3.5", family.dropout)
        flags = ["--data", folder / "clips", "--resolution", round(2.85 * family.token), *RECIPE]
        flags += ["--control_data", folder / "before"] if family.control else []
        return [*flags, "--training_cfg_rate", family.dropout], run.train(), run.weights()

    return trained


def check_steps(name, reference, run, *more):
    flags, losses, weights = reference(name)
    report = succeed("train", FAMILIES[name].model, *flags, "--output_dir", run, *more)
    assert logged(run, "loss") == pytest.approx(losses, rel=1e-4)
    found = trained_weights(run)
    assert found.keys() == weights.keys()
    for factor in ("lora_A", "lora_B"):
        names = [key for key in weights if factor in key]
        assert error(*(torch.cat([side[key].flatten() for key in names]) for side in (found, weights))) < 1e-3
    return report


@pytest.mark.parametrize("name", cases(FAMILIES))
def test_ten_steps_follow_diffusers_with_peft(name, reference, tmp_path):
    check_steps(name, reference, tmp_path)


@pytest.mark.parametrize("name", cases(USUAL))
def test_on_every_device_with_recomputation(name, reference, tmp_path, device_name):
    check_steps(name, reference, tmp_path, "--device", device_name, "--recompute", "selective")


@pytest.mark.parametrize("name", cases([*USUAL, "qwen-image-2.1-edit"]))
def test_on_two_ranks(name, reference, tmp_path):
    check_steps(name, reference, tmp_path, "--ulysses_degree", 2, "--recompute", "selective")


@pytest.mark.parametrize("name", cases(["flux", "sd3.5", "z-image", "klein", "qwen-image", "wan-i2v", "wan-a14b"]))
def test_diffusers_gives_the_same_picture_from_our_lora(name, reference, tmp_path):
    family = FAMILIES[name]
    files = succeed("train", family.model, *reference(name)[0], "--output_dir", tmp_path)["files"]
    job = {"prompt": "a red ball", "width": 64, "height": 64, "num_inference_steps": 4}
    job |= {flag: value for flag, value in family.unguided.items() if not flag.startswith("_")}
    job |= {"num_frames": 5} if family.frames > 1 else {}
    job |= {"max_area": 64 * 64} if name == "kontext" else {}
    write_random(tmp_path / "given", 96, 96)
    pictures = [*family.takes, family.control.removesuffix("_image")]
    job |= {flag: tmp_path / "given.png" for flag in pictures if flag not in ("", "video")}

    pipeline = pipelines.load(DATA / family.model, torch.float32, job)
    pipeline.load_lora_weights(files[0])
    if len(files) == 2:
        pipeline.load_lora_weights(files[1], adapter_name="low_noise", load_into_transformer_2=True)
    theirs = pipelines.run(pipeline, DATA, torch.Generator().manual_seed(42), "pt", job)

    def ours(*loras):
        words = [word for flag, value in job.items() for word in (f"--{flag}", value)]
        succeed("generate", family.model, *words, *loras, "--output", tmp_path / "out.safetensors")
        return load_file(tmp_path / "out.safetensors")["video"]

    loras = ["--lora", *files] if len(files) == 1 else ["--lora_high_noise", files[0], "--lora_low_noise", files[1]]
    assert error(ours(*loras), theirs) < min(1e-3, error(ours(), theirs) / 100)
