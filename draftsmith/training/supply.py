"""Where a run's states come from: the store where it has them, and otherwise the verifier, loaded only if need be."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from draftsmith.data.packs import Pack, build_pack
from draftsmith.devices import compute_dtype, device_bytes, has_bfloat16
from draftsmith.errors import UserError, counted
from draftsmith.fast_paths import FastPath, compiles_on
from draftsmith.files import digest, user_path, write_json
from draftsmith.head.proofs import prove_flash_kernel
from draftsmith.training.faults import report_fallbacks
from draftsmith.training.plan import estimate_memory
from draftsmith.training.setup import Setup
from draftsmith.verifier import flash
from draftsmith.verifier.capture import Verifier
from draftsmith.verifier.loading import load_model
from draftsmith.verifier.precision import describe_precision, quantization, stays_quantized, verifier_dtype
from draftsmith.verifier.store import FORMAT_VERSION, StateStore, stored_bytes
from draftsmith.verifier.teacher import Ends, States

ENDS = "embeddings-and-output-head"
USABLE_DISK = 0.95
USABLE_MEMORY = 0.85  # the rest is for NCCL's buffers, and for what the estimate misses


def scratch_folder(setup: Setup) -> Path:
    """For the states of a run without `train.states_dir`."""
    return user_path(setup.recipe.output_dir) / "captured-states"


def remove_scratch(setup: Setup) -> None:
    """Unless a resumed run has made it `train.states_dir`, to keep what it holds."""
    scratch, kept = scratch_folder(setup), setup.recipe.train.states_dir
    if not (kept and user_path(kept).resolve().is_relative_to(scratch.resolve())):
        shutil.rmtree(scratch, ignore_errors=True)


class Supply:
    def __init__(self, setup: Setup, packs: Sequence[int], replay_tokens: dict[str, int]) -> None:
        """`packs` are all that will be asked for, with repeats; `replay_tokens` sizes each validation batch."""
        self.setup, recipe, ranks = setup, setup.recipe, setup.ranks
        self.is_kept = recipe.train.states_dir is not None
        self.dtype = verifier_dtype(recipe.verifier, setup.config, has_bfloat16(ranks.device))
        vision = setup.split.corpus.template.vision
        origin = {
            "format_version": FORMAT_VERSION,
            "verifier_weights": setup.weights_digest,
            "dtype": str(self.dtype),
            "quantized": stays_quantized(recipe.verifier, setup.config),
            "aux_layers": setup.start.spec.aux_layers,
            "image_processor": vision and vision.fingerprint,
        }
        root = user_path(recipe.train.states_dir) if recipe.train.states_dir else scratch_folder(setup)
        self.store = StateStore(root / digest(origin))
        self.store.folder.mkdir(parents=True, exist_ok=True)

        missing = [number for number in set(packs) if setup.timetable.keys[number] not in self.store]
        replays = sum(ranks.gather(sum(tokens for key, tokens in replay_tokens.items() if key not in self.store)))
        self.keeps_packs = (self.is_kept or len(packs) > len(set(packs))) and self._has_room(missing, replays)
        # Before any state is stored that a wrong kernel has made.
        prove_flash_kernel(setup.start.spec, ranks.device, compute_dtype(ranks.device))
        self.verifier: Verifier | None = None
        if ranks.any(bool(missing or replays) or ENDS not in self.store):
            self.verifier = self._load_verifier()
            self.ends = self.verifier.ends
            if self.is_kept and ENDS not in self.store and ranks.accelerator.is_local_main_process:
                write_json(self.store.folder / "origin.json", origin | {"verifier": recipe.verifier.name})
                self.store.put(ENDS, self.ends.as_tensors())
        else:
            setup.display.say(f"All states are in {self.store.folder}, so the verifier's layers are not loaded")
            self.ends = Ends.from_tensors({name: t.to(ranks.device) for name, t in self.store.get(ENDS).items()})
        report_fallbacks(self.fast_paths, ranks, setup.display.say)

    @property
    def fast_paths(self) -> list[FastPath]:
        device = self.setup.ranks.device
        has_flash = flash.runs_on(device, compute_dtype(device))
        return [flash.KERNEL] * has_flash + (self.verifier.fast_paths if self.verifier else [])

    @property
    def is_sharded(self) -> bool:
        return bool(self.verifier and self.verifier.most)

    def must_run(self, needed: bool) -> Verifier | None:
        """The verifier, if this rank needs a pass, or has to lend its shards to another's."""
        if needed and not self.verifier:
            raise UserError(f"Files have vanished from {self.store.folder}. Run the same command again.")
        return self.verifier if (self.setup.ranks.any(needed) if self.is_sharded else needed) else None

    def states(self, key: str | None, pack: Pack, stored: States | None) -> States:
        """`key` is None for an empty pack."""
        needed = key is not None and stored is None
        if verifier := self.must_run(needed):
            captured = verifier.capture(pack if needed else build_pack([]))
            if key and needed:
                if self.keeps_packs:
                    self.store.put(key, captured._asdict())
                return captured
        return stored or self.ends.blank_states(len(self.setup.start.spec.aux_layers))

    def _has_room(self, packs: list[int], replay_tokens: int) -> bool:
        setup, spec, folder = self.setup, self.setup.start.spec, self.store.folder
        tokens, chains = (
            int(of[packs].sum()) + replay_tokens for of in (setup.timetable.tokens, setup.timetable.chains)
        )
        size = stored_bytes(spec, self.dtype, tokens, chains) / 1e9
        free = USABLE_DISK * shutil.disk_usage(folder).free / 1e9
        if self.is_kept:
            size += (ENDS not in self.store) * 2 * spec.vocab_size * spec.hidden_size * self.dtype.itemsize / 1e9
            if setup.ranks.any(size > free):
                raise UserError(
                    f"The states would take {size:,.2f} GB, and {folder.parent} has room for {free:,.2f} GB.\n"
                    "Use fewer rows or another train.states_dir, or unset it to run the verifier during training."
                )
            if size:
                more = counted(len(packs), "more pack")
                setup.display.say(f"The states of {more} will take {size:,.2f} GB in {folder}")
            return True
        budget = min(setup.recipe.train.state_budget_gb, free)
        if setup.ranks.any(size > budget):
            setup.display.say(
                f"Captured states would take {size:,.2f} GB; train.state_budget_gb and the disk allow {budget:,.2f}, "
                "so the verifier runs in every epoch"
            )
            return False
        setup.display.say(f"Captured states will take {size:,.2f} GB in {folder.parent} until the run ends")
        return True

    def _load_verifier(self) -> Verifier:
        setup, ranks, mesh = self.setup, self.setup.ranks, self._mesh()
        corpus = setup.split.corpus
        setup.display.say("Loading the verifier" + (f", sharded over {ranks.on_node} ranks" if mesh else ""))
        model = load_model(setup.recipe.verifier, setup.config, ranks.device, mesh)
        ranks.wait()
        setup.display.say(describe_precision(model, setup.config))
        if compile := compiles_on(ranks.device, setup.recipe.verifier.compile):
            setup.display.say("Compiling the verifier's layers, and comparing them with the uncompiled ones")
        most = (lambda count: int(ranks.most(count)[0])) if mesh else None
        verifier = Verifier(model, setup.start.spec.aux_layers, most, compile)
        if corpus.template.vision and corpus.has_images:
            verifier.check_vision(corpus.template.vision.example)
        return verifier

    def _is_too_large(self) -> bool:
        needed = estimate_memory(self.setup.recipe, self.setup.config, self.setup.start.spec)
        return sum(needed.values()) > USABLE_MEMORY * device_bytes(self.setup.ranks.device)

    def _mesh(self) -> DeviceMesh | None:
        """The ranks of this node, if the verifier is to be sharded over them."""
        setup, ranks, wanted = self.setup, self.setup.ranks, self.setup.recipe.verifier.shard
        if not wanted or not ranks.any(ranks.on_node > 1):
            return None
        if wanted == "auto" and (quantization(setup.config) or not ranks.any(self._is_too_large())):
            return None
        if quantization(setup.config):
            raise UserError("A quantized verifier cannot be sharded. Train on the model that it was made from.")
        if set(ranks.gather(ranks.on_node)) != {ranks.on_node}:
            raise UserError("To shard the verifier, every node needs the same number of ranks.")
        shape = (ranks.size // ranks.on_node, ranks.on_node)
        return init_device_mesh(ranks.device.type, shape, mesh_dim_names=("node", "shard"))["shard"]
