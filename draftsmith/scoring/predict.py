"""The counters that vLLM would report for some heads on the user's prompts. The verifier answers those only once."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self, cast

import torch
from transformers import PreTrainedConfig

from draftsmith.batch.packs import PromptBatch
from draftsmith.data.chat.template import Template, load_template
from draftsmith.data.prompts import Prompts, answer_in_turns, request_batches
from draftsmith.data.shapes.conversation import Conversation, text_of
from draftsmith.devices import default_device, out_of_memory
from draftsmith.engine.support import Finding
from draftsmith.formats.convert import import_head, with_output_head
from draftsmith.formats.folder import HeadFiles
from draftsmith.formats.tensors import from_tensors
from draftsmith.heads.base import Head
from draftsmith.heads.kinds import Spec
from draftsmith.pretrained import read_generation_config
from draftsmith.recipe.schema import VerifierSettings
from draftsmith.scoring.misses import Figures, Prediction, ScoredPrompt, Turn
from draftsmith.scoring.replay import answer_and_capture, longest_window
from draftsmith.scoring.speed import Weights, drafting_cost
from draftsmith.verifier.answers import Decoding, greedy_decoding
from draftsmith.verifier.sources import HookSource

# (the head's number, the draft length) -> the prompt's row -> its turns
TurnsByHead = dict[tuple[int, int], dict[int, list[Turn]]]


def allows_prediction(finding: Finding) -> bool:
    is_fatal = finding.level == "error" or finding.blocks_import
    return finding.still_drafts or not is_fatal


def _as_vllm_loads(files: HeadFiles, verifier: VerifierSettings, config: PreTrainedConfig) -> Head:
    # vLLM obeys the config's `norm_output`, whatever the head's trainer meant by it.
    norm_output = bool(files.config.get("norm_output")) if files.kind == "eagle3" else None
    spec, tensors = import_head(files, config, norm_output=norm_output)
    return from_tensors(spec, with_output_head(tensors, verifier, config)).to(default_device())


@dataclass(frozen=True)
class Predictor:
    heads: list[Head]
    source: HookSource
    template: Template
    decoding: Decoding
    lengths: Sequence[int]  # of the drafts
    is_probabilistic: bool  # whether the heads sample their drafts

    @classmethod
    def load(
        cls,
        heads: Sequence[HeadFiles],
        verifier: VerifierSettings,
        config: PreTrainedConfig,
        *,
        lengths: Sequence[int],
        max_tokens: int,
        temperature: float,
    ) -> Self:
        """The prompts are built as the first head's serve line has vLLM build them.

        All heads draft in one way, so that their figures compare. They sample only if every serve line asks for that.
        """
        loaded = [_as_vllm_loads(files, verifier, config) for files in heads]
        is_probabilistic = bool(temperature) and all(files.record.probabilistic_drafts for files in heads)
        record = heads[0].record
        template = load_template(verifier, config, record.chat_template_kwargs, record.chat_template)
        aux_layers = tuple(sorted({layer for head in loaded for layer in head.spec.aux_layers}))
        source = HookSource(verifier, config, aux_layers=aux_layers, vision=template.vision, device=default_device())
        greedy = greedy_decoding(read_generation_config(verifier, config), template.tokenizer, max_tokens, max(lengths))
        return cls(loaded, source, template, replace(greedy, temperature=temperature), lengths, is_probabilistic)

    @out_of_memory("answering the prompts", "Lower --max-tokens, or use shorter prompts or a larger device.")
    def predict(self, prompts: Prompts) -> list[list[Prediction]]:
        """For each head, a prediction for each draft length."""
        self.source.load(media_kinds={media.kind for row in prompts.rows for media in row.conversation.media})
        turns: TurnsByHead = defaultdict(lambda: defaultdict(list))

        def reply(asked: dict[int, Conversation]) -> dict[int, str]:
            batches, problems = request_batches(asked, self.template, self.decoding.max_tokens)
            for row, problem in problems.items():
                prompts.skipped.append(f"{prompts.rows[row].place}: {problem}")
            texts: dict[int, str] = {}
            for batch in batches:
                texts |= self._answer(batch, asked, turns)
            return texts

        with torch.random.fork_rng(range(torch.accelerator.device_count())):
            torch.manual_seed(0)  # so that heads which are checked one by one get the same sampled answers
            answer_in_turns(prompts.rows, reply)
        if not turns:
            raise prompts.all_unusable()

        by_head = []
        for number, head in enumerate(self.heads):
            by_head.append([self._prediction(head, prompts, turns[number, length], length) for length in self.lengths])
        return by_head

    def _answer(self, batch: PromptBatch, asked: dict[int, Conversation], turns: TurnsByHead) -> dict[int, str]:
        """Have the verifier answer a batch, and add every head's drafts to `turns`. Returns the answers by row."""
        window = longest_window(head.spec for head in self.heads)
        replay, all_states = answer_and_capture(self.source, batch, self.decoding, window)
        questions = [text_of(asked[row].messages[-1]) for row in batch.keys]

        for length in self.lengths:
            ngram = replay.counters(replay.ngram_drafts(length))
            for number, head in enumerate(self.heads):
                states = all_states.of_layers(head.spec.aux_layers, self.source.aux_layers)
                if self.is_probabilistic:
                    drafts = replay.sampled_drafts(head, self.source.io, states, length, self.decoding)
                else:
                    drafts = replay.drafts(head, self.source.io, states, length)
                vocabulary = set(head.draft_ids.tolist())
                for index, row in enumerate(batch.keys):
                    turn = Turn.of(questions[index], drafts[index], replay.answers[index], vocabulary, ngram[index])
                    turns[number, length][row].append(turn)

        texts = {}
        for row, answer in zip(batch.keys, replay.answers, strict=True):
            texts[row] = self.template.tokenizer.decode(answer.tokens[: answer.length], skip_special_tokens=True)
        return texts

    def _prediction(self, head: Head, prompts: Prompts, by_row: dict[int, list[Turn]], length: int) -> Prediction:
        temperature = self.decoding.temperature or None
        scored = []
        for row, turns in sorted(by_row.items()):
            prompt = prompts.rows[row]
            figures = Figures.of(turns, length, temperature)
            scored.append(ScoredPrompt(prompt.place, prompt.category, prompt.conversation_id, figures, turns))
        spec = cast(Spec, head.spec)
        weights = Weights.of(self.source.settings, self.source.config, spec)
        return Prediction.of(scored, length, drafting_cost(length, spec, weights))
