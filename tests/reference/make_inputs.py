"""Makes the pictures, masks and clips that stored jobs start from, and stores how diffusers prepares some of them."""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from diffusers.image_processor import VaeImageProcessor
from diffusers.pipelines.flux2.image_processor import Flux2ImageProcessor
from PIL import Image, ImageDraw, ImageSequence
from safetensors.torch import save_file

SIZE = (53, 27)


def blotches(size, seed, channels=3, cells=(5, 9)):
    noise = torch.randint(256, (*cells, channels), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8)
    return Image.fromarray(noise.numpy()).resize(size, Image.BILINEAR)


def mask_at(left, size=SIZE):
    mask = Image.new("L", size)
    ImageDraw.Draw(mask).ellipse((left, 3, left + size[0] * 3 // 5, size[1] - 5), 255)
    return mask


def make_masks(folder):
    mask, black = mask_at(7), Image.new("L", SIZE)
    mask.save(folder / "mask.png")
    mask.save(folder / "mask.jpg", quality=90)
    for name, mode in (("one-bit", "1"), ("palette", "P"), ("rgb", "RGB")):
        mask.convert(mode).save(folder / f"mask-{name}.png")
    Image.merge("RGBA", [mask] * 4).save(folder / "mask-alpha.png")
    Image.merge("LA", [black, mask]).save(folder / "mask-only-alpha.png")


def save_clip(path, frames):
    # The durations differ, so that a reader which keeps a frame rate would repeat or drop frames.
    durations = [40 + 70 * (i % 3) for i in range(len(frames))]
    frames[0].save(path, save_all=True, append_images=frames[1:], duration=durations, lossless=True)


def make_clips(folder):
    size = (25, 17)
    frames = [blotches(size, seed, cells=(3, 4)).quantize(16).convert("RGB") for seed in range(10)]
    for name in ("clip.webp", "clip.gif", "clip.png"):
        save_clip(folder / name, frames)
    save_clip(folder / "clip-9.webp", frames[:9])
    save_clip(folder / "mask-9.webp", [mask_at(left, size) for left in range(9)])


def make_controls(folder):
    """A control clip of one frame too many, and masks of half its size that have greys and colours."""
    frames = [blotches((48, 16), seed, cells=(3, 4)).quantize(16).convert("RGB") for seed in range(10)]
    save_clip(folder / "control.webp", frames)
    masks = [blotches((24, 8), 10 + seed, cells=(3, 4)).quantize(8).convert("RGB") for seed in range(10)]
    save_clip(folder / "control-mask.webp", masks)
    masks[0].save(folder / "control-mask.png")


def prepared(photo, alpha):
    plain = VaeImageProcessor()
    masks = VaeImageProcessor(do_normalize=False, do_binarize=True, do_convert_grayscale=True)
    crops = Flux2ImageProcessor(vae_scale_factor=8, do_convert_rgb=False)
    whole = VaeImageProcessor(do_resize=False).preprocess(photo)
    pictures = {
        "alpha": plain.preprocess(alpha, 16, 24),
        "crop": crops.preprocess(alpha, 8, 16, resize_mode="crop"),
        "opaque": plain.preprocess(photo.convert("RGBA"), 8, 16),
        "mask": masks.preprocess(photo, 16, 24),
        "nearest": F.interpolate(whole, (5, 7)),
        "bilinear": F.interpolate(whole, (31, 7), mode="bilinear"),
    }
    return {name: picture[0].movedim(0, -1).contiguous() for name, picture in pictures.items()}


def some_values_of(clip):
    frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open(clip))]
    return torch.tensor(np.stack(frames)).flatten()[::7].half()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).parents[1] / "data")
    data = parser.parse_args().output
    folder = data / "inputs"
    folder.mkdir(exist_ok=True)
    photo, alpha = blotches(SIZE, 0), blotches((37, 21), 2, channels=4)
    alpha.putalpha(alpha.getchannel("A").point(lambda value: min(max(3 * value - 255, 0), 255)))
    photo.save(data / "photo.png")
    alpha.save(folder / "alpha.png")
    blotches((67, 90), 1, cells=(4, 3)).save(folder / "other.png")
    blotches((85, 65), 2, cells=(3, 4)).save(folder / "landscape.png")
    blotches((135, 95), 3, cells=(3, 2)).save(folder / "wide.png")
    blotches((135, 95), 4, cells=(3, 2)).convert("L").save(folder / "wide-mask.png")
    make_masks(folder)
    make_clips(folder)
    make_controls(folder)
    clips = {name: some_values_of(folder / name) for name in ("clip.webp", "clip.gif", "clip.png")}
    save_file(prepared(photo, alpha) | clips, data / "inputs.safetensors")
