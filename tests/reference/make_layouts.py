"""Writes layouts.json: for each other layout, which of diffusers' tensors make up each of its own.

The tests build their files from it and the tiny models. Where diffusers has a converter, it must give the model back.
"""

import argparse
import inspect
import json
import re
from pathlib import Path

import diffusers
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import load_file

SHAPES = Path(__file__).parents[2] / "models/wan-shapes"
QKV = ("to_q", "to_k", "to_v")
ADDED_QKV = ("add_q_proj", "add_k_proj", "add_v_proj")

# Each table's substitutions are made in turn. A name that ends in !HOW is stored in another form, which `stored` gives.
WAN_TRANSFORMER = {
    r"attn1\.": "self_attn.",
    r"attn2\.": "cross_attn.",
    r"to_out\.0": "o",
    r"to_([qkv])": r"\1",
    r"add_([kv])_proj": r"\1_img",
    "norm_added_k": "norm_k_img",
    r"(blocks\.\d+)\.norm2": r"\1.norm3",
    r"ffn\.net\.(\d)(\.proj)?": r"ffn.\1",
    "^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
    "^proj_out": "head.head",
    r"\.proj_in": ".before_proj",
    r"\.proj_out": ".after_proj",
    r"condition_embedder\.(time|text)_embedder\.linear_(\d)": lambda m: f"{m[1]}_embedding.{2 * int(m[2]) - 2}",
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.image_embedder.norm1": "img_emb.proj.0",
    "condition_embedder.image_embedder.ff.net.0.proj": "img_emb.proj.1",
    "condition_embedder.image_embedder.ff.net.2": "img_emb.proj.3",
    "condition_embedder.image_embedder.norm2": "img_emb.proj.4",
    "condition_embedder.image_embedder.pos_embed": "img_emb.emb_pos",
}


def wan_vae(blocks):
    return {
        r"\.norm1": ".residual.0",
        r"\.conv1": ".residual.2",
        r"\.norm2": ".residual.3",
        r"\.conv2": ".residual.6",
        "conv_shortcut": "shortcut",
        "conv_in": "conv1",
        "^quant_conv": "conv1",
        "^post_quant_conv": "conv2",
        "norm_out": "head.0",
        "conv_out": "head.2",
        r"mid_block\.resnets\.(\d)": lambda m: f"middle.{2 * int(m[1])}",
        "mid_block.attentions.0": "middle.1",
        "down_blocks": "downsamples",
        r"up_blocks\.(\d)\.resnets\.(\d)": lambda m: f"upsamples.{int(m[1]) * (blocks + 2) + int(m[2])}",
        r"up_blocks\.(\d)\.upsamplers\.0": lambda m: f"upsamples.{int(m[1]) * (blocks + 2) + blocks + 1}",
    }


def wan2_2_vae(blocks):
    return {
        r"(up|down)_blocks\.(\d)\.resnets": r"\1samples.\2.\1samples",
        r"down_blocks\.(\d)\.downsampler": rf"downsamples.\1.downsamples.{blocks}",
        r"up_blocks\.(\d)\.upsampler": rf"upsamples.\1.upsamples.{blocks + 1}",
    } | wan_vae(blocks)


WAN_T5 = {
    "^shared": "token_embedding",
    "encoder.final_layer_norm": "norm",
    "encoder.block": "blocks",
    r"layer\.(\d)\.layer_norm": lambda m: f"norm{int(m[1]) + 1}",
    "layer.0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
    "layer.0.SelfAttention": "attn",
    "layer.1.DenseReluDense": "ffn",
    "wi_0": "gate.0",
    "wi_1": "fc1",
    r"\.wo": ".fc2",
}
WAN_CLIP = {
    "visual_projection.weight": "visual.head!transposed",
    "vision_model": "visual",
    "embeddings.class_embedding": "cls_embedding!three_axes",
    "embeddings.position_embedding.weight": "pos_embedding!three_axes",
    r"embeddings\.": "",
    "pre_layrnorm": "pre_norm",
    "post_layernorm": "post_norm",
    "encoder.layers": "transformer",
    "layer_norm": "norm",
    "self_attn.[qkv]_proj": "attn.to_qkv",
    "self_attn.out_proj": "attn.proj",
    r"mlp\.fc(\d)": lambda m: f"mlp.{2 * int(m[1]) - 2}",
}
FINAL_LAYER = {"^proj_out": "final_layer.linear", r"^norm_out\.linear(.*)": r"final_layer.adaLN_modulation.1\1!swapped"}
FLUX = FINAL_LAYER | {
    "x_embedder": "img_in",
    "context_embedder": "txt_in",
    "time_text_embed.timestep_embedder": "time_in",
    "time_text_embed.text_embedder": "vector_in",
    "time_text_embed.guidance_embedder": "guidance_in",
    "linear_1": "in_layer",
    "linear_2": "out_layer",
    r"norm_(added_)?([qk])\.weight": lambda m: f"{m[1] or ''}norm.{'query' if m[2] == 'q' else 'key'}_norm.scale",
    r"single_transformer_blocks\.(\d+)\.(attn\.to_[qkv]|proj_mlp)": r"single_blocks.\1.linear1",
    r"single_transformer_blocks\.(\d+)\.proj_out": r"single_blocks.\1.linear2",
    r"single_transformer_blocks\.(\d+)\.norm\.linear": r"single_blocks.\1.modulation.lin",
    r"single_transformer_blocks\.(\d+)\.attn": r"single_blocks.\1",
    "transformer_blocks": "double_blocks",
    r"\.attn\.add_[qkv]_proj": ".txt_attn.qkv",
    r"\.attn\.to_add_out": ".txt_attn.proj",
    r"\.attn\.added_": ".txt_attn.",
    r"\.attn\.to_[qkv]": ".img_attn.qkv",
    r"\.attn\.to_out\.0": ".img_attn.proj",
    r"\.attn\.": ".img_attn.",
    "norm1_context.linear": "txt_mod.lin",
    "norm1.linear": "img_mod.lin",
    r"ff_context\.net\.(\d)(\.proj)?": r"txt_mlp.\1",
    r"ff\.net\.(\d)(\.proj)?": r"img_mlp.\1",
}
SD3 = FINAL_LAYER | {
    "pos_embed.pos_embed": "pos_embed",
    "pos_embed.proj": "x_embedder.proj",
    "time_text_embed.timestep_embedder": "t_embedder",
    "time_text_embed.text_embedder": "y_embedder",
    r"linear_(\d)": lambda m: f"mlp.{2 * int(m[1]) - 2}",
    r"(blocks\.2\.norm1_context.*)": r"\1!swapped",  # Block 2 is the tiny models' last.
    r"transformer_blocks\.(\d)\.(.*(?:context|add).*)": r"joint_blocks.\1.context_block.\2",
    r"transformer_blocks\.(\d)": r"joint_blocks.\1.x_block",
    r"norm1(_context)?\.linear": "adaLN_modulation.1",
    r"ff(_context)?\.net\.0\.proj": "mlp.fc1",
    r"ff(_context)?\.net\.2": "mlp.fc2",
    r"to_out\.0|to_add_out": "proj",
    r"to_[qkv]|add_[qkv]_proj": "qkv",
    r"norm_(?:added_)?([qk])": r"ln_\1",
}
FLUX2 = {
    "time_guidance_embed": "time_text_embed",
    r"(stream_modulation\w*)\.linear": r"\1.lin",
    r"attn\.to_qkv_mlp_proj": "proj_mlp",
    r"(single_transformer_blocks\.\d+)\.attn\.to_out": r"\1.proj_out",
    "linear_in": "net.0",
    "linear_out": "net.2",
} | FLUX
Z_IMAGE = {r"all_(\w+)\.2-1": r"\1", r"to_out\.0": "out", "to_[qkv]": "qkv", "norm_([qk])": r"\1_norm"}
QWEN_IMAGE21 = {r"img_mlp\.(gate_layer|proj)": "img_mlp.gate_up"}
KREA2 = {
    "img_in": "first",
    r"time_embed\.linear_(\d)": lambda m: f"tmlp.{2 * int(m[1]) - 2}",
    "time_mod_proj": "tproj.1",
    "txt_in.norm.weight": "txtmlp.0.scale",
    r"txt_in\.linear_(\d)": lambda m: f"txtmlp.{2 * int(m[1]) - 1}",
    "text_fusion": "txtfusion",
    "transformer_blocks": "blocks",
    "final_layer.scale_shift_table": "last.modulation.lin",
    "final_layer": "last",
    "scale_shift_table": "mod.lin!flat",
    r"to_out\.0": "wo",
    "to_gate": "gate",
    "to_([qkv])": r"w\1",
    "norm_([qk])": r"qknorm.\1norm",
    "norm1": "prenorm",
    "norm2": "postnorm",
    r"norm\.weight": "norm.scale",
    r"\.ff\.": ".mlp.",
}
IMAGE_VAE = {
    r"(attentions.*to_.*weight)": r"\1!four_axes",
    r"to_out\.0": "proj_out",
    r"to_([qkv])": r"\1",
    "group_norm": "norm",
    "mid_block.attentions.0": "mid.attn_1",
    r"mid_block\.resnets\.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
    "conv_norm_out": "norm_out",
    "conv_shortcut": "nin_shortcut",
    "down_blocks": "down",
    r"up_blocks\.(\d)": lambda m: f"up.{3 - int(m[1])}",
    "resnets": "block",
    r"(up|down)samplers\.0": r"\1sample",
}


def gguf_names(architecture):
    """Returns an architecture's substitutions, from the gguf package's own table."""
    import gguf

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture], 8)
    return {".+": lambda m: names.get_name(m[0], try_suffixes=[".weight", ".bias"])}


def gguf_qwen(folder):
    """Gives the recipes of a Qwen-VL's language model and of its mmproj file. What llama.cpp's converter splits, the
    patches' kernel and Qwen2.5-VL's QKV projection, stays whole here."""
    names = [name for name in state_of(folder) if "lm_head" not in name]
    own = {r"^(model\.)?language_model\.": "model.", r"^model\.visual": "visual"}
    layers = json.loads((folder / "config.json").read_text())["vision_config"].get("deepstack_visual_indexes")
    mergers = {
        r"visual\.deepstack_merger_list\.(\d)": lambda m: f"model.visual.deepstack_merger_list.{layers[int(m[1])]}",
        "merger.norm": "merger.ln_q",
        r"merger\.linear_fc(\d)": lambda m: f"merger.mlp.{2 * int(m[1]) - 2}",
    }
    text = recipe([name for name in names if "visual" not in name], own | gguf_names("QWEN3"))
    return text | recipe([name for name in names if "visual" in name], own | mergers | gguf_names("MMPROJ"))


def recipe(names, substitutions):
    """Maps each name in the other layout to [how it is stored, the diffusers names whose rows it stacks...]."""
    order = [*QKV, "proj_mlp", *ADDED_QKV, "q_proj", "k_proj", "v_proj", "gate_layer", "proj"]
    made = {}
    for name in sorted(names, key=lambda name: [part in name.split(".") for part in reversed(order)]):
        other = name
        for pattern, replacement in substitutions.items():
            other = re.sub(pattern, replacement, other)
        other, _, how = other.partition("!")
        made.setdefault(other, [how]).append(name)
    return dict(sorted(made.items()))


def stored(state, how, *names):
    tensor = torch.cat([state[name] for name in names])
    if how == "swapped":
        return tensor.roll(len(tensor) // 2, 0)
    if how == "four_axes":
        return tensor[..., None, None]
    if how == "flat":
        return tensor.flatten()
    return tensor


def with_sizes(function, sizes):
    """One of diffusers' converters, with other sizes than the real model's that are written into it."""
    source = inspect.getsource(function)
    for real, size in sizes.items():
        source = source.replace(str(real), str(size))
    scope = dict(function.__globals__)
    exec(source, scope)
    return scope[function.__name__]


def check(convert, state, substitutions):
    back = convert({name: stored(state, *entry) for name, entry in recipe(state, substitutions).items()})
    assert back.keys() == state.keys(), back.keys() ^ state.keys()
    assert all(torch.equal(back[name], state[name]) for name in state)


def state_of(*folders):
    return {k: v for folder in folders for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def check_with_diffusers(data):
    utils = single_file_utils
    for model in ("flux-odd", "flux-schnell-odd"):
        state = state_of(data / model / "transformer")
        width = len(state["x_embedder.weight"])
        check(with_sizes(utils.convert_flux_transformer_checkpoint_to_diffusers, {3072: width}), state, FLUX)
    for model in ("sd3-odd", "sd35-odd"):
        check(utils.convert_sd3_transformer_checkpoint_to_diffusers, state_of(data / model / "transformer"), SD3)
    for model, convert, table in (
        ("z-image-odd", utils.convert_z_image_transformer_checkpoint_to_diffusers, Z_IMAGE),
        ("klein-odd", utils.convert_flux2_transformer_checkpoint_to_diffusers, FLUX2),
        ("klein-distilled-odd", utils.convert_flux2_transformer_checkpoint_to_diffusers, FLUX2),
        ("qwen-image21-odd", utils.convert_qwen_image21_transformer_checkpoint_to_diffusers, QWEN_IMAGE21),
        ("krea2-odd", utils.convert_krea2_transformer_checkpoint_to_diffusers, KREA2),
    ):
        check(convert, state_of(data / model / "transformer"), table)
    config = json.loads((data / "flux-odd/vae/config.json").read_text())
    check(lambda state: utils.convert_ldm_vae_checkpoint(state, config), state_of(data / "flux-odd/vae"), IMAGE_VAE)
    # This converter lacks FLF2V's position table, whose name is that in Wan's own code.
    for model in ("wan-i2v-odd", "wan-vace-odd"):
        check(utils.convert_wan_transformer_to_diffusers, state_of(data / model / "transformer"), WAN_TRANSFORMER)
    # This converter knows only the real VAE's layers, though at any width.
    check(utils.convert_wan_vae_to_diffusers, diffusers.AutoencoderKLWan(base_dim=4).state_dict(), wan_vae(2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True, help="which holds the tiny models already")
    data = parser.parse_args().output
    check_with_diffusers(data)

    def names(*folders):
        return [name for name in state_of(*(data / folder for folder in folders)) if "embed_tokens" not in name]

    def blocks(model):
        return json.loads((data / model / "vae/config.json").read_text())["num_res_blocks"]

    wan_transformers = "wan-flf2v-odd/transformer", "wan-vace-odd/transformer", SHAPES / "transformer"
    layouts = {
        "wan_transformer": recipe(names(*wan_transformers), WAN_TRANSFORMER),
        "wan_vae": recipe(names("wan-i2v-odd/vae"), wan_vae(blocks("wan-i2v-odd"))),
        "wan2_2_vae": recipe(names("wan-ti2v-odd/vae"), wan2_2_vae(blocks("wan-ti2v-odd"))),
        "wan_t5": recipe(names("wan-odd/text_encoder"), WAN_T5),
        "wan_clip": recipe(names("wan-i2v-odd/image_encoder"), WAN_CLIP),
        "gguf_t5": recipe(names("wan-odd/text_encoder"), gguf_names("T5ENCODER")),
        "flux": recipe(names("flux-odd/transformer"), FLUX),
        "sd3": recipe(names("sd35-odd/transformer"), SD3),
        "image_vae": recipe(names("flux-odd/vae"), IMAGE_VAE),
        "z_image": recipe(names("z-image-odd/transformer"), Z_IMAGE),
        "flux2": recipe(names("klein-odd/transformer", "klein-distilled-odd/transformer"), FLUX2),
        "qwen_image": recipe(names("qwen-image-odd/transformer"), {}),
        "qwen_image21": recipe(names("qwen-image21-odd/transformer"), QWEN_IMAGE21),
        "krea2": recipe(names("krea2-odd/transformer"), KREA2),
        "gguf_qwen2_5_vl": gguf_qwen(data / "qwen-edit-2511-odd/text_encoder"),
        "gguf_qwen3_vl": gguf_qwen(data / "qwen-image21-odd/text_encoder"),
    }
    (data / "layouts.json").write_text(json.dumps(layouts, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
