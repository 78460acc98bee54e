"""The distillation loss over all steps of the unroll, in chunks that make their gradient at once and keep no logits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from draftsmith.data.packs import Pack
from draftsmith.head.model import Head
from draftsmith.recipe.schema import TrainSettings
from draftsmith.verifier.teacher import OutputHead, States, chunk_rows


class Losses(NamedTuple):
    """Sums over a pack, for the caller to divide."""

    total: Tensor  # the weighted sum over steps; the only one with a gradient
    divergence: Tensor  # [steps]
    correct: Tensor  # [steps], drafts equal to the verifier's greedy token
    rows: Tensor  # [steps]
    finite: Tensor  # [C], whether a teacher row's losses are


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


class Objective(nn.Module):
    """The module that DDP or DeepSpeed wraps: one `forward` does the whole unroll and touches every parameter."""

    def __init__(self, head: Head, teacher: OutputHead, settings: TrainSettings, dtype: torch.dtype) -> None:
        super().__init__()
        self.head = head
        self.teacher = teacher.restricted_to(head.draft_ids)  # not a module, so it is neither trained nor sent around
        self.temperature, self.dtype = settings.teacher_temperature, dtype
        weights = settings.step_decay ** torch.arange(settings.ttt_steps, device=head.draft_ids.device)
        self.step_weights = weights / weights.sum()

    def forward(self, pack: Pack, states: States, embeddings: Tensor) -> Losses:
        steps = len(self.step_weights)
        with autocast(embeddings.device, self.dtype):
            outputs = self.head.unroll(pack, states.aux, embeddings, steps)
        # Teacher row i judges step j of chain i - j. Aligned so, each teacher row is made once for all steps.
        aligned = torch.stack([output.to(self.dtype).roll(step, dims=0) for step, output in enumerate(outputs)])
        live = pack.chain_depths >= torch.arange(steps, device=aligned.device)[:, None]  # [steps, C]

        def targets(rows: slice) -> Tensor:
            # Scaled by the verifier's true mass on the draft vocabulary: a row that cannot be won counts for little.
            logits = self.teacher(states.final[rows])
            mass = (logits.logsumexp(-1) - states.logsumexp[rows]).exp()
            return (logits / self.temperature).softmax(-1) * mass[:, None]

        weights = live * self.step_weights[:, None]
        total, divergence, best = _ChunkedDivergence.apply(aligned, self.head.lm_head.weight, weights, targets)
        correct = self.head.draft_ids[best] == states.argmax
        divergence = divergence.where(live, 0)
        return Losses(total, divergence.sum(-1), (correct & live).sum(-1), live.sum(-1), divergence.isfinite().all(0))


class _ChunkedDivergence(torch.autograd.Function):
    """Sum of weights x mass x KL(target / mass || softmax(states @ weight.T)), where mass is a target's sum."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,  # [steps, C, H]
        weight: Tensor,  # [draft vocabulary, H]
        weights: Tensor,  # [steps, C]
        targets: Callable[[slice], Tensor],  # rows -> [rows, draft vocabulary]
    ) -> tuple[Tensor, Tensor, Tensor]:
        dstates = torch.empty_like(states)
        dweight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        divergence, best = torch.empty_like(weights), torch.empty_like(weights, dtype=torch.long)
        weight, size = weight.to(states.dtype), chunk_rows(weight)

        for start in range(0, states.shape[1], size):
            rows = slice(start, start + size)
            target = targets(rows)
            mass = target.sum(-1)
            least = torch.xlogy(target, target).sum(-1) - torch.xlogy(mass, mass)
            for step, state in enumerate(states[:, rows]):
                log_q = (state @ weight.T).log_softmax(-1, dtype=torch.float32)
                divergence[step, rows] = least - torch.linalg.vecdot(target, log_q)
                best[step, rows] = log_q.argmax(-1)
                dlogits = log_q.exp_().mul_(mass[:, None]).sub_(target).mul_(weights[step, rows, None]).to(state.dtype)
                dstates[step, rows] = dlogits @ weight
                if dweight is not None:
                    dweight += dlogits.T @ state

        ctx.save_for_backward(dstates, dweight)
        ctx.mark_non_differentiable(divergence, best)
        return (divergence * weights).sum(), divergence, best

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        dstates, dweight = ctx.saved_tensors
        return dstates * grad, None if dweight is None else dweight * grad, None, None
