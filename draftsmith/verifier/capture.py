"""The frozen verifier, with pre-hooks on the layers whose inputs the head reads."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from draftsmith.data.packs import Pack, build_pack, without_tokens
from draftsmith.data.sample import Sample
from draftsmith.devices import VERIFIER_TOO_LARGE, out_of_memory
from draftsmith.errors import UserError
from draftsmith.verifier.layers import decoder_layers
from draftsmith.verifier.packing import can_pack, packed
from draftsmith.verifier.teacher import Ends, OutputHead, States


class Verifier:
    @out_of_memory("loading the verifier", VERIFIER_TOO_LARGE)
    def __init__(
        self, model: PreTrainedModel, aux_layers: Sequence[int], most: Callable[[int], int] | None = None
    ) -> None:
        """Ranks that share a sharded model must all make the same passes. `most` gives the largest of their numbers."""
        self.model, self.most = model, most
        self.decoder = model.get_decoder()
        self.ends = Ends(model.get_input_embeddings().weight, OutputHead.of(model))
        self.image_token_id = getattr(model.config, "image_token_id", None)
        stages = _stages(self.decoder)
        self._hooked = [stages[layer] for layer in aux_layers]

        # A family whose layers we cannot keep apart runs one conversation at a time.
        self.packs = can_pack(self.decoder)
        text = {"input_ids": torch.arange(40, 52)[None]}
        if not self._matches_own_logits(text):
            self.packs = False
            if not self._matches_own_logits(text):
                raise UserError(
                    f"The teacher's logits differ from those of {type(model).__name__} itself, so a head would learn "
                    "the wrong thing.\nThis family changes its logits in a way that draftsmith does not know."
                )

    def check_vision(self, example: dict[str, torch.Tensor]) -> None:
        """Some families attend or count positions around an image in their own way, which a pack would lose."""
        if not (self.packs and self._matches_own_logits(example)):
            raise UserError(
                f"draftsmith cannot capture {type(self.model).__name__} exactly on images. Train it on text."
            )

    @torch.no_grad()
    def capture(self, pack: Pack) -> States:
        if self.packs:
            with packed(self.decoder, pack.lengths, pack.bounds.rows.to(self.model.device, non_blocking=True)):
                aux, final = self._run(pack.input_ids, self._positions(pack), pack.pixel_inputs)
        else:
            count = len(pack.lengths)
            for _ in range(count, self.most(count) if self.most else count):
                self._run(pack.input_ids[:1], None, {})
            runs = [self._run(input_ids, None, {}) for input_ids in pack.input_ids.split(list(pack.lengths))]
            aux, final = (torch.cat(parts) for parts in zip(*runs, strict=True))
        final = final[pack.chain_rows.to(final.device, non_blocking=True) + 1]
        return States(aux, final, *self.ends.output_head.summarise(final))

    def _run(
        self, input_ids: torch.Tensor, positions: torch.Tensor | None, pixel_inputs: dict[str, torch.Tensor]
    ) -> tuple[torch.Tensor, torch.Tensor]:
        table = self.ends.embeddings
        aux = table.new_empty(len(input_ids), len(self._hooked), table.shape[1])

        # A pre-hook also sees what is added between two layers, such as Qwen3-VL's DeepStack features.
        def keep(slot: int, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
            aux[:, slot] = (args[0] if args else kwargs["hidden_states"])[0]

        inputs = {"input_ids": input_ids[None], **pixel_inputs}
        if positions is not None:
            inputs["position_ids"] = positions
        with ExitStack() as hooks:
            for slot, module in enumerate(self._hooked):
                hooks.enter_context(module.register_forward_pre_hook(partial(keep, slot), with_kwargs=True))
            # The base model stops before the output head, so no logits are made for unsupervised rows.
            output = self.model.base_model(**self.on_device(inputs), use_cache=False)
        return aux.flatten(1), output.last_hidden_state[0]

    def on_device(self, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        return {
            name: tensor.to(
                self.model.device, self.model.dtype if tensor.is_floating_point() else None, non_blocking=True
            )
            for name, tensor in inputs.items()
        }

    def _positions(self, pack: Pack) -> torch.Tensor:
        """[1, T], or under M-RoPE [3, 1, T]. They start again with every conversation."""
        base = self.model.base_model
        if not (pack.pixel_inputs and hasattr(base, "get_rope_index")):
            return pack.positions[None]
        grids, positions = pack.pixel_inputs["image_grid_thw"], []
        for input_ids in pack.input_ids[None].split(list(pack.lengths), dim=1):
            is_image = (input_ids == self.image_token_id).int()
            images = int((is_image.diff(prepend=is_image.new_zeros(1, 1)) == 1).sum())
            positions.append(base.get_rope_index(input_ids, mm_token_type_ids=is_image, image_grid_thw=grids)[0])
            grids = grids[images:]
        return torch.cat(positions, dim=-1)

    @torch.no_grad()
    def _matches_own_logits(self, inputs: dict[str, torch.Tensor]) -> bool:
        """Whether a conversation, captured behind another, gives the logits that the model gives it alone."""
        other, probe = list(range(60, 84)), inputs["input_ids"][0].tolist()
        states = self.capture(build_pack([Sample(other, []), Sample(probe, [(1, len(probe))])], without_tokens(inputs)))
        own = self.model(**self.on_device(inputs), use_cache=False).logits[0, 1:-1].float()
        tolerance = 1e-3 if self.model.dtype == torch.float32 else 0.1
        return bool((self.ends.output_head(states.final) - own).norm() <= tolerance * own.norm())


def _stages(decoder: PreTrainedModel) -> list[nn.Module]:
    """The module that aux id k enters: decoder layer k, and after the last one the final norm."""
    layers, children = decoder_layers(decoder), list(decoder.children())
    norms = [module for module in children[children.index(layers) :] if type(module).__name__.endswith("Norm")]
    if not norms:
        raise UserError(f"Cannot find the final norm of {type(decoder).__name__}.")
    return [*layers, norms[0]]
