"""Folders as people have them: any shapes and lengths, repeats, trigger words and pairs."""

import os
import re
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from training import encode, refusal, succeed, write_random

WAN, PICTURES, EDITOR = "wan-odd", "z-image-odd", "qwen-edit-2511-odd"


def preprocessed(model, folder, *flags):
    output = folder.with_suffix(".out")
    report = succeed("preprocess", model, "--data", folder, "--output_dir", output, "--overwrite", *flags)
    return pq.read_table(output / "clips.parquet").to_pylist(), report


def test_pictures_keep_their_shapes(tmp_path):
    shapes = {"square": (500, 500), "wide": (1600, 400), "tall": (90, 160), "tiny": (12, 8)}
    for name, size in shapes.items():
        write_random(tmp_path / "photos" / name, *size, caption="a")
    rows, report = preprocessed(PICTURES, tmp_path / "photos", "--resolution", 128)
    sizes = {row["id"]: (row["width"], row["height"]) for row in rows}
    assert sizes == {"square": (128, 128), "wide": (256, 64), "tall": (96, 176), "tiny": (160, 112)}
    assert all(row["vae_latent_shape"][2:] == [row["height"] // 8, row["width"] // 8] for row in rows)
    assert len(report["buckets"]) == 4 and not report["skipped"]


def test_a_long_clip_gives_windows_and_a_short_one_is_kept(tmp_path):
    frames = np.stack(write_random(tmp_path / "clips/long", 32, 32, 25, caption="a"))
    pictures = [Image.fromarray(frame) for frame in frames]
    moving = {"save_all": True, "append_images": pictures[1:], "duration": [62, 63] * 12 + [62], "lossless": True}
    pictures[0].save(tmp_path / "clips/long.webp", **moving)
    write_random(tmp_path / "clips/short", 32, 32, 7, caption="a")
    write_random(tmp_path / "clips/still", 32, 32, caption="a")
    rows, report = preprocessed(WAN, tmp_path / "clips", "--resolution", 32, "--num_frames", 9)
    windows = [("long", 9), ("long@8", 9), ("long@16", 9)]
    assert [(row["id"], row["num_frames"]) for row in rows] == [*windows, *windows, ("short", 5), ("still", 1)]
    assert "2 split" in report["said"]

    (cut := tmp_path / "cut").mkdir()
    for i, first in enumerate((0, 8, 16)):
        encode(cut / f"{i}.mkv", frames[first : first + 9], "-c:v", "ffv1")
    wanted = preprocessed(WAN, cut, "--width", 32, "--height", 32, "--num_frames", 9, "--trigger_word", "a")[0]
    assert [row["vae_latent_bytes"] for row in rows[:6]] == 2 * [row["vae_latent_bytes"] for row in wanted]

    fewer = preprocessed(WAN, tmp_path / "clips", "--resolution", 32, "--num_frames", 9, "--max_windows", 2)[0]
    assert [row["id"] for row in fewer[:2]] == ["long", "long@16"]


def test_a_clip_that_is_cut_short_gives_the_frames_that_it_has(tmp_path):
    write_random(tmp_path / "clips/a", 32, 32, 16, caption="a")
    whole = (tmp_path / "clips/a.mkv").read_bytes()
    (tmp_path / "clips/a.mkv").write_bytes(whole[: len(whole) * 2 // 3])
    rows = preprocessed(WAN, tmp_path / "clips", "--resolution", 32, "--num_frames", 13)[0]
    assert [row["num_frames"] for row in rows] == [9]
    flags = ["--data", tmp_path / "clips", "--output_dir", tmp_path / "out", "--num_frames", 13]
    assert "ffmpeg cannot read it" in refusal("preprocess", WAN, *flags)


def test_a_trigger_word_is_in_every_caption_once(tmp_path):
    given = ["a dog", "a sks dog", "two desks", "[trigger] and [trigger]", None]
    for i, caption in enumerate(given):
        write_random(tmp_path / f"photos/{i}", 16, 16, caption=caption)
    rows = preprocessed(PICTURES, tmp_path / "photos", "--resolution", 16, "--trigger_word", "sks")[0]
    assert [row["caption"] for row in rows] == ["sks, a dog", "a sks dog", "sks, two desks", "sks and sks", "sks"]


def test_repeats_come_from_names_and_from_the_flag(tmp_path):
    for folder in ("10_dog", "2_cat", "2024_holiday", "01_intro", "plain/inner"):
        write_random(tmp_path / "photos" / folder / "a", 16, 16, caption="a")
    report = preprocessed(PICTURES, tmp_path / "photos", "--resolution", 16, "--repeats", "2_cat=1", "./plain/=3")[1]
    assert report["repeats"] == {"10_dog": 10, "2_cat": 1, "plain": 3}


def test_pairs_are_matched_by_name(tmp_path):
    for name in ("same", "other ending", "lonely", "twice", "broken"):
        write_random(tmp_path / "after" / name, 64, 64, caption="a")
    before = tmp_path / "after/before"
    picture = write_random(before / "same", 128, 32)[0]
    for name in ("other ending.jpg", "twice.jpg", "twice.webp"):
        picture.save(before / name)
    (before / "broken.png").write_text("no picture")
    rows, report = preprocessed(EDITOR, tmp_path / "after", "--resolution", 64, "--control_data", before)
    assert {row["id"]: row["reference_0_shape"][2:] for row in rows} == {"same": [2, 8], "other ending": [2, 8]}
    reasons = {entry["file"]: entry["reason"] for entry in report["inputs"] if "reason" in entry}
    assert reasons.keys() == {"lonely.png", "twice.png", "broken.png"}
    assert "no file" in reasons["lonely.png"] and "both" in reasons["twice.png"] and "pair" in reasons["broken.png"]
    flags = ["--data", tmp_path / "after.out", "--output_dir", tmp_path / "run"]
    assert "--training_cfg_rate cannot" in refusal("train", EDITOR, *flags, "--training_cfg_rate", 0.1)
    assert "holds pairs" in refusal("train", "qwen-image-odd", *flags)


def test_a_runs_samples_are_never_its_data(tmp_path):
    write_random(tmp_path / "a", 32, 32)
    flags = ["--data", tmp_path, "--output_dir", tmp_path / "run", "--resolution", 32, "--trigger_word", "sks"]
    flags += ["--validation_prompt", "sks", "--validation_num_inference_steps", 1]
    for steps in (1, 2):
        assert "; 1 clips," in succeed("train", PICTURES, *flags, "--max_train_steps", steps)["said"]


@pytest.mark.parametrize(
    ("model", "flags", "words"),
    [
        (PICTURES, ["--resolution", 32, "--width", 32], "--width"),
        (PICTURES, ["--resolution", 1], "--resolution 1"),
        (PICTURES, ["--repeats", "nowhere=2"], "no folder"),
        (PICTURES, ["--repeats", "a=0"], "FOLDER=N"),
        (PICTURES, ["--trigger_word", " "], "--trigger_word"),
        (PICTURES, ["--control_data", "."], "does not learn from pairs"),
        (PICTURES, ["--lora_rank", 0], "only a LoRA"),
        (PICTURES, ["--resolution", 16, "--validation_split", 0.5], "leaves none"),
        (WAN, ["--max_windows", 2], "--resolution"),
        (EDITOR, [], "--control_data"),
        ("wan-i2v-odd", ["--resolution", 16], "only one frame"),
    ],
)
def test_what_cannot_be_done_is_refused(tmp_path, model, flags, words):
    write_random(tmp_path / "photos/a/0", 16, 16, caption="a")
    assert words in refusal("train", model, "--data", tmp_path / "photos", "--output_dir", tmp_path / "run", *flags)


@pytest.mark.parametrize("size", [("--resolution", 32), ("--width", 32, "--height", 32)])
def test_train_decodes_only_what_has_changed(tmp_path, monkeypatch, size):
    folder, calls, ffmpeg = tmp_path / "clips", tmp_path / "calls", tmp_path / "ffmpeg"
    ffmpeg.write_text(f'#!/bin/sh\necho "$@" >> {calls}\nexec {shutil.which("ffmpeg")} "$@"\n')
    ffmpeg.chmod(0o755)
    monkeypatch.setenv("UPSLOPE_FFMPEG", str(ffmpeg))
    for name, frames in {"long": 17, "short": 5, "still": 1}.items():
        write_random(folder / name, 32, 32, frames, caption="a")

    def train():
        """Returns the clips that were decoded, and the dataset with its line of buckets."""
        calls.write_text("")
        flags = ["--data", folder, *size, "--num_frames", 5, "--max_train_steps", 1]
        report = succeed("train", WAN, *flags, "--output_dir", tmp_path / "run")
        shutil.rmtree(tmp_path / "run")
        decoded = {name for name in ("long", "short") if f"{name}.mkv" in calls.read_text()}
        return decoded, (report["digests"], re.search(r"\d buckets: .*", report["said"])[0])

    decoded, first = train()
    assert decoded == {"long", "short"}
    assert train() == (set(), first)
    os.remove(folder / "short.mkv")
    write_random(folder / "short", 64, 16, 9, caption="a")
    decoded, second = train()
    assert decoded == {"short"} and second != first
    for damage in ("{", '{"a": [1]}'):
        for file in folder.glob(".upslope/*/*.json"):
            file.write_text(damage)
        assert train()[1] == second
    shutil.rmtree(folder / ".upslope")
    assert train()[1] == second


def test_train_encodes_only_what_has_changed(tmp_path):
    folder = tmp_path / "photos"
    for i in range(3):
        write_random(folder / str(i), 32, 32, seed=i, caption="a")

    def train(run, *data):
        flags = data or ("--data", folder, "--resolution", 32)
        return succeed("train", PICTURES, *flags, "--output_dir", tmp_path / run, "--max_train_steps", 1)

    assert "3 clips, of which 3 are newly encoded, and 0 skipped" in train("first")["said"]
    assert "3 clips, of which 0 are newly encoded, and 0 skipped" in train("second")["said"]
    os.remove(folder / "0.png")
    (folder / "1.txt").write_text("b")
    write_random(folder / "3", 64, 16, caption="a")
    updated = train("third")
    assert "3 clips, of which 2 are newly encoded" in updated["said"]

    shutil.rmtree(folder / ".upslope")
    preprocessed(PICTURES, folder, "--resolution", 32)
    assert train("anew", "--data", tmp_path / "photos.out")["digests"] == updated["digests"]
    flags = ["--data", tmp_path / "photos.out", "--output_dir", tmp_path / "no", "--resolution", 32]
    assert "--resolution cannot be used" in refusal("train", PICTURES, *flags)
    flags = ["--data", folder, "--resolution", 32, "--output_dir", tmp_path / "first"]
    assert "another --data" in refusal("train", PICTURES, *flags)
