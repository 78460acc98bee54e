"""The verifier's layers: finding them, and sharding the decoder's with FSDP2."""

from typing import Any
from unittest.mock import patch

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from draftsmith.errors import UserError


def decoder_layers(decoder: PreTrainedModel) -> nn.ModuleList:
    for module in decoder.children():
        if isinstance(module, nn.ModuleList) and len(module) == decoder.config.num_hidden_layers:
            return module
    raise UserError(f"Cannot find the decoder layers of {type(decoder).__name__}.")


def tower_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The vision tower's layers, or none if the model has no tower that transformers can name."""
    tower = model.get_encoder(modality="image")
    lists = [] if tower is model else [module for module in tower.modules() if isinstance(module, nn.ModuleList)]
    return list(max(lists, key=len, default=[]))


def sharded_class(skeleton: PreTrainedModel, mesh: DeviceMesh) -> Any:
    """The model's class, with its layers sharded while they are still empty.

    `from_pretrained` reads only the local slice of a sharded weight, so no rank ever holds the whole model.
    The vision tower stays whole: only the ranks that have images run it.
    """
    from torch.distributed.fsdp import fully_shard

    plain: Any = type(skeleton)

    def construct(model: PreTrainedModel, *arguments: Any, **keywords: Any) -> None:
        plain.__init__(model, *arguments, **keywords)
        decoder = model.requires_grad_(False).get_decoder()
        layers = decoder_layers(decoder)
        for layer in layers:
            fully_shard(layer, mesh=mesh, reshard_after_forward=True)
        # As their root, the decoder has the next layer gathered while one computes. It shards nothing of its own.
        fully_shard(decoder, mesh=mesh, ignored_params=set(decoder.parameters()) - set(layers.parameters()))

    def load(cls: Any, *arguments: Any, **keywords: Any) -> Any:
        # This reserves the GPU's memory ahead of loading, and would count every sharded weight as a whole one.
        with patch("transformers.modeling_utils.caching_allocator_warmup"):
            return plain.from_pretrained.__func__(cls, *arguments, **keywords)

    members = {"__init__": construct, "from_pretrained": classmethod(load)}
    # transformers looks up how to convert a checkpoint by these two names.
    return type(plain.__name__, (plain,), members | {"__module__": plain.__module__})
