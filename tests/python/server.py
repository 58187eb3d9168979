"""`upslope serve` on a free port of this machine's loopback."""

import re
import resource
import signal
import subprocess
import time
from pathlib import Path

import httpx
from support import PROGRAM

PICTURE = {"prompt": "a red ball", "size": "32x32", "num_inference_steps": 2}
CLIP = PICTURE | {"num_frames": 5, "seed": 42}
ENDLESS = {"prompt": "a red ball", "num_inference_steps": 1000}


class Server(httpx.Client):
    def __init__(self, folder, *flags, key=None, program=PROGRAM, port=0):
        self.log = folder / "log"
        line = [program, "serve", "--device", "cpu", "--port", str(port), "--output_dir", folder / "jobs", *flags]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(line + (["--api_key", key] if key else []), stderr=log)
        until(lambda: " at http" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        self.url = re.findall(r"http://\S+", self.log.read_text())[0].replace("0.0.0.0", "127.0.0.1")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        super().__init__(base_url=self.url, headers=headers, timeout=120, trust_env=False)

    def __exit__(self, *error):
        super().__exit__(*error)
        self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(30)
        finally:
            self.process.kill()

    def order(self, fields):
        return self.post("/v1/videos", json=fields).raise_for_status().json()["id"]

    def job(self, name):
        return self.get(f"/v1/videos/{name}").json()

    def video(self, name):
        until(lambda: self.job(name)["status"] in ("completed", "failed"))
        return self.get(f"/v1/videos/{name}/content").raise_for_status().content

    def limit_file_size(self, size):
        resource.prlimit(self.process.pid, resource.RLIMIT_FSIZE, (size, size))

    def anonymous_bytes(self):
        return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[0])


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
