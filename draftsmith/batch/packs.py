"""Conversations laid end to end without padding, with every index that the verifier and the head need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import torch
from torch.utils._pytree import tree_map_only

TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class Sample:
    """The tokens of one conversation, and where its answers lie."""

    input_ids: list[int]
    answers: list[tuple[int, int]]  # [start, end) of each supervised answer, ascending
    media_spans: tuple[tuple[int, int], ...] = ()  # [start, end) of the tokens of each image or video

    @property
    def chains(self) -> int:
        """A chain of drafts starts after every token of an answer but the last."""
        return sum(end - start - 1 for start, end in self.answers)


class PlacedMedia(NamedTuple):
    """An image or a video for a server, which takes the file, and a placeholder in place of its tokens."""

    start: int
    end: int
    placeholder: list[int]
    kind: str
    url: str


class PromptBatch(NamedTuple):
    """Prompts that the verifier can answer at once."""

    keys: list[int]  # the caller's number for each prompt
    samples: list[Sample]
    pixel_inputs: dict[str, torch.Tensor]
    media: Sequence[Sequence[PlacedMedia]] = ()  # of each prompt, for a server, which takes no pixel inputs


class Span(NamedTuple):
    """The chains of one answer: `chains` consecutive rows from `first_row` on."""

    conversation_start: int
    first_row: int
    first_chain: int
    chains: int


class Bounds(NamedTuple):
    """Where each conversation lies, for a kernel that takes the whole pack at once.

    A conversation's queries are its rows from its first chain on. A query that starts no chain is only padding.
    """

    rows: torch.Tensor  # [conversations + 1], int32
    queries: torch.Tensor  # [conversations + 1], int32
    chain_slots: torch.Tensor  # [C], each chain's place among the queries
    query_count: int
    longest: int


@dataclass(frozen=True)
class Pack:
    """T tokens, which are the rows of every tensor. At C of those rows a chain of drafts starts.

    The chain at row t first reads token t + 1, an answer's token, and drafts token t + 2 of the same answer.
    So an answer of n tokens has n - 1 chains, and the first starts at its prompt's last row.
    """

    input_ids: torch.Tensor  # [T]
    positions: torch.Tensor  # [T], the index within the conversation
    lengths: tuple[int, ...]  # of the conversations
    media_counts: tuple[int, ...]  # how many images and videos each conversation has
    chain_rows: torch.Tensor  # [C]
    chain_depths: torch.Tensor  # [C], how many chains of the same answer come before this one
    spans: tuple[Span, ...]
    bounds: Bounds
    pixel_inputs: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        """An empty pack pads an update, so that every rank makes equally many passes."""
        return not self.spans

    def to(self, device: torch.device) -> Self:
        """The pixels are left out, because only the verifier reads them."""
        return replace(self, pixel_inputs={})._changed(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Self:
        return self._changed(torch.Tensor.pin_memory)

    def _changed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return replace(self, **tree_map_only(torch.Tensor, change, vars(self)))


def without_tokens(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A processor's output -> a pack's `pixel_inputs`."""
    return {name: value for name, value in inputs.items() if name not in TOKEN_INPUTS}


def build_pack(samples: Sequence[Sample], pixel_inputs: dict[str, torch.Tensor] | None = None) -> Pack:
    samples = samples or [Sample([0], [])]  # even an empty pack needs a token to run through a model
    input_ids: list[int] = []
    positions: list[int] = []
    rows: list[int] = []
    depths: list[int] = []
    slots: list[int] = []
    spans, row_bounds, query_bounds = [], [0], [0]
    for sample in samples:
        offset = len(input_ids)
        for start, end in sample.answers:
            if count := end - start - 1:
                spans.append(Span(offset, offset + start - 1, len(rows), count))
                rows += range(offset + start - 1, offset + end - 2)
                depths += range(count)
        input_ids += sample.input_ids
        positions += range(len(sample.input_ids))
        own_rows = rows[len(slots) :]
        first_query = own_rows[0] if own_rows else len(input_ids) - 1
        slots += [query_bounds[-1] + row - first_query for row in own_rows]
        row_bounds.append(len(input_ids))
        query_bounds.append(query_bounds[-1] + len(input_ids) - first_query)
    lengths = tuple(len(sample.input_ids) for sample in samples)
    edges = torch.tensor(row_bounds, dtype=torch.int32), torch.tensor(query_bounds, dtype=torch.int32)
    return Pack(
        input_ids=torch.tensor(input_ids),
        positions=torch.tensor(positions),
        lengths=lengths,
        media_counts=tuple(len(sample.media_spans) for sample in samples),
        chain_rows=torch.tensor(rows, dtype=torch.long),
        chain_depths=torch.tensor(depths, dtype=torch.long),
        spans=tuple(spans),
        bounds=Bounds(*edges, torch.tensor(slots, dtype=torch.long), query_bounds[-1], max(lengths)),
        pixel_inputs=pixel_inputs or {},
    )
