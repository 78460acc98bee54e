"""The verifier's answers to a source's rows, kept in the cache for every run that asks for the same.

A file is only ever appended to, and an outcome that a run has trained on never changes. So a run that resumes finds the
data that it began with, whatever other runs have added.
"""

from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from draftsmith.data.chat.answers import AnswerWriter
from draftsmith.data.chat.template import Template
from draftsmith.data.corpus import TrainingSource
from draftsmith.data.size import USUAL_ANSWER_TOKENS
from draftsmith.data.sources import Source
from draftsmith.errors import counted
from draftsmith.files import cache_folder, digest
from draftsmith.progress import Log
from draftsmith.recipe.schema import Recipe
from draftsmith.regeneration.answering import LOCAL_BATCH, answer_decoding, request_options
from draftsmith.verifier.answers import Decoding
from draftsmith.verifier.files import fingerprint_if_at_hand

MAX_TOKENS_WITHOUT_THINKING = 1024
# For the estimate of transformers' time: the device's speed in a batch's decoding step.
CPU_FLOPS, GPU_BYTES_PER_SECOND, SHORTEST_STEP_SECONDS = 5e10, 1e12, 0.03


def training_decoding(recipe: Recipe, config: PreTrainedConfig, template: Template) -> Decoding:
    """Without thinking, an answer that is longer than the default has usually fallen into a loop."""
    writer = AnswerWriter(template)
    thinks = writer.writes_reasoning and not writer.markers.thinking_is_off({})
    longest = recipe.data.max_length if thinks else min(recipe.data.max_length, MAX_TOKENS_WITHOUT_THINKING)
    return answer_decoding(recipe, config, template, longest)


def answers_key(recipe: Recipe, config: PreTrainedConfig, template: Template, fingerprint: str | None) -> list[Any]:
    """All that decides an answer, beside its row. Files count by their content, so they may move."""
    verifier = recipe.verifier
    return [
        fingerprint or [verifier.reference, verifier.revision],
        verifier.model_dump(include={"mm_processor_kwargs", "media_io_kwargs"}),
        [template.identity, template.arguments],
        request_options(training_decoding(recipe, config, template)),
    ]


def answers_name(source: Source, key: list[Any]) -> str:
    settings = source.settings.model_dump(include={"config", "split", "columns", "regenerate"})
    return digest(key, source.version, settings)


def answers_file(name: str, node: int = 0) -> Path:
    """Each node has a file of its own, because nodes may or may not share the cache."""
    return cache_folder() / "answers" / name / f"node-{node}.jsonl"


def cached_answers(
    recipe: Recipe, config: PreTrainedConfig, template: Template, sources: list[TrainingSource], log: Log
) -> list[Path | None]:
    """For a job that starts no engine: each source's answers, if an earlier run has left any."""
    found: list[Path | None] = [None] * len(sources)
    if not any(source.wants_answers for source in sources):
        return found
    key = answers_key(recipe, config, template, fingerprint_if_at_hand(recipe.verifier, config))
    for number, opened in enumerate(sources):
        if not opened.wants_answers:
            continue
        file = answers_file(answers_name(opened.source, key))
        if file.is_file() and file.stat().st_size:
            found[number] = file
        else:
            rows = f"{counted(len(opened.rows_to_answer()), 'row')} of {opened.source.name}"
            log(f"`train` will have the verifier answer {rows}. This report is of the rows as given.")
    return found


def hours_in_transformers(rows: int, max_tokens: int, parameters: int, device: torch.device) -> float:
    """A rough estimate. A step is bound by arithmetic on a CPU, and by reading the weights on a GPU."""
    step = 2 * parameters * LOCAL_BATCH / CPU_FLOPS if device.type == "cpu" else 2 * parameters / GPU_BYTES_PER_SECOND
    return rows * min(max_tokens, USUAL_ANSWER_TOKENS) / LOCAL_BATCH * max(step, SHORTEST_STEP_SECONDS) / 3600
