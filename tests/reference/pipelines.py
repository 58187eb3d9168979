"""Runs diffusers with the sampling flags of `upslope generate`."""

import functools
import inspect
import json
import sys

import diffusers
import torch
from diffusers.utils.torch_utils import randn_tensor
from PIL import Image, ImageChops, ImageSequence

INPUTS = ("image", "mask", "last_image", "video", "reference_image")


def keywords_of(kind):
    return set(inspect.signature(kind.__call__).parameters)


def pipeline_for(name, flags):
    """Chooses the model's own pipeline if that takes the job's inputs, and else the variant that does."""
    own = keywords_of(getattr(diffusers, name))
    variant = ""
    if "mask" in flags and own.isdisjoint({"mask", "mask_image"}):
        variant = "Inpaint"
    elif "strength" in flags and "strength" not in own:
        variant = "VideoToVideo" if "video" in flags else "Img2Img"
    elif "image" in flags and name == "WanPipeline":
        variant = "ImageToVideo"
    return getattr(diffusers, f"{name.removesuffix('Pipeline')}{variant}Pipeline")


def noise_in_fp32(shape, generator=None, device=None, dtype=None):
    return randn_tensor(shape, generator, dtype=torch.float32).to(device, dtype)


def mark_picture_tokens(encoder, arguments, keywords):
    """Without these marks, transformers gives a picture's tokens the positions of text."""
    marks = (keywords["input_ids"] == encoder.config.image_token_id).int()
    return arguments, {**keywords, "mm_token_type_ids": marks}


def load(model, dtype, flags):
    index = json.loads((model / "model_index.json").read_text())
    kind = pipeline_for(index["_class_name"], flags)
    absent = [part for part, stored in index.items() if stored == [None, None] or flags.get(part) == "none"]
    taken = inspect.signature(kind.__init__).parameters
    return prepared(kind.from_pretrained(model, dtype=dtype, **{part: None for part in absent if part in taken}))


def prepared(pipeline):
    kind = type(pipeline)
    pipeline.set_progress_bar_config(disable=True)
    # diffusers would draw in `dtype`, which gives other values.
    sys.modules[kind.__module__].randn_tensor = diffusers.models.autoencoders.vae.randn_tensor = noise_in_fp32
    if kind.__name__.startswith("QwenImageEdit"):
        pipeline.text_encoder.register_forward_pre_hook(mark_picture_tokens, with_kwargs=True)
    return pipeline


def set_scheduler(pipeline, generator, sampler, timesteps, flow_shift):
    if timesteps:
        euler = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=sampler == "lcm")
        plan = functools.partial(euler.set_timesteps, sigmas=[t / 1000 for t in timesteps])
        euler.set_timesteps = lambda *_, **__: plan()
        euler.step = functools.partial(euler.step, generator=generator)  # The pipelines do not pass the generator on.
        pipeline.scheduler = euler
    elif sampler:
        assert sampler == "euler" and flow_shift, "without timesteps, only Euler with a shift replaces the scheduler"
        pipeline.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=flow_shift)
    elif flow_shift:
        config = pipeline.scheduler.config
        shift = {"flow_shift" if "flow_shift" in config else "shift": flow_shift}
        pipeline.scheduler = type(pipeline.scheduler).from_config(config, **shift)


def read_inputs(pipeline, data, flags, inverted):
    """Returns the job's pictures and clips under the pipeline's keywords."""
    has_alpha = pipeline.vae.config.get("in_channels") == 4
    given = {}
    for flag in filter(flags.__contains__, INPUTS):
        mode = "RGBA" if has_alpha and flag == "image" else "RGB"
        files = flags[flag] if isinstance(flags[flag], list) else [flags[flag]]
        frames = [frame.convert(mode) for file in files for frame in ImageSequence.Iterator(Image.open(data / file))]
        given[flag] = [ImageChops.invert(frame) for frame in frames] if flag == inverted else frames

    keywords = {}
    for flag, frames in given.items():
        if flag == "mask" and "video" in given:
            keywords["mask"] = frames * len(given["video"]) if len(frames) == 1 else frames
        elif flag in ("video", "reference_image"):
            keywords["video" if flag == "video" else "reference_images"] = frames
        else:
            keywords["mask_image" if flag == "mask" else flag] = frames[0] if len(frames) == 1 else frames
    return keywords


def generate(data, dtype, model, output_type="pt", seed=42, inverted=None, **flags):
    """Returns the latents, or the video as [1, frames, height, width, channels].

    The model and the inputs' files lie in `data`. The input that `inverted` names is replaced by its negative.
    """
    pipeline = load(data / model, dtype, flags)
    generator = torch.Generator().manual_seed(seed)
    set_scheduler(pipeline, generator, *(flags.pop(flag, None) for flag in ("sampler", "timesteps", "flow_shift")))
    return run(pipeline, data, generator, output_type, flags, inverted)


def run(pipeline, data, generator, output_type, flags, inverted=None):
    options = {flag: value for flag, value in flags.items() if flag not in INPUTS and flag not in pipeline.components}
    options |= read_inputs(pipeline, data, flags, inverted)
    result = pipeline(generator=generator, output_type=output_type, **options)[0].float()
    if output_type == "latent":
        return result
    return (result if result.ndim == 5 else result[:, None]).movedim(2, -1)
