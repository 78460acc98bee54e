"""What a run knows before the verifier's weights load."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from draftsmith.data.split import Split, prepare
from draftsmith.data.template import recipe_template
from draftsmith.files import user_path
from draftsmith.formats.verifier_files import weights_digest
from draftsmith.formats.vllm import serving_warnings
from draftsmith.recipe.schema import Recipe
from draftsmith.spec import read_config
from draftsmith.training.display import Display
from draftsmith.training.ranks import Ranks
from draftsmith.training.start import Start, plan_start
from draftsmith.training.timetable import Timetable
from draftsmith.verifier.precision import require_dequantizer


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    ranks: Ranks
    display: Display
    config: PreTrainedConfig
    start: Start
    split: Split
    timetable: Timetable
    weights_digest: str


def set_up(recipe: Recipe, ranks: Ranks) -> Setup:
    display = Display(visible=ranks.is_main)
    config = read_config(recipe.verifier)
    has_states = recipe.train.states_dir and user_path(recipe.train.states_dir).exists()
    if not has_states:  # which may spare the verifier
        require_dequantizer(config)
    start = plan_start(recipe, config)
    for warning in serving_warnings(start.spec, config):
        display.say(warning)
    if start.tensors:
        display.say(f"Starting from {recipe.head.init_from}, with its own vocabulary, aux layers and norms")
    for finding in start.findings:
        display.say(f"  Of that head, {finding}")

    display.say("Preparing the data")
    split = prepare(recipe, recipe_template(recipe, config))
    for report in split.corpus.reports:
        display.say("\n".join(report.lines()))
    display.say(f"Reading {recipe.verifier.name}")
    return Setup(
        recipe, ranks, display, config, start, split, Timetable(split, recipe), weights_digest(recipe.verifier)
    )
