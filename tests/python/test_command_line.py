"""The conveniences of `upslope generate`. Pillow is the independent reader of its JPEG and WebP files."""

import json
import os
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image, ImageSequence
from support import DATA, PROGRAM

import upslope

SMALL = ["--device", "cpu", "--threads", "1", "--height", "32", "--width", "32", "--max_sequence_length", "16"]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def run(*words):
    return subprocess.run([PROGRAM, *words], capture_output=True, text=True, check=False)


def job(*flags, model="wan-odd"):
    return ["generate", "--model", DATA / model, *SMALL, "--num_frames", "1", "--steps", "2", *flags]


def made(words):
    outcome = run(*words, "--json")
    assert outcome.returncode == 0, outcome.stderr
    return json.loads(outcome.stdout)


def refusal(words):
    before = os.listdir()
    outcome = run(*words)
    assert outcome.returncode == 2 and "denoise [" not in outcome.stderr, outcome.stderr
    assert os.listdir() == before
    return outcome.stderr


def content(file):
    with open(file, "rb") as opened:
        return opened.read()


def write(file, text, encoding="utf-8"):
    with open(file, "w", encoding=encoding, newline="") as opened:
        opened.write(text)
    return file


def as_lines(*jobs):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in jobs)


def frames_of(file):
    return np.array([np.asarray(frame.convert("RGBA"), float) for frame in ImageSequence.Iterator(Image.open(file))])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["genrate"], "Did you mean generate?"),
        (["--prompt", "a"], "name a command before --prompt"),
        (["generate", "a cat"], "Give a prompt with --prompt"),
        (["generate", "--promt", "a"], "Did you mean --prompt?"),
        (["generate", "--negative", "a"], "Did you mean --negative_prompt?"),
        (["generate", "--num_steps", "3"], "Did you mean --steps?"),
        (["generate", "--denoise", "1"], "Did you mean --strength?"),
        (["generate", "--out", "a"], "Did you mean --output?"),
        (["serve", "--steps", "1"], "--steps is no flag of serve, since each request has its own"),
        (["bench", "--steps", "1"], "--steps needs --quality"),
        (["calibrate", "--prompt_file", "a.jsonl"], "a.jsonl holds jobs"),
        (["bench", "--quality", "--prompt_file", "a.jsonl"], "a.jsonl holds jobs"),
        (["generate", "-seed", "1"], "Did you mean --seed?"),
        (["generate", "--port", "1"], "of generate, but of serve. See"),
        (job("--sampler", "uni_pc"), "Did you mean unipc?"),
        (job("--seed", "-1"), "give random"),
        (job("--prompt", "a", "--dtype", "bfloat"), "Did you mean bfloat16?"),
        (job("--steps", "0"), "--steps 0 is out of range"),
        (job("--num_inference_steps", "3"), "--steps 2 and --num_inference_steps 3"),
        (job("-o", "a.png", "--output", "b.png"), "-o a.png and --output b.png"),
        (job("--cfg", "3", "--guidance_scale", "4"), "--cfg 3 is --guidance_scale 3"),
        (job("--cfg", "nan"), "--cfg nan is out of range"),
        (job("--prompt", "a", "b", "--num_videos_per_prompt", "4096"), "--num_videos_per_prompt 4096 makes 8192"),
        (job("--prompt", "a", "--num_frames", "5", "-o", "new/a.jpg"), "has 5 frames"),
        (job("--prompt", "a", "--output_quality", "50"), "is for JPEG and WebP"),
        (job("--prompt", "a", "--attention_backend", "sage"), "--attention_backend sage"),
        (job("--use_fp8_t5_encoder"), "--use_fp8_t5_encoder is a flag of xDiT's"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named_as_it_was_typed(words, message):
    assert message in refusal(words)


def test_quiet_leaves_warnings_and_the_names_of_files():
    outcome = run(*job("--prompt", "a", "b", "-q", "--width", "33", "--use_onediff", "-o", "new/er/"))
    assert outcome.stdout.split() == ["new/er/output_0.png", "new/er/output_1.png"]
    assert outcome.stderr == "upslope: warning: --width 33 is not a multiple of 16; using 32\n"
    assert made(job("--prompt", "a", "b", "-q", "-o", "new/er"))["files"][0] == "new/er/output-2_0.png"


def test_other_programs_words_change_nothing():
    made(job("--prompt", "a", "--dtype", "bf16", "-o", "ours.png"))
    xdit = ["--use-torch-compile", "--attention_backend", "flash_3", "--attn_layer_num_for_pp", "1", "1"]
    outcome = run(*job("--prompt", "a", "--dtype", "bfloat16", "-o", "theirs.png", *xdit))
    assert outcome.stderr.count("has no effect") == 3
    assert content("ours.png") == content("theirs.png")


@pytest.mark.parametrize(
    ("model", "wanted"),
    [
        ("wan-a14b-odd", {"guidance_scale": 4.1, "guidance_scale_2": None}),
        ("flux-odd", {"guidance_scale": 3.5, "true_cfg_scale": 4.1}),
        ("z-image-odd", {"guidance_scale": 3.1}),
        pytest.param("krea2-odd", {"guidance_scale": 3.1}, marks=pytest.mark.long),
        pytest.param("klein-odd", {"guidance_scale": 4.1}, marks=pytest.mark.long),
        pytest.param("qwen-image-odd", {"true_cfg_scale": 4.1}, marks=pytest.mark.long),
    ],
)
def test_cfg_has_one_meaning_on_every_model(model, wanted):
    guided = made(job("--prompt", "a", "--cfg", "4.1", "-o", "a.png", model=model))
    assert {name: guided.get(name) for name in wanted} == wanted
    unguided = made(["generate", "--device", "cpu", "--settings_from", "a.png", "--cfg", "1"])
    assert (guided["passes"], unguided["passes"]) == (4, 2)


@pytest.mark.parametrize("ending", ["jpg", "webp"])
def test_each_picture_of_a_prompt_can_be_made_again(ending):
    prompt = '猫 <b>&amp;</b> "é"\n\x01 ' + "長" * 30_000  # This is longer than a JPEG's segment.
    files = made(job("--prompt", "a", prompt, "--num_images_per_prompt", "2", "-o", f"a.{ending}"))["files"]
    assert files == [f"a_{i}.{ending}" for i in range(4)]
    assert not np.array_equal(frames_of(files[2]), frames_of(files[3]))
    again = made(["generate", "--device", "cpu", "--threads", "1", "--settings_from", files[3], "-o", f"b.{ending}"])
    assert (again["prompt"], again["seed"]) == (prompt, 45)
    assert content(f"b.{ending}") == content(files[3])


def test_a_repeated_prompt_is_encoded_once():
    def encoder_lines(copies):
        flags = ["--num_images_per_prompt", copies, "--stats", "new/stats.jsonl", "--stats_layers", "text_encoder*"]
        made(job("--prompt", "a", *flags))
        return content("new/stats.jsonl")

    assert encoder_lines("3") == encoder_lines("1") != b""


@pytest.mark.long
def test_jpeg_and_webp_show_the_picture_and_hold_its_record():
    made(job("--prompt", "a < b", "--output_type", "latent", "-o", "a.safetensors"))
    names = {
        "a.png": [],
        "a.jpg": [],
        "low.JPEG": ["--output_quality", "10", "--no_metadata"],
        "a.webp": ["--output_quality", "100"],
    }
    for name, flags in (names | {"bare.webp": ["--no_metadata"]}).items():
        made(["generate", "--device", "cpu", "--from_latents", "a.safetensors", "-o", name, *flags])
    assert np.array_equal(frames_of("a.webp"), frames_of("a.png"))
    Image.open("a.png").save("pillow.jpg", quality=95, subsampling=0)
    Image.open("a.png").save("pillow.webp", quality=95)
    assert np.abs(frames_of("a.jpg") - frames_of("pillow.jpg")).mean() < 0.5
    assert np.abs(frames_of("bare.webp") - frames_of("pillow.webp")).mean() < 0.5
    assert len(content("low.JPEG")) < len(content("pillow.jpg")) / 2

    record = Image.open("a.png").info["Comment"]
    assert Image.open("a.jpg").info["comment"].decode() == record
    assert "".join(ElementTree.fromstring(Image.open("a.webp").info["xmp"]).itertext()) == record
    for name in ("low.JPEG", "bare.webp"):
        assert b"prompt" not in content(name)
        assert "does not say what made it" in refusal(["generate", "--settings_from", name])
    for name in ("a.jpg", "a.webp"):
        os.truncate(name, 100)
        assert "is damaged" in refusal(["generate", "--settings_from", name])


def test_a_webp_keeps_every_frame_and_the_length():
    for name, flags in {"a.png": [], "a.webp": ["--output_quality", "100"]}.items():
        made(job("--prompt", "a", "--num_frames", "9", "--fps", "9", "-o", name, *flags))
    assert np.array_equal(frames_of("a.webp"), frames_of("a.png"))
    frames = ImageSequence.Iterator(Image.open("a.webp"))
    assert sum(frame.convert("RGB").info["duration"] for frame in frames) == 1000


def test_webp_keeps_alpha_and_jpeg_shows_it_over_white():
    pipe = upslope.Pipeline.from_pretrained(DATA / "qwen-image21-odd", device="cpu")
    result = pipe("a", height=32, width=32, num_inference_steps=1)
    exact, webp, jpeg = (frames_of(result.save(f"new/a.{ending}")[0]) for ending in ("png", "webp", "jpg"))
    alpha = exact[..., 3:] / 255
    assert alpha.min() < 0.9 and np.array_equal(webp[..., 3], exact[..., 3])
    assert np.abs(jpeg - (255 - alpha * (255 - exact)))[..., :3].mean() < 4


@pytest.mark.long
def test_each_line_gives_what_its_own_command_would():
    os.mkdir("in")
    shutil.copy(DATA / "photo.png", "in")
    lines = [
        {"prompt": "a", "num_inference_steps": 3.0, "seed": "7", "negative-prompt": "b", "cfg": 2},
        {"prompt": "b", "image": "photo.png", "strength": 0.5, "width": 48, "output": "own/b.webp"},
        {"prompt": "c", "num_images_per_prompt": 2, "seed": None},
    ]
    alone = {
        "out/output_0.png": ["a", "--steps", "3", "--seed", "7", "--negative_prompt", "b", "--true_cfg_scale", "2"],
        "out/own/b.webp": ["b", "--image", "in/photo.png", "--strength", "0.5", "--width", "48", "--seed", "43"],
        "out/output_2.png": ["c", "--seed", "44"],
        "out/output_3.png": ["c", "--seed", "45"],
    }
    outcome = run(
        *job("--prompt_file", write("in/a.jsonl", as_lines(*lines)), "-o", "out/", "--json", model="flux-odd")
    )
    assert json.loads(outcome.stdout)["files"] == list(alone)
    assert outcome.stderr.count("load    [                    ]") == 1
    for file, flags in alone.items():
        (own,) = made(job("--prompt", *flags, "-o", "alone/" + file, model="flux-odd"))["files"]
        assert content(own) == content(file), file


def test_each_line_has_its_own_loras():
    os.mkdir("in")
    ink, oil = shutil.copy(DATA / "loras/kohya.safetensors", "in"), DATA / "loras/xlabs.safetensors"
    loras = [{"lora": ["kohya.safetensors:0.5", str(oil)]}, {}, {"lora": []}]
    write("in/a.jsonl", as_lines(*({"prompt": "a", "seed": 42} | each for each in loras)))
    files = made(job("--prompt_file", "in/a.jsonl", "--lora", oil, model="flux-odd"))["files"]
    for file, flags in zip(files, (["--lora", f"{ink}:0.5", oil], ["--lora", oil], []), strict=True):
        made(job("--prompt", "a", *flags, "-o", "alone.png", model="flux-odd"))
        assert content(file) == content("alone.png"), flags
    write("in/a.jsonl", as_lines({"lora": []}))
    made(["generate", *SMALL, "--settings_from", files[0], "--prompt_file", "in/a.jsonl", "-o", "again.png"])
    assert content("again.png") == content(files[2])
    write("in/a.jsonl", as_lines({"prompt": "a", "output": ink}, {"prompt": "b", "lora": "kohya.safetensors"}))
    assert "which line 2 of in/a.jsonl reads" in refusal(job("--prompt_file", "in/a.jsonl", model="flux-odd"))


def test_calibrate_takes_cfg_and_a_new_folder_and_a_line_takes_its_table():
    flags = ["--model", DATA / "flux-odd", *SMALL, "--steps", "2", "--cfg", "2"]
    report = made(["calibrate", *flags, "--prompt", "a", "-o", "new/"])
    assert report["output"] == "new/magcache.json" and len(report["table"]["negative_mag_ratios"]) == 2
    write("new/a.jsonl", as_lines({"prompt": "a", "magcache": "magcache.json"}))
    (record,) = made(["generate", *flags, "--prompt_file", "new/a.jsonl"])["jobs"]
    assert record["mag_ratios"] == pytest.approx(report["table"]["mag_ratios"])


JOBS = [{"prompt": "café"}, {"prompt": "b"}]


@pytest.mark.parametrize(
    "text",
    [as_lines(*JOBS), "\ufeff\r\n" + as_lines(*JOBS).replace("\n", "\r\n \r\n"), json.dumps(JOBS, indent=2)],
    ids=["plain", "windows", "array"],
)
def test_lines_of_prompts_alone_are_like_a_text_file(text):
    wanted = made(job("--prompt_file", write("a.txt", "café\nb"), "-o", "text/"))["files"]
    report = made(job("--prompt_file", write("a.JSONL", text)))
    assert len(report["jobs"]) == 1 and report["files"] == ["output_0.png", "output_1.png"]
    assert [content(file) for file in report["files"]] == [content(file) for file in wanted]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "b",}', " is not valid JSON (column 16"),
        ('{"prompt": "b", "steps": 0}', ": steps 0 is out of range"),
        ('{"prompt": "b", "seed": 1, "seed": 2}', ' has "seed" twice'),
        ('{"promt": "b"}', ': "promt" is no setting. Did you mean prompt?'),
        ('{"seed": 1}', ": there is no prompt"),
        ('{"prompt": 1}', ": prompt is 1, but must be text"),
        ('{"prompt": "b", "lora": "style.safetensors"}', ": style.safetensors"),
        ('{"prompt": "b", "dtype": "bf16"}', ": dtype cannot change from line to line"),
        ('{"prompt": "b", "output": "b.avi"}', ": --output b.avi is of no known form"),
        ('{"prompt": "b", "output": "./new/a.png"}', ": its output would replace ./new/a.png, which line 1"),
    ],
)
def test_a_bad_line_stops_the_file_before_any_work(line, message):
    write("a.jsonl", as_lines({"prompt": "a", "output": "new/a.png"}) + "\n" + line)
    assert "line 3 of a.jsonl" + message in refusal(job("--prompt_file", "a.jsonl"))


def test_utf16_is_refused_by_name():
    assert "as UTF-8" in refusal(job("--prompt_file", write("a.jsonl", as_lines(*JOBS), "utf-16")))


@pytest.mark.long
@pytest.mark.parametrize("degree", ["--ulysses_degree", "--data_parallel_degree"])
def test_lines_run_on_several_ranks(degree):
    write("a.jsonl", as_lines(*JOBS, {"prompt": "c", "width": 48, "steps": 3}))
    wanted = made(job("--prompt_file", "a.jsonl", "-o", "one/"))["files"]
    found = made(job("--prompt_file", "a.jsonl", "-o", "two/", degree, "2"))["files"]
    for one, two in zip(wanted, found, strict=True):
        assert np.abs(frames_of(one) - frames_of(two)).max() <= 1
    write("a.jsonl", as_lines(*JOBS, {"prompt": "c", "output": "c.avi"}))
    assert "line 3 of a.jsonl" in refusal(job("--prompt_file", "a.jsonl", degree, "2"))


@pytest.mark.parametrize(
    ("typed", "wanted"),
    [("ge", "generate"), ("generate --ste", "--steps"), ("generate --sampler ''", "unipc euler lcm dpm++")],
)
def test_bash_completes(typed, wanted):
    ask = (
        f'COMP_WORDS=(upslope {typed}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); _upslope upslope "${{COMP_WORDS[-1]}}"'
    )
    script = f"{run('completion', 'bash').stdout}\n{ask}\necho ${{COMPREPLY[@]}}"
    assert subprocess.run(["bash"], input=script, capture_output=True, text=True, check=True).stdout.strip() == wanted


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_can_read_their_scripts(shell):
    script = run("completion", shell).stdout
    assert "unipc euler lcm dpm++" in script
    if shutil.which(shell) is None:
        pytest.skip(f"{shell} is not installed")
    subprocess.run([shell, "-n"], input=script, text=True, check=True)
