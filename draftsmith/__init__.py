"""Train draft heads for speculative decoding. The names in `__all__` are public; all else is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = [
    "Recipe",
    "UserError",
    "check",
    "compare",
    "evaluate",
    "export",
    "load_head",
    "load_recipe",
    "probe",
    "push",
    "regenerate",
    "sweep",
    "train",
]
_HOMES = {
    "Recipe": "draftsmith.recipe.schema",
    "UserError": "draftsmith.errors",
    "check": "draftsmith.scoring.check",
    "compare": "draftsmith.training.compare",
    "evaluate": "draftsmith.evaluation.run",
    "export": "draftsmith.formats.convert",
    "load_head": "draftsmith.formats.convert",
    "load_recipe": "draftsmith.recipe.loading",
    "probe": "draftsmith.training.probe",
    "push": "draftsmith.formats.hub",
    "regenerate": "draftsmith.regeneration.run",
    "sweep": "draftsmith.training.sweep",
    "train": "draftsmith.training.run",
}

if TYPE_CHECKING:
    from draftsmith.errors import UserError
    from draftsmith.evaluation.run import evaluate
    from draftsmith.formats.convert import export, load_head
    from draftsmith.formats.hub import push
    from draftsmith.recipe.loading import load_recipe
    from draftsmith.recipe.schema import Recipe
    from draftsmith.regeneration.run import regenerate
    from draftsmith.scoring.check import check
    from draftsmith.training.compare import compare
    from draftsmith.training.probe import probe
    from draftsmith.training.run import train
    from draftsmith.training.sweep import sweep
else:

    def __getattr__(name: str) -> Any:
        # Loaded on first use, so that `--help` and a mistyped recipe do not wait for torch.
        if name not in _HOMES:
            raise AttributeError(f"module 'draftsmith' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted([*__all__, *(name for name in globals() if name.startswith("__"))])
