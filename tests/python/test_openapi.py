"""/openapi.json is held to what the server really takes and returns."""

import base64
import fnmatch
import io
import json

import pytest
from PIL import Image, PngImagePlugin
from server import CLIP, ENDLESS, PICTURE, Server, until
from support import DATA

TYPES = {"string": str, "integer": int, "number": int | float, "boolean": bool, "array": list, "object": dict}


class Description:
    def __init__(self, server):
        self.server = server
        self.whole = server.get("/openapi.json").json()
        self.unused = {(method, path) for path, methods in self.whole["paths"].items() for method in methods}

    def resolved(self, node):
        if "$ref" not in node:
            return node
        _, _, section, name = node["$ref"].split("/")
        return self.whole["components"][section][name]

    def fields(self, request):
        return self.whole["components"]["schemas"][request]["properties"]

    def faults(self, value, schema):
        """Unlike JSON Schema, this counts a key that an object's `properties` leave out as a fault."""
        schema = self.resolved(schema)
        if "anyOf" in schema:
            return min((self.faults(value, each) for each in schema["anyOf"]), key=len)
        if "allOf" in schema:
            first, second = map(self.resolved, schema["allOf"])
            schema = {
                "properties": first["properties"] | second["properties"],
                "required": first["required"] + second["required"],
            }
        types = schema.get("type", [])
        types = [types] if isinstance(types, str) else types
        if types and not any(isinstance(value, TYPES.get(name, type(None))) for name in types):
            return [(value, types)]
        if value not in schema.get("enum", [schema.get("const", value)]):
            return [(value, schema)]
        if isinstance(value, list):
            return [fault for each in value for fault in self.faults(each, schema.get("items", {}))]
        if not isinstance(value, dict):
            return []
        faults = [(name, "missing") for name in schema.get("required", []) if name not in value]
        other = schema.get("additionalProperties", {"enum": []} if "properties" in schema else {})
        for name, each in value.items():
            faults += [(name, fault) for fault in self.faults(each, schema.get("properties", {}).get(name, other))]
        return faults

    def call(self, method, path, name="", status=200, **options):
        operation = self.whole["paths"][path][method]
        self.unused.discard((method, path))
        url = path.replace("{id}", name)
        parameters = [self.resolved(each)["name"] for each in operation.get("parameters", [])]
        assert set(options.get("params", {})) <= set(parameters)
        if "json" in options and status == 200:
            assert self.faults(options["json"], operation["requestBody"]["content"]["application/json"]["schema"]) == []
        if "Authorization" in self.server.headers:
            is_open = self.server.request(method, url, headers={"Authorization": ""}).status_code != 401
            assert is_open == (operation.get("security") == [])

        reply = self.server.request(method, url, **options)
        assert reply.status_code == status, reply.text
        described = self.resolved(operation["responses"]["default" if status >= 400 else str(status)])
        if status == 204:
            return reply
        media_type = reply.headers["Content-Type"].split(";")[0]
        (content,) = (each for pattern, each in described["content"].items() if fnmatch.fnmatch(media_type, pattern))
        if media_type == "application/json":
            assert self.faults(reply.json(), content["schema"]) == []
        return reply


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), key="secret") as server:
        yield Description(server)


def test_every_route_answers_as_it_is_described(api, tmp_path):
    for path in ("/", "/health", "/metrics", "/openapi.json", "/v1/models"):
        api.call("get", path)
    api.call("get", "/page/{id}", "main.js")
    api.call("get", "/page/{id}", "absent.js", status=404)
    api.call("get", "/v1/models/{id}", "wan-shapes")
    api.call("post", "/v1/images/generations", json=PICTURE | {"response_format": "url", "user": "me"})
    api.call("post", "/v1/videos/sync", json=CLIP)
    for jobs, fields in {"/v1/videos": CLIP, "/v1/images": PICTURE}.items():
        api.call("post", jobs, json={}, status=400)
        name = api.call("post", jobs, json=fields).json()["id"]
        until(lambda: api.call("get", jobs + "/{id}", name).json()["status"] == "completed")  # noqa: B023
        api.call("get", jobs, params={"limit": 1, "order": "asc"})
        api.call("get", jobs + "/{id}/preview", name, status=204)
        result = api.call("get", jobs + "/{id}/content", name, params={"index": 0}).content
        api.call("post", "/v1/settings", files={"file": result})
        api.call("delete", jobs + "/{id}", name)
    with Server(tmp_path, "--model", DATA / "flux-odd") as server:
        url = "data:image/png;base64," + base64.b64encode(result).decode()
        Description(server).call("post", "/v1/images/edits", json=PICTURE | {"image": {"image_url": url}})
    assert api.unused == {("post", "/v1/images/edits")}


def test_a_running_job_gives_its_step_and_the_time_left(api):
    name = api.server.order(ENDLESS | {"size": "32x32", "num_frames": 5})
    until(lambda: api.server.job(name)["step"])
    job = api.call("get", "/v1/videos/{id}", name).json()
    api.server.delete(f"/v1/videos/{name}")
    assert 0 < job["step"] < job["steps"] == 1000 and job["seconds_left"] > 0


@pytest.mark.long
@pytest.mark.parametrize(
    ("jobs", "request_schema", "small"), [("/v1/videos", "VideoRequest", CLIP), ("/v1/images", "ImageRequest", PICTURE)]
)
def test_ranges_and_choices_are_the_servers(api, jobs, request_schema, small):
    for name, schema in api.fields(request_schema).items():
        outside = [schema[bound] + by for bound, by in (("minimum", -1), ("maximum", 1)) if bound in schema]
        for value in outside + (["other"] if "enum" in schema else []):
            error = api.call("post", jobs, json={"prompt": "a"} | {name: value}, status=400).json()["error"]
            assert error["param"] == name
        for value in set(schema.get("enum", [])) - {"fp8"}:  # A CPU has no such products.
            api.server.delete(jobs + "/" + api.call("post", jobs, json=small | {name: value}).json()["id"])


def test_defaults_are_the_servers(api):
    defaults = {name: schema["default"] for name, schema in api.fields("VideoRequest").items() if "default" in schema}
    plain, explicit = (api.server.order({"prompt": "a", "seed": 1} | fields) for fields in ({}, defaults))
    assert len(defaults) > 10
    assert api.server.job(explicit)["settings"] == api.server.job(plain)["settings"] | {"preset": "exact"}
    for name in (explicit, plain):
        api.server.delete(f"/v1/videos/{name}")


@pytest.mark.parametrize(
    ("model", "taken", "left_out"),
    [
        (
            "wan-odd",
            "guidance_scale fps video dense_ratio",
            "guidance_scale_2 conditioning_scale true_cfg_scale lora mask",
        ),
        ("wan-a14b-odd", "guidance_scale_2", "conditioning_scale"),
        ("wan-vace-odd", "conditioning_scale reference_image", "strength"),
        ("flux-schnell-odd", "true_cfg_scale negative_prompt", "guidance_scale max_area fps num_frames"),
        ("klein-distilled-odd", "strength input_reference", "guidance_scale negative_prompt"),
        (
            "z-image-odd",
            "negative_prompt cfg_normalization cfg_truncation",
            "true_cfg_scale attention_share dense_ratio",
        ),
    ],
)
def test_only_the_fields_that_the_model_takes_are_described(tmp_path, model, taken, left_out):
    with Server(tmp_path, "--model", DATA / model) as server:
        fields = set(Description(server).fields("VideoRequest"))
    assert fields >= set(taken.split()) and not fields & set(left_out.split())


def test_a_field_that_is_not_described_gets_a_suggestion(api):
    refused = api.call("post", "/v1/videos", json={"prompt": "a", "steps": 2}, status=400)
    assert "Did you mean num_inference_steps?" in refused.json()["error"]["message"]


def test_the_settings_in_a_result_repeat_it(api):
    video = api.server.post("/v1/videos/sync", json=CLIP | {"seed": 2**63 - 1, "timesteps": [900, 500]}).content
    read = api.call("post", "/v1/settings", files={"file": video}).json()
    assert read["request"]["seed"] == str(2**63 - 1) and read["missing"] == []
    assert api.server.post("/v1/videos/sync", json=read["request"]).content == video


def png_with(comment):
    file, info = io.BytesIO(), PngImagePlugin.PngInfo()
    info.add_itxt("Comment", comment)
    Image.new("RGB", (1, 1)).save(file, "png", pnginfo=info)
    return file.getvalue()


def test_a_file_without_usable_settings_is_refused(api):
    record = png_with(json.dumps({"model": "a", "image": "cat.png", "lora": ["ink.safetensors:1"]}))
    assert api.call("post", "/v1/settings", files={"file": record}).json()["missing"] == ["input_reference", "lora"]
    for file in (b"text", record[:40], png_with("a comment"), png_with("{"), png_with('{"model": 1}')):
        assert api.call("post", "/v1/settings", files={"file": file}, status=400).json()["error"]["param"] == "file"
    api.call("post", "/v1/settings", json={}, status=400)
