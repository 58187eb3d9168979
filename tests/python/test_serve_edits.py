"""/v1/images/edits, and the uploads of /v1/videos."""

import base64
import io
import subprocess

import httpx
import numpy as np
import openai
import pytest
from PIL import Image
from server import CLIP, ENDLESS, Server, until
from support import DATA, PROGRAM

PHOTO, MASK, GIF = DATA / "photo.png", DATA / "inputs/mask.png", DATA / "inputs/clip.gif"
MORE = {"num_inference_steps": 3, "seed": 42}
EDIT = MORE | {"prompt": "a", "size": "32x16"}
FLUX = ["--model", DATA / "flux-odd", "--no_metadata"]
WAN = ["--model", DATA / "wan-odd", "--no_metadata"]


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("flux"), *FLUX) as running:
        yield running


def generated(path, *flags):
    job = ["--device", "cpu", "--prompt", "a", "--width", "32", "--height", "16", "--num_inference_steps", "3"]
    subprocess.run([PROGRAM, "generate", *job, *flags, "--output", path], check=True)
    return path.read_bytes()


def edit(server, **fields):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=httpx.Client(trust_env=False))
    more = MORE | fields.pop("extra_body", {})
    return client.images.edit(**{"prompt": "a", "size": "32x16"} | fields, extra_body=more)


def picture_of(reply, index=0):
    return base64.b64decode(reply.data[index].b64_json)


def data_url(content):
    return {"image_url": "data:image/png;base64," + base64.b64encode(content).decode()}


def erased(picture):
    """Returns a PNG file that is transparent where MASK is white."""
    picture = picture.convert("RGB")
    picture.putalpha(Image.fromarray(255 - np.asarray(Image.open(MASK))))
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("form", ["jpeg", "webp"])
def test_a_result_may_be_a_jpeg_or_a_webp(flux, tmp_path, form):
    reply = edit(flux, image=PHOTO, output_format=form, output_compression=60, response_format="url")
    content = flux.get(reply.data[0].url)
    assert (reply.output_format, content.headers["Content-Type"]) == (form, f"image/{form}")
    flags = ["--image", PHOTO, "--strength", "0.6", "--output_quality", "60"]
    assert content.content == generated(tmp_path / f"a.{form}", *FLUX, *flags)


def test_a_picture_is_redrawn_at_a_stated_strength(flux, tmp_path):
    usual = edit(flux, image=PHOTO, n=2, output_format="png", background="auto")
    assert picture_of(usual) == generated(tmp_path / "a.png", *FLUX, "--image", PHOTO, "--strength", "0.6")
    assert "using a strength of 0.6" in usual.warnings[0] and picture_of(usual, 1) != picture_of(usual)
    given = edit(flux, image=[PHOTO], response_format="url", extra_body={"strength": 1})
    assert flux.get(given.data[0].url).content == generated(
        tmp_path / "a.png", *FLUX, "--image", PHOTO, "--strength", "1"
    )


def test_a_mask_repaints_its_transparency_or_else_its_white(flux, tmp_path):
    wanted = generated(tmp_path / "a.png", *FLUX, "--image", PHOTO, "--mask", MASK)
    for mask in (MASK, erased(Image.open(PHOTO)), erased(Image.new("L", (53, 27), 255))):
        assert picture_of(edit(flux, image=PHOTO, mask=mask)) == wanted
    # The bytes after the picture take the body past the limit that other JSON has.
    images = [data_url(PHOTO.read_bytes() + bytes(2**21))]
    assert picture_of(edit(flux, images=images, extra_body={"mask": data_url(MASK.read_bytes())})) == wanted
    assert picture_of(edit(flux, images=[data_url(PHOTO.read_bytes())], mask=MASK)) == wanted


def test_without_a_mask_a_pictures_hole_is_filled(flux, tmp_path):
    (holed := tmp_path / "holed.png").write_bytes(erased(Image.open(PHOTO)))
    wanted = generated(tmp_path / "a.png", *FLUX, "--image", holed, "--mask", MASK, "--strength", "1")
    assert picture_of(edit(flux, image=holed)) == wanted


def test_a_photo_is_a_doubtful_mask(flux):
    assert "far from black and white" in edit(flux, image=PHOTO, mask=PHOTO).warnings[0]


def test_an_automatic_size_keeps_the_pictures_shape(tmp_path):
    with Server(tmp_path, "--model", DATA / "sd35-odd") as server:
        width, height = Image.open(io.BytesIO(picture_of(edit(server, image=PHOTO, size="auto")))).size
    assert (width, height) == (80, 32)  # This model stretches a picture to 64x64, and rounds sides down to 16s.


@pytest.mark.parametrize(
    ("fields", "name", "words"),
    [
        ({"images": []}, "image", "image is missing"),
        ({"image": [PHOTO, PHOTO]}, "image", "takes at most 1"),
        ({"image": b"words"}, "image", "not a PNG"),
        ({"image": DATA / "pictures/huge.png"}, "image", "limit is 64 million"),
        ({"images": [{"image_url": "photo.png"}]}, "images", "no path and no URL"),
        ({"images": [{"file_id": "file-1"}]}, "images", "no path and no URL"),
        ({"images": [{"image_url": "data:image/png;base64,a b"}]}, "images", "not valid base64"),
        ({"image": PHOTO, "mask": DATA / "inputs/other.png"}, "mask", "but image is 53x27"),
        ({"image": PHOTO, "output_format": "gif"}, "output_format", "png, jpeg, webp"),
        ({"image": PHOTO, "output_format": "jpeg", "output_compression": 101}, "output_compression", "0 to 100"),
        ({"image": PHOTO, "background": "transparent"}, "background", "opaque"),
        ({"image": PHOTO, "input_fidelity": "high"}, "input_fidelity", "no field"),
        ({"image": PHOTO, "markup": MASK}, "markup", "cannot be used"),
        ({"image": PHOTO, "extra_body": {"strength": 2}}, "strength", "out of range"),
    ],
)
def test_a_bad_edit_names_its_field(flux, fields, name, words):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        edit(flux, **fields)
    assert refusal.value.param == name


def test_a_model_lists_its_inputs(flux):
    (model,) = flux.get("/v1/models").json()["data"]
    optional = {"required": False, "max_files": 1, "clip": False}
    assert model["takes_strength"] and model["inputs"] == [
        optional | {"field": "input_reference", "needs_strength": True},
        optional | {"field": "mask", "needs_strength": False},
    ]


def ffmpeg(*words):
    subprocess.run([PROGRAM.parents[1] / "libexec/upslope/ffmpeg", "-v", "error", *words], check=True)


@pytest.mark.long
def test_a_clip_is_stored_recovered_and_deleted(tmp_path):
    ffmpeg("-i", GIF, "-fps_mode", "passthrough", "-c:v", "mpeg4", clip := tmp_path / "clip.mp4")
    with Server(tmp_path, *WAN) as first:
        running = first.order(ENDLESS | {"size": "64x64", "num_frames": 5})
        until(lambda: first.job(running)["progress"] > 0)
        job = first.post("/v1/videos", data=EDIT | {"strength": 0.7}, files={"video": clip.read_bytes()}).json()
        assert job["uploads"] == {"video": 1}
    with Server(tmp_path, *WAN, "--ulysses_degree", "2") as second:
        second.delete(f"/v1/videos/{running}")
        flags = ["--video", clip, "--strength", "0.7", "--ulysses_degree", "2"]
        assert second.video(job["id"]) == generated(tmp_path / "a.mp4", *WAN, *flags)
        assert second.get(f"/v1/videos/{job['id']}/content?variant=input_video").content == clip.read_bytes()
        second.delete(f"/v1/videos/{job['id']}")
        assert not (tmp_path / "jobs" / job["id"]).exists()


@pytest.mark.long
def test_an_upload_that_names_other_files_is_no_clip(tmp_path):
    ffmpeg("-i", GIF, "-c:v", "mpeg2video", other := tmp_path / "other.ts")
    lists = [
        f"ffconcat version 1.0\nfile {other}\n",
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{other}\n#EXT-X-ENDLIST\n",
    ]
    with Server(tmp_path, *WAN) as server:

        def order(name, content):
            return server.post("/v1/videos", data=CLIP | {"strength": 1}, files={"video": (name, content)})

        assert order("a.m3u8", other.read_bytes()).status_code == 200
        assert order("padded.gif", GIF.read_bytes() + b"\0\0\n").status_code == 200
        for name, text in zip(("a.ffconcat", "a.m3u8"), lists, strict=True):
            problem = order(name, text.encode()).json()["error"]
            assert problem["param"] == "video" and "ffmpeg cannot read it" in problem["message"]
        assert "makes videos" in server.post("/v1/images/edits", data=EDIT, files={"image": PHOTO.read_bytes()}).text
