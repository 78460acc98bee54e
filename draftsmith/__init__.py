"""Train draft heads for speculative decoding. The names in `__all__` are public; all else is private."""

from importlib import import_module
from typing import Any

_HOMES = {
    "Recipe": "draftsmith.recipe.schema",
    "UserError": "draftsmith.errors",
    "check": "draftsmith.scoring.check",
    "evaluate": "draftsmith.evaluation.run",
    "export": "draftsmith.formats.convert",
    "load_head": "draftsmith.formats.convert",
    "load_recipe": "draftsmith.recipe.loading",
    "push": "draftsmith.formats.hub",
    "regenerate": "draftsmith.regeneration.run",
    "train": "draftsmith.training.run",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that `--help` and a mistyped recipe do not wait for torch.
    if name not in _HOMES:
        raise AttributeError(f"module 'draftsmith' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
