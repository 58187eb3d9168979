"""diffusers' idioms give on a Pipeline what they give on diffusers' own."""

import shutil

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support import DATA, error

import upslope

FLUX, LORAS = DATA / "flux-odd", DATA / "loras"
JOB = {"width": 32, "height": 16, "num_inference_steps": 2, "max_sequence_length": 8}


def ours(model=FLUX, **flags):
    return upslope.Pipeline.from_pretrained(model, device="cpu", **flags)


def latents(pipe, **job):
    job = {"prompt": "a", "generator": torch.Generator().manual_seed(1), "output_type": "latent"} | JOB | job
    result = pipe(**job)
    return torch.tensor(result.latents) if isinstance(pipe, upslope.Pipeline) else result[0]


def write_lora(model, path, seed):
    """Updates the first block's values."""
    generator = torch.Generator().manual_seed(seed)
    weights = load_file(next((model / "transformer").glob("*.safetensors")))
    name = min(name for name in weights if name.endswith("to_v.weight"))
    (rows, columns), layer = weights[name].shape, "transformer." + name.removesuffix(".weight")
    shapes = {"A": (2, columns), "B": (rows, 2)}
    factors = {f"{layer}.lora_{leaf}.weight": torch.randn(shape, generator=generator) for leaf, shape in shapes.items()}
    save_file(factors, path)
    return path


@pytest.mark.long
def test_adapters_are_loaded_and_chosen_as_with_peft(tmp_path):
    ink, oil = (write_lora(FLUX, tmp_path / f"{seed}.safetensors", seed) for seed in (1, 2))
    pipes = (
        ours(),
        diffusers.FluxPipeline.from_pretrained(FLUX, dtype=torch.float32, image_encoder=None, feature_extractor=None),
    )
    script = [
        lambda pipe: pipe.load_lora_weights(ink),
        lambda pipe: pipe.load_lora_weights(tmp_path, weight_name=oil.name, adapter_name="oil"),
        lambda pipe: pipe.set_adapters(["default_0", "oil"], adapter_weights=[0.5, -0.75]),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: pipe.enable_lora(),
        lambda pipe: pipe.set_adapters("oil"),
        lambda pipe: pipe.delete_adapters("oil"),
        lambda pipe: pipe.load_lora_weights(load_file(oil), adapter_name="oil"),
        lambda pipe: pipe.fuse_lora(lora_scale=0.5),
        lambda pipe: pipe.unfuse_lora(),
        lambda pipe: pipe.unload_lora_weights(),
        lambda pipe: pipe.load_lora_weights(ink),
        lambda pipe: pipe.fuse_lora(components=["transformer"], lora_scale=0.25),
        lambda pipe: pipe.unload_lora_weights(),
        lambda pipe: pipe.load_lora_weights(oil),
    ]
    differences = []
    for i, line in enumerate(script):
        for pipe in pipes:
            line(pipe)
        found, wanted = ((latents(pipe), pipe.get_active_adapters(), pipe.get_list_adapters()) for pipe in pipes)
        if not error(found[0], wanted[0]) < 1e-4 or found[1:] != wanted[1:]:
            differences.append((i, error(found[0], wanted[0]), found[1:], wanted[1:]))
    assert differences == []


def test_a_changed_lora_gives_the_bits_and_the_record_of_a_fresh_load(tmp_path):
    pipe = ours(lora=f"{LORAS / 'xlabs.safetensors'}:0.5")
    pipe.load_lora_weights(shutil.copy(LORAS / "kohya.safetensors", tmp_path), adapter_name="ink")
    (tmp_path / "kohya.safetensors").unlink()
    assert pipe.get_list_adapters() == {"transformer": ["default_0", "ink"], "text_encoder": ["ink"]}
    for names, weights, files in (
        (["ink", "default_0"], [0.7, 2], ["kohya.safetensors:0.7", "xlabs.safetensors:2"]),
        ([], None, []),
    ):
        pipe.set_adapters(names, weights)
        found, fresh = (each("a", **JOB, seed=1) for each in (pipe, ours(lora=[LORAS / file for file in files])))
        assert np.array_equal(found.video, fresh.video) and found.settings == fresh.settings
        assert found.settings.get("lora", []) == files


def test_a_lora_that_is_refused_changes_nothing_and_one_that_is_saved_again_is_read_again(tmp_path):
    pipe, file = ours(), tmp_path / "pytorch_lora_weights.safetensors"
    pipe.load_lora_weights(write_lora(FLUX, file, 1).parent, adapter_name="ink")
    before = latents(pipe)
    for mistake, words in (
        (lambda: pipe.load_lora_weights(LORAS / "musubi.safetensors"), "fits this model"),
        (lambda: pipe.load_lora_weights(LORAS), "weight_name"),
        (lambda: pipe.load_lora_weights(tmp_path / "none.safetensors"), "no file"),
        (lambda: pipe.load_lora_weights(file, adapter_name="ink"), "in use"),
        (lambda: pipe.load_lora_weights(file, hotswap=True), "hotswap.*accelerate"),
        (lambda: pipe.set_adapters("oil"), "oil"),
        (lambda: pipe.set_adapters("ink", float("nan")), "strength"),
        (lambda: pipe.set_adapters("ink", {"transformer": 1}), "accelerate"),
    ):
        with pytest.raises(ValueError, match=words):
            mistake()
    assert latents(pipe).equal(before) and pipe.get_active_adapters() == ["ink"]
    unused = ours()
    unused.load_lora_weights(file)
    file.write_bytes(bytes(file.stat().st_size))
    assert latents(unused).equal(before)
    pipe.unload_lora_weights()
    pipe.load_lora_weights(write_lora(FLUX, file, 2))
    assert latents(pipe).equal(latents(ours(lora=file))) and not latents(pipe).equal(before)


@pytest.mark.long
def test_a_lora_goes_into_one_of_two_transformers(tmp_path):
    model = DATA / "wan-a14b-odd"
    pipe, file = ours(model), write_lora(model, tmp_path / "ink.safetensors", 1)
    save_file({key.replace("transformer.", "diffusion_model."): x.clone() for key, x in load_file(file).items()}, file)
    pipe.load_lora_weights(file, adapter_name="high")
    assert pipe.get_list_adapters() == {"transformer": ["high"]}
    assert latents(pipe, num_frames=1).equal(latents(ours(model, lora_high_noise=file), num_frames=1))


@pytest.mark.long
@pytest.mark.parametrize("model", ["wan-odd", "flux-odd"])
def test_counts_and_lists_of_negative_prompts_draw_as_diffusers_does(model):
    absent = {"transformer_2": None} if model == "wan-odd" else {"image_encoder": None, "feature_extractor": None}
    pipes = ours(DATA / model), diffusers.DiffusionPipeline.from_pretrained(DATA / model, dtype=torch.float32, **absent)
    job = {"prompt": ["a", "b"]} | (
        {"num_frames": 1, "num_videos_per_prompt": 2}
        if model == "wan-odd"
        else {"true_cfg_scale": 2, "num_images_per_prompt": 2}
    )
    for negative in (["dark", "dark"], ["dark", "a blue star"]):
        for generator in (
            lambda: torch.Generator().manual_seed(3),
            lambda: [torch.Generator().manual_seed(seed) for seed in range(4)],
        ):
            found, wanted = (latents(pipe, **job, negative_prompt=negative, generator=generator()) for pipe in pipes)
            assert len(found) == 4 and error(found, wanted) < 1e-4


def test_results_are_pictures_and_each_has_the_next_seed(tmp_path):
    pipe, job = ours(), JOB | {"true_cfg_scale": 2}
    result = pipe(["a", "b"], negative_prompt=["dark", "red"], seed=5, **job)
    assert result.settings["negative_prompt"] == ["dark", "red"] and result.images[1].size == (32, 16)
    assert np.array_equal(result.video[1], pipe("b", negative_prompt="red", seed=6, **job).video[0])
    assert result.save(tmp_path / "out.png") == [tmp_path / "out_0.png", tmp_path / "out_1.png"]
    assert np.array_equal(Image.open(tmp_path / "out_1.png"), result.images[1])
    assert pipe("a", **JOB, num_images_per_prompt=3, output_type="np").images.shape == (3, 16, 32, 3)


def test_a_result_is_saved_with_a_quality(tmp_path):
    result = ours()("a", **JOB)
    assert np.array_equal(Image.open(result.save(tmp_path / "a.webp", output_quality=100)[0]), result.images[0])
    low, usual = (result.save(tmp_path / f"{quality}.jpg", quality)[0].stat().st_size for quality in (10, None))
    assert low < usual
    for name, quality, words in (("b.jpg", 101, "out of range"), ("b.png", 50, "for JPEG and WebP")):
        with pytest.raises(ValueError, match=f"^output_quality .*{words}"):
            result.save(tmp_path / name, quality)


def test_the_command_lines_habits_get_their_own_advice(tmp_path):
    pipe = ours()
    for mistake, words in (
        (lambda: pipe("a", steps=2), "Give num_inference_steps$"),
        (lambda: pipe("a", output="a.png"), "Call save"),
        (lambda: pipe("a", lora="a.safetensors"), "load_lora_weights$"),
        (lambda: pipe(), "Give one, or a list of them$"),
        (lambda: pipe([["a"]]), "a prompt is a list"),
        (lambda: pipe("a", **JOB).save(tmp_path / "a"), "or .safetensors$"),
    ):
        with pytest.raises(ValueError, match=words):
            mistake()


def test_it_moves_with_its_adapters():
    pipe, lora = ours(), LORAS / "xlabs.safetensors"
    pipe.load_lora_weights(lora)
    pipe.set_progress_bar_config(disable=True)
    with pytest.raises(ValueError, match="^device"):
        pipe.to("abacus")
    assert pipe.to(torch.device("cpu")) is pipe and latents(pipe).equal(latents(ours(lora=lora)))
    assert latents(pipe.to(torch.bfloat16)).equal(latents(ours(lora=lora, dtype="bf16")))


def test_a_single_file_takes_its_other_parts_by_keyword():
    parts = {name: FLUX / name for name in ("vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2")}
    file = next((FLUX / "transformer").glob("*.safetensors"))
    pipe = upslope.Pipeline.from_single_file(file, device="cpu", **parts)
    assert latents(pipe).equal(latents(ours(file, **parts)))
    with pytest.raises(ValueError, match="from_pretrained"):
        upslope.Pipeline.from_single_file(FLUX)


def test_errors_name_keywords_and_point_to_accelerate():
    pipe = ours()
    for mistake in (
        lambda: pipe(prompt_embeds=torch.zeros(1, 8, 8)),
        lambda: pipe("a", joint_attention_kwargs={"scale": 0.5}),
        lambda: pipe("a", output_type="pt"),
        lambda: pipe.enable_model_cpu_offload(),
        lambda: pipe.vae,
        lambda: upslope.Pipeline.from_pipe(pipe),
        lambda: ours(vae=torch.nn.Identity()),
        lambda: ours(variant="fp16"),
    ):
        with pytest.raises((ValueError, AttributeError, TypeError), match=r"upslope\.accelerate\(pipe\)") as caught:
            mistake()
        assert "--" not in str(caught.value)
    with pytest.raises(ValueError, match=r"^width 1 is"):
        pipe("a", width=1)
    with pytest.raises(ValueError, match="2 negative prompts for 1 prompts"):
        pipe("a", negative_prompt=["a", "b"])

    def stop(*arguments):
        raise ValueError("my own --flag")

    with pytest.raises(ValueError, match="my own --flag"):
        pipe("a", **JOB, callback_on_step_end=stop)
