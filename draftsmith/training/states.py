"""Opens a run's source of states: decides what to store, whether the verifier is needed, and whether to shard it."""

import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from transformers import PreTrainedConfig

from draftsmith.batch import flash
from draftsmith.batch.fast_paths import compiles_on
from draftsmith.batch.states import VerifierIO
from draftsmith.devices import compute_dtype, device_bytes, validation_dtype
from draftsmith.engine.launch import describe_start, started_together
from draftsmith.engine.pool import ServerPool
from draftsmith.engine.server import Server
from draftsmith.errors import UserError, counted
from draftsmith.files import user_path, write_json
from draftsmith.heads.kinds import Spec
from draftsmith.heads.proofs import prove_flash_kernel
from draftsmith.recipe.schema import Recipe
from draftsmith.training.faults import report_faults
from draftsmith.training.ranks import Ranks
from draftsmith.training.room import wants_sharding
from draftsmith.training.schedule import UpdatePlan
from draftsmith.training.validation import PromptSet
from draftsmith.verifier.loading import quantization
from draftsmith.verifier.placement import place_servers
from draftsmith.verifier.served import ServerSource, captured_layers, state_server_arguments
from draftsmith.verifier.server_proof import ServerProof
from draftsmith.verifier.sources import IO_KEY, HookSource, StateStore, StoredStates, stored_bytes

RETRIES = 5
USABLE_DISK = 0.95


def open_store(recipe: Recipe, origin: dict[str, Any]) -> StateStore:
    states_dir = recipe.train.states_dir
    root = user_path(states_dir) if states_dir else _scratch_folder(recipe)
    store = StateStore(root, origin)
    store.folder.mkdir(0o700, parents=True, exist_ok=True)  # private, because the text can be recovered from states
    return store


def remove_scratch_states(recipe: Recipe) -> None:
    """Remove the states that were stored only for this run, unless train.states_dir points into their folder."""
    scratch = _scratch_folder(recipe)
    states_dir = recipe.train.states_dir
    is_kept = states_dir and user_path(states_dir).resolve().is_relative_to(scratch.resolve())
    if not is_kept:
        shutil.rmtree(scratch, ignore_errors=True)


def _scratch_folder(recipe: Recipe) -> Path:
    return user_path(recipe.output_dir) / "captured-states"


def open_states(
    recipe: Recipe,
    verifier: HookSource | ServerSource,
    specs: Sequence[Spec],
    plan: UpdatePlan,
    packs: list[int],
    prompt_sets: list[PromptSet],
    ranks: Ranks,
    servers: ExitStack,
) -> StoredStates:
    """The source of the states of `packs`, which may repeat, and of the answers to `prompt_sets`.

    The verifier loads, or its server starts, only if the store lacks something. Closing `servers` stops that server.
    """
    store = open_store(recipe, verifier.origin)
    is_kept = recipe.train.states_dir is not None
    spec = replace(specs[0], aux_layers=tuple(verifier.aux_layers))
    missing = [number for number in set(packs) if plan.keys[number] not in store]
    budget_gb = recipe.train.state_budget_gb

    # Whether the states of the validation prompts are stored.
    tokens_by_key = {}
    for prompt_set in prompt_sets:
        for key, requests in prompt_set.rank_batches:
            tokens_by_key[key] = prompt_set.max_tokens(requests)
    validation_tokens = sum(ranks.gather(sum(tokens_by_key.values())))
    keeps_validation = is_kept
    if not is_kept:
        keeps_validation = stored_bytes(spec, verifier.dtype, validation_tokens, validation_tokens) / 1e9 <= budget_gb
    if not keeps_validation:
        ranks.log("The validation prompts' states exceed train.state_budget_gb, so each validation runs the verifier")

    # Whether the states of the training packs are stored. Without train.states_dir, that only pays if packs repeat.
    missing_on_this_rank = sum(tokens for key, tokens in tokens_by_key.items() if key not in store)
    missing_validation_tokens = sum(ranks.gather(missing_on_this_rank))
    tokens = int(plan.read_tokens[missing].sum()) + missing_validation_tokens
    chains = int(plan.chains[missing].sum()) + missing_validation_tokens
    size = stored_bytes(spec, verifier.dtype, tokens, chains)
    if is_kept:
        if IO_KEY not in store:  # the verifier's embeddings and output layer
            size += 2 * spec.vocab_size * spec.hidden_size * verifier.dtype.itemsize
        _require_room(store, size / 1e9, len(missing), ranks)
        writes = True
    else:
        packs_repeat = len(packs) > len(set(packs))
        writes = packs_repeat and _fits_budget(store, size / 1e9, budget_gb, ranks)

    # The kernel is proven first, so that no state that a faulty kernel has made is ever stored.
    for dtype in {compute_dtype(ranks.device), validation_dtype(ranks.device, verifier.dtype)}:
        prove_flash_kernel(spec, ranks.device, dtype)

    needs_verifier = bool(missing or missing_validation_tokens) or IO_KEY not in store
    if ranks.any(needs_verifier):
        if isinstance(verifier, ServerSource):
            _connect(recipe, verifier, int(plan.trees.samples.lengths.max()), ranks, servers)
        else:
            verifier.load(
                media_kinds=plan.media_kinds,
                compile=compiles_on(ranks.device, recipe.verifier.compile),
                mesh=_shard_mesh(recipe, verifier.config, specs, int(plan.work.max()), ranks),
                group=ranks.group,
                log=ranks.log,
            )
        if is_kept and IO_KEY not in store and ranks.is_first_on_node:
            write_json(store.folder / "origin.json", store.origin | {"verifier": recipe.verifier.name})
            store.put(IO_KEY, verifier.io.as_tensors())
        source = StoredStates(store, verifier, verifier.io, writes=writes, keeps_validation=keeps_validation)
    else:
        ranks.log(f"All states are in {store.folder}, so the verifier's layers are not loaded")
        io = VerifierIO.from_tensors({name: tensor.to(ranks.device) for name, tensor in store.get(IO_KEY).items()})
        source = StoredStates(store, None, io, writes=writes, keeps_validation=keeps_validation)
    report_faults([flash.KERNEL, *source.fast_paths], ranks)
    return source


def _connect(recipe: Recipe, source: ServerSource, longest: int, ranks: Ranks, servers: ExitStack) -> None:
    """Connect to the servers of engine.urls, or else to servers that each node starts. `longest` is in tokens."""
    engine = recipe.engine
    log_file = user_path(recipe.output_dir) / f"vllm-node-{ranks.node}.log"
    ranks.log("Reading the verifier's embeddings, final norm and output head")
    source.read_weights()

    def start() -> list[tuple[str, Path | None, str]]:
        placements = place_servers(recipe, source.config, ranks.device, ranks=ranks.on_node, while_training=True)
        ranks.log(describe_start(log_file, len(placements)))
        folder = Path(mkdtemp(prefix="draftsmith-states-"))
        servers.callback(shutil.rmtree, folder, ignore_errors=True)
        arguments = [*state_server_arguments(recipe, source.config, source.aux_layers, folder, longest), *engine.args]
        running = servers.enter_context(
            started_together(engine.vllm or "vllm", arguments, placements, log_file, folder)
        )
        return [(server.url, server.log_file, server.key) for server in running]

    if engine.urls:
        known = [Server(url) for url in dict.fromkeys(engine.urls)]
        patience = engine.retry_seconds
    else:
        known = [Server(url, server_log, key) for url, server_log, key in ranks.on_each_node(start)]
        patience = 0  # nothing restarts these servers, so it is no use waiting for one that has died
    # A rank takes the first idle server of its list. Rotating the list spreads the ranks over the servers.
    first = ranks.rank % len(known)
    known = known[first:] + known[:first]
    pool = ServerPool(known, RETRIES, ranks.log, patience)
    if engine.urls:
        layers = captured_layers(source.aux_layers, source.config)
        pool.keep(ranks.on_main(lambda: ServerProof(recipe.verifier, source.config, pool, ranks.log).models(layers)))
    servers.callback(source.close)
    source.connect(pool)


def _free_gb(store: StateStore) -> float:
    return USABLE_DISK * shutil.disk_usage(store.folder).free / 1e9


def _tightest(size_gb: float, room_gb: float, ranks: Ranks) -> tuple[float, float]:
    """The size and the room on the rank that has the least to spare. Each node may have a disk of its own."""
    return max(ranks.gather((size_gb, room_gb)), key=lambda sizes: sizes[0] - sizes[1])


def _require_room(store: StateStore, size_gb: float, packs: int, ranks: Ranks) -> None:
    size_gb, free_gb = _tightest(size_gb, _free_gb(store), ranks)
    if size_gb > free_gb:
        raise UserError(
            f"The states would take {size_gb:,.2f} GB, and {store.root} has room for {free_gb:,.2f} GB.\n"
            "Use fewer rows or another train.states_dir, or unset it to run the verifier during training."
        )
    if size_gb:
        ranks.log(f"The states of {counted(packs, 'more pack')} will take {size_gb:,.2f} GB in {store.folder}")


def _fits_budget(store: StateStore, size_gb: float, budget_gb: float, ranks: Ranks) -> bool:
    stored_gb = sum(file.stat().st_size for file in store.root.glob("*/*.safetensors")) / 1e9  # by an earlier start
    allowed = min(max(budget_gb - stored_gb, 0), _free_gb(store))
    size_gb, allowed = _tightest(size_gb, allowed, ranks)
    if size_gb > allowed:
        ranks.log(
            f"Captured states would take {size_gb:,.2f} GB, and train.state_budget_gb and the disk allow "
            f"{allowed:,.2f} GB, so the verifier runs in every epoch"
        )
        return False
    if size_gb:
        ranks.log(f"Captured states will take {size_gb:,.2f} GB in {store.root} until the run ends")
    return True


def _shard_mesh(
    recipe: Recipe, config: PreTrainedConfig, specs: Sequence[Spec], work: int, ranks: Ranks
) -> DeviceMesh | None:
    """The ranks of this node, if the verifier is to be sharded over them."""
    if not recipe.verifier.shard or not ranks.any(ranks.on_node > 1):
        return None
    if not ranks.any(wants_sharding(recipe, config, specs, work, device_bytes(ranks.device))):
        return None
    if quantization(config):
        raise UserError("A quantized verifier cannot be sharded. Train on the model that it was made from.")
    if set(ranks.gather(ranks.on_node)) != {ranks.on_node}:
        raise UserError("To shard the verifier, every node needs the same number of ranks.")
    shape = (ranks.size // ranks.on_node, ranks.on_node)
    return init_device_mesh(ranks.device.type, shape, mesh_dim_names=("node", "shard"))["shard"]
