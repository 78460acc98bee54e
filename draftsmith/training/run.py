"""A recipe -> a trained head on disk. What can fail cheaply comes first, and the verifier's weights last."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from accelerate import Accelerator

from draftsmith.data.split import prepare
from draftsmith.data.template import recipe_template
from draftsmith.errors import UserError
from draftsmith.formats import hub
from draftsmith.formats.vllm import serve_command, serving_warning, verifier_reference
from draftsmith.recipe.schema import Recipe
from draftsmith.scoring.counters import Counters
from draftsmith.spec import read_config
from draftsmith.training.engine import choose_optimizer, on_main, start_accelerator
from draftsmith.training.loop import Job
from draftsmith.training.output import RunFolder
from draftsmith.training.progress import Display
from draftsmith.training.start import plan_start
from draftsmith.verifier.capture import Verifier
from draftsmith.verifier.loading import describe_precision, load_model


@dataclass(frozen=True)
class Result:
    head: Path
    counters: Counters  # of that head, on the verifier's greedy answers to the held-out prompts
    sampled_counters: Counters | None  # and on its answers at the sampling temperature
    serve_command: str


def train(recipe: Recipe) -> Result:
    """Train a head as the recipe says, and leave the best one in `<output_dir>/head`."""
    accelerator = start_accelerator()
    is_main = accelerator.is_main_process
    display = Display(visible=is_main)
    choose_optimizer(accelerator, recipe.train)
    config = read_config(recipe.verifier)
    start = plan_start(recipe, config)
    if warning := serving_warning(config):
        display.say(warning)
    if start.tensors:
        display.say(f"Starting from {recipe.head.init_from}, with its own vocabulary, aux layers and norms")
    for finding in start.findings:
        display.say(f"  Of that head, {finding}")
    if repo_id := recipe.push.repo_id:
        hub.base_model_id(verifier_reference(recipe.verifier), recipe.push.base_model, "push.base_model")
        on_main(accelerator, partial(hub.open_repository, repo_id, public=recipe.push.public))

    display.say("Preparing the data")
    template = recipe_template(recipe, config)
    split = prepare(recipe, template)
    for report in split.corpus.reports:
        display.say("\n".join(report.lines()))

    folder = RunFolder(recipe, config, split.corpus)
    folder.best, finished = on_main(accelerator, folder.earlier_run)
    if finished:
        display.say(f"The run in {folder.path} has already finished.")
    else:
        display.say(f"Loading {recipe.verifier.name}")
        verifier = Verifier(load_model(recipe.verifier, config, accelerator.device), start.spec.aux_layers)
        display.say(describe_precision(verifier.model, config))
        if template.vision and split.corpus.has_images:
            verifier.check_vision(template.vision.example())
        with _running(folder, accelerator):
            Job(recipe, accelerator, display, folder, split, verifier).fit(start)
    accelerator.end_training()

    result = _conclude(recipe, folder, len(split.held_out), display)
    if repo_id and is_main:
        try:
            url = hub.push(folder.head, repo_id, public=recipe.push.public, base_model=recipe.push.base_model)
        except UserError as error:
            raise UserError(f"{error} The finished run will only push.") from None
        display.say(f"\nPushed to {url}")
    return result


@contextmanager
def _running(folder: RunFolder, accelerator: Accelerator) -> Iterator[None]:
    def clear_states() -> None:
        if accelerator.is_local_main_process:
            shutil.rmtree(folder.states, ignore_errors=True)

    clear_states()  # a killed run's
    accelerator.wait_for_everyone()
    try:
        yield
        if accelerator.is_main_process:
            folder.finish()
        accelerator.wait_for_everyone()
    finally:
        clear_states()


def _conclude(recipe: Recipe, folder: RunFolder, prompts: int, display: Display) -> Result:
    assert folder.best is not None
    greedy, sampled = Counters.from_dict(folder.best["validation"]), folder.best.get("sampled_validation")
    display.say(f"\nOn {prompts} held-out prompts: {greedy}")
    if sampled:
        display.say(f"Sampled at temperature {sampled['temperature']}: {Counters.from_dict(sampled)}")
    line = serve_command(
        str(folder.head.resolve()),
        "speculators",
        recipe.verifier,
        folder.best,
        recipe.validation.draft_tokens,
    )
    display.say(f"The head is in {folder.head}. Serve it with vLLM {folder.best['oldest_vllm']} or newer:\n\n{line}")
    return Result(folder.head, greedy, Counters.from_dict(sampled) if sampled else None, line)
