"""What a run says of its best head: in the log at its end, and on its page."""

import shlex
from collections.abc import Iterator

from draftsmith.engine.counters import Counters
from draftsmith.engine.support import NEEDS_V2, PROBABILISTIC_NOTE, drafting_arguments, ngram_arguments
from draftsmith.errors import counted
from draftsmith.runs.curves import run_curves
from draftsmith.runs.folder import PAGE, read_metrics
from draftsmith.scoring.intervals import FEWEST_CONVERSATIONS
from draftsmith.scoring.page import Page, is_replaceable, write_page
from draftsmith.scoring.verdict import acceptance_table, verdict_notes, verdict_table
from draftsmith.training.run import Run


def summary(run: Run, serve_line: str) -> str:
    """Its last line is the serve line."""
    best = run.best
    prompts = counted(len(run.folder.identity.held_out), "held-out prompt")
    lines = [f"\nThe best head is from step {best.step}. On {prompts}: {best.validation}"]
    for name, counters in _by_group(run):
        lines.append(f"  {name}: {counters}")
    if best.sampled_validation:
        lines.append(f"Sampled at temperature {best.sampled_validation.temperature}: {best.sampled_validation}")
    if best.probabilistic_validation:
        lines.append(f"  with probabilistic drafts: {best.probabilistic_validation}")

    lines.append(str(verdict_table(best)))
    lines += _notes(run)
    lines.append(f"The curves and these figures are in {run.folder.path / PAGE}.")
    for introduction, command in _commands(run, serve_line):
        lines.append(f"{introduction}\n\n{command}\n")
    return "\n".join(lines).rstrip()


def write_run_page(run: Run) -> None:
    """The page holds none of the data's text."""
    path = run.folder.path / PAGE
    if not is_replaceable(path):  # the run began before it had a page, and the user has put a file of that name there
        return

    page = Page(title=f"A head for {run.recipe.verifier.name}", method="No head has been validated yet.")
    page.curves = run_curves(read_metrics(run.folder.path))
    if run.progress.best:
        best = run.best
        prompts = counted(len(run.folder.identity.held_out), "held-out prompt")
        page.method = f"The best head is from step {best.step:,}. It is scored on the verifier's answers to {prompts}."
        page.scores = best
        page.notes = list(_notes(run))
        page.commands = list(_commands(run, run.serve_line()))
        assert best.validation
        page.tables = [acceptance_table([("all", best.validation), *_by_group(run), *_sampled(run)])]
    if not run.progress.ended:
        page.method += f" The run has not finished, and was at step {run.progress.step:,}."
    write_page(page, path)


def _by_group(run: Run) -> Iterator[tuple[str, Counters]]:
    """The greedy counters by source, by the length of the prompt, and for tool calls apart from prose."""
    best = run.best
    for number, counters in (best.validation_by_source or {}).items():
        yield run.source_names[number - 1], counters
    for lengths, counters in (best.validation_by_length or {}).items():
        yield f"prompts of {lengths} tokens", counters
    yield from (best.validation_by_kind or {}).items()


def _sampled(run: Run) -> Iterator[tuple[str, Counters]]:
    best = run.best
    if best.sampled_validation:
        yield f"all, sampled at temperature {best.sampled_validation.temperature}", best.sampled_validation
    if best.probabilistic_validation:
        yield "the same with probabilistic drafts", best.probabilistic_validation


def _notes(run: Run) -> Iterator[str]:
    yield from verdict_notes(run.best)
    if run.best.objection and run.progress.ended:
        yield from run.notes_on_updates(run.progress.step, world_size=1)
    if run.held_out_conversations < FEWEST_CONVERSATIONS:
        yield "So few conversations say little. Score the head on more with `draftsmith check --prompts`."
    if not run.spec.window:
        yield (
            f"The head has no sliding window, and was trained on up to {run.longest_context:,} tokens. "
            "It will accept less beyond those."
        )
    if run.spec.kind != "eagle3":
        yield NEEDS_V2
    if run.best.probabilistic_drafts:
        yield PROBABILISTIC_NOTE
    elif run.best.probabilistic_validation:
        yield "Probabilistic drafts do not clearly win, so the verdict and the serve line are without them."


def _commands(run: Run, serve_line: str) -> Iterator[tuple[str, str]]:
    """Each with the sentence that introduces it. The last is the serve line."""
    best = run.best
    head = run.folder.head
    draft_tokens = run.folder.pairing.draft_tokens
    if not best.objection:
        drafting = drafting_arguments(str(head.resolve()), run.spec.kind, draft_tokens, best)
        yield "If you have a `vllm serve` line already, add this to it:", shlex.join(drafting)
        yield f"The head is in {head}. Serve it with vLLM {best.oldest_vllm} or newer:", serve_line
        return

    ngram = best.verdict and best.verdict.ngram
    if ngram and ngram.speed_up > 1:
        yield "For n-gram drafting, add this to the verifier's line:", shlex.join(ngram_arguments(draft_tokens))
    refusal = f"Do not deploy the head in {head}. {best.objection}"
    yield f"{refusal}\nThis line only shows whether vLLM {best.oldest_vllm} or newer loads it:", serve_line
