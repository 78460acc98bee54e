"""The draft vocabulary: the verifier's tokens that the head can propose."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from draftsmith.files import replacing


def most_frequent(counts: np.ndarray, size: int) -> torch.Tensor:
    """Ascending ids of the `size` most frequent tokens. Ties go to low ids, which BPE gives to common tokens."""
    return torch.from_numpy(np.sort(np.argsort(-counts, kind="stable")[:size]))


def coverage(counts: np.ndarray, draft_ids: torch.Tensor) -> float:
    """The share of the counted tokens that the head can propose."""
    return float(counts[draft_ids.numpy()].sum() / counts.sum())


def count_targets(files: list[Path], repeats: np.ndarray, vocab_size: int) -> np.ndarray:
    """How often each token is a draft's target in a source's cached records, each taken `repeats` times.

    The count of the whole source is kept beside them, so only the records that differ from the usual are counted again.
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
            record = answers.value_parent_indices().to_numpy()
            spans = answers.flatten().flatten().to_numpy().reshape(-1, 2) + np.array([1, 0])
            edges = (spans + batch["input_ids"].offsets.to_numpy()[record, None]).ravel()
            # The tokens fall into runs that are by turns outside and inside an answer.
            weights = np.insert(own[record], np.arange(len(record) + 1), 0)
            np.add.at(counts, input_ids, weights.repeat(np.diff(edges, prepend=0, append=len(input_ids))))
    return counts
