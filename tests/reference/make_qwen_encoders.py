"""Writes tiny Qwen text encoders, and transformers' hidden states for them and for SmolLM2's real weights."""

import argparse
import copy
import json
from pathlib import Path

import gguf
import numpy as np
import qwen_parts
import torch
import transformers
from common import save_results, seeded
from PIL import Image
from safetensors.torch import save_file

PROMPT = "<|im_start|>user\nA red ball<|image_pad|>, 雪<|im_end|>\n<|im_start|>assistant\n"
PLACE = "<|vision_start|><|image_pad|><|vision_end|>"
PICTURED = f"<|im_start|>user\nPicture 1: {PLACE} and {PLACE}{PLACE} with a ball<|im_end|>\n"
# The processor shrinks the first, enlarges the second, and only rounds the third's sides, of which one is a tie.
PICTURE_SIZES = [(61, 97), (9, 7), (20, 33)]


def states_of(model, dtype, chosen, **inputs):
    states = copy.deepcopy(model).to(dtype) if dtype != torch.float32 else model
    for name, buffer in model.named_buffers():  # from_pretrained keeps RoPE's frequencies in fp32.
        owner, _, leaf = name.rpartition(".")
        setattr(states.get_submodule(owner), leaf, buffer)
    states = states(**inputs, output_hidden_states=True).hidden_states
    return torch.cat([states[index] for index in chosen], -1)


def text_results(model, tokenizer, dtype):
    plain = tokenizer(PROMPT, return_tensors="pt")
    padded = tokenizer(PROMPT, return_tensors="pt", padding="max_length", max_length=40)
    # Krea 2 pads in the middle, where the padding is masked and takes no positions.
    gapped = {name: torch.cat([padded[name], plain[name][:, -5:]], 1) for name in plain}
    mask = gapped["attention_mask"]
    gapped = states_of(model, dtype, [1, 2], **gapped, position_ids=(mask.cumsum(1) - 1).clamp(min=0))
    return {
        "last": states_of(model, dtype, [-1], **plain),
        "padded": states_of(model, dtype, [2, 0, 1], **padded),
        "gapped": gapped[mask.bool()][3:],
    }


def store_model(model, folder):
    tokenizer = qwen_parts.tokenizer()
    model.save_pretrained(folder / "text_encoder")
    (folder / "text_encoder/generation_config.json").unlink(missing_ok=True)
    index = {"text_encoder": ["transformers", type(model).__name__]}
    inputs, pictured = {}, None
    if hasattr(model.config, "vision_config"):
        processor = qwen_parts.processor(model)
        processor.save_pretrained(folder / "processor")
        processor = type(processor).from_pretrained(folder / "processor")
        index["processor"] = ["transformers", type(processor).__name__]
        for i, size in enumerate(PICTURE_SIZES):
            inputs[f"picture.{i}"] = (128 + 70 * seeded(*size, 3, seed=i)).clamp(0, 255).byte()
        images = [Image.fromarray(picture.numpy()) for picture in inputs.values()]
        pictured = processor(text=[PICTURED], images=images, return_tensors="pt", return_mm_token_type_ids=True)
        inputs["picture_rows"] = pictured["mm_token_type_ids"][0, 2:].nonzero()
    else:
        tokenizer.save_pretrained(folder / "tokenizer")
        index["tokenizer"] = ["transformers", "Qwen2Tokenizer"]
    for template in folder.glob("*/chat_template.jinja"):
        template.unlink()
    for file in folder.glob("*/tokenizer.json"):
        file.write_text(json.dumps(json.loads(file.read_text()), separators=(",", ":")))
    (folder / "model_index.json").write_text(json.dumps(index) + "\n")

    def results_in(dtype):
        results = text_results(model, tokenizer, dtype)
        if pictured:
            results["pictured"] = states_of(model, dtype, [1, 2, 3], **pictured)[:, 2:]
            language = getattr(model, "model", model).language_model
            with language.norm.register_forward_hook(lambda norm, given, result: given[0]):
                results["unnormed"] = states_of(model, dtype, [-1], **pictured)
        return results

    save_results(f"{folder}.safetensors", inputs, results_in)


def store_gguf(folder):
    """A Qwen3 as llama.cpp writes it, in Q8_0 and with its tokenizer, and a LoRA for it."""
    model, tokenizer = qwen_parts.qwen3(hidden_size=32, num_hidden_layers=2), qwen_parts.tokenizer()
    writer = gguf.GGUFWriter(folder / "qwen3-q8_0.gguf", "qwen3")
    ids = tokenizer.get_vocab()
    pieces = sorted(ids, key=ids.get)
    kinds = [gguf.TokenType.CONTROL if piece in qwen_parts.ADDED else gguf.TokenType.NORMAL for piece in pieces]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*pieces, "[PAD]"])
    writer.add_token_types([*kinds, gguf.TokenType.UNUSED])
    writer.add_token_merges([" ".join(pair) for pair in qwen_parts.vocabulary_and_merges()[1]])
    writer.add_pad_token_id(ids["<|video_pad|>"])  # Some converters name another pad token than the pipelines'.
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    for name, parameter in model.named_parameters():
        kind = gguf.GGMLQuantizationType["Q8_0" if parameter.shape[1:] == (32,) else "F32"]
        stored = gguf.quantize(np.array(parameter.detach().numpy()), kind)
        writer.add_tensor(names.get_name(name, (".weight",)), stored, raw_dtype=kind)
        parameter.copy_(torch.from_numpy(gguf.dequantize(stored, kind)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    lora = {}
    for seed, name in enumerate(["model.layers.0.self_attn.v_proj", "model.layers.1.mlp.down_proj"]):
        weight = model.get_submodule(name).weight
        down, up = 0.3 * seeded(2, weight.shape[1], seed=seed), 0.3 * seeded(weight.shape[0], 2, seed=seed + 2)
        lora |= {f"text_encoder.{name}.lora_A.weight": down, f"text_encoder.{name}.lora_B.weight": up}
        weight += up @ down
    save_file(lora, folder / "lora.safetensors")
    save_results(folder / "gguf.safetensors", {}, lambda dtype: text_results(model, tokenizer, dtype))


def store_smollm2(source, path):
    model = transformers.AutoModel.from_pretrained(source, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(source)("A red ball rolls in the snow.", return_tensors="pt")
    save_results(
        path, {"tokens": tokens.input_ids}, lambda dtype: {"states": states_of(model, dtype, [9, -1], **tokens)[:, 2:]}
    )


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--smollm2", type=Path, required=True, help="a download of HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    folder = args.output / "qwen-encoders"
    torch.manual_seed(0)
    store_model(qwen_parts.qwen3(transformers.Qwen3Model, attention_bias=True), folder / "qwen3")
    store_model(qwen_parts.qwen2_5_vl(), folder / "qwen2_5_vl")
    store_model(qwen_parts.qwen3_vl(vision={"deepstack_visual_indexes": [2, 0, 1]}), folder / "qwen3_vl")
    store_gguf(folder)
    store_smollm2(args.smollm2, folder / "smollm2.safetensors")


if __name__ == "__main__":
    main()
