import json
import re
import shutil
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from support import DATA, PROGRAM, ROOT, error

CAPTIONS = ['a "red" ball, moving left', "一只猫在雪地里", "two\nlines"]


def preprocess(folder, *flags):
    line = [PROGRAM, "preprocess", "--model", DATA / "wan-odd", "--device", "cpu", "--data", folder, "--height", "16"]
    line += ["--width", "32", "--num_frames", "5", "--output_dir", folder.with_suffix(".out"), *flags]
    return subprocess.run(line, capture_output=True, text=True)


def rows_of(folder, *flags):
    run = preprocess(folder, *flags)
    assert run.returncode == 0, run.stderr
    return pq.read_table(folder.with_suffix(".out") / "clips.parquet").to_pylist()


def stills(folder, files):
    folder.mkdir()
    for i in range(len(CAPTIONS)):
        shutil.copy(DATA / "photo.png", folder / f"{i}.png")
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def test_a_clip_is_encoded_as_diffusers_does_in_fastvideos_schema(tmp_path):
    wanted, folder = load_file(DATA / "training.safetensors"), tmp_path / "clips"
    folder.mkdir()
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", "32x16", "-r", "16", "-i", "-"]
    ffmpeg = [PROGRAM.parents[1] / "libexec/upslope/ffmpeg", "-v", "error", *source, "-c:v", "ffv1", folder / "a.mkv"]
    subprocess.run(ffmpeg, input=wanted["frames"].byte().numpy().tobytes(), check=True)
    (folder / "a.txt").write_text("a red ball moving left in the snow")
    (row,) = rows_of(folder)
    for column, name in (("vae_latent", "encoded.latents"), ("text_embedding", "encoded.text")):
        found = np.frombuffer(row[f"{column}_bytes"], row[f"{column}_dtype"]).reshape(row[f"{column}_shape"])
        assert error(torch.tensor(found), wanted[name]) < 1e-5
    assert pq.read_schema(tmp_path / "clips.out/clips.parquet").equals(pq.read_schema(DATA / "training.parquet"))


def test_clips_are_fitted_and_bad_ones_named(tmp_path):
    folder = stills(tmp_path / "clips", {"broken.mp4": b"no video"})
    shutil.copy(ROOT / "examples/rings/00.mp4", folder / "other size.mp4")
    frames = [Image.new("RGB", (40, 90), (40 * i, 0, 0)) for i in range(4)]
    for name, milliseconds in (("short", 20), ("slow", 200)):
        frames[0].save(folder / f"{name}.gif", save_all=True, append_images=frames[1:], duration=milliseconds)
    for name in ("0", "broken", "other size", "short", "slow"):
        (folder / f"{name}.txt").write_text("a")
    assert sorted(json.loads(preprocess(folder, "--json").stdout)["skipped"]) == [
        "1.png",
        "2.png",
        "broken.mp4",
        "short.gif",
    ]
    found = {row["file_name"]: row["vae_latent_shape"] for row in rows_of(folder)}
    assert found == {"0.png": [16, 1, 2, 4], "other size.mp4": [16, 2, 2, 4], "slow.gif": [16, 2, 2, 4]}


def as_csv(separator=","):
    quoted = ('"' + caption.replace('"', '""') + '"' for caption in CAPTIONS)
    return f"File_Name{separator}caption\n" + "".join(f"{i}.png{separator}{text}\n" for i, text in enumerate(quoted))


def as_windows_saves(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


JSONL = "".join(json.dumps({"file_name": f"{i}.png", "text": text}) + "\n" for i, text in enumerate(CAPTIONS))
SAVED = {
    "notepad": {f"{i}.txt": as_windows_saves(text + "\n") for i, text in enumerate(CAPTIONS)},
    "csv": {"metadata.csv": as_csv().encode()},
    "excel": {"metadata.csv": as_windows_saves(as_csv(";") + ";\n\n")},
    "jsonl": {"metadata.jsonl": as_windows_saves(JSONL + "\n")},
}


def test_captions_as_people_save_them(tmp_path):
    clean = rows_of(stills(tmp_path / "clean", {f"{i}.txt": text.encode() for i, text in enumerate(CAPTIONS)}))
    assert [row["caption"] for row in clean] == CAPTIONS
    for name, files in SAVED.items():
        assert rows_of(stills(tmp_path / name, files)) == clean, name


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (as_csv().encode("gbk"), "UTF-8"),
        (as_csv().encode("utf-16"), "UTF-8"),
        (b"file_name,caption\n0.png,a ball, moving\n", "line 2 .* double quotes"),
        (b'file_name,caption\n0.png,"a ball\n1.png,a star\n', "line 2"),
        (b"0.png,a ball\n", "file_name"),
    ],
)
def test_ambiguous_captions_are_refused(tmp_path, content, words):
    run = preprocess(stills(tmp_path / "clips", {"metadata.csv": content}))
    assert run.returncode == 2 and re.search(words, run.stderr), run.stderr
