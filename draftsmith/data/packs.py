"""Samples laid end to end without padding, with every index that the verifier and the head need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from draftsmith.data.sample import Sample

OPEN_PACKS = 32
TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


class Span(NamedTuple):
    """The chains of one answer: `chains` consecutive rows from `first_row` on."""

    conversation_start: int
    first_row: int
    first_chain: int
    chains: int


class Bounds(NamedTuple):
    """Where each conversation lies, for a kernel that takes the whole pack at once.

    Its queries are a suffix of its rows, from its first chain on. Those that start no chain are filler.
    """

    rows: torch.Tensor  # [conversations + 1], int32
    queries: torch.Tensor  # the same, among the queries
    chain_slots: torch.Tensor  # [C], each chain's place among the queries
    query_count: int
    longest: int


@dataclass(frozen=True)
class Pack:
    """T rows, of which C start a chain of drafts.

    The chain at row t first reads token t + 1, an answer's token, and drafts token t + 2 of the same answer.
    So an answer of n tokens has n - 1 chains, and the first starts at its prompt's last row.
    """

    input_ids: torch.Tensor  # [T]
    positions: torch.Tensor  # [T], the index within the conversation
    lengths: tuple[int, ...]  # of the conversations
    chain_rows: torch.Tensor  # [C]
    chain_depths: torch.Tensor  # [C], how many chains of the same answer come before this one
    spans: tuple[Span, ...]
    bounds: Bounds
    pixel_inputs: dict[str, torch.Tensor] = field(default_factory=dict)

    def to(self, device: torch.device) -> Self:
        """Without its pixels, which only the verifier reads."""
        return replace(self, pixel_inputs={})._changed(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Self:
        return self._changed(torch.Tensor.pin_memory)

    def _changed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        return replace(self, **tree_map_only(torch.Tensor, change, vars(self)))


def without_tokens(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A processor's output -> a pack's `pixel_inputs`."""
    return {name: value for name, value in inputs.items() if name not in TOKEN_INPUTS}


def build_pack(samples: Sequence[Sample], pixel_inputs: dict[str, torch.Tensor] | None = None) -> Pack:
    # An empty pack fills up an update. It still runs through the verifier and the head, as every rank must.
    samples = samples or [Sample([0], [])]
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
        chain_rows=torch.tensor(rows, dtype=torch.long),
        chain_depths=torch.tensor(depths, dtype=torch.long),
        spans=tuple(spans),
        bounds=Bounds(*edges, torch.tensor(slots, dtype=torch.long), query_bounds[-1], max(lengths)),
        pixel_inputs=pixel_inputs or {},
    )


def plan_packs(lengths: np.ndarray, capacity: int, seed: int) -> list[list[int]]:
    """Group indices of `lengths` into packs: in random order, each into the fullest open pack that has room."""
    packs: list[list[int]] = []
    room: dict[int, int] = {}  # open pack -> free tokens
    for index in np.random.default_rng(seed).permutation(len(lengths)).tolist():
        length = int(lengths[index])
        pack = min((pack for pack in room if room[pack] >= length), key=room.__getitem__, default=len(packs))
        if pack == len(packs):
            if len(room) == OPEN_PACKS:
                del room[min(room, key=room.__getitem__)]
            packs.append([])
            room[pack] = capacity
        packs[pack].append(index)
        room[pack] -= length
    return packs
