"""Mistakes that a vision-language trainer can make silently, to show that a comparison would notice them."""

from dataclasses import replace

import torch

from draftsmith.heads.eagle3.model import Eagle3Head
from draftsmith.verifier.hooks import Verifier
from tests.support.foreign import edit_tensors
from tests.support.verifiers import ID


def miss_deepstack(patch):
    """Take the first aux state where it leaves layer 1, before the features are added, as a forward hook would."""
    capture = Verifier.capture

    def early(self, pack):
        left = []
        with self.decoder.layers[1].register_forward_hook(lambda module, args, out: left.append(out[0].clone())):
            states = capture(self, pack)
        states.aux[:, : left[0].shape[1]] = left[0]
        return states

    patch.setattr(Verifier, "capture", early)


def use_temporal_positions(patch):
    """Give all rows of an image one position, as M-RoPE's temporal row does."""
    forward = Eagle3Head.forward

    def shifted(self, pack, *rest):
        in_image = [(ids == ID["<|image_pad|>"]).cumsum(0) for ids in pack.input_ids.split(pack.lengths)]
        return forward(self, replace(pack, positions=pack.positions - torch.cat(in_image)), *rest)

    patch.setattr(Eagle3Head, "forward", shifted)


def make_attentive(head_folder):
    """A briefly trained head hardly uses its attention. This makes each draft hang on a few earlier rows."""

    def change(tensors):
        generator = torch.Generator().manual_seed(0)
        for name, size in (("q", 3), ("k", 3), ("v", 1), ("o", 2)):
            weight = tensors[f"layers.0.self_attn.{name}_proj.weight"]
            weight.copy_(torch.randn(weight.shape, generator=generator) * size / weight.shape[1] ** 0.5)

    return edit_tensors(head_folder, change)
