"""The one store of the verifier's answers, by request. `train` and `regenerate` share it.

Every process appends to a shard of its own, so no lock is needed, not even between nodes on a shared disk.
"""

import json
import os
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from draftsmith.data.chat.template import Template
from draftsmith.data.shapes.conversation import Conversation, Message
from draftsmith.data.shapes.writing import openai_row
from draftsmith.engine.support import model_overrides
from draftsmith.files import PRIVATE, cache_folder, digest
from draftsmith.recipe.schema import Recipe
from draftsmith.verifier.answers import Decoding
from draftsmith.verifier.identity import VerifierIdentity

INDEX_ENTRY = np.dtype([("key", "<u8"), ("offset", "<u8")])  # the start of a key, and where its line begins


def store_folder() -> Path:
    return cache_folder() / "answer-store"


class _OpenShard(NamedTuple):
    pid: int  # of the process that writes it
    lines_descriptor: int
    index_descriptor: int


class Shards:
    """Values by key. A shard has a line for each, with a checksum, and an index that is written after the line.

    A kill can therefore cost only the value that is being written. A damaged value counts as absent.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writer: _OpenShard | None = None
        self.refresh()

    def refresh(self) -> None:
        """Read the shards' indexes again. `get` finds only the values that were put before the last refresh."""
        self._files = []
        parts = [np.empty(0, INDEX_ENTRY)]
        for index in sorted(self.folder.glob("*.index")):  # oldest first: if two shards have a key, the older wins
            with suppress(PermissionError):  # it is another user's
                parts.append(np.fromfile(index, INDEX_ENTRY, index.stat().st_size // INDEX_ENTRY.itemsize))
                self._files.append(index.with_suffix(".lines"))
        entries = np.concatenate(parts)
        order = np.argsort(entries["key"], kind="stable")
        self._keys = entries["key"][order]
        self._offsets = entries["offset"][order]
        entries_per_file = [len(part) for part in parts[1:]]
        self._file_numbers = np.repeat(np.arange(len(self._files)), entries_per_file)[order]

    def __len__(self) -> int:
        return len(self._keys)

    @property
    def version(self) -> str:
        """A digest that is the same on nodes that see the same values."""
        return digest([file.name for file in self._files], len(self))

    def get(self, key: str) -> Any:
        for line in self._lines_that_may_have(key):
            text = line.partition(b" ")[2]
            if line == _line(key, text):
                return json.loads(text)
        return None

    def put(self, key: str, value: Any) -> None:
        if not self._writer or self._writer.pid != os.getpid():  # a forked process starts a shard of its own
            self._writer = self._new_shard()
        line = _line(key, json.dumps(value).encode() + b"\n")
        offset = os.lseek(self._writer.lines_descriptor, 0, os.SEEK_END)
        _write_all(self._writer.lines_descriptor, line)
        _write_all(self._writer.index_descriptor, np.array([(_start_of(key), offset)], INDEX_ENTRY).tobytes())

    def close(self) -> None:
        """On a network disk, other nodes see a file's end only after this."""
        if self._writer:
            os.close(self._writer.lines_descriptor)
            os.close(self._writer.index_descriptor)
        self._writer = None

    def _new_shard(self) -> _OpenShard:
        self.folder.mkdir(parents=True, exist_ok=True)
        name = self.folder / f"{time.time_ns():020}-{uuid.uuid4().hex[:8]}"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        lines = os.open(f"{name}.lines", flags, PRIVATE)
        index = os.open(f"{name}.index", flags, PRIVATE)
        return _OpenShard(os.getpid(), lines, index)

    def _lines_that_may_have(self, key: str) -> Iterator[bytes]:
        start = _start_of(key)
        for entry in range(self._keys.searchsorted(start), self._keys.searchsorted(start, "right")):
            with suppress(OSError, ValueError), self._files[self._file_numbers[entry]].open("rb") as file:
                file.seek(int(self._offsets[entry]))
                yield file.readline()


def _start_of(key: str) -> np.uint64:
    return np.uint64(int(key[:16], 16))


def _line(key: str, text: bytes) -> bytes:
    return f"{key}-{zlib.crc32(text):08x} ".encode() + text


def _write_all(descriptor: int, content: bytes) -> None:
    while content:
        written = os.write(descriptor, content)
        content = content[written:]


class AnswerStore:
    """The answers of one verifier under one decoding."""

    def __init__(self, recipe: Recipe, identity: VerifierIdentity, template: Template, decoding: Decoding) -> None:
        verifier = recipe.verifier
        self.template = template
        self.decoding = decoding
        overrides = [] if recipe.engine.urls else model_overrides(recipe.engine.args)
        self._verifier = digest(identity.weights, identity.tokenizer, template.identity, verifier.dtype, overrides)
        sampling = {"temperature": decoding.temperature} | decoding.options
        self._sampling = {name: float(value) for name, value in sampling.items()}  # 1 and 1.0 are the same
        for_images = [identity.processor, verifier.mm_processor_kwargs]
        for_videos = [*for_images, verifier.media_io_kwargs, verifier.outer_video_markers]
        self._media_settings = {"image": digest(for_images), "video": digest(for_videos)}
        self.shards = Shards(store_folder() / self._verifier)

    def key(self, request: Conversation, repeat: int = 0) -> str:
        """A digest of all that decides the answer, except its length limit.

        `repeat` counts the equal rows before this one, so that each of them gets its own sampled answer.
        """
        media = (self._media_settings[item.kind] + item.content_digest for item in request.media)
        row = openai_row(replace(request, template_arguments={}), media)
        # Digested as text, because the order of a tool's parameters and of a schema's fields changes the answer.
        ordered = json.dumps([row, request.constraints, sorted(request.template_arguments.items())], default=str)
        return digest(self._verifier, ordered, self._sampling, repeat)

    def get(self, key: str) -> Message | None:
        """An answer that has ended by itself holds for every length limit that it fits."""
        for candidate in (self.with_limit(key), key):
            stored = self.shards.get(candidate)
            if stored and stored["length"] <= self.decoding.max_tokens:
                return stored["answer"]
        return None

    def put(self, key: str, answer: Message, length: int) -> None:
        """`length` is 0 if the server has not told it."""
        limit = self.decoding.max_tokens
        if answer.get("finish_reason") == "length" or self.shards.get(key):
            key = self.with_limit(key)
        self.shards.put(key, {"answer": answer, "length": min(length or limit, limit)})

    def with_limit(self, key: str) -> str:
        return digest(key, self.decoding.max_tokens)
