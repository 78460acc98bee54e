"""What became of each source's rows, and whether a run can start on them."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from draftsmith.data.cache import CachedSource
from draftsmith.data.media.locations import FAILED_DOWNLOAD, NOT_ALLOWED, OUTSIDE
from draftsmith.data.read.rows import (
    BATCH_REPLY,
    BEYOND_THE_VERIFIER,
    CANNOT_EXPRESS,
    LEFT_OUT_ON_PURPOSE,
    NO_ANSWER,
    NOT_CHAT,
    TOO_LONG,
    BadRow,
)
from draftsmith.data.requests import Samples
from draftsmith.data.sources import Source
from draftsmith.data.trees import work_of
from draftsmith.errors import UserError, counted

EXAMPLES = 3
MAX_CAUSES = 10
MAX_FILES_NAMED = 5
PERCENTILES = (50, 90, 99, 100)
SUMMED = (
    "rows",
    "kept",
    "tokens",
    "supervised_tokens",
    "truncated_tokens",
    "requests",
    "lost_requests",
    "repeated_requests",
    "prompt_tokens",
    "media_tokens",
)
ADVICE = {
    BEYOND_THE_VERIFIER: "Train on the traffic of this verifier, or on a verifier with a longer context",
    NO_ANSWER: "`train` has the verifier answer prompts. Leave the source's `regenerate` at auto",
    CANNOT_EXPRESS: "See data.chat_template_kwargs and data.chat_template",
    NOT_ALLOWED: "List the hosts that you trust in data.allowed_media_domains",
    OUTSIDE: "If you trust those paths, name a folder that holds them in data.image_root",
    NOT_CHAT: "Take the requests to other endpoints out of the log",
    FAILED_DOWNLOAD: "Run the same command to try the downloads again",
}


class DroppedRow(NamedTuple):
    reason: str
    message: str  # with its place
    is_lost: bool  # or else it is sound, and holds nothing to learn


@dataclass(frozen=True)
class RowCounts:
    """How many of a source's rows are dropped, and why. `too_many` decides whether a job must stop for them."""

    name: str
    rows: int
    dropped: Counter[str]  # reason -> rows
    lost: Counter[str]  # the same without the sound rows
    examples: dict[str, list[str]]  # reason -> the first such rows, and what is wrong with each

    @staticmethod
    def of(name: str, rows: int, dropped: list[DroppedRow]) -> "RowCounts":
        examples: dict[str, list[str]] = {}
        for row in sorted(dropped, key=lambda row: not row.is_lost):
            messages = examples.setdefault(row.reason, [])
            if len(messages) < EXAMPLES:
                messages.append(row.message)
        lost = Counter(row.reason for row in dropped if row.is_lost)
        return RowCounts(name, rows, Counter(row.reason for row in dropped), lost, examples)

    @staticmethod
    def of_problems(name: str, rows: int, problems: dict[int, BadRow], place: Callable[[int], str]) -> "RowCounts":
        dropped = [
            DroppedRow(problem.reason, f"{place(number)}: {problem}", not problem.is_sound)
            for number, problem in sorted(problems.items())
        ]
        return RowCounts.of(name, rows, dropped)

    @property
    def kept(self) -> int:
        return self.rows - self.dropped.total()

    @property
    def unused(self) -> Counter[str]:
        return Counter({reason: count for reason, count in self.dropped.items() if reason not in LEFT_OUT_ON_PURPOSE})

    def once_answered(self) -> "RowCounts":
        """The counts if the verifier answers every row that has no answer."""
        unanswered = Counter({NO_ANSWER: self.rows})
        return RowCounts(self.name, self.rows, self.dropped - unanswered, self.lost - unanswered, self.examples)

    def too_many(self, max_bad_share: float) -> Counter[str]:
        """The dropped rows by reason if a job must stop for them, or else nothing.

        Sound rows count towards the limit only if most rows are dropped.
        """
        unused = self.unused
        if not self.kept:
            return unused or self.dropped
        counted_rows = unused if unused.total() > self.kept else self.lost
        is_too_many = counted_rows.total() > max_bad_share * (self.kept + unused.total())
        return counted_rows if is_too_many else Counter()

    def require_enough(self, max_bad_share: float) -> None:
        unusable = self.too_many(max_bad_share)
        if not unusable:
            return
        advice = self._advice(unusable.most_common(1)[0][0])
        if self.kept:
            advice += ", or raise data.max_bad_share to go on without them"
        count = f"{unusable.total():,} of the {self.rows:,} rows of {self.name} cannot be used"
        raise UserError(f"{self.causes(unusable)}\n{count}. {advice}.")

    def _advice(self, reason: str) -> str:
        return ADVICE.get(reason, "Fix the cause")

    def causes(self, counts: Counter[str]) -> str:
        """A line for each of these reasons, with an example. If there is only one reason, just its example."""
        if len(counts) == 1:
            return self.examples[next(iter(counts))][0]
        common = counts.most_common(MAX_CAUSES)
        lines = [f"{counted(count, 'row')}, such as {self.examples[reason][0]}" for reason, count in common]
        rest = counts.total() - sum(count for _, count in common)
        if rest:
            lines.append(f"{counted(rest, 'row')} for other reasons")
        return "\n".join(lines)


class LengthLimit(NamedTuple):
    """The most tokens that a request may have, and why."""

    tokens: int
    of_verifier: int

    @property
    def is_the_verifiers(self) -> bool:
        """vLLM could not serve a longer request either."""
        return self.tokens >= self.of_verifier

    def __str__(self) -> str:
        if self.is_the_verifiers:
            return f"the verifier's context of {self.of_verifier:,} tokens"
        return f"data.max_length={self.tokens}"

    def advice(self, needed_length: int) -> str:
        if not needed_length:
            return "Raise data.max_length"
        # The length is an estimate, so it gets a margin.
        enough = min(math.ceil(1.1 * needed_length / 256) * 256, self.of_verifier)
        return f"Set data.max_length={enough}"


class BeyondMemory(NamedTuple):
    """The requests that do not fit the device, by the estimate of its memory."""

    requests: int
    most_work: int
    needed_work: int
    needed_length: int

    def __str__(self) -> str:
        return (
            f"The device's memory holds an estimated {self.most_work:,} tokens if each token of an answer counts "
            f"{work_of(1, 1)} times, and the largest needs {self.needed_work:,}. Use a device with more memory, "
            f"or set data.max_length={self.needed_length} to try them on this one"
        )


@dataclass(frozen=True)
class SourceReport(RowCounts):
    """What became of a source's rows."""

    has_own_answers: bool  # the verifier has written them for this run or an earlier one
    files: int
    tokens: int
    supervised_tokens: int
    truncated_tokens: int  # answer tokens past the length limit
    requests: int
    lost_requests: int  # that leave no room for an answer within that limit
    limit: "LengthLimit"
    needed_length: int  # an estimate of the limit at which nothing would be lost
    lengths: dict[int, int]  # percentile -> tokens in a sample
    warnings: list[str]
    repeated_requests: int  # with the same prompt and answer as another, which is trained on in their place
    prompt_tokens: int  # of the rows that wait for an answer
    media_tokens: int  # of those prompts' images and videos
    beyond_memory: BeyondMemory | None = None

    def once_answered(self) -> "SourceReport":
        return replace(self, **vars(super().once_answered()))

    def require_enough(self, max_bad_share: float) -> None:
        """A row that is a whole conversation can be kept, and yet lose most of its requests."""
        super().require_enough(max_bad_share)
        if self.beyond_memory:
            self._require_few(self.beyond_memory.requests, max_bad_share, str(self.beyond_memory))
        if not self.limit.is_the_verifiers:
            self._require_few(self.lost_requests, max_bad_share, self._advice(TOO_LONG))

    def _require_few(self, lost: int, max_bad_share: float, advice: str) -> None:
        requests = self.requests - self.repeated_requests + self.lost_requests
        if lost > max_bad_share * requests:
            problem = f"{lost:,} of the {requests:,} requests of {self.name} cannot be used"
            raise UserError(f"{problem}. {advice}, or raise data.max_bad_share to go on without them.")

    def _advice(self, reason: str) -> str:
        if reason != TOO_LONG:
            return super()._advice(reason)
        return f"They pass {self.limit}. {self.limit.advice(self.needed_length)}"

    def lines(self) -> Iterator[str]:
        files = f" in {self.files:,} files" if self.files > 1 else ""
        if self.prompt_tokens:
            media = f", {self.media_tokens:,} of them for images and videos" if self.media_tokens else ""
            yield f"{self.name}: the prompts without an answer have {self.prompt_tokens:,} tokens{media}"
        if not self.tokens:
            yield from replace(self, dropped=self.once_answered().dropped).losses()
            return
        share = self.supervised_tokens / self.tokens
        yield (
            f"{self.name}: kept {self.kept:,} of {self.rows:,} rows{files}, "
            f"{self.tokens:,} tokens, {self.supervised_tokens:,} ({share:.0%}) of them in answers"
        )
        if self.has_own_answers:
            yield "  with the verifier's own answers"
        lengths = "median {:,}, 90th percentile {:,}, 99th percentile {:,}, longest {:,}".format(*self.lengths.values())
        yield f"  tokens in a sample: {lengths}"
        yield from self.losses()

    def losses(self) -> Iterator[str]:
        lost = self.truncated_tokens
        if lost:
            requests = f", and {counted(self.lost_requests, 'whole request')}" if self.lost_requests else ""
            share = lost / (lost + self.supervised_tokens)
            yield f"  {self.limit} cut off {lost:,} answer tokens ({share:.1%}){requests}"
            if not self.limit.is_the_verifiers:
                yield f"    {self.limit.advice(self.needed_length)}."
        if self.beyond_memory:
            yield f"  left out {counted(self.beyond_memory.requests, 'request')}. {self.beyond_memory}."
        if self.repeated_requests:
            yield f"  {self.repeated_requests:,} of its {self.requests:,} answers repeat another, and count only once"
        for reason, count in self.dropped.most_common():
            if reason == BATCH_REPLY:
                yield f"  joined {counted(count, 'row')} of a batch's output to their requests"
                continue
            yield f"  dropped {counted(count, 'row')}, such as " + "\n    and ".join(self.examples[reason])
        for warning in self.warnings:
            yield f"  Warning: {warning}"

    def as_dict(self) -> dict[str, Any]:
        details = {"length_percentiles": self.lengths, "examples": self.examples, "warnings": self.warnings}
        return {"name": self.name} | totals([self]) | details


def totals(reports: Sequence[SourceReport]) -> dict[str, Any]:
    dropped = sum((report.dropped for report in reports), Counter())
    return {name: sum(getattr(report, name) for report in reports) for name in SUMMED} | {"dropped": dropped}


def report_on(source: Source, cached: CachedSource, limit: LengthLimit) -> SourceReport:
    table = cached.table.table
    samples = Samples([cached])
    rows = samples.rows
    lengths = samples.lengths
    entries = table.select(["dropped", "message", "is_bad"]).drop_null().to_pylist()
    dropped = [DroppedRow(entry["dropped"], entry["message"], entry["is_bad"]) for entry in entries]
    counts = RowCounts.of(source.settings.title, int(rows[-1]) + 1, dropped)

    rows_by_warning: dict[str, list[int]] = {}
    for entry in table.select(["row", "warnings"]).drop_null().to_pylist():
        for warning in entry["warnings"]:
            rows_by_warning.setdefault(warning, []).append(entry["row"])
    warnings = []
    for warning, warned_rows in rows_by_warning.items():
        warnings.append(f"rows such as {source.place(warned_rows[0])} ({len(warned_rows):,} in all) {warning}")
    left_out = cached.notes["left_out"]
    if left_out:
        names = ", ".join(left_out[:MAX_FILES_NAMED])
        if len(left_out) > MAX_FILES_NAMED:
            names += " and more"
        warnings.append(f"left out {counted(len(left_out), 'file')} of the folder: {names}")

    usable_lengths = lengths[lengths > 0] if lengths.any() else [0]
    percentiles = np.percentile(usable_lengths, PERCENTILES, method="higher")
    requests = samples.requests
    is_distinct = requests.without_repeats(np.ones(len(requests), bool))
    # Rows that repeat a history repeat its losses too.
    losses = pa.Table.from_struct_array(samples.flattened("losses")[0])
    losses = losses.group_by("answer").aggregate([("tokens", "max"), ("is_whole", "all")])
    return SourceReport(
        **vars(counts),
        has_own_answers=source.answers is not None,
        files=cached.notes["files"],
        tokens=int(lengths.sum()),
        supervised_tokens=int((requests.ends - requests.starts)[is_distinct].sum()),
        truncated_tokens=int(losses["tokens_max"].to_numpy().sum()),
        requests=len(requests),
        repeated_requests=int((~is_distinct).sum()),
        lost_requests=int(losses["is_whole_all"].to_numpy().sum()),
        prompt_tokens=int(cached.column("prompt_tokens").sum()),
        media_tokens=int(cached.column("media_tokens").sum()),
        limit=limit,
        needed_length=int(cached.column("needed_length").max()),
        lengths=dict(zip(PERCENTILES, percentiles.tolist(), strict=True)),
        warnings=warnings,
    )
