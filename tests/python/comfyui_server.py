"""A headless ComfyUI on a free port of this machine's loopback, with the node pack and the tests' own nodes."""

import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx
from safetensors.torch import load_file
from server import until
from support import ROOT

import upslope


class GraphError(Exception):
    pass


def node(kind, **inputs):
    """Returns a node of a graph. An input may be another node, which stands for that node's first output."""
    return {"class_type": kind, "inputs": inputs}


def helper(kind, **spec):
    return node(kind, spec=json.dumps(spec))


class ComfyUI(httpx.Client):
    def __init__(self, checkout, folder):
        self.folder, self.log, self.turns = folder, folder / "log", itertools.count()
        for name in ("custom_nodes", "models/diffusion_models", "models/loras", "user"):
            (folder / name).mkdir(parents=True)
        (folder / "custom_nodes/upslope").symlink_to(ROOT / "comfyui")
        (folder / "custom_nodes/testing").symlink_to(Path(__file__).with_name("comfyui_nodes"))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        line = [os.environ.get("UPSLOPE_TEST_COMFYUI_PYTHON", sys.executable), Path(checkout).resolve() / "main.py"]
        line += ["--cpu", "--listen", "127.0.0.1", "--port", str(port), "--disable-api-nodes", "--disable-auto-launch"]
        line += ["--base-directory", folder, "--database-url", "sqlite:///:memory:"]
        line += ["--cache-lru", "1000"]  # Otherwise any graph drops the last one's model, whether or not /free works.
        paths = [str(Path(upslope.__file__).parents[1]), os.environ.get("UPSLOPE_TEST_COMFYUI_PACKAGES")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(line, stdout=log, stderr=log, env=environment)
        super().__init__(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    def __enter__(self):
        try:
            until(lambda: f"go to: {self.base_url}" in self.log.read_text() or self.process.poll() is not None)
            assert self.process.poll() is None, self.log.read_text()
        except BaseException:
            self.process.kill()
            raise
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self.process.kill()
        self.process.wait()

    def run(self, last):
        """Runs the graph that ends in a node, and returns that node's outputs."""
        graph = {}

        def add(node):
            inputs = {name: [add(x), 0] if isinstance(x, dict) else x for name, x in node["inputs"].items()}
            flat = node | {"inputs": inputs}
            return graph.setdefault(json.dumps(flat), (str(len(graph)), flat))[0]

        name = add(last)
        answer = self.post("/prompt", json={"prompt": dict(graph.values())})
        assert answer.is_success, answer.text
        job = answer.json()["prompt_id"]
        until(lambda: self.get(f"/history/{job}").json())
        history = self.get(f"/history/{job}").json()[job]
        for kind, details in history["status"]["messages"]:
            if kind == "execution_error":
                raise GraphError(details["exception_message"] + "".join(details["traceback"][-4:]))
        return history["outputs"].get(name)

    def latents(self, sampler):
        saved = self.run(node("SaveLatent", samples=sampler, filename_prefix=f"latents{next(self.turns)}"))
        return load_file(self.folder / "output" / saved["latents"][0]["filename"])["latent_tensor"]

    def set_machine(self, **spec):
        self.run(helper("set_machine", turn=next(self.turns), **spec))

    def state(self, device="cpu"):
        return self.get(f"/upslope_state/{device}").raise_for_status().json()

    def free(self, **flags):
        """ComfyUI looks at the flags when it has run a graph, so after two graphs it has acted on them."""
        self.post("/free", json=flags).raise_for_status()
        for _ in range(2):
            self.run(helper("do_nothing"))
