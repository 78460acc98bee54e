"""`regenerate`: the verifier rewrites the answers of a recipe's training data, into a file of the user's."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic import NonNegativeInt

from draftsmith.data.chat.template import check_arguments, data_template
from draftsmith.data.read.rows import BATCH_REPLY, NOT_CHAT, BadRow
from draftsmith.data.read.unpacking import COMPRESSIONS, SHEET_SUFFIXES, TABLE_SUFFIXES
from draftsmith.data.report import causes
from draftsmith.data.sources import Source
from draftsmith.devices import default_device
from draftsmith.errors import UserError, counted
from draftsmith.files import user_path
from draftsmith.progress import Log
from draftsmith.recipe.arguments import Count, Seconds, Temperature, checked
from draftsmith.recipe.loading import GivenRecipe, as_recipe
from draftsmith.recipe.schema import DataSettings
from draftsmith.regeneration.answering import Answering, answer_decoding, has_vllm, request_options
from draftsmith.regeneration.journal import COMMIT, Journal, earlier_pin, has_begun, open_journal
from draftsmith.regeneration.meter import AnswerMeter
from draftsmith.regeneration.rows import Outcome, Rewrite, SourceRows
from draftsmith.verifier.commit import pin, pin_record
from draftsmith.verifier.config import read_config


@dataclass(frozen=True)
class Regenerated:
    file: Path
    rows: int
    failed_rows: int


@checked
def regenerate(
    recipe: GivenRecipe,
    out: str | Path,
    *,
    urls: Sequence[str] = (),
    vllm: str | Path | None = None,
    vllm_args: Sequence[str] = (),
    transformers: bool = False,
    concurrency: Count | None = None,
    max_tokens: Count | None = None,
    temperature: Temperature | None = None,
    retries: NonNegativeInt = 5,
    timeout: Seconds = 1800,
    say: Callable[[str], None] = print,
) -> Regenerated:
    """Write the rows of `data.train` to `out` with the verifier's own answers. A second call resumes.

    The answers come from the servers at `urls`, or else from vLLM on every GPU here, or else from transformers.
    What is not given here is taken from the recipe's `engine`.
    """
    recipe = as_recipe(recipe)
    out = user_path(out)
    verifier = pin(recipe.verifier, earlier_pin(out))
    config = read_config(verifier)
    if sum(map(bool, (urls, vllm or vllm_args, transformers))) > 1:
        raise UserError("Choose one of --url, --vllm and --transformers.")
    if out.suffix.lower() in (*COMPRESSIONS, *SHEET_SUFFIXES, *TABLE_SUFFIXES):
        raise UserError(f"`regenerate` writes plain JSONL. Give --out a name such as {out.stem.split('.')[0]}.jsonl.")
    given = {
        "urls": [*urls] if urls or vllm or vllm_args else None,
        "vllm": vllm and str(vllm),
        "args": [*vllm_args] or None,
        "max_tokens": max_tokens,
        "temperature": temperature,
    }
    engine = recipe.engine.model_copy(update={name: value for name, value in given.items() if value is not None})
    recipe = recipe.model_copy(update={"engine": engine, "verifier": verifier})

    template = data_template(recipe.data, recipe.verifier, config)
    rows = _source_rows(recipe.data, out, text_only=template.vision is None)
    if not has_begun(out):
        for warning in check_arguments(template):
            say(warning)
    decoding = answer_decoding(recipe, config, template, recipe.data.max_length)
    options = request_options(decoding)
    job = {
        "data": [(source.version, source.settings.columns) for source in rows.sources],
        "splits": [(source.config, source.split) for source in recipe.data.train],
        "numbering (data.train's rows)": rows.numbering.starts,
        "verifier": [recipe.verifier.reference, recipe.verifier.revision],
        COMMIT: pin_record(verifier),
        "image settings": recipe.verifier.mm_processor_kwargs,
        "video options": recipe.verifier.media_io_kwargs,
        "template settings": [template.custom, template.arguments],
        "sampling": options,
    }

    answering = Answering(
        recipe=recipe,
        config=config,
        template=template,
        decoding=decoding,
        in_vllm=not transformers and has_vllm(engine),
        device=default_device(),
        log_file=out.with_name(f"{out.stem}.vllm.log"),
        log=say,
        concurrency=concurrency,
        retries=retries,
        timeout=timeout,
    )

    with open_journal(out, json.loads(json.dumps(job)), rows) as journal:
        todo = [number for number in range(1, len(rows) + 1) if number not in journal.offsets]
        say(f"{len(todo):,} of {len(rows):,} rows to answer, with {', '.join(f'{k} {v}' for k, v in options.items())}")
        if todo:
            with answering.outcomes(rows, iter(rows.interleaved(todo))) as batches:
                _write_rows(batches, rows, journal, say)
        journal.sort()

    say(f"{out} holds {counted(len(journal.offsets), 'row')}")
    if failures := journal.failures.total():
        examples = causes(journal.failures, journal.examples)
        text = f"{counted(failures, 'row')} failed" + (
            f":\n{examples}\n" if len(journal.failures) > 1 else f", such as {examples}\n"
        )
        text += f"They are listed in {journal.failed_path}, and the same command tries them again."
        if failures - journal.failures[NOT_CHAT] > recipe.data.max_bad_share * len(rows) or not journal.offsets:
            raise UserError(text)
        say(text)
    return Regenerated(out, len(journal.offsets), failures)


def _source_rows(data: DataSettings, out: Path, *, text_only: bool) -> SourceRows:
    sources = [Source.of(settings, data, text_only=text_only) for settings in data.train]
    for source in sources:
        if source.would_hold(out):
            raise UserError(f"{out} would be part of {source.name}, which is being read. Give --out another place.")
        if not len(source):
            raise UserError(f"{source.name} has no rows.")
    return SourceRows(sources, data.chat_template_kwargs, Rewrite.finished_row)


def _write_rows(batches: Iterator[list[Outcome]], rows: SourceRows, journal: Journal, log: Log) -> None:
    meter = AnswerMeter(len(rows), log, done_before=len(journal.offsets))
    for batch in meter.watch(batches):
        for number, result, *_ in batch:
            if not isinstance(result, BadRow):
                journal.add(number, result)
            elif result.reason != BATCH_REPLY:
                journal.fail(number, rows.place(number), result)
    meter.finish()
