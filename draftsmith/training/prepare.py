"""`prepare`: the set-up of a run, as far as its tokens or its states, without any training."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from os.path import commonprefix
from typing import Any

import numpy as np

from draftsmith.batch import flash
from draftsmith.batch.packs import Sample
from draftsmith.data.corpus import Corpus
from draftsmith.data.media.reading import shape_of
from draftsmith.data.prompts import first_prompt, read_prompt_row
from draftsmith.data.report import totals
from draftsmith.data.split import Split
from draftsmith.devices import out_of_memory
from draftsmith.engine.counters import Counters
from draftsmith.errors import UserError, counted
from draftsmith.progress import Meter
from draftsmith.recipe.schema import Recipe
from draftsmith.scoring.intervals import total
from draftsmith.scoring.ngram import ngram_drafts
from draftsmith.scoring.replay import UNKNOWN_DRAFT, walk_rounds
from draftsmith.scoring.speed import ngram_speed_up
from draftsmith.training.batches import BatchLoader
from draftsmith.training.faults import PACK_TOO_LARGE, lost_ranks, report_fast_paths
from draftsmith.training.ranks import Ranks, join_ranks
from draftsmith.training.run import Run
from draftsmith.training.schedule import UpdatePlan, per_rank
from draftsmith.training.setup import (
    choose_verifier,
    plan_runs,
    prepare_data,
    report_on_data,
    require_servable,
    sharing_lines,
)
from draftsmith.training.states import open_states, open_store
from draftsmith.training.validation import Validator, plan_prompt_sets
from draftsmith.verifier.answers import Answer

LONGEST_REPEAT = 4000  # characters


def prepare_tokens(recipe: Recipe, *, shown: int, as_json: bool) -> None:
    """Tokenize the data, and print its report after `shown` samples."""
    ranks = Ranks(output=partial(print, file=sys.stderr)) if as_json else Ranks()
    config, (run,) = plan_runs([recipe], ranks)
    split = prepare_data([run], config, ranks, asks_verifier=False, retry_downloads=True)
    corpus = split.corpus
    training_reports = corpus.reports[: len(corpus.training_sources)]
    waits_for_answers = not any(report.kept for report in training_reports)
    if as_json:
        print(json.dumps(_json_report(run, split, waits_for_answers=waits_for_answers)))
        return

    for text in _examples(corpus, shown):
        ranks.log(text)
    for report in corpus.reports:
        ranks.log("\n".join(report.lines()))
    if waits_for_answers:
        return
    is_single_row = sum(report.rows for report in corpus.reports) == 1
    if shown > 0 and is_single_row and not len(split.train):
        print("One row is enough to look at, but not to train on, because a run holds out a validation prompt.")
        return
    split.require_training_samples()
    print(*sharing_lines(split.trees), *split.lines(run.draft_ids(split), kept=run.kept_ids), sep="\n")
    ngram = _ngram_on_given_answers(split, run.recipe)
    if ngram:
        print(f"vLLM's n-gram drafting, on the held-out answers as the data has them: {ngram}")
        speed_up = ngram_speed_up(ngram.acceptance_length)
        print(f"  That needs no head, and its expected speed-up is {speed_up:.2f}. A head has to do better.")


def _json_report(run: Run, split: Split, *, waits_for_answers: bool) -> dict[str, Any]:
    reports = split.corpus.reports
    coverage: float | None = None
    coverage_by_source: list[float | None] = [None] * len(reports)
    ngram = None
    if not waits_for_answers:
        split.require_training_samples()
        ngram = _ngram_on_given_answers(split, run.recipe)
        coverage, coverage_by_source = split.coverage(run.draft_ids(split))
    sources = [
        report.as_dict() | {"coverage": share} for report, share in zip(reports, coverage_by_source, strict=True)
    ]
    return totals(reports) | {"coverage": coverage, "ngram": ngram.as_dict() if ngram else None, "sources": sources}


def _ngram_on_given_answers(split: Split, recipe: Recipe) -> Counters | None:
    """N-gram drafting's counters on the held-out answers, up to validation.max_tokens. None for bare prompts."""
    corpus = split.corpus
    requests = corpus.requests
    length = recipe.validation.draft_tokens
    by_conversation: dict[int, Counters] = defaultdict(partial(Counters.zero, length))
    for number in split.held_out:
        tokens = corpus.tokens(int(requests.sample_of[number])).tolist()
        start = requests.starts[number]
        written = tokens[start : requests.ends[number]][: recipe.validation.max_tokens]
        if len(written) > 1:
            answer = Answer(written + [UNKNOWN_DRAFT] * length, len(written))  # what would have followed is not known
            drafts = ngram_drafts(tokens[:start], written, length)
            by_conversation[requests.conversations[number]] += walk_rounds(drafts, answer)
    return total(by_conversation.values(), length) if by_conversation else None


def _examples(corpus: Corpus, count: int) -> Iterator[str]:
    """Samples from all over the data, because a log begins with first turns. A long system prompt is shown once."""
    with_tokens = np.flatnonzero(corpus.lengths + corpus.column("prompt_tokens"))
    count = min(max(count, 0), len(with_tokens))
    above = ""
    for index in with_tokens[np.linspace(0, len(with_tokens) - 1, count, dtype=int)]:
        whole = _with_marked_answers(corpus, index)
        common = commonprefix([above, whole])  # noqa: RUF071 (these are no paths)
        repeated = common.partition("⟦")[0].rpartition("\n")[0]  # whole lines, and no answer
        text = whole
        if len(repeated) > LONGEST_REPEAT:
            text = f"[{len(repeated):,} characters as above]{whole.removeprefix(repeated)}"
        yield f"--- {corpus.place(index)}\n{text}\n"
        above = whole


def _with_marked_answers(corpus: Corpus, index: int) -> str:
    """The text of a sample, with each answer between ⟦ and ⟧."""
    sample = corpus[index] if corpus.lengths[index] else _bare_prompt(corpus, index)
    cuts = [cut for answer in sample.answers for cut in answer] or [len(sample.input_ids)]
    pieces = [corpus.template.tokenizer.decode(sample.input_ids[start:end]) for start, end in pairwise([0, *cuts])]
    # Prompts and answers alternate, so every second piece is an answer.
    return "".join(f"⟦{piece}⟧" if number % 2 else piece for number, piece in enumerate(pieces))


def _bare_prompt(corpus: Corpus, index: int) -> Sample:
    conversation = read_prompt_row(corpus.sources[corpus.source_of[index]], int(corpus.rows[index])).conversation
    shapes = [shape_of(corpus.template.decode(media)) for media in conversation.media]
    return first_prompt(conversation, shapes, corpus.template)


@lost_ranks()
def store_states(recipe: Recipe) -> None:
    """Fill `train.states_dir` with all that a run of this recipe needs from the verifier."""
    if not recipe.train.states_dir:
        raise UserError("Say where the states go: train.states_dir=FOLDER. Give `train` the same setting.")
    ranks = join_ranks()
    config, (run,) = plan_runs([recipe], ranks)
    require_servable(run, config)
    split = prepare_data([run], config, ranks)
    recipe = run.recipe
    report_on_data(split, recipe, ranks.log)
    verifier = choose_verifier(recipe, config, [run], split, ranks)
    plan = UpdatePlan(split, recipe, run.spec.window)
    prompt_sets = plan_prompt_sets(recipe, config=config, split=split, window=run.spec.window, ranks=ranks)

    store = open_store(recipe, verifier.origin)
    missing = ranks.on_main(lambda: [number for number, key in enumerate(plan.keys) if key not in store])
    rank_packs = plan.share(missing, per_rank(len(missing), ranks.size), ranks.rank, ranks.size)
    with ExitStack() as servers:
        states = open_states(recipe, verifier, [run.spec], plan, missing, prompt_sets, ranks, servers)
        Validator(prompt_sets, split.corpus, states, ranks).store_answers()
        loader = BatchLoader(recipe, split.corpus, plan, [run.spec], states, ranks)
        tokens = int(plan.read_tokens[missing].sum())
        meter = Meter("pack", len(rank_packs), work=tokens, unit="tokens", log=ranks.log, bar=ranks.is_main)
        with loader.load(rank_packs) as batches, meter, out_of_memory("capturing states", PACK_TOO_LARGE):
            for done, batch in enumerate(batches, start=1):
                meter.advance(done, len(batch.states.aux) * ranks.size)
        fast_paths = [*flash.fast_paths(ranks.device, verifier.dtype), *states.fast_paths]
        report_fast_paths(fast_paths, ranks)  # this also waits for the slowest rank
    ranks.leave()
    ranks.log(f"The states of {counted(len(plan.packs), 'pack')} are in {store.folder}")
