"""The frozen verifier, with pre-hooks on the layers whose inputs the head reads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from draftsmith.data.packs import Pack, build_pack, without_tokens
from draftsmith.data.sample import Sample
from draftsmith.devices import VERIFIER_TOO_LARGE, out_of_memory
from draftsmith.errors import UserError
from draftsmith.fast_paths import FastPath, compiled, rounding_tolerance
from draftsmith.verifier import flash
from draftsmith.verifier.layers import decoder_layers, tower_layers
from draftsmith.verifier.packing import can_pack, forward_replaced, packed_decoder, packed_tower, takes_bounds
from draftsmith.verifier.teacher import Ends, OutputHead, States

# The conversations on which the fast paths are proven. The compiler tunes its kernels for the first pack that it sees,
# and a few hundred rows get the kernels that a full pack would. They also span several of the flash kernel's blocks.
PROOF_LENGTHS = (150, 371)


class Verifier:
    @out_of_memory("loading the verifier", VERIFIER_TOO_LARGE)
    def __init__(
        self,
        model: PreTrainedModel,
        aux_layers: Sequence[int],
        most: Callable[[int], int] | None = None,
        compile: bool = False,
    ) -> None:
        """Ranks that share a sharded model must all make the same passes. `most` gives the largest of their numbers."""
        self.model, self.most = model, most
        self.decoder = model.get_decoder()
        self.ends = Ends(model.get_input_embeddings().weight, OutputHead.of(model))
        self.image_token_id = getattr(model.config, "image_token_id", None)
        stages = _stages(self.decoder)
        self._hooked = [stages[layer] for layer in aux_layers]
        self._tower_layers = tower_layers(model)

        # Each of these stays off until it has given the plain path's results.
        self.compiled_decoder = FastPath("compiling the verifier")
        self.compiled_tower = FastPath("compiling the vision tower")
        self.packed_tower = FastPath("packing the pictures")
        self._compile, self._compiled_layers = compile, dict[nn.Module, Callable]()
        self._summarise_chunk = self.ends.output_head.summarise_chunk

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
        self._prove_text_paths()

    @property
    def fast_paths(self) -> list[FastPath]:
        return [self.compiled_decoder, self.packed_tower, self.compiled_tower]

    @out_of_memory("loading the verifier", VERIFIER_TOO_LARGE)
    def check_vision(self, example: Callable[[int], dict[str, torch.Tensor]]) -> None:
        """Some families attend or count positions around an image in their own way, which a pack would lose.

        `example(n)` is what the processor makes of a short text with n pictures.
        """
        if not (self.packs and self._matches_own_logits(example(1))):
            raise UserError(
                f"draftsmith cannot capture {type(self.model).__name__} exactly on images. Train it on text."
            )
        self._prove_vision_paths(example(2))

    @torch.no_grad()
    def capture(self, pack: Pack) -> States:
        if self.packs:
            with self._layers_for(pack):
                aux, final = self._run(pack.input_ids, self._positions(pack), pack.pixel_inputs)
        else:
            count = len(pack.lengths)
            for _ in range(count, self.most(count) if self.most else count):
                self._run(pack.input_ids[:1], None, {})
            runs = [self._run(input_ids, None, {}) for input_ids in pack.input_ids.split(list(pack.lengths))]
            aux, final = (torch.cat(parts) for parts in zip(*runs, strict=True))
        final = final[pack.chain_rows.to(final.device, non_blocking=True) + 1]
        return States(aux, final, *self.ends.output_head.summarise(final, self._summarise_chunk))

    @contextmanager
    def _layers_for(self, pack: Pack) -> Iterator[None]:
        """Only while a pack is captured: the verifier writes its answers with transformers' own layers."""
        with ExitStack() as stack:
            for layer, forward in self._compiled_layers.items():
                stack.enter_context(forward_replaced(layer, forward))
            bounds = pack.bounds.rows.to(self.model.device, non_blocking=True)
            stack.enter_context(packed_decoder(self.decoder, pack.lengths, bounds))
            if self.packed_tower.on:
                stack.enter_context(packed_tower(self.model.get_encoder(modality="image"), self._tower_layers))
            yield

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
        # A fault of a fast path must not be blamed on the family, so those are proven afterwards.
        with flash.KERNEL.paused(), self.compiled_decoder.paused():
            states = self.capture(_behind_another(inputs, 24))
        own = self.model(**self.on_device(inputs), use_cache=False).logits[0, 1:-1].float()
        tolerance = rounding_tolerance(self.model.dtype)
        return bool((self.ends.output_head(states.final) - own).norm() <= tolerance * own.norm())

    def _prove_text_paths(self) -> None:
        if not self.packs:
            if self._compile:
                self.compiled_decoder.give_up(f"{type(self.model).__name__} runs one conversation at a time")
            return
        other, own = PROOF_LENGTHS
        pack = _behind_another({"input_ids": 40 + torch.arange(own)[None] % 47}, other)
        if flash.runs_on(self.model.device, self.model.dtype):
            self._prove(flash.KERNEL, pack)
        if self._compile:
            for layer in decoder_layers(self.decoder):
                self._compiled_layers[layer] = compiled(layer.forward, self.compiled_decoder, row_dim=1)
            self._summarise_chunk = compiled(self._summarise_chunk, self.compiled_decoder)
            self._prove(self.compiled_decoder, pack)

    def _prove_vision_paths(self, inputs: dict[str, torch.Tensor]) -> None:
        pack = _behind_another(inputs, PROOF_LENGTHS[0])
        if self._compile:
            self._prove(self.compiled_decoder, pack)  # again, now with the positions and features of pictures
        needs_packing = any(map(takes_bounds, self._tower_layers))
        if needs_packing:
            self._prove(self.packed_tower, pack)
        if self._compile and self._tower_layers:
            if needs_packing and not self.packed_tower.on:
                self.compiled_tower.give_up("its pictures are not packed")
            for layer in self._tower_layers:
                self._compiled_layers[layer] = compiled(layer.forward, self.compiled_tower)
            self._prove(self.compiled_tower, pack)

    @torch.no_grad()
    def _prove(self, path: FastPath, pack: Pack) -> None:
        def capture() -> dict[str, torch.Tensor]:
            states = self.capture(pack)
            logits = self.ends.output_head(states.final)
            # Both are 1 in every row if the summary is that of these logits.
            top = (logits.gather(1, states.argmax[:, None])[:, 0] - logits.amax(-1)).exp()
            total = (logits.logsumexp(-1) - states.logsumexp).exp()
            return {"the logits": logits, "the aux states": states.aux, "the argmax": top, "the log-sum-exp": total}

        path.prove(capture, rounding_tolerance(self.model.dtype))


def _behind_another(inputs: dict[str, torch.Tensor], other_length: int) -> Pack:
    """A pack in which a conversation without an answer is followed by `inputs`, which is all answer."""
    other, own = [60 + row % 24 for row in range(other_length)], inputs["input_ids"][0].tolist()
    return build_pack([Sample(other, []), Sample(own, [(1, len(own))])], without_tokens(inputs))


def _stages(decoder: PreTrainedModel) -> list[nn.Module]:
    """The module that aux id k enters: decoder layer k, and after the last one the final norm."""
    layers, children = decoder_layers(decoder), list(decoder.children())
    norms = [module for module in children[children.index(layers) :] if type(module).__name__.endswith("Norm")]
    if not norms:
        raise UserError(f"Cannot find the final norm of {type(decoder).__name__}.")
    return [*layers, norms[0]]
