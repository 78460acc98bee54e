"""What a timing depends on, in words that can be published: the hardware, the dtype and vLLM's arguments."""

import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import torch

SECRET_FLAG = r"api.key|hf.token|secret|password"
PATH_OR_PROSE = r"[/\\]|\w+ \w+ \w+"
HIDDEN = "HIDDEN"


def read_conditions(log: Path | None, arguments: Sequence[str], hardware: str | None) -> dict[str, object]:
    """`log` is that of a server on this machine. Of a server at a URL, only what the user says is known."""
    if log is None:
        return {"hardware": hardware, "dtype": None, "vllm_arguments": None}
    text = log.read_text(errors="replace")
    dtype, device = re.search(r"\bdtype=torch\.(\w+)", text), re.search(r"\bdevice_config=(\w+)", text)
    hardware = hardware or _local_hardware(device[1] if device else None)
    return {
        "hardware": hardware,
        "dtype": dtype and dtype[1],
        "vllm_arguments": without_secrets(arguments, PATH_OR_PROSE),
    }


def without_secrets(arguments: Sequence[str], private_values: str | None = None) -> list[str]:
    """The arguments without keys, and without the values in which the pattern `private_values` is found."""
    words, flag = [], ""
    for word in arguments:
        name, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
        flag = name or flag
        is_private = value and (re.search(SECRET_FLAG, flag) or (private_values and re.search(private_values, value)))
        words.append(f"{name}{equals}{HIDDEN if is_private else value}")
    return words


def _local_hardware(device: str | None) -> str | None:
    if device != "cpu" and torch.cuda.is_available():
        return torch.cuda.get_device_name()
    if device not in ("cpu", None):
        return None  # vLLM's environment can see a device that this one cannot
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", info.read_text() if info.exists() else "")
    return f"{os.cpu_count()} CPU cores ({name[1] if name else platform.machine()})"
