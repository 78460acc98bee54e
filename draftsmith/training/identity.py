"""What makes two starts the same run. Data, the verifier and a template count by their content, not their path."""

import json
from dataclasses import asdict
from functools import reduce
from typing import Any

from draftsmith.files import digest
from draftsmith.recipe.loading import setting_names
from draftsmith.recipe.schema import Recipe
from draftsmith.training.engine import choose_optimizer
from draftsmith.training.setup import Setup

# These do not change what is learned, or are counted below by what they lead to.
FREE = (
    *("output_dir", "head.", "tracking.", "push.", "validation.every"),
    *("verifier.name", "verifier.revision", "verifier.shard", "verifier.compile", "verifier.trust_remote_code"),
    *("data.train", "data.validation", "data.image_root", "data.max_bad_share", "data.workers", "data.seed"),
    *("train.save_", "train.keep_checkpoints", "train.state", "train.max_hours", "train.optimizer", "train.compile"),
)
CONTENT = "the content of "


def identity_of(setup: Setup) -> dict[str, Any]:
    """Causes come before their effects, because the first difference is the one that is named.

    Checkpoints store these names and values, so neither may change: a renamed one would no longer be compared.
    """
    recipe, corpus, warm = setup.recipe, setup.split.corpus, setup.start.tensors
    identity: dict[str, Any] = {CONTENT + "the verifier's weights": setup.weights_digest}
    identity |= {f"the head's {name}": value for name, value in asdict(setup.start.spec).items()}
    identity[CONTENT + "head.init_from"] = warm and digest(
        [warm[name].flatten()[:256].tolist() for name in sorted(warm)]
    )
    identity |= {
        name: reduce(getattr, name.split("."), recipe) for name in setting_names() if not name.startswith(FREE)
    }
    identity |= {"data.seed": recipe.data_seed, "train.optimizer": choose_optimizer(setup.ranks, recipe.train)}
    del identity["data.chat_template"]
    identity[CONTENT + "data.chat_template"] = digest(corpus.template.custom)
    identity["the weights of data.train's sources"] = [source.weight for source in recipe.data.train]
    identity["the number of data.validation's sources"] = len(recipe.data.validation or [])
    for number in range(len(corpus.sources)):
        samples = corpus.usable[corpus.source_of[corpus.usable] == number]
        identity[f"{CONTENT}data source {number + 1}"] = digest(corpus.contents[samples].tolist())
    return json.loads(json.dumps(identity))


def pacing_of(recipe: Recipe) -> dict[str, Any]:
    """Settings that may change at a resume, but that decide when the ranks of one job wait for each other."""
    names = (
        *("validation.every", "verifier.shard", "verifier.compile"),
        *("train.save_every", "train.save_minutes", "train.max_hours"),
    )
    given = {"whether train.states_dir is set": bool(recipe.train.states_dir), "push.repo_id": recipe.push.repo_id}
    return {name: reduce(getattr, name.split("."), recipe) for name in names} | given


def difference(earlier: dict[str, Any], now: dict[str, Any]) -> str | None:
    """A name that only one of them has comes from another version of draftsmith."""
    for name, value in earlier.items():
        if now.get(name, value) != value:
            values = f"was {json.dumps(value)}, and is now {json.dumps(now[name])}"
            return f"{name} {'differs' if name.startswith(CONTENT) else values}"
    return None
