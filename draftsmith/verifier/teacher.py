"""What the verifier gives the head to learn from."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

# Logits exist for this many (row, token) pairs at a time.
LOGITS_PER_CHUNK = {"cpu": 1 << 23}
LOGITS_PER_ACCELERATOR_CHUNK = 1 << 26


class States(NamedTuple):
    """A pack's captured states. Teacher row i follows chain i's start: it predicts that chain's first draft."""

    aux: torch.Tensor  # [T, n H], the residual streams that enter the aux layers
    final: torch.Tensor  # [C, H], after the verifier's final norm
    argmax: torch.Tensor  # [C], over the full vocabulary
    logsumexp: torch.Tensor  # [C], over the full vocabulary

    def to(self, device: torch.device) -> "States":
        return States(*(tensor.to(device, non_blocking=tensor.is_cpu) for tensor in self))


@dataclass(frozen=True)
class OutputHead:
    """The verifier's map from a final state to logits."""

    weight: torch.Tensor  # [vocabulary, H]
    bias: torch.Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        config, layer = model.config.get_text_config(), model.get_output_embeddings()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(layer.weight, layer.bias, scale, getattr(config, "final_logit_softcapping", None))

    def __call__(self, final: torch.Tensor) -> torch.Tensor:
        logits = F.linear(final, self.weight, self.bias).float()
        if self.scale != 1:
            logits *= self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    def restricted_to(self, token_ids: torch.Tensor) -> Self:
        return replace(self, weight=self.weight[token_ids], bias=None if self.bias is None else self.bias[token_ids])

    def summarise(self, final: torch.Tensor, of_chunk: Callable | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's argmax and log-sum-exp, a chunk of logits at a time. `of_chunk` replaces `summarise_chunk`."""
        summaries = map(of_chunk or self.summarise_chunk, final.split(chunk_rows(self.weight)))
        argmax, logsumexp = zip(*summaries, strict=True)
        return torch.cat(argmax), torch.cat(logsumexp)

    def summarise_chunk(self, final: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Compiled, all that follows the matrix product is one pass, and no float32 logits reach the memory."""
        logits = self(final)
        # In this form the compiler finds the maximum and the sum together. For `logsumexp` it reads the logits twice.
        largest = logits.amax(-1, keepdim=True)
        total = (logits - largest).exp_().sum(-1, keepdim=True)
        return logits.argmax(-1), (largest + total.log())[:, 0]


@dataclass(frozen=True)
class Ends:
    """The verifier without its layers: all that a head's training reads of it beside the states."""

    embeddings: torch.Tensor  # [vocabulary, H], the bare table, which is what vLLM shares with the head
    output_head: OutputHead

    def embed(self, input_ids: torch.Tensor) -> torch.Tensor:
        """An image's rows embed its placeholder."""
        return self.embeddings[input_ids]

    def blank_states(self, aux_layers: int) -> States:
        """Those of an empty pack."""
        final = self.embeddings[:0]
        return States(final.new_zeros(1, aux_layers * final.shape[1]), final, *self.output_head.summarise(final))

    def as_tensors(self) -> dict[str, torch.Tensor]:
        head = self.output_head
        numbers = {"scale": head.scale, "cap": head.cap}
        tensors = {name: torch.tensor(value, dtype=torch.float64) for name, value in numbers.items() if value}
        tensors |= {} if head.bias is None else {"bias": head.bias}
        return (
            tensors
            | {"embeddings": self.embeddings}
            | ({} if head.weight is self.embeddings else {"weight": head.weight})
        )

    @classmethod
    def from_tensors(cls, tensors: dict[str, torch.Tensor]) -> Self:
        numbers = {name: tensors[name].item() for name in ("scale", "cap") if name in tensors}
        weight = tensors.get("weight", tensors["embeddings"])
        return cls(tensors["embeddings"], OutputHead(weight, tensors.get("bias"), **numbers))


def chunk_rows(weight: torch.Tensor) -> int:
    """For how many rows at a time to make logits with this [vocabulary, H] matrix."""
    return max(1, LOGITS_PER_CHUNK.get(weight.device.type, LOGITS_PER_ACCELERATOR_CHUNK) // len(weight))
