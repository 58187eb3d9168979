"""What a run reports and keeps, how it resumes, and FastVideo's flags."""

import base64
import json
import shlex
import signal
import subprocess
from html.parser import HTMLParser

import diffusers
import pytest
import torch
from draws import HELD_OUT_NOISE, SPLIT, digest_of
from pipeline_training import Run, Sample, draw
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from server import until
from support import DATA, error
from training import RECIPE, command, logged, refusal, succeed, trained_weights, write_random

MODEL, QKVO = "z-image-odd", ["to_q", "to_k", "to_v", "to_out.0"]
FILES = ["0", "1", "2_twice/2", "2_twice/3"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Gives four pictures in three buckets, and the flags that train on them."""
    folder, sizes = tmp_path_factory.mktemp("photos"), [(64, 32), (32, 64), (48, 48), (64, 32)]
    pictures = [write_random(folder / name, *sizes[i], seed=i, caption=f"a {i}") for i, name in enumerate(FILES)]
    return [Sample(frames, f"a {i}") for i, frames in enumerate(pictures)], ["--data", folder, "--resolution", 46]


def train(photos, run, *flags):
    return succeed("train", MODEL, *photos[1], *RECIPE, "--output_dir", run, *flags)


def reference_run(photos):
    return Run(DATA / MODEL, photos[0], QKVO, {"guidance_scale": 0.0})


def all_weights(run):
    return torch.cat([x.flatten() for x in trained_weights(run).values()])


@pytest.mark.long
def test_repeats_and_the_validation_loss_follow_pytorch(photos, tmp_path):
    held_out = min(range(4), key=lambda i: draw(SPLIT, digest_of(f"{FILES[i]}.png")))
    run = reference_run(photos)
    losses = run.train([i for i in (0, 1, 2, 2, 3, 3) if i != held_out])
    unseen = sum(run.loss(held_out, (i + 0.5) / 4, draw(HELD_OUT_NOISE, i)).item() for i in range(4)) / 4
    for ranks in (1, 2):
        train(photos, tmp_path / str(ranks), "--validation_split", 0.25, "--data_parallel_degree", ranks)
        assert logged(tmp_path / str(ranks), "loss") == pytest.approx(losses, rel=1e-4)
        assert logged(tmp_path / str(ranks), "validation_loss") == pytest.approx([unseen], rel=1e-4)
    assert "--validation_split 0.25, not 0" in refusal(
        "train", MODEL, *photos[1], *RECIPE, "--output_dir", tmp_path / "1"
    )


@pytest.mark.long
def test_an_int8_base_follows_pytorch_on_rounded_weights(photos, tmp_path, device_name):
    run = reference_run(photos)
    for name, weight in run.pipeline.transformer.named_parameters():
        if name.split(".")[0] in ("layers", "noise_refiner", "context_refiner") and weight.ndim == 2:
            scales = weight.abs().amax(1, keepdim=True) / 127
            weight.data = weight.data if weight.requires_grad else (weight / scales).round() * scales
    train(photos, tmp_path, "--quantize_base", "int8", "--device", device_name, "--max_train_steps", 4)
    assert train(photos, tmp_path, "--device", device_name)["quantize_base"] == "int8"
    assert logged(tmp_path, "loss") == pytest.approx(run.train([0, 1, 2, 2, 3, 3]), rel=1e-5)


@pytest.mark.long
def test_a_quantised_file_trains_as_it_is_stored(photos, tmp_path, device_name):
    run, stored = reference_run(photos), load_file(DATA / MODEL / "transformer/diffusion_pytorch_model.safetensors")
    for name, weight in run.pipeline.transformer.named_parameters():
        if name.startswith("layers.") and weight.ndim == 2 and not weight.requires_grad:
            weight.data = weight.to(torch.float8_e4m3fn).float()
            stored[name.replace(".base_layer", "")] = weight.to(torch.float8_e4m3fn)
    save_file(stored, tmp_path / "fp8.safetensors")
    train(photos, tmp_path / "run", "--transformer", tmp_path / "fp8.safetensors", "--device", device_name)
    assert logged(tmp_path / "run", "loss") == pytest.approx(run.train([0, 1, 2, 2, 3, 3]), rel=1e-5)


@pytest.mark.long
def test_a_killed_run_with_buckets_resumes_bit_for_bit_and_ranks_do_not_change_it(photos, tmp_path):
    flags = ["--checkpointing_steps", 1, "--max_train_steps", 24, "--train_batch_size", 2, "--validation_split", 0.25]
    flags += ["--training_cfg_rate", 0.3]
    train(photos, tmp_path / "whole", *flags)
    killed, log = tmp_path / "killed", tmp_path / "killed/log.jsonl"
    for steps in (1, 5, 11):
        line = command("train", MODEL, *photos[1], *RECIPE, "--output_dir", killed, *flags)
        with subprocess.Popen(line, stderr=subprocess.DEVNULL) as process:
            until(lambda steps=steps: log.exists() and log.read_text().count("\n") >= steps)
            process.send_signal(signal.SIGKILL)
    train(photos, killed, *flags)
    for file in (tmp_path / "whole").glob("*.safetensors"):
        assert (killed / file.name).read_bytes() == file.read_bytes(), file.name
    assert logged(killed, "validation_loss") == logged(tmp_path / "whole", "validation_loss")

    for split in (["--data_parallel_degree", 2], ["--ulysses_degree", 3]):
        train(photos, tmp_path / split[0], *flags, *split)
        assert error(all_weights(tmp_path / split[0]), all_weights(killed)) < 1e-4


def test_a_non_finite_loss_or_a_full_disk_leaves_the_last_checkpoint(photos, tmp_path):
    train(photos, tmp_path, "--max_train_steps", 2)
    saved = {path: path.read_bytes() for path in tmp_path.glob("*.safetensors")}
    line = command("train", MODEL, *photos[1], *RECIPE, "--output_dir", tmp_path)
    for failing, words in (
        ([*line, "--learning_rate=1e30"], "non-finite"),
        (["prlimit", "--fsize=8000", *line], "large"),
    ):
        run = subprocess.run(failing, capture_output=True, text=True)
        assert run.returncode == 1 and words in run.stderr, run.stderr
        assert {path: path.read_bytes() for path in tmp_path.glob("*.safetensors")} == saved


def test_the_latest_loras_are_kept_with_their_recipe(photos, tmp_path):
    (tmp_path / "lora-1.safetensors").write_text("somebody else's")
    train(photos, tmp_path, "--checkpointing_steps", 3, "--checkpoints_total_limit", 2)
    assert {path.stem for path in tmp_path.glob("lora*")} == {"lora", "lora-1", "lora-9", "lora-10"}
    metadata = safe_open(tmp_path / "lora-9.safetensors", "pt").metadata()
    assert (metadata["base_model"], metadata["steps"]) == (MODEL, "9")
    assert json.loads(metadata["upslope_training"])["recipe"]["learning_rate"] == 0.01
    assert "/" not in json.dumps(metadata)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_page_has_the_curves_and_the_samples(photos, tmp_path):
    prompts = ["<script>alert(1)</script>", "a & b"]
    flags = ["--validation_prompt", *prompts, "--validation_num_inference_steps", 2, "--run_name", "<b>"]
    train(photos, tmp_path, *flags, "--checkpointing_steps", 5, "--validation_split", 0.25)
    page = Page(tmp_path / "report.html")
    assert all(text in page.text for text in (*prompts, "<b>")) and not {"script", "b"} & dict(page.elements).keys()
    points = [len(attributes["points"].split()) for tag, attributes in page.elements if tag == "polyline"]
    assert points == [10, 2, 10, 10]
    shown = [attributes["src"].split(";base64,")[1] for _, attributes in page.elements if "src" in attributes]
    samples = [tmp_path / f"samples/step-{step}_{i}.png" for step in (10, 5, 0) for i in range(2)]
    assert [base64.b64decode(data, validate=True) for data in shown] == [path.read_bytes() for path in samples]

    (tmp_path / "report.html").write_text("my notes")
    assert "report.html" in refusal(
        "train", MODEL, *photos[1], *RECIPE, "--output_dir", tmp_path, "--validation_split=.25"
    )


def test_two_transformers_are_sampled_continued_and_named_for_comfyui(tmp_path):
    write_random(tmp_path / "clips/a", 32, 32, 5, caption="a")
    write_random(tmp_path / "first", 32, 32)
    data = ["--data", tmp_path / "clips", "--resolution", 32]
    sample = ["--validation_prompt", "a", "b", "--validation_image", tmp_path / "first.png", "--validation_width", 32]
    sample += ["--validation_num_inference_steps", 2]
    layers = ["--lora_target_modules", *QKVO, "ffn.net.0.proj", "ffn.net.2"]
    model, run = "wan-i2v-a14b-odd", tmp_path / "run"
    high, low = succeed("train", model, *data, *RECIPE, *layers, *sample, "--output_dir", run)["files"]
    assert {path.name for path in (run / "samples").iterdir()} == {f"step-{n}_{i}.mp4" for n in (0, 10) for i in (0, 1)}

    # diffusers converts the original names, which are ComfyUI's, back to its own.
    for name in ("lora_high_noise.safetensors", "lora_low_noise.safetensors"):
        theirs = diffusers.WanPipeline.lora_state_dict(load_file(run / "comfyui" / name))
        assert all(key.startswith("diffusion_model.blocks.") for key in load_file(run / "comfyui" / name))
        torch.testing.assert_close(theirs, load_file(run / name), rtol=0, atol=0)

    continued = ["--lora_high_noise", high, "--lora_low_noise", low, "--learning_rate", 0, "--max_train_steps", 1]
    again = succeed("train", model, *data, *continued, "--output_dir", tmp_path / "again")["files"]
    for ours, given in zip(again, (high, low), strict=True):
        torch.testing.assert_close(load_file(ours), load_file(given))


# These are all the flags of FastVideo's finetune_t2v.sh, with smaller numbers.
FASTVIDEO = """
    --num_gpus 2 --sp_size 2 --tp_size 1 --hsdp_replicate_dim 1 --hsdp_shard_dim 2
    --model_path {model} --pretrained_model_name_or_path {model} --data_path {data} --dataloader_num_workers 1
    --tracker_project_name rings --output_dir {run} --max_train_steps 2 --train_batch_size 1 --train_sp_batch_size 1
    --gradient_accumulation_steps 2 --num_latent_t 2 --num_height 16 --num_width 32 --num_frames 5
    --enable_gradient_checkpointing_type full --learning_rate 5e-5 --mixed_precision bf16
    --weight_only_checkpointing_steps 1 --training_state_checkpointing_steps 1 --weight_decay 1e-4 --max_grad_norm 1.0
    --log_validation --validation_dataset_file {prompts} --validation_steps 2 --validation_sampling_steps 3
    --validation_guidance_scale 3.0 --inference_mode False --checkpoints_total_limit 3 --training_cfg_rate 0.1
    --multi_phased_distill_schedule 4000-1 --not_apply_cfg_solver --dit_precision fp32 --num_euler_timesteps 50
    --ema_start_step 0 --enable_gradient_checkpointing_type full
"""


def fastvideo(folder, *more):
    (folder / "validation.json").write_text(json.dumps({"data": [{"caption": "a ring", "image_path": None}]}))
    paths = {"model": DATA / "wan-odd", "data": DATA / "training.parquet", "prompts": folder / "validation.json"}
    flags = FASTVIDEO.format(
        **{name: shlex.quote(str(path)) for name, path in (paths | {"run": folder / "run"}).items()}
    )
    line = [*command("train", "")[:2], "--device=cpu", "--json", *shlex.split(flags), *more]
    return subprocess.run(line, capture_output=True, text=True)


@pytest.mark.long
@pytest.mark.parametrize(
    ("more", "expected"),
    [
        ([], {"lora_rank": 0, "ulysses_degree": 2, "train_batch_size": 1, "dtype": "bf16", "recompute": "full"}),
        (
            ["--sp_size", "1", "--lora_training", "True", "--lora_rank", "4"],
            {"lora_rank": 4, "data_parallel_degree": 2, "train_batch_size": 2},
        ),
    ],
)
def test_fastvideos_script_runs(tmp_path, more, expected):
    run = fastvideo(tmp_path, *more)
    assert run.returncode == 0, run.stderr
    assert json.loads(run.stdout).items() >= expected.items()
    assert run.stderr.count("--hsdp_shard_dim") == 1
    sample = (tmp_path / "run/samples/step-2.mp4").read_bytes()
    for setting in ('"prompt":"a ring"', '"width":32', '"num_inference_steps":3', '"guidance_scale":3.0'):
        assert setting.encode() in sample


@pytest.mark.parametrize(
    "flags",
    [
        "--resume_from_checkpoint x",
        "--use_ema",
        "--inference_mode True",
        "--mixed_precision fp16",
        "--dit_precision bf16",
        "--enable_gradient_checkpointing_type block_skip",
        "--validation_sampling_steps 2,4",
        "--sp_size 3",
        "--lora_rank 4",
        "--model_path other",
        "--simulate_generator_forward",
    ],
)
def test_a_flag_of_fastvideos_that_cannot_be_honoured_is_named(tmp_path, flags):
    run = fastvideo(tmp_path, *flags.split())
    assert run.returncode == 2 and flags.split()[0] in run.stderr, run.stderr
