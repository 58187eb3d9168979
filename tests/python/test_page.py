import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from server import Server
from support import DATA

PROMPT = "a red ball moving left in the snow <img src=x onerror=alert(1)>"


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium on PATH")
def test_a_video_is_made_played_and_restored(tmp_path):
    with Server(tmp_path, key="secret") as server, sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        fetched, faults = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", lambda fault: faults.append(fault))
        expect.set_options(timeout=60_000)
        page.goto(server.url)
        page.get_by_label("API key").fill("secret")
        page.get_by_role("button", name="Continue").click()

        generate = page.get_by_role("button", name="Generate")
        page.get_by_label("Prompt", exact=True).fill(PROMPT)
        page.get_by_label("Steps").fill("1001")
        generate.click()
        expect(page.get_by_role("alert")).to_contain_text("num_inference_steps")
        page.get_by_label("Steps").fill("1000")
        generate.click()
        expect(page.get_by_alt_text("Preview")).to_be_visible()
        page.get_by_role("button", name="Cancel").click()
        expect(page.locator("article")).to_have_count(0)

        page.get_by_label("Steps").fill("8")
        page.get_by_label("Seed").fill("5")
        generate.click()
        expect(page.locator("video")).to_have_js_property("readyState", 4)
        expect(page.locator("video")).to_have_js_property("paused", False)
        expect(page.locator(".prompt")).to_have_text(PROMPT)
        page.reload()
        page.get_by_role("button", name="Use settings").click()
        expect(page.get_by_label("Seed")).to_have_value("5")
        expect(page.get_by_label("Prompt", exact=True)).to_have_value(PROMPT)
        page.screenshot(path=tmp_path / "page.png")
        assert not faults and all(url.removeprefix("blob:").startswith((server.url, "data:")) for url in fetched)


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium on PATH")
@pytest.mark.parametrize(
    ("model", "files"),
    [
        ("flux-odd", {"input_reference": "photo.png", "mask": "inputs/mask.png"}),
        ("wan-odd", {"video": "inputs/clip.gif"}),
    ],
)
def test_a_models_own_inputs_are_offered_and_restored(tmp_path, model, files):
    with Server(tmp_path, "--model", DATA / model) as server, sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        expect.set_options(timeout=60_000)
        page.goto(server.url)
        for label, value in {"Prompt": "a", "Width": "32", "Height": "16", "Steps": "2", "Strength": "0.5"}.items():
            page.get_by_label(label, exact=True).fill(value)
        fields = page.locator("input[type=file]")
        assert fields.evaluate_all("all => all.map(field => field.name)") == list(files)
        for name, file in files.items():
            page.locator(f"[name={name}]").set_input_files(DATA / file)
        page.get_by_role("button", name="Generate").click()
        expect(page.get_by_role("link", name="Download")).to_be_visible()

        page.reload()
        page.get_by_role("button", name="Use settings").click()
        remove = page.get_by_role("button", name="Remove")
        expect(remove).to_have_count(len(files))
        expect(page.get_by_label("Strength")).to_have_value("0.5")
        sizes = fields.evaluate_all("all => all.map(field => field.files[0].size)")
        assert sizes == [(DATA / file).stat().st_size for file in files.values()]
        page.screenshot(path=tmp_path / "page.png")
        remove.first.click()
        expect(remove).to_have_count(len(files) - 1)


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium on PATH")
def test_a_model_that_true_cfg_guides_offers_that_scale(tmp_path):
    with Server(tmp_path, "--model", DATA / "qwen-image-odd") as server, sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        expect.set_options(timeout=60_000)
        page.goto(server.url)
        for label, value in {"Prompt": "a", "Width": "32", "Height": "32", "Steps": "2", "True CFG": "3"}.items():
            page.get_by_label(label, exact=True).fill(value)
        expect(page.get_by_label("Guidance")).to_be_hidden()
        page.get_by_role("button", name="Generate").click()
        expect(page.get_by_role("link", name="Download")).to_be_visible()
        assert server.get("/v1/images").json()["data"][0]["settings"]["true_cfg_scale"] == 3
