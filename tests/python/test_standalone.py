"""upslope.standalone, as a program with its own sampler uses it. test_accelerate.py holds it to diffusers."""

import json
import shutil

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from support import DATA, error

import upslope
from upslope.standalone import Compare, Lora, Transformer, Update

FOLDER = DATA / "flux-odd/transformer"
FILE = FOLDER / "diffusion_pytorch_model.safetensors"
CONFIG = json.loads((FOLDER / "config.json").read_text())
FP32 = {"dtype": torch.float32}
SCHEDULE = [1000.0, 900.0, 750.0, 600.0, 400.0, 200.0]


def inputs_for(model, place="cpu", batch=2):
    random = torch.Generator().manual_seed(0)
    shapes = {
        "latents": (batch, model.in_channels, 4, 6),
        "text": (batch, 5, CONFIG["joint_attention_dim"]),
        "pooled": (batch, CONFIG["pooled_projection_dim"]),
    }
    return {name: torch.randn(shape, generator=random).to(place) for name, shape in shapes.items()} | {"guidance": 3.0}


def from_tensors(weights=None, **options):
    return Transformer.from_tensors(CONFIG, weights or load_file(FILE), **FP32, **options)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def test_files_give_what_tensors_do(tmp_path):
    model = from_tensors()
    inputs = inputs_for(model)
    wanted = model(timestep=500, **inputs)
    other = shutil.copy(FILE, tmp_path / "other.safetensors")
    writer = gguf.GGUFWriter(tmp_path / "flux.gguf", "flux")
    for name, x in load_file(FILE).items():
        writer.add_tensor(name, x.float().numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    for paths in ([FOLDER.parent], [FOLDER.parent, other], [FOLDER.parent, tmp_path / "flux.gguf"], [FILE]):
        assert error(Transformer.from_file(*paths, **FP32)(timestep=500, **inputs), wanted) < 1e-6

    weights = load_file(FILE)
    packed = {
        name: x.to(torch.float8_e4m3fn) if "attn.to_" in name and x.ndim == 2 else x for name, x in weights.items()
    }
    save_file(packed, other)
    wanted = from_tensors({name: x.float() for name, x in packed.items()})(timestep=500, **inputs)
    assert error(Transformer.from_file(FOLDER.parent, other, **FP32)(timestep=500, **inputs), wanted) < 1e-5
    assert Transformer.from_file(DATA / "wan-a14b-odd", component="transformer_2").family == "Wan"
    with pytest.raises(ValueError, match="does not exist"):
        Transformer.from_file(tmp_path / "absent.gguf")


def test_a_schedule_changes_no_result_in_any_order(device):
    model = from_tensors()
    inputs = inputs_for(model, device)
    for timestep in (*SCHEDULE[:4], 600.0, 555.0, 200.0, 900.0, 750.0):
        found = model(timestep=timestep, schedule=SCHEDULE, **inputs)
        assert error(found, model(timestep=timestep, **inputs)) < 1e-5


def test_a_step_cache_follows_new_tensors_and_a_sampler_that_calls_twice_or_starts_again():
    model, exact = from_tensors(computed_share=0.5, cache_order=1), from_tensors()
    for _ in range(2):
        before = model.computed_passes
        for timestep in SCHEDULE:
            with torch.inference_mode():
                inputs = inputs_for(model, batch=1)
                first, second = (model(timestep=timestep, schedule=SCHEDULE, **inputs) for _ in range(2))
            assert first.isfinite().all() and error(second, exact(timestep=timestep, **inputs)) < 1e-5
        assert model.computed_passes - before == 3 + len(SCHEDULE)


def test_a_tensor_at_a_freed_address_is_another():
    model = from_tensors()
    inputs = inputs_for(model)
    text = inputs.pop("text")
    results = [model(timestep=500, compare=Compare.ADDRESSES, text=text * i, **inputs) for i in range(1, 5)]
    assert all(error(found, model(timestep=500, text=text * i, **inputs)) < 1e-6 for i, found in enumerate(results, 1))


def test_loras_take_any_layouts_names():
    weights, model = load_file(FILE), from_tensors()
    inputs = inputs_for(model)
    plain = model(timestep=500, **inputs)
    width = len(weights["x_embedder.bias"])
    up, down = torch.randn(3 * width, 2) / 4, torch.randn(2, width) / 4
    for part, delta in zip("qkv", (0.5 * 0.8 * up @ down).chunk(3), strict=True):
        name = f"transformer_blocks.0.attn.to_{part}.weight"
        weights[name] = weights[name].float() + delta
    model.set_loras([Lora({"double_blocks.0.img_attn.qkv.weight": Update(up, down, 0.5)}, 0.8)])
    with pytest.raises(ValueError, match="nowhere.weight.* names no layer"):
        model.set_loras([Lora({"nowhere.weight": Update(up, down)})])
    assert error(model(timestep=500, **inputs), from_tensors(weights)(timestep=500, **inputs)) < 1e-5
    model.set_loras([])
    assert error(model(timestep=500, **inputs), plain) < 1e-6


def test_unloading_frees_the_device_and_loading_may_stream(device_name, device):
    name = "cpu" if device_name == "cpu" else f"{device_name}:0"
    model = from_tensors()
    inputs = inputs_for(model, device)
    wanted = model(timestep=500, **inputs)
    held = upslope._core.pool_bytes(name)
    assert model.loaded_bytes == pytest.approx(model.planned_bytes, rel=0.01) or device_name == "cpu"
    model.unload()
    assert model.loaded_bytes == 0 and upslope._core.pool_bytes(name) < held
    model.load(device, resident_share=0)
    assert 0 < model.loaded_bytes < model.planned_bytes
    assert error(model(timestep=500, **inputs), wanted) < 1e-5


def test_bad_input_is_named():
    model = from_tensors()
    inputs = inputs_for(model)
    for named, more in {
        "multiples of 2": {"latents": inputs["latents"][..., :5]},
        "this transformer takes": {"latents": inputs["latents"][:, 1:]},
        "text has a batch of 3": {"text": inputs["text"][[0, 0, 0]]},
        "3 timesteps": {"timestep": [1, 2, 3]},
        "the timestep is nan": {"timestep": float("nan")},
    }.items():
        with pytest.raises(ValueError, match=named):
            model(**{"timestep": 500} | inputs | more)
    with pytest.raises(TypeError, match="control"):
        model(timestep=500, control=inputs["text"], **inputs)
    with pytest.raises(ValueError, match="use_teacache"):
        from_tensors(use_teacache=True)
