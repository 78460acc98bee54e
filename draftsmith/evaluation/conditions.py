"""What a timing depends on, in words that can be published: the hardware, the dtype and vLLM's arguments."""

import os
import platform
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

SECRET = r"api.key|hf.token|secret|password"
# Any other text among a user's arguments may be private, such as a host, a model's name or a template's argument.
PUBLIC_FLAG = r"dtype$|quantization$|backend$|^-q$"
PUBLIC_VALUE = r"-?[\d.]+[kKmMgG]?|true|false|auto"


def read_conditions(log_file: Path | None, arguments: Sequence[str], hardware: str | None) -> dict[str, object]:
    """`log_file` is that of a server on this machine. Of a server at a URL, only what the user says is known."""
    if log_file is None:
        return {"hardware": hardware, "dtype": None, "vllm_arguments": None}
    text = log_file.read_text(errors="replace")
    dtype, device = re.search(r"\bdtype=torch\.(\w+)", text), re.search(r"\bdevice_config=(\w+)", text)
    return {
        "hardware": hardware or _local_hardware(device[1] if device else None),
        "dtype": dtype and dtype[1],
        "vllm_arguments": _replacing_values(arguments, _is_private, "HIDDEN"),
    }


def without_secrets(arguments: Sequence[str]) -> list[str]:
    """For a line that the user is to run, with a placeholder in the place of each key."""
    return _replacing_values(arguments, _is_secret, "YOUR_SECRET")


def _is_secret(flag: str, value: str) -> bool:
    return bool(re.search(SECRET, flag + value if value.startswith("{") else flag))  # a JSON value has keys of its own


def _is_private(flag: str, value: str) -> bool:
    return _is_secret(flag, value) or not (re.search(PUBLIC_FLAG, flag) or re.fullmatch(PUBLIC_VALUE, value))


def _replacing_values(arguments: Sequence[str], is_replaced: Callable[[str, str], bool], text: str) -> list[str]:
    words, flag = [], ""
    for word in arguments:
        name, equals, value = word.partition("=") if word.startswith("-") else ("", "", word)
        flag = name or flag
        words.append(f"{name}{equals}{text if value and is_replaced(flag, value) else value}")
    return words


def _local_hardware(device: str | None) -> str | None:
    if device != "cpu" and torch.cuda.is_available():
        return torch.cuda.get_device_name()
    if device not in ("cpu", None):
        return None  # vLLM's environment can see a device that this one cannot
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.+)", info.read_text() if info.exists() else "")
    return f"{os.cpu_count()} CPU cores ({name[1] if name else platform.machine()})"
