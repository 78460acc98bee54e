"""The verifier's answers, as vLLM would generate them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from draftsmith.verifier.capture import Verifier
from draftsmith.verifier.decoding import Decoding


@dataclass(frozen=True)
class Answer:
    """vLLM verifies a request's last drafts even where they pass its end, so `tokens` runs on past `length`."""

    tokens: list[int]
    length: int  # what the client receives: up to the stop token or the limit


def answer(
    verifier: Verifier, prompts: Sequence[list[int]], pixel_inputs: dict[str, torch.Tensor], decoding: Decoding
) -> list[Answer]:
    """Answer the prompts in one batch, and go on for `draft_tokens` tokens past each answer's end."""
    model, max_tokens, look_ahead = verifier.model, decoding.max_tokens, decoding.draft_tokens
    width = max(map(len, prompts))
    # A repetition penalty also counts the padding, so that is a token which the prompt has anyway: its last.
    inputs: dict[str, Any] = {
        "input_ids": torch.tensor([prompt[-1:] * (width - len(prompt)) + prompt for prompt in prompts]),
        "attention_mask": torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]),
        **pixel_inputs,
    }
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == verifier.image_token_id).int()
    stop_ids = torch.tensor(decoding.stop, device=model.device)

    def far_enough(input_ids: torch.Tensor, scores: Any, **kwargs: Any) -> torch.Tensor:
        return torch.isin(input_ids[:, width : max(width, input_ids.shape[1] - look_ahead)], stop_ids).any(-1)

    # transformers lacks these two. Unlike the repetition penalty, they count only the answer's tokens.
    options = decoding.options
    presence, frequency = options.pop("presence_penalty", 0), options.pop("frequency_penalty", 0)

    def penalise(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        written = input_ids[:, width:]
        counts = torch.zeros_like(scores).scatter_add_(1, written, torch.ones_like(written, dtype=scores.dtype))
        return scores - frequency * counts - presence * (counts > 0)

    # `generate` would take every unset option from the model's config.
    published = model.generation_config
    model.generation_config = GenerationConfig(
        **({"top_k": 0, "temperature": decoding.temperature} if decoding.temperature else {}) | options,
        do_sample=decoding.temperature > 0,
        max_new_tokens=max_tokens + look_ahead,
        pad_token_id=0,
        # A placeholder in an answer would be taken for an image when the states are captured.
        suppress_tokens=None if verifier.image_token_id is None else [verifier.image_token_id],
    )
    try:
        generated = model.generate(
            **verifier.on_device(inputs),
            stopping_criteria=[far_enough],
            logits_processor=[penalise] if presence or frequency else [],
            synced_gpus=bool(verifier.most),
        )
    finally:
        model.generation_config = published

    answers = []
    for tokens in generated[:, width:].tolist():
        length = next(
            (index + 1 for index, token in enumerate(tokens[:max_tokens]) if token in decoding.stop), max_tokens
        )
        answers.append(Answer(tokens[: length + look_ahead], length))
    return answers
