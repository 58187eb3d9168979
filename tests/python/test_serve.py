import base64
import io
import json
import random
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from server import CLIP, ENDLESS, PICTURE, Server, until
from support import DATA, PROGRAM


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), "--max_queue", "16", key="secret") as running:
        yield running


def generated(folder, *flags):
    job = [
        "--prompt",
        "a red ball",
        "--width",
        "32",
        "--height",
        "32",
        "--num_frames",
        "5",
        "--num_inference_steps",
        "2",
    ]
    subprocess.run([PROGRAM, "generate", "--device", "cpu", *job, *flags, "--output", folder / "own.mp4"], check=True)
    return (folder / "own.mp4").read_bytes()


def test_openais_client_makes_an_image_and_a_video(server, tmp_path):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="secret", http_client=httpx.Client(trust_env=False))
    assert [model.id for model in client.models.list()] == ["wan-shapes"]
    made = client.images.generate(prompt="a blue star", size="48x32", n=2, extra_body={"num_inference_steps": 2})
    assert [Image.open(io.BytesIO(base64.b64decode(image.b64_json))).size for image in made.data] == [(48, 32)] * 2

    more = {"num_inference_steps": 2, "num_frames": 5, "seed": 3}
    video = client.videos.create_and_poll(prompt="a red ball", size="32x32", extra_body=more, poll_interval_ms=20)
    assert (video.status, video.progress) == ("completed", 100)
    assert client.videos.download_content(video.id).read() == generated(tmp_path, "--seed", "3")
    assert video.id in [each.id for each in client.videos.list()]
    assert client.videos.delete(video.id).deleted
    with pytest.raises(openai.NotFoundError):
        client.videos.retrieve(video.id)


def test_the_key_guards_all_but_health_and_the_page(server):
    assert server.url.startswith("http://127.0.0.1:")
    routes = ["/metrics", "/v1/models", "/v1/videos", "/v1/images", "/v1/videos/x/content", "/v1/images/generations"]
    for header in ("", "Bearer secre", "Bearer secrets", "Basic secret"):
        headers = {"Authorization": header}
        assert {
            server.request(way, path, headers=headers).status_code
            for path in routes
            for way in ("GET", "POST", "DELETE")
        } == {401}
        assert {server.get(path, headers=headers).status_code for path in ("/", "/health")} == {200}


BAD = [
    ({"prompt": None}, "prompt"),
    ({"prompt": ["a"]}, "prompt"),
    ({"prompt": "a" * 100_001}, "prompt"),
    ({"size": "large"}, "size"),
    ({"size": "99999x32"}, "size"),
    ({"size": "8192x8192", "num_frames": 4001}, None),
    ({"num_frames": None, "seconds": "long"}, "seconds"),
    ({"num_inference_steps": 0}, "num_inference_steps"),
    ({"seed": 1.5}, "seed"),
    ({"n": 2}, "n"),
    ({"seconds": 2}, "seconds"),
    ({"height": 48}, "size"),
    ({"quality": "hd"}, "quality"),
    ({"background": "transparent"}, "background"),
    ({"style": "vivid"}, "style"),
    ({"output_compression": 50}, "output_compression"),
    ({"output_format": "png"}, "output_format"),
    ({"response_format": "url"}, "response_format"),
    ({"model": "/tmp"}, "model"),
    ({"lora": "lora.safetensors"}, "lora"),
    ({"lora": ["x", 1]}, "lora"),
    ({"lora": {"name": "x", "path": "lora.safetensors"}}, "lora"),
    ({"input_reference": "photo.png"}, "input_reference"),
    ({"input_reference": {"image_url": "http://example.invalid/photo.png"}}, "input_reference"),
    ({"output": "out.mp4"}, "output"),
    ({"image": "photo.png"}, "image"),
]


@pytest.mark.parametrize(("fields", "name"), BAD, ids=range(len(BAD)))
def test_a_bad_request_names_its_field(server, fields, name):
    reply = server.post("/v1/videos", json=CLIP | fields)
    problem = reply.json()["error"]
    assert reply.status_code in (400, 404) and problem["param"] in ([name] if name else fields), problem
    assert problem["param"] in problem["message"]


def test_bodies_that_cannot_be_read(server):
    for body in (b"", b"[]", b'{"prompt": "\xff"}', b'{"a":' * 1000):
        assert server.post("/v1/videos", content=body, headers={"Content-Type": "application/json"}).status_code == 400
    with connection(server, "POST /v1/videos", 2**30) as peer:
        assert peer.recv(12) == b"HTTP/1.1 413"


def connection(server, request, length, body=b""):
    peer = socket.create_connection(("127.0.0.1", server.base_url.port), 30)
    headers = (
        f"Host: localhost\r\nAuthorization: Bearer secret\r\nContent-Type: application/json\r\nContent-Length: {length}"
    )
    peer.sendall(f"{request} HTTP/1.1\r\n{headers}\r\n\r\n".encode() + body)
    return peer


def test_progress_previews_a_full_queue_and_cancelling(server):
    running = server.order(ENDLESS)
    until(lambda: server.job(running)["progress"] > 0 and server.get(f"/v1/videos/{running}/preview").content)
    assert server.get(f"/v1/videos/{running}/preview").content.startswith(b"\x89PNG")
    waiting = [server.order(CLIP) for _ in range(16)]
    assert server.post("/v1/videos", json=CLIP).status_code == 429
    families = text_string_to_metric_families(server.get("/metrics").text)
    samples = {sample.name: sample.value for family in families for sample in family.samples}
    assert (samples["upslope_jobs_queued"], samples["upslope_jobs_running"]) == (16, 1)
    for name in [*waiting[1:], running]:
        server.delete(f"/v1/videos/{name}").raise_for_status()
    assert server.video(waiting[0])[4:8] == b"ftyp"


def test_the_next_job_runs_while_a_file_is_finished(tmp_path, monkeypatch):
    gate, ffmpeg = tmp_path / "gate", tmp_path / "ffmpeg"
    wait = f'[ "$2" = -encoders ] || until [ -e {gate} ]; do sleep 0.02; done'
    ffmpeg.write_text(f'#!/bin/sh\n{PROGRAM.parents[1]}/libexec/upslope/ffmpeg "$@" || exit\n{wait}\n')
    ffmpeg.chmod(0o700)
    monkeypatch.setenv("UPSLOPE_FFMPEG", str(ffmpeg))
    with Server(tmp_path) as server:
        try:
            first, running, deleted, last = (server.order(fields) for fields in (CLIP, ENDLESS, ENDLESS, CLIP))
            until(lambda: server.job(running)["progress"] > 0)
            assert server.job(first)["status"] == "in_progress"
        finally:
            gate.touch()
        for name in (deleted, running):
            server.delete(f"/v1/videos/{name}").raise_for_status()
        assert server.video(last) == server.video(first)


def test_a_prompt_stays_text(server):
    prompt = '-i x\n\x1b[2J"; $(true) <script>{}%s 猫'
    reply = server.post("/v1/images/generations", json=PICTURE | {"prompt": prompt}).json()
    assert Image.open(io.BytesIO(base64.b64decode(reply["data"][0]["b64_json"]))).text["Title"] == prompt
    assert server.video(server.order(CLIP | {"prompt": prompt})) and "\x1b" not in server.log.read_text()


@pytest.mark.long
def test_two_hundred_mixed_requests_from_sixteen_clients(server):
    wanted = [server.video(server.order(CLIP | {"seed": seed})) for seed in range(3)]

    def act(number):
        draw = random.Random(number)
        kind, seed = draw.choice(["video", "image", "bad", "cancelled", "dropped"]), draw.randrange(3)
        if kind == "bad":
            assert server.post("/v1/videos", json=CLIP | draw.choice(BAD)[0]).is_client_error
        elif kind == "dropped":
            body = json.dumps(PICTURE).encode()
            connection(server, "POST /v1/images/generations", len(body), body[: draw.choice([9, None])]).close()
        elif kind == "image":
            assert server.post("/v1/images/generations", json=PICTURE).status_code in (200, 429)
        elif (reply := server.post("/v1/videos", json=CLIP | {"seed": seed})).status_code != 429:
            name = reply.json()["id"]
            assert (
                server.delete(f"/v1/videos/{name}").is_success
                if kind == "cancelled"
                else server.video(name) == wanted[seed]
            )

    with ThreadPoolExecutor(16) as clients:
        list(clients.map(act, range(100)))
        warm = server.anonymous_bytes()
        list(clients.map(act, range(100, 200)))
    assert server.anonymous_bytes() < warm + 16 * 2**20


@pytest.mark.long
def test_jobs_survive_a_restart(tmp_path):
    with Server(tmp_path) as first:
        video = first.video(finished := first.order(CLIP))
        running, waiting = first.order(ENDLESS), first.order(CLIP)
        until(lambda: first.job(running)["progress"] > 0)
        first.process.kill()
    with Server(tmp_path) as second:
        assert second.video(finished) == video == second.video(waiting)
        assert "the server ended" in second.job(running)["error"]["message"]
        assert second.post("/v1/videos", json=CLIP, headers={"Origin": "http://example.invalid"}).status_code == 403


@pytest.mark.long
def test_only_a_job_that_was_ordered_to_expire_does(tmp_path):
    with Server(tmp_path) as first:
        first.video(lasting := first.order(CLIP))
    with Server(tmp_path, "--expire_after", "1000") as second:
        second.video(later := second.order(CLIP))
    with Server(tmp_path, "--expire_after", "1") as third:
        brief = third.order(CLIP)
        until(lambda: not (tmp_path / "jobs" / brief).exists())
        assert third.get(f"/v1/videos/{brief}").status_code == 404
        assert third.video(lasting) == third.video(later)
        assert third.job(lasting)["expires_at"] is None
        assert third.job(later)["expires_at"] == third.job(later)["completed_at"] + 1000


@pytest.mark.long
def test_a_queued_job_runs_as_it_was_ordered_or_waits(tmp_path):
    lora, model = DATA / "loras/musubi.safetensors", ["--model", DATA / "wan-odd"]
    with Server(tmp_path, *model, "--lora", f"{lora}:0.5", "--negative_every", "2") as first:
        running, waiting = first.order(ENDLESS), first.order(CLIP)
        until(lambda: first.job(running)["status"] == "in_progress")
        first.process.kill()
    for flags, word in [([], "wan-shapes"), (model, "no --lora"), ([*model, "--lora", lora], ":1")]:
        with Server(tmp_path, *flags) as other:
            other.video(other.order(CLIP))
            assert other.job(waiting)["status"] == "queued"
            assert word in other.job(waiting)["waits_for"]
    with Server(tmp_path, *model, "--lora", f"{lora}:0.5", "--preset", "fastest") as last:
        assert last.video(waiting) == generated(tmp_path, *model, "--lora", f"{lora}:0.5", "--negative_every", "2")
        assert last.job(waiting)["settings"]["lora"] == ["musubi.safetensors:0.5"]


def test_jobs_of_the_first_format_open(tmp_path):
    (stored,) = shutil.copytree(DATA / "jobs-1", tmp_path / "jobs").glob("video_*")
    with Server(tmp_path, "--expire_after", "1") as server:
        assert server.video(stored.name) == (stored / "result.mp4").read_bytes()
        assert server.job(stored.name)["prompt"] == "a red ball"


def test_queued_jobs_of_the_first_format_run_as_they_were_ordered(tmp_path):
    image, video = sorted(shutil.copytree(DATA / "jobs-1-queued", tmp_path / "jobs").iterdir())
    with Server(tmp_path, "--model", DATA / "wan-odd") as other:
        assert "--model wan-shapes" in other.job(video.name)["waits_for"]
    with Server(tmp_path, "--preset", "fastest") as server:
        assert server.video(video.name) == generated(tmp_path, "--negative_every", "2")
        until(lambda: server.get(f"/v1/images/{image.name}").json()["status"] == "completed")
        second = Image.open(io.BytesIO(server.get(f"/v1/images/{image.name}/content?index=1").content))
        assert json.loads(second.text["Comment"])["seed"] == 8


def test_a_queued_job_of_the_second_format_keeps_its_first_frame(tmp_path):
    (stored,) = shutil.copytree(DATA / "jobs-2-queued", tmp_path / "jobs").iterdir()
    flags = ["--model", DATA / "wan-i2v-odd", "--no_metadata"]
    with Server(tmp_path, *flags) as server:
        assert server.video(stored.name) == generated(tmp_path, *flags, "--image", DATA / "photo.png")
        upload = server.get(f"/v1/videos/{stored.name}/content?variant=input_reference")
    assert upload.content == (DATA / "photo.png").read_bytes()


def test_results_may_be_without_metadata(tmp_path):
    with Server(tmp_path, "--no_metadata") as server:
        assert server.video(server.order(CLIP)) == generated(tmp_path, "--no_metadata")


@pytest.mark.long
def test_loras_by_name_on_two_ranks(tmp_path):
    lora, flags = DATA / "loras/musubi.safetensors", ["--model", DATA / "wan-odd", "--ulysses_degree", "2"]
    with Server(tmp_path, *flags, "--lora_modules", f"style={lora}") as server:
        running = server.order(ENDLESS | {"size": "64x64", "num_frames": 5})
        until(lambda: server.job(running)["progress"] > 0)
        server.delete(f"/v1/videos/{running}")
        adapted, plain = (server.video(server.order(CLIP | {"lora": name})) for name in ("style", None))
    assert adapted == generated(tmp_path, *flags, "--lora", lora) != plain == generated(tmp_path, *flags)


def test_several_loras_have_strengths_and_a_job_of_the_third_format_keeps_its_one(tmp_path):
    ink, oil, model = DATA / "loras/musubi.safetensors", DATA / "loras/comfyui.safetensors", DATA / "wan-odd"
    flags = ["--model", model, "--lora_modules", f"ink={ink}:0.5", f"oil:2={oil}"]
    with Server(tmp_path, *flags) as server:
        old = server.order(CLIP | {"lora": "ink"})
        alone = server.video(old)
        both = server.order(CLIP | {"lora": ["oil:2", "ink:-1.5"]})
        parts = [
            (name, (None, str(value))) for name, value in [*CLIP.items(), ("lora", "oil:2:1"), ("lora[]", "ink:-1.5")]
        ]
        by_form = server.post("/v1/videos", files=parts).raise_for_status().json()["id"]
        assert server.video(both) == server.video(by_form)
        assert server.video(both) == generated(tmp_path, "--model", model, "--lora", oil, f"{ink}:-0.75")
        assert server.job(both)["settings"]["lora"] == ["comfyui.safetensors:1", "musubi.safetensors:-0.75"]
        for lora in ("ink:", "ink:nan", "ink:101", "pen:1", ["ink"] * 9):
            reply = server.post("/v1/videos", json=CLIP | {"lora": lora})
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, "lora")

    stored = json.loads((file := tmp_path / "jobs" / old / "job.json").read_text())
    (stored["order"]["lora"],) = stored["order"].pop("loras")
    file.write_text(json.dumps(stored | {"version": 3, "status": "queued"}))
    file.with_name("result.mp4").unlink()
    with Server(tmp_path, *flags) as server:
        assert server.video(old) == alone


def test_a_first_frame_is_uploaded(tmp_path):
    # The metadata would differ, because an upload has no file name to record.
    flags = ["--model", DATA / "wan-i2v-odd", "--no_metadata"]
    with Server(tmp_path, *flags) as server:
        replies = [
            server.post("/v1/videos/sync", data=CLIP, files={"input_reference": ("a.png", content)})
            for content in ((DATA / "photo.png").read_bytes(), b"not a picture")
        ]
        too_many = server.post("/v1/videos/sync", data=CLIP, files=[("input_reference", b"not a picture")] * 2)
    assert replies[0].content == generated(tmp_path, *flags, "--image", DATA / "photo.png")
    assert replies[1].json()["error"]["param"] == "input_reference"
    assert "takes at most 1" in too_many.json()["error"]["message"]  # Uploads are counted before any is decoded.
