"""A recipe -> a trained head on disk. What can fail cheaply comes first, and the verifier's weights last."""

import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from draftsmith.devices import out_of_memory
from draftsmith.errors import UserError, counted
from draftsmith.files import exclusive
from draftsmith.formats import hub
from draftsmith.formats.record import Record
from draftsmith.formats.serve import serve_command
from draftsmith.recipe.arguments import checked
from draftsmith.recipe.schema import Recipe
from draftsmith.scoring.counters import Counters
from draftsmith.training.batches import load_batches
from draftsmith.training.clocks import Stopwatch
from draftsmith.training.engine import choose_optimizer
from draftsmith.training.faults import PACK_TOO_LARGE, lost_ranks, report_fallbacks
from draftsmith.training.identity import difference, pacing_of
from draftsmith.training.loop import Job
from draftsmith.training.output import RunFolder
from draftsmith.training.preflight import require_compiler
from draftsmith.training.ranks import Ranks
from draftsmith.training.setup import Setup, set_up
from draftsmith.training.supply import Supply, remove_scratch
from draftsmith.training.timetable import slots_for
from draftsmith.training.tracking import require_trackers
from draftsmith.training.validation import plan_validations, replay_tokens


@dataclass(frozen=True)
class Result:
    head: Path
    counters: Counters  # of that head, on the verifier's greedy answers to the held-out prompts
    sampled_counters: Counters | None  # and on its answers at the sampling temperature
    serve_command: str


@checked
@lost_ranks()
def train(recipe: Recipe) -> Result:
    """Train a head as the recipe says, or go on with the run in `output_dir`. The best head is left in its `head`."""
    started, ranks = time.monotonic(), Ranks()
    _require_same(ranks, pacing_of(recipe))
    choose_optimizer(ranks, recipe.train)
    require_compiler(ranks.device, recipe.train)
    ranks.on_main(partial(require_trackers, recipe.tracking))
    if repo_id := recipe.push.repo_id:
        hub.base_model_id(recipe.verifier.reference, recipe.push.base_model, "push.base_model")
        ranks.on_main(partial(hub.open_repository, repo_id, public=recipe.push.public))
    setup = set_up(recipe, ranks)
    folder = RunFolder(setup)
    _require_same(ranks, folder.identity)

    with ExitStack() as lock:
        ranks.on_main(lambda: lock.enter_context(exclusive(folder.path / ".lock", folder.path)))
        progress, finished = ranks.on_main(folder.earlier_run)
        if finished:
            setup.display.say(f"The run in {folder.path} has already finished.")
        else:
            Job(setup, folder, progress).fit(started)
            ranks.on_main(folder.finish)
        if ranks.accelerator.is_local_main_process:
            remove_scratch(setup)
    ranks.accelerator.end_training()

    result = _conclude(setup, folder.head, progress.best)
    if repo_id and ranks.is_main:
        try:
            url = hub.push(folder.head, repo_id, public=recipe.push.public, base_model=recipe.push.base_model)
        except UserError as error:
            raise UserError(f"{error} The finished run will only push.") from None
        setup.display.say(f"\nPushed to {url}")
    return result


@lost_ranks()
def store_states(recipe: Recipe) -> None:
    """Fill `train.states_dir` with all that a run of this recipe needs from the verifier."""
    if not recipe.train.states_dir:
        raise UserError("Say where the states go: train.states_dir=FOLDER. Give `train` the same setting.")
    setup = set_up(recipe, ranks := Ranks())
    timetable, validations = setup.timetable, plan_validations(setup)
    supply = Supply(setup, range(len(timetable.packs)), replay_tokens(validations))
    missing = ranks.on_main(lambda: [number for number, key in enumerate(timetable.keys) if key not in supply.store])
    for validation in validations:
        validation.record(supply)

    order = timetable.share(missing, slots_for(len(missing), ranks.size), ranks.rank, ranks.size)
    with (
        closing(load_batches(setup, supply, order, Stopwatch(ranks.device))) as batches,
        setup.display.progress(len(order), int(timetable.tokens[missing].sum())) as meter,
        out_of_memory("capturing states", PACK_TOO_LARGE),
    ):
        for count, batch in enumerate(batches, start=1):
            meter.advance(count, len(batch.pack.input_ids) * ranks.size)
    report_fallbacks(supply.fast_paths, ranks, setup.display.say)
    ranks.wait()
    ranks.accelerator.end_training()
    setup.display.say(f"The states of {counted(len(timetable.packs), 'pack')} are in {supply.store.folder}")


def _require_same(ranks: Ranks, own: dict[str, Any]) -> None:
    for rank, theirs in enumerate(everyones := ranks.gather(own)):
        if change := difference(everyones[0], theirs):
            raise UserError(f"Rank {rank} was started for another run than rank 0: {change}.")


def _conclude(setup: Setup, head: Path, best: Record | None) -> Result:
    assert best and best.validation  # the last step is always validated
    recipe, say = setup.recipe, setup.display.say
    greedy, sampled = Counters.of(best.validation), best.sampled_validation
    say(f"\nOn {counted(len(setup.split.held_out), 'held-out prompt')}, at step {best.step}: {greedy}")
    for number, score in (best.validation_by_source or {}).items():
        say(f"  {setup.split.corpus.sources[number - 1].name}: {Counters.of(score)}")
    if sampled:
        say(f"Sampled at temperature {sampled.temperature}: {Counters.of(sampled)}")
    line = serve_command(str(head.resolve()), "speculators", recipe.verifier, best, recipe.validation.draft_tokens)
    say(f"The head is in {head}. Serve it with vLLM {best.oldest_vllm} or newer:\n\n{line}")
    return Result(head, greedy, Counters.of(sampled) if sampled else None, line)
