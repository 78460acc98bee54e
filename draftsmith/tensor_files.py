"""Writing a safetensors file: whole or not at all, and readable by a server."""

import os
import re
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from draftsmith.files import replacing


def write_tensors(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    with replacing(path) as partial:
        try:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial, {"format": "pt"})
        except SafetensorError as error:
            if not (found := re.search(r"os error (\d+)", str(error))):
                raise
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from None
        # safetensors makes its files private, and a server often runs as another user.
        partial.chmod(path.parent.stat().st_mode & 0o666)
