"""The manual's code blocks, and a shell that runs their commands as a reader would."""

import os
import re
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from tests.support.jobs import ON_CPU
from tests.support.processes import ROOT, free_port

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# The worked examples, by their pages. They name files of their own, and tests/engine/test_examples.py runs them.
EXAMPLES = {
    "vision.md": "Example: a log with images and tools",
    "your-traffic.md": "Example: a quantized verifier that thinks",
    "serving.md": "Example: fine-tuning and publishing another trainer's head",
}


def example(page_name):
    text = (ROOT / "docs" / page_name).read_text()
    _, rest = text.split(f"## {EXAMPLES[page_name]}\n")
    return rest.partition("\n## ")[0]


def without_example(page):
    if page.name in EXAMPLES:
        return page.read_text().replace(example(page.name), "")
    return page.read_text()


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def commands(text):
    """Each as its words."""
    lines = "".join(blocks(text, "sh")).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def own_words(command):
    """What reaches draftsmith's command line, or None for another program's command."""
    if "train/sweep.py" in command:
        return ["sweep", *command[command.index("train/sweep.py") + 1 :]]
    if {"train/eagle3.py", "train/slurm.sh", "train/slurm_served.sh"} & {*command}:
        return ["train", *command[max(n for n, word in enumerate(command) if word.startswith("train/")) + 1 :]]
    return command[command.index("draftsmith") + 1 :] if "draftsmith" in command else None


@dataclass
class Shell:
    folder: Path
    variables: dict = field(default_factory=dict)

    def install(self, name, script):
        (program := self.folder / "bin" / name).parent.mkdir(exist_ok=True)
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)

    def use_hub(self, hub):
        self.variables |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(self.folder / "hf"), "HF_HUB_DISABLE_XET": "1"}
        for name, path in (("HF_HUB_CACHE", "hub"), ("HF_TOKEN_PATH", "token")):
            self.variables[name] = str(self.folder / "hf" / path)
        self.variables |= {"HF_TOKEN": "", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}  # the reader has yet to log in

    def save_recipes(self, text):
        """Those that open with their file's name."""
        for block in blocks(text, "yaml"):
            if found := re.match(r"# (\w+\.yaml)", block):
                (self.folder / found[1]).write_text(block)

    def start(self, command):
        if command[0] == "accelerate":
            command = [*command[:2], "--main_process_port", str(free_port()), *command[2:]]
        if "=" in command[0]:
            command = ["env", *command]
        path = {"PATH": f"{self.folder / 'bin'}{os.pathsep}{ON_CPU['PATH']}"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=self.folder, env=os.environ | ON_CPU | self.variables | path, **pipes)

    def run(self, command):
        """What it printed. Only a launcher may have anything to say on stderr."""
        if command[0] == "export":
            self.variables |= dict([command[1].split("=")])
            return ""
        if command == ["hf", "auth", "login"]:
            command = [*command, "--token", "hf_write"]
        if command[:2] == ["draftsmith", "push"]:  # the head of a tiny random verifier is never worth serving
            command = [*command, "--force"]
        process = self.start(command)
        printed, complaints = process.communicate(timeout=900)
        sys.stdout.write(f"$ {shlex.join(command)}\n{printed}{complaints}")
        assert process.returncode == 0
        assert command[0] != "draftsmith" or not complaints
        assert "Warning" not in complaints
        return printed
