"""The frozen verifier, with pre-hooks on the layers whose inputs the head reads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from draftsmith.batch import flash
from draftsmith.batch.fast_paths import FastPath, compiled, rounding_tolerance
from draftsmith.batch.packs import Pack, Sample, build_pack, without_tokens
from draftsmith.batch.states import OutputHead, States, VerifierIO
from draftsmith.devices import VERIFIER_TOO_LARGE, out_of_memory
from draftsmith.errors import UserError
from draftsmith.verifier.loading import (
    decoder_layers,
    find_decoder,
    on_device,
    rounded_inputs,
    token_types,
    tower_layers,
    with_token_types,
)
from draftsmith.verifier.packing import (
    can_pack,
    can_pack_images,
    forward_replaced,
    packed_decoder,
    packed_tower,
    takes_bounds,
)

# The conversations on which the fast paths are proven. The compiler tunes its kernels for the first pack that it sees,
# and a few hundred rows get the kernels that a full pack would. They also span several of the flash kernel's blocks.
PROOF_LENGTHS = (150, 371)
# What decides M-RoPE's positions. Each has a row for every image (token type 1) or for every video (type 2).
GRID_INPUTS = {"image_grid_thw": 1, "video_grid_thw": 2, "second_per_grid_ts": 2}
MaxOverRanks = Callable[[int], int]  # an all-reduce max, so that ranks that share a model run equally many passes


def unshared(count: int) -> int:
    """The maximum over ranks, for a verifier that one rank has to itself."""
    return count


def hook_verifier(
    model: PreTrainedModel, aux_layers: Sequence[int], max_over_ranks: MaxOverRanks = unshared, compile: bool = False
) -> "Verifier":
    """A verifier that has been checked on text."""
    verifier = Verifier(model, aux_layers, max_over_ranks, compile)
    verifier.check_text()
    return verifier


class Verifier:
    def __init__(self, model: PreTrainedModel, aux_layers: Sequence[int], max_over_ranks: MaxOverRanks, compile: bool):
        self.model, self.decoder, self.max_over_ranks = model, find_decoder(model), max_over_ranks
        self.io = VerifierIO(model.get_input_embeddings().weight, output_head_of(model))
        self.can_pack = can_pack(self.decoder)  # if not, conversations run one at a time
        self.can_pack_images = can_pack_images(model.config)
        self._aux_layers, self._tower_layers = aux_layers, tower_layers(model)
        self._stages = _stages(self.decoder, aux_layers)

        # Each of these stays off until it has given the plain path's results.
        self.compiled_decoder = FastPath("compiling the verifier")
        self.packed_tower = FastPath("packing the pictures")
        self.compiled_tower = FastPath("compiling the vision tower")
        self.fast_paths = [self.compiled_decoder, self.packed_tower, self.compiled_tower]
        self._compile, self._compiled_layers = compile, dict[nn.Module, Callable]()
        self._summarise_chunk = self.io.output_head.summarise_chunk

    @out_of_memory("loading the verifier", VERIFIER_TOO_LARGE)
    def check_text(self) -> None:
        """Capture must give the model's own logits: in a pack, or failing that one conversation at a time."""
        text = {"input_ids": torch.arange(40, 52)[None]}
        if not self._matches_own_logits(text):
            self.can_pack = False
            if not self._matches_own_logits(text):
                raise UserError(
                    f"The teacher's logits differ from those of {type(self.model).__name__} itself, so a head would "
                    "learn the wrong thing.\nThis family changes its logits in a way that draftsmith does not know."
                )
        self._prove_text_paths()

    @out_of_memory("loading the verifier", VERIFIER_TOO_LARGE)
    def check_vision(self, example: Callable[[int], dict[str, torch.Tensor]]) -> None:
        """Some families attend or count positions around an image in their own way, which a pack would lose.

        `example(n)` is what the processor makes of a short text with n pictures.
        """
        if self.can_pack and self.can_pack_images and self._matches_own_logits(example(1), images=1):
            return self._prove_vision_paths(example(2))
        self.can_pack_images = False
        if not self._matches_own_logits(example(1), images=1):
            name = type(self.model).__name__
            raise UserError(f"draftsmith cannot capture {name} exactly on images. Train it on text.")

    @out_of_memory("loading the verifier", VERIFIER_TOO_LARGE)
    def check_video(self, example: dict[str, torch.Tensor]) -> None:
        """`example` is what the processor makes of a short text with a video. Call it after `check_vision`."""
        if not (self.can_pack and self.can_pack_images and self._matches_own_logits(example, images=1)):
            name = type(self.model).__name__
            raise UserError(f"draftsmith cannot capture {name} exactly on video. Train it on text and images.")

    @torch.no_grad()
    def capture(self, pack: Pack) -> States:
        at_once = self.can_pack and (self.can_pack_images or not pack.pixel_inputs)
        if not (self.can_pack and self.can_pack_images):
            passes = 1 if at_once else len(pack.lengths)
            for _ in range(passes, self.max_over_ranks(passes)):  # keep in step with ranks that have more
                self._run(pack.input_ids[:1], None, {})
        if at_once:
            with self._layers_for(pack):
                aux, final = self._run(pack.input_ids, self._positions(pack), pack.pixel_inputs)
        else:
            runs = [self._run(input_ids, None, pixels) for input_ids, pixels in _conversations(pack, self.model)]
            aux, final = (torch.cat(parts) for parts in zip(*runs, strict=True))
        final = final[pack.chain_rows.to(final.device, non_blocking=True) + 1]
        return States(aux, final, *self.io.output_head.summarise(final, self._summarise_chunk))

    @contextmanager
    def _layers_for(self, pack: Pack) -> Iterator[None]:
        """Pack and compile the layers, only while a pack is captured. Generation needs transformers' own layers."""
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
        table = self.io.embeddings
        aux = table.new_empty(len(input_ids), len(self._aux_layers), table.shape[1])

        # A pre-hook also sees what is added between two layers, such as Qwen3-VL's DeepStack features.
        def keep(slot: int, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
            state = (args[0] if args else kwargs["hidden_states"])[0]
            # DeepSeek V4 and GLM-5 have several residual streams [T, streams, H], of which vLLM takes the mean.
            aux[:, slot] = state.mean(1) if state.ndim == 3 else state

        inputs = {"input_ids": input_ids[None], **pixel_inputs}
        if positions is not None:
            inputs["position_ids"] = positions
        elif pixel_inputs:
            inputs = with_token_types(self.model, inputs)
        finals: list[torch.Tensor] = []
        with ExitStack() as hooks:
            for slot, layer in enumerate(self._aux_layers):
                module = self._stages[layer]
                hooks.enter_context(module.register_forward_pre_hook(partial(keep, slot), with_kwargs=True))
            hooks.enter_context(self.decoder.register_forward_hook(lambda *call: finals.append(call[-1][0][0])))
            # The base model stops before the output head. A family that has none makes the logits of one row.
            few_logits = {"logits_to_keep": 1} if self.model.base_model is self.model else {}
            self.model.base_model(**on_device(self.model, inputs), use_cache=False, **few_logits)
        return aux.flatten(1), finals[0]

    def _positions(self, pack: Pack) -> torch.Tensor:
        """The position ids [1, T], or under M-RoPE [3, 1, T]. They start again with every conversation."""
        base = self.model.base_model
        if not (pack.pixel_inputs and hasattr(base, "get_rope_index")):
            return pack.positions[None]
        # `get_rope_index` takes the grids in order, so each conversation gets those that are left.
        left = {name: pack.pixel_inputs[name] for name in GRID_INPUTS if name in pack.pixel_inputs}
        left, positions = rounded_inputs(self.model, left), []
        for input_ids in pack.input_ids[None].split(list(pack.lengths), dim=1):
            kinds = token_types(self.model, {"input_ids": input_ids} | left)
            positions.append(base.get_rope_index(input_ids, mm_token_type_ids=kinds, **left)[0])
            used = {}
            for kind, name in enumerate(("image_grid_thw", "video_grid_thw"), start=1):
                if name in left:
                    tokens = left[name].prod(-1) // self.model.config.vision_config.spatial_merge_size**2
                    used[kind] = int((tokens.cumsum(0) <= (kinds == kind).sum()).sum())
            left = {name: tensor[used[GRID_INPUTS[name]] :] for name, tensor in left.items()}
        return torch.cat(positions, dim=-1)

    @torch.no_grad()
    def _matches_own_logits(self, inputs: dict[str, torch.Tensor], images: int = 0) -> bool:
        """Whether a conversation, captured behind another, gives the logits that the model gives it alone."""
        # A fault of a fast path must not be blamed on the family, so those are proven afterwards.
        with flash.KERNEL.paused(), self.compiled_decoder.paused():
            try:
                states = self.capture(_behind_another(inputs, 24, images))
            except torch.OutOfMemoryError:
                raise
            except (TypeError, ValueError, LookupError, AttributeError, RuntimeError):
                if self.can_pack and (self.can_pack_images or not images):
                    return False  # this family's code does not take a pack
                raise
        own = self.model(**on_device(self.model, inputs), use_cache=False).logits[0, 1:-1].float()
        tolerance = 1e-3 if self.model.dtype == torch.float32 else 0.1
        return bool((self.io.output_head(states.final) - own).norm() <= tolerance * own.norm())

    def _prove_text_paths(self) -> None:
        if not self.can_pack:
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
        """Rounding errors grow with depth, so the lowest aux state can be held to a closer tolerance than the rest."""

        def lowest_state() -> dict[str, torch.Tensor]:
            return {"the lowest aux state": self.capture(pack).aux[:, : self.io.embeddings.shape[1]]}

        def all_states() -> dict[str, torch.Tensor]:
            states = self.capture(pack)
            logits = self.io.output_head(states.final)
            # Both are 1 in every row if the summary is that of these logits.
            top = (logits.gather(1, states.argmax[:, None])[:, 0] - logits.amax(-1)).exp()
            total = (logits.logsumexp(-1) - states.logsumexp).exp()
            return {"the logits": logits, "the aux states": states.aux, "the argmax": top, "the log-sum-exp": total}

        tower_depth = len(self._tower_layers) if pack.pixel_inputs else 0
        for compute, depth in (
            (all_states, len(decoder_layers(self.decoder)) + 1),
            (lowest_state, self._aux_layers[0]),
        ):
            path.prove(compute, rounding_tolerance(self.model.dtype, layers=tower_depth + depth))


def output_head_of(model: PreTrainedModel) -> OutputHead:
    config = model.config.get_text_config()
    layer = model.get_output_embeddings() or model.get_decoder().get_output_embeddings()
    factor = getattr(config, "logit_scale", None) or getattr(config, "output_multiplier", None) or 1.0
    scale = factor / (getattr(config, "logits_scaling", None) or 1.0)
    return OutputHead(layer.weight, layer.bias, scale, getattr(config, "final_logit_softcapping", None))


def _behind_another(inputs: dict[str, torch.Tensor], other_length: int, images: int = 0) -> Pack:
    """A pack in which a conversation without an answer is followed by `inputs`, which is all answer."""
    other, own = [60 + row % 24 for row in range(other_length)], inputs["input_ids"][0].tolist()
    return build_pack(
        [Sample(other, []), Sample(own, [(1, len(own))], ((0, len(own)),) * images)], without_tokens(inputs)
    )


def _conversations(pack: Pack, model: PreTrainedModel) -> Iterator[tuple[torch.Tensor, dict[str, torch.Tensor]]]:
    """Each conversation's tokens, with its share of the pack's pixel inputs.

    Such an input has a row for each image, or else for each tile or patch, of which each makes equally many tokens.
    """
    conversations, shares = pack.input_ids.split(list(pack.lengths)), {}
    for name, tensor in pack.pixel_inputs.items():
        counts = list(pack.media_counts)
        if len(tensor) != sum(counts):
            tokens = [int((input_ids == model.config.image_token_id).sum()) for input_ids in conversations]
            counts = [count * len(tensor) // sum(tokens) for count in tokens]
        shares[name] = tensor.split(counts)
    for number, input_ids in enumerate(conversations):
        yield input_ids, {name: parts[number] for name, parts in shares.items() if pack.media_counts[number]}


def _stages(decoder: PreTrainedModel, aux_layers: Sequence[int]) -> list[nn.Module]:
    """The module that aux id k enters: decoder layer k, and after the last one the final norm."""
    layers, norm = decoder_layers(decoder), final_norm(decoder)
    has_streams = getattr(decoder.config, "hc_mult", 1) > 1
    # With several residual streams, vLLM's ends are not the inputs of these modules.
    for layer in sorted({0, len(layers)} & {*aux_layers} if has_streams else {len(layers)} & {*aux_layers}):
        if has_streams or norm is None:
            raise UserError(f"Cannot capture id {layer} of {type(decoder).__name__}. Choose other head.aux_layers.")
    return [*layers] if norm is None else [*layers, norm]


def final_norm(decoder: PreTrainedModel) -> nn.Module | None:
    children = list(decoder.children())
    later = children[children.index(decoder_layers(decoder)) :]
    return next((module for module in later if type(module).__name__.endswith("Norm")), None)
