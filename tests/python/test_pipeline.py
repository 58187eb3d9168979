import os
import signal
import subprocess
import sys
import threading
import time

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from safetensors.numpy import load_file
from support import DATA, PROGRAM, error

import upslope

JOB = {"prompt": "a red ball moving left in the snow", "num_inference_steps": 3, "num_frames": 5, "seed": 7}


@pytest.fixture(scope="module")
def pipe():
    return upslope.Pipeline.from_pretrained(device="cpu")


def test_a_result_is_the_programs_whatever_ran_before(pipe, tmp_path):
    pipe(["a blue star", ""], num_inference_steps=2, num_frames=1, width=32, preset="fastest")
    result = pipe(**JOB)
    for name in ("out.safetensors", "out.mp4"):
        flags = [word for flag, value in JOB.items() for word in (f"--{flag}", str(value))]
        subprocess.run([PROGRAM, "generate", "--device", "cpu", *flags, "--output", tmp_path / name], check=True)
    assert np.array_equal(result.video, load_file(tmp_path / "out.safetensors")["video"])
    assert result.save(tmp_path / "saved.mp4") == [tmp_path / "saved.mp4"]
    assert (tmp_path / "saved.mp4").read_bytes() == (tmp_path / "out.mp4").read_bytes()


def test_it_is_called_as_diffusers_is(pipe):
    steps, stages = [], set()
    result = pipe(
        JOB["prompt"],
        num_inference_steps=3,
        num_frames=5,
        generator=torch.Generator().manual_seed(7),
        output_type="pil",
        callback_on_step_end=lambda pipe, step, timestep, tensors: steps.append(step),
        progress=lambda stage, done, total: stages.add(stage),
    )
    assert steps == [0, 1, 2] and stages >= {"encode", "denoise", "decode"}
    assert np.array_equal(result.frames[0][4], (pipe(**JOB).frames[0, 4] * 255).round())
    assert result.settings["seed"] == 7 and pipe(**JOB, output_type="latent").latents.shape[2] == 2


def test_a_first_frame_may_be_a_path_a_picture_or_an_array():
    pipe = upslope.Pipeline.from_pretrained(DATA / "wan-i2v-odd", device="cpu", torch_dtype=torch.float32)
    picture = Image.open(DATA / "photo.png")
    images = (DATA / "photo.png", picture, np.asarray(picture.convert("RGB")) / 255)
    first, *others = (pipe(**JOB, image=image, width=32, height=32).video for image in images)
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.long
def test_a_mask_and_a_clip_may_be_pixels():
    job = {"prompt": "a", "width": 32, "height": 16, "num_inference_steps": 2, "seed": 1, "strength": 0.5}
    flux = upslope.Pipeline.from_pretrained(DATA / "flux-odd", device="cpu")
    path = DATA / "inputs/mask-alpha.png"
    masks = (path, Image.open(path), np.asarray(Image.open(path))[..., 0] > 0)
    first, *others = (flux(**job, image=DATA / "photo.png", mask=mask).video for mask in masks)
    assert all(np.array_equal(first, other) for other in others)

    wan = upslope.Pipeline.from_pretrained(DATA / "wan-odd", device="cpu")
    path = DATA / "inputs/clip.gif"
    frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open(path))]
    first, *others = (wan(**job, video=clip, num_frames=5).video for clip in (path, frames, np.stack(frames)))
    assert all(np.array_equal(first, other) for other in others)
    with pytest.raises(ValueError, match="one size"):
        wan(**job, video=[frames[0], frames[1].resize((8, 8))])


def editing_call(kind):
    """Returns a model, and arguments for diffusers' pipeline of this kind."""
    job = {"width": 32, "height": 16, "num_inference_steps": 3, "strength": 0.7, "max_sequence_length": 8}
    if kind == "WanVideoToVideo":
        clip = ImageSequence.Iterator(Image.open(DATA / "inputs/clip-9.webp"))
        return "wan-odd", job | {"video": [frame.convert("RGB") for frame in clip]}
    job["image"] = Image.open(DATA / "photo.png")
    return "flux-odd", job | ({"mask_image": Image.open(DATA / "inputs/mask.png")} if kind == "FluxInpaint" else {})


@pytest.mark.long
@pytest.mark.parametrize("kind", ["FluxImg2Img", "FluxInpaint", "WanVideoToVideo"])
def test_editing_takes_diffusers_arguments_and_leaves_a_generator_as_it_does(kind):
    model, job = editing_call(kind)
    ours = upslope.Pipeline.from_pretrained(DATA / model, device="cpu")
    theirs = getattr(diffusers, f"{kind}Pipeline").from_pretrained(DATA / model, dtype=torch.float32)
    shape = ours("a", **job, output_type="latent").latents.shape[1:]
    if kind == "FluxInpaint":  # This pipeline takes its latents unpacked.
        shape = (shape[1] // 4, 16 // theirs.vae_scale_factor, 32 // theirs.vae_scale_factor)
    latents = torch.randn((2, *shape), generator=torch.Generator().manual_seed(9))

    def results(call):
        one, other = (torch.Generator().manual_seed(seed) for seed in (3, 4))
        calls = [
            {"prompt": "a", "generator": other, "latents": latents[:1]},
            {"prompt": "a", "generator": one},
            {"prompt": "a", "generator": one},
            {"prompt": ["a", "b"], "generator": one},
            {"prompt": ["a", "b"], "generator": [one, other]},
            {"prompt": ["a", "b"], "generator": one, "latents": latents},
        ]
        no_clip = job | {"video": None} if "video" in job else job  # Latents take a clip's place.
        made = [call(**(no_clip if "latents" in each else job), **each, output_type="latent") for each in calls]
        return made, torch.cat([one.get_state(), other.get_state()])

    (found, state), (wanted, wanted_state) = results(ours), results(theirs)
    errors = [error(torch.tensor(result.latents), exact[0]) for result, exact in zip(found, wanted, strict=True)]
    assert max(errors) < 1e-4 and state.equal(wanted_state), errors
    assert [result.settings.get("seed") for result in found[:3]] == [None, 3, None]


def test_inputs_have_diffusers_names_and_may_be_tensors():
    flux = upslope.Pipeline.from_pretrained(DATA / "flux-odd", device="cpu")
    job = {"prompt": "a", "width": 32, "height": 16, "num_inference_steps": 2, "seed": 1}
    photo, mask = DATA / "photo.png", DATA / "inputs/mask.png"
    image, white = (torch.tensor(np.atleast_3d(Image.open(path))).movedim(-1, 0)[None] / 255 for path in (photo, mask))
    assert np.array_equal(flux(**job, image=image, mask_image=white).video, flux(**job, image=[photo], mask=mask).video)
    for flags, words in (
        ({"image": photo, "mask": mask, "mask_image": mask}, "two names"),
        ({"reference_images": [Image.open(photo)]}, "reference_image cannot be used"),
        ({"latents": np.zeros((1, 2, 3))}, r"latents are \[1, 2, 3\]"),
    ):
        with pytest.raises(ValueError, match=words):
            flux(**job, **flags)


def test_a_picture_is_read_as_its_file_is(tmp_path):
    pipe = upslope.Pipeline.from_pretrained(DATA / "wan-i2v-odd", device="cpu")
    random = np.random.default_rng(0)
    rgba = Image.fromarray(random.integers(0, 256, (16, 16, 4), np.uint8))
    deep = Image.fromarray(random.integers(0, 65536, (16, 16), np.uint16))
    for picture in (rgba, rgba.convert("LA"), rgba.quantize(9), rgba.convert("1"), deep):
        picture.save(path := tmp_path / "first.png")
        job = JOB | {"num_frames": 1, "num_inference_steps": 1, "width": 16, "height": 16}
        by_path, by_pillow = (pipe(**job, image=image).settings["digests"] for image in (path, Image.open(path)))
        assert by_pillow == by_path, picture.mode
    with pytest.raises(ValueError, match="from 0 to 1"):
        pipe(**JOB, image=np.full((16, 16, 3), 200.0))


@pytest.mark.parametrize("model", ["wan-odd", "flux-odd"])
def test_generators_are_drawn_from_as_diffusers_draws(model):
    ours = upslope.Pipeline.from_pretrained(DATA / model, device="cpu")
    absent = {"transformer_2": None} if model == "wan-odd" else {"image_encoder": None, "feature_extractor": None}
    theirs = diffusers.DiffusionPipeline.from_pretrained(DATA / model, dtype=torch.float32, **absent)
    job = {"width": 32, "height": 16, "num_inference_steps": 2, "max_sequence_length": 8, "output_type": "latent"}
    job |= {"num_frames": 1} if model == "wan-odd" else {}

    def results(call):
        one, other = (torch.Generator().manual_seed(seed) for seed in (3, 4))
        calls = [("a", one), ("a", one), (["a", "b"], one), (["a", "b"], [one, other])]
        return [call(prompt=prompt, generator=generator, **job) for prompt, generator in calls], one.get_state()

    (found, state), (wanted, wanted_state) = results(ours), results(theirs)
    for result, exact in zip(found, wanted, strict=True):
        assert error(torch.tensor(result.latents), exact[0]) < 1e-4
    assert state.equal(wanted_state)
    assert [result.settings.get("seed") for result in found] == [3, None, None, None]


def test_a_seed_is_drawn_and_reported(pipe):
    job = {"prompt": "a", "num_inference_steps": 1, "num_frames": 1, "width": 16, "height": 16}
    first, second = pipe(**job), pipe(**job)
    assert not np.array_equal(first.video, second.video)
    assert np.array_equal(first.video, pipe(**job, seed=first.settings["seed"]).video)


def test_what_a_script_changes_in_vain_is_refused(pipe):
    with pytest.raises(AttributeError, match="sampler"):
        pipe.scheduler = object()
    with pytest.raises(AttributeError, match="stop the job"):
        pipe(**JOB, callback_on_step_end=lambda pipe, *rest: setattr(pipe, "_interrupt", True))
    with pytest.raises(ValueError, match="latents"):
        pipe(**JOB, callback_on_step_end=lambda *all: {"latents": torch.zeros(1)})


def test_other_threads_run_and_ctrl_c_stops_it(pipe):
    denoising = threading.Event()

    def press_ctrl_c():
        denoising.wait()
        time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGINT)

    reached = []
    threading.Thread(target=press_ctrl_c).start()
    with pytest.raises(KeyboardInterrupt):
        pipe(
            "a", num_inference_steps=1000, callback_on_step_end=lambda _, i, *rest: (reached.append(i), denoising.set())
        )
    assert reached[-1] < 999 and np.isfinite(pipe(**JOB).video).all()


@pytest.mark.parametrize(
    ("flags", "words"),
    [({"widht": 32}, "widht"), ({"width": "wide"}, "width.*wide"), ({"lora": "x"}, "lora belongs to loading")],
)
def test_mistakes_are_named(pipe, flags, words):
    with pytest.raises(ValueError, match=words):
        pipe("a", **flags)


def test_it_needs_no_pytorch():
    script = "import sys; sys.modules['torch'] = None; import upslope\n"
    script += "print(upslope.Pipeline.from_pretrained(device='cpu').device)"
    assert subprocess.run([sys.executable, "-c", script], check=True, capture_output=True).stdout == b"cpu\n"


@pytest.mark.long
def test_alpha_goes_in_and_comes_out(tmp_path):
    pipe = upslope.Pipeline.from_pretrained(DATA / "qwen-image21-odd", device="cpu")
    picture = Image.open(DATA / "inputs/alpha.png")
    job = {"prompt": "a red ball", "num_inference_steps": 2, "output_resolution": 64}
    result = pipe(**job, image=picture, seed=42, output_type="pil")
    theirs = diffusers.QwenImage21Pipeline.from_pretrained(DATA / "qwen-image21-odd", dtype=torch.float32)
    expected = theirs(**job, image=picture, generator=torch.Generator().manual_seed(42), output_type="pt").images
    assert error(torch.tensor(result.video[0]), expected.movedim(1, -1)) < 1e-3
    assert result.images[0].mode == "RGBA"
    result.save(tmp_path / "out.png")
    assert np.array_equal(Image.open(tmp_path / "out.png"), result.images[0])
