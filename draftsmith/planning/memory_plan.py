"""What a dry run says about memory: what each GPU needs, what a server takes of it, and what would make it fit."""

from collections.abc import Iterator, Sequence

from transformers import PreTrainedConfig

from draftsmith.data.size import mean_row_tokens, source_size
from draftsmith.data.split import Split
from draftsmith.data.trees import work_of
from draftsmith.planning import cost
from draftsmith.progress import silent
from draftsmith.recipe.loading import with_settings
from draftsmith.recipe.schema import USUAL_PACK_TOKENS, Recipe
from draftsmith.training.memory import USABLE_MEMORY, estimate_memory, memory_for_heads, work_that_fits
from draftsmith.training.ranks import Ranks
from draftsmith.training.room import Room, planned_gpu, planned_room, wants_sharding
from draftsmith.training.run import Run
from draftsmith.training.setup import plan_runs
from draftsmith.training.sizes import fit_to_estimate
from draftsmith.verifier.loading import quantization
from draftsmith.verifier.placement import taken_by_servers
from draftsmith.verifier.served import state_server_command

WORTH_SHARDING_BYTES = 10e9
SHARD_COUNTS = (2, 4, 8)
INDENT = " " * 13  # the width of the labels in a dry run's plan


def describe_memory(run: Run, config: PreTrainedConfig, split: Split | None, gpus: int) -> Iterator[str]:
    recipe = run.recipe
    spec = run.spec
    room = planned_room(gpus)
    usable = USABLE_MEMORY * room.memory
    largest_work = int(work_of(split.trees.tokens, split.trees.chains).max()) if split else 0
    shards = 1
    if wants_sharding(recipe, config, [spec], largest_work, room.memory):
        shards = room.most_shards(recipe, config)

    memory = estimate_memory(recipe, config, spec, shards, largest_work)
    needed = sum(memory.values())
    parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in memory.items())
    yield f"Memory       an estimated {needed / 1e9:.1f} GB on each GPU: {parts}"
    sharded = {}
    if recipe.verifier.states == "vllm":
        yield from _server(run, config, needed, room)
    elif shards > 1:
        yield f"{INDENT}The verifier is sharded over {shards} GPUs."
    elif memory["verifier"] > WORTH_SHARDING_BYTES and not quantization(config):
        sharded = {count: memory_for_heads(recipe, config, [spec], count, largest_work) for count in SHARD_COUNTS}
        yield "Sharded      " + ", ".join(f"{size / 1e9:.1f} GB on each of {n} GPUs" for n, size in sharded.items())

    if needed <= usable:
        return
    fitting_work = work_that_fits(recipe, config, [spec], room.memory, shards)
    ways = []
    fitting_shards = [count for count, size in sharded.items() if size <= usable]
    if fitting_shards:
        ways.append(f"{fitting_shards[0]} of them on one node")
    with_small_packs = with_settings(recipe, {"train.pack_tokens": USUAL_PACK_TOKENS})
    if memory_for_heads(with_small_packs, config, [spec], shards) <= usable:
        # A tree that is too large for the GPU is cut into smaller ones, but a single request cannot be.
        if largest_work > fitting_work:
            ways.append("no data.max_length, so that the requests that do not fit are left out")
        else:
            fitting_tokens = fitting_work // int(work_of(1, 1))
            ways.append(f"train.pack_tokens={min(recipe.pack_tokens, fitting_tokens)}")
    if recipe.verifier.states == "hooks" and not ways:
        ways.append("verifier.states=vllm and the verifier on other GPUs")
    advice = f" It would with {', or with '.join(ways)}." if ways else ""
    gpu, _ = planned_gpu()
    yield f"{INDENT}Warning: that does not fit {gpu} with a safe margin.{advice}"


def _server(run: Run, config: PreTrainedConfig, trainer_bytes: float, room: Room) -> Iterator[str]:
    yield f"Server       {server_command(run, config)}"
    ranks = room.ranks_on_node
    taken = taken_by_servers(run.recipe, config, gpus=ranks, gpu_bytes=room.memory, ranks=ranks)
    if not taken:
        return
    yield f"{INDENT}If the run starts it on the ranks' own GPUs, it takes {taken / 1e9:.1f} GB of each."
    if trainer_bytes > USABLE_MEMORY * (room.memory - taken):
        yield f"{INDENT}Warning: that leaves too little for training. Give it other GPUs, or a server in engine.urls."


def server_command(run: Run, config: PreTrainedConfig) -> str:
    return state_server_command(run.recipe, config, run.spec.aux_layers, "SHARED_FOLDER")


def describe_memory_of_sweep(groups: Sequence[Sequence[Recipe]]) -> str:
    """The groups train one after another, so the largest one counts."""
    estimates = []
    for group in groups:
        config, runs = plan_runs(group, Ranks(output=silent))
        shared_recipe = runs[0].recipe
        data_sizes = [source_size(source, shared_recipe) for source in shared_recipe.data.train]
        epoch = cost.Work.of(shared_recipe, data_sizes).epoch
        for run in runs:
            fit_to_estimate(run, epoch, mean_row_tokens(data_sizes), config)
        specs = [run.spec for run in runs]
        estimates += [memory_for_heads(run.recipe, config, specs) for run in runs]
    return f"The sweep needs an estimated {max(estimates) / 1e9:.1f} GB on each GPU."
