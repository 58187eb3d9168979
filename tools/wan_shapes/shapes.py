"""The world that the wan-shapes model knows: one coloured shape moving across one scene.

`python shapes.py VIDEO.safetensors` prints what each clip in the tensor `video` shows.
"""

import itertools
import math
import random
import sys
from typing import TypeAlias

import torch
from torch import Tensor

Device: TypeAlias = str | torch.device
Subject = tuple[str, str, str, str]  # colour, shape, motion, scene

WIDTH, HEIGHT, FRAMES = 192, 128, 17
COLOURS = {
    "red": (0.9, 0.12, 0.12),
    "orange": (0.95, 0.55, 0.08),
    "yellow": (0.95, 0.92, 0.15),
    "green": (0.15, 0.85, 0.25),
    "blue": (0.12, 0.3, 0.95),
    "purple": (0.68, 0.2, 0.88),
}
SHAPES = ["ball", "square", "triangle", "star"]
MOTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
SCENES = {  # top of the sky, horizon, ground
    "at night": ((0.05, 0.05, 0.14), (0.16, 0.15, 0.32), (0.07, 0.1, 0.1)),
    "over the sea": ((0.6, 0.78, 0.92), (0.88, 0.92, 0.94), (0.1, 0.38, 0.48)),
    "in the desert": ((0.9, 0.72, 0.66), (0.94, 0.88, 0.78), (0.66, 0.52, 0.38)),
    "in the snow": ((0.52, 0.56, 0.62), (0.76, 0.79, 0.83), (0.93, 0.94, 0.95)),
}
TEMPLATES = [
    "a {0} {1} moving {2} {3}",
    "A {0} {1} moves {2} {3}.",
    "{0} {1} flying {2} {3}",
    "{3}, a {0} {1} goes {2}",
]
SUBJECTS = list(itertools.product(COLOURS, SHAPES, MOTIONS, SCENES))


def grid(device: Device) -> tuple[Tensor, Tensor]:
    return torch.arange(WIDTH, device=device)[None] + 0.5, torch.arange(HEIGHT, device=device)[:, None] + 0.5


def backdrop(scene: str, device: Device) -> Tensor:
    """[3, HEIGHT, WIDTH], from 0 to 1."""
    x, y = grid(device)
    top, horizon, ground = (torch.tensor(c, device=device)[:, None, None] for c in SCENES[scene])
    ridge = 0.72 * HEIGHT + (0 if scene == "over the sea" else 7) * torch.sin(x / 27 + len(scene))
    return torch.lerp(torch.lerp(top, horizon, (y / ridge).clamp(max=1)), ground, (y - ridge + 0.5).clamp(0, 1))


def coverage(shape: str, dx: Tensor, dy: Tensor, radius: float) -> Tensor:
    """How much of each pixel the shape covers, given the pixel's offset from its centre."""
    reach, angle = torch.hypot(dx, dy), torch.atan2(dx, -dy)
    if shape == "ball":
        inside = 0.9 * radius - reach
    elif shape == "ring":  # wan-shapes has never seen one
        inside = 0.24 * radius - (reach - 0.82 * radius).abs()
    elif shape == "square":
        inside = 0.8 * radius - torch.maximum(dx.abs(), dy.abs())
    else:
        points, slant, depth = (3, math.pi / 3, 0.6) if shape == "triangle" else (5, 1.15, 0.48)
        off_tip = ((angle + math.pi / points) % (2 * math.pi / points) - math.pi / points).abs()
        inside = depth * radius - reach * torch.cos(off_tip - slant)
    return (inside + 0.5).clamp(0, 1)


def render(subject: Subject, device: Device) -> Tensor:
    """[3, FRAMES, HEIGHT, WIDTH], from -1 to 1."""
    colour, shape, motion, scene = subject
    (vx, vy), radius = MOTIONS[motion], random.uniform(22, 28)
    travel = random.uniform(70, 100) if vx else random.uniform(44, 58)
    along = torch.linspace(-0.5, 0.5, FRAMES, device=device)[:, None, None] * travel
    cx = WIDTH / 2 + random.uniform(-1, 1) * (14 if vx else 55) + vx * along
    cy = HEIGHT / 2 + random.uniform(-1, 1) * (30 if vx else 6) + vy * along
    x, y = grid(device)
    dx, dy = torch.broadcast_tensors(x - cx, y - cy)
    paint = torch.tensor(COLOURS[colour], device=device)[:, None, None, None] * (0.9 - 0.07 * (dx + dy) / radius)
    return 2 * torch.lerp(backdrop(scene, device)[:, None], paint, coverage(shape, dx, dy, radius)) - 1


def describe(clip: Tensor) -> Subject:
    """The (colour, shape, motion, scene) nearest to a [3, FRAMES, HEIGHT, WIDTH] clip in -1..1."""
    clip = (clip.float() + 1) / 2
    scene = min(SCENES, key=lambda s: (clip - backdrop(s, clip.device)[:, None]).abs().mean())
    mask = ((clip - backdrop(scene, clip.device)[:, None]).norm(dim=0) > 0.22).float()
    x, y = grid(clip.device)
    area = mask.sum((1, 2)).clamp(min=1)
    cx, cy = (mask * x).sum((1, 2)) / area, (mask * y).sum((1, 2)) / area
    motion = max(MOTIONS, key=lambda m: MOTIONS[m][0] * (cx[-1] - cx[0]) + MOTIONS[m][1] * (cy[-1] - cy[0]))
    paint = (clip * mask).sum((1, 2, 3)) / area.sum()
    colour = min(COLOURS, key=lambda c: (0.9 * paint.new_tensor(COLOURS[c]) - paint).norm())
    dx, dy = torch.broadcast_tensors(x - cx[:, None, None], y - cy[:, None, None])
    shape = min(SHAPES, key=lambda s: min((coverage(s, dx, dy, r) - mask).abs().sum() for r in range(20, 32, 2)))
    return colour, shape, motion, scene


if __name__ == "__main__":
    from safetensors.torch import load_file

    for video in load_file(sys.argv[1])["video"]:
        print(TEMPLATES[0].format(*describe(video.permute(3, 0, 1, 2) * 2 - 1)))
