"""Writes a LoRA in each dialect for the tiny models, and what diffusers adds to each weight when it fuses that file.

Of a matrix's change only the product with cos(0, 1, 2...) is stored.
"""

import argparse
import json
import re
from pathlib import Path
from unittest import mock

import diffusers
import torch
from diffusers.loaders import lora_conversion_utils, lora_pipeline
from make_layouts import state_of, with_sizes
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import CLIPTextModelWithProjection

STRENGTH = 0.75
RANK = 2


def load(model):
    index = json.loads((model / "model_index.json").read_text())
    absent = {part: None for part, kind in index.items() if kind == [None, None]}
    return diffusers.DiffusionPipeline.from_pretrained(model, dtype=torch.float32, **absent)


def matrices(model, part, recipe=None, only=""):
    """Each linear layer's rows and columns, by its name in the recipe's layout."""
    state = state_of(model / part)
    shapes = {}
    for name, (_, *pieces) in (recipe or {name: ["", name] for name in state}).items():
        if pieces[0] in state and state[pieces[0]].dim() == 2 and re.search(only, name):
            shapes[name.removesuffix(".weight")] = sum(len(state[p]) for p in pieces), state[pieces[0]].shape[1]
    return shapes


def factors(shapes, rename, down="lora_down", up="lora_up", alpha=True):
    lora = {}
    for i, (name, (rows, columns)) in enumerate(shapes.items()):
        lora[f"{rename(name)}.{down}.weight"] = torch.randn(RANK, columns).bfloat16().float() / 4
        lora[f"{rename(name)}.{up}.weight"] = torch.randn(rows, RANK).bfloat16().float() / 4
        if alpha:
            lora[f"{rename(name)}.alpha"] = torch.tensor(1 + i % 3)
    return lora


def kohya(prefix):
    return lambda name: prefix + name.replace(".", "_")


def xlabs(name):
    name = re.sub(r"(img|txt)_attn\.(.*)", lambda m: f"processor.{m[2]}_lora{1 if m[1] == 'img' else 2}", name)
    return name.replace("linear1", "processor.qkv_lora").replace("linear2", "processor.proj_lora")


def save_with_peft(model, path):
    pipeline = load(model)
    configs = {
        "transformer": LoraConfig(
            r=RANK,
            lora_alpha=5,
            target_modules=["to_q", "to_out.0", "proj_mlp", "norm_out.linear"],
            rank_pattern={"proj_mlp": 3},
            alpha_pattern={"to_out.0": 1, r"single_transformer_blocks\.[01]\.proj_mlp": 7},
            init_lora_weights=False,
        ),
        "text_encoder": LoraConfig(
            r=4, lora_alpha=3, use_rslora=True, target_modules=["k_proj", "fc1"], init_lora_weights=False
        ),
    }
    saved = {}
    for part, config in configs.items():
        getattr(pipeline, part).add_adapter(config)
        saved[f"{part}_lora_layers"] = get_peft_model_state_dict(getattr(pipeline, part))
        saved[f"{part}_lora_adapter_metadata"] = config.to_dict()
    pipeline.save_lora_weights(path.parent, weight_name=path.name, **saved)


def changes(model, path):
    pipeline = load(model)
    # Of transformers 5's CLIP classes, only this one has the names that these LoRAs use.
    if path.stem in ("kohya", "onetrainer"):
        pipeline.text_encoder = CLIPTextModelWithProjection(pipeline.text_encoder.config)
    parts = {part: getattr(pipeline, part) for part in ("transformer", "text_encoder")}
    before = {part: {k: v.clone() for k, v in module.state_dict().items()} for part, module in parts.items()}
    pipeline.load_lora_weights(path.parent, weight_name=path.name)
    pipeline.fuse_lora([part for part in parts if part in pipeline._lora_loadable_modules], lora_scale=STRENGTH)
    pipeline.unload_lora_weights()
    found = {}
    for part, module in parts.items():
        for name, after in module.state_dict().items():
            change = (after.double() - before[part][name].double()).reshape(len(after), -1)
            if part == "text_encoder" and name.startswith("encoder."):
                name = "text_model." + name
            if change.any():
                found[f"{path.stem}/{part}/{name}"] = (change @ torch.arange(change.shape[1]).double().cos()).float()
    assert found, path
    return found


def picture_model_loras(data, layouts):
    """What ai-toolkit, musubi-tuner and LightX2V write for a block of each model with a Qwen text encoder."""

    def block(model, layout, only=r"(blocks|^layers)\.1\."):
        return matrices(data / model, "transformer", layouts.get(layout), only)

    def ai_toolkit(shapes):
        return factors(shapes, "diffusion_model.{}".format, "lora_A", "lora_B", alpha=False)

    def musubi(shapes):
        return factors(shapes, kohya("lora_unet_"))

    files = {
        "z-image-ai-toolkit": ("z-image-odd", ai_toolkit(block("z-image-odd", None))),
        "z-image-musubi": ("z-image-odd", musubi(block("z-image-odd", "z_image"))),
        "klein-ai-toolkit": ("klein-odd", ai_toolkit(block("klein-odd", "flux2", r"blocks\.1\.|stream_modulation"))),
        "klein-musubi": ("klein-odd", musubi(block("klein-odd", "flux2"))),
        "qwen-image-musubi": ("qwen-image-odd", musubi(block("qwen-image-odd", None))),
        "qwen-image-lightning": ("qwen-image-odd", factors(block("qwen-image-odd", None, r"1\.(attn|..._mlp)"), str)),
        "qwen-image21-ai-toolkit": ("qwen-image21-odd", ai_toolkit(block("qwen-image21-odd", None))),
        "krea2-ai-toolkit": ("krea2-odd", ai_toolkit(block("krea2-odd", "krea2", r"^(?!.*s\.0\.).*weight"))),
    }
    return {dialect: (data / model, lora) for dialect, (model, lora) in files.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="which holds the tiny models and layouts.json")
    data = parser.parse_args().output
    folder = data / "loras"
    folder.mkdir(exist_ok=True)
    torch.manual_seed(1)
    torch.set_grad_enabled(False)
    layouts = json.loads((data / "layouts.json").read_text())
    flux, wan = data / "flux-odd", data / "wan-odd"

    clip = matrices(flux, "text_encoder", only=r"layers\.1\.")
    clip = {"text_model." + name.removeprefix("text_model."): shape for name, shape in clip.items()}
    # diffusers would swap the halves of both of the final modulation's factors, and not of up alone.
    bfl = matrices(flux, "transformer", layouts["flux"], r"blocks\.1\.|_in\.")
    width = bfl["img_in"][0]
    fused = matrices(flux, "transformer", layouts["flux"], r"1\.(..._attn|linear)")
    fused["single_blocks.1.linear1"] = 3 * width, width
    attention = matrices(flux, "transformer", only=r"blocks\.1\.attn\.")
    original = matrices(wan, "transformer", layouts["wan_transformer"], r"^blocks")
    comfy = factors(original, "diffusion_model.{}".format)
    comfy |= {f"diffusion_model.{name}.diff_b": torch.randn(rows) / 4 for name, (rows, _) in original.items()}
    files = {
        "kohya": (flux, factors(bfl, kohya("lora_unet_")) | factors(clip, kohya("lora_te1_"))),
        "onetrainer": (flux, factors(attention, kohya("lora_transformer_")) | factors(clip, kohya("lora_te1_"))),
        "xlabs": (flux, factors(fused, xlabs, "down", "up", alpha=False)),
        "comfyui": (wan, comfy),
        "musubi": (wan, factors(original, kohya("lora_unet_"))),
    }

    save_with_peft(flux, folder / "peft.safetensors")
    results = changes(flux, folder / "peft.safetensors")
    files |= picture_model_loras(data, layouts)
    name = "_convert_kohya_flux_lora_to_diffusers"
    convert = with_sizes(getattr(lora_conversion_utils, name), {3072: width, 12288: 4 * width})

    def with_prefixes(lora):
        """The converter gives the embedders no prefix, and the loader would then pass over them."""
        parts = ("transformer.", "text_encoder.")
        return {key if key.startswith(parts) else f"transformer.{key}": value for key, value in convert(lora).items()}

    with mock.patch.object(lora_pipeline, name, with_prefixes):
        for dialect, (model, lora) in files.items():
            save_file(lora, folder / f"{dialect}.safetensors")
            results |= changes(model, folder / f"{dialect}.safetensors")
    save_file(results, data / "loras.safetensors")


if __name__ == "__main__":
    main()
