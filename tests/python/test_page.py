"""The server's page, in headless Chromium."""

import base64
import io
import json
import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from server import CLIP, PICTURE, Server
from support import DATA

pytestmark = [pytest.mark.long, pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium on PATH")]

PROMPT = 'A red ball\n<img src=x onerror=alert(1)> ../"é"'
SMALL = {"Prompt": "a", "Width": 32, "Height": 32, "Steps": 2}
PHOTO = DATA / "photo.png"
PHONE = {"viewport": {"width": 375, "height": 667}, "has_touch": True, "is_mobile": True}


class Page:
    """A page as its user sees it. Anything else goes to Playwright's."""

    def __init__(self, page, server):
        self.page, self.server = page, server
        self.tiles = page.locator("article:visible")
        self.alert = page.get_by_role("alert")

    def __getattr__(self, name):
        return getattr(self.page, name)

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def thumbnails(self, field):
        return self.page.locator(f"[data-field={field}] figure")

    def fill_in(self, values):
        for label, value in values.items():
            self.field(label).fill(str(value))

    def shows(self, values):
        for label, value in values.items():
            expect(self.field(label)).to_have_value(str(value))

    def canvas_box(self):
        """The mask editor opens only once its picture is decoded."""
        expect(self.page.locator("canvas")).to_be_visible()
        return self.page.locator("canvas").bounding_box()

    def order(self, meanwhile=lambda: None):
        with self.page.expect_response(lambda reply: reply.request.method == "POST") as ordered:
            self.button("Generate").click()
            meanwhile()
        job = ordered.value.json()
        assert "id" in job, job
        return job

    def generate(self):
        """Returns the job once it has completed."""
        job = self.order()
        expect(self.page.locator(f'article.completed[data-key="{job["id"]}/0"]')).to_be_attached()
        return job

    def give(self, gesture, selector, *files):
        """Drops or pastes files, which are given as bytes."""
        self.page.locator(selector).evaluate(
            """(target, [gesture, files]) => {
              const data = new DataTransfer();
              for (const file of files) {
                const bytes = Uint8Array.from(atob(file), letter => letter.charCodeAt(0));
                data.items.add(new File([bytes], "<b>.png", {type: "image/png"}));
              }
              const options = {bubbles: true, cancelable: true, dataTransfer: data, clipboardData: data};
              target.dispatchEvent(new (gesture === "drop" ? DragEvent : ClipboardEvent)(gesture, options));
            }""",
            [gesture, [base64.b64encode(file).decode() for file in files]],
        )

    def content(self, job, **query):
        return self.server.get(f"/v1/{job['object']}s/{job['id']}/content", params=query).raise_for_status().content

    def mask(self, job):
        return Image.open(io.BytesIO(self.content(job, variant="mask"))).convert("L")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        expect.set_options(timeout=60_000)
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def visit(browser):
    """Opens a server's page. The test fails on an uncaught error, a breach of the policy, or a fetch from elsewhere."""
    faults, contexts = [], []

    def visit(server, url=None, **options):
        url = url or server.url
        contexts.append(browser.new_context(**{"reduced_motion": "reduce"} | options))
        page = contexts[-1].new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda fault: faults.append(fault))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith((url, "blob:", "data:")) or faults.append(sent.url))
        page.on("dialog", lambda dialog: dialog.accept() if dialog.type == "confirm" else faults.append(dialog))
        page.goto(url)
        return Page(page, server)

    yield visit
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture(scope="module")
def flux_server(tmp_path_factory):
    loras = [f"ink={DATA}/loras/kohya.safetensors", f"<i>clay={DATA}/loras/peft.safetensors"]
    with Server(tmp_path_factory.mktemp("flux"), "--model", DATA / "flux-odd", "--lora_modules", *loras) as server:
        yield server


@pytest.fixture
def flux(flux_server):
    yield flux_server
    for job in flux_server.get("/v1/images?limit=100").json()["data"]:
        flux_server.delete(f"/v1/images/{job['id']}")


def make(server, **fields):
    return server.post("/v1/images/generations", json=PICTURE | fields).raise_for_status().json()


@contextmanager
def behind_prefix(server):
    """Yields the address of a proxy that serves only under /studio/."""

    class Proxy(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith("/studio/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            path = self.path.removeprefix("/studio")
            reply = client.request(self.command, path, headers=dict(self.headers), content=body)
            self.send_response_only(reply.status_code)
            for name in {"content-type", "content-security-policy"} & set(reply.headers):
                self.send_header(name, reply.headers[name])
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = do_DELETE = forward

    client = httpx.Client(base_url=server.url, trust_env=False, timeout=120)
    with client, ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}/studio/"
        finally:
            proxy.shutdown()


def test_a_video_is_made_with_a_key_behind_a_prefix(visit, tmp_path):
    with Server(tmp_path, key="secret") as server, behind_prefix(server) as url:
        assert "unsafe" not in server.get("/").headers["Content-Security-Policy"]
        page = visit(server, url, reduced_motion="no-preference")
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.alert).to_have_text("That is not this server's key.")
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")

        page.fill_in({"Prompt": PROMPT, "Width": 64, "Height": 64, "Frames": 5, "Steps": 1000})
        page.keyboard.press("Control+Enter")
        expect(page.get_by_alt_text("Preview")).to_be_visible()
        expect(page.tiles).to_contain_text(re.compile(r"Step \d+ of 1000 · .*\d s left"))
        page.button("Cancel").click()
        expect(page.tiles).to_have_count(0)

        page.fill_in({"Steps": 2, "Seed": 5})
        job = page.generate()
        assert job["prompt"] == PROMPT == page.tiles.locator(".prompt").text_content()
        expect(page.tiles.locator("video")).to_have_js_property("paused", False)
        with page.expect_download() as download:
            page.button("Download").click()
        assert download.value.suggested_filename == "a-red-ball-img-src-x-onerror-alert-5.mp4"
        assert download.value.path().read_bytes() == page.content(job)

        expect(page.button("Continue this")).to_have_count(0)
        page.reload()
        page.button("Edit this").click()
        edited = page.generate()
        assert page.content(edited, variant="input_video") == page.content(job)
        assert edited["settings"]["strength"] == 0.6
        page.close()


def test_the_form_is_sent_kept_and_reset(visit, flux):
    page = visit(flux)
    values = SMALL | {"Width": 64, "Height": 64, "Seed": 2**53 + 1, "True CFG": 2}
    page.fill_in(values)
    for _ in range(3):
        page.button("16:9").click()
        page.shows({"Width": 80, "Height": 48})
        expect(page.button("16:9")).to_have_attribute("aria-pressed", "true")
        page.button("1:1").click()
    page.field("Sampler").select_option("dpm++")
    page.get_by_label("Count").select_option("2")
    page.get_by_text("More settings").click()
    page.fill_in({"Max sequence length": 16})
    page.field("Picture").set_input_files(PHOTO)
    page.field("How much to change").fill("0.8")
    page.generate()

    page.reload()
    page.shows(values | {"Strength": 0.8, "Sampler": "dpm++"})
    expect(page.locator("summary").first).to_have_text("More settings 1")
    expect(page.thumbnails("input_reference")).to_have_count(1)
    assert page.content(page.generate(), variant="input_reference") == PHOTO.read_bytes()
    expect(page.tiles).to_have_count(4)
    jobs = [job["settings"] for job in flux.get("/v1/images?order=asc").json()["data"]]
    assert [job["seed"] - 2**53 for job in jobs] == [1, 2, 1, 2] and jobs[0] == jobs[2]
    assert jobs[0].items() >= {"sampler": "dpm++", "strength": 0.8, "true_cfg_scale": 2, "width": 64}.items()

    page.button("Reset").click()
    page.shows({"Prompt": "", "Seed": ""})
    expect(page.thumbnails("input_reference")).to_have_count(0)
    expect(page.field("Strength")).to_be_hidden()


def test_several_loras_are_sent_with_their_strengths(visit, flux):
    page = visit(flux)
    page.fill_in(SMALL)
    page.field("ink").check()
    assert page.generate()["request"]["lora"] in ("ink", ["ink"])
    page.button("Reset").click()
    page.button("Use settings").click()
    expect(page.field("ink")).to_be_checked()

    page.field("Slider of <i>clay").fill("0.5")
    page.reload()
    page.shows({"Weight of <i>clay": 0.5})
    assert page.generate()["request"]["lora"] == ["<i>clay:0.5", "ink"]
    page.button("Reset").click()
    page.tiles.first.get_by_role("button", name="Use settings").click()
    page.shows({"Weight of <i>clay": 0.5})
    expect(page.field("ink")).to_be_checked()


def test_a_mask_is_painted(visit, flux):
    page = visit(flux)
    page.fill_in(SMALL)
    page.give("paste", "#prompt", PHOTO.read_bytes())
    page.button("Paint").click()
    box = page.canvas_box()

    def stroke(*points):
        for x, y in points:
            page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
            if (x, y) == points[0]:
                page.mouse.down()
        page.mouse.up()

    def painted(*points):
        page.button("Done").click()
        mask = page.mask(page.generate())
        assert mask.size == Image.open(PHOTO).size and {value for _, value in mask.getcolors()} == {0, 255}
        return [mask.getpixel((x * mask.width, y * mask.height)) == 255 for x, y in points]

    page.get_by_label("Brush size").fill("20")
    stroke((0.1, 0.2), (0.9, 0.2))
    stroke((0.1, 0.8), (0.9, 0.8))
    page.button("Undo").click()
    page.button("Erase").click()
    stroke((0.5, 0.2))
    assert painted((0.2, 0.2), (0.2, 0.27), (0.2, 0.35), (0.5, 0.2), (0.5, 0.8)) == [True, True, False, False, False]

    page.button("Paint").click()
    expect(page.locator("canvas")).to_be_focused()
    page.keyboard.press("Shift+ArrowDown")
    page.button("Invert").click()
    assert painted((0.2, 0.2), (0.5, 0.5), (0.5, 0.8)) == [False, False, True]

    page.button("Paint").click()
    page.button("Clear").click()
    page.button("Cancel").click()
    expect(page.thumbnails("mask")).to_have_count(1)
    page.give("drop", "[data-field=input_reference]", (DATA / "inputs/wide.png").read_bytes())
    expect(page.thumbnails("mask")).to_have_count(0)


def test_a_phone_paints_by_touch_and_shows_errors(visit, flux):
    page = visit(flux, color_scheme="dark", **PHONE)
    page.fill_in(SMALL | {"Steps": 1001})
    page.field("Picture").set_input_files(PHOTO)
    page.button("Paint").tap()
    box = page.canvas_box()
    touch = page.context.new_cdp_session(page.page)
    for kind, places in (("touchStart", [0.2]), ("touchMove", [0.5]), ("touchMove", [0.8]), ("touchEnd", [])):
        points = [{"x": box["x"] + box["width"] / 2, "y": box["y"] + y * box["height"]} for y in places]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        page.wait_for_timeout(200)  # A finger that lifts while it moves starts a fling, which swallows the next tap.
    page.button("Done").click()
    expect(page.thumbnails("mask")).to_have_count(1)

    page.button("Generate").tap()
    expect(page.alert).to_contain_text("num_inference_steps 1001 is out of range")
    expect(page.field("Steps")).to_have_attribute("aria-invalid", "true")
    for seen in (page.alert, page.field("Steps"), page.button("Generate")):
        expect(seen).to_be_in_viewport(ratio=0.99)
    page.fill_in({"Steps": 2})
    mask = page.mask(page.generate())
    assert [mask.getpixel((mask.width / 2, y * mask.height)) for y in (0.05, 0.3, 0.7)] == [0, 255, 255]
    expect(page.tiles).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]


def test_results_are_viewed_compared_and_deleted_by_keyboard(visit, flux):
    make(flux, prompt="old", seed=1, n=2)
    make(flux, prompt="new", seed=7, guidance_scale=2)
    page = visit(flux)
    viewer, comparison = page.get_by_role("dialog", name="Viewer"), page.get_by_role("dialog", name="Comparison")
    page.button("View new").focus()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("Enter")
    expect(viewer).to_contain_text("2 of 3")
    page.keyboard.press("ArrowRight")
    expect(viewer.get_by_role("row", name="Seed")).to_have_text("Seed2")
    expect(viewer.get_by_alt_text("old")).to_be_visible()
    page.keyboard.press("z")
    expect(viewer.locator("img")).to_have_js_property("width", 32)

    for key in ("c", "Home", "c"):
        page.keyboard.press(key)
    expect(comparison.locator("img")).to_have_count(2)
    for row in ("Prompt old new", "Seed 2 7", "Guidance 3.5 2"):
        expect(comparison.get_by_role("row", name=row)).to_be_visible()
    expect(comparison.get_by_role("row", name="Steps")).to_have_count(0)
    page.keyboard.press("ArrowLeft")
    expect(comparison.locator(".side").last).to_have_css("clip-path", "inset(0px 0px 0px 49%)")
    page.button("Side by side").click()
    expect(comparison.locator(".side").last).to_have_css("clip-path", "none")
    page.keyboard.press("Escape")

    expect(comparison).to_be_hidden()
    page.keyboard.press("Delete")
    expect(viewer).to_contain_text("1 of 2")
    assert [job["prompt"] for job in flux.get("/v1/images").json()["data"]] == ["old"]
    page.keyboard.press("End")
    page.keyboard.press("u")
    expect(page.field("Prompt")).to_be_focused()
    page.shows({"Prompt": "old", "Seed": 2})


def test_a_dropped_result_restores_its_settings(visit, flux):
    page = visit(flux)
    page.fill_in(SMALL | {"Prompt": PROMPT, "True CFG": 2})
    page.give("drop", "#results", PHOTO.read_bytes())  # It has no settings, so it becomes the input.
    expect(page.thumbnails("input_reference")).to_have_count(1)
    job = page.generate()
    result = page.content(job)

    page.button("Reset").click()
    page.give("drop", "#results", result)
    expect(page.alert).to_have_text("The settings are in the form.")
    again = page.generate()
    assert page.content(again) == result

    for each in (job, again):
        flux.delete(f"/v1/images/{each['id']}")
    page.reload()
    page.button("Reset").click()
    page.get_by_label("Settings from a file").set_input_files({"name": "a", "mimeType": "image/png", "buffer": result})
    expect(page.alert).to_contain_text("These could not be restored: Picture.")
    page.field("Picture").set_input_files(PHOTO)
    assert page.content(page.generate()) == result

    page.give("drop", "#order", b"text")
    expect(page.alert).to_contain_text("<b>.png is not a picture")


@pytest.mark.parametrize(("kind", "ending"), [("jpeg", "jpg"), ("webp", "webp")])
def test_another_clients_result_is_downloaded_and_restored_with_its_table(visit, flux, kind, ending):
    fields = {"num_inference_steps": 4, "mag_ratios": [1, 1.01, 0.99, 1], "seed": 3}
    wanted = base64.b64decode(make(flux, **fields)["data"][0]["b64_json"])
    flux.delete(f"/v1/images/{flux.get('/v1/images').json()['data'][0]['id']}")
    make(flux, **fields, output_format=kind, output_compression=80)
    page = visit(flux)
    with page.expect_download() as download:
        page.button("Download").click()
    assert download.value.suggested_filename == f"a-red-ball-3.{ending}"
    page.button("Use settings").click()
    expect(page.alert).to_have_text("The settings are in the form.")
    page.tiles.locator(".frame").click()
    expect(page.locator("#viewer")).to_contain_text("1, 1.01, 0.99, 1")
    page.keyboard.press("Delete")
    expect(page.tiles).to_have_count(0)

    page.button("Reset").click()
    page.give("drop", "#results", download.value.path().read_bytes())
    expect(page.get_by_label("MagCache", exact=True)).to_be_checked()
    assert page.content(page.generate()) == wanted
    page.get_by_label("Output format").evaluate("field => field.closest('details').open = true")
    page.get_by_label("Output format").select_option(kind)
    assert Image.open(io.BytesIO(page.content(page.generate()))).format.lower() == kind


def test_a_result_is_edited_in_its_own_shape(visit, flux):
    job = make(flux, size="64x32")
    page = visit(flux)
    page.fill_in({"Steps": 2})
    expect(page.button("Animate this")).to_have_count(0)
    page.button("Edit this").click()
    edited = page.generate()
    assert page.content(edited, variant="input_reference") == page.content(job) and edited["size"] == "64x32"

    page.button("Reset").click()
    page.tiles.last.locator(".frame").drag_to(page.locator("[data-field=input_reference]"))
    expect(page.field("Width")).to_have_attribute("placeholder", "1456")
    expect(page.field("Height")).to_have_attribute("placeholder", "720")


@pytest.mark.parametrize("action", ["Edit this", "Use settings"])
def test_an_order_waits_for_a_file_that_is_still_downloading(visit, flux, action):
    page = visit(flux)
    held, released = [], threading.Event()
    page.route(re.compile("/content"), lambda route: route.continue_() if released.is_set() else held.append(route))
    page.fill_in(SMALL)
    page.field("Picture").set_input_files(PHOTO)
    first = page.generate()
    page.button("Reset").click()
    page.fill_in(SMALL)
    page.button(action).click()

    def let_through():
        expect(page.locator("#order")).to_have_attribute("aria-busy", "true")
        released.set()
        for route in held:
            route.continue_()

    job = page.order(meanwhile=let_through)
    wanted = page.content(first) if action == "Edit this" else PHOTO.read_bytes()
    assert page.content(job, variant="input_reference") == wanted


def test_a_picture_is_animated_and_a_clip_continued(visit, tmp_path):
    with Server(tmp_path, "--model", DATA / "wan-ti2v-odd") as server:
        page = visit(server)
        page.fill_in(SMALL | {"Frames": 1})
        picture = page.generate()
        page.button("Animate this").click()
        page.shows({"Frames": ""})
        page.fill_in({"Frames": 5})
        clip = page.generate()
        assert clip["object"] == "video" and page.content(clip, variant="input_reference") == page.content(picture)

        page.button("Continue this").click()
        expect(page.field("Prompt")).to_be_focused()
        frame = page.content(page.generate(), variant="input_reference")
        assert Image.open(io.BytesIO(frame)).size == (32, 32) and frame != page.content(picture)
        for index in (0, 1):
            page.button("Compare").nth(index).click()
        expect(page.get_by_role("dialog").locator("video").last).to_have_js_property("paused", False)


@pytest.mark.parametrize(
    ("model", "files", "absent"),
    [
        ("wan-flf2v-odd", {"input_reference": ["wide.png"], "last_image": ["other.png"]}, "True CFG"),
        ("wan-vace-odd", {"video": ["clip.gif"], "reference_image": ["wide.png", "other.png"]}, "Strength"),
        ("qwen-edit-2511-odd", {"input_reference": ["wide.png", "other.png"]}, "Guidance"),
    ],
)
def test_a_models_own_inputs_are_offered_and_restored(visit, tmp_path, model, files, absent):
    files = {field: [(DATA / "inputs" / name).read_bytes() for name in names] for field, names in files.items()}
    with Server(tmp_path, "--model", DATA / model) as server:
        page = visit(server)
        page.fill_in(SMALL | ({"Frames": 5} if "wan" in model else {}))
        for field, contents in files.items():
            page.give("drop", f"[data-field={field}]", *contents)
        expect(page.locator("figure")).to_have_count(sum(map(len, files.values())))
        expect(page.field(absent)).to_be_hidden()
        # Only the order matters here, so the job is not awaited.
        page.order()
        page.button("Reset").click()
        expect(page.locator("figure")).to_have_count(0)
        page.button("Use settings").click()
        expect(page.alert).to_have_text("The settings are in the form.")
        job = page.order()
        for field, contents in files.items():
            variant = "input_video" if field == "video" else field
            assert [page.content(job, variant=variant, index=i) for i in range(len(contents))] == contents
        page.get_by_role("button", name="Remove").last.click()
        expect(page.locator("figure")).to_have_count(sum(map(len, files.values())) - 1)


def test_hundreds_of_results_are_searched_across_a_restart(visit, tmp_path):
    with Server(tmp_path) as server:
        server.video(server.order(CLIP | {"prompt": "a clip"}))
        original = tmp_path / "jobs" / make(server)["id"]
        page = visit(server)
        page.fill_in({"Prompt": "kept"})
        expect(page.tiles).to_have_count(2)
    expect(page.get_by_text("The server cannot be reached")).to_be_visible()

    for number in range(300):
        copy = shutil.copytree(original, original.with_name(f"image_{number:032x}"))
        job = json.loads((copy / "job.json").read_text()) | {"id": copy.name, "created_at": number}
        job["order"]["flags"]["prompt"] = [f"Copy number{number}."]
        (copy / "job.json").write_text(json.dumps(job))
    fetched = []
    page.on("request", lambda sent: "/content" in sent.url and fetched.append(sent.url))
    with Server(tmp_path, "--model", DATA / "flux-odd", port=server.base_url.port) as page.server:
        expect(page.get_by_role("status")).to_have_text("302 results")
        expect(page.field("True CFG")).to_be_visible()
        expect(page.field("Frames")).to_have_count(0)
        page.shows({"Prompt": "kept"})

        page.locator("#top").click()
        page.keyboard.press("/")
        page.keyboard.insert_text("NUMBER7. copy")
        expect(page.get_by_role("status")).to_have_text("1 of 302 results")
        expect(page.tiles.get_by_alt_text("Result")).to_be_visible()
        assert len(fetched) < 40
        page.fill_in(SMALL)
        page.generate()
        expect(page.get_by_role("status")).to_have_text("303 results")
