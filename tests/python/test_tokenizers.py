"""Qwen's tokenizer equals transformers', and one in another program's file format equals the model's own."""

import gzip
import json
import os
import random
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from sentencepiece import sentencepiece_model_pb2
from support import DATA

import upslope

WAN = DATA / "wan-odd"
JOB = {
    "width": 16,
    "height": 16,
    "seed": 1,
    "flow_shift": 3,
    "num_inference_steps": 1,
    "max_sequence_length": 64,
    "output_type": "latent",
}
PROMPT = "A red  ｂall</s>in the snow é"


def latents(model, **flags):
    return upslope.Pipeline.from_pretrained(model, device="cpu", **flags)(PROMPT, num_frames=1, **JOB).latents


def encoder():
    return {name: x for file in (WAN / "text_encoder").glob("*.safetensors") for name, x in load_file(file).items()}


def as_comfyui_writes_it(path, spiece):
    save_file(encoder() | {"spiece_model": np.frombuffer(spiece, np.uint8)}, path)


def as_llama_cpp_writes_it(path, spiece):
    model = sentencepiece_model_pb2.ModelProto.FromString(spiece)
    writer = gguf.GGUFWriter(path, "t5encoder")
    writer.add_token_list([piece.piece for piece in model.pieces] + ["[PAD]"])
    writer.add_token_scores([piece.score for piece in model.pieces] + [-10000.0])
    writer.add_token_types([piece.type for piece in model.pieces] + [gguf.TokenType.UNUSED])
    writer.add_eos_token_id(1)
    if model.normalizer_spec.precompiled_charsmap:
        writer.add_precompiled_charsmap(model.normalizer_spec.precompiled_charsmap)
    for name, values in encoder().items():
        writer.add_tensor(name, values.astype("f4"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("write", [as_comfyui_writes_it, as_llama_cpp_writes_it])
def test_a_single_file_takes_the_tokenizer_inside_its_encoder(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    write(tmp_path / "umt5", (WAN / "tokenizer/spiece.model").read_bytes())
    transformer = min((WAN / "transformer").glob("diffusion_pytorch_model.safetensors*"))
    found = latents(transformer, vae=WAN / "vae", text_encoder=tmp_path / "umt5")
    np.testing.assert_allclose(found, latents(WAN), atol=1e-5)


def test_a_metaspace_that_prepends_first_is_read_as_transformers_reads_it(tmp_path):
    flux = DATA / "flux-odd"
    text = json.dumps(json.loads((flux / "tokenizer_2/tokenizer.json").read_text()))
    assert '"prepend_scheme": "always"' in text
    (tmp_path / "t5.json").write_text(text.replace('"prepend_scheme": "always"', '"prepend_scheme": "first"'))
    assert np.array_equal(latents(flux, tokenizer_2=tmp_path / "t5.json"), latents(flux))


SCRIPTS = [(0x20, 0x7E), (0, 0xFF), (0x100, 0x24F), (0x300, 0x36F), (0x370, 0x52F), (0x5D0, 0x6FF), (0x900, 0x97F)]
SCRIPTS += [(0xE00, 0xE5B), (0x1100, 0x11FF), (0x1E00, 0x1FFF), (0x2000, 0x218B), (0x3000, 0x30FF), (0x4E00, 0x9FA5)]
SCRIPTS += [(0xAC00, 0xD7A3), (0xF900, 0xFB4F), (0xFF00, 0xFFEF), (0x1D400, 0x1D7FF), (0x1F300, 0x1F64F)]
FRAGMENTS = [" ", "  ", "\n", "\r\n", "\t", " \n ", "\x85", "\xa0", "\u180e", "\x1c", "\u200b", "\u0338", "'s", "'LL"]
FRAGMENTS += ["<|im_end|>", "<|image_pad|>", "<think>", "<|im_", "<|endoftext|>", "2026", "3.14", "...", " the image"]
FRAGMENTS += ["Describe", "'ſ", "一只在雪地里的猫", "こんにちは", " привет", " مرحبا", "สวัสดี", "👩‍👩‍👧", "e\u0301"]
LONG = [text * (100_000 // len(text.encode())) for text in ["a", " ", " \n", "!", "雪", "\u0301\u0323", "<|im_", "7"]]


def mixed_texts(count):
    draw = random.Random(0)

    def part():
        if draw.random() < 0.5:
            return draw.choice(FRAGMENTS)
        script = draw.choice(SCRIPTS)
        return "".join(chr(draw.randint(*script)) for _ in range(draw.randint(1, 6)))

    return ["".join(part() for _ in range(draw.randint(0, 12))) for _ in range(count)]


def check_qwen(folder, texts):
    import transformers  # It takes seconds to import, and the quick tests do not need it.

    wanted = transformers.Qwen2Tokenizer.from_pretrained(folder)(texts).input_ids
    found = upslope._core.tokenize(str(folder), texts)
    assert [ascii(text[:200]) for text, a, b in zip(texts, found, wanted, strict=True) if a != b] == []


def outside_folder(variable, inside=""):
    if not os.environ.get(variable) or not (Path(os.environ[variable]) / inside).is_dir():
        pytest.skip(f"{variable} names no such folder")
    return Path(os.environ[variable]) / inside


@pytest.mark.long
@pytest.mark.parametrize("form", ["tokenizer.json", "vocab.json"])
def test_a_small_qwen_tokenizer_equals_transformers(form, tmp_path):
    folder = DATA / "qwen-encoders/qwen3/tokenizer"
    if form == "vocab.json":
        whole = json.loads((folder / "tokenizer.json").read_text())
        (tmp_path / "vocab.json").write_text(json.dumps(whole["model"]["vocab"]))
        (tmp_path / "merges.txt").write_text("".join(f"{a} {b}\n" for a, b in whole["model"]["merges"]))
        (tmp_path / "added_tokens.json").write_text(json.dumps({a["content"]: a["id"] for a in whole["added_tokens"]}))
        folder = tmp_path
    check_qwen(folder, mixed_texts(2000))


@pytest.mark.long
def test_qwens_rules_on_a_vocabulary_that_lacks_some_bytes(tmp_path):
    shutil.copy(outside_folder("UPSLOPE_TEST_SMOLLM2") / "tokenizer.json", tmp_path)
    check_qwen(tmp_path, mixed_texts(2000))


@pytest.mark.long
@pytest.mark.parametrize("form", ["tokenizer.json", "vocab.json"])
def test_the_real_qwen_tokenizer_equals_transformers(form, tmp_path):
    real = outside_folder("UPSLOPE_TEST_REAL_CONFIGS", "tokenizers/qwen")
    if form == "vocab.json":
        for file in real / "vocab.json", real / "merges.txt", real / "../../Qwen-Image/tokenizer/tokenizer_config.json":
            shutil.copy(file, tmp_path)
    else:
        (tmp_path / form).write_bytes(gzip.decompress((real / "tokenizer.json.gz").read_bytes()))
    check_qwen(tmp_path, mixed_texts(5000) + LONG)


@pytest.mark.parametrize(
    "setting", [{"add_prefix_space": True}, {"padding_side": "left"}, {"split_special_tokens": True}]
)
def test_a_qwen_setting_that_would_change_the_tokens_is_refused(setting, tmp_path):
    shutil.copy(DATA / "qwen-encoders/qwen3/tokenizer/tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(setting))
    with pytest.raises(ValueError, match=next(iter(setting))):
        upslope._core.tokenize(str(tmp_path), [])
