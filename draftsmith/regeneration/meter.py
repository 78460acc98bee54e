"""How far the verifier has got with its answers."""

import time
from collections.abc import Iterator

from torch.distributed import HashStore, Store

from draftsmith.data.read.rows import BATCH_REPLY, BadRow
from draftsmith.progress import Log, Meter, Rate
from draftsmith.regeneration.rows import Outcome


class AnswerMeter:
    """Processes that share a job's rows also share `totals`, so that any of them can report on the whole job."""

    def __init__(self, rows: int, log: Log, *, done_before: int = 0, totals: Store | None = None) -> None:
        self._log = log
        self._totals = HashStore() if totals is None else totals
        self._rows = rows
        self._done_before = done_before
        self._started = time.monotonic()

    def watch(self, batches: Iterator[list[Outcome]]) -> Iterator[list[Outcome]]:
        """Pass the batches on, and report after each. The clock starts here, once the servers are up."""
        self._started = time.monotonic()
        meter = Meter("row", self._rows, work=self._rows - self._done_before, unit="rows", log=self._log)
        token_rate = Rate()
        last_rows = 0
        last_tokens = 0
        for batch in batches:
            yield batch
            problems = [outcome.result for outcome in batch if isinstance(outcome.result, BadRow)]
            failed = self._totals.add("failed", sum(problem.reason != BATCH_REPLY for problem in problems))
            tokens = self._totals.add("tokens", sum(outcome.tokens for outcome in batch))
            rows = self._totals.add("rows", len(batch))

            note = f"{failed:,} failed  {token_rate.add(tokens - last_tokens):,.0f} tokens/s"
            meter.advance(self._done_before + rows, rows - last_rows, note)
            last_rows = rows
            last_tokens = tokens

    def finish(self) -> None:
        tokens = self._totals.add("tokens", 0)
        seconds = time.monotonic() - self._started
        self._log(f"The verifier has written {tokens:,} tokens in {seconds:,.1f} s: {tokens / seconds:,.0f} tokens/s")
