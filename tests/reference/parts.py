"""The tiny components and the jobs that the families of models/ share."""

import diffusers as d
import transformers as t
from tokenizers.pre_tokenizers import ByteLevel

PROMPT = "A red ball, moving left in the snow!"
PICTURE = {"prompt": PROMPT, "height": 48, "width": 80, "num_inference_steps": 3, "max_sequence_length": 19}
CLIP = {"prompt": PROMPT, "height": 32, "width": 64, "num_frames": 9, "num_inference_steps": 4, "guidance_scale": 3.0}
FROM_IMAGE = {**CLIP, "image": "photo.png"}
EDIT = {**PICTURE, "image": "photo.png", "num_inference_steps": 5, "strength": 0.5}
INPAINT = {**PICTURE, "image": "photo.png", "mask": "inputs/mask.png", "num_inference_steps": 4}


def t5_tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", *"▁abcdefghijklmnopqrstuvwxyzA,!", "▁the", "▁red", "▁ball", "ing", "▁in"]
    return t.T5Tokenizer(vocab=[(piece, -1 - i / 9) for i, piece in enumerate(pieces)], extra_ids=0)


def t5(config=t.T5Config, model=t.T5EncoderModel):
    sizes = {"vocab_size": 126, "d_model": 38, "d_kv": 6, "d_ff": 29, "num_layers": 2, "num_heads": 3}
    return model(config(**sizes, feed_forward_proj="gated-gelu", dropout_rate=0.0))


def clip_tokenizer(pad):
    letters = sorted(ByteLevel.alphabet())
    merges = [("t", "h"), ("th", "e</w>"), ("r", "e"), ("re", "d</w>"), ("i", "n"), ("l", "l</w>")]
    pieces = letters + [f"{letter}</w>" for letter in letters] + [a + b for a, b in merges]
    vocabulary = {piece: i for i, piece in enumerate([*pieces, "<|startoftext|>", "<|endoftext|>"])}
    return t.CLIPTokenizer(vocab=vocabulary, merges=merges, pad_token=pad, model_max_length=77)


def clip_text(model, width, activation):
    sizes = {"hidden_size": width, "intermediate_size": 23, "num_hidden_layers": 3, "num_attention_heads": 2}
    ids = {"vocab_size": 520, "bos_token_id": 0, "eos_token_id": 2}  # The published configs have these ids.
    return model(t.CLIPTextConfig(**sizes, **ids, projection_dim=width - 3, hidden_act=activation))


def image_vae():
    return d.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[6, 9, 12, 12],
        norm_num_groups=3,
        latent_channels=16,
        scaling_factor=0.36,
        shift_factor=0.11,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )
