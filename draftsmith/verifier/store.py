"""Captured states on disk. A file's name is a digest of all that decides its content, so none is ever stale."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from draftsmith.errors import UserError
from draftsmith.files import flush_to_disk, replacing
from draftsmith.spec import HeadSpec

FORMAT_VERSION = 1


@dataclass(frozen=True)
class StateStore:
    folder: Path

    def __contains__(self, key: str) -> bool:
        return (self.folder / f"{key}.safetensors").exists()

    def get(self, key: str) -> dict[str, torch.Tensor]:
        try:
            return load_file(self.folder / f"{key}.safetensors")
        except (SafetensorError, FileNotFoundError):
            raise UserError(f"{self.folder / key}.safetensors is damaged or gone. Remove it, and run again.") from None

    def put(self, key: str, tensors: dict[str, torch.Tensor]) -> None:
        write_tensors(self.folder / f"{key}.safetensors", tensors)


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
        flush_to_disk(partial)


def stored_bytes(spec: HeadSpec, dtype: torch.dtype, tokens: int, chains: int) -> int:
    state = spec.hidden_size * dtype.itemsize
    return tokens * len(spec.aux_layers) * state + chains * (state + torch.int64.itemsize + torch.float32.itemsize)
