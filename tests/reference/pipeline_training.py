"""LoRA training with diffusers and PEFT, for any family.

A pipeline's own first step prepares each input of the transformer and gives the shift, so nothing here repeats what
Upslope knows of a family. Only the scheduler is replaced.
"""

import contextlib
import functools
import math
import sys
from dataclasses import dataclass, field
from unittest import mock

import pipelines
import torch
import transformers
from common import seeded
from draws import DROPS, NOISE, ORDER, draw_bits, first_values, fraction, quantile_at
from peft import LoraConfig
from PIL import Image

STEPS, SEED, RANK, ALPHA, RATE = 10, 7, 3, 6, 1e-2
draw = functools.partial(draw_bits, SEED)


@dataclass
class Sample:
    frames: list
    caption: str
    inputs: dict = field(default_factory=dict)


class FirstStep(Exception):  # noqa: N818
    """Ends a pipeline's call, with the velocity and the latents that its scheduler was given."""


def first_step(pipeline, sample, latents, sigma, keywords):
    """Returns the velocity and the latents in the pipeline's layout, and the shift that it asked of its scheduler."""
    scheduler, config = pipeline.scheduler, pipeline.scheduler.config
    shifts = []

    def set_timesteps(num_inference_steps=None, device=None, sigmas=None, mu=None, timesteps=None):
        shifts.append(math.exp(mu) if config.get("use_dynamic_shifting") else config.get("flow_shift") or config.shift)
        scheduler.timesteps = torch.tensor([1000.0 * sigma] * len(sigmas if sigmas is not None else [0]))

    def step(velocity, timestep, given, **_):
        raise FirstStep(velocity, given)

    def noise(shape, **_):
        folds_patches = latents.shape[-1] == 2 * shape[-1]
        return (torch.pixel_unshuffle(latents[:, :, 0], 2) if folds_patches else latents).reshape(shape)

    width, height = sample.frames[0].size
    size = {"width": width, "height": height} | ({"num_frames": len(sample.frames)} if len(sample.frames) > 1 else {})
    replaced = {"set_timesteps": set_timesteps, "step": step, "scale_noise": lambda clean, timestep, given: given}
    with (
        mock.patch.multiple(scheduler, create=True, **replaced),
        mock.patch.object(sys.modules[type(pipeline).__module__], "randn_tensor", noise),
        mock.patch("diffusers.models.autoencoders.vae.randn_tensor", lambda shape, **_: torch.zeros(shape)),
    ):
        try:
            type(pipeline).__call__.__wrapped__(pipeline, prompt=sample.caption, **size, **sample.inputs, **keywords)
        except FirstStep as stopped:
            return *stopped.args, shifts[0]


@torch.no_grad()
def clean_latents(vae, frames):
    """Returns the posterior's mode as the transformer takes it: [1, channels, frames, height, width]."""
    mode = "RGBA" if vae.config.get("in_channels") == 4 else "RGB"
    rows = [torch.frombuffer(bytearray(frame.convert(mode).tobytes()), dtype=torch.uint8) for frame in frames]
    pixels = torch.stack(rows).view(1, len(frames), *frames[0].size[::-1], -1).movedim(-1, 1) / 127.5 - 1
    if vae.config.get("latents_mean"):
        mean, deviation = (torch.tensor(vae.config[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std"))
        return (vae.encode(pixels).latent_dist.mode() - mean) / deviation
    latents = vae.encode(pixels[:, :, 0]).latent_dist.mode()
    if not hasattr(vae, "bn"):
        return ((latents - vae.config.shift_factor) * vae.config.scaling_factor)[:, :, None]
    deviation = (vae.bn.running_var + vae.config.batch_norm_eps).sqrt()
    folded = (torch.pixel_unshuffle(latents, 2) - vae.bn.running_mean.view(-1, 1, 1)) / deviation.view(-1, 1, 1)
    return torch.pixel_shuffle(folded, 2)[:, :, None]


@contextlib.contextmanager
def references_at_their_own_size(pipeline):
    """Qwen-Image-Edit's pipelines would scale a reference to a megapixel. Only its text encoder does so in training."""
    if not type(pipeline).__name__.startswith("QwenImageEdit"):
        yield
        return
    module, encode = sys.modules[type(pipeline).__module__], pipeline.encode_prompt
    scaled, is_plus, encoded = module.calculate_dimensions, "Plus" in type(pipeline).__name__, {}

    def encode_prompt(image, prompt, **keywords):
        if not is_plus:
            image = image.resize(scaled(1024 * 1024, image.width / image.height)[:2], Image.LANCZOS)
        if prompt not in encoded:
            encoded[prompt] = encode(image=image, prompt=prompt, **keywords)
        return encoded[prompt]

    def dimensions(area, ratio):
        return scaled(91 * 91 if area == 1024 * 1024 else area, ratio)

    with (
        mock.patch.object(module, "calculate_dimensions", dimensions),
        mock.patch.object(pipeline, "encode_prompt", encode_prompt),
    ):
        yield


def add_adapters(transformer, prefix, targets):
    transformer.add_adapter(LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=targets))
    for name, layer in transformer.named_modules():
        if hasattr(layer, "lora_A"):
            down = layer.lora_A["default"].weight.data
            down.copy_(first_values(prefix + name, down, SEED))


class Run:
    def __init__(self, model, samples, targets, keywords, is_logit_normal=False, dropout=0.0):
        self.pipeline = pipelines.load(model, torch.float32, {})
        self.samples, self.keywords, self.is_logit_normal, self.dropout = samples, keywords, is_logit_normal, dropout
        # The default processor resizes with torchvision, which rounds some pixels otherwise than Pillow does.
        if isinstance(getattr(self.pipeline, "image_processor", None), transformers.CLIPImageProcessor):
            self.pipeline.image_processor = transformers.CLIPImageProcessorPil.from_pretrained(
                model / "image_processor"
            )
        for part in self.pipeline.components.values():
            if isinstance(part, torch.nn.Module):
                part.requires_grad_(False)
        self.transformers = {"": self.pipeline.transformer}
        if getattr(self.pipeline, "transformer_2", None):
            self.transformers["transformer_2."] = self.pipeline.transformer_2
        for prefix, transformer in self.transformers.items():
            add_adapters(transformer, prefix, targets)

    def weights(self):
        """Returns the factors under the names of a checkpoint."""
        return {
            prefix + name.replace(".default", ""): parameter
            for prefix, transformer in self.transformers.items()
            for name, parameter in transformer.named_parameters()
            if parameter.requires_grad
        }

    @functools.cache  # noqa: B019
    def prepared(self, index):
        """Returns a sample's latents, where the pipeline's layout has each of them, and its ranges of sigmas."""
        clean = clean_latents(self.pipeline.vae, self.samples[index].frames)
        with torch.no_grad():
            counted = torch.arange(clean.numel()).float().view_as(clean)
            _, places, shift = first_step(self.pipeline, self.samples[index], counted, 1.0, self.keywords)
        sigmas = [shift * level / (1 + (shift - 1) * level) for level in (1 - i / 1000 for i in range(1000))]
        boundary = self.pipeline.config.get("boundary_ratio") or 0
        ranges = [s for s in sigmas if round(s, 9) >= boundary], [s for s in sigmas if round(s, 9) < boundary]
        return clean, places.long(), ranges[: len(self.transformers)]

    def loss(self, index, quantile, noise_seed, drops_caption=False):
        clean, places, ranges = self.prepared(index)
        sample = self.samples[index]
        if drops_caption:
            sample = Sample(sample.frames, "", sample.inputs)
        noise, loss = seeded(*clean.shape, seed=noise_seed % 2**32), 0
        for sigmas in ranges:
            sigma = sigmas[int(quantile * len(sigmas))]
            velocity = first_step(self.pipeline, sample, (1 - sigma) * clean + sigma * noise, sigma, self.keywords)[0]
            loss += torch.nn.functional.mse_loss(velocity, (noise - clean).flatten()[places]) / len(ranges)
        return loss

    def train(self, in_epoch=None):
        """Takes the steps, and returns their losses. `in_epoch` lists the samples that an epoch uses."""
        in_epoch = in_epoch or range(len(self.samples))
        trained, losses = list(self.weights().values()), []
        optimiser = torch.optim.AdamW(trained, RATE, weight_decay=1e-4)
        with references_at_their_own_size(self.pipeline):
            for place in range(STEPS):
                start = place - place % len(in_epoch)
                order = sorted(range(len(in_epoch)), key=lambda i, start=start: draw(ORDER, start + i))
                quantile = quantile_at(SEED, place, self.is_logit_normal)
                drops_caption = fraction(draw(DROPS, place)) < self.dropout
                loss = self.loss(in_epoch[order[place - start]], quantile, draw(NOISE, place), drops_caption)
                for parameter in trained:  # A factor that the result does not depend on still decays.
                    parameter.grad = torch.zeros_like(parameter)
                loss.backward()
                torch.nn.utils.clip_grad_norm_(trained, 1)
                optimiser.step()
                losses.append(loss.item())
        return losses
