"""The docs' links lead somewhere, and the manual's examples work.

On a page in MANUAL, the language of a fenced block says what happens to it:

- `console`: each command after a `$` runs, and must print the lines that follow it. `...` stands for any text.
- `python`: the block runs as a script, and must print the lines of an `output` block that follows it. A block that
  does not start with `import` continues the previous script.
- `py`: the fragment needs a card or several ranks, and is not run.
- `sh`: the commands need a real model, a card or a build, so only their flags are checked.

A page's blocks run in order, in one temporary folder, on the bundled model on the CPU.
"""

import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from server import Server
from support import PROGRAM, ROOT

import upslope

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
NAMES = (
    "adding-a-model checkpoints debugging editing families first-video hubs layers models moe page parallel python "
    "ranks server shortcuts training usage"
)
MANUAL = [ROOT / "README.md", *(ROOT / f"docs/{name}.md" for name in NAMES.split())]

# The fine-tuning guide takes minutes as it is written. These apply to both the commands and their output.
SHRUNK = {"--max_train_steps 500": "--max_train_steps 2", "500 steps": "2 steps"}
# The server listens on a free port of loopback, which takes the place of this one.
SHOWN_URL = "http://127.0.0.1:8000"
# Times, memory, computed fractions and the processor differ from one machine to another.
VARYING = r"\d+ min \d+ s\b|[\d.]+ ?(?:ms|s|[KMG]iB)\b|\d+\.\d{3,}|(?<= )[\d.]+(?= +ok)|(?<=^cpu ).*(?= free)"

FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FLAG = re.compile(r"(?<![\w-])--[a-z]\w+")


def blocks_of(page, *languages):
    return [(language, text) for language, text in FENCE.findall(page.read_text()) if language in languages]


def prose_of(page):
    return FENCE.sub("", page.read_text())


def anchors_of(page):
    """Returns the anchors that GitHub makes from the page's headings."""
    anchors = []
    for heading in re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE):
        anchor = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        repeats = sum(bool(re.fullmatch(rf"{anchor}(-\d+)?", earlier)) for earlier in anchors)
        anchors.append(f"{anchor}-{repeats}" if repeats else anchor)
    return anchors


def is_broken(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return not target.exists() or (anchor != "" and anchor not in anchors_of(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose_of(page)))
    assert [link for link in links if "://" not in link and is_broken(page, link)] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@functools.cache
def printed_by(*arguments):
    return subprocess.run([PROGRAM, *arguments], capture_output=True, text=True, check=True).stdout


def flags_of(command):
    return set(re.findall(r"^  (--\w+)", printed_by(command, "--help"), re.MULTILINE)) | {"--help"}


def all_flags():
    commands = re.findall(r"^  (\w+)  ", printed_by("--help"), re.MULTILINE)
    return {flag for command in commands for flag in flags_of(command)}


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_flags_in_the_manual_exist(page):
    spans = re.findall(r"`([^`]+)`", prose_of(page))
    assert {flag for span in spans if span.startswith("--") for flag in FLAG.findall(span)} - all_flags() == set()
    commands = [text.replace("\\\n", "") for _, text in blocks_of(page, "sh")] + spans
    for command, rest in re.findall(r"\bupslope ([a-z]+)(.*)", "\n".join(commands)):
        assert set(FLAG.findall(rest)) - flags_of(command) == set(), f"upslope {command}{rest}"


def test_every_flag_is_documented():
    assert all_flags() - {flag for page in PAGES for flag in FLAG.findall(page.read_text())} == set()


def test_the_table_of_memory_gives_what_plan_predicts():
    rows = re.findall(r"\| `([\w.-]+)` \| ([\d.]+ GiB) \|", (ROOT / "docs/models.md").read_text())
    assert rows
    for model, memory in rows:
        assert f" {memory} " in printed_by("plan", "--model", model, "--hardware", "h100"), model


def examples_of(page):
    """Returns each example as a shell command, with the lines that the page shows as its output."""
    examples = []
    for language, text in blocks_of(page, "console", "python", "output"):
        for written, smaller in SHRUNK.items():
            text = text.replace(written, smaller)
        if language == "python":
            if text.startswith("import "):
                examples.append((shlex.join([sys.executable, "-B", "-c", ""]), []))
            command, shown = examples.pop()
            examples.append((command + shlex.quote(text), shown))  # the shell joins adjacent quoted strings
            continue
        for line in text.replace("\\\n", "").splitlines():
            if line.startswith("$ "):
                examples.append((line[2:], []))
            else:
                examples[-1][1].append(line)
    return examples


def assert_shows(output, shown):
    def steady(line):
        return " ".join(re.sub(VARYING, "#", line).split())

    lines = map(steady, output.splitlines())  # an iterator, so the lines must come in order
    for line in shown:
        pattern = ".*".join(map(re.escape, steady(line).split("...")))
        assert line == "..." or any(re.fullmatch(pattern, found) for found in lines), f"{line}\nis not in\n{output}"


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A folder that looks like a checkout, for a user who has no card, no settings and no hub."""
    for name in ("examples", "models"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "build").symlink_to(PROGRAM.parents[1])
    for name in list(os.environ):
        if re.fullmatch(r"XDG_\w+|ASCEND_HOME_PATH|UPSLOPE_API_KEY|\w+_proxy", name, re.IGNORECASE):
            monkeypatch.delenv(name)
    tools = [PROGRAM.parent, os.environ["PATH"], ROOT / ".deps/tools/bin"]
    monkeypatch.setenv("PATH", os.pathsep.join(map(str, tools)))
    monkeypatch.setenv("PYTHONPATH", str(Path(upslope.__file__).parents[1]))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # more threads would spin while other tests hold the cores
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run(command):
    """Runs a command in bash, with the variables that the earlier ones set."""
    script = f"set -ae -o pipefail\n[ ! -f .variables ] || . ./.variables\n{command}\nexport -p > .variables"
    return subprocess.run(
        ["bash", "-c", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300
    )


@pytest.mark.long
@pytest.mark.parametrize("page", [page for page in MANUAL if examples_of(page)], ids=lambda page: page.name)
def test_examples_work(page, checkout):
    with ExitStack() as servers:
        url = None
        for command, shown in examples_of(page):
            if command.startswith("upslope serve"):
                if not (shutil.which("curl") and shutil.which("jq")):
                    pytest.skip("the server's examples need curl and jq")
                assert "--host" not in command, "the server must stay on loopback"
                server = Server(checkout, *shlex.split(command)[2:])
                servers.push(server)
                url = server.url
                assert_shows(server.log.read_text().replace(url, SHOWN_URL), shown)
                continue
            assert url or SHOWN_URL not in command, "the page has started no server"
            done = run(command.replace(SHOWN_URL, url or ""))
            print(f"$ {command}\n{done.stdout}")
            assert done.returncode == (2 if any(line.startswith("upslope: error:") for line in shown) else 0)
            assert_shows(done.stdout, shown)
            for name in re.findall(r"(?:--output|-o|>) ([\w.]+)", command):
                assert (checkout / name).stat().st_size > 0
