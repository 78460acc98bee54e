"""The training settings that follow from the size of the job. docs/performance.md says which rules are measured."""

import math
from typing import Any, NamedTuple

from draftsmith.heads.kinds import Spec
from draftsmith.recipe.schema import (
    LARGEST_UPDATE,
    USUAL_PACK_TOKENS,
    USUAL_PACKS_PER_UPDATE,
    Recipe,
    usual_pack_tokens,
)
from draftsmith.training.schedule import UpdatePlan

SMALLEST_UPDATE = 512  # tokens
ENOUGH_UPDATES = 400  # ranks idle before a job gets fewer for their sake; so small a job is over in minutes

HIGHEST_RATE = 3e-3
WIDTH_OF_THE_HIGHEST_RATE = 576
LOWEST_RATE = 1e-3
FINE_TUNING_RATE = 1.5e-4

DECAY_TIMES_UPDATES = 700
LEAST_DECAY = 0.1
MOST_DECAY = 2.0

SMALL_JOB = 5_000_000  # answer tokens in an epoch; below that, one more epoch takes a GPU only minutes
EPOCHS_OF_A_SMALL_JOB = 3

LARGE_JOB = 50_000_000  # answer tokens in an epoch; from there on, the values are those that others have published
DRAFT_STEPS_OF_A_LARGE_JOB = 7

FEWEST_VALIDATIONS = 2
MOST_VALIDATIONS = 20
TRAINED_PER_VALIDATED = 8  # answer tokens; a validation needs no backward pass, so it then adds about a tenth


class Epoch(NamedTuple):
    """The size of one pass over the data, counted or estimated."""

    tokens: float
    answer_tokens: float


def learning_rate(spec: Spec, *, is_warm_start: bool) -> float:
    """An update of Muon moves a matrix's outputs by the root of its width times the rate, so a wide head gets less."""
    if is_warm_start:
        return FINE_TUNING_RATE
    rate = HIGHEST_RATE * math.sqrt(WIDTH_OF_THE_HIGHEST_RATE / spec.hidden_size)
    return round(min(max(rate, LOWEST_RATE), HIGHEST_RATE), 4)


def draft_steps(given: Recipe, answer_tokens: float) -> int:
    """A large job has the data to learn longer drafts than it validates, which a lightly loaded server can use."""
    if given.train.ttt_steps or answer_tokens < LARGE_JOB:
        return given.draft_steps
    return max(given.draft_steps, DRAFT_STEPS_OF_A_LARGE_JOB)


def update_settings(
    given: Recipe, epoch: Epoch, *, world_size: int = 1, usual_tree: int = 0, largest_pack: int | None = None
) -> dict[str, Any]:
    """The epochs, the sizes of an update and of a pack, and the weight decay that suits the number of updates."""
    settings = given.train
    epochs = given.epochs
    if not settings.epochs and epoch.answer_tokens < SMALL_JOB:
        epochs = EPOCHS_OF_A_SMALL_JOB
    update = settings.tokens_per_update or _best_update(epoch, epochs)

    pack = settings.pack_tokens
    if not pack:
        pack = min(usual_pack_tokens(update), given.data.length_limit)
        if not settings.tokens_per_update:  # a small update is shared out, and does not grow with the ranks
            pack = min(pack, update // min(world_size, USUAL_PACKS_PER_UPDATE))
        pack = max(pack, usual_tree)
        pack = min(pack, largest_pack or pack)
        if settings.tokens_per_update:
            smallest_pack = min(pack, max(usual_tree, USUAL_PACK_TOKENS))
            pack = _even_pack(update, pack, (smallest_pack, largest_pack or update), world_size)

    if not settings.tokens_per_update:
        update = pack * _packs_per_update(update / pack, epochs * epoch.tokens / pack, world_size)

    weight_decay = settings.weight_decay
    if weight_decay is None:
        weight_decay = _weight_decay(given, epoch, updates=epochs * epoch.tokens / max(update, pack))
    return {
        "train.epochs": epochs,
        "train.tokens_per_update": update,
        "train.pack_tokens": pack,
        "train.weight_decay": weight_decay,
    }


def _even_pack(update: int, pack: int, limits: tuple[int, int], world_size: int) -> int:
    """A size near `pack` that gives every rank equally many packs, unless the update is too small to be shared out."""
    smallest, largest = limits
    if USUAL_PACKS_PER_UPDATE % world_size == 0:
        ranks = USUAL_PACKS_PER_UPDATE  # so that 1, 2, 4 and 8 ranks get the same size
    else:
        ranks = max(min(world_size, update // smallest), 1)  # as many as the update can keep busy
    tokens_per_rank = update // ranks
    is_even = round(update / pack) % ranks == 0
    if is_even or tokens_per_rank < smallest:
        return pack
    packs_per_rank = max(tokens_per_rank // pack, math.ceil(tokens_per_rank / largest))
    return tokens_per_rank // packs_per_rank


def _best_update(epoch: Epoch, epochs: int) -> int:
    """A run gets about as many updates as an update has answer tokens.

    The size is a power of two, so that it stays the same while the data grows a little.
    """
    if epoch.answer_tokens >= LARGE_JOB:
        return LARGEST_UPDATE
    answer_tokens = max(epoch.answer_tokens, 1)
    tokens = math.sqrt(epochs * answer_tokens) * epoch.tokens / answer_tokens
    power_of_two = 2 ** round(math.log2(max(tokens, SMALLEST_UPDATE)))
    return min(power_of_two, LARGEST_UPDATE)


def _packs_per_update(best: float, packs_of_the_run: float, world_size: int) -> int:
    """Every rank gets equally many, unless one for each would leave the head too few updates to learn from."""
    if best >= world_size:
        return round(best / world_size) * world_size
    affordable = max(1, round(best), int(packs_of_the_run / ENOUGH_UPDATES))
    return min(world_size, affordable)


def _weight_decay(given: Recipe, epoch: Epoch, updates: float) -> float:
    """A short run decays about as much in all as a longer one. A warm start must not forget what its parent knew."""
    if given.head.init_from or epoch.answer_tokens >= LARGE_JOB:
        return LEAST_DECAY
    updates = min(updates, given.train.max_steps or updates)
    decay = DECAY_TIMES_UPDATES / max(updates, 1)
    return round(min(max(decay, LEAST_DECAY), MOST_DECAY), 2)


def validation_interval(recipe: Recipe, plan: UpdatePlan) -> int:
    """The updates from one validation to the next."""
    settings = recipe.validation
    if settings.every:
        return settings.every
    trained = sum(update.chains for update in plan.updates)
    affordable = trained // (TRAINED_PER_VALIDATED * settings.prompts * settings.max_tokens)
    validations = min(max(affordable, FEWEST_VALIDATIONS), MOST_VALIDATIONS)
    return math.ceil(len(plan.updates) / validations)
