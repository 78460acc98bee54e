"""The optimizers and the learning-rate schedule."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's coefficients for five iterations


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` always orthogonalises in bfloat16, which is forty times slower where that is emulated."""

    def __init__(self, matrices: Iterable[Tensor], dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": 0.0})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                state = self.state[matrix]
                if not state:
                    state["momentum"] = torch.zeros_like(matrix)
                nesterov = matrix.grad.lerp(state["momentum"].lerp_(matrix.grad, 1 - MOMENTUM), MOMENTUM)
                # This scale gives an update the size of AdamW's, so that one learning rate serves both.
                scale = 0.2 * max(matrix.shape) ** 0.5
                matrix.add_(_orthogonalise(nesterov.to(self.dtype)), alpha=-group["lr"] * scale)


def _orthogonalise(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ
    x = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x


def build_optimizers(module: nn.Module, kind: str, dtype: torch.dtype) -> list[torch.optim.Optimizer]:
    """AdamW alone, or Muon for the layer's matrices and AdamW for the norms and the output head."""
    trainable = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
    for_muon = [name for name in trainable if kind == "muon" and trainable[name].ndim == 2 and "lm_head" not in name]
    matrices = [trainable.pop(name) for name in for_muon]
    fused = all(tensor.is_cuda for tensor in trainable.values())
    adamw = torch.optim.AdamW(trainable.values(), lr=0.0, betas=(0.9, 0.95), weight_decay=0.0, fused=fused)
    return [adamw, Muon(matrices, dtype)] if matrices else [adamw]


def schedule(update: float, updates: int, warmup_share: float) -> float:
    """The share of the peak learning rate for an update, counted from 0: a linear rise, then a linear fall."""
    warmup = int(updates * warmup_share)
    return (update + 1) / (warmup + 1) if update < warmup else (updates - update) / (updates - warmup)
