"""What became of each source's rows, and whether a run can start on them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from draftsmith.data.cache import CachedSource
from draftsmith.data.media.locations import FAILED_DOWNLOAD, NOT_ALLOWED
from draftsmith.data.read.rows import BATCH_REPLY, CANNOT_EXPRESS, NO_ANSWER, TOO_LONG
from draftsmith.data.sources import Source
from draftsmith.errors import UserError, counted

EXAMPLES = 3
MAX_CAUSES = 10
MAX_FILES_NAMED = 5
PERCENTILES = (50, 90, 99, 100)
SUMMED = ("rows", "kept", "tokens", "supervised_tokens", "truncated_tokens")
MENDS = {
    TOO_LONG: "Raise data.max_length",
    NO_ANSWER: "`train` has the verifier answer prompts. Leave the source's `regenerate` at auto",
    CANNOT_EXPRESS: "See data.chat_template_kwargs and data.chat_template",
    NOT_ALLOWED: "List the hosts that you trust in data.allowed_media_domains",
    FAILED_DOWNLOAD: "Run the same command to try the downloads again",
}


@dataclass(frozen=True)
class SourceReport:
    """What became of a source's rows."""

    name: str
    has_own_answers: bool  # the verifier has written them for this run or an earlier one
    files: int
    rows: int
    tokens: int
    supervised_tokens: int
    truncated_tokens: int  # answer tokens past the length limit
    lengths: dict[int, int]  # percentile -> tokens in a sample
    dropped: Counter[str]  # reason -> rows
    bad: Counter[str]  # the same for the rows with a fault of their own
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
        if self.has_own_answers:
            yield "  with the verifier's own answers"
        lengths = "median {:,}, 90th percentile {:,}, 99th percentile {:,}, longest {:,}".format(*self.lengths.values())
        yield f"  tokens in a sample: {lengths}"
        if lost := self.truncated_tokens:
            yield f"  data.max_length cut off {lost:,} answer tokens ({lost / (lost + self.supervised_tokens):.1%})"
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

    def has_too_many_faults(self, max_bad_share: float) -> bool:
        """Beside the rows without an answer, which the verifier can answer."""
        return self.bad.total() - self.bad[NO_ANSWER] > max_bad_share * self.rows

    def is_unusable(self, max_bad_share: float) -> bool:
        return not self.kept or self.bad.total() > max_bad_share * self.rows

    def refuse_bad_data(self, max_bad_share: float) -> None:
        if not self.is_unusable(max_bad_share):
            return
        unusable = self.bad if self.kept else self.dropped - Counter({BATCH_REPLY: self.rows})
        reason = unusable.most_common(1)[0][0]
        if list(unusable) == [TOO_LONG]:
            raise UserError(f"No row of {self.name} has an answer within data.max_length. Raise it.")
        mend = MENDS.get(reason, "Mend them")
        mend += ", or raise data.max_bad_share to skip them" if self.kept else ""
        count = f"{unusable.total():,} of its {self.rows:,} rows cannot be used"
        examples = {reason: own[0] for reason, own in self.examples.items()}
        raise UserError(f"{causes(unusable, examples)}\n{count}. {mend}.")


def totals(reports: Sequence[SourceReport]) -> dict[str, Any]:
    dropped = sum((report.dropped for report in reports), Counter())
    return {name: sum(getattr(report, name) for report in reports) for name in SUMMED} | {"dropped": dropped}


def report_on(source: Source, cached: CachedSource) -> SourceReport:
    table = cached.table.table
    rows, lengths, chains, lost = (cached.column(name) for name in ("row", "length", "chains", "lost"))
    dropped = table.select(["dropped", "message", "is_bad"]).drop_null().to_pylist()
    examples: dict[str, list[str]] = {}
    for entry in sorted(dropped, key=lambda entry: not entry["is_bad"]):
        examples[entry["dropped"]] = [*examples.get(entry["dropped"], []), entry["message"]][:EXAMPLES]

    warned: dict[str, list[int]] = {}
    for entry in table.select(["row", "warnings"]).drop_null().to_pylist():
        for warning in entry["warnings"]:
            warned.setdefault(warning, []).append(entry["row"])
    warnings = [f"rows such as {source.place(own[0])} ({len(own):,} in all) {text}" for text, own in warned.items()]
    if left_out := cached.notes["left_out"]:
        names = ", ".join(left_out[:MAX_FILES_NAMED]) + (" and more" if len(left_out) > MAX_FILES_NAMED else "")
        warnings.append(f"left out {counted(len(left_out), 'file')} of the folder: {names}")
    percentiles = np.percentile(lengths[lengths > 0] if lengths.any() else [0], PERCENTILES, method="higher")
    return SourceReport(
        name=source.name,
        has_own_answers=source.answers is not None,
        files=cached.notes["files"],
        rows=int(rows[-1]) + 1,
        tokens=int(lengths.sum()),
        supervised_tokens=int(chains.sum()) + sum(len(chunk.flatten()) for chunk in table["answers"].chunks),
        truncated_tokens=int(lost.sum()),
        lengths=dict(zip(PERCENTILES, percentiles.tolist(), strict=True)),
        dropped=Counter(entry["dropped"] for entry in dropped),
        bad=Counter(entry["dropped"] for entry in dropped if entry["is_bad"]),
        examples=examples,
        warnings=warnings,
    )


def causes(counts: Counter[str], examples: dict[str, str]) -> str:
    """A line for each reason why rows have failed, with an example. If there is only one reason, just its example."""
    if len(counts) == 1:
        return examples[next(iter(counts))]
    common = counts.most_common(MAX_CAUSES)
    lines = [f"{counted(count, 'row')}, such as {examples[reason]}" for reason, count in common]
    rest = counts.total() - sum(count for _, count in common)
    return "\n".join(lines + [f"{counted(rest, 'row')} for other reasons"] * bool(rest))
