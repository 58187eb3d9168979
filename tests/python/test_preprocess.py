import json
import re
import shutil
import signal
import subprocess
import unicodedata

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from server import until
from support import DATA, PROGRAM, ROOT, error
from training import FFMPEG, encode

CAPTIONS = ['a "red" ball, moving left', "一只猫在雪地里", "two\nlines"]


def command(folder, *flags):
    line = [PROGRAM, "preprocess", "--model", DATA / "wan-odd", "--device", "cpu", "--data", folder, "--height", "16"]
    return [*line, "--width", "32", "--num_frames", "5", "--output_dir", folder.with_suffix(".out"), *flags]


def preprocess(folder, *flags):
    return subprocess.run(command(folder, *flags), capture_output=True, text=True)


def accounts_of(folder, *flags):
    run = preprocess(folder, "--json", *flags)
    assert run.returncode == 0, run.stderr
    return {entry["file"]: entry for entry in json.loads(run.stdout)["inputs"]}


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
    ffmpeg = [*FFMPEG, *source, "-c:v", "ffv1", folder / "a.mkv"]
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
    "kohya": {f"{i}.caption": text.encode() for i, text in enumerate(CAPTIONS)},
    "capitals": {"Metadata.CSV": as_csv().encode()},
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


def test_tables_in_inner_folders_and_names_from_macos(tmp_path):
    (inner := tmp_path / "clips/train").mkdir(parents=True)
    shutil.copy(DATA / "photo.png", inner / unicodedata.normalize("NFD", "café.png"))
    (inner / "metadata.csv").write_text(unicodedata.normalize("NFC", "file_name,text\ncafé.png,a café\n"))
    assert [row["caption"] for row in rows_of(inner.parent)] == ["a café"]


def test_every_file_is_accounted_for(tmp_path):
    outside = shutil.copy(DATA / "photo.png", tmp_path / "private.png")
    table = f"file_name,caption\n0.png,a ball\n1.png, \nlong.mp4,a ring\ngone.png,a\n../private.png,a\n{outside},a\n"
    folder = stills(tmp_path / "clips", {"metadata.csv": table.encode(), "notes.docx": b"", ".hidden.png": b""})
    shutil.copy(ROOT / "examples/rings/00.mp4", folder / "long.mp4")
    accounts = accounts_of(folder)
    assert accounts.keys() >= {path.name for path in folder.iterdir()}
    assert {change["kind"] for change in accounts["long.mp4"]["changes"]} == {"cropped", "reduced", "cut"}
    reasons = {"1.png": "empty", "2.png": "no caption", "notes.docx": "known format", ".hidden.png": "hidden"}
    reasons |= {"gone.png": "no such file", "../private.png": "outside", str(outside): "outside"}
    for name, words in reasons.items():
        assert words in accounts[name]["reason"], name
    assert [row["file_name"] for row in rows_of(folder)] == ["0.png", "long.mp4"]


def test_another_dataset_is_not_replaced_unasked(tmp_path):
    folder = stills(tmp_path / "clips", {f"{i}.txt": b"a ball" for i in range(3)})
    rows = rows_of(folder)
    assert "up to date" in preprocess(folder).stderr
    (folder / "2.png").unlink()
    refused = preprocess(folder)
    assert refused.returncode == 2 and "--overwrite" in refused.stderr
    assert pq.read_table(tmp_path / "clips.out/clips.parquet").to_pylist() == rows
    assert rows_of(folder, "--overwrite") == rows[:2]


def test_it_goes_on_where_it_was_killed(tmp_path):
    table = "file_name,caption\n" + "".join(f"0.png,a ball {i}\n" for i in range(150))
    whole, killed = (stills(tmp_path / name, {"metadata.csv": table.encode()}) for name in ("whole", "killed"))
    with subprocess.Popen(command(killed), stderr=subprocess.DEVNULL) as process:
        until(lambda: list((tmp_path / "killed.out").glob(".*/*.row")))
        process.send_signal(signal.SIGKILL)
    assert json.loads(preprocess(killed, "--json").stdout)["encoded"] < 150
    assert rows_of(killed) == rows_of(whole)
    assert [path.name for path in (tmp_path / "killed.out").iterdir()] == ["clips.parquet"]


def errors_against(folder, frames):
    """Returns the error of each file's latents against those of a lossless encoding of these frames."""
    encode(folder / "exact.mkv", frames, "-c:v", "ffv1")
    for path in list(folder.iterdir()):
        path.with_name(path.name + ".txt").write_text("a")
    latents = {row["file_name"]: np.frombuffer(row["vae_latent_bytes"], "f4") for row in rows_of(folder)}
    exact = latents.pop("exact.mkv")
    return {name: float(np.abs(values - exact).max()) for name, values in latents.items()}


def test_animations_late_starts_and_transparency_are_read_as_players_show_them(tmp_path):
    (folder := tmp_path / "clips").mkdir()
    frames = np.random.default_rng(0).integers(0, 256, (6, 16, 32, 3), np.uint8)
    frames[:, :8] = 255
    pictures = [Image.fromarray(frame) for frame in frames]
    for name in ("moving.webp", "moving.png"):
        pictures[0].save(folder / name, save_all=True, append_images=pictures[1:], duration=62, lossless=True)
    silence = ["-f", "lavfi", "-i", "anullsrc=d=1", "-vf", "setpts=PTS+0.5/TB", "-c:a", "pcm_s16le"]
    encode(folder / "late.mkv", frames, *silence, "-c:v", "ffv1")
    cut_out = np.concatenate([frames, np.full_like(frames[..., :1], 255)], -1)
    cut_out[:, :8] = 0
    encode(folder / "transparent.mov", cut_out, "-c:v", "qtrle")
    assert errors_against(folder, frames) == dict.fromkeys(
        ["late.mkv", "moving.png", "moving.webp", "transparent.mov"], 0
    )


@pytest.mark.long
def test_colours_of_hdr_and_of_untagged_hd(tmp_path):
    (folder := tmp_path / "clips").mkdir()
    red = np.tile(np.array([230, 30, 30], np.uint8), (5, 16, 32, 1))
    tagged = "setparams=color_primaries=bt709:color_trc=bt709,scale=out_color_matrix="
    for name, transfer in (("hlg.mkv", "arib-std-b67"), ("pq.mkv", "smpte2084")):
        wide = f"bt2020nc:out_primaries=bt2020:out_transfer={transfer},format=yuv420p10le"
        encode(folder / name, red, "-vf", tagged + wide, "-c:v", "ffv1")
    encode(folder / "hd.y4m", red, "-vf", "scale=1280:640:out_color_matrix=bt709,format=yuv420p")
    encode(folder / "misread.mkv", np.tile(np.array([212, 9, 32], np.uint8), (5, 16, 32, 1)), "-c:v", "ffv1")
    errors = errors_against(folder, red)
    misread = errors.pop("misread.mkv")  # This file is read as BT.601, which is the milder of the two mistakes.
    assert len(errors) == 3 and max(errors.values()) < misread / 4, (errors, misread)
