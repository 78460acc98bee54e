"""The training loop, to be read from `fit` down."""

import math
import shutil
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

import torch
from accelerate import Accelerator

from draftsmith.data.split import Split
from draftsmith.errors import UserError
from draftsmith.formats.tensors import from_tensors, to_tensors
from draftsmith.head.loss import Objective
from draftsmith.head.model import Head
from draftsmith.recipe.schema import Recipe
from draftsmith.spec import HeadSpec
from draftsmith.training.batches import Timetable, packs_per_rank, rank_batches
from draftsmith.training.engine import Engine, choose_optimizer, zero_stage
from draftsmith.training.optimizer import schedule
from draftsmith.training.output import RunFolder
from draftsmith.training.progress import Display
from draftsmith.training.start import Start
from draftsmith.training.validation import Validation
from draftsmith.verifier.answers import Decoding, published_temperature, stop_tokens
from draftsmith.verifier.capture import Verifier
from draftsmith.verifier.loading import compute_dtype
from draftsmith.verifier.store import StateStore, stored_bytes


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    accelerator: Accelerator
    display: Display
    folder: RunFolder
    split: Split
    verifier: Verifier

    def fit(self, start: Start) -> None:
        recipe, accelerator = self.recipe, self.accelerator
        objective = self._objective(start)
        share = packs_per_rank(recipe, accelerator.num_processes)
        engine = Engine(accelerator, objective, recipe.train, share)
        self._announce(engine)

        timetable = Timetable(self.split, recipe)
        updates, store = timetable.updates, self._training_store(start.spec, timetable)
        validations = self._validations()
        if start.tensors:
            self._log({"step": 0} | self._validate(objective.head, validations, 0))

        batches = rank_batches(self.split, timetable, recipe, self.verifier, store, accelerator)
        with self.display.progress(len(updates), sum(update.tokens for update in updates)) as meter:
            for step, update in enumerate(updates, start=1):
                rate = recipe.train.learning_rate * schedule(step - 1, len(updates), recipe.train.warmup_share)
                metrics = engine.update(islice(batches, share), update.chains, rate)
                if not math.isfinite(metrics.loss + metrics.grad_norm):
                    raise UserError(f"The loss is not finite at step {step}. Lower train.learning_rate.")
                speed = meter.advance(step, update.tokens, metrics.loss)

                line = {"step": step, "epoch": update.epoch, "learning_rate": rate, "tokens_per_second": speed}
                due = step % recipe.validation.every == 0 or step == len(updates)
                self._log(line | asdict(metrics) | (self._validate(objective.head, validations, step) if due else {}))

    def _objective(self, start: Start) -> Objective:
        settings, device = self.recipe.train, self.accelerator.device
        torch.manual_seed(self.recipe.seed)
        head = start.build(self.split, self.verifier.output_head)
        self.display.say("\n".join(self.split.coverage_lines(head.draft_ids)))
        head.lm_head.requires_grad_(not settings.freeze_output_head)
        return Objective(head.to(device), self.verifier.output_head, settings, compute_dtype(device))

    def _announce(self, engine: Engine) -> None:
        accelerator, packs = self.accelerator, self.recipe.packs_per_update
        launch = {
            "world_size": accelerator.num_processes,
            "device": accelerator.device.type,
            "wrapper": None if isinstance(engine.module, Objective) else type(engine.module).__name__,
            "zero_stage": zero_stage(accelerator),
            "optimizer": choose_optimizer(accelerator, self.recipe.train),
        }
        if accelerator.is_main_process:
            self.folder.begin(launch)
        wrapper = f" under {launch['wrapper']}" if launch["wrapper"] else ""
        self.display.say(
            f"Training with {launch['optimizer']} on {launch['world_size']} x {launch['device']}{wrapper}; "
            f"an update is {packs} x {self.recipe.pack_tokens:,} tokens at most"
        )
        if packs % accelerator.num_processes:
            self.display.say("Some ranks will idle. Make train.tokens_per_update a multiple of ranks x pack size.")

    def _training_store(self, spec: HeadSpec, timetable: Timetable) -> StateStore | None:
        if timetable.updates[-1].epoch == 0:
            return None
        size = stored_bytes(spec, self.verifier.model.dtype, timetable.tokens.sum(), timetable.chains.sum()) / 1e9
        self.folder.path.mkdir(parents=True, exist_ok=True)
        budget = min(self.recipe.train.state_budget_gb, 0.9 * shutil.disk_usage(self.folder.path).free / 1e9)
        if size > budget:
            self.display.say(
                f"Captured states would take {size:,.2f} GB; train.state_budget_gb and the disk allow {budget:,.2f}, "
                "so the verifier runs in every epoch"
            )
            return None
        self.display.say(f"Captured states will take {size:,.2f} GB in {self.folder.states} until the run ends")
        return StateStore(self.folder.states)

    def _validations(self) -> list[Validation]:
        """The greedy one, which chooses the best head, and perhaps a sampled one."""
        settings, store = self.recipe.validation, StateStore(self.folder.states)
        stop = stop_tokens(self.verifier, self.split.corpus.template.tokenizer)
        decodings = [Decoding(stop, settings.max_tokens, settings.draft_tokens)]
        temperature = published_temperature(self.verifier) if settings.temperature is None else settings.temperature
        if temperature:
            decodings.append(replace(decodings[0], temperature=temperature))
        torch.manual_seed(self.recipe.seed + self.accelerator.process_index)
        return [Validation(self.split, d, self.verifier, store, self.accelerator, self.display.say) for d in decodings]

    def _validate(self, head: Head, validations: list[Validation], step: int) -> dict[str, Any]:
        # What is scored is what would be served: the weights as the export rounds them.
        tensors = to_tensors(head, self.folder.export_dtype)
        served = from_tensors(head.spec, tensors).to(self.accelerator.device)
        greedy = validations[0].score(served)
        scores, sampled_lines = {"step": step, "validation": greedy.as_dict()}, []
        for validation in validations[1:]:
            counters, temperature = validation.score(served), validation.decoding.temperature
            scores["sampled_validation"] = counters.as_dict() | {"temperature": temperature}
            sampled_lines.append(f"  at temperature {temperature}: {counters}")
        kept = self.folder.keep_if_best(head.spec, tensors, scores, write=self.accelerator.is_main_process)
        self.display.say("\n".join([f"step {step}: {greedy}{', saved' if kept else ''}", *sampled_lines]))
        return scores

    def _log(self, line: dict[str, Any]) -> None:
        if self.accelerator.is_main_process:
            self.folder.log(line)
