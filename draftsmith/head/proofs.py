"""At start-up, the head's fast paths must give the plain path's results on a small pack of random states."""

from functools import partial

import torch
from torch import Tensor

from draftsmith.data.packs import Pack, build_pack
from draftsmith.data.sample import Sample
from draftsmith.fast_paths import rounding_tolerance
from draftsmith.head.attention import ChainAttention
from draftsmith.head.loss import Objective
from draftsmith.spec import HeadSpec
from draftsmith.verifier import flash
from draftsmith.verifier.teacher import Ends, States

KERNEL_TOLERANCE = 0.02  # one call in bfloat16 rounds by about 0.004
SHORT_WINDOW = 40  # the head's own window is longer than any conversation here


def prove_flash_kernel(spec: HeadSpec, device: torch.device, dtype: torch.dtype) -> None:
    """Its output and gradients, at the head's shape, with and without a window."""
    if not flash.runs_on(device, dtype):
        return
    pack, generator = _small_pack(spec).to(device), torch.Generator().manual_seed(0)
    tokens, chains = len(pack.input_ids), len(pack.chain_rows)

    def random(rows: int, heads: int) -> Tensor:
        return torch.randn(rows, heads, spec.head_dim, generator=generator).to(device, dtype).requires_grad_()

    query, grad = random(chains, spec.num_heads), random(chains, spec.num_heads)
    # The chain's own key makes the result depend on the kernel's log-sum-exp too.
    keys, values = ([random(rows, spec.num_kv_heads) for rows in (tokens, chains)] for _ in range(2))

    def attend(window: int | None) -> dict[str, Tensor]:
        out = ChainAttention(window)(query, keys, values, pack)
        results = out.detach(), *torch.autograd.grad(out, (query, keys[0], values[0]), grad)
        names = "the output", "the queries' gradient", "the keys' gradient", "the values' gradient"
        return {name: result.flatten() for name, result in zip(names, results, strict=True)}

    for window in (None, SHORT_WINDOW):
        flash.KERNEL.prove(partial(attend, window), KERNEL_TOLERANCE)


def prove_compiled_step(objective: Objective, ends: Ends) -> None:
    """Its losses and every weight's gradient. This also compiles the graphs that the run will use."""
    if not objective.compiled_step.on:
        return
    head, generator = objective.head, torch.Generator().manual_seed(0)
    pack = _small_pack(head.spec).to(ends.embeddings.device)

    def random(rows: int, width: int) -> Tensor:
        return torch.randn(rows, width, generator=generator).to(ends.embeddings)

    aux, final = random(len(pack.input_ids), head.fc.in_features), random(len(pack.chain_rows), head.spec.hidden_size)
    states = States(aux, final, *ends.output_head.summarise(final))
    weights = {name: weight for name, weight in head.named_parameters() if weight.requires_grad}

    def step() -> dict[str, Tensor]:
        losses = objective(pack, states, ends.embed(pack.input_ids))
        gradients = zip(weights, torch.autograd.grad(losses.total, list(weights.values())), strict=True)
        return {"the losses": losses.divergence} | {f"the gradient of {name}": g.flatten() for name, g in gradients}

    objective.compiled_step.prove(step, rounding_tolerance(objective.dtype))


def _small_pack(spec: HeadSpec) -> Pack:
    """Two answers with a prompt between them, a conversation without an answer, and one that is all answer.

    The compiler tunes its kernels for the first pack that it sees, so this one has a few hundred chains.
    """
    tokens = [token % spec.vocab_size for token in range(40, 440)]
    return build_pack(
        [Sample(tokens, [(30, 150), (170, 400)]), Sample(tokens[:18], []), Sample(tokens[:151], [(1, 151)])]
    )
