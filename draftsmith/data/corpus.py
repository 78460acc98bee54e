"""The tokenized sources of a run as one collection of samples: its reports, its split and its draft vocabulary."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import torch

from draftsmith.batch.packs import Sample
from draftsmith.data.cache import count_targets, tokenized
from draftsmith.data.chat.conversation import parse_conversation
from draftsmith.data.chat.media import describe, load_image
from draftsmith.data.chat.template import Template
from draftsmith.data.read.rows import CANNOT_EXPRESS, NO_ANSWER, TOO_LONG, BadRow
from draftsmith.data.read.sources import Source
from draftsmith.errors import UserError, counted
from draftsmith.recipe.schema import DataSettings, VerifierSettings

EXAMPLES = 3
PERCENTILES = (50, 90, 99, 100)
# Rows dropped for these reasons are sound, and only do not suit the recipe. They do not count as bad.
UNSUITED = (TOO_LONG, CANNOT_EXPRESS)
SUMMED = ("rows", "kept", "tokens", "supervised_tokens", "truncated_tokens")
MAX_HELD_OUT_SHARE = 0.1
NOTHING_LEFT = (
    "Nothing is left to train on: every conversation has the same first message as a validation prompt.\n"
    "Add conversations with other first messages, or give other ones in data.validation."
)


def load_corpus(settings: DataSettings, verifier: VerifierSettings, template: Template) -> "Corpus":
    """Tokenize the sources, or find them in the cache. The training sources come first, then those for validation."""
    sources = [Source(source, settings.image_root) for source in settings.train + (settings.validation or [])]
    tables, reports = [], []
    for source in sources:
        tables.append(tokenized(source, settings, verifier, template))
        reports.append(report_on(source, tables[-1]))
        reports[-1].refuse_bad_data(settings.max_bad_share)
    return Corpus(sources, tables, reports, template)


class Corpus:
    """The samples of all sources, numbered as the entries of the token cache are."""

    def __init__(
        self, sources: list[Source], tables: list[datasets.Dataset], reports: list["SourceReport"], template: Template
    ) -> None:
        self.sources, self.reports, self.template = sources, reports, template
        self._table = datasets.concatenate_datasets(tables)
        self._files = [[Path(file["filename"]) for file in table.cache_files] for table in tables]
        # These arrays have a value for each entry. A dropped row's entry has length 0.
        self.source_of = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
        columns = (self._table.data[name].to_numpy() for name in ("row", "length", "chains", "opening", "content"))
        self.rows, self.lengths, self.chains, self.openings, self.contents = columns
        self.usable = np.flatnonzero(self.lengths)

    def __getitem__(self, index: int) -> Sample:
        entry = self._table[int(index)]
        return Sample(
            entry["input_ids"],
            [(start, end) for start, end in entry["answers"]],
            tuple((width, height) for width, height in entry["image_sizes"]),
        )

    @property
    def has_images(self) -> bool:
        return any(len(chunk.flatten()) for chunk in self._table.data["image_sizes"].chunks)

    def first_prompt(self, index: int) -> Sample:
        """The sample up to its first answer."""
        sample, vision = self[index], self.template.vision
        input_ids, sizes = sample.input_ids[: sample.answers[0][0]], []
        if vision:
            placeholders = input_ids.count(vision.placeholder_id)
            for size in sample.image_sizes:
                placeholders -= vision.token_ids(size).count(vision.placeholder_id)
                if placeholders >= 0:
                    sizes.append(size)
        return Sample(input_ids, [], tuple(sizes))

    def place(self, index: int) -> str:
        return self.sources[self.source_of[index]].place(int(self.rows[index]))

    def pixel_inputs(self, indices: Sequence[int], samples: Sequence[Sample]) -> dict[str, torch.Tensor]:
        """Decode the images of `samples`, which are the entries `indices`, or the beginnings of those."""
        images = []
        for index, sample in zip(indices, samples, strict=True):
            if not sample.image_sizes:
                continue
            source = self.sources[self.source_of[index]]
            root = source.image_root(int(self.rows[index]))
            try:
                refs = parse_conversation(source[int(self.rows[index])]).images
                for ref, size in zip(refs, sample.image_sizes, strict=False):
                    images.append(load_image(ref, root))
                    if images[-1].size != size:
                        raise BadRow("resized image", describe(ref, root))
            except BadRow as problem:
                raise UserError(f"{self.place(index)}: {problem}\nIt changed during the run. Restore it.") from None
        return self.template.pixel_inputs(images)

    def answer_token_counts(self, indices: np.ndarray) -> np.ndarray:
        """How often each token is a draft's target in these samples."""
        repeats, size = np.bincount(indices, minlength=len(self.rows)), self.template.vocab_size
        counts = [count_targets(files, repeats[self.source_of == n], size) for n, files in enumerate(self._files)]
        return np.sum(counts, axis=0)


@dataclass(frozen=True)
class SourceReport:
    """What became of a source's rows."""

    name: str
    files: int
    rows: int
    tokens: int
    supervised_tokens: int
    truncated_tokens: int  # answer tokens past the length limit
    lengths: dict[int, int]  # percentile -> tokens in a sample
    dropped: Counter[str]  # reason -> rows
    examples: dict[str, list[str]]  # reason -> the first such rows, and what is wrong with each
    warnings: list[str]

    @property
    def kept(self) -> int:
        return self.rows - self.dropped.total()

    def lines(self) -> Iterator[str]:
        files = f" in {self.files:,} files" if self.files > 1 else ""
        share = self.supervised_tokens / self.tokens
        yield (
            f"{self.name}: kept {self.kept:,} of {self.rows:,} rows{files}, "
            f"{self.tokens:,} tokens, {self.supervised_tokens:,} ({share:.0%}) of them in answers"
        )
        lengths = "median {:,}, 90th percentile {:,}, 99th percentile {:,}, longest {:,}".format(*self.lengths.values())
        yield f"  tokens in a sample: {lengths}"
        if lost := self.truncated_tokens:
            yield f"  data.max_length cut off {lost:,} answer tokens ({lost / (lost + self.supervised_tokens):.1%})"
        for reason, count in self.dropped.most_common():
            yield f"  dropped {counted(count, 'row')}, such as " + "\n    and ".join(self.examples[reason])
        for warning in self.warnings:
            yield f"  Warning: {warning}"

    def as_dict(self) -> dict[str, Any]:
        details = {"length_percentiles": self.lengths, "examples": self.examples, "warnings": self.warnings}
        return {"name": self.name} | totals([self]) | details

    def refuse_bad_data(self, max_bad_share: float) -> None:
        bad = Counter({reason: count for reason, count in self.dropped.items() if reason not in UNSUITED})
        if self.kept and bad.total() <= max_bad_share * self.rows:
            return
        unusable = bad if self.kept else self.dropped
        reason = unusable.most_common(1)[0][0]
        if reason == TOO_LONG:
            raise UserError(f"No row of {self.name} has an answer within data.max_length. Raise it.")
        mend = {
            NO_ANSWER: "`draftsmith regenerate` has the verifier answer prompts",
            CANNOT_EXPRESS: "See data.chat_template_kwargs and data.chat_template",
        }.get(reason, "Mend them")
        mend += ", or raise data.max_bad_share to skip them" if self.kept else ""
        count = f"{unusable.total():,} of its {self.rows:,} rows cannot be used"
        raise UserError(f"{self.examples[reason][0]}\n{count}. {mend}.")


def totals(reports: Sequence[SourceReport]) -> dict[str, Any]:
    dropped = sum((report.dropped for report in reports), Counter())
    return {name: sum(getattr(report, name) for report in reports) for name in SUMMED} | {"dropped": dropped}


def report_on(source: Source, table: datasets.Dataset) -> SourceReport:
    rows, lengths, chains, lost = (table.data[name].to_numpy() for name in ("row", "length", "chains", "lost"))
    reasons, messages = (table.data[name].drop_null().to_pylist() for name in ("dropped", "message"))
    examples: dict[str, list[str]] = {}
    for reason, message in zip(reasons, messages, strict=True):
        examples[reason] = [*examples.get(reason, []), message][:EXAMPLES]

    warned = table.data["warning"].to_numpy()
    warnings = [
        f"rows such as {source.place(int(rows[warned == warning][0]))} ({count:,} in all) {warning}"
        for warning, count in Counter(filter(None, warned)).items()
    ]
    percentiles = np.percentile(lengths[lengths > 0] if lengths.any() else [0], PERCENTILES, method="higher")
    return SourceReport(
        name=source.name,
        files=len(source.files),
        rows=int(rows[-1]) + 1,
        tokens=int(lengths.sum()),
        supervised_tokens=int(chains.sum()) + sum(len(chunk.flatten()) for chunk in table.data["answers"].chunks),
        truncated_tokens=int(lost.sum()),
        lengths=dict(zip(PERCENTILES, percentiles.tolist(), strict=True)),
        dropped=Counter(reasons),
        examples=examples,
        warnings=warnings,
    )


@dataclass(frozen=True)
class Split:
    corpus: Corpus
    train: np.ndarray  # the samples of one epoch; a weight above 1 repeats some
    held_out: np.ndarray  # one sample for each validation prompt
    withheld: int  # the training sources' samples that have the same first user message as a held-out one

    def most_frequent_tokens(self, count: int) -> torch.Tensor:
        """The draft vocabulary for a new head: the tokens that the training answers use most."""
        return most_frequent(self.corpus.answer_token_counts(self.train), count)

    def coverage(self, draft_ids: torch.Tensor) -> tuple[float, list[float]]:
        """The share of answer tokens that the head can propose: of the held-out samples, and of each whole source."""
        corpus = self.corpus
        of_sources = (np.flatnonzero(corpus.source_of == number) for number in range(len(corpus.sources)))
        held_out, *sources = (coverage(corpus.answer_token_counts(s), draft_ids) for s in (self.held_out, *of_sources))
        return held_out, sources

    def lines(self, draft_ids: torch.Tensor) -> Iterator[str]:
        held_out, sources = self.coverage(draft_ids)
        prompts, withheld = counted(len(self.held_out), "prompt"), counted(self.withheld, "sample")
        yield f"Validation uses {prompts}. Training leaves out the {withheld} with the same first message."
        yield f"The draft vocabulary of {len(draft_ids):,} tokens covers {held_out:.1%} of the held-out answer tokens"
        for source, share in zip(self.corpus.sources, sources, strict=True):
            yield f"  and {share:.1%} of the answer tokens in {source.name}"


def split_corpus(corpus: Corpus, settings: DataSettings, *, prompts: int, seed: int) -> Split:
    """Hold out up to `prompts` samples, and keep every sample with the same first user message out of training."""
    random = np.random.default_rng(seed)
    for_training = corpus.source_of[corpus.usable] < len(settings.train)
    train = corpus.usable[for_training]

    candidates = _first_of_each_row(corpus, corpus.usable[~for_training] if settings.validation else train)
    by_source = [candidates[corpus.source_of[candidates] == number] for number in range(len(corpus.sources))]
    if settings.validation:
        queues = [iter(random.permutation(samples)) for samples in by_source]
    else:
        _, groups, sizes = np.unique(corpus.openings[candidates], return_inverse=True, return_counts=True)
        costs = np.zeros(len(corpus.rows), int)
        costs[candidates] = sizes[groups]
        max_cost = max(len(candidates) * MAX_HELD_OUT_SHARE, sizes.min())
        queues = [_affordable(corpus, own[costs[own] <= max_cost], costs, len(own), random) for own in by_source]
    # Prompts are drawn evenly from the sources, so that a small source gets an acceptance figure too.
    in_turns = (sample for turn in zip_longest(*queues) for sample in turn if sample is not None)
    held_out = np.sort(list(islice(in_turns, prompts)))
    withheld = np.isin(corpus.openings[train], corpus.openings[held_out])
    train = train[~withheld]

    weighted = []
    for number, source in enumerate(settings.train):
        own = random.permutation(train[corpus.source_of[train] == number])
        weighted.append(np.resize(own, int(np.ceil(len(own) * source.weight))))
    return Split(corpus, np.sort(np.concatenate(weighted)), held_out, int(withheld.sum()))


def _first_of_each_row(corpus: Corpus, samples: np.ndarray) -> np.ndarray:
    rows, sources = corpus.rows[samples], corpus.source_of[samples]
    return samples[(np.diff(rows, prepend=-1) != 0) | (np.diff(sources, prepend=-1) != 0)]


def _affordable(
    corpus: Corpus, samples: np.ndarray, costs: np.ndarray, rows: int, random: np.random.Generator
) -> Iterator[int]:
    """A source's candidates for validation, in random order, until they cost about a tenth of its rows.

    A candidate costs every row that has the same first user message, so a common message such as "Hi" is passed over.
    """
    firsts = samples[np.unique(corpus.openings[samples], return_index=True)[1]]
    budget = max(int(rows * MAX_HELD_OUT_SHARE), costs[firsts].min(initial=len(costs)))
    for sample in random.permutation(firsts):
        if costs[sample] <= budget:
            budget -= costs[sample]
            yield sample


def most_frequent(counts: np.ndarray, size: int) -> torch.Tensor:
    """Ascending ids of the `size` most frequent tokens. Ties go to low ids, which BPE gives to common tokens."""
    return torch.from_numpy(np.sort(np.argsort(-counts, kind="stable")[:size]))


def coverage(counts: np.ndarray, draft_ids: torch.Tensor) -> float:
    """The share of the counted tokens that the head can propose."""
    return float(counts[draft_ids.numpy()].sum() / counts.sum())
