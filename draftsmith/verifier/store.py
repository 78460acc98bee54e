"""Captured states on disk. A file's name is a digest of all that decides its content, so none is ever stale."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from draftsmith.errors import UserError
from draftsmith.spec import HeadSpec
from draftsmith.tensor_files import write_tensors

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


def stored_bytes(spec: HeadSpec, dtype: torch.dtype, tokens: int, chains: int) -> int:
    state = spec.hidden_size * dtype.itemsize
    return tokens * len(spec.aux_layers) * state + chains * (state + torch.int64.itemsize + torch.float32.itemsize)
