"""One update on one process, under DDP or under DeepSpeed, with the same result."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from draftsmith.errors import UserError
from draftsmith.head.loss import Objective
from draftsmith.recipe.schema import TrainSettings
from draftsmith.training.batches import Batch
from draftsmith.training.optimizer import Muon, build_optimizers
from draftsmith.training.ranks import Ranks

ZERO_BUCKET = 50_000_000  # gradients; the default would take 2 GB, which is more than ZeRO saves for a head


@dataclass(frozen=True)
class UpdateMetrics:
    loss: float
    step_losses: list[float]
    step_accuracies: list[float]  # on the training text, so only an estimate of acceptance
    agreement: float  # the share of the data's answer tokens that are the verifier's own greedy choice
    grad_norm: float
    unsound_samples: list[int]  # those whose loss is not finite

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


def choose_optimizer(ranks: Ranks, settings: TrainSettings) -> str:
    if ranks.zero_stage is None:
        return "muon" if settings.optimizer == "auto" else settings.optimizer
    if settings.optimizer == "muon":
        raise UserError("DeepSpeed flattens the matrices that Muon needs. Use train.optimizer=adamw, or launch DDP.")
    return "adamw"


class Engine:
    def __init__(self, ranks: Ranks, objective: Objective, settings: TrainSettings, slots: int, empty: Batch) -> None:
        """Every update gives each rank `slots` packs."""
        self.ranks, self.max_grad_norm, accelerator = ranks, settings.max_grad_norm, ranks.accelerator
        self.objective, self.slots = objective, slots
        self.weights = {name: weight for name, weight in objective.head.named_parameters() if weight.requires_grad}
        self.optimizers = build_optimizers(objective, choose_optimizer(ranks, settings), objective.dtype, ranks.size)
        accelerator.gradient_accumulation_steps = slots
        if ranks.zero_stage:
            # DeepSpeed clips and steps inside `backward`, by its own config.
            config = accelerator.state.deepspeed_plugin.deepspeed_config
            config["zero_optimization"]["reduce_bucket_size"] = ZERO_BUCKET
            config.update(
                train_micro_batch_size_per_gpu=1,
                train_batch_size=slots * ranks.size,
                gradient_accumulation_steps=slots,
                gradient_clipping=settings.max_grad_norm,
                bf16={"enabled": False},
                fp16={"enabled": False},
            )
            warnings.filterwarnings("ignore", ".*all_gather_into_tensor")  # DeepSpeed's own use of an old name
            self.module, _ = accelerator.prepare(objective, self.optimizers[0])
            self.module.optimizer.check_grad_overflow = True  # it then skips a step whose gradients are not finite
        else:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*broadcast_buffers")  # torch 2.11 lacks its new name
                self.module = accelerator.prepare(objective)
        # An update that changes nothing. It allocates the optimizer's state, so that the first real one needs as
        # much memory as any, and a checkpoint has somewhere to go.
        self.update([empty] * slots, chains=1, learning_rate=0.0)
        self._set_updates_made(0)

    def update(self, batches: Iterable[Batch], chains: int, learning_rate: float) -> UpdateMetrics:
        """`batches` are this rank's packs; `chains` counts those of every rank, and is the loss's one divisor."""
        accelerator = self.ranks.accelerator
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate

        # Gradients are averaged over ranks and accumulated packs, and this turns that mean back into a sum.
        scale = self.ranks.size * self.slots / chains
        sums, checks = [], []
        for samples, pack, states, embeddings in batches:
            with accelerator.accumulate(self.module):
                losses = self.module(pack, states, embeddings)
                total = losses.total.detach()
                # 0 x total spreads a loss that is not finite to every rank's gradients.
                accelerator.backward(losses.total * (scale + 0 * total))
            agreeing = (states.argmax == pack.input_ids[pack.chain_rows + 2]).sum()
            parts = (total, agreeing, losses.divergence, losses.correct, losses.rows)
            sums.append(torch.stack(torch.broadcast_tensors(*parts)))
            checks.append((samples, pack.lengths, pack.chain_rows, losses.finite))

        grad_norm = self._step()
        total, agreeing, divergence, correct, rows = accelerator.reduce(torch.stack(sums).sum(0), "sum").cpu()
        unsound = [] if math.isfinite(grad_norm) else self.ranks.gather([s for c in checks for s in _unsound(*c)])
        return UpdateMetrics(
            loss=float(total[0]) / chains,
            step_losses=(divergence / rows.clamp(min=1)).tolist(),
            step_accuracies=(correct / rows.clamp(min=1)).tolist(),
            agreement=float(agreeing[0]) / chains,
            grad_norm=grad_norm,
            unsound_samples=sorted({sample for samples in unsound for sample in samples}),
        )

    def optimizer_state(self) -> dict[str, Tensor]:
        """Whole tensors, by the names of their weights. Every rank must ask, and rank 0 gets them."""
        tensors = {}
        for name, weight, key, own in self._moments():
            if own is None:
                from deepspeed.utils import safe_get_full_optimizer_state

                own = safe_get_full_optimizer_state(weight, key)
            if self.ranks.is_main:
                tensors[f"{name}.{key}"] = own.cpu()
        return tensors

    def restore(self, tensors: dict[str, Tensor], updates_made: int) -> None:
        for name, weight, key, own in self._moments():
            if own is None:
                from deepspeed.utils import safe_set_full_optimizer_state

                safe_set_full_optimizer_state(weight, tensors[f"{name}.{key}"], key)
            else:
                own.copy_(tensors[f"{name}.{key}"])
        self._set_updates_made(updates_made)

    def _step(self) -> float:
        """Clip and step, unless the gradients' norm, which is the same on every rank, is not finite."""
        if self.ranks.zero_stage:
            return math.nan if self.module.optimizer.overflow else float(self.module.get_global_grad_norm())
        grad_norm = float(torch.nn.utils.clip_grad_norm_(self.weights.values(), self.max_grad_norm))
        for optimizer in self.optimizers:
            if math.isfinite(grad_norm):
                optimizer.step()
            optimizer.zero_grad()
        return grad_norm

    def _moments(self) -> Iterable[tuple[str, Tensor, str, Tensor | None]]:
        """Each weight's running averages. Under ZeRO a rank has only pieces of them, and gets None."""
        for name, weight in self.weights.items():
            owner = next((optimizer for optimizer in self.optimizers if weight in optimizer.state), None)
            for key in ("momentum",) if isinstance(owner, Muon) else ("exp_avg", "exp_avg_sq"):
                yield name, weight, key, owner.state[weight][key] if owner else None

    def _set_updates_made(self, count: int) -> None:
        """For AdamW's bias correction."""
        for state in self.optimizers[0].state.values():
            state["step"].fill_(count)


def _unsound(samples: list[int], lengths: tuple[int, ...], chain_rows: Tensor, finite: Tensor) -> list[int]:
    owners = torch.searchsorted(torch.tensor(lengths).cumsum(0), chain_rows[~finite].cpu(), right=True)
    return [samples[owner] for owner in owners.unique().tolist()]
