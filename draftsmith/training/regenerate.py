"""`regenerate`: the verifier rewrites the answers of a recipe's training data, into a file of the user's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from pydantic import NonNegativeInt

from draftsmith.data.answers import answer_line
from draftsmith.data.chat.template import Template, check_arguments, data_template
from draftsmith.data.read.rows import LEFT_OUT_ON_PURPOSE, Row
from draftsmith.data.read.unpacking import COMPRESSIONS, SHEET_SUFFIXES, TABLE_SUFFIXES
from draftsmith.data.report import RowCounts
from draftsmith.data.sources import Source
from draftsmith.devices import default_device
from draftsmith.errors import UserError, counted
from draftsmith.files import PRIVATE, exclusive, replacing, user_path
from draftsmith.recipe.arguments import Count, Seconds, Temperature, checked
from draftsmith.recipe.loading import GivenRecipe, as_recipe
from draftsmith.recipe.schema import DataSettings
from draftsmith.regeneration.answering import Answering, answer_decoding, has_vllm, request_options
from draftsmith.regeneration.output import COMMIT, FinishedRows, earlier_pin, earlier_rows, failures_file
from draftsmith.regeneration.rows import Rewrite, SourceRows
from draftsmith.regeneration.store import AnswerStore
from draftsmith.runs.upgrade import upgrade_output
from draftsmith.training.answer_job import AnswerJob
from draftsmith.training.ranks import Ranks
from draftsmith.verifier.commit import pin, pin_record
from draftsmith.verifier.config import read_config
from draftsmith.verifier.identity import identify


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
    ranks = Ranks(output=say)
    chosen_engines = [option for option in (urls, vllm or vllm_args, transformers) if option]
    if len(chosen_engines) > 1:
        raise UserError("Choose one of --url, --vllm and --transformers.")
    if out.suffix.lower() in (*COMPRESSIONS, *SHEET_SUFFIXES, *TABLE_SUFFIXES):
        raise UserError(f"`regenerate` writes plain JSONL. Give --out a name such as {out.stem.split('.')[0]}.jsonl.")
    verifier = pin(recipe.verifier, earlier_pin(out))
    config = read_config(verifier)
    options = {
        "urls": list(urls) if urls or vllm or vllm_args else None,  # to choose vLLM is to drop the recipe's URLs
        "vllm": vllm and str(vllm),
        "args": list(vllm_args) or None,
        "max_tokens": max_tokens,
        "temperature": temperature,
    }
    engine = recipe.engine.model_copy(update={name: value for name, value in options.items() if value is not None})
    recipe = recipe.model_copy(update={"engine": engine, "verifier": verifier})

    template = data_template(recipe.data, verifier, config, engine.vllm)
    sources = _open_sources(recipe.data, out, template)
    for warning in check_arguments(template):
        ranks.log(warning)
    decoding = answer_decoding(recipe, config, template)
    store = AnswerStore(recipe, identify(verifier), template, decoding)
    answering = Answering(
        recipe=recipe,
        config=config,
        in_vllm=not transformers and has_vllm(engine),
        device=default_device(),
        log_file=out.with_name(f"{out.stem}.vllm.log"),
        log=ranks.log,
        concurrency=concurrency,
        retries=retries,
        timeout=timeout,
    )

    def output_row(rewrite: Rewrite) -> Row:
        row = rewrite.finished_row()
        if verifier.commit:
            row = row | {COMMIT: pin_record(verifier)}
        return row

    failures = failures_file(out)
    with exclusive(out.with_name(f".{out.name}.lock"), out), TemporaryFile(dir=out.parent) as scratch:
        upgrade_output(out, recipe, store)
        job = AnswerJob(SourceRows(sources, store, output_row), FinishedRows(scratch), ranks)
        with job.lock():
            _fill(out, job, answering)
        counts = _list_failures(job, failures)

    ranks.log(f"{out} holds {counted(counts.kept, 'row')}")
    failed = counts.unused
    if failed:
        listed = f"They are listed in {failures}, and the same command tries them again."
        try:
            counts.require_enough(recipe.data.max_bad_share)
        except UserError as error:
            raise UserError(f"{error}\n{listed}") from None
        ranks.log(f"{counted(failed.total(), 'row')} failed:\n{counts.causes(failed)}\n{listed}")
    return Regenerated(out, counts.kept, failed.total())


def _open_sources(data: DataSettings, out: Path, template: Template) -> list[Source]:
    options: dict[str, Any] = {"text_only": template.vision is None, "uses_harmony": template.uses_harmony}
    sources = [Source.of(settings, data, **options) for settings in data.train]
    for source in sources:
        if source.would_hold(out):
            raise UserError(f"{out} would be part of {source.name}, which is being read. Give --out another place.")
        if not len(source):
            raise UserError(f"{source.name} has no rows.")
    return sources


def _fill(out: Path, job: AnswerJob, answering: Answering) -> None:
    """Keep the rows in `out`, add those whose answers are stored, and append each new one as soon as it is finished."""
    finished = job.finished
    job.look_up(range(1, len(job.rows) + 1))
    for number, row in earlier_rows(out, job.row_digests, job.problems):
        finished.add(number, row | job.rows.labels(number))
        job.waiting.pop(number, None)
    finished.save(out)

    options = ", ".join(f"{name} {value}" for name, value in request_options(job.rows.store.decoding).items())
    job.ranks.log(f"{len(job.waiting):,} of {len(job.rows):,} rows to answer, with {options}")
    if job.waiting:
        with out.open("ab", buffering=0) as file:
            job.ask(answering, on_finished=lambda number: file.write(finished.line(number)))
        finished.save(out)


def _list_failures(job: AnswerJob, path: Path) -> RowCounts:
    path.unlink(missing_ok=True)
    failed = {number: problem for number, problem in job.problems.items() if problem.reason not in LEFT_OUT_ON_PURPOSE}
    if failed:
        with replacing(path, PRIVATE) as partial, partial.open("wb") as file:
            for number, problem in sorted(failed.items()):
                file.write(answer_line({"place": job.rows.place(number), "error": str(problem)}, number))
    return RowCounts.of_problems("data.train", len(job.rows), job.problems, job.rows.place)
