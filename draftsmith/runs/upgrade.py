"""Upgrades runs and `regenerate` jobs of format 1 to today's.

Heads, stored states and reports of format 1 are read as they are. A run's upgrade happens in memory, and its next
checkpoint is the first in today's format, so a kill cannot leave half of one.

Format 1 named answers, and a server's states, by a few of the verifier's weights, and did not check its servers. They
may be another model's, so only the job that has used them keeps them, and they never enter the store of answers.

Format 1 had two writers. The earlier one read fewer kinds of rows, and kept its tokens in other files.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from transformers import PreTrainedConfig

from draftsmith.data.answers import answer_line
from draftsmith.data.corpus import Corpus
from draftsmith.data.media.locations import MediaAccess
from draftsmith.data.media.reading import hash64
from draftsmith.data.prompts import PromptRow
from draftsmith.data.read.rows import ROW_NUMBER, BadRow
from draftsmith.data.shapes.parsing import parse_conversation
from draftsmith.data.split import NO_PROMPTS
from draftsmith.data.trees import TreeLimit
from draftsmith.errors import UserError
from draftsmith.files import (
    FORMAT_VERSION,
    PRIVATE,
    cache_folder,
    digest,
    read_json_or_empty,
    replacing,
    require_known_format,
    user_path,
)
from draftsmith.recipe.loading import SOURCE_LISTS, load_recipe, setting_values
from draftsmith.recipe.schema import OF_EAGLE3, Recipe, setting_names
from draftsmith.regeneration.answering import request_options
from draftsmith.regeneration.output import COMMIT, ROW_DIGEST, rows_in
from draftsmith.regeneration.rows import Rewrite
from draftsmith.regeneration.store import AnswerStore
from draftsmith.runs.identity import (
    CONTENT,
    REPLACED_ANSWERS,
    WEIGHTS_DIGEST,
    Constants,
    Identity,
    another_run,
    source_digests,
)
from draftsmith.verifier.commit import pin_record
from draftsmith.verifier.files import fingerprint

# The `READER_VERSION` of each of the two writers.
EARLIER_READER = 2
LATER_READER = 5
# What the earlier writer did, before these were settings.
UNSTATED: dict[str, Any] = {
    "head.kind": "eagle3",
    "head.sliding_window": None,
    "verifier.states": "hooks",
    "verifier.media_io_kwargs": {},
    "verifier.outer_video_markers": True,
    "train.weight_decay": 0.0,
    "train.muon_momentum": 0.95,
}
LEAST_SHARE_FOUND_AGAIN = 0.9
HELD_OUT_SHARE = 0.1
BUNDLED_SOURCES = ("bundled:", "HuggingFaceH4/")
SOURCE_DIGEST = f"{CONTENT}data source "
# For each usable sample of a source: its row, and the hashes of the row's first user message, of the row's first
# prompt, and of the sample itself.
COLUMNS = ("row", "opening", "prompt", "content")
Columns = dict[str, np.ndarray]


def read_identity(stored: dict[str, Any], file: Path, run_folder: Path) -> Identity:
    """`stored` is the content of `file`, which is a run.json or a checkpoint.json."""
    require_known_format(stored, file)
    if stored.get("format_version") == FORMAT_VERSION:
        return Identity.model_validate(stored["identity"])
    return _upgrade_identity(UNSTATED | stored["identity"], run_folder)


def _upgrade_identity(old: dict[str, Any], run_folder: Path) -> Identity:
    """Format 1 kept one flat dict, with the settings, the head's shape and the digests of the data."""
    head = {name.removeprefix("the head's "): old[name] for name in old if name.startswith("the head's ")}
    head["kind"] = old["head.kind"]
    derived = {
        "head.draft_vocab_size": head["draft_vocab_size"],
        "train.pack_tokens": old["train.pack_tokens"] or old["data.max_length"],
    }
    reader = EARLIER_READER if old.get("whether the data is read as in format 1", True) else LATER_READER

    settings = {name: old[name] for name in setting_names() if name in old}
    settings |= _head_settings(head)
    settings["head.draft_vocab_size"] = head["draft_vocab_size"]
    # Format 1 did not store the value that these settings had in effect, so they are not compared.
    if settings["validation.temperature"] is None:
        del settings["validation.temperature"]
    if old[f"{CONTENT}head.init_from"]:
        settings.pop("head.start_copying", None)
        if reader == EARLIER_READER:
            del settings["head.draft_vocab_size"]
    settings |= _source_settings(run_folder)
    training_sources = settings.get("data.train", [])

    # Format 1 did not note which settings were defaults. These are the ones that tell one run from another.
    chosen = [name for name in ("head.kind", "train.max_steps", "data.validation") if settings.get(name)]
    if not all(source["path"].startswith(BUNDLED_SOURCES) for source in training_sources):
        chosen.append("data.train")

    sources = []
    contents = {}
    for name, value in old.items():
        if name.startswith(SOURCE_DIGEST):
            sources.append(value)
        elif name.startswith(CONTENT) or name.endswith("'s sources"):
            contents[name] = value
    if training_sources:
        contents[REPLACED_ANSWERS] = [source["regenerate"] is True for source in training_sources]
    sampled_weights = None
    if old["verifier.states"] == "vllm":
        sampled_weights = contents.pop(WEIGHTS_DIGEST)

    return Format1Identity(
        sampled_weights=sampled_weights,
        settings=settings,
        chosen=chosen,
        bundled_name=None,
        derived=derived,
        constants=Constants(muon_momentum=old["train.muon_momentum"], step_decay=old["train.step_decay"]),
        head=head,
        contents=contents,
        files=None,
        sources=sources,
        reader=reader,
        answers=old.get("the names of the verifier's own answers in the cache", [None] * len(sources)),
        held_out=[],
        tree_limit=TreeLimit(tokens=derived["train.pack_tokens"]),
        ignores_unread_keys=True,
    )


def _head_settings(head: dict[str, Any]) -> dict[str, Any]:
    """Format 1 kept the head's shape, and not the settings that gave it."""
    settings = {"aux_layers": head["aux_layers"]}
    if head["kind"] == "eagle3":
        settings |= {flag: head[flag] for flag in OF_EAGLE3 if flag in head}
    else:
        settings |= {"layers": len(head["windows"]), "block_size": head["block_size"]}
    return {f"head.{name}": value for name, value in settings.items()}


def _source_settings(run_folder: Path) -> dict[str, Any]:
    """Format 1 kept the lists of sources only in the run's recipe.yaml."""
    with suppress(UserError):
        values = setting_values(load_recipe(run_folder / "recipe.yaml"))
        return {name: values[name] for name in SOURCE_LISTS}
    return {}


class Format1Identity(Identity):
    sampled_weights: str | None  # a digest of a few of the verifier's weights, if its states came from a server

    def answer_files(self, run_folder: Path) -> list[Path | None]:
        return [cache_folder() / "answers" / name / "node-0.jsonl" if name else None for name in self.answers]

    def claim_states(self, recipe: Recipe, config: PreTrainedConfig, origin: dict[str, Any]) -> None:
        if not self.sampled_weights:
            return
        verifier = recipe.verifier
        sampled = fingerprint(verifier, config) or [verifier.reference, verifier.revision]
        if digest(sampled, config.model_type, hasattr(config, "quantization_config")) != self.sampled_weights:
            raise another_run(recipe.output_dir, f"{WEIGHTS_DIGEST} differs")
        if recipe.train.states_dir:
            root = user_path(recipe.train.states_dir)
            old_folder = root / digest(origin | {"verifier_weights": self.sampled_weights})
            with suppress(OSError):  # the states may be gone, or renamed already
                old_folder.rename(root / digest(origin))

    def trained_prompts(self, run_folder: Path, corpus: Corpus) -> np.ndarray:
        """Format 1 did not store them. If its data is still there, all but its validation prompts count as seen."""
        with suppress(UserError):
            if len(self.sources) == len(corpus.sources):
                held_out = self.held_out_in(corpus, load_recipe(run_folder / "recipe.yaml"))
                if held_out is not None:
                    hashes = np.stack([corpus.requests.conversations, corpus.requests.prompts])
                    return np.setdiff1d(hashes, hashes[:, held_out])
        return NO_PROMPTS

    def held_out_in(self, corpus: Corpus, recipe: Recipe) -> np.ndarray | None:
        """Format 1 did not store its validation prompts, so they are drawn again from the samples that it had."""
        columns = _format1_columns(corpus)
        tables = []
        for number, (old_digest, new_digest) in enumerate(zip(self.sources, source_digests(corpus), strict=False)):
            new_table = {name: column[corpus.samples_of(number)] for name, column in columns.items()}
            old_table = new_table if old_digest == new_digest else _in_the_earlier_cache(old_digest)
            if not _could_be_the_same_rows(old_table, new_table, has_answers=bool(self.answers[number])):
                raise another_run(recipe.output_dir, f"{SOURCE_DIGEST}{number + 1} differs")
            if old_table is None:
                return None
            if self.reader == EARLIER_READER:  # it grouped rows by their first user message alone
                old_table = old_table | {"prompt": old_table["opening"]}
            tables.append(old_table)
        return _find_held_out(tables, columns, corpus, recipe)


def _format1_columns(corpus: Corpus) -> Columns:
    """The columns by which format 1 held out samples, for today's corpus."""
    questions, firsts = corpus.flattened("questions")
    rows_first = corpus.first_of_row
    openings = np.append(questions.to_numpy(), 0)[firsts[rows_first]]
    for number, source in enumerate(corpus.sources):
        samples = corpus.samples_of(number)
        if len(samples) and "messages" not in source[int(corpus.rows[samples[0]])]:
            for index in samples:  # a pre-tokenized row was known by all its tokens before the first answer
                first_prompt = corpus.prompt(corpus.requests.of_sample(index)[0])
                openings[index] = hash64(ascii([first_prompt.input_ids]).encode())
    first_requests = corpus.requests.sample_of.searchsorted(rows_first)
    prompts = np.append(corpus.requests.prompts, 0)[first_requests]
    return {"row": corpus.rows, "opening": openings, "prompt": prompts, "content": corpus.contents}


def _could_be_the_same_rows(old: Columns | None, new: Columns, *, has_answers: bool) -> bool:
    """A newer reader finds more rows, and may correct a few. Answers belong to rows by number, so none may move."""
    if old is None:
        return not has_answers
    _, in_old, in_new = np.intersect1d(old["row"], new["row"], return_indices=True)
    if has_answers and (old["opening"][in_old] != new["opening"][in_new]).any():
        return False
    return np.isin(old["opening"], new["opening"]).mean() >= LEAST_SHARE_FOUND_AGAIN


def _in_the_earlier_cache(source_digest: str) -> Columns | None:
    """The columns of the source with this digest, if the cache still has the tokens that format 1 made of it."""
    in_parts = [sorted(stamp.parent.glob("*.arrow")) for stamp in cache_folder().glob("*/*/images.txt")]
    in_one_file = [[notes.with_suffix(".arrow")] for notes in cache_folder().glob("*/*.json")]
    for files in in_parts + in_one_file:
        with suppress(OSError, pa.ArrowException):
            table = pa.concat_tables([pa.ipc.open_stream(pa.memory_map(str(file))).read_all() for file in files])
            usable = table["length"].to_numpy() > 0
            columns = {name: table[name].to_numpy()[usable] for name in COLUMNS if name in table.column_names}
            if digest(columns["content"].tolist()) == source_digest:
                return columns
    return None


def _find_held_out(old_tables: list[Columns], new: Columns, corpus: Corpus, recipe: Recipe) -> np.ndarray | None:
    """Repeat format 1's random draw from its table of each source, and find the drawn requests in today's corpus."""
    source_of = np.repeat(np.arange(len(old_tables)), [len(table["row"]) for table in old_tables])
    old = {name: np.concatenate([table[name] for table in old_tables]) for name in COLUMNS}
    first_samples_by_source = []
    for number, table in enumerate(old_tables):
        starts_a_row = np.diff(table["row"], prepend=-1) != 0
        first_samples_by_source.append(np.flatnonzero(source_of == number)[starts_a_row])

    found = set()
    for sample in _draw_held_out(first_samples_by_source, old, recipe):
        samples = corpus.samples_of(int(source_of[sample]))
        same = samples[new["content"][samples] == old["content"][sample]]
        alike = samples[new["opening"][samples] == old["opening"][sample]]
        if len(same):
            found.add(same[0])
        elif len(alike):
            found.add(alike[0])
    return corpus.requests.sample_of.searchsorted(sorted(found)) if found else None


def _draw_held_out(by_source: list[np.ndarray], columns: Columns, recipe: Recipe) -> Iterator[int]:
    """The samples that format 1 validated on. `by_source` has, for each source, the first sample of every row."""
    random = np.random.default_rng(recipe.data_seed)
    training = by_source[: len(recipe.data.train)]
    validation = by_source[len(training) :]
    queues = [iter(random.permutation(samples)) for samples in validation]
    if not queues:
        groups = _groups(training, columns["opening"], columns["prompt"])
        candidates = np.concatenate(training)
        _, group_numbers, sizes = np.unique(groups[candidates], return_inverse=True, return_counts=True)
        costs = np.zeros(len(groups), int)
        costs[candidates] = sizes[group_numbers]
        for samples in training:
            cheap = samples[costs[samples] <= max(len(candidates) * HELD_OUT_SHARE, sizes.min())]
            _, first_of_each_group = np.unique(groups[cheap], return_index=True)
            queues.append(_affordable(random.permutation(cheap[first_of_each_group]), costs, len(samples)))
    in_turns = (sample for turn in zip_longest(*queues) for sample in turn if sample is not None)
    return islice(in_turns, recipe.validation.prompts)


def _groups(by_source: list[np.ndarray], openings: np.ndarray, prompts: np.ndarray) -> np.ndarray:
    """Rows went together by their first user message, or by their whole prompt if much of a source had that message."""
    common = []
    for samples in by_source:
        values, counts = np.unique(openings[samples], return_counts=True)
        for value in values[counts > max(1, len(samples) * HELD_OUT_SHARE)]:
            if len(np.unique(prompts[samples[openings[samples] == value]])) > 1:
                common.append(value)
    return np.where(np.isin(openings, common), prompts, openings)


def _affordable(candidates: np.ndarray, costs: np.ndarray, rows: int) -> Iterator[int]:
    """Yield candidates until about a tenth of a source's rows are held out. Each costs all the rows of its group."""
    budget = max(int(rows * HELD_OUT_SHARE), costs[candidates].min(initial=len(costs)))
    for sample in candidates:
        if costs[sample] <= budget:
            budget -= costs[sample]
            yield sample


def upgrade_output(out: Path, recipe: Recipe, store: AnswerStore) -> None:
    """Give each row in a file of `regenerate` its digest, in place of the job file that lay beside it."""
    job_file = out.with_name(f".{out.name}.job")
    if not job_file.exists():
        return
    if out.exists() and out.stat().st_size:
        _require_same_job(out, read_json_or_empty(job_file), recipe, store)
        access = MediaAccess(allowed_domains=tuple(recipe.data.allowed_media_domains))
        commit = {COMMIT: pin_record(recipe.verifier)} if recipe.verifier.commit else {}
        seen = Counter[str]()
        with replacing(out, PRIVATE) as partial, partial.open("wb") as file:
            for row in rows_in(out):
                try:
                    prompt_row = PromptRow(parse_conversation(row, access), row, "")
                    first_digest = Rewrite(prompt_row, store).row_digest
                except BadRow as problem:
                    raise UserError(f"{out}, {ROW_NUMBER} {row[ROW_NUMBER]}: {problem}") from None
                # When answers are sampled, each repeat of a row has its own answer, and so its own digest.
                repeat = seen[first_digest] if store.decoding.temperature else 0
                seen[first_digest] += 1
                row_digest = Rewrite(prompt_row, store, repeat).row_digest
                file.write(answer_line(row | commit | {ROW_DIGEST: row_digest}, row[ROW_NUMBER]))
    job_file.unlink()


def _require_same_job(out: Path, job: dict[str, Any], recipe: Recipe, store: AnswerStore) -> None:
    if not job:
        problem = f"The job file beside {out} is damaged, so the settings that it was begun with are not known."
        raise UserError(f"{problem}\nIts rows can be trained on. For the rest, give --out a new file.")
    verifier = recipe.verifier
    if not recipe.engine.max_tokens:  # format 1 had a lower default, which must not count as a changed setting
        job["sampling"] = job.get("sampling", {}) | {"max_tokens": store.decoding.max_tokens}
    job["video settings"] = job.get("video settings", [{}])[0]
    today = {
        "verifier": [verifier.reference, verifier.revision],
        "image settings": verifier.mm_processor_kwargs,
        "video settings": verifier.media_io_kwargs,
        "template settings": [store.template.custom, store.template.arguments],
        "sampling": request_options(store.decoding),
    }
    for name, value in today.items():
        if job.get(name) != value:
            raise UserError(f"{out} was begun with other {name}. Go on as before, or give --out a new file.")
