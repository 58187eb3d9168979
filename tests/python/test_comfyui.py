"""The node pack in a real ComfyUI, against that ComfyUI's own models. docs/development.md names its variables."""

import json
import os
import shutil
from dataclasses import dataclass, field

import diffusers
import gguf
import pytest
import torch
from comfyui_server import ComfyUI, GraphError, helper, node
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import ROOT, error

CHECKOUT = os.environ.get("UPSLOPE_TEST_COMFYUI")
pytestmark = [pytest.mark.long, pytest.mark.skipif(not CHECKOUT, reason="UPSLOPE_TEST_COMFYUI names no checkout")]
BOUND = 1e-4


def drawn(*shape):
    return {"shape": shape}


@dataclass
class Case:
    config: dict  # This is ComfyUI's config of the network.
    latent: dict
    conditioning: dict
    sizes: dict = field(default_factory=dict)  # ComfyUI's detection cannot find these.


def wan(model_type="t2v", channels=16, kept_frames=0, more=None, **conditioning):
    config = {"image_model": "wan2.1", "model_type": model_type, "dim": 256, "num_heads": 2, "ffn_dim": 256}
    config |= {"num_layers": 2, "in_dim": channels, "out_dim": channels} | (more or {})
    latent = {"shape": [1, channels, 3, 4, 6], "kept_frames": kept_frames}
    return Case(config, latent, {"text": drawn(1, 7, 4096)} | conditioning)


def flux(heads=2, shape=(2, 16, 5, 6), more=None, **conditioning):
    sizes = {"hidden_size": 128 * heads, "num_heads": heads}
    config = {"image_model": "flux", "in_channels": 16, "out_channels": 16, "patch_size": 2, "vec_in_dim": 768}
    config |= {"context_in_dim": 4096, "mlp_ratio": 4.0, "depth": 1, "depth_single_blocks": 1, "theta": 10000}
    config |= (
        {"axes_dim": [16, 56, 56], "qkv_bias": True, "guidance_embed": True, "txt_ids_dims": []} | sizes | (more or {})
    )
    conditioning |= {"text": drawn(1, 7, 4096), "pooled_output": drawn(1, 768)}
    return Case(config, {"shape": shape}, conditioning, {} if heads == 24 else sizes)


def klein():
    more = {"image_model": "flux2", "in_channels": 128, "out_channels": 128, "patch_size": 1, "vec_in_dim": None}
    more |= {"axes_dim": [32] * 4, "mlp_ratio": 3.0, "theta": 2000, "global_modulation": True, "mlp_silu_act": True}
    more |= {"txt_ids_dims": [3], "qkv_bias": False, "ops_bias": False, "guidance_embed": False}
    case = flux(shape=(1, 128, 3, 4), more=more, reference_latents=[drawn(1, 128, 2, 3), drawn(1, 128, 3, 1)])
    case.conditioning["pooled_output"] = None
    return case


def z_image():
    """ComfyUI knows Z-Image by its width."""
    config = {"image_model": "lumina2", "dim": 3840, "n_layers": 1, "n_heads": 30, "n_kv_heads": 30, "qk_norm": True}
    config |= {"in_channels": 16, "cap_feat_dim": 48, "axes_dims": [32, 48, 48], "ffn_dim_multiplier": 8 / 3}
    config |= {"z_image_modulation": True, "pad_tokens_multiple": 32}
    return Case(config, {"shape": [1, 16, 5, 6]}, {"text": drawn(1, 7, 48)})


def sd3():
    config = {"in_channels": 16, "pos_embed_scaling_factor": None, "patch_size": 2, "depth": 2, "input_size": None}
    config |= {"adm_in_channels": 32, "num_patches": 64, "pos_embed_max_size": 8, "qk_norm": "rms"}
    embedder = {"target": "torch.nn.Linear", "params": {"in_features": 48, "out_features": 128}}
    config |= {"context_embedder_config": embedder, "x_block_self_attn_layers": [0]}
    return Case(config, {"shape": [1, 16, 5, 6]}, {"text": drawn(1, 7, 48), "pooled_output": drawn(1, 32)})


def krea2():
    sizes = {"features": 256, "heads": 2, "kvheads": 1, "txtdim": 256, "txtheads": 2, "txtkvheads": 2}
    config = {"image_model": "krea2", "layers": 2} | sizes
    return Case(config, {"shape": [1, 16, 1, 5, 6]}, {"text": drawn(1, 7, 12 * 256)}, sizes)


def qwen_image(**conditioning):
    sizes = {"num_attention_heads": 2, "joint_attention_dim": 48}
    config = {"image_model": "qwen_image", "num_layers": 2} | sizes
    return Case(config, {"shape": [1, 16, 1, 8, 12]}, {"text": drawn(1, 7, 48)} | conditioning, sizes)


FIRST_FRAME = {"concat_latent_image": drawn(1, 16, 3, 4, 6), "concat_mask": drawn(1, 1, 3, 4, 6)}
VACE = {"vace_frames": [drawn(1, 32, 3, 4, 6)], "vace_mask": [drawn(1, 64, 3, 4, 6)], "vace_strength": [0.7]}
FLF2V = {"in_dim": 36, "flf_pos_embed_token_number": 514}
CASES = {
    "wan": wan(),
    "wan_i2v": wan("i2v", more={"in_dim": 36}, clip_vision_output=drawn(1, 257, 1280), **FIRST_FRAME),
    "wan_flf2v": wan("i2v", more=FLF2V, clip_vision_output=drawn(1, 514, 1280), **FIRST_FRAME),
    "wan22_i2v": wan(more={"in_dim": 36}, **FIRST_FRAME),
    "wan_ti2v": wan(channels=48, kept_frames=1),
    "wan_vace": wan("vace", more={"vace_layers": 1, "vace_in_dim": 96}, **VACE),
    "flux": flux(guidance=2.5),
    "flux_schnell": flux(more={"guidance_embed": False, "depth": 6, "depth_single_blocks": 8}),
    "flux_kontext": flux(reference_latents=[drawn(1, 16, 6, 3)]),
    "flux_fill": flux(
        more={"in_channels": 96}, concat_latent_image=drawn(1, 16, 5, 6), concat_mask=drawn(1, 1, 40, 48)
    ),
    "flux_wide": flux(heads=24, shape=(1, 16, 4, 4)),  # ComfyUI's own loader takes no narrower FLUX.
    "klein": klein(),
    "z_image": z_image(),
    "krea2": krea2(),
    "sd3": sd3(),
    "qwen_image": qwen_image(),
    "qwen_edit": qwen_image(reference_latents=[drawn(1, 16, 1, 8, 4), drawn(1, 16, 1, 4, 12)]),
}
LATER = {"klein": "Flux2", "z_image": "ZImage", "krea2": "Krea2"}
LARGE = ("flux_wide", "z_image")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comfyui")
    with ComfyUI(CHECKOUT, folder) as server:
        yield server
    shutil.rmtree(folder)


@pytest.fixture
def comfy(server):
    server.free(free_memory=True)
    server.set_machine()
    return server


def checkpoint(comfy, case):
    path = comfy.folder / f"models/diffusion_models/{case}.safetensors"
    if not path.exists():
        comfy.run(helper("write_checkpoint", name=path.name, config=CASES[case].config))
    return path


def ours(path, **choices):
    usual = {"device": "default", "dtype": "default", "quantize": "default", "preset": "exact"}
    return node("UpslopeLoader", unet_name=path.name, **usual | choices)


def theirs(path, case):
    if CASES[case].sizes:
        return helper("narrow_loader", name=path.name, sizes=CASES[case].sizes)
    return node("UNETLoader", unet_name=path.name, weight_dtype="default")


def conditioning(case, seed=1, **more):
    return helper("random_conditioning", seed=seed, **CASES[case].conditioning | more)


def sampler(case, model, **more):
    inputs = {"seed": 0, "steps": 3, "cfg": 2.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    inputs |= {"positive": conditioning(case), "negative": conditioning(case, 2)}
    return node("KSampler", model=model, latent_image=helper("random_latent", **CASES[case].latent), **inputs | more)


def adapter(layer, rows, columns, kind="lora"):
    shapes = {
        "lora": {"lora_up.weight": (rows, 4), "lora_down.weight": (4, columns)},
        "loha": {"hada_w1_a": (rows, 4), "hada_w1_b": (4, columns), "hada_w2_a": (rows, 4), "hada_w2_b": (4, columns)},
        "lokr": {"lokr_w1": (4, 4), "lokr_w2_a": (rows // 4, 4), "lokr_w2_b": (4, columns // 4)},
    }
    tensors = {name: torch.randn(shape) / columns**0.25 for name, shape in shapes[kind.replace("dora", "lora")].items()}
    if kind == "dora":
        tensors["dora_scale"] = torch.rand(rows, 1) + 0.5
    return {f"{layer}.{name}": x for name, x in (tensors | {"alpha": torch.tensor(2.0)}).items()}


def lora_file(comfy, tensors):
    name = f"lora{next(comfy.turns)}.safetensors"
    save_file(tensors, comfy.folder / "models/loras" / name)
    return name


def lora_for(comfy, path, kind="lora", part="blocks."):
    """Writes an adapter for each matrix that has `part` in its name."""
    torch.manual_seed(len(kind) + len(part))
    tensors = {}
    with safe_open(path, "pt") as file:
        for name in file.offset_keys():
            shape = file.get_slice(name).get_shape()
            if part in name and len(shape) == 2:
                tensors |= adapter(f"diffusion_model.{name.removesuffix('.weight')}", *shape, kind)
    return lora_file(comfy, tensors)


def with_lora(model, name, strength=0.8):
    return node("LoraLoaderModelOnly", model=model, lora_name=name, strength_model=strength)


def check(comfy, case, patched=lambda model: model, file=None, plain=None, **inputs):
    """Runs one graph through both loaders, and returns the latents. Ours may read another `file` than the `plain`."""
    plain = plain or checkpoint(comfy, case)
    wanted = comfy.latents(sampler(case, patched(theirs(plain, case)), **inputs))
    found = comfy.latents(sampler(case, patched(ours(file or plain)), **inputs))
    assert error(found, wanted) < BOUND
    return found


@pytest.mark.parametrize("case", [pytest.param(case, marks=[pytest.mark.slow] * (case in LARGE)) for case in CASES])
def test_the_stock_sampler_and_lora_loader_give_comfyuis_latents(comfy, case):
    if case in LATER and LATER[case] not in comfy.get("/upslope_supported_models").json():
        pytest.skip(f"this ComfyUI predates {LATER[case]}")
    path = checkpoint(comfy, case)
    lora = lora_for(comfy, path, part="att")
    adapted = check(comfy, case, lambda model: with_lora(model, lora))
    assert error(adapted, comfy.latents(sampler(case, ours(path)))) > 30 * BOUND


def test_loras_stack_change_and_leave(comfy):
    path = checkpoint(comfy, "wan")
    first, second = lora_for(comfy, path), lora_for(comfy, path, part="ffn")
    plain = check(comfy, "wan")
    for strength in (0.5, -1.0):
        check(comfy, "wan", lambda model, s=strength: with_lora(with_lora(model, first, s), second))
    assert error(check(comfy, "wan"), plain) == 0


@pytest.mark.parametrize("kind", ["loha", "lokr", "dora"])
def test_other_adapters_stack_on_a_lora(comfy, kind):
    path = checkpoint(comfy, "flux")
    first, second = lora_for(comfy, path), lora_for(comfy, path, kind)
    both = check(comfy, "flux", lambda model: with_lora(with_lora(model, first), second, 0.6))
    assert error(both, comfy.latents(sampler("flux", with_lora(ours(path), first)))) > 30 * BOUND


@pytest.mark.parametrize("kind", ["lora", "lokr", "dora"])
def test_diffusers_names_patch_parts_of_fused_layers(comfy, kind):
    torch.manual_seed(0)
    rows = {"transformer_blocks.0.attn.to_q": 256, "transformer_blocks.0.attn.to_v": 256, "norm_out.linear": 512}
    rows |= {"single_transformer_blocks.0.attn.to_k": 256, "single_transformer_blocks.0.proj_mlp": 1024}
    tensors = {}
    for layer, count in rows.items():
        tensors |= adapter(f"transformer.{layer}", count, 256, kind)
    lora = lora_file(comfy, tensors)
    assert error(check(comfy, "flux", lambda model: with_lora(model, lora)), check(comfy, "flux")) > 30 * BOUND


def test_full_differences(comfy):
    torch.manual_seed(0)
    shapes = {"blocks.0.norm3.diff": [256], "blocks.1.ffn.0.diff_b": [256]}
    shapes["patch_embedding.diff"] = [256, 16, 1, 2, 2]
    lora = lora_file(comfy, {f"diffusion_model.{name}": torch.randn(shape) / 9 for name, shape in shapes.items()})
    assert error(check(comfy, "wan", lambda model: with_lora(model, lora)), check(comfy, "wan")) > 30 * BOUND


def test_sampling_nodes_and_samplers(comfy):
    shifted = check(comfy, "wan", lambda model: node("ModelSamplingSD3", model=model, shift=2.0), sampler_name="uni_pc")
    assert error(shifted, check(comfy, "wan", sampler_name="uni_pc")) > 30 * BOUND
    shifts = {"max_shift": 2.0, "base_shift": 1.5, "width": 64, "height": 64}
    check(comfy, "flux", lambda model: node("ModelSamplingFlux", model=model, **shifts), sampler_name="heun")
    check(comfy, "flux", sampler_name="dpm_2", denoise=0.6, negative=conditioning("flux", 2, text=drawn(1, 4, 4096)))
    area = conditioning("flux", 3, area=[4, 4, 0, 2], start_percent=0.2, end_percent=1.0)
    check(comfy, "flux", positive=node("ConditioningCombine", conditioning_1=conditioning("flux"), conditioning_2=area))
    cache = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}
    cached = check(comfy, "wan", lambda model: node("EasyCache", model=model, **cache), steps=8)
    assert error(cached, check(comfy, "wan", steps=8)) > 30 * BOUND


@pytest.mark.parametrize("kind", ["fp8", "int8_convrot", "gguf"])
def test_quantised_files_give_what_their_values_do(comfy, kind):
    source = checkpoint(comfy, "wan")
    plain, packed = {name: x.float() for name, x in load_file(source).items()}, {}
    matrices = [name for name, x in plain.items() if name.startswith("blocks.") and x.ndim == 2]
    file = source.with_name("packed.gguf" if kind == "gguf" else f"{kind}.safetensors")
    if kind == "gguf":
        writer, q8 = gguf.GGUFWriter(file, "wan"), gguf.GGMLQuantizationType.Q8_0
        for name, x in plain.items():
            data = gguf.quantize(x.numpy(), q8) if name in matrices else x.numpy()
            writer.add_tensor(name, data, raw_dtype=q8 if name in matrices else None)
            plain[name] = torch.tensor(gguf.dequantize(data, q8)) if name in matrices else x
        writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    else:
        from comfyui import quantized  # Its library is slow to import.

        for name in matrices:
            tensors, plain[name] = quantized(name.removesuffix(".weight"), plain[name], kind)
            packed |= tensors
        save_file({f"model.diffusion_model.{name}": x for name, x in (plain | packed).items()}, file)
    files = {"file": file, "plain": source.with_name(f"{kind}_values.safetensors")}
    save_file(plain, files["plain"])
    lora, dora = lora_for(comfy, source), lora_for(comfy, source, "dora")
    check(comfy, "wan", lambda model: with_lora(model, lora), **files)
    if kind == "int8_convrot":
        with pytest.raises(GraphError, match="a DoRA .* needs the values"):
            comfy.latents(sampler("wan", with_lora(ours(file), dora)))
    else:
        check(comfy, "wan", lambda model: with_lora(model, dora), **files)


def test_a_file_with_diffusers_names(comfy):
    torch.manual_seed(0)
    path = comfy.folder / "models/diffusion_models/diffusers.safetensors"
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2}
    save_file(diffusers.FluxTransformer2DModel(**sizes, guidance_embeds=True).state_dict(), path)
    lora = lora_for(comfy, checkpoint(comfy, "flux"))
    check(comfy, "flux", lambda model: with_lora(model, lora), plain=path)


def test_a_family_that_comfyui_predates_is_named(comfy):
    if "Flux2" in comfy.get("/upslope_supported_models").json():
        pytest.skip("this ComfyUI knows FLUX.2")
    path = comfy.folder / "models/diffusion_models/later.safetensors"
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1, "joint_attention_dim": 8}
    save_file(diffusers.Flux2Transformer2DModel(**sizes, guidance_embeds=False).state_dict(), path)
    with pytest.raises(GraphError, match="FLUX.2 klein, which this ComfyUI does not know yet"):
        comfy.latents(sampler("flux", ours(path)))


def test_each_conditioning_is_bound_once_and_has_its_own_step_cache(comfy):
    path = checkpoint(comfy, "wan")
    inputs = {"steps": 30, "negative": conditioning("wan", 1, unused=True)}  # Both prompts have the same values.
    exact = comfy.latents(sampler("wan", ours(path), **inputs))
    assert comfy.state().items() >= {"binds": 2, "passes": 60, "bindings": 0}.items()
    fast = comfy.latents(sampler("wan", ours(path, preset="fast"), **inputs))
    # Each prompt computes the first 6 steps, and half of the other 24.
    assert comfy.state().items() >= {"binds": 4, "passes": 2 * (6 + 12), "bindings": 0}.items()
    assert 0 < error(fast, exact) < 0.1


@pytest.mark.parametrize("choice", [{"quantize": "int8"}, {"dtype": "bf16", "device": "cpu"}], ids=["int8", "bf16"])
def test_fewer_bits_take_less_memory(comfy, choice):
    path = checkpoint(comfy, "wan")
    exact, size = comfy.latents(sampler("wan", ours(path))), comfy.state()["size"]
    assert BOUND < error(comfy.latents(sampler("wan", ours(path, **choice))), exact) < 0.05
    assert comfy.state()["size"] < 0.8 * size


@pytest.mark.parametrize("device", ["cpu", "npu:0"])
def test_blocks_stream_and_free_frees(comfy, device):
    path = checkpoint(comfy, "flux_schnell")
    model = with_lora(ours(path), lora_for(comfy, path, part="attn"))
    comfy.set_machine(device=device)
    idle = comfy.state(device)["pool"]
    wanted, whole = comfy.latents(sampler("flux", model)), comfy.state(device)
    assert whole["loaded"] == whole["size"] and whole["pool"] > idle

    comfy.free()
    assert comfy.state(device) == whole
    comfy.free(unload_models=True)
    assert comfy.state(device)["models"] == 0 and comfy.state(device)["pool"] <= idle

    # `turn` keeps ComfyUI from skipping the sampler as cached.
    comfy.set_machine(device=device, room=whole["size"] // 2)
    found, part = comfy.latents(sampler("flux", model, positive=conditioning("flux", turn=1))), comfy.state(device)
    assert 0 < part["loaded"] == part["bytes"] <= whole["size"] // 2 and error(found, wanted) < 1e-5
    comfy.set_machine(device=device)
    comfy.latents(sampler("flux", model, positive=conditioning("flux", turn=2)))
    assert comfy.state(device)["bytes"] == whole["bytes"]

    comfy.run(helper("make_room"))
    assert comfy.state(device)["loaded"] == 0 and comfy.state(device)["pool"] <= idle
    assert error(comfy.latents(sampler("flux", model, positive=conditioning("flux", turn=3))), wanted) < 1e-5

    comfy.free(free_memory=True)
    assert comfy.state(device)["models"] == 0 and comfy.state(device)["pool"] <= idle


def test_what_cannot_be_honoured_is_named(comfy):
    path, ti2v = checkpoint(comfy, "flux"), checkpoint(comfy, "wan_ti2v")
    model, stock, lora = ours(path), theirs(path, "flux"), lora_for(comfy, path)
    broken = path.with_name("text.gguf")
    broken.write_text("This is no model.")
    controlled = {"conditioning": conditioning("flux"), "control_net": helper("constant_controlnet"), "strength": 1.0}
    controlled["image"] = node("EmptyImage", width=8, height=8, batch_size=1, color=0)
    skipping = {"double_layers": "0", "single_layers": "0", "scale": 3.0, "rescaling_scale": 0.0}
    skipping |= {"model": model, "start_percent": 0.0, "end_percent": 1.0}
    hooks = node("CreateHookLoraModelOnly", lora_name=lora, strength_model=1.0)
    hooked = node("ConditioningSetProperties", cond_NEW=conditioning("flux"), hooks=hooks, strength=1.0)
    hooked["inputs"]["set_cond_area"] = "default"
    masked = conditioning("flux", attention_mask=drawn(1, 8, 8), attention_mask_img_shape=[1, 1])
    misplaced = conditioning("flux", reference_latents=[drawn(1, 16, 4, 4)], reference_latents_method="uxo")
    misfits = [adapter("diffusion_model.double_blocks.0.img_attn.proj", 256, 64, kind) for kind in ("lora", "lokr")]
    two_frames = sampler("wan_ti2v", ours(ti2v))
    two_frames["inputs"]["latent_image"] = helper("random_latent", shape=[1, 48, 3, 4, 6], kept_frames=2)
    two_references = conditioning("flux", reference_latents=[drawn(1, 16, 4, 4)] * 2)
    two_controls = conditioning("wan_vace", **{name: 2 * values for name, values in VACE.items()})
    longer = conditioning("wan", time_dim_concat=drawn(1, 16, 1, 4, 6))
    for named, graph in [
        ("a ControlNet", sampler("flux", model, positive=node("ControlNetApply", **controlled))),
        ("skips blocks", sampler("flux", node("SkipLayerGuidanceDiT", **skipping))),
        ("an attention mask", sampler("flux", model, positive=masked)),
        ("method uxo", sampler("flux", model, positive=misplaced)),
        ("a hook's LoRA", sampler("flux", model, positive=hooked)),
        ("model merging", sampler("flux", node("ModelMergeSimple", model1=model, model2=stock, ratio=0.5))),
        ("model merging", sampler("flux", node("ModelMergeSimple", model1=stock, model2=model, ratio=0.5))),
        ("manual_cast_dtype", sampler("flux", node("ModelComputeDtype", model=model, dtype="bf16"))),
        *[("img_attn.proj", sampler("flux", with_lora(model, lora_file(comfy, tensors)))) for tensors in misfits],
        ("time_dim_concat", sampler("wan", ours(checkpoint(comfy, "wan")), positive=longer)),
        ("needs guidance", sampler("flux", model, positive=conditioning("flux", guidance=None))),
        ("Kontext takes one", sampler("flux", model, positive=two_references)),
        ("more than one WanVace", sampler("wan_vace", ours(checkpoint(comfy, "wan_vace")), positive=two_controls)),
        ("clip_vision_output", sampler("wan22_i2v", ours(checkpoint(comfy, "wan_i2v")))),
        ("its whole first frame", two_frames),
        ("text.gguf", sampler("flux", ours(broken))),
    ]:
        with pytest.raises(GraphError, match=named):
            comfy.latents(graph)
    with pytest.raises(GraphError, match="saves the model"):
        comfy.run(node("ModelSave", model=model, filename_prefix="saved"))
    check(comfy, "flux")


WORKFLOWS = sorted((ROOT / "comfyui/example_workflows").glob("*.json"))


@pytest.mark.parametrize("path", WORKFLOWS, ids=lambda path: path.stem)
def test_an_example_is_offered_and_fits_the_servers_nodes(server, path):
    assert path.stem in server.get("/workflow_templates").json()["upslope"]
    known, workflow = server.get("/object_info").json(), json.loads(path.read_text())
    nodes, links = {node["id"]: node for node in workflow["nodes"]}, {link[0]: link for link in workflow["links"]}
    for own in nodes.values():
        info = known[own["type"]]
        assert [output["type"] for output in own["outputs"]] == info["output"] or info["output_node"]
        sockets, values = {socket["name"]: socket for socket in own["inputs"]}, list(own["widgets_values"])
        required = info["input"]["required"]
        for name, (kind, *rest) in (required | info["input"].get("optional", {})).items():
            options = rest[0] if rest else {}
            choices = kind if isinstance(kind, list) else options.get("options")
            if choices is not None:
                value = values.pop(0)
                assert value in choices or value.endswith((".safetensors", ".png")), name  # Users bring the files.
            elif kind in ("INT", "FLOAT"):
                assert options["min"] <= values.pop(0) <= options["max"], name
                assert not options.get("control_after_generate") or values.pop(0) in ("fixed", "randomize")
            elif kind in ("STRING", "BOOLEAN"):
                assert isinstance(values.pop(0), str if kind == "STRING" else bool), name
            elif name in required or name in sockets:
                socket = sockets.pop(name)
                link, source, output, target, slot, carried = links[socket["link"]]
                assert nodes[target]["inputs"][slot] is socket and link in nodes[source]["outputs"][output]["links"]
                assert nodes[source]["outputs"][output]["type"] == socket["type"] == carried == kind
        assert not values and not sockets, own["type"]
    assert "UpslopeLoader" in {node["type"] for node in nodes.values()}
