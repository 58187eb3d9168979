"""Draws examples/rings, the clips of the fine-tuning recipe: `python rings.py FOLDER`. It needs ffmpeg."""

import random
import subprocess
import sys
from pathlib import Path

import shapes

COLOURS = ["red", "yellow", "green", "blue"]  # orange and purple are held back, to show that the shape carries over


def main(folder: Path) -> None:
    random.seed(0)
    folder.mkdir(parents=True, exist_ok=True)
    lines = ["file_name,caption"]
    for i in range(12):
        scene, motion = list(shapes.SCENES)[(i + i // 4) % 4], list(shapes.MOTIONS)[(i + 2 * (i // 4) + i // 8) % 4]
        subject = (COLOURS[i % 4], "ring", motion, scene)
        pixels = ((shapes.render(subject, "cpu") + 1) * 127.5).round().clamp(0, 255).byte().permute(1, 2, 3, 0)
        source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{shapes.WIDTH}x{shapes.HEIGHT}", "-r", "16", "-i", "-"]
        name = f"{i:02}.mp4"
        command = ["ffmpeg", "-v", "error", "-y", *source, "-crf", "17", "-pix_fmt", "yuv420p", str(folder / name)]
        subprocess.run(command, input=pixels.contiguous().numpy().tobytes(), check=True)
        lines.append(f"{name},{shapes.TEMPLATES[0].format(*subject)}")
    (folder / "metadata.csv").write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
