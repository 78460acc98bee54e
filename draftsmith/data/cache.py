"""The token cache. A source is tokenized once, into memory-mapped Arrow files.

A row has one entry there for each of its samples, or one entry that says why the row was dropped.
"""

import hashlib
import os
from array import array
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from datasets import Features, List, Value
from filelock import FileLock

from draftsmith.data.chat.answers import AnswerWriter
from draftsmith.data.chat.conversation import IMAGE, Conversation, parse_conversation
from draftsmith.data.chat.media import load_image, locate
from draftsmith.data.chat.template import Template, read_template_file
from draftsmith.data.chat.tokens import given_tokens, tokenize
from draftsmith.data.read.rows import TOO_LONG, BadRow
from draftsmith.data.read.sources import Source
from draftsmith.errors import UserError
from draftsmith.files import cache_folder, digest, replacing, stamp
from draftsmith.recipe.schema import DataSettings, VerifierSettings

CACHE_VERSION = 3  # raise it whenever a change of the code changes a row's entries
ROWS_PER_WORKER = 1000
ROWS_PER_BATCH = 64
IMAGE_STAMP = "images.txt"
FEATURES = Features(
    row=Value("int64"),
    input_ids=List(Value("int32")),
    answers=List(List(Value("int32"))),
    image_sizes=List(List(Value("int32"))),
    length=Value("int32"),  # 0 for a dropped row
    chains=Value("int32"),
    opening=Value("int64"),  # equal for conversations whose first user turn is the same
    content=Value("int64"),  # equal for samples with the same tokens, answers and pixels
    # The following describe the whole row, and are set only in its first entry.
    lost=Value("int64"),  # the answer tokens that the length limit has cut off
    image_files=List(Value("string")),
    dropped=Value("string"),
    message=Value("string"),
    warning=Value("string"),
)
STRAY_MARKER = "have an <image> placeholder without an image, and are trained as text. Their images belong in `images`."
UNUSED_REASONING = "have reasoning, which this chat template does not write. Only their answers are trained on."
_BLANK = dict.fromkeys(FEATURES) | dict.fromkeys(("length", "chains", "opening", "content", "lost"), 0)


def tokenized(
    source: Source, settings: DataSettings, verifier: VerifierSettings, template: Template
) -> datasets.Dataset:
    """The source's entries, built if need be."""
    parent = _folder(source, settings, verifier)
    parent.mkdir(parents=True, exist_ok=True)
    # Other ranks wait on a lock, not in a collective, which would time out.
    with FileLock(parent / ".lock"):
        folder = parent / digest(source.version, template.fingerprint)
        # Image files are not part of the folder's name, so their sizes and dates are compared too.
        if folder.exists() and (folder / IMAGE_STAMP).read_text() == _image_stamp(source, table := _load(folder)):
            return table
        with TemporaryDirectory(dir=parent, prefix=".") as scratch:
            fresh = Path(scratch) / "fresh"
            _build(source, settings, template, fresh)
            (fresh / IMAGE_STAMP).write_text(_image_stamp(source, _load(fresh)))
            if folder.exists():
                folder.rename(Path(scratch) / "outdated")
            fresh.rename(folder)
        return _load(folder)


def last_tokenized(source: Source, settings: DataSettings, verifier: VerifierSettings) -> datasets.Dataset | None:
    """The newest entries for these settings, found without a tokenizer or a download."""
    stamps = list(_folder(source, settings, verifier).glob(f"[!.]*/{IMAGE_STAMP}"))
    return _load(max(stamps, key=lambda path: path.stat().st_mtime).parent) if stamps else None


def worker_count(setting: int | None) -> int:
    return min(os.cpu_count() or 1, 8) if setting is None else setting


def _folder(source: Source, settings: DataSettings, verifier: VerifierSettings) -> Path:
    return cache_folder() / digest(
        CACHE_VERSION,
        verifier.model_dump(include={"name", "revision", "trust_remote_code", "mm_processor_kwargs"}),
        settings.model_dump(include={"max_length", "chat_template_kwargs"}),
        read_template_file(settings),
        source.settings.model_dump(exclude={"weight"}),
        [str(path.absolute()) for path in (*source.files, source.given_image_root) if path],
        source.local_digest,
    )


def _load(folder: Path) -> datasets.Dataset:
    return datasets.concatenate_datasets([datasets.Dataset.from_file(str(f)) for f in sorted(folder.glob("*.arrow"))])


def _image_stamp(source: Source, table: datasets.Dataset) -> str:
    names = {name for chunk in table.data["image_files"].chunks for name in chunk.flatten().to_pylist()}
    # A Hub source's relative paths start at the working directory, so a change of that counts as well.
    root = [str(source.image_root(0))] if names and source.hub_id else []
    return digest(root + [stamp(Path(name)) for name in sorted(names)])


def _build(source: Source, settings: DataSettings, template: Template, folder: Path) -> None:
    if not len(source):
        raise UserError(f"{source.name} has no rows.")
    folder.mkdir()
    writer, workers = AnswerWriter(template), min(worker_count(settings.workers), len(source) // ROWS_PER_WORKER)
    datasets.Dataset.from_dict({"row": range(len(source))}).map(
        _entries,
        input_columns="row",
        fn_kwargs={"source": source, "writer": writer, "max_length": settings.max_length, "parent": os.getpid()},
        batched=True,
        batch_size=ROWS_PER_BATCH,
        features=FEATURES,
        num_proc=workers if workers > 1 else None,
        cache_file_name=str(folder / "records.arrow"),
        new_fingerprint="records",
        desc=f"Tokenizing {source.name}",
    )


def _entries(rows: list[int], source: Source, writer: AnswerWriter, max_length: int, parent: int) -> dict[str, list]:
    if os.getpid() != parent:
        torch.set_num_threads(1)  # a forked process hangs in the thread pool that it inherits
    entries = [entry for row in rows for entry in row_entries(source, row, writer, max_length)]
    return {column: [entry[column] for entry in entries] for column in FEATURES}


def row_entries(source: Source, row: int, writer: AnswerWriter, max_length: int) -> list[dict[str, Any]]:
    about: dict[str, Any] = {}
    try:
        fields, pixels = source[row], []
        if "messages" in fields:
            conversation, root = parse_conversation(fields), source.image_root(row)
            about["image_files"] = _image_files(conversation, root)
            # Decoded in full: a truncated file has a sound header, and must not stop the run hours later.
            images = (load_image(ref, root) for ref in conversation.images)
            pixels = [(image.size, _hash64(image.tobytes())) for image in images]
            samples, about["lost"] = tokenize(conversation, [size for size, _ in pixels], writer, max_length)
            about["warning"] = _warning(conversation, writer)
            first: list[Any] = next((m["content"] for m in conversation.messages if m["role"] == "user"), [])
            opening: Any = (first, pixels[: first.count(IMAGE)])
        else:
            samples, about["lost"] = given_tokens(fields, writer.template, max_length)
            opening = [sample.input_ids[: sample.answers[0][0]] for sample in samples]
        if "absent_column" in fields:
            about["warning"] = f"have nothing in the mapped column `{fields['absent_column']}`."
        if not samples:
            raise BadRow(TOO_LONG)
    except BadRow as problem:
        message = f"{source.place(row)}: {problem}".encode(errors="replace").decode()
        return [_BLANK | about | {"row": row, "dropped": problem.reason, "message": message, "warning": None}]

    entries: list[dict[str, Any]] = []
    for sample in samples:
        rest = ascii((sample.answers, pixels[: len(sample.image_sizes)])).encode()
        numbers = {"opening": _hash64(ascii(opening).encode()), "content": _hash64(array("i", sample.input_ids), rest)}
        sizes = {"length": len(sample.input_ids), "chains": sample.chains}
        entries.append(_BLANK | vars(sample) | {"row": row} | numbers | sizes | ({} if entries else about))
    return entries


def _image_files(conversation: Conversation, root: Path) -> list[str]:
    named = (ref for ref in conversation.images if isinstance(ref, str) and not ref.startswith("data:"))
    return [str(locate(ref, root))[:4096].encode(errors="replace").decode() for ref in named]


def _warning(conversation: Conversation, writer: AnswerWriter) -> str | None:
    if writer.template.vision and conversation.has_stray_marker:
        return STRAY_MARKER
    if any("reasoning" in answer for answer in conversation.answers.values()) and not writer.writes_reasoning:
        return UNUSED_REASONING
    return None


def _hash64(*parts: Any) -> int:
    return int.from_bytes(hashlib.sha256(b"".join(parts)).digest()[:8], signed=True)


def count_targets(files: list[Path], repeats: np.ndarray, vocab_size: int) -> np.ndarray:
    """How often each token is a draft's target in a source's cached entries, each taken `repeats` times.

    The count of the whole source is cached, so only the entries with an unusual number of repeats are read again.
    """
    if not (whole := files[0].with_name("counts.npy")).exists():
        with replacing(whole) as partial, partial.open("wb") as file:
            np.save(file, _count(files, np.ones_like(repeats), vocab_size))
    usual = np.bincount(repeats).argmax()
    return usual * np.load(whole) + _count(files, repeats - usual, vocab_size)


def _count(files: list[Path], repeats: np.ndarray, vocab_size: int) -> np.ndarray:
    counts = np.zeros(vocab_size, np.int64)
    # Streamed, because the pages of a mapped file that have been read count as the process's memory.
    for batch in (batch for file in files if repeats.any() for batch in pa.ipc.open_stream(pa.OSFile(str(file)))):
        own, repeats = repeats[: len(batch)], repeats[len(batch) :]
        if own.any():
            input_ids, answers = batch["input_ids"].flatten().to_numpy(), batch["answers"]
            entry = answers.value_parent_indices().to_numpy()
            spans = answers.flatten().flatten().to_numpy().reshape(-1, 2) + np.array([1, 0])
            edges = (spans + batch["input_ids"].offsets.to_numpy()[entry, None]).ravel()
            # The tokens fall into runs that are by turns outside and inside an answer.
            weights = np.insert(own[entry], np.arange(len(entry) + 1), 0)
            np.add.at(counts, input_ids, weights.repeat(np.diff(edges, prepend=0, append=len(input_ids))))
    return counts
