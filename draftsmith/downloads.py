"""What a user is told when transformers, datasets or the Hub cannot give what was asked for."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from huggingface_hub.errors import HTTPError

from draftsmith.errors import UserError, first_line

# Xet's downloads raise RuntimeError, and a connection that fails raises an HTTPError that is no OSError.
UNLOADABLE = (OSError, ValueError, RuntimeError, ImportError, HTTPError)
OFFLINE_MEND = "If this machine cannot reach the Hub, fill its cache with `hf download`, and set HF_HUB_OFFLINE=1."


@contextmanager
def loading(what: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except UNLOADABLE as error:
        no_reply = isinstance(error, HTTPError) and not hasattr(error, "response")
        raise UserError(f"Cannot load {what}: {first_line(error)}" + f"\n{OFFLINE_MEND}" * no_reply) from None
