"""Every family, through each way in: Pipeline with diffusers' arguments, the server, and the program."""

import base64
import io
import json
import shutil
import subprocess
import warnings

import httpx
import numpy as np
import openai
import pipelines
import pytest
import torch
from PIL import Image
from server import Server
from support import DATA, PROGRAM, error

import upslope

pytestmark = pytest.mark.long

STEPS = {"num_inference_steps": 2}
SIZED = STEPS | {"width": 64, "height": 32}
SHORT = {"max_sequence_length": 40}
MASKED = {"image": ["photo.png"], "mask": ["inputs/mask.png"]}
TWO = ["inputs/other.png", "inputs/landscape.png"]
CLIP = STEPS | {"width": 48, "height": 16, "num_frames": 5}
CONTROL = {"video": ["inputs/control.webp"], "mask": ["inputs/control-mask.webp"], "reference_image": TWO}
# Each job has its model, its settings and its inputs' files.
JOBS = {
    "z-image": ("z-image-odd", SIZED, {}),
    "z-image-redrawing": ("z-image-odd", SIZED | {"strength": 0.5, "width": 64, "height": 80}, {"image": TWO[:1]}),
    "z-image-inpainting": ("z-image-odd", STEPS, MASKED),
    "klein": ("klein-odd", SIZED | SHORT, {"image": TWO}),
    "klein-inpainting": ("klein-odd", STEPS | SHORT, MASKED),
    "fill": ("flux-fill-odd", SIZED | SHORT, MASKED),
    "kontext": ("flux-kontext-odd", SIZED | SHORT | {"max_area": 2048}, {"image": ["inputs/wide.png"]}),
    "qwen-image": ("qwen-image-odd", SIZED | {"strength": 0.5}, {"image": ["photo.png"]}),
    "qwen-edit": ("qwen-edit-2511-odd", SIZED, {"image": TWO}),
    "qwen-image-2.1": ("qwen-image21-odd", SIZED | {"output_resolution": 64}, {"image": [TWO[0], "inputs/alpha.png"]}),
    "krea": ("krea2-odd", SIZED | SHORT, {}),
    "flf2v": ("wan-flf2v-odd", CLIP, {"image": ["photo.png"], "last_image": TWO[:1]}),
    "vace": ("wan-vace-odd", CLIP | {"num_frames": Image.open(DATA / "inputs/control.webp").n_frames}, CONTROL),
}
# diffusers takes one prompt at a time with these, or a picture for each prompt.
UNBATCHED = ("kontext", "qwen-edit", "flf2v", "vace")


def paths_of(inputs):
    return {name: [DATA / file for file in files] for name, files in inputs.items()}


def draws_of(call):
    """Returns the result of `call`, and the shapes that it gave to torch.randn."""
    shapes, randn = [], torch.randn
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "randn", lambda shape, **rest: (shapes.append(shape), randn(shape, **rest))[1])
        return call(), shapes


@pytest.mark.parametrize("name", JOBS)
def test_it_takes_diffusers_arguments_and_leaves_a_generator_as_it_does(name):
    model, settings, inputs = JOBS[name]
    ours = upslope.Pipeline.from_pretrained(DATA / model, device="cpu")
    theirs = pipelines.load(DATA / model, torch.float32, settings | inputs)
    job = settings | pipelines.read_inputs(theirs, DATA, inputs, None) | {"output_type": "latent"}
    one, other = (torch.Generator().manual_seed(3) for _ in range(2))
    torch.rand(1, generator=one), torch.rand(1, generator=other)  # A used generator cannot be replaced by its seed.

    def check(**more):
        found = ours(**job, **more, generator=other).latents  # This is first, since a pipeline may change the prompts.
        wanted, shapes = draws_of(lambda: theirs(**job, **more, generator=one)[0])
        assert error(torch.tensor(found), wanted) < 1e-3 and one.get_state().equal(other.get_state()), more.keys()
        return wanted.shape, shapes

    stored, drawn = check(prompt="a red ball")
    if name != "z-image-inpainting":  # That pipeline blends with fresh noise, and not with the given latents.
        shape = drawn[0] if name.startswith("klein") else stored
        check(prompt="a", latents=torch.randn(shape, generator=torch.Generator().manual_seed(9)))
    if name not in UNBATCHED:
        check(prompt=["a", "b"])


def ask(server, settings, inputs, prompt):
    """Sends a job as OpenAI's client does, and returns the result's file."""
    fields = settings | {"seed": 5, "prompt": prompt}
    fields.pop("max_area", None)  # The server takes it from the size.
    if "width" in fields:
        fields["size"] = f"{fields.pop('width')}x{fields.pop('height')}"
    if "num_frames" in fields:
        named = {"image": "input_reference"}
        files = [(named.get(name, name), path.read_bytes()) for name, paths in inputs.items() for path in paths]
        reply = server.post("/v1/videos/sync", data=fields, files=files)
        assert reply.is_success, reply.text
        return reply.content
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=httpx.Client(trust_env=False))
    files = {name: paths[0] if name == "mask" else paths for name, paths in inputs.items()}
    reply = (client.images.edit if files else client.images.generate)(
        prompt=fields.pop("prompt"), **files, extra_body=fields
    )
    return base64.b64decode(reply.data[0].b64_json)


@pytest.mark.parametrize("name", JOBS)
def test_the_server_makes_the_same_whatever_ran_before(name, tmp_path):
    model, settings, inputs = JOBS[name]
    inputs = paths_of(inputs)
    pipe = upslope.Pipeline.from_pretrained(DATA / model, device="cpu")
    ending = "mp4" if "num_frames" in settings else "png"
    first = pipe("a", **settings, **inputs, seed=5, no_metadata=True)
    (wanted,) = first.save(tmp_path / f"wanted.{ending}")

    # The earlier job has the same prompt and sizes wherever its pictures differ, so that only they tell the two apart.
    earlier = dict(inputs)
    for field in inputs.keys() & {"image", "reference_image"}:
        Image.open(inputs[field][0]).rotate(180).save(turned := tmp_path / "turned.png")
        earlier[field] = [turned, *inputs[field][1:]]
    assert not np.array_equal(first.video, pipe("a" if inputs else "b", **settings, **earlier, seed=5).video)
    with Server(tmp_path, "--model", DATA / model, "--no_metadata") as server:
        ask(server, settings, earlier, "a red ball moving left")
        ask(server, settings, earlier, "a")
        assert ask(server, settings, inputs, "a") == wanted.read_bytes()
        (listed,) = server.get("/v1/models").json()["data"]
    assert all(each["max_files"] <= 1024 for each in listed["inputs"])
    if ending == "png":
        assert Image.open(wanted).mode == ("RGBA" if name == "qwen-image-2.1" else "RGB")


def test_an_edit_keeps_its_pictures_shape_where_the_pipeline_would_make_a_square(tmp_path):
    with Server(tmp_path, "--model", DATA / "flux-kontext-odd") as server:
        fields = {"prompt": "a", "num_inference_steps": 1} | SHORT
        reply = server.post("/v1/images/edits", data=fields, files={"image": (DATA / "photo.png").read_bytes()}).json()
    width, height = Image.open(io.BytesIO(base64.b64decode(reply["data"][0]["b64_json"]))).size
    assert width / height == pytest.approx(53 / 27, rel=0.05) and not reply.get("warnings")


def test_a_model_loads_without_the_parts_that_only_an_optional_input_needs(tmp_path):
    shutil.copytree(DATA / "qwen-image21-odd", model := tmp_path / "model")
    config = json.loads((path := model / "text_encoder/config.json").read_text())
    del config["vision_config"]
    path.write_text(json.dumps(config))
    pipes = (upslope.Pipeline.from_pretrained(folder, device="cpu") for folder in (model, DATA / "qwen-image21-odd"))
    assert np.array_equal(*(pipe("a", **SIZED, seed=1).video for pipe in pipes))


PICTURES = {"image", "mask", "strength"}
TRUE_CFG = PICTURES | {"true_cfg_scale"}
TAKEN = {
    "z-image-odd": PICTURES | {"cfg_normalization", "cfg_truncation"},
    "klein-odd": PICTURES,
    "krea2-odd": PICTURES,
    "sd35-odd": PICTURES,
    "flux-odd": TRUE_CFG,
    "flux-fill-odd": TRUE_CFG,
    "flux-kontext-odd": TRUE_CFG | {"max_area"},
    "qwen-image-odd": TRUE_CFG,
    "qwen-edit-odd": TRUE_CFG,
    "qwen-edit-2511-odd": TRUE_CFG,
    "qwen-image21-odd": TRUE_CFG | {"output_resolution"},
    "wan-odd": {"video", "strength"},
    "wan-ti2v-odd": {"image", "video", "strength"},
    "wan-i2v-odd": {"image", "video", "strength"},
    "wan-flf2v-odd": {"image", "last_image", "video", "strength"},
    "wan-vace-odd": {"video", "mask", "reference_image", "conditioning_scale", "guidance_scale_2"},
}
PHOTO = DATA / "photo.png"
VALUES = dict.fromkeys(("image", "mask", "last_image", "reference_image"), PHOTO)
VALUES |= {"video": DATA / "inputs/clip.gif", "strength": 1, "cfg_normalization": True, "cfg_truncation": 1}
VALUES |= dict.fromkeys(("true_cfg_scale", "conditioning_scale", "guidance_scale_2"), 1)
VALUES |= {"max_area": 4096, "output_resolution": 64}


def refusal(model, **flags):
    words = [str(word) for flag, value in flags.items() for word in (f"--{flag}", value) if word is not True]
    line = [PROGRAM, "generate", "--device", "cpu", "--model", DATA / model, "--prompt", "a", *words]
    done = subprocess.run(line, capture_output=True, text=True, check=False, timeout=30)
    assert done.returncode == 2, (flags, done.stderr)
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize("model", TAKEN)
def test_what_a_model_does_not_take_is_refused_by_name(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    taken = TAKEN[model]
    needed = {flag: PHOTO for flag in ("image", "last_image") if flag in taken}
    needed |= {"mask": DATA / "inputs/mask.png"} if "image" in taken and "mask" in taken else {}
    for flag in VALUES.keys() - taken:
        assert f"error: --{flag} " in refusal(model, **needed, **{flag: VALUES[flag]})
    if "mask" in taken:
        start = {"video": VALUES["video"]} if "video" in taken else {"image": PHOTO}
        assert "Give a mask of the same shape" in refusal(model, **start, mask=DATA / "inputs/other.png")
        assert f"--{next(iter(start))} " in refusal(model, mask=PHOTO)


def test_a_clips_mask_has_its_shape_and_length_at_any_resolution():
    pipe = upslope.Pipeline.from_pretrained(DATA / "wan-vace-odd", device="cpu")
    clip = np.random.default_rng(0).integers(0, 256, (5, 16, 48, 3), np.uint8)
    mask = np.zeros_like(clip)
    mask[2:] = 255

    def run(mask):
        with warnings.catch_warnings(action="ignore"):
            return pipe("a", **CLIP, video=clip, mask=mask, seed=1, output_type="latent").latents

    assert np.array_equal(run(mask), run(mask[:, ::2, ::2])) and not np.array_equal(run(mask), run(mask[::-1]))
    for wrong, words in ((mask[:, :, :32], "same shape"), (mask[:4], "has 4 frames")):
        with pytest.raises(ValueError, match=words):
            run(wrong)


@pytest.mark.parametrize("model", ["fill", "klein", "z-image", "qwen-image", "qwen-image-2.1", "krea2", "wan-vace"])
def test_bench_times_one_pass_and_counts_its_tokens(model):
    def bench(width):
        line = [PROGRAM, "bench", "--device", "cpu", "--model", f"small-{model}", "--stages", "denoise", "--json"]
        line += ["--height", "64", "--width", str(width), "--num_frames", "1", "--repeats", "1"]
        done = subprocess.run(line, capture_output=True, text=True, check=True)
        assert "one pass" in done.stderr
        return json.loads(done.stdout)["stages"]["denoise"]["tokens"]

    # Each model has a token for 16 x 16 pixels. Z-Image pads the picture's tokens to a multiple of 32.
    assert bench(256) - bench(128) == 32


def test_bench_and_plan_turn_off_the_guidance_of_both_transformers():
    def report(*words):
        line = [PROGRAM, *words, "--model", DATA / "wan-a14b-odd", "--height", "32", "--width", "32", "--json"]
        return json.loads(subprocess.run([*line, "--num_frames", "1"], capture_output=True, check=True).stdout)

    def calls(*words):  # The last of eight steps is the second transformer's.
        ops = report("bench", "--device", "cpu", "--stages", "denoise", "--repeats", "7", *words)["stages"]["denoise"]
        return sum(op["calls"] for op in ops["ops"] if op["op"] == "attention")

    def seconds(*words):
        return report("plan", "--hardware", "h100", *words)["splits"][0]["step_seconds"]

    assert 2 * calls() == calls("--guidance_scale", "3") > 0
    assert seconds("--guidance_scale", "1") < seconds()
