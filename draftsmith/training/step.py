"""One update, with Muon or AdamW. One process, DDP and DeepSpeed give the same result."""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from draftsmith.errors import UserError
from draftsmith.heads.loss import Objective
from draftsmith.training.batches import Batch
from draftsmith.training.ranks import Ranks

ZERO_BUCKET = 50_000_000  # values; DeepSpeed's default would take 2 GB, which is more than ZeRO saves for a head
MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients for five iterations


@dataclass(frozen=True)
class UpdateMetrics:
    loss: float
    step_losses: list[float]
    step_accuracies: list[float]  # on the training text, so only an estimate of acceptance
    agreement: float  # the share of the data's answer tokens that are the verifier's own greedy choice
    grad_norm: float
    non_finite_samples: list[int]  # the samples whose loss is not finite

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


def choose_optimizer(setting: str, zero_stage: int | None) -> str:
    if zero_stage is None:
        return "muon" if setting == "auto" else setting
    if setting == "muon":
        raise UserError("DeepSpeed flattens the matrices that Muon needs. Use train.optimizer=adamw, or launch DDP.")
    return "adamw"


def build_train_step(
    objective: Objective, *, optimizer: str, max_grad_norm: float, packs_per_rank: int, empty: Batch, ranks: Ranks
) -> "TrainStep":
    """Wrap the objective in DDP or DeepSpeed, as the launcher asks, and allocate the optimizer's state."""
    accelerator, optimizers = ranks.accelerator, build_optimizers(objective, optimizer, objective.dtype, ranks.size)
    accelerator.gradient_accumulation_steps = packs_per_rank
    if ranks.zero_stage:
        # DeepSpeed clips and steps inside `backward`, by its own config.
        config = accelerator.state.deepspeed_plugin.deepspeed_config
        config["zero_optimization"]["reduce_bucket_size"] = ZERO_BUCKET
        config.update(
            train_micro_batch_size_per_gpu=1,
            train_batch_size=packs_per_rank * ranks.size,
            gradient_accumulation_steps=packs_per_rank,
            gradient_clipping=max_grad_norm,
            bf16={"enabled": False},
            fp16={"enabled": False},
        )
        warnings.filterwarnings("ignore", ".*all_gather_into_tensor")  # DeepSpeed's own use of an old name
        module, _ = accelerator.prepare(objective, optimizers[0])
        module.optimizer.check_grad_overflow = True  # it then skips a step whose gradients are not finite
    else:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*broadcast_buffers")  # torch 2.11 lacks its new name
            module = accelerator.prepare(objective)
    weights = {name: weight for name, weight in objective.head.named_parameters() if weight.requires_grad}
    step = TrainStep(module, weights, optimizers, max_grad_norm, packs_per_rank, ranks)
    # This update changes no weight. It allocates the optimizer's state, so that the first real update needs as much
    # memory as any, and so that a checkpoint can be restored into that state.
    step.update([empty] * packs_per_rank, chains=1, learning_rate=0.0)
    step.set_updates_made(0)
    return step


@dataclass
class TrainStep:
    module: Any  # the head's objective, wrapped in DDP or DeepSpeed if there are several ranks
    weights: dict[str, nn.Parameter]  # the head's trained weights
    optimizers: list[torch.optim.Optimizer]
    max_grad_norm: float
    packs_per_rank: int
    ranks: Ranks

    def update(self, batches: Iterable[Batch], chains: int, learning_rate: float) -> UpdateMetrics:
        """`batches` are this rank's packs. The loss is divided by `chains`, the number of chains on all ranks."""
        accelerator = self.ranks.accelerator
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate

        # Gradients are averaged over ranks and accumulated packs, and this turns that mean back into a sum.
        scale = self.ranks.size * self.packs_per_rank / chains
        sums, checks = [], []
        for samples, pack, states, embeddings in batches:
            with accelerator.accumulate(self.module):
                losses = self.module(pack, states, embeddings)
                total = losses.total.detach()
                # If the loss is not finite, 0 x total is NaN, which reaches every rank, so that all skip the update.
                accelerator.backward(losses.total * (scale + 0 * total))
            agreeing = (states.argmax == pack.input_ids[pack.chain_rows + 2]).sum()
            parts = (total, agreeing, losses.divergence, losses.correct, losses.live)
            sums.append(torch.stack(torch.broadcast_tensors(*parts)))
            checks.append((samples, pack.lengths, pack.chain_rows, losses.finite))

        grad_norm = self._step()
        total, agreeing, divergence, correct, live = accelerator.reduce(torch.stack(sums).sum(0), "sum").cpu()
        suspects = [] if math.isfinite(grad_norm) else checks
        faulty = self.ranks.gather([s for check in suspects for s in _non_finite_samples(*check)]) if suspects else []
        return UpdateMetrics(
            loss=float(total[0]) / chains,
            step_losses=(divergence / live.clamp(min=1)).tolist(),
            step_accuracies=(correct / live.clamp(min=1)).tolist(),
            agreement=float(agreeing[0]) / chains,
            grad_norm=grad_norm,
            non_finite_samples=sorted({sample for samples in faulty for sample in samples}),
        )

    def optimizer_state(self) -> dict[str, Tensor]:
        """The optimizer's state as whole tensors, by weight name. Every rank must call this, and rank 0 gets it."""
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
        self.set_updates_made(updates_made)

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

    def set_updates_made(self, count: int) -> None:
        """AdamW's bias correction depends on this count."""
        for state in self.optimizers[0].state.values():
            state["step"].fill_(count)


def _non_finite_samples(samples: list[int], lengths: tuple[int, ...], chain_rows: Tensor, finite: Tensor) -> list[int]:
    owners = torch.searchsorted(torch.tensor(lengths).cumsum(0), chain_rows[~finite].cpu(), right=True)
    return [samples[owner] for owner in owners.unique().tolist()]


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` always orthogonalises in bfloat16, which is forty times slower where that is emulated.

    Under DDP every rank has the same gradients, so one rank orthogonalises each matrix and sends the others the result.
    Every rank still keeps every momentum, which is cheap, and so a checkpoint does not depend on the world size.
    """

    def __init__(self, matrices: Sequence[Tensor], dtype: torch.dtype, world_size: int = 1) -> None:
        super().__init__(matrices, {"lr": 0.0})
        self.dtype, self.world_size = dtype, world_size
        self.rank = dist.get_rank() if world_size > 1 else 0
        self.owners = share_out([matrix.shape for matrix in matrices], world_size)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        # All of a rank's own work comes before the first broadcast, or the ranks would take turns.
        updates = [self._update(matrix, owner) for matrix, owner in zip(group["params"], self.owners, strict=True)]
        for matrix, owner, update in zip(group["params"], self.owners, updates, strict=True):
            if self.world_size > 1:
                dist.broadcast(update, owner)
            # This scale gives an update the size of AdamW's, so that one learning rate serves both.
            scale = 0.2 * max(matrix.shape) ** 0.5
            matrix.add_(update, alpha=-group["lr"] * scale)

    def _update(self, matrix: Tensor, owner: int) -> Tensor:
        """The orthogonalised update on the matrix's owner, and on the other ranks an empty tensor to receive it."""
        state = self.state[matrix]
        assert matrix.grad is not None
        if not state:
            state["momentum"] = torch.zeros_like(matrix)
        momentum = state["momentum"].lerp_(matrix.grad, 1 - MOMENTUM)
        if owner != self.rank:
            return matrix.new_empty(matrix.shape, dtype=self.dtype)
        nesterov = matrix.grad.lerp(momentum, MOMENTUM)
        return _orthogonalise(nesterov.to(self.dtype)).contiguous()


def share_out(shapes: Sequence[Sequence[int]], world_size: int) -> list[int]:
    """The rank that orthogonalises each matrix. From the costliest down, each goes to the rank with the least work."""
    costs = [min(shape) ** 2 * (2 * max(shape) + min(shape)) for shape in shapes]  # one iteration's multiply-adds
    owners, loads = [0] * len(shapes), [0] * world_size
    for index in sorted(range(len(shapes)), key=lambda index: -costs[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += costs[index]
    return owners


def _orthogonalise(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


def build_optimizers(module: nn.Module, kind: str, dtype: torch.dtype, world_size: int) -> list[torch.optim.Optimizer]:
    """AdamW alone, or Muon for the layer's matrices and AdamW for the norms and the output head."""
    trainable = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
    for_muon = [name for name in trainable if kind == "muon" and trainable[name].ndim == 2 and "lm_head" not in name]
    matrices = [trainable.pop(name) for name in for_muon]
    fused = all(tensor.is_cuda for tensor in trainable.values())
    adamw = torch.optim.AdamW(trainable.values(), lr=0.0, betas=(0.9, 0.95), weight_decay=0.0, fused=fused)
    return [adamw, Muon(matrices, dtype, world_size)] if matrices else [adamw]
