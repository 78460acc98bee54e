"""The distillation loss of all draft steps. Each chunk of rows makes its gradient at once, so no logits are kept."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from draftsmith.batch.fast_paths import FastPath, compiled
from draftsmith.batch.packs import Pack
from draftsmith.batch.states import OutputHead, States, chunk_rows
from draftsmith.heads.base import Head


class Losses(NamedTuple):
    """Sums over a pack, for the caller to divide."""

    total: Tensor  # the weighted sum over draft steps; only this field has a gradient
    divergence: Tensor  # [steps]
    correct: Tensor  # [steps], the drafts that equal the verifier's greedy token
    live: Tensor  # [steps], the drafts that count
    finite: Tensor  # [C], whether the losses at each teacher row are finite


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


class Objective(nn.Module):
    """A head with its loss. DDP or DeepSpeed wraps this module, so one `forward` touches every trained weight."""

    def __init__(
        self,
        head: Head,
        teacher: OutputHead,
        *,
        steps: int,
        step_decay: float,
        temperature: float,
        dtype: torch.dtype,
        compile: bool = False,
    ) -> None:
        super().__init__()
        self.head, self.temperature, self.dtype = head, temperature, dtype
        self.teacher = teacher.restricted_to(head.draft_ids)  # not a module, so it is neither trained nor synchronised
        weights = step_decay ** torch.arange(steps, device=head.draft_ids.device)
        self.step_weights = weights / weights.sum()
        self.compare: Callable[..., tuple[Tensor, Tensor, Tensor]] = _compare
        self.compiled_step = FastPath("compiling the head", on=compile)
        if compile:
            head.compile_parts(self.compiled_step)
            self.targets = compiled(self.targets, self.compiled_step)  # type: ignore[method-assign]
            self.compare = compiled(_compare, self.compiled_step)

    def forward(self, pack: Pack, states: States, embeddings: Tensor) -> Losses:
        with autocast(embeddings.device, self.dtype):
            drafts, teacher_rows, live = self.head(pack, states.aux, embeddings, len(self.step_weights))
        final, argmax, logsumexp = (of_row[teacher_rows] for of_row in (states.final, states.argmax, states.logsumexp))

        def loss_for(rows: slice) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
            return partial(self.compare, *self.targets(final[rows], logsumexp[rows]))

        weights = live * self.step_weights[:, None]
        total, divergence, best = _ChunkedDivergence.apply(drafts, self.head.lm_head.weight, weights, loss_for)
        correct = self.head.draft_ids[best] == argmax
        divergence = divergence.where(live, 0)
        return Losses(total, divergence.sum(-1), (correct & live).sum(-1), live.sum(-1), divergence.isfinite().all(0))

    def targets(self, final: Tensor, logsumexp: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The teacher's distribution p over the draft vocabulary, that vocabulary's probability, and p's entropy."""
        logits = self.teacher(final)
        log_p = (logits / self.temperature).log_softmax(-1)
        p = log_p.exp()
        return p, (logits.logsumexp(-1) - logsumexp).exp(), -torch.linalg.vecdot(p, log_p)


def _compare(
    p: Tensor, mass: Tensor, entropy: Tensor, logits: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's loss, mass x KL(p || softmax(logits)); its draft; and `weights` x the loss's gradient at the logits.

    `mass` down-weights positions whose likely tokens are outside the draft vocabulary.
    """
    log_q = logits.log_softmax(-1, dtype=torch.float32)
    divergence = mass * (-torch.linalg.vecdot(p, log_q) - entropy)
    return divergence, logits.argmax(-1), log_q.exp_().sub_(p).mul_((mass * weights)[:, None]).to(logits.dtype)


class _ChunkedDivergence(torch.autograd.Function):
    """The weighted sum of the losses of the logits `states @ weight.T`. All steps share a chunk of teacher rows."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,  # [steps, C, H]
        weight: Tensor,  # [draft vocabulary, H]
        weights: Tensor,  # [steps, C]
        loss_for: Callable[[slice], Callable],  # teacher rows -> `_compare` with their targets filled in
    ) -> tuple[Tensor, Tensor, Tensor]:
        dstates = torch.empty_like(states)
        dweight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        divergence, best = torch.empty_like(weights), torch.empty_like(weights, dtype=torch.long)
        weight, size = weight.to(states.dtype), chunk_rows(weight)

        for start in range(0, states.shape[1], size):
            rows = slice(start, start + size)
            compare = loss_for(rows)
            for step, state in enumerate(states[:, rows]):
                divergence[step, rows], best[step, rows], dlogits = compare(state @ weight.T, weights[step, rows])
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
