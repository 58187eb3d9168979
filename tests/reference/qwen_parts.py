"""Tiny Qwen tokenizers, processors and text encoders, for the fixtures of the families that use them.

The encoders draw from PyTorch's global generator, so seed it first. Processors need torchvision.
"""

import re

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

ADDED = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>"]
ADDED += ["<|video_pad|>", "<think>", "</think>"]
# Each word of the pipelines' templates is one token, as in the real vocabulary, where only "Comprehend" is three.
WORDS = re.findall(
    r" ?[^ |]+",
    "system|user|assistant|Describe|Picture|color|Com|preh|end|'s|\n\n|), the image by detailing color shape size"
    " texture quantity text spatial relationships of objects and background key features input ( then explain how user"
    " instruction should alter or modify Generate a new that meets requirements while maintaining consistency with"
    " original where appropriate analyze provided prompt",
)
# It renders what the published templates do for the turns that the pipelines give.
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{{ m.content if m.content is string else m.content[0].text }}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}"
    "{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}{% endif %}"
)


def vocabulary_and_merges():
    """Joins what the earlier merges leave of each word, so that it becomes one token."""
    pieces, merges = sorted(ByteLevel.alphabet()), []
    for word in WORDS:
        parts = " ".join(word.replace(" ", "Ġ").replace("\n", "Ċ"))
        for left, right in merges:
            parts = re.sub(rf"(?<!\S){re.escape(left)} {re.escape(right)}(?!\S)", left + right, parts)
        left, *rest = parts.split(" ")
        for right in rest:
            merges.append((left, right))
            left += right
            pieces.append(left)
    return {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}, merges


def tokenizer():
    """Qwen-Image's, Edit's and Qwen-Image-2.1's templates start with 34, 64 and 14 tokens, as they really do."""
    vocabulary, merges = vocabulary_and_merges()
    made = transformers.Qwen2Tokenizer(vocabulary, merges, chat_template=CHAT_TEMPLATE)
    made.add_tokens([transformers.AddedToken(text, normalized=False, special="|" in text) for text in ADDED])
    return made


def processor(encoder, min_pixels=None, max_pixels=None):
    """The processor for a vision-language `encoder`. By default a picture becomes from 4 to 48 tokens."""
    tower = encoder.config.vision_config
    area = (tower.patch_size * tower.spatial_merge_size) ** 2
    sizes = {"patch_size": tower.patch_size, "temporal_patch_size": tower.temporal_patch_size}
    sizes["merge_size"] = tower.spatial_merge_size
    size = {"shortest_edge": min_pixels or 4 * area, "longest_edge": max_pixels or 48 * area}
    if encoder.config.model_type == "qwen3_vl":
        images = transformers.Qwen2VLImageProcessor(size=size, image_mean=[0.5] * 3, image_std=[0.5] * 3, **sizes)
        return transformers.Qwen3VLProcessor(images, tokenizer(), transformers.Qwen3VLVideoProcessor(), CHAT_TEMPLATE)
    images = transformers.Qwen2VLImageProcessor(size=size, **sizes)
    return transformers.Qwen2VLProcessor(images, tokenizer(), transformers.Qwen2VLVideoProcessor(), CHAT_TEMPLATE)


@torch.no_grad()
def randomised(model):
    """Gives every weight a size at which it matters, and a value that bf16 holds."""
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(0, 0.2)
        elif parameter.ndim == 1:
            parameter.normal_(1, 0.2)
        else:
            parameter.normal_(0, 1 if "embed_tokens" in name else parameter[0].numel() ** -0.5)
        parameter.copy_(parameter.bfloat16())
    return model.eval()


def text_sizes(**changes):
    sizes = {"vocab_size": len(tokenizer()) + 3, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "bos_token_id": None, "eos_token_id": None}
    return sizes | changes


def vision_language(config_class, model_class, text, vision):
    ids = tokenizer().get_vocab()
    tokens = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    ids = {f"{role}_token_id": ids[f"<|{name}|>"] for role, name in tokens.items()}
    sizes = {"depth": 3, "hidden_size": 16, "num_heads": 2, "intermediate_size": 12}
    vision = sizes | {"out_hidden_size": text["hidden_size"]} | vision
    return randomised(
        model_class(config_class(text_config=text, vision_config=vision, tie_word_embeddings=True, **ids))
    )


def qwen3(model_class=transformers.Qwen3ForCausalLM, **text):
    """The keywords change the config."""
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 10, "tie_word_embeddings": True}
    sizes["rope_parameters"] = {"rope_type": "default", "rope_theta": 300.0}
    return randomised(model_class(transformers.Qwen3Config(**text_sizes(**sizes | text))))


def qwen2_5_vl(model_class=transformers.Qwen2_5_VLForConditionalGeneration, vision=None, **text):
    """The keywords change text_config. With another size of head, give rope_parameters too."""
    rope = {"rope_type": "default", "rope_theta": 200.0, "mrope_section": [1, 2, 3]}
    tower = {"patch_size": 3, "window_size": 18, "fullatt_block_indexes": [1]} | (vision or {})
    text = text_sizes(**{"rope_parameters": rope} | text)
    return vision_language(transformers.Qwen2_5_VLConfig, model_class, text, tower)


def qwen3_vl(model_class=transformers.Qwen3VLForConditionalGeneration, vision=None, **text):
    """The keywords change text_config. Qwen-Image-2.1 needs a vision patch_size of 16, for 32 pixels a token."""
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 1], "mrope_interleaved": True}
    tower = {"patch_size": 4, "num_position_embeddings": 25, "deepstack_visual_indexes": [0, 2]} | (vision or {})
    text = text_sizes(**{"rope_parameters": rope, "head_dim": 14} | text)
    return vision_language(transformers.Qwen3VLConfig, model_class, text, tower)
