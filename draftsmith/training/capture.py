"""`prepare --states`: the verifier's pass without any training."""

from contextlib import ExitStack

from draftsmith.batch import flash
from draftsmith.devices import out_of_memory
from draftsmith.errors import UserError, counted
from draftsmith.progress import Meter
from draftsmith.recipe.schema import Recipe
from draftsmith.training.faults import PACK_TOO_LARGE, lost_ranks, report_fast_paths
from draftsmith.training.parts import choose_verifier, plan_head, read_data, read_verifier_config, with_pinned_verifier
from draftsmith.training.ranks import join_ranks
from draftsmith.training.schedule import UpdatePlan, per_rank
from draftsmith.training.states import open_states, open_store
from draftsmith.training.validation import plan_prompt_sets


@lost_ranks()
def store_states(recipe: Recipe) -> None:
    """Fill `train.states_dir` with all that a run of this recipe needs from the verifier."""
    if not recipe.train.states_dir:
        raise UserError("Say where the states go: train.states_dir=FOLDER. Give `train` the same setting.")
    ranks = join_ranks()
    (recipe,) = with_pinned_verifier([recipe], ranks)
    config = read_verifier_config(recipe)
    recipe, initial = plan_head(recipe, config, {}, ranks.say)
    split = read_data(recipe, config, ranks, {})
    verifier = choose_verifier(recipe, config, [initial.spec], split, ranks)
    plan, store = UpdatePlan(split.corpus, split.train, recipe), open_store(recipe, verifier.origin)
    missing = ranks.on_main(lambda: [number for number, key in enumerate(plan.keys) if key not in store])

    own = plan.share(missing, per_rank(len(missing), ranks.size), ranks.rank, ranks.size)
    tokens = int(plan.tokens[missing].sum())
    with ExitStack() as servers:
        loader = open_states(
            recipe,
            verifier=verifier,
            specs=[initial.spec],
            prompt_sets=plan_prompt_sets(recipe, config=config, split=split, ranks=ranks),
            split=split,
            plan=plan,
            packs=missing,
            ranks=ranks,
            servers=servers,
        )
        meter = Meter("pack", len(own), work=tokens, unit="tokens", say=ranks.say, bar=ranks.is_main)
        with loader.load(own) as batches, meter, out_of_memory("capturing states", PACK_TOO_LARGE):
            for done, batch in enumerate(batches, start=1):
                meter.advance(done, len(batch.states.aux) * ranks.size)
        fast_paths = [*flash.fast_paths(ranks.device, verifier.dtype), *loader.source.fast_paths]
        report_fast_paths(fast_paths, ranks)  # this also waits for the slowest rank
    ranks.leave()
    ranks.say(f"The states of {counted(len(plan.packs), 'pack')} are in {store.folder}")
