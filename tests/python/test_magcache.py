"""`upslope calibrate`, its tables, and `upslope bench --quality`."""

import json
import subprocess

import diffusers
import numpy as np
import pytest
import torch
from diffusers.hooks import MagCacheConfig, apply_mag_cache
from safetensors.numpy import load_file
from server import Server
from support import DATA, PROGRAM, ROOT, error

import upslope

JOB = {"prompt": "a red ball", "width": 32, "height": 32, "num_frames": 5, "num_inference_steps": 14, "seed": 3}


def run(command, *words, **flags):
    given = [word for flag, value in (JOB | flags).items() for word in (f"--{flag}", str(value))]
    return subprocess.run(
        [PROGRAM, command, "--device", "cpu", "--json", *given, *words], capture_output=True, text=True, check=False
    )


def report(command, *words, **flags):
    outcome = run(command, *words, **flags)
    assert outcome.returncode == 0, outcome.stderr
    return json.loads(outcome.stdout)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "shapes.json"
    report("calibrate", output=path)
    return path


def diffusers_latents(config):
    pipe = diffusers.WanPipeline.from_pretrained(ROOT / "models/wan-shapes")
    apply_mag_cache(pipe.transformer, config)
    job = {name: value for name, value in JOB.items() if name != "seed"}
    return pipe(**job, guidance_scale=2, generator=torch.manual_seed(JOB["seed"]), output_type="latent").frames


@pytest.mark.long
def test_the_table_and_the_result_are_those_of_diffusers_hook(table, tmp_path, capsys):
    ours = json.loads(table.read_text())
    diffusers_latents(MagCacheConfig(calibrate=True, num_inference_steps=14))
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines() if line.startswith("[1.0")]
    assert np.allclose(printed, [ours["mag_ratios"], ours["negative_mag_ratios"]], atol=1e-4)

    ratios = ours["mag_ratios"][::2]
    theirs = diffusers_latents(
        MagCacheConfig(threshold=0.2, max_skip_steps=3, num_inference_steps=14, mag_ratios=ratios)
    )
    output = tmp_path / "latents.safetensors"
    flags = {"cache_threshold": 0.2, "max_skip_steps": 3, "output_type": "latent", "output": output}
    assert report("generate", "--mag_ratios", *map(str, ratios), **flags)["passes"] < 24
    assert error(torch.from_numpy(load_file(output)["latents"]), theirs) < 1e-3


def test_the_record_repeats_a_job_without_the_file(table, tmp_path):
    first, again = tmp_path / "first.safetensors", tmp_path / "again.safetensors"
    made = report("generate", magcache=table, preset="fastest", output=first)
    assert made["use_magcache"] and made["passes"] < 28 and table.name not in json.dumps(made)
    report("generate", settings_from=first, output=again)
    assert np.array_equal(load_file(first)["video"], load_file(again)["video"])
    result = upslope.Pipeline.from_pretrained(device="cpu")(**JOB, magcache=table, preset="fastest")
    assert np.array_equal(result.video, load_file(first)["video"])


def test_a_bad_table_is_refused(table, tmp_path):
    good, path = json.loads(table.read_text()), tmp_path / "bad.json"
    for change, message in [
        ({"format": None}, "no MagCache table"),
        ({"version": 2}, "version 2"),
        ({"mag_ratios": []}, "damaged"),
        ({"mag_ratios": ["1"] * 14}, "damaged"),
        ({"negative_mag_ratios": [1]}, "damaged"),
    ]:
        path.write_text(json.dumps(good | change))
        outcome = run("generate", magcache=path, output=tmp_path / "a.mp4")
        assert outcome.returncode == 2 and message in outcome.stderr
    other = run("generate", magcache=table, model=DATA / "wan-odd", output=tmp_path / "a.mp4")
    assert other.returncode == 2 and 'measured on "wan-shapes"' in other.stderr


@pytest.mark.long
def test_a_servers_table_serves_presets_and_no_request_names_a_file(table, tmp_path):
    with Server(tmp_path, "--magcache", table) as server:
        for fields, flags in [
            ({}, {"magcache": table}),
            ({"preset": "fastest"}, {"magcache": table}),
            ({"preset": "exact"}, {}),
        ]:
            report("generate", **fields, **flags, output=tmp_path / "own.mp4")
            assert server.video(server.order(JOB | fields)) == (tmp_path / "own.mp4").read_bytes()
        assert server.post("/v1/videos", json=JOB | {"magcache": str(table)}).status_code == 400


def test_bench_gives_the_psnr_of_generates_results(tmp_path):
    videos = []
    for flags in ({}, {"computed_share": 0.5}):
        report("generate", **flags, output=tmp_path / "out.safetensors")
        videos.append(load_file(tmp_path / "out.safetensors")["video"].astype(np.float64))
    measured = report("bench", "--quality", "--variants", "computed_share=0.5", "use_teacache")
    half = measured["results"][0]
    assert half["mean_psnr"] == pytest.approx(-10 * np.log10(np.square(videos[0] - videos[1]).mean()))
    assert (measured["exact"]["passes"], half["passes"], len(measured["results"])) == (28, 14, 2)
    for words, message in [(["--quality"], "nothing to measure"), (["--preset", "fast"], "needs --quality")]:
        assert message in run("bench", *words).stderr
