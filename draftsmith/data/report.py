"""What became of a source's rows, and whether enough of them are sound to go on."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import datasets
import numpy as np

from draftsmith.data.rows import CANNOT_EXPRESS, EMPTY, TOO_LONG
from draftsmith.data.sources import Source
from draftsmith.errors import UserError

EXAMPLES = 3
PERCENTILES = (50, 90, 99, 100)
# Nothing is wrong with these rows. They only do not suit this recipe.
UNSUITED = (TOO_LONG, CANNOT_EXPRESS)
SUMMED = ("rows", "kept", "tokens", "supervised_tokens", "truncated_tokens")


@dataclass(frozen=True)
class SourceReport:
    name: str
    files: int
    rows: int
    tokens: int
    supervised_tokens: int
    truncated_tokens: int  # of answers, past the length limit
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
        yield "  tokens in a sample: median {:,}, 90% within {:,}, 99% within {:,}, longest {:,}".format(
            *self.lengths.values()
        )
        if lost := self.truncated_tokens:
            yield f"  data.max_length cut off {lost:,} answer tokens ({lost / (lost + self.supervised_tokens):.1%})"
        for reason, count in self.dropped.most_common():
            yield f"  dropped {count:,}, such as " + "\n    and ".join(self.examples[reason])
        for warning in self.warnings:
            yield f"  Warning: {warning}"

    def as_dict(self) -> dict[str, Any]:
        details = {"length_percentiles": self.lengths, "examples": self.examples, "warnings": self.warnings}
        return {"name": self.name} | totals([self]) | details

    def refuse_bad_data(self, max_bad_share: float) -> None:
        bad = Counter({reason: count for reason, count in self.dropped.items() if reason not in UNSUITED})
        if self.kept and bad.total() <= max_bad_share * self.rows:
            return
        counted = bad if self.kept else self.dropped
        reason = counted.most_common(1)[0][0]
        if reason == TOO_LONG:
            raise UserError(f"No row of {self.name} has an answer within data.max_length. Raise it.")
        mend = {
            EMPTY: "`draftsmith regenerate` has the verifier answer prompts",
            CANNOT_EXPRESS: "See data.chat_template_kwargs and data.chat_template",
        }.get(reason, "Mend them")
        mend += ", or raise data.max_bad_share to skip them" if self.kept else ""
        count = f"{counted.total():,} of its {self.rows:,} rows cannot be used"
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
