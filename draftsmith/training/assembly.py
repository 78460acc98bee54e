"""Puts together what the loop trains: the head and its engine, new or as a checkpoint has them."""

from typing import Any

import torch

from draftsmith.devices import compute_dtype, out_of_memory
from draftsmith.errors import counted
from draftsmith.formats.tensors import from_tensors
from draftsmith.head.loss import Objective
from draftsmith.head.model import Head
from draftsmith.head.proofs import prove_compiled_step
from draftsmith.head.start import ROWS_PER_DIMENSION, start_copying
from draftsmith.training.batches import empty_batch, first_states
from draftsmith.training.checkpoint import Checkpoint, Progress
from draftsmith.training.engine import Engine, choose_optimizer
from draftsmith.training.faults import report_fallbacks
from draftsmith.training.output import RunFolder
from draftsmith.training.setup import Setup
from draftsmith.training.supply import Supply
from draftsmith.training.timetable import slots_for

FEW_UPDATES = 100


@out_of_memory("building the head", "Lower head.draft_vocab_size, or launch with train/zero2.yaml.")
def assemble(setup: Setup, supply: Supply, folder: RunFolder, progress: Progress) -> tuple[Head, Engine]:
    recipe, ranks = setup.recipe, setup.ranks
    checkpoint = folder.checkpoints[progress.step] if progress.step else None
    torch.manual_seed(recipe.seed)
    head = _resumed_head(setup, checkpoint) if checkpoint else _first_head(setup, supply)
    setup.display.say("\n".join(setup.split.lines(head.draft_ids)))
    head.lm_head.requires_grad_(not recipe.train.freeze_output_head)

    objective = Objective(head.to(ranks.device), supply.ends.output_head, recipe.train, compute_dtype(ranks.device))
    if objective.compiled_step.on:
        setup.display.say("Compiling the head's step, and comparing it with the uncompiled one")
    prove_compiled_step(objective, supply.ends)
    report_fallbacks([objective.compiled_step], ranks, setup.display.say)
    slots = slots_for(recipe.packs_per_update, ranks.size)
    engine = Engine(ranks, objective, recipe.train, slots, empty_batch(setup, supply))
    if checkpoint:
        engine.restore(ranks.tensors_from_main(checkpoint.read_optimizer), progress.step - len(progress.skipped))
    return head, engine


def describe_launch(setup: Setup, supply: Supply, engine: Engine) -> dict[str, Any]:
    ranks = setup.ranks
    return {
        "world_size": ranks.size,
        "device": ranks.device.type,
        "wrapper": None if isinstance(engine.module, Objective) else type(engine.module).__name__,
        "zero_stage": ranks.zero_stage,
        "verifier_shards": ranks.on_node if supply.is_sharded else 1,
        "optimizer": choose_optimizer(ranks, setup.recipe.train),
        "fast_paths": [path.name for path in (*supply.fast_paths, engine.objective.compiled_step) if path.on],
    }


def announce(setup: Setup, launch: dict[str, Any]) -> None:
    recipe, say, updates = setup.recipe, setup.display.say, len(setup.timetable.updates)
    wrapper = f" under {launch['wrapper']}" if launch["wrapper"] else ""
    say(
        f"Training with {launch['optimizer']} on {launch['world_size']} x {launch['device']}{wrapper}; "
        f"an update is {recipe.packs_per_update} x {recipe.pack_tokens:,} tokens at most"
    )
    if recipe.packs_per_update % setup.ranks.size:
        say("Some ranks will idle. Make train.tokens_per_update a multiple of ranks x pack size.")
    if updates < FEW_UPDATES and not (recipe.train.max_steps or setup.start.tensors):
        say(
            f"Only {counted(updates, 'update')}, and a new head needs hundreds. Give it more data or train.epochs, "
            "or a smaller train.tokens_per_update."
        )


def _first_head(setup: Setup, supply: Supply) -> Head:
    head = setup.start.build(setup.split, supply.ends)
    if setup.recipe.head.start_copying and not setup.start.tensors:
        setup.display.say("Fitting the head's first weights to the states of the first packs")
        start_copying(head, supply.ends, *first_states(setup, supply, ROWS_PER_DIMENSION * head.spec.hidden_size))
    return head


def _resumed_head(setup: Setup, checkpoint: Checkpoint) -> Head:
    spec = setup.start.spec
    setup.display.say(f"Resuming from {checkpoint.folder}")
    return from_tensors(spec, setup.ranks.tensors_from_main(lambda: checkpoint.read_head(spec)))
