"""Runs of format 1, as today's. No other module knows that there was an older format.

Only a run's identity differs: heads, answers, stored states and reports of format 1 are read as they are. The upgrade
happens in memory, and the run's next checkpoint is the first in today's format, so a kill cannot leave half of one.

Format 1 had two writers. The earlier one read fewer kinds of rows, and kept its tokens in other files.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from draftsmith.data.corpus import Corpus
from draftsmith.data.split import draw_held_out, hold_out
from draftsmith.errors import UserError
from draftsmith.files import FORMAT_VERSION, cache_folder, digest, require_known_format
from draftsmith.recipe.loading import SOURCE_LISTS, load_recipe, setting_names, setting_values
from draftsmith.recipe.schema import OF_EAGLE3, Recipe
from draftsmith.runs.identity import CONTENT, Identity, another_run, source_digests

EARLIER_READER, LATER_READER = 2, 5
# What the earlier writer did, before these were settings.
UNSTATED = {
    "head.kind": "eagle3",
    "verifier.states": "hooks",
    "verifier.media_io_kwargs": {},
    "verifier.outer_video_markers": True,
    "train.weight_decay": 0.0,
    "train.muon_momentum": 0.95,
}
LEAST_SHARE_FOUND_AGAIN = 0.9
BUNDLED_SOURCES = ("bundled:", "HuggingFaceH4/")
SOURCE_DIGEST = f"{CONTENT}data source "
Columns = dict[str, np.ndarray]  # of a source's usable samples


def read_identity(stored: dict[str, Any], file: Path, run_folder: Path) -> Identity:
    """`stored` is the content of `file`, which is a run.json or a checkpoint.json."""
    require_known_format(stored, file)
    if stored.get("format_version") == FORMAT_VERSION:
        return Identity.model_validate(stored["identity"])
    old = UNSTATED | stored["identity"]
    head = {name.removeprefix("the head's "): old[name] for name in old if name.startswith("the head's ")}
    head["kind"] = old["head.kind"]
    derived = {"head.draft_vocab_size": head["draft_vocab_size"]}
    settings = {name: old[name] for name in setting_names() if name in old} | _head_settings(head) | derived
    reader = EARLIER_READER if old.get("whether the data is read as in format 1", True) else LATER_READER
    # Format 1 did not store the value that these settings had in effect, so they are not compared.
    if settings["validation.temperature"] is None:
        del settings["validation.temperature"]
    if old[f"{CONTENT}head.init_from"]:
        settings.pop("head.start_copying", None)
        if reader == EARLIER_READER:
            del settings["head.draft_vocab_size"]
    settings |= _sources(run_folder)

    # Format 1 did not note which settings were defaults. These are the ones that tell one run from another.
    chosen = [name for name in ("head.kind", "train.max_steps", "data.validation") if settings.get(name)]
    if not all(source["path"].startswith(BUNDLED_SOURCES) for source in settings.get("data.train", [])):
        chosen.append("data.train")
    sources = [value for name, value in old.items() if name.startswith(SOURCE_DIGEST)]
    contents = {name: value for name, value in old.items() if name.startswith(CONTENT) or name.endswith("'s sources")}
    return Format1Identity(
        settings=settings,
        chosen=chosen,
        bundled_name=None,
        derived=derived,
        head=head,
        contents={name: value for name, value in contents.items() if not name.startswith(SOURCE_DIGEST)},
        files=None,
        sources=sources,
        reader=reader,
        answers=old.get("the names of the verifier's own answers in the cache", [None] * len(sources)),
        held_out=[],
    )


def _head_settings(head: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept the head's shape, and not the settings that gave it."""
    settings = {"aux_layers": head["aux_layers"]}
    if head["kind"] == "eagle3":
        settings |= {flag: head[flag] for flag in OF_EAGLE3 if flag in head}
    else:
        settings |= {"layers": len(head["windows"]), "block_size": head["block_size"]}
    return {f"head.{name}": value for name, value in settings.items()}


def _sources(run_folder: Path) -> dict[str, Any]:
    with suppress(UserError):
        values = setting_values(load_recipe(run_folder / "recipe.yaml"))
        return {name: values[name] for name in SOURCE_LISTS}
    return {}


class Format1Identity(Identity):
    def held_out_in(self, corpus: Corpus, recipe: Recipe) -> np.ndarray | None:
        """Format 1 did not store its validation prompts, so they are drawn again from the samples that it had."""
        if self.reader == LATER_READER:
            return hold_out(corpus, recipe).held_out if self.sources == source_digests(corpus) else None
        tables = []
        for number, (then, now) in enumerate(zip(self.sources, source_digests(corpus), strict=False)):
            own = corpus.samples_of(number)
            today = {"row": corpus.rows[own], "opening": corpus.openings[own], "content": corpus.contents[own]}
            if (table := today if then == now else _in_the_earlier_cache(then)) is None:
                return None
            # A newer reader finds more rows, and may correct a few. It does not lose many.
            if np.isin(table["opening"], today["opening"]).mean() < LEAST_SHARE_FOUND_AGAIN:
                raise another_run(recipe.output_dir, f"{SOURCE_DIGEST}{number + 1} differs")
            tables.append(table)
        return _found_again(tables, corpus, recipe)


def _in_the_earlier_cache(source_digest: str) -> Columns | None:
    for stamp in cache_folder().glob("*/*/images.txt"):
        with suppress(OSError, pa.ArrowException):
            parts = [pa.ipc.open_stream(pa.memory_map(str(file))) for file in sorted(stamp.parent.glob("*.arrow"))]
            table = pa.concat_tables([part.read_all() for part in parts])
            usable = table["length"].to_numpy() > 0
            columns = {name: table[name].to_numpy()[usable] for name in ("row", "opening", "content")}
            if digest(columns["content"].tolist()) == source_digest:
                return columns
    return None


def _found_again(tables: list[Columns], corpus: Corpus, recipe: Recipe) -> np.ndarray | None:
    """The earlier writer's draw from its `tables`, as samples of today's corpus."""
    source_of = np.repeat(np.arange(len(tables)), [len(table["row"]) for table in tables])
    rows, openings, contents = (np.concatenate([t[name] for t in tables]) for name in ("row", "opening", "content"))
    begins_a_row = (np.diff(rows, prepend=-1) != 0) | (np.diff(source_of, prepend=-1) != 0)
    is_candidate = begins_a_row & ((source_of >= len(recipe.data.train)) == bool(recipe.data.validation))
    candidates = [np.flatnonzero(is_candidate & (source_of == number)) for number in range(len(tables))]

    found = set()
    for sample in draw_held_out(candidates, openings, recipe, np.random.default_rng(recipe.data_seed)):
        today = corpus.samples_of(int(source_of[sample]))
        same = today[corpus.contents[today] == contents[sample]]
        alike = today[corpus.openings[today] == openings[sample]]
        found.update([*same, *alike][:1])
    return np.sort(list(found)) if found else None
