"""A family that is written outside the library generates, is served and trains. See tests/duet."""

import base64
import io
import json
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image
from plain_duet import HEIGHT, WIDTH, Duet, latents_of
from safetensors.torch import load_file
from server import Server, until
from support import PROGRAM, error

DUET = PROGRAM.with_name("upslope_duet")
INPUTS = ["--image", "a.png", "--style_image", "b.png", "c.png"]


class Files:
    """A folder that holds a model and pictures, and in which the program runs."""

    def __init__(self, folder):
        self.folder = folder
        torch.manual_seed(0)
        self.model = Duet()
        self.model.save(folder / "duet")
        random = np.random.default_rng(0)
        pixels = {name: random.integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8) for name in "abc"}
        pixels["mask"] = np.repeat(random.choice(np.uint8([0, 255]), (HEIGHT, WIDTH, 1)), 3, 2)
        self.pictures = {name: Image.fromarray(each) for name, each in pixels.items()}
        for name, picture in self.pictures.items():
            picture.save(folder / f"{name}.png")

    def run(self, command, *flags, check=True):
        line = [DUET, command, "--model", "duet", "--device", "cpu", "--threads", "1", *flags]
        done = subprocess.run(line, cwd=self.folder, capture_output=True, text=True, check=False)
        assert (done.returncode == 0) == check, done.stderr
        return done

    def latents(self, *flags):
        self.run(
            "generate", "--prompt", "snow", *INPUTS, "--output_type", "latent", "--output", "x.safetensors", *flags
        )
        return load_file(self.folder / "x.safetensors")["latents"].clone()

    def expected(self, **settings):
        return self.model.generate("snow", self.pictures["a"], [self.pictures["b"], self.pictures["c"]], **settings)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return Files(tmp_path_factory.mktemp("duet"))


@pytest.mark.parametrize(
    "split",
    [
        [],
        ["--ulysses_degree", "2"],
        ["--ring_degree", "2"],
        ["--use_cfg_parallel"],
        ["--pipefusion_parallel_degree", "2", "--num_pipeline_patch", "1"],
    ],
    ids=" ".join,
)
def test_inpainting_equals_the_plain_model_on_one_rank_and_two(files, split):
    found = files.latents("--mask", "mask.png", "--strength", "0.8", *split)
    assert error(found, files.expected(mask=files.pictures["mask"], strength=0.8)) < 1e-5
    kept = latents_of(files.pictures["mask"]) < 0
    assert error(found[:, :3][kept], latents_of(files.pictures["a"])[kept]) < 1e-6


def test_full_strength_starts_from_pure_noise(files):
    plain = files.latents()
    assert error(plain, files.expected()) < 1e-5
    assert torch.equal(files.latents("--strength", "1"), plain)


@pytest.mark.parametrize("shortcut", [["--computed_share", "0.5"], ["--use_fbcache", "--cache_threshold", "9"]])
def test_step_caches_carry_both_hidden_tensors_across_stages(files, shortcut):
    job = ["--num_inference_steps", "8"]
    cached = files.latents(*job, *shortcut)
    assert error(cached, files.latents(*job)) > 1e-3
    staged = files.latents(*job, *shortcut, "--pipefusion_parallel_degree", "2", "--num_pipeline_patch", "1")
    assert error(staged, cached) < 1e-5


def test_its_inputs_and_its_setting_are_in_the_help_and_the_record(files):
    assert all(
        text in files.run("generate", "--help").stdout for text in ("--style_image FILE...", "--guidance_until X")
    )
    settings = ["--strength", "0.6", "--guidance_until", "500"]
    made = files.run("generate", "--prompt", "snow", *INPUTS, *settings, "--output", "first.png", "--json")
    record = json.loads(made.stdout)
    assert (record["image"], record["style_image"], record["strength"]) == ("a.png", ["b.png", "c.png"], 0.6)
    assert record["guidance_until"] == 500
    files.run("generate", "--settings_from", "first.png", "--output", "again.png")
    assert (files.folder / "again.png").read_bytes() == (files.folder / "first.png").read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--image", "a.png"], "--style_image is missing"),
        ([*INPUTS, "a.png"], "--style_image has 3 pictures"),
        ([*INPUTS, "--mask", "none.png"], "--mask none.png cannot be read"),
        ([*INPUTS, "--strength", "2"], "--strength 2 is out of range"),
        ([*INPUTS, "--guidance_until", "2000"], "--guidance_until 2000 is out of range"),
        ([*INPUTS, "--true_cfg_scale", "2"], "--true_cfg_scale is for FLUX"),
        (["--from_latents", "x.safetensors", "--strength", "1"], "--strength cannot change the latents"),
    ],
)
def test_wrong_inputs_and_settings_are_refused_by_name(files, flags, message):
    prompt = [] if "--from_latents" in flags else ["--prompt", "snow"]
    assert message in files.run("generate", *prompt, *flags, check=False).stderr


def test_it_is_served_on_two_ranks(files, tmp_path):
    def upload(field, name):
        return (field, (files.folder / f"{name}.png").read_bytes())

    uploads = [upload("input_reference", "a"), upload("style_image[]", "b"), upload("style_image[]", "c")]
    fields = {"prompt": "snow", "seed": 42, "strength": 0.6, "size": f"{WIDTH}x{HEIGHT}"}
    with Server(tmp_path, "--model", files.folder / "duet", "--ulysses_degree", "2", program=DUET) as server:
        model = server.get("/v1/models").json()["data"][0]
        assert [model[name] for name in ("input_reference", "style_image", "mask")] == ["needed", "needed", "optional"]
        job = "/v1/images/" + server.post("/v1/images", data=fields, files=uploads).raise_for_status().json()["id"]
        until(lambda: server.get(job).json()["status"] in ("completed", "failed"))
        found = latents_of(Image.open(io.BytesIO(server.get(f"{job}/content").raise_for_status().content)))
        assert (found - files.expected(strength=0.6)[:, :3].clamp(-1, 1)).abs().max() < 1.01 / 255
        assert server.get(f"{job}/content?variant=style_image&index=1").content == uploads[2][1]

        # On OpenAI's route, a model that has its own use for a picture gets no strength that was not asked for.
        plain = {name: value for name, value in fields.items() if name != "strength"}
        edited = server.post("/v1/images/edits", data=plain, files=[upload("image[]", "a"), *uploads[1:]]).json()
        found = latents_of(Image.open(io.BytesIO(base64.b64decode(edited["data"][0]["b64_json"]))))
        assert (found - files.expected()[:, :3].clamp(-1, 1)).abs().max() < 1.01 / 255
        assert edited["settings"].get("strength") is None

        for changes, given, field in (({"strength": 2}, uploads, "strength"), ({}, uploads[:1], "style_image")):
            refusal = server.post("/v1/images", data=fields | changes, files=given)
            assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, field)


def test_an_edit_keeps_the_alpha_that_a_model_makes(files, tmp_path):
    files.model.save(tmp_path / "duet")
    (tmp_path / "duet/transformer/config.json").write_text('{"has_alpha": true}')
    picture = (files.folder / "a.png").read_bytes()
    with Server(tmp_path, "--model", tmp_path / "duet", program=DUET) as server:
        fields = {"prompt": "snow", "background": "transparent"}
        edited = server.post("/v1/images/edits", data=fields, files={"image": picture, "style_image": picture}).json()
    found = np.asarray(Image.open(io.BytesIO(base64.b64decode(edited["data"][0]["b64_json"]))))
    assert np.array_equal(found[..., 3], found[..., 0]) and found[..., 3].min() < 128


@pytest.mark.parametrize(("ranks", "recompute"), [("1", "none"), ("2", "selective"), ("2", "full")])
def test_training_follows_pytorch_on_one_rank_and_two(files, tmp_path, ranks, recompute):
    (tmp_path / "clips").mkdir()
    files.pictures["a"].save(tmp_path / "clips/a.png")
    (tmp_path / "clips/a.txt").write_text("snow")
    files.run("preprocess", "--data", tmp_path / "clips", "--output_dir", tmp_path / "data")
    recipe = ["--lora_rank", "0", "--max_train_steps", "10", "--learning_rate", "5e-3", "--training_cfg_rate", "0"]
    split = ["--ulysses_degree", ranks, "--recompute", recompute]
    files.run("train", "--data", tmp_path / "data", "--output_dir", tmp_path / "run", *recipe, *split)

    expected, losses = files.model.trained("snow", files.pictures["a"], steps=10, rate=5e-3)
    log = [json.loads(line) for line in (tmp_path / "run/log.jsonl").read_text().splitlines()]
    assert [line["loss"] for line in log] == pytest.approx(losses, rel=1e-4)
    saved = load_file(tmp_path / "run/transformer/diffusion_pytorch_model.safetensors")
    for name, weight in expected.state_dict().items():
        if not name.endswith("to_k.bias"):  # its true gradient is 0, so Adam follows only rounding errors
            assert error(saved[name], weight) < 1e-3, name
