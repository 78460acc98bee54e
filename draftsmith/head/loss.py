"""The distillation loss over all steps of the unroll, in chunks that make their gradient at once and keep no logits."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from draftsmith.data.packs import Pack
from draftsmith.fast_paths import FastPath, compiled, compiles_on
from draftsmith.head.model import Head
from draftsmith.verifier.teacher import OutputHead, States, chunk_rows

if TYPE_CHECKING:  # benchmarks/step.py runs without pydantic
    from draftsmith.recipe.schema import TrainSettings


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

    def __init__(self, head: Head, teacher: OutputHead, settings: "TrainSettings", dtype: torch.dtype) -> None:
        super().__init__()
        self.head = head
        self.teacher = teacher.restricted_to(head.draft_ids)  # not a module, so it is neither trained nor sent around
        self.temperature, self.dtype = settings.teacher_temperature, dtype
        weights = settings.step_decay ** torch.arange(settings.ttt_steps, device=head.draft_ids.device)
        self.step_weights = weights / weights.sum()
        self.compare: Callable[..., tuple[Tensor, Tensor, Tensor]] = _compare
        self.compiled_step = FastPath("compiling the head", on=compiles_on(head.draft_ids.device, settings.compile))
        if self.compiled_step.on:
            head.compile_rows(self.compiled_step)
            self.targets = compiled(self.targets, self.compiled_step)  # type: ignore[method-assign]
            self.compare = compiled(_compare, self.compiled_step)

    def forward(self, pack: Pack, states: States, embeddings: Tensor) -> Losses:
        steps = len(self.step_weights)
        with autocast(embeddings.device, self.dtype):
            outputs = self.head.unroll(pack, states.aux, embeddings, steps)
        # Teacher row i judges step j of chain i - j. Aligned so, each teacher row is made once for all steps.
        aligned = torch.stack([output.to(self.dtype).roll(step, dims=0) for step, output in enumerate(outputs)])
        live = pack.chain_depths >= torch.arange(steps, device=aligned.device)[:, None]  # [steps, C]

        def judge(rows: slice) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
            return partial(self.compare, *self.targets(states.final[rows], states.logsumexp[rows]))

        weights = live * self.step_weights[:, None]
        total, divergence, best = _ChunkedDivergence.apply(aligned, self.head.lm_head.weight, weights, judge)
        correct = self.head.draft_ids[best] == states.argmax
        divergence = divergence.where(live, 0)
        return Losses(total, divergence.sum(-1), (correct & live).sum(-1), live.sum(-1), divergence.isfinite().all(0))

    def targets(self, final: Tensor, logsumexp: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The teacher's distribution, the verifier's true mass on the draft vocabulary, and the former's entropy."""
        logits = self.teacher(final)
        log_p = (logits / self.temperature).log_softmax(-1)
        p = log_p.exp()
        return p, (logits.logsumexp(-1) - logsumexp).exp(), -torch.linalg.vecdot(p, log_p)


def _compare(
    p: Tensor, mass: Tensor, entropy: Tensor, logits: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's mass x KL(p || softmax(logits)), its draft, and the weighted gradient of the first.

    The mass makes a row that cannot be won count for little.
    """
    log_q = logits.log_softmax(-1, dtype=torch.float32)
    divergence = mass * (-torch.linalg.vecdot(p, log_q) - entropy)
    return divergence, logits.argmax(-1), log_q.exp_().sub_(p).mul_((mass * weights)[:, None]).to(logits.dtype)


class _ChunkedDivergence(torch.autograd.Function):
    """The weighted sum of the divergences of states @ weight.T."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,  # [steps, C, H]
        weight: Tensor,  # [draft vocabulary, H]
        weights: Tensor,  # [steps, C]
        judge: Callable[[slice], Callable],  # rows -> `_compare` with their teacher
    ) -> tuple[Tensor, Tensor, Tensor]:
        dstates = torch.empty_like(states)
        dweight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        divergence, best = torch.empty_like(weights), torch.empty_like(weights, dtype=torch.long)
        weight, size = weight.to(states.dtype), chunk_rows(weight)

        for start in range(0, states.shape[1], size):
            rows = slice(start, start + size)
            compare = judge(rows)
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
