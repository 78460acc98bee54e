"""Single tensors from a verifier's safetensors files, on disk or on the Hub, without fetching the rest."""

import hashlib
import json
import math
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import get_session, hf_hub_url, try_to_load_from_cache
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from transformers import PreTrainedConfig
from transformers.utils import cached_file
from transformers.utils.hub import cached_files

from draftsmith.downloads import OFFLINE_MEND, UNLOADABLE, loading
from draftsmith.errors import UserError
from draftsmith.files import digest, file_digest, read_json
from draftsmith.recipe.schema import VerifierSettings

FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
WEIGHTS_FILES = [name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")]
FINGERPRINT_TENSORS, FINGERPRINT_VALUES = 12, 1024
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


def fingerprint(verifier: VerifierSettings, config: PreTrainedConfig) -> str | None:
    """A hash of a few values from the last decoder layer, which fine-tuning changes. None if they cannot be read."""
    last_layer = rf"^(?!.*(vis|mtp)).*\.layers\.{config.get_text_config().num_hidden_layers - 1}\."
    files, sampled = _Files(verifier), hashlib.sha256()
    try:
        # Saving a model again can change its prefix, its experts' layout and its dtype, and must not change this.
        names = {re.sub(last_layer, "", name): name for name in files.names if re.match(last_layer, name)}
        chosen = sorted((short for short in names if "experts" not in short), reverse=True)[:FINGERPRINT_TENSORS]
        for short in chosen:
            if (values := files.values(names[short], FINGERPRINT_VALUES)) is not None:
                sampled.update(values.bfloat16().float().numpy().tobytes())
    except UNLOADABLE:
        return None
    return sampled.hexdigest()[:16] if chosen else None


def weights_digest(verifier: VerifierSettings) -> str:
    """Of every byte of the weights and the config, wherever they are. It downloads them."""
    options = {"revision": verifier.revision, "_raise_exceptions_for_missing_entries": False}
    with loading(f"the weights of '{verifier.name}'"):
        for name in WEIGHTS_FILES:
            if found := cached_file(verifier.name, name, **options):
                names = sorted(set(read_json(Path(found))["weight_map"].values())) if "index" in name else [name]
                paths = cached_files(verifier.name, ["config.json", *names], revision=verifier.revision)
                with ThreadPoolExecutor(8) as pool:
                    return digest(list(pool.map(file_digest, map(Path, paths))))
        # transformers gives the same answer for a file that is not there and for a Hub that it cannot reach.
        mend = "" if verifier.is_local else f"\n{OFFLINE_MEND}"
        raise UserError(f"Found neither model.safetensors nor pytorch_model.bin for '{verifier.name}'.{mend}")


def embedding_table(verifier: VerifierSettings, config: PreTrainedConfig) -> torch.Tensor:
    files = _Files(verifier)
    with loading(f"the embeddings of '{verifier.name}'"):
        names = [name for name in files.names if name.endswith("embed_tokens.weight") and "mtp" not in name]
        if not names or (values := files.values(names[0])) is None:
            raise ValueError("it has no float embed_tokens.weight")
    return values.view(-1, config.get_text_config().hidden_size)


class _Files:
    def __init__(self, verifier: VerifierSettings) -> None:
        self.verifier = verifier
        self._headers: dict[str, tuple[dict[str, Any], int]] = {}

    @cached_property
    def names(self) -> dict[str, str]:
        """Each tensor's file."""
        try:
            index = cached_file(self.verifier.name, "model.safetensors.index.json", revision=self.verifier.revision)
        except OSError:
            return dict.fromkeys(self._header("model.safetensors")[0], "model.safetensors")
        return read_json(Path(index))["weight_map"]

    def values(self, name: str, limit: int | None = None) -> torch.Tensor | None:
        """The tensor's first values, or None if it is quantized."""
        header, data_start = self._header(self.names[name])
        if (dtype := FLOATS.get(header[name]["dtype"])) is None:
            return None
        count = math.prod(header[name]["shape"])
        start, size = data_start + header[name]["data_offsets"][0], min(count, limit or count) * dtype.itemsize
        return torch.frombuffer(bytearray(self._read(self.names[name], start, size)), dtype=dtype)

    def _header(self, file: str) -> tuple[dict[str, Any], int]:
        if file not in self._headers:
            size = min(int.from_bytes(self._read(file, 0, 8), "little"), MAX_HEADER_BYTES)
            self._headers[file] = json.loads(self._read(file, 8, size)), 8 + size
        return self._headers[file]

    def _read(self, file: str, start: int, size: int) -> bytes:
        name, revision = self.verifier.name, self.verifier.revision
        path = Path(name) / file if self.verifier.is_local else try_to_load_from_cache(name, file, revision=revision)
        if isinstance(path, str | Path):
            with Path(path).open("rb") as opened:
                opened.seek(start)
                return opened.read(size)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"}
        with get_session().stream(
            "GET", hf_hub_url(name, file, revision=revision), headers=headers, timeout=60
        ) as reply:
            hf_raise_for_status(reply)
            if reply.status_code != 206:
                raise OSError("the Hub's mirror does not serve parts of files")
            return reply.read()
