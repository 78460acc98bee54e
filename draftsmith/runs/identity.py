"""All that decides what a run learns. It tells whether a later start is the same run, and holds its defaults."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel
from transformers import PreTrainedConfig

from draftsmith.data.cache import READER_VERSION
from draftsmith.data.corpus import Corpus
from draftsmith.data.split import NO_PROMPTS
from draftsmith.data.trees import TreeLimit
from draftsmith.errors import UserError
from draftsmith.files import digest
from draftsmith.progress import Log
from draftsmith.recipe.loading import SOURCE_LISTS, chosen_settings, setting_values, with_settings
from draftsmith.recipe.schema import Recipe

# The prefixes of the settings that may change when a run resumes. They do not affect what it learns, or they only
# locate something whose content is compared instead.
FREE_SETTINGS = (
    "output_dir",
    "head.init_from",
    "tracking.",
    "push.",
    "validation.every",
    "verifier.name",
    "verifier.revision",
    "verifier.shard",
    "verifier.compile",
    "verifier.trust_remote_code",
    "data.chat_template",
    "data.image_root",
    "data.max_bad_share",
    "data.workers",
    "data.allowed_media_domains",
    "engine.urls",
    "engine.vllm",
    "engine.args",
    "engine.retry_seconds",
    "train.save_",
    "train.keep_checkpoints",
    "train.state",
    "train.max_hours",
    "train.compile",
)
CONTENT = "the content of "  # begins the name of an entry that is a digest, whose value no message shows
WEIGHTS_DIGEST = f"{CONTENT}the verifier's weights"
REPLACED_ANSWERS = "which of data.train's sources have `regenerate: true`"
# These are in a run's folder.
ANSWERS = "answers"
TRAINED_PROMPTS = "trained-prompts.npy"


class Constants(BaseModel):
    """Values that matter too little to be settings. A run records them, and so keeps its own if they change."""

    muon_momentum: float = 0.95
    step_decay: float = 0.8  # the loss of draft j, counted from 0, has the weight step_decay ** j


class Identity(BaseModel):
    settings: dict[str, Any]  # by their dotted names, as the recipe had them
    chosen: list[str]  # the settings that the user gave. The others were defaults.
    bundled_name: str | None  # the bundled recipe that gave some of those defaults
    derived: dict[str, Any]  # what was made of settings such as null and `auto`
    constants: Constants
    head: dict[str, Any]  # its whole shape
    contents: dict[str, Any]  # digests of the verifier, the template and a warm start, and how the sources are mixed
    files: list[str] | None  # a digest of each source's files
    sources: list[str]  # a digest of each source's samples
    reader: int  # the `READER_VERSION` that made those samples
    answers: list[str | None]  # for each source, the name of the verifier's own answers
    now: str | None = None  # the time that the chat template prints, if it prints one
    held_out: list[tuple[int, int]]  # the source and the hash of each validation prompt
    held_out_contents: list[int] = []  # the hashes of those prompts with their given answers
    tree_limit: TreeLimit
    ignores_unread_keys: bool = False  # whether it accepts rows with keys that the reader does not use

    def with_its_defaults(self, recipe: Recipe, log: Log) -> Recipe:
        """The recipe with this run's values wherever the user left a default, which may since have changed."""
        if self.bundled_name and recipe.bundled_name not in (None, self.bundled_name):
            return recipe  # a user who names another bundled recipe has chosen its values
        chosen = {*self.chosen, *chosen_settings(recipe)}
        today = setting_values(recipe)
        kept = {name: value for name, value in self.settings.items() if name not in chosen and today[name] != value}
        with suppress(UserError):  # if they do not fit what the user has chosen now, this is another run
            recipe = with_settings(recipe, kept)
            worth_telling = [name for name in kept if today[name] not in (None, "auto")]
            if worth_telling:
                values = ", ".join(f"{name}={json.dumps(kept[name])}" for name in worth_telling)
                log(f"This run goes on with the settings that it began with: {values}")
        return recipe

    def changed_setting(self, recipe: Recipe, derived: Mapping[str, Any]) -> str | None:
        """Describe the first setting in which `recipe` differs from this run. `derived` has what follows from `recipe`.

        It is no change to spell out a value that the run derived, or to leave open one that would be derived again.
        """
        today = setting_values(recipe)
        has_own_answers = any(self.answers)
        for name, value in self.settings.items():
            if name in SOURCE_LISTS:
                continue
            if name.startswith("engine.") and not has_own_answers:
                continue
            in_effect = self.derived.get(name, value)
            derived_today = derived.get(name, today[name])
            if today[name] != value and in_effect not in (today[name], derived_today):
                return _change(name, in_effect, today[name])
        return None

    def values_in_effect(self) -> dict[str, Any]:
        return {name: value for name, value in (self.settings | self.derived).items() if name not in SOURCE_LISTS}

    def difference(self, later: "Identity") -> str | None:
        """Describe the first difference, if any. Settings come before the samples, which a setting may have changed."""
        change = first_difference(self.contents, later.contents)
        if not change:
            change = first_difference(self.values_in_effect(), later.values_in_effect())
        if change:
            return change
        if self.reader != later.reader and self._reads_the_same_files(later):
            return None  # another version of the reader may make other samples of the same files
        for number, (earlier_digest, later_digest) in enumerate(zip(self.sources, later.sources, strict=True), start=1):
            if earlier_digest != later_digest:
                return f"{CONTENT}data source {number} differs"
        return None

    def reads_differently(self, corpus: Corpus) -> bool:
        return self.reader != READER_VERSION and self.sources != source_digests(corpus)

    def held_out_in(self, corpus: Corpus, recipe: Recipe) -> np.ndarray | None:
        """The run's own validation prompts among these requests, or None if none of them is there."""
        requests = corpus.requests
        held_out_prompts = [prompt for _, prompt in self.held_out]
        candidates = np.flatnonzero(np.isin(requests.prompts, held_out_prompts))
        # Several conversations can have one prompt, and several rows one request. Prefer a request that also has the
        # held-out answer, and then one that is no duplicate.
        has_another_answer = ~np.isin(requests.contents[candidates], self.held_out_contents)
        is_duplicate = ~corpus.is_distinct[candidates]
        best_first = candidates[np.lexsort((is_duplicate, has_another_answer))]

        found: dict[tuple[int, int], list[int]] = {}  # (source, prompt) -> request numbers
        for number in best_first.tolist():
            key = (int(requests.source_of[number]), int(requests.prompts[number]))
            found.setdefault(key, []).append(number)
        numbers = []
        for key in self.held_out:
            if found.get(key):
                numbers.append(found[key].pop(0))
        return np.sort(numbers) if numbers else None

    def answer_files(self, run_folder: Path) -> list[Path | None]:
        return [run_folder / ANSWERS / f"{name}.jsonl" if name else None for name in self.answers]

    def trained_prompts(self, run_folder: Path, corpus: Corpus) -> np.ndarray:
        """The hashes of the prompts that this run trained on. `corpus` is the data of a warm start from it."""
        with suppress(OSError, ValueError, EOFError):
            return np.load(run_folder / TRAINED_PROMPTS)
        return NO_PROMPTS

    def claim_states(self, recipe: Recipe, config: PreTrainedConfig, origin: dict[str, Any]) -> None:
        """Move the run's stored states to where `origin` looks for them. Only a run of an older format needs this."""

    def _reads_the_same_files(self, later: "Identity") -> bool:
        """Files count by their digests if those are known, and otherwise by their paths."""
        if self.files and self.files != later.files:
            return False
        earlier_sources = self._source_settings()
        later_sources = later._source_settings()
        if self.files:
            earlier_sources = [source | {"path": None} for source in earlier_sources]
            later_sources = [source | {"path": None} for source in later_sources]
        return earlier_sources == later_sources

    def _source_settings(self) -> list[dict[str, Any]]:
        return [source for name in SOURCE_LISTS for source in self.settings.get(name) or []]


def recorded_settings(recipe: Recipe) -> dict[str, Any]:
    """All settings but the free ones. data.chat_template_kwargs is kept, although it begins like a free one."""
    values = setting_values(recipe)
    return {name: values[name] for name in values if name.endswith("_kwargs") or not name.startswith(FREE_SETTINGS)}


def source_digests(corpus: Corpus) -> list[str]:
    return [digest(corpus.contents[corpus.samples_of(number)].tolist()) for number in range(len(corpus.sources))]


def first_difference(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> str | None:
    """Describe the first entry whose value has changed. An entry that only one side has is ignored."""
    for name, value in earlier.items():
        if later.get(name, value) != value:
            return _change(name, value, later[name])
    return None


def another_run(folder: object, change: str) -> UserError:
    return UserError(
        f"{folder} holds another run: {change}.\nTo resume it, go back to what it had. For a new run, "
        "pass another output_dir=, and head.init_from= to start from this one's head."
    )


def _change(name: str, earlier: Any, later: Any) -> str:
    if name.startswith(CONTENT):
        return f"{name} differs"
    return f"{name} was {json.dumps(earlier)}, and is now {json.dumps(later)}"
