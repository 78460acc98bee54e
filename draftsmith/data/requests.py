"""The token cache's entries as samples, and as requests: a prompt with its answer. A sample holds one or several."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from draftsmith.batch.packs import Sample
from draftsmith.data.cache import CachedSource
from draftsmith.data.grouping import find_conversations, last_where
from draftsmith.data.read.rows import Numbering


class Samples:
    """The entries of several sources, numbered as one sequence. A dropped row's entry has the length 0."""

    def __init__(self, tables: Sequence[CachedSource]) -> None:
        self.tables = tables
        self.numbering = Numbering(cached.table for cached in tables)
        self.source_of = np.repeat(np.arange(len(tables)), [len(cached.table) for cached in tables])
        self.rows = self.column("row")
        self.lengths = self.column("length")
        self.contents = self.column("content")
        self.usable = np.flatnonzero(self.lengths)

        starts_a_row = (np.diff(self.rows, prepend=-1) != 0) | (np.diff(self.source_of, prepend=-1) != 0)
        self.first_of_row = last_where(starts_a_row)

    def __getitem__(self, index: int) -> Sample:
        return self.branch(index, 0, int(self.lengths[index]), self.requests.of_sample(index))

    def branch(self, index: int, shared: int, length: int, requests: np.ndarray) -> Sample:
        """The tokens of a sample from `shared` to `length`, with the answers of these requests."""
        spans = zip(self.requests.starts[requests].tolist(), self.requests.ends[requests].tolist(), strict=True)
        answers = [(start, end) for start, end in spans if end > start]
        media_spans = tuple((start, end) for start, end in self.entry(index, "media_spans") if end <= length)
        return Sample(self.tokens(index)[shared:length].tolist(), answers, media_spans, shared)

    def prompt(self, request: int) -> Sample:
        return self.branch(self.requests.sample_of[request], 0, self.requests.starts[request], np.empty(0, int))

    def tokens(self, index: int) -> np.ndarray:
        """An entry stores only the tokens that it does not share with the entry before it in its row."""
        source, first = self.numbering.locate(int(self.first_of_row[index]))
        count = int(index - self.first_of_row[index]) + 1
        stored = self.tables[source].table.fast_slice(first, count)["input_ids"].chunk(0)
        values = stored.flatten().to_numpy()
        offsets = stored.offsets.to_numpy() - stored.offsets[0].as_py()
        if count == 1:
            return values.astype(np.int64)

        # An entry's tokens count up to the first place at which a later entry parts from it.
        lengths = self.lengths[index - count + 1 : index + 1]
        shared = lengths - np.diff(offsets)
        ends = np.minimum.accumulate(np.append(shared[1:], lengths[-1])[::-1])[::-1]
        kept = np.maximum(ends - shared, 0)
        slices = map(slice, offsets.tolist(), (offsets[:-1] + kept).tolist())
        return np.concatenate([values[part] for part in slices], dtype=np.int64)

    def entry(self, index: int, column: str) -> Any:
        source, within = self.numbering.locate(int(index))
        return self.tables[source].table.fast_slice(within, 1)[column][0].as_py()

    def samples_of(self, source: int) -> np.ndarray:
        return self.usable[self.source_of[self.usable] == source]

    def column(self, name: str) -> np.ndarray:
        return np.concatenate([cached.column(name) for cached in self.tables])

    def flattened(self, name: str) -> tuple[pa.ChunkedArray, np.ndarray]:
        """A column of lists: all their values, and where each entry's values begin."""
        lists = pa.chunked_array([chunk for cached in self.tables for chunk in cached.table[name].chunks])
        counts = pc.list_value_length(lists).fill_null(0).to_numpy()
        return pc.list_flatten(lists), np.concatenate([[0], counts.cumsum()])

    @cached_property
    def requests(self) -> "Requests":
        return Requests(self)


class Requests:
    """Each array has a value for every request. A bare prompt counts as a request whose answer has no tokens."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples
        self._fields, self._firsts = samples.flattened("requests")
        self.sample_of = np.repeat(np.arange(len(samples.rows)), np.diff(self._firsts))
        self.source_of = samples.source_of[self.sample_of]
        self.starts = self._field("start").astype(np.int64)  # of the answer
        self.ends = self._field("end").astype(np.int64)
        self.prompts = self._field("prompt")
        self.contents = self._field("content")

    def __len__(self) -> int:
        return len(self.starts)

    def of_sample(self, index: int) -> np.ndarray:
        return np.arange(self._firsts[index], self._firsts[index + 1])

    @property
    def copies(self) -> np.ndarray:
        """How many requests have the same prompt and answer."""
        _, numbers, counts = np.unique(self.contents, return_inverse=True, return_counts=True)
        return counts[numbers]

    def without_repeats(self, among: np.ndarray, source_weights: Sequence[float] = (1,)) -> np.ndarray:
        """Each answer to a prompt once. `among` and the result are masks.

        Logs repeat requests, and a row that is a request with its reply appended also holds all the earlier answers,
        often without their reasoning. An answer stays in its heaviest source, and there in the shortest sample.
        """
        words = self._field("words")
        has_reasoning = self._field("has_reasoning")
        lacks_its_reasoning = ~has_reasoning & np.isin(words, words[among & has_reasoning])
        candidates = np.flatnonzero(among & ~lacks_its_reasoning)
        weights = np.array(source_weights)[self.source_of[candidates]]
        candidates = candidates[np.lexsort((self._samples.lengths[self.sample_of[candidates]], -weights))]
        firsts = np.unique(self.contents[candidates], return_index=True)[1]
        return np.isin(np.arange(len(self)), candidates[firsts])

    @property
    def conversations(self) -> np.ndarray:
        """A hash that a request shares with the others of its conversation, in whatever rows they lie."""
        return self._conversations_and_openings[0]

    @property
    def is_in_a_common_opening(self) -> np.ndarray:
        """Whether each request lies in an opening that many conversations share, and so belongs to none of them."""
        return np.isin(*self._conversations_and_openings)

    @cached_property
    def _conversations_and_openings(self) -> tuple[np.ndarray, np.ndarray]:
        """Each request's conversation, and those among them that are only a common opening."""
        samples = self._samples
        questions, firsts = samples.flattened("questions")
        bare_questions, _ = samples.flattened("bare_questions")
        entry_of = np.repeat(np.arange(len(samples.rows)), np.diff(firsts))
        conversation_of, is_common = find_conversations(
            questions.to_numpy(), bare_questions.to_numpy(), entry_of, samples.source_of[entry_of]
        )
        last_question = firsts[samples.first_of_row[self.sample_of]] + self._field("questions") - 1
        return conversation_of[last_question], conversation_of[is_common]

    def _field(self, name: str) -> np.ndarray:
        return pc.struct_field(self._fields, name).to_numpy()
