"""How much data a source has, without downloading it: counted if it is prepared, and otherwise estimated."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import HfApi

from draftsmith.data.cache import CachedSource, last_tokenized
from draftsmith.data.chat.answers import AnswerWriter
from draftsmith.data.chat.samples import number_list
from draftsmith.data.chat.tokens import estimate_tokens
from draftsmith.data.read.rows import NO_ANSWER, BadRow
from draftsmith.data.requests import Samples
from draftsmith.data.shapes.conversation import says_something, text_of
from draftsmith.data.shapes.parsing import parse_conversation
from draftsmith.data.sources import Source
from draftsmith.data.trees import NO_LIMIT, Trees
from draftsmith.downloads import UNLOADABLE
from draftsmith.errors import counted
from draftsmith.recipe.schema import Recipe, SourceSettings

SAMPLED_ROWS = 200
BYTES_PER_TOKEN = 4
TOKENS_PER_MESSAGE = 10
TOKENS_PER_IMAGE = 1000
USUAL_ANSWER_TOKENS = 400
USUAL_ANSWER_SHARE = 0.75
HUB_SECONDS = 10


@dataclass(frozen=True)
class Size:
    rows: int
    tokens: float  # if they are counted, those that several requests share count once
    answer_tokens: float
    basis: str | None  # what an estimate rests on; None if the tokens were counted, but for those of bare prompts
    unanswered: float = 0  # how many of the rows are bare prompts
    download_bytes: float | None = 0
    unpacked_bytes: float = 0  # of the copy that is read in place of its files, such as Arrow for parquet

    def with_rows(self, rows: int) -> "Size":
        share = rows / max(self.rows, 1)
        return replace(
            self,
            rows=rows,
            tokens=share * self.tokens,
            answer_tokens=share * self.answer_tokens,
            unanswered=share * self.unanswered,
            download_bytes=self.download_bytes and share * self.download_bytes,
            unpacked_bytes=share * self.unpacked_bytes,
        )


UNKNOWN = Size(100_000, 1e8, USUAL_ANSWER_SHARE * 1e8, "only an assumption, as the Hub gives no size", 0, None)


class RowSize(NamedTuple):
    tokens: float
    answer_tokens: float
    is_unanswered: bool = False  # the verifier has yet to write its answer


def source_size(settings: SourceSettings, recipe: Recipe, writer: AnswerWriter | None = None) -> Size:
    """The rows that are not in the cache are estimated, by their bytes if there is no tokenizer."""
    source = Source.of(settings, recipe.data)
    cached = last_tokenized(source, recipe.data, recipe.verifier)
    if cached is not None:
        return _from_the_cache(source, cached, recipe.data.length_limit, writer)
    if not source.hub_id:
        size = _from_sampled_rows(source, range(len(source)), recipe.data.length_limit, writer)
        return replace(size, unpacked_bytes=source.unpacked_bytes)
    published = _from_the_hub(settings, recipe.data.length_limit)
    if published is None:
        return UNKNOWN.with_rows(settings.rows or UNKNOWN.rows)
    return published.with_rows(min(published.rows, settings.rows or published.rows))


def mean_row_tokens(sizes: Sequence[Size]) -> float:
    return sum(size.tokens for size in sizes) / max(sum(size.rows for size in sizes), 1)


def distinct_trees(cached: CachedSource) -> Trees:
    """Each of a source's answers once, with none held out."""
    samples = Samples([cached])
    is_trained = samples.requests.without_repeats(np.ones(len(samples.requests), bool))
    return Trees(samples, np.unique(samples.requests.sample_of[is_trained]), is_trained, NO_LIMIT)


def _from_the_cache(source: Source, cached: CachedSource, max_length: int, writer: AnswerWriter | None) -> Size:
    """The cached tokens are counted. Those of the rows that the verifier has yet to answer are estimated."""
    trees = distinct_trees(cached)
    row_of = cached.column("row")
    bare_prompts = []
    if source.settings.regenerate:
        bare_prompts = row_of[cached.column("dropped") == NO_ANSWER].tolist()
    untokenized = bare_prompts
    if source.settings.regenerate is True:  # a row whose old answer cannot be used may well get a new one
        untokenized = row_of[cached.column("length") == 0].tolist()
    # The prompts with media are counted too, because the tokens of an image cannot be told from its row.
    has_media = np.isin(row_of, untokenized) & (cached.column("media_tokens") > 0)
    with_answers = np.minimum(cached.column("prompt_tokens")[has_media] + USUAL_ANSWER_TOKENS, max_length)
    answers = with_answers - cached.column("prompt_tokens")[has_media]
    estimate = _from_sampled_rows(source, np.setdiff1d(untokenized, row_of[has_media]).tolist(), max_length, writer)
    return Size(
        rows=len(np.unique(row_of)),
        tokens=int(trees.tokens.sum() + with_answers.sum()) + estimate.tokens,
        answer_tokens=int(trees.chains.sum() + answers.clip(0).sum()) + estimate.answer_tokens,
        basis=None,
        unanswered=len(bare_prompts),
        unpacked_bytes=cached.notes.get("unpacked_bytes", 0),
    )


def _from_sampled_rows(source: Source, rows: Sequence[int], max_length: int, writer: AnswerWriter | None) -> Size:
    sampled = rows[:: max(1, len(rows) // SAMPLED_ROWS)]
    totals = np.zeros(3)
    for row in sampled:
        with suppress(BadRow):
            totals += _row_size(source, row, max_length, writer)
    tokens, answers, unanswered = totals.tolist()
    sampled_rows = counted(len(sampled), "row")
    basis = f"estimated from {sampled_rows}" if writer else f"estimated from the bytes of {sampled_rows}"
    return Size(len(sampled), tokens, answers, basis, unanswered).with_rows(len(rows))


def _row_size(source: Source, row: int, max_length: int, writer: AnswerWriter | None) -> RowSize:
    fields = source[row]
    if "input_ids" in fields:
        length = len(number_list(fields["input_ids"], "input_ids"))
        return _cut(length, USUAL_ANSWER_SHARE * length, max_length)
    conversation = parse_conversation(fields, source.media_access(row))
    has_answer = any(map(says_something, conversation.answers.values()))
    is_unanswered = bool(source.settings.regenerate) and not has_answer
    texts = [f"{text_of(message)}{message.get('reasoning', '')}" for message in conversation.messages]
    sizes = [_text_tokens(text, writer) for text in texts]
    tokens = sum(sizes) + TOKENS_PER_MESSAGE * len(sizes) + TOKENS_PER_IMAGE * len(conversation.media)
    answer_tokens = sum(sizes[turn] for turn in conversation.answers)
    if is_unanswered:
        tokens += USUAL_ANSWER_TOKENS
        answer_tokens += USUAL_ANSWER_TOKENS
    return _cut(tokens, answer_tokens, max_length)._replace(is_unanswered=is_unanswered)


def _text_tokens(text: str, writer: AnswerWriter | None) -> float:
    if writer:
        return estimate_tokens(text, writer.template)
    return len(text.encode(errors="replace")) / BYTES_PER_TOKEN


def _cut(tokens: float, answer_tokens: float, max_length: int) -> RowSize:
    return RowSize(min(tokens, max_length), answer_tokens * min(1, max_length / max(tokens, 1)))


def _from_the_hub(settings: SourceSettings, max_length: int) -> Size | None:
    """From the sizes that `datasets` writes into a data set's card."""
    with suppress(*UNLOADABLE, LookupError, TypeError, AttributeError, ZeroDivisionError):
        card: Any = HfApi().dataset_info(settings.path, timeout=HUB_SECONDS).card_data
        info = card["dataset_info"]
        configs: list[Any] = info if isinstance(info, list) else [info]
        configs_by_name = {config.get("config_name", "default"): config for config in configs}
        config = configs_by_name.get(settings.config or "default", configs[0])
        splits_by_name = {split["name"]: split for split in config["splits"]}
        split = splits_by_name[settings.split]
        rows = int(split["num_examples"])
        if "'image'" in str(config.get("features")):
            length = min(TOKENS_PER_IMAGE + USUAL_ANSWER_TOKENS, max_length)
            answers: float = min(USUAL_ANSWER_TOKENS, length)
        else:
            length = min(split["num_bytes"] / rows / BYTES_PER_TOKEN, max_length)
            answers = USUAL_ANSWER_SHARE * length
        bytes_of_all_splits = sum(entry["num_bytes"] for entry in config["splits"])
        download = config["download_size"] * split["num_bytes"] / bytes_of_all_splits
        size = Size(rows, rows * length, rows * answers, "estimated from its card on the Hub")
        return replace(size, download_bytes=download, unpacked_bytes=split["num_bytes"])
    return None
