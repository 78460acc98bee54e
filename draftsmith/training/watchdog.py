"""Looks at every update for what a user should hear of: a loss that is not finite, and data unlike the verifier."""

from typing import Any

from draftsmith.errors import UserError
from draftsmith.training.checkpoint import Progress
from draftsmith.training.engine import UpdateMetrics
from draftsmith.training.setup import Setup
from draftsmith.training.timetable import Update

MAX_SKIPS, SKIP_WINDOW = 3, 10  # that many skipped updates among so many stop the run
AGREEMENT_TOKENS, LOW_AGREEMENT = 2000, 0.75


class Watchdog:
    def __init__(self, setup: Setup, progress: Progress) -> None:
        self.setup, self.progress, self.say = setup, progress, setup.display.say
        self.agreeing, self.compared = 0.0, 0

    def judge(self, update: Update, metrics: UpdateMetrics) -> dict[str, Any]:
        """Returns what is logged of the update."""
        progress = self.progress
        line = {name: value for name, value in vars(metrics).items() if name != "unsound_samples"}
        if self.compared < AGREEMENT_TOKENS:
            self.agreeing += metrics.agreement * update.chains
            self.compared += update.chains
            if self.compared >= AGREEMENT_TOKENS or progress.ended:
                self._report_agreement(self.agreeing / self.compared)
        if not metrics.skipped:
            return line
        progress.skipped.append(progress.step)
        samples = metrics.unsound_samples or [s for pack in update.packs for s in self.setup.timetable.members(pack)]
        rows = list(dict.fromkeys(map(self.setup.split.corpus.place, samples)))
        named = ", ".join(rows[:5]) + (f" and {len(rows) - 5:,} more" if len(rows) > 5 else "")
        what = "loss" if metrics.unsound_samples else "gradient"
        fault = f"The {what} is not finite at step {progress.step}, on {named}."
        recent = [step for step in progress.skipped if step > progress.step - SKIP_WINDOW]
        if len(recent) >= min(MAX_SKIPS, len(self.setup.timetable.updates)):
            raise UserError(
                f"{fault}\nThat makes {len(recent)} of the last updates. Lower train.learning_rate, or remove those "
                "rows; a float16 verifier may need verifier.dtype=bfloat16. That is a new run: give it another "
                "output_dir, and a checkpoint in head.init_from."
            )
        self.say(f"Warning: {fault} The update is skipped.")
        return line | {"skipped": rows}

    def _report_agreement(self, share: float) -> None:
        self.say(f"The verifier's own choice is {share:.0%} of the first {self.compared:,} answer tokens")
        if share < LOW_AGREEMENT:
            self.say("  These answers are unlike its own. A head accepts more after `draftsmith regenerate`.")
