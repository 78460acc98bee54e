"""A run's checkpoints, and the identity that tells whether a later start is the same run.

A checkpoint is a head's folder in float32, with the optimizer's state and the run's progress beside it. It holds only
safetensors and JSON, and is the same under DDP and DeepSpeed and at any world size.
"""

import json
from dataclasses import asdict, dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from draftsmith.data.corpus import Corpus
from draftsmith.errors import UserError, first_line
from draftsmith.files import content_digest, digest, flush_to_disk, read_json, write_json, write_tensors
from draftsmith.formats.check import require_importable
from draftsmith.formats.folder import Record, Scores
from draftsmith.formats.tensors import read_tensors
from draftsmith.heads.kinds import Spec
from draftsmith.progress import Say
from draftsmith.recipe.loading import setting_names
from draftsmith.recipe.schema import Recipe
from draftsmith.training.initial import InitialHead

FORMAT_VERSION = 1
STATE, WEIGHTS, OPTIMIZER = "checkpoint.json", "model.safetensors", "optimizer.safetensors"
# These settings do not change what is learned, or `run_identity` compares their effect in their place.
NOT_COMPARED = (
    *("output_dir", "head.", "tracking.", "push.", "validation.every"),
    *("verifier.name", "verifier.revision", "verifier.shard", "verifier.compile", "verifier.trust_remote_code"),
    *("data.train", "data.validation", "data.image_root", "data.max_bad_share", "data.workers", "data.seed"),
    *("data.allowed_media_domains", "engine."),
    *("train.save_", "train.keep_checkpoints", "train.state", "train.max_hours", "train.optimizer", "train.compile"),
)
DERIVED_SHAPE = ("num_heads", "num_kv_heads", "head_dim", "intermediate_size", "rope")
FORMAT_1_OPTIMIZER = {"weight_decay": 0.0, "muon_momentum": 0.95}
CONTENT = "the content of "
OWN_ANSWERS = "the names of the verifier's own answers in the cache"
READS_AS_FORMAT_1 = "whether the data is read as in format 1"
PLANS_AS_FORMAT_1 = "whether the packs and a warm start are planned as in format 1"


class Damaged(UserError):
    """A checkpoint is not as it was written."""


class Progress(BaseModel):
    """How far a run has got. It needs no random state, because everything follows from the seed and the step."""

    step: int = 0
    position: float = 0.0  # on the learning-rate schedule; ahead of `step` if train.max_hours is short
    seconds: float = 0.0
    ended: bool = False
    skipped: list[int] = []  # the steps whose loss was not finite
    best: Record | None = None  # the record of the best head so far
    tracker_run: str | None = None  # the id under which a resumed run goes on in Weights & Biases

    def is_beaten_by(self, scores: Scores) -> bool:
        """Acceptance can peak while the loss still falls, so the last head need not be the one to serve."""
        to_beat = self.best.validation.acceptance_length if self.best and self.best.validation else 0
        return scores.validation is not None and scores.validation.acceptance_length >= to_beat


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    def read_state(self) -> tuple[dict[str, Any], Progress]:
        """The run's identity, and how far it had got."""
        try:
            state = read_json(self.folder / STATE)
            if state["format_version"] > FORMAT_VERSION:
                raise UserError(f"{self.folder} was written by a newer draftsmith. Upgrade to resume it.")
            return state["identity"], Progress.model_validate(state["progress"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise self._damaged(error) from None

    def verify(self) -> None:
        """Raise `Damaged` unless it is whole. Older checkpoints have no digests, so there only a cut shows."""
        self.read_state()
        digests = read_json(self.folder / STATE).get("digests", {})
        if problem := next(filter(None, (damage_to(self.folder / n, digests) for n in (WEIGHTS, OPTIMIZER))), None):
            raise Damaged(f"{self.folder} is damaged: {problem}")

    def read_head(self, spec: Spec) -> dict[str, Tensor]:
        tensors, findings = read_tensors(spec, self._read(WEIGHTS))
        require_importable(findings)
        return tensors

    def read_optimizer(self) -> dict[str, Tensor]:
        return self._read(OPTIMIZER)

    def write(self, identity: dict[str, Any], progress: Progress, optimizer: dict[str, Tensor]) -> None:
        """Add these to the head's files, and wait until all of the folder is on the disk."""
        state = {"identity": identity, "progress": progress.model_dump(mode="json", exclude_none=True)}
        write_tensors(self.folder / OPTIMIZER, optimizer)
        digests = {file.name: content_digest(file) for file in sorted(self.folder.glob("*.safetensors"))}
        write_json(self.folder / STATE, {"format_version": FORMAT_VERSION, "digests": digests} | state)
        flush_to_disk(*self.folder.iterdir(), self.folder)

    def _read(self, name: str) -> dict[str, Tensor]:
        try:
            return load_file(self.folder / name)
        except (OSError, SafetensorError) as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> Damaged:
        return Damaged(f"{self.folder} is damaged: {first_line(error)}")


def damage_to(file: Path, digests: dict[str, str]) -> str | None:
    """What is wrong with a file of tensors, if anything. `digests` may hold its digest, under its name."""
    try:
        with safe_open(file, "pt"):
            is_changed = file.name in digests and digests[file.name] != content_digest(file)
    except (OSError, SafetensorError) as error:
        return f"{file.name}: {first_line(error)}"
    return f"{file.name} is not as it was written" if is_changed else None


def run_identity(
    recipe: Recipe, *, initial: InitialHead, corpus: Corpus, weights_digest: str, optimizer: str
) -> dict[str, Any]:
    """All that decides what a run learns. The data, the verifier and a template count by content, not by path.

    A cause is listed before its effects, because an error names the first difference. Checkpoints store these names
    and values, so neither may ever change: a renamed entry would no longer be compared.
    """
    warm = initial.tensors
    identity: dict[str, Any] = {"head.kind": initial.spec.kind, "verifier.states": recipe.verifier.states}
    identity[CONTENT + "the verifier's weights"] = weights_digest
    identity |= {f"the head's {name}": value for name, value in asdict(initial.spec).items()}
    # A Markov head that the run has added is computed, so its last bits can differ from machine to machine.
    given = warm and [warm[name].flatten()[:256].tolist() for name in sorted(warm) if "markov_w1" not in name]
    identity[CONTENT + "head.init_from"] = given and digest(given)
    identity["head.start_copying"] = recipe.head.start_copying and not warm
    identity |= {name: attrgetter(name)(recipe) for name in setting_names() if not name.startswith(NOT_COMPARED)}
    identity |= {"data.seed": recipe.data_seed, "train.optimizer": optimizer}
    del identity["data.chat_template"]
    identity[CONTENT + "data.chat_template"] = digest(corpus.template.custom)
    identity["the weights of data.train's sources"] = [source.weight for source in recipe.data.train]
    identity["the number of data.validation's sources"] = len(recipe.data.validation or [])
    identity[OWN_ANSWERS] = [source.answers and source.answers.file.parent.name for source in corpus.sources]
    if any(identity[OWN_ANSWERS]):
        identity |= {f"engine.{name}": getattr(recipe.engine, name) for name in ("max_tokens", "temperature")}
        identity["the `regenerate` of data.train's sources"] = [source.regenerate for source in recipe.data.train]
    identity[READS_AS_FORMAT_1] = corpus.sources[0].as_in_format_1
    identity[PLANS_AS_FORMAT_1] = initial.as_in_format_1
    for number in range(len(corpus.sources)):
        identity[f"{CONTENT}data source {number + 1}"] = digest(corpus.contents[corpus.samples_of(number)].tolist())
    return json.loads(json.dumps(identity))


def reads_as_format_1(earlier: dict[str, Any]) -> bool:
    """Later releases can use more of the same files. A run that has begun keeps the rows and the split that it has."""
    return bool(earlier) and earlier.get(READS_AS_FORMAT_1, True)


def plans_as_format_1(earlier: dict[str, Any]) -> bool:
    """A run that has begun keeps the order of its packs, and a warm start its vocabulary and its default rate."""
    return bool(earlier) and earlier.get(PLANS_AS_FORMAT_1, True)


def with_format_1_optimizer(recipe: Recipe, say: Say) -> Recipe:
    """A bundled recipe may have gained these settings since the run began. The run keeps the values that it had."""
    for name, value in FORMAT_1_OPTIMIZER.items():
        if getattr(recipe.train, name) != value:
            say(f"This run began before train.{name} was a setting, so it keeps the value {value}.")
    return recipe.model_copy(update={"train": recipe.train.model_copy(update=FORMAT_1_OPTIMIZER)})


def with_earlier_shape(initial: InitialHead, earlier: dict[str, Any], weights_digest: str) -> InitialHead:
    """A later release may derive another shape from the same verifier. A run that has begun keeps the one it has."""
    is_warm = initial.tensors or earlier.get(CONTENT + "head.init_from")
    if is_warm or earlier.get(CONTENT + "the verifier's weights") != weights_digest:
        return initial
    shape = {name: earlier[f"the head's {name}"] for name in DERIVED_SHAPE}
    return replace(initial, spec=replace(initial.spec, **shape))


def lockstep_settings(recipe: Recipe) -> dict[str, Any]:
    """Settings that may change at a resume, but that decide when the ranks of one job wait for each other."""
    names = (
        *("validation.every", "verifier.shard", "verifier.compile"),
        *("engine.urls", "train.save_every", "train.save_minutes", "train.max_hours"),
    )
    given = {"whether train.states_dir is set": bool(recipe.train.states_dir), "push.repo_id": recipe.push.repo_id}
    return {name: attrgetter(name)(recipe) for name in names} | given


def difference(earlier: dict[str, Any], now: dict[str, Any]) -> str | None:
    """The first entry that differs. An entry that only one side has is from another release, and is ignored."""
    for name, value in ({"head.kind": "eagle3"} | earlier).items():  # format 1 had no other kind
        if now.get(name, value) != value:
            values = f"was {json.dumps(value)}, and is now {json.dumps(now[name])}"
            return f"{name} {'differs' if name.startswith(CONTENT) else values}"
    return None
