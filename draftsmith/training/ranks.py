"""The processes of a job, and how they agree on things that are not gradients."""

import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs, PartialState

from draftsmith.errors import UserError
from draftsmith.training.preflight import LAUNCH, refuse_unsound_launch, zero_stage

T = TypeVar("T")


class Ranks:
    def __init__(self) -> None:
        refuse_unsound_launch()
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not torch.accelerator.is_available():
            # Otherwise accelerate looks for a GPU backend, and each CPU rank trains alone.
            PartialState(cpu=True)
        ddp = DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True)
        # The head enters autocast and compiles its own parts, whatever a user's default config says. Told "bf16",
        # DeepSpeed would round the master weights.
        self.accelerator = accelerator = Accelerator(mixed_precision="no", dynamo_backend="no", kwargs_handlers=[ddp])
        self.rank, self.size, self.device = accelerator.process_index, accelerator.num_processes, accelerator.device
        self.is_main, self.on_node = accelerator.is_main_process, int(os.environ.get("LOCAL_WORLD_SIZE", self.size))
        if self.size != int(os.environ.get("WORLD_SIZE", "1")):
            raise UserError(f"WORLD_SIZE is set, but this process would train alone. Unset it, or use `{LAUNCH}`.")
        self.zero_stage = zero_stage(accelerator)
        # Over gloo these wait as long as a download or tokenization takes, notice a dead rank at once,
        # and do not make the host wait for its device.
        self._group: Any = dist.new_group(backend="gloo", timeout=timedelta(days=2)) if self.size > 1 else None

    def most(self, *values: float) -> list[float]:
        """Each value's maximum over the ranks."""
        tensor = torch.tensor(values, dtype=torch.float64)
        if self._group:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group)
        return tensor.tolist()

    def any(self, flag: bool) -> bool:
        return bool(self.most(flag)[0])

    def wait(self) -> None:
        self.any(False)

    def gather(self, own: T) -> list[T]:
        everyones = [own] * self.size
        if self._group:
            dist.all_gather_object(everyones, own, self._group)
        return everyones

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and give every rank its result or its error, so that none is left waiting."""
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [action()]
            except UserError as error:
                outcome = [error]
        if self._group:
            dist.broadcast_object_list(outcome, 0, self._group)
        if isinstance(outcome[0], UserError):
            raise outcome[0]
        return outcome[0]

    def tensors_from_main(self, read: Callable[[], dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """So that only rank 0 needs the files."""
        tensors: dict[str, torch.Tensor] = {}

        def read_and_describe() -> dict[str, tuple[torch.Size, torch.dtype]]:
            tensors.update(read())
            return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}

        for name, (shape, dtype) in self.on_main(read_and_describe).items():
            if self._group:
                dist.broadcast(tensors.setdefault(name, torch.empty(shape, dtype=dtype)), 0, self._group)
        return tensors
