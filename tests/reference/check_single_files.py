"""Wan-1.3B and FLUX.1-dev at their real sizes, on random weights, as the single files that ComfyUI's users download.

Each quantised file runs with a LoRA, from one command to an MP4 or a PNG. Against diffusers in fp32 on the dequantised
weights, the result may be off by twice as much as diffusers' own in bf16. It needs a card of 80 GB, and 25 GB of disk.
"""

import argparse
import gc
import re
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))  # bench's common.py must hide the one in this folder.

import comfyui
import gguf
import make_layouts as layouts
import numpy as np
import pipelines
import real_models
import torch
from accuracy_gpu import job_for, theirs
from diffusers.quantizers.gguf import utils as gguf_utils
from make_formats import finish
from PIL import Image
from safetensors.torch import load_file, save_file

Type = gguf.GGMLQuantizationType
IN_BLOCKS = r"blocks?\.\d+\..*weight$"


def tensors_of(module, table):
    """Yields each tensor in another layout, with a function that puts new values for it back into the module."""
    state = dict(module.named_parameters())
    for name, (how, *pieces) in layouts.recipe(state, table).items():

        def put_back(values, how=how, pieces=pieces):
            values = values.roll(len(values) // 2, 0) if how == "swapped" else values
            for piece, rows in zip(pieces, values.split([len(state[piece]) for piece in pieces]), strict=True):
                state[piece].data = rows.reshape(state[piece].shape).clone()

        yield name, layouts.stored(state, how, *pieces).detach().contiguous(), put_back


def is_quantised(name, tensor):
    return tensor.ndim == 2 and tensor.shape[1] % 256 == 0 and re.search(IN_BLOCKS, name)


def write_safetensors(module, table, kind, path, prefix=""):
    stored = {}
    for name, tensor, put_back in tensors_of(module, table):
        tensors = {name: tensor}
        if kind and is_quantised(name, tensor):
            tensors, values = comfyui.quantized(name.removesuffix(".weight"), tensor.float(), kind)
            put_back(values)
        stored |= {prefix + key: x.cpu() for key, x in tensors.items()}
    save_file(stored, path)
    return path


def random_blocks(like, kind):
    """The gguf package would take minutes to quantise FLUX. These blocks' values have the deviation of `like`'s."""
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = torch.randint(0, 256, (like.numel() // values, size), dtype=torch.uint8, device=like.device)
    steps = like.float().std() / 4.6 * (0.5 + torch.rand(len(blocks), 1, device=like.device))
    factors = torch.cat([steps, -7.5 * steps], 1) if kind == Type.Q4_1 else steps * torch.randn_like(steps).sign()
    blocks[:, : size - 16] = factors.half().view(torch.uint8)
    return blocks, gguf_utils.dequantize_functions[kind](blocks, values, size, torch.float32).reshape(like.shape)


def write_gguf(module, table, architecture, path):
    """Writes a GGUF file with the mix of types that city96's Q4_0 files have."""
    writer = gguf.GGUFWriter(path, architecture)
    for name, tensor, put_back in tensors_of(module, table):
        if not is_quantised(name, tensor):
            writer.add_tensor(name, tensor.float().cpu().numpy())
            continue
        kind = Type.Q4_1 if re.search(r"(ffn|mlp)\.2", name) else Type.Q4_0
        blocks, values = random_blocks(tensor, kind)
        put_back(values)
        writer.add_tensor(name, blocks.reshape(len(tensor), -1).cpu().numpy(), raw_dtype=kind)
    finish(writer)
    return path


def write_lora(module, table, path, rank=16):
    """Writes a LoRA in kohya's names, on every layer of the blocks' attention and feed-forward."""
    lora = {}
    for name, tensor, _ in tensors_of(module, table):
        if not is_quantised(name, tensor) or "mod" in name:
            continue
        key = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
        lora[f"{key}.lora_down.weight"] = (torch.randn(rank, tensor.shape[1]) / tensor.shape[1] ** 0.5).bfloat16()
        lora[f"{key}.lora_up.weight"] = (torch.randn(len(tensor), rank) / 4).bfloat16()
        lora[f"{key}.alpha"] = torch.tensor(rank / 2)
    save_file(lora, path)
    return path


def write_other_parts(pipeline, is_wan, folder):
    """Writes the VAE, the text encoders and the tokenizers, and returns their flags. T5 is in scaled fp8."""
    t5 = "text_encoder" if is_wan else "text_encoder_2"
    vae = layouts.wan_vae(2) if is_wan else layouts.IMAGE_VAE
    flags = {}
    for suffix in [""] if is_wan else ["", "_2"]:
        tokenizer, encoder = (getattr(pipeline, part + suffix) for part in ("tokenizer", "text_encoder"))
        encoder.resize_token_embeddings(len(tokenizer))  # The tests' tokenizers are small.
        tokenizer.save_pretrained(flags.setdefault("tokenizer" + suffix, folder / f"tokenizer{suffix}"))
    flags |= {
        "vae": write_safetensors(pipeline.vae, vae, None, folder / "vae.safetensors"),
        t5: write_safetensors(getattr(pipeline, t5), {}, "fp8", folder / "t5xxl_fp8_e4m3fn_scaled.safetensors"),
    }
    if not is_wan:
        clip = {"^(?!text_model)": "text_model."}
        flags["text_encoder"] = write_safetensors(pipeline.text_encoder, clip, None, folder / "clip_l.safetensors")
    return flags


def error(found, exact):
    return float((found - exact).norm() / exact.norm())


def generate(program, device, **flags):
    words = [word for name, value in flags.items() for word in (f"--{name}", str(value))]
    done = subprocess.run([program, "generate", "--device", device, *words], capture_output=True, text=True)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    return done.stderr


def check(program, device, name, folder):
    is_wan, job = name.startswith("wan"), job_for(name)
    table = layouts.WAN_TRANSFORMER if is_wan else layouts.FLUX
    pipeline = pipelines.prepared(real_models.make(name))
    if is_wan:
        # This is the published shift.
        pipeline.scheduler = pipeline.scheduler.from_config(pipeline.scheduler.config, flow_shift=3.0)
    parts = write_other_parts(pipeline, is_wan, folder)
    t5 = pipeline.text_encoder if is_wan else pipeline.text_encoder_2
    t5_values = {key: x.data.cpu() for key, x in t5.named_parameters()}
    lora = write_lora(pipeline.transformer, table, folder / "lora.safetensors")
    for kind in ("fp8", "int8_convrot", "gguf"):
        if kind == "gguf":
            model = write_gguf(pipeline.transformer, table, name.split("-")[0], folder / "model-Q4_0.gguf")
        else:
            path = folder / f"model_{kind}.safetensors"
            model = write_safetensors(pipeline.transformer, table, kind, path, "model.diffusion_model." * is_wan)
        for key, x in t5.named_parameters():  # The last run in bf16 has rounded T5's weights.
            x.data = t5_values[key].to(x.device)
        plain = theirs(pipeline, job, torch.float32)
        pipeline.load_lora_weights(lora.parent, weight_name=lora.name)
        exact, rough = (theirs(pipeline, job, dtype) for dtype in (torch.float32, torch.bfloat16))
        pipeline.unload_lora_weights()
        gc.collect()
        torch.cuda.empty_cache()

        result, values = folder / ("result.mp4" if is_wan else "result.png"), folder / "result.safetensors"
        said = generate(program, device, model=model, lora=lora, dtype="bf16", output=result, **parts, **job)
        generate(program, device, settings_from=result, output=values)
        ours = load_file(values)["video"]
        if not is_wan:
            assert np.abs(np.asarray(Image.open(result)) - 255 * ours[0, 0].numpy()).max() <= 0.501
        last_line = said.splitlines()[-1].replace(f"{folder}/", "")
        print(
            f"{name}, {kind}: error {error(ours, exact):.2e}; diffusers in bf16 {error(rough, exact):.2e};",
            f"without the LoRA {error(plain, exact):.2e}. {last_line}",
            flush=True,
        )
        assert error(ours, exact) <= 2 * error(rough, exact) and error(ours, exact) < error(plain, exact) / 2
        model.unlink()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("models", nargs="*", default=["wan-1.3b", "flux-dev"])
    parser.add_argument("--device", default="cuda")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            check(args.program, args.device, name, Path(folder))


if __name__ == "__main__":
    main()
