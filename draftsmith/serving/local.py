"""Answers from transformers, for where there is no server."""

import logging
from collections.abc import Sequence

from draftsmith.data.prompt_batches import request_batches
from draftsmith.data.rows import BadRow
from draftsmith.data.sample import Sample
from draftsmith.data.template import Template
from draftsmith.devices import out_of_memory
from draftsmith.serving.rewrite import Rewrite
from draftsmith.verifier.answers import Answer, answer
from draftsmith.verifier.capture import Verifier
from draftsmith.verifier.decoding import Decoding


class LocalModel:
    def __init__(self, verifier: Verifier, template: Template, decoding: Decoding) -> None:
        self.verifier, self.template, self.decoding = verifier, template, decoding
        # A batch runs on past the verifier's context for the sake of its shortest prompt. Each answer is cut there.
        logging.getLogger("transformers.generation.stopping_criteria").setLevel(logging.ERROR)

    @out_of_memory("answering", "Lower --concurrency or --max-tokens, or use vLLM. The same command goes on.")
    def complete(self, rewrites: Sequence[Rewrite]) -> dict[Rewrite, BadRow]:
        """Answer all turns, and return what went wrong."""
        problems: dict[int, BadRow] = {}
        # Most answers end long before their limit, so batches are sized for usual ones.
        usual = min(self.decoding.max_tokens, 1024)
        while live := {n: (r.script, r.request) for n, r in enumerate(rewrites) if r.waiting and n not in problems}:
            for numbers, prompts, pixels in request_batches(live, self.template, usual, problems.__setitem__):
                replies = answer(self.verifier, [prompt.input_ids for prompt in prompts], pixels, self.decoding)
                for number, prompt, reply in zip(numbers, prompts, replies, strict=True):
                    try:
                        self._hand_over(reply, prompt, rewrites[number])
                    except BadRow as problem:
                        problems[number] = problem
        return {rewrites[number]: problem for number, problem in problems.items()}

    def _hand_over(self, reply: Answer, prompt: Sample, rewrite: Rewrite) -> None:
        tokens = reply.tokens[: min(reply.length, self.template.max_positions - len(prompt.input_ids))]
        stopped = tokens[-1] in self.decoding.stop
        text = self.template.tokenizer.decode(tokens[:-1] if stopped else tokens)
        rewrite.accept({"content": text}, "stop" if stopped else "length")
