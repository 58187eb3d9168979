"""upslope.accelerate, against the same pipelines of diffusers when they are untouched."""

import copy
import gc

import accelerate
import diffusers
import peft
import pipelines
import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig
from diffusers.models.transformers.transformer_flux import FluxAttnProcessor
from support import DATA, error, on_ranks
from test_families import CLIP, CONTROL, MASKED, SHORT, SIZED, TWO

import upslope
from upslope.standalone import Transformer

pytestmark = pytest.mark.long
slow = pytest.mark.slow

PROMPT = {"prompt": "a red ball"}
GUIDED = {"negative_prompt": "grass in the sun"}
TRUE_CFG = GUIDED | {"true_cfg_scale": 2.0}
BATCH = {"prompt": ["a", "a red ball in the deep snow"]}
PHOTO = {"image": ["photo.png"]}
REDRAWN = SIZED | {"strength": 0.6, "num_inference_steps": 4}
FLUX = SIZED | SHORT | PROMPT | {"num_inference_steps": 3}
# Each job has its model, its settings and its inputs' files. The first four are like diffusers' own examples.
JOBS = {
    "wan": ("wan-odd", CLIP | GUIDED | {"guidance_scale": 5.0}, {}),
    "flux": ("flux-schnell-odd", SIZED | SHORT | {"guidance_scale": 0.0}, {}),
    "z-image": ("z-image-odd", SIZED | {"guidance_scale": 0.0}, {}),
    "qwen-edit": ("qwen-edit-odd", SIZED, PHOTO),
    "wan-batch": ("wan-odd", CLIP | BATCH | {"num_videos_per_prompt": 2}, {}),
    "wan-a14b": ("wan-a14b-odd", CLIP | {"num_inference_steps": 4, "guidance_scale_2": 2.0}, {}),
    "wan-i2v": ("wan-i2v-odd", CLIP, PHOTO),
    "wan-i2v-a14b": ("wan-i2v-a14b-odd", CLIP | {"num_inference_steps": 4}, PHOTO),
    "wan-ti2v": ("wan-ti2v-odd", CLIP | {"width": 64, "height": 32}, PHOTO),
    "wan-ti2v-text": ("wan-ti2v-odd", CLIP | {"width": 64, "height": 32}, {}),
    "wan-flf2v": ("wan-flf2v-odd", CLIP, PHOTO | {"last_image": TWO[:1]}),
    "wan-vace": ("wan-vace-odd", CLIP | {"num_frames": 9, "conditioning_scale": 0.7}, CONTROL),
    "wan-video": ("wan-odd", REDRAWN | {"width": 48, "height": 16}, {"video": ["inputs/clip.webp"]}),
    "flux-batch": ("flux-odd", SIZED | SHORT | BATCH | {"num_images_per_prompt": 2}, {}),
    "flux-redrawing": ("flux-odd", REDRAWN | SHORT | TRUE_CFG, PHOTO),
    "flux-inpainting": ("flux-odd", REDRAWN | SHORT, MASKED),
    "fill": ("flux-fill-odd", SIZED | SHORT, MASKED),
    "kontext": ("flux-kontext-odd", SIZED | SHORT | {"max_area": 2048, "_auto_resize": False}, {"image": TWO[1:]}),
    "sd3": ("sd3-odd", SIZED | BATCH, {}),
    "sd3.5-inpainting": ("sd35-odd", REDRAWN | SHORT, MASKED),
    "z-image-batch": ("z-image-odd", SIZED | BATCH | {"guidance_scale": 3.0}, {}),
    "z-image-inpainting": ("z-image-odd", {"strength": 0.6, "num_inference_steps": 4}, MASKED),
    "klein": ("klein-odd", SIZED | SHORT, {"image": TWO}),
    "klein-inpainting": ("klein-odd", REDRAWN | SHORT, MASKED),
    "qwen-image-batch": ("qwen-image-odd", SIZED | BATCH, {}),
    "qwen-image-redrawing": ("qwen-image-odd", REDRAWN | TRUE_CFG, PHOTO),
    "qwen-edit-2511": ("qwen-edit-2511-odd", SIZED | TRUE_CFG, {"image": TWO}),
    "qwen-image-2.1": ("qwen-image21-odd", SIZED | BATCH | {"output_resolution": 64}, {"image": TWO}),
    "qwen-image-2.1-text": ("qwen-image21-odd", SIZED | TRUE_CFG | {"use_kv_cache": False}, {}),
    "krea": ("krea2-odd", SIZED | SHORT | BATCH, {}),
    "krea-turbo": ("krea2-turbo-odd", SIZED | SHORT, {}),
}
SLOW = ("qwen-edit", "qwen-edit-2511")  # These scale each reference to a megapixel.


def load(model="flux-odd", flags=(), dtype=torch.float32):
    return pipelines.load(DATA / model, dtype, dict(flags))


def run(pipe, job=FLUX, **more):
    arguments = copy.deepcopy({"output_type": "latent"} | job) | more
    return pipe(**arguments, generator=torch.Generator().manual_seed(1))[0]


def model_of(pipe):
    return pipe.transformer.forward.__self__.model


def compare(name, place):
    model, settings, inputs = JOBS[name]
    pipe = load(model, settings | inputs).to(place)
    job = PROMPT | settings | pipelines.read_inputs(pipe, DATA, inputs, None) | {"output_type": "pt"}
    wanted = run(pipe, job)
    assert upslope.accelerate(pipe) is pipe
    assert error(run(pipe, job), wanted) < 1e-3
    assert model_of(pipe).computed_passes > 0
    return pipe


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] if name in SLOW else []) for name in JOBS])
def test_a_pipeline_gives_what_it_did(name):
    compare(name, "cpu")


@pytest.mark.parametrize("name", ["wan", "kontext"])
def test_it_runs_on_each_device_and_the_originals_leave_it(name, device):
    pipe = compare(name, device)
    assert pipe.transformer.device.type == pipe.vae.device.type == device
    assert all(x.is_cpu for x in [*list(pipe.transformer.parameters())[1:], *pipe.vae.decoder.parameters()])


def test_a_long_job_replays_its_graph_and_leaves_only_the_weights(device):
    pipe, job = load().to(device), FLUX | TRUE_CFG | {"num_inference_steps": 6}
    wanted = run(pipe, job)
    assert error(run(upslope.accelerate(pipe), job), wanted) < 1e-3
    assert model_of(pipe)._bindings == []


@pytest.mark.cuda
def test_on_a_card_later_steps_wait_for_nothing_on_any_stream():
    pipe = load().to("cuda")
    wanted = run(pipe)

    def forbid_waiting(pipe, step, timestep, tensors):
        torch.cuda.set_sync_debug_mode("error" if step == 0 else "default")
        return {}

    upslope.accelerate(pipe)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert error(run(pipe, callback_on_step_end=forbid_waiting), wanted) < 1e-3
    pipe.to("cpu")
    model = model_of(pipe)
    assert model.loaded_bytes == 0
    pipe.enable_model_cpu_offload()
    assert error(run(pipe), wanted) < 1e-3 and model.loaded_bytes == 0


@pytest.mark.parametrize("name", ["wan-ti2v", "kontext", "klein", "krea"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_only_the_first_step_binds_or_reads_a_tensor(name, mode, monkeypatch):
    model, settings, inputs = JOBS[name]
    pipe = upslope.accelerate(load(model, settings | inputs))
    job = PROMPT | settings | pipelines.read_inputs(pipe, DATA, inputs, None)
    calls = []
    for owner, method in ((Transformer, "_bind"), (torch, "equal"), (torch.Tensor, "tolist"), (torch.Tensor, "cpu")):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *a, f=original, m=method, **k: (calls.append(m), f(*a, **k))[1])
    counts = []
    for steps in (1, 2, 4):  # The first job loads the weights.
        calls.clear()
        with mode():
            run(pipe, job | {"num_inference_steps": steps})
        counts.append(sorted(calls))
    assert counts[1] == counts[2] and "_bind" in counts[1]


@pytest.fixture(scope="module")
def untouched():
    return load()


@pytest.fixture
def both(untouched):
    """An untouched pipeline and an accelerated one, which share all but their transformers and VAEs."""
    theirs, ours = (
        pipelines.prepared(
            type(untouched)(
                **untouched.components
                | {name: copy.deepcopy(untouched.components[name]) for name in ("transformer", "vae", "scheduler")}
            )
        )
        for _ in range(2)
    )
    return theirs, upslope.accelerate(ours)


def same(both, change=lambda pipe: None, **more):
    """Changes both pipelines, checks that they agree, and returns their result."""
    for pipe in both:
        change(pipe)
    wanted, found = (run(pipe, **more) for pipe in both)
    assert error(found, wanted) < 1e-4
    return wanted


CHANGES = {
    "replaced": lambda x: x.flip(1) * 2,
    "in place": lambda x: x.mul_(-2),
    "through data": lambda x: (x.data.mul_(-2), x)[1],
}


@pytest.mark.parametrize("how", CHANGES)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_callback_may_change_the_embeddings(both, how, mode):
    def change(pipe, step, timestep, tensors):
        return {"prompt_embeds": CHANGES[how](tensors["prompt_embeds"])}

    with mode():
        changed = same(both, callback_on_step_end=change, callback_on_step_end_tensor_inputs=["prompt_embeds"])
        assert error(changed, same(both)) > 1e-3


def test_schedulers_and_from_pipe_stay_diffusers(both):
    same(both, sigmas=[1.0, 0.6, 0.55])
    heun = diffusers.FlowMatchHeunDiscreteScheduler
    pair = [load("sd3-odd"), upslope.accelerate(load("sd3-odd"))]
    same(pair, lambda pipe: setattr(pipe, "scheduler", heun()), job=SIZED | PROMPT | {"num_inference_steps": 3})
    others = [pipelines.prepared(diffusers.FluxImg2ImgPipeline.from_pipe(pipe)) for pipe in both]
    before = model_of(both[1]).computed_passes
    same(others, strength=0.6, **pipelines.read_inputs(others[0], DATA, PHOTO, None))
    assert model_of(both[1]).computed_passes == before + 2


def flux_inputs(pipe, batch=2):
    random, config = torch.Generator().manual_seed(0), pipe.transformer.config
    return {
        "hidden_states": torch.randn(batch, 6, config.in_channels, generator=random),
        "encoder_hidden_states": torch.randn(batch, 5, config.joint_attention_dim, generator=random),
        "pooled_projections": torch.randn(batch, config.pooled_projection_dim, generator=random),
        "timestep": torch.rand(batch, generator=random),
        "guidance": torch.rand(batch, generator=random),
        "img_ids": pipe._prepare_latent_image_ids(1, 2, 3, "cpu", torch.float32),
        "txt_ids": torch.zeros(5, 3),
    }


def test_the_transformer_and_the_decoder_can_be_called_directly(both):
    same(both)
    inputs = flux_inputs(both[0])
    with torch.no_grad():
        for name in ("timestep", "encoder_hidden_states", "guidance"):
            inputs[name].data.mul_(0.5)
            wanted, found = (pipe.transformer(**inputs).sample for pipe in both)
            assert error(found, wanted) < 1e-4
        latents = 30 * torch.randn(3, both[0].vae.config.latent_channels, 4, 6)
        wanted = both[0].vae.decode(latents).sample
        both[1].vae.enable_tiling(), both[1].vae.enable_slicing()
        both[1].vae.tile_latent_min_size = 2
        assert wanted.abs().max() > 1 and error(both[1].vae.decode(latents).sample, wanted) < 1e-4
    with pytest.raises(RuntimeError, match="no gradients"):
        both[1].transformer(**inputs).sample.sum().backward()


def test_a_hook_on_the_transformer_may_change_the_timestep(both):
    def square(module, arguments, keywords):
        return arguments, keywords | {"timestep": keywords["timestep"] ** 2}

    same(both, lambda pipe: pipe.transformer.register_forward_pre_hook(square, with_kwargs=True))


def lora_for(pipe, seed, layers=("attn.to_q", "attn.to_v", "norm1.linear", "proj_out", "x_embedder")):
    random, factors = torch.Generator().manual_seed(seed), {}
    for name, layer in pipe.transformer.named_modules():
        if name.endswith(layers):
            factors[f"transformer.{name}.lora_A.weight"] = torch.randn(2, layer.in_features, generator=random) / 4
            factors[f"transformer.{name}.lora_B.weight"] = torch.randn(layer.out_features, 2, generator=random) / 4
    return factors


def test_loras_come_and_go_as_they_do_untouched(both, untouched):
    one, two = lora_for(untouched, 1), lora_for(untouched, 2, ("attn.to_q", "attn.to_k"))
    results = [same(both)]
    for change in (
        lambda pipe: pipe.load_lora_weights(dict(one), adapter_name="one"),
        lambda pipe: pipe.load_lora_weights(dict(two), adapter_name="two"),
        lambda pipe: pipe.set_adapters(["one", "two"], [0.5, -1.5]),
        lambda pipe: pipe.disable_lora(),
        lambda pipe: pipe.enable_lora(),
        lambda pipe: pipe.delete_adapters("two"),
        lambda pipe: pipe.load_lora_weights(lora_for(untouched, 3), adapter_name="one", hotswap=True),
        lambda pipe: pipe.fuse_lora(lora_scale=0.5),
        lambda pipe: (pipe.unfuse_lora(), pipe.unload_lora_weights()),
        lambda pipe: (pipe.load_lora_weights(dict(two)), pipe.fuse_lora(), pipe.unload_lora_weights()),
        lambda pipe: pipe.load_lora_weights(dict(one), adapter_name="one"),
    ):
        results.append(same(both, change))
        assert error(results[-1], results[-2]) > 1e-3
    assert error(same(both, joint_attention_kwargs={"scale": 0.3}), results[-1]) > 1e-3

    def weaken(pipe, step, timestep, tensors):
        pipe.set_adapters("one", 0.5**step)
        return {}

    wanted = same(both, callback_on_step_end=weaken)
    theirs = both[0]
    theirs.set_adapters("one", 1.0)
    assert error(run(upslope.accelerate(theirs), callback_on_step_end=weaken), wanted) < 1e-4


ADAPTERS = {
    "dora": lambda **layers: peft.LoraConfig(r=2, use_dora=True, init_lora_weights=False, **layers),
    "bias": lambda **layers: peft.LoraConfig(r=2, lora_bias=True, init_lora_weights=False, **layers),
    "lokr": lambda **layers: peft.LoKrConfig(r=2, alpha=3, init_weights=False, **layers),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_other_kinds_of_adapter(both, kind):
    def add(pipe):
        torch.manual_seed(0)
        pipe.transformer.add_adapter(ADAPTERS[kind](target_modules=["to_q", "to_v", "x_embedder"]))

    plain = same(both)
    assert error(same(both, add, joint_attention_kwargs={"scale": 0.8}), plain) > 1e-3


def test_it_can_be_saved_copied_compiled_converted_and_accelerated_again(both, tmp_path):
    theirs, ours = both
    wanted = same(both)
    ours.transformer.save_pretrained(tmp_path)
    saved = type(ours.transformer).from_pretrained(tmp_path).state_dict()
    assert all(saved[name].equal(x) for name, x in theirs.transformer.state_dict().items())
    ours.transformer = copy.deepcopy(ours.transformer)
    ours.transformer = torch.compile(ours.transformer, backend="eager")
    assert error(run(ours), wanted) < 1e-4
    assert error(run(upslope.accelerate(ours)), wanted) < 1e-4

    rough = load(dtype=torch.bfloat16)
    converted = upslope.accelerate(load()).to(torch.bfloat16)
    found = run(converted)
    assert found.dtype == model_of(converted).dtype == torch.bfloat16
    assert error(found, wanted) <= 2 * error(run(rough), wanted)


class OwnProcessor(FluxAttnProcessor):
    pass


REFUSED_CHANGES = {
    r"transformer_blocks.0 has a forward hook": lambda x: x.transformer_blocks[0].register_forward_hook(print),
    r"proj_out has a replaced forward": lambda x: setattr(x.proj_out, "forward", print),
    "OwnProcessor": lambda x: x.set_attn_processor(OwnProcessor()),
    "enable_cache": lambda x: x.enable_cache(FirstBlockCacheConfig()),
    "fuse_qkv_projections": lambda x: x.fuse_qkv_projections(),
    "group_offloading": lambda x: x.enable_group_offload("cpu", num_blocks_per_group=1),
    "layerwise_casting": lambda x: x.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
    "enable_sequential_cpu_offload": lambda x: accelerate.cpu_offload(x, "cpu"),
}


@pytest.mark.parametrize("named", REFUSED_CHANGES)
def test_a_change_that_it_cannot_follow_is_named_before_and_afterwards(both, named):
    theirs, ours = both
    inputs = flux_inputs(ours)
    for pipe in both:
        REFUSED_CHANGES[named](pipe.transformer)
    with pytest.raises(ValueError, match=named):
        upslope.accelerate(theirs)
    assert "_decode" not in vars(theirs.vae)
    with pytest.raises(ValueError, match=named):
        ours.transformer(**inputs)


def test_an_argument_that_it_cannot_honour_is_named(both):
    theirs, ours = both
    inputs = flux_inputs(ours)
    for named, more in {
        "controlnet_block_samples": {"controlnet_block_samples": [inputs["hidden_states"]]},
        "ip_adapter_image_embeds": {"joint_attention_kwargs": {"ip_adapter_image_embeds": []}},
        "attention_mask": {"joint_attention_kwargs": {"attention_mask": torch.ones(1)}},
        "img_ids": {"img_ids": 2 * inputs["img_ids"]},
        "txt_ids": {"txt_ids": torch.ones(5, 3)},
        "needs guidance": {"guidance": None},
    }.items():
        with pytest.raises(ValueError, match=named):
            ours.transformer(**inputs | more)
    for named, options in {
        "quantize": {"quantize": "int3"},
        "preset": {"preset": "quick"},
        "use_cfg_parallel": {"use_cfg_parallel": True},
        "2 ranks": {"ulysses_degree": 2},
    }.items():
        with pytest.raises(ValueError, match=named):
            upslope.accelerate(theirs, **options)
    theirs.vae = diffusers.AutoencoderTiny()
    with pytest.raises(ValueError, match="AutoencoderTiny.*vae=False"):
        upslope.accelerate(theirs)
    upslope.accelerate(theirs, vae=False)
    theirs.transformer = diffusers.DiTTransformer2DModel(1, 8, num_layers=1)
    with pytest.raises(ValueError, match="DiTTransformer2DModel"):
        upslope.accelerate(theirs)


def test_a_mask_or_timesteps_that_it_cannot_honour_are_named():
    qwen, wan = (upslope.accelerate(load(model)).transformer for model in ("qwen-image-odd", "wan-ti2v-odd"))
    inputs = (torch.ones(1, 4, qwen.config.in_channels), torch.ones(1, 3, qwen.config.joint_attention_dim))
    with pytest.raises(ValueError, match="mask has a gap"):
        qwen(*inputs, torch.tensor([[0, 1, 1]]), torch.ones(1), [[(1, 2, 2)]])
    with pytest.raises(ValueError, match="timestep differs among the tokens"):
        latents, text = torch.ones(1, wan.config.in_channels, 2, 2, 4), torch.ones(1, 3, wan.config.text_dim)
        wan(latents, torch.tensor([[0, 1, 2, 2]]), text)


def test_model_offloading_works_before_and_afterwards(both):
    theirs, ours = both
    wanted = run(theirs)
    theirs.enable_model_cpu_offload(device="cpu:0")
    upslope.accelerate(theirs)
    ours.enable_model_cpu_offload(device="cpu:0")
    for pipe in (theirs, ours, theirs, ours):
        assert error(run(pipe), wanted) < 1e-4
    ours.remove_all_hooks(), theirs.remove_all_hooks()
    assert model_of(theirs).computed_passes == model_of(ours).computed_passes == 6


@pytest.mark.parametrize(
    "options",
    [
        {"preset": "fastest"},
        {"use_fbcache": True, "cache_threshold": 0.5},
        {"computed_share": 0.5, "attention_share": 0.4},
    ],
)
def test_shortcuts_are_those_of_a_job(options):
    job = CLIP | PROMPT | GUIDED | {"num_inference_steps": 12, "guidance_scale": 3.0, "output_type": "latent"}
    own = upslope.Pipeline.from_pretrained(DATA / "wan-odd", device="cpu")
    wanted, exact = (torch.tensor(own(**job, **more, seed=1).latents) for more in (options, {}))
    pipe = upslope.accelerate(load("wan-odd"), **options)
    for _ in range(2):
        assert error(run(pipe, job), wanted) < 1e-4 < error(exact, wanted)
    assert model_of(pipe).computed_passes < 2 * 24


def test_quantize_is_that_of_a_job():
    job = CLIP | PROMPT | {"output_type": "latent", "max_sequence_length": 512}
    folder = DATA.parents[1] / "models/wan-shapes"
    own = upslope.Pipeline.from_pretrained(folder, device="cpu")
    wanted, exact = (
        torch.tensor(own(**job, **more, guidance_scale=1, seed=1).latents) for more in ({"quantize": "int8"}, {})
    )
    found = run(upslope.accelerate(load(folder), quantize="int8"), job, guidance_scale=1)
    assert 1e-4 < error(found, exact) < 2 * error(wanted, exact)


def test_a_dropped_pipeline_gives_its_memory_back(device_name, device):
    def reserved():
        gc.collect()
        return upslope._core.pool_bytes("cpu" if device_name == "cpu" else f"{device_name}:0")

    pipe = upslope.accelerate(load().to(device))
    run(pipe, output_type="pt")
    held = reserved()
    del pipe
    assert reserved() < held


def on_two_ranks(rank):
    errors = []
    for name, degree in (("kontext", "ulysses"), ("wan-ti2v", "ring"), ("qwen-image-batch", "tensor_parallel")):
        model, settings, inputs = JOBS[name]
        pipe = load(model, settings | inputs)
        job = PROMPT | settings | pipelines.read_inputs(pipe, DATA, inputs, None)
        wanted = run(pipe, job)
        errors.append(error(run(upslope.accelerate(pipe, **{f"{degree}_degree": 2}), job), wanted))
    with pytest.raises(ValueError, match="same seed"):
        pipe(**job, generator=torch.Generator().manual_seed(rank))
    return errors


@slow
def test_two_ranks_share_each_pass():
    assert max(max(errors) for errors in on_ranks(2, on_two_ranks)) < 1e-3
