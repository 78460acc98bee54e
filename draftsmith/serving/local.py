"""Answers from transformers, for where there is no server."""

import logging
from collections.abc import Sequence

from draftsmith.data.images import load_image
from draftsmith.data.rows import BadRow
from draftsmith.data.sample import Sample
from draftsmith.data.template import Template
from draftsmith.data.tokens import prompt_sample
from draftsmith.scoring.replay import prompt_batches
from draftsmith.serving.rewrite import Rewrite
from draftsmith.verifier.answers import answer
from draftsmith.verifier.capture import Verifier
from draftsmith.verifier.decoding import Decoding


class LocalModel:
    def __init__(self, verifier: Verifier, template: Template, decoding: Decoding) -> None:
        self.verifier, self.template, self.decoding = verifier, template, decoding
        # A batch runs on past the verifier's context for the sake of its shortest prompt. Each answer is cut there.
        logging.getLogger("transformers.generation.stopping_criteria").setLevel(logging.ERROR)

    def complete(self, rewrites: Sequence[Rewrite]) -> dict[Rewrite, BadRow]:
        """Answer all turns, and return what went wrong."""
        problems: dict[Rewrite, BadRow] = {}
        while live := [rewrite for rewrite in rewrites if rewrite.waiting and rewrite not in problems]:
            prompts = {}
            for number, rewrite in enumerate(live):
                try:
                    prompts[number] = prompt_sample(rewrite.request, rewrite.script.image_sizes, self.template)
                except BadRow as problem:
                    problems[rewrite] = problem
            # Most answers end long before their limit, so batches are sized for usual ones.
            for batch in prompt_batches(prompts, min(self.decoding.max_tokens, 1024)):
                problems |= self._answer([live[number] for number in batch], [prompts[number] for number in batch])
        return problems

    def _answer(self, rewrites: list[Rewrite], prompts: list[Sample]) -> dict[Rewrite, BadRow]:
        template, problems = self.template, {}
        images = [load_image(ref, rewrite.script.image_root) for rewrite in rewrites for ref in rewrite.request.images]
        pixels = template.pixel_inputs(images)
        replies = answer(self.verifier, [prompt.input_ids for prompt in prompts], pixels, self.decoding)
        for rewrite, prompt, reply in zip(rewrites, prompts, replies, strict=True):
            tokens = reply.tokens[: min(reply.length, template.max_positions - len(prompt.input_ids))]
            stopped = tokens[-1] in self.decoding.stop
            try:
                text = template.tokenizer.decode(tokens[:-1] if stopped else tokens)
                rewrite.accept({"content": text}, "stop" if stopped else "length")
            except BadRow as problem:
                problems[rewrite] = problem
        return problems
