"""The verifier answers prompts once. After that, scoring a head on them takes no verifier pass."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

from draftsmith.data.packs import Pack, build_pack
from draftsmith.data.sample import Sample
from draftsmith.devices import compute_dtype
from draftsmith.head.loss import autocast
from draftsmith.head.model import Head
from draftsmith.scoring.counters import Counters, walk_rounds
from draftsmith.verifier.answers import Answer, answer
from draftsmith.verifier.capture import Verifier
from draftsmith.verifier.decoding import Decoding
from draftsmith.verifier.teacher import Ends, States


@dataclass(frozen=True)
class Replay:
    pack: Pack  # each prompt with its answer
    answers: list[Answer]
    draft_tokens: int

    @classmethod
    def of(cls, prompts: Sequence[Sample], answers: list[Answer], draft_tokens: int) -> Self:
        samples = []
        for prompt, reply in zip(prompts, answers, strict=True):
            input_ids = prompt.input_ids + reply.tokens
            samples.append(Sample(input_ids, [(len(prompt.input_ids), len(input_ids))]))
        return cls(build_pack(samples), answers, draft_tokens)

    @torch.no_grad()
    def score(self, head: Head, ends: Ends, states: States) -> list[Counters]:
        """For each prompt."""
        device = ends.embeddings.device
        pack = self.pack.to(device)
        with autocast(device, compute_dtype(device)):
            drafts = head.draft(pack, states.aux.to(device), ends.embed(pack.input_ids), self.draft_tokens).tolist()
        return [
            walk_rounds(drafts[span.first_chain : span.first_chain + span.chains], reply)
            for span, reply in zip(pack.spans, self.answers, strict=True)
        ]


def record_replay(
    verifier: Verifier, prompts: Sequence[Sample], pixel_inputs: dict[str, torch.Tensor], decoding: Decoding
) -> tuple[Replay, States]:
    answers = answer(verifier, [prompt.input_ids for prompt in prompts], pixel_inputs, decoding)
    replay = Replay.of(prompts, answers, decoding.draft_tokens)
    return replay, verifier.capture(replace(replay.pack, pixel_inputs=pixel_inputs))
