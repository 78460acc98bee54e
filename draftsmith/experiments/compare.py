"""`compare`: the acceptance of some runs or heads, and whether one of them clearly wins."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from transformers import PreTrainedConfig

from draftsmith.data.prompts import read_prompts, skipped_note
from draftsmith.engine.counters import Counters, Interval, interval_text
from draftsmith.errors import UserError
from draftsmith.files import read_json_or_empty, refuse_to_overwrite, user_path
from draftsmith.formats.check import check_files
from draftsmith.formats.folder import HeadFiles, read_folder
from draftsmith.formats.record import Record, read_record
from draftsmith.progress import Table
from draftsmith.recipe.arguments import Count, Domains, DraftTokens, Temperature, checked
from draftsmith.recipe.loading import load_recipe
from draftsmith.recipe.prompts import GivenPrompts, prompts_source
from draftsmith.recipe.schema import VerifierSettings, setting_names
from draftsmith.recipe.secrets import without_keys
from draftsmith.runs.curves import PLOT_MAKER, draw_comparison
from draftsmith.runs.folder import BY_PROMPT, SAMPLED_BY_PROMPT, earlier_identity, read_metrics
from draftsmith.runs.identity import WEIGHTS_DIGEST
from draftsmith.scoring.intervals import FEWEST_CONVERSATIONS, Tally, paired_difference
from draftsmith.scoring.misses import Prediction, by_conversation
from draftsmith.scoring.predict import Predictor, allows_prediction
from draftsmith.scoring.verdict import lead_over

PLOT = "comparison.png"
NOT_SHOWN = ("output_dir", "tracking.", "push.")
MORE_PROMPTS = "Train again in another output_dir, with more validation.prompts or with prompts in data.validation."


@dataclass(frozen=True)
class ComparedRun:
    name: str
    folder: Path
    settings: dict[str, Any]  # those in which the runs differ
    step: int | None  # of its best head, if draftsmith has trained it
    is_finished: bool
    counters: Counters  # at the traffic's temperature, if all the runs have validated at the same one
    difference: Interval | None = None  # 95%, of its acceptance length minus the first run's, paired by prompt


@dataclass(frozen=True)
class Comparison:
    runs: list[ComparedRun]  # from the highest acceptance down
    winner: Path | None  # the folder of the run that clearly beats every other
    conclusion: str
    plot: Path | None
    ngram: Counters | None = None  # of vLLM's n-gram drafting, if the heads were scored on given prompts

    def __str__(self) -> str:
        first = self.runs[0]
        rows = []
        for run in self.runs:
            length = run.counters.acceptance_length
            gap = "-"
            if run.difference:
                gap = f"{length - first.counters.acceptance_length:+.3f} ({interval_text(run.difference, '+')})"
            step = "-" if run.step is None else f"{run.step:,}"
            if not run.is_finished:
                step += " (unfinished)"
            figure = f"{length:.3f} ({interval_text(run.counters.interval)})"
            rows.append([run.name, *map(_shown, run.settings.values()), step, figure, gap])
        header = ["run", *first.settings, "best step", "acceptance length (95%)", "against the first (95%)"]
        temperature = first.counters.temperature
        title = f"Acceptance at temperature {temperature}" if temperature else "Greedy acceptance"
        which_prompts = "given" if self.ngram else "held-out"
        lines = [str(Table(f"{title} on the {which_prompts} prompts", header, rows))]
        if self.ngram:
            lines.append(f"N-gram drafting, which needs no head, has an {self.ngram}.")
        lines.append(self.conclusion)
        if self.plot:
            lines.append(f"The curves are in {self.plot}.")
        return "\n".join(lines)


@dataclass(frozen=True)
class _StoredRun:
    """A run as it is read from its folder. `run.settings` still has all settings, and not only those that differ."""

    run: ComparedRun
    metrics: list[dict[str, Any]]
    best: Record
    by_prompt: dict[str, Tally]  # of its best head, on the same answers as `run.counters`
    sampled_by_prompt: dict[str, Tally]
    verifier: str | None  # a digest of the verifier's weights

    def on_sampled_answers(self) -> "_StoredRun":
        assert self.best.served
        return replace(self, run=replace(self.run, counters=self.best.served), by_prompt=self.sampled_by_prompt)


@checked
def compare(
    runs: Annotated[Sequence[str | Path], Field(min_length=1)],
    out: str | Path | None = None,
    *,
    prompts: GivenPrompts | None = None,
    verifier: str | Path | None = None,
    allowed_media_domains: Domains | None = None,
    draft_tokens: DraftTokens | None = None,
    max_tokens: Count | None = None,
    temperature: Temperature = 0.0,
    trust_remote_code: bool = False,
) -> Comparison:
    """Compare the best heads of runs. A sweep's folder stands for all its runs. `out` is a PNG file for the curves.

    With `prompts`, `runs` may be any heads of one verifier, and they are scored anew on its answers to those.
    """
    if prompts is None:
        if verifier or allowed_media_domains or draft_tokens or max_tokens or temperature or trust_remote_code:
            raise UserError("That option is for scoring the heads anew. Give the prompts with --prompts FILE.")
        return _compare_runs(runs, out)
    if out:
        raise UserError("--out is for the curves of the runs' own validations. Leave out either it or --prompts.")

    heads = {name: read_folder(name) for run in runs for name in _head_names(run)}
    first = next(iter(heads.values()))
    settings, config = first.read_verifier(verifier, trust_remote_code=trust_remote_code)
    prompt_rows = read_prompts(prompts_source(prompts), allowed_media_domains or (), config.architectures)
    for name, files in heads.items():
        _require_predictable(name, files, settings, config, verifier_is_chosen=bool(verifier))
    lengths = [draft_tokens or min(files.pairing.draft_tokens for files in heads.values())]
    predictor = Predictor.load(
        [*heads.values()], settings, config, lengths=lengths, max_tokens=max_tokens or 256, temperature=temperature
    )
    by_head = predictor.predict(prompt_rows)
    predictions = {name: prediction for name, (prediction,) in zip(heads, by_head, strict=True)}

    notes = []
    if prompt_rows.skipped:
        notes.append(skipped_note(prompt_rows.skipped))
    if temperature:
        drafts = "samples its drafts" if predictor.is_probabilistic else "drafts its likeliest tokens"
        notes.append(f"Every head {drafts} here.")
    return _compare_predictions(heads, predictions, notes)


def _head_names(run: str | Path) -> list[str]:
    """The runs in a sweep's folder, or else the name itself."""
    configs = sorted(user_path(run).glob("*/head/config.json"))
    if configs:
        return [str(file.parents[1]) for file in configs]
    return [str(run)]


def _require_predictable(
    name: str, files: HeadFiles, verifier: VerifierSettings, config: PreTrainedConfig, *, verifier_is_chosen: bool
) -> None:
    if not verifier_is_chosen and not files.is_for(verifier.name) and files.pairing.verifier:
        problem = f"{name} is for {files.pairing.verifier}, and the first head is for {verifier.name}."
        raise UserError(f"{problem} If those are one model, name it with --verifier.")
    findings = [files.other_kind.finding] if files.other_kind else check_files(files, verifier, config)
    for finding in findings:
        if not allows_prediction(finding):
            raise UserError(f"The acceptance of {name} cannot be predicted. {finding}")


def _compare_predictions(
    heads: dict[str, HeadFiles], predictions: dict[str, Prediction], notes: Sequence[str]
) -> Comparison:
    counters = {name: by_conversation(predictions[name].prompts) for name in heads}
    names = sorted(heads, key=lambda name: -predictions[name].overall.counters.acceptance_length)
    best = names[0]
    compared = []
    for name in names:
        difference = None if name == best else lead_over(counters[name], counters[best])
        run = ComparedRun(
            name=name,
            folder=Path(heads[name].location),
            settings={},
            step=heads[name].record.step,
            is_finished=True,
            counters=predictions[name].overall.counters,
            difference=difference,
        )
        compared.append(run)

    advice = "Give more of them."
    obstacle = None
    if len(counters[best]) < FEWEST_CONVERSATIONS:
        obstacle = f"An interval needs at least {FEWEST_CONVERSATIONS} different conversations. {advice}"
    winner, conclusion = _conclude(compared, predictions[best].verdict.objection, obstacle, advice)
    conclusion = "\n".join([*notes, conclusion])
    return Comparison(compared, winner, conclusion, plot=None, ngram=predictions[best].overall.ngram)


def _compare_runs(runs: Sequence[str | Path], out: str | Path | None) -> Comparison:
    plot = _plot_path(out) if out else None
    ranked = _ranked_runs(runs)
    first, *others = ranked

    differing = []
    for name, value in first.run.settings.items():
        if any(stored.run.settings[name] != value for stored in ranked):
            differing.append(name)

    compared = []
    for stored in ranked:
        difference = None
        if stored is not first and not _obstacle(first, stored):
            in_the_same_order = [stored.by_prompt[key] for key in first.by_prompt]
            difference = paired_difference(in_the_same_order, list(first.by_prompt.values()))
        settings = {name: stored.run.settings[name] for name in differing}
        compared.append(replace(stored.run, settings=settings, difference=difference))

    obstacles = (_obstacle(first, other) for other in others)
    first_obstacle = next(filter(None, obstacles), None)
    winner, conclusion = _conclude(compared, first.best.objection, first_obstacle, MORE_PROMPTS)
    if plot:
        draw_comparison({stored.run.name: stored.metrics for stored in ranked}, plot)
    return Comparison(compared, winner, conclusion, plot)


def _plot_path(out: str | Path) -> Path:
    """Where the curves go. An earlier plot there may be replaced, but no other file."""
    if Path(out).suffix.lower() != ".png":
        raise UserError(f"The curves are a picture, so give --out a name that ends in .png, and not {out}.")
    path = user_path(out)
    if path.is_file() and PLOT_MAKER.encode() not in path.read_bytes():
        refuse_to_overwrite(path.parent, [path.name], "Remove it, or give --out another name.")
    return path


def _ranked_runs(runs: Sequence[str | Path]) -> list[_StoredRun]:
    """Read each run once, and sort them from the highest acceptance down."""
    folders = {}  # by their resolved paths
    for run in runs:
        for folder in _run_folders(user_path(run)):
            folders[folder.resolve()] = folder
    root = Path(os.path.commonpath([resolved.parent for resolved in folders]))
    stored_runs = [_read_run(folder, str(resolved.relative_to(root))) for resolved, folder in folders.items()]

    temperatures = {stored.run.settings["validation.temperature"] for stored in stored_runs}
    if len(temperatures) == 1 and all(stored.sampled_by_prompt for stored in stored_runs):
        stored_runs = [stored.on_sampled_answers() for stored in stored_runs]
    return sorted(stored_runs, key=lambda stored: -stored.run.counters.acceptance_length)


def _run_folders(path: Path) -> list[Path]:
    """The runs with a validated head that `path` stands for. It is a run's folder, its head, or a sweep's folder."""
    if path.name == "head" and (path.parent / "run.json").exists():
        path = path.parent
    configs = [path / "head/config.json", *sorted(path.glob("*/head/config.json"))]
    with_a_head = [config.parents[1] for config in configs if config.exists()]
    folders = [folder for folder in with_a_head if (folder / "recipe.yaml").exists()]
    if not folders:
        raise UserError(f"{path} holds no run that has validated a head yet. Give the output_dir of a run or a sweep.")
    return folders


def _read_run(folder: Path, name: str) -> _StoredRun:
    recipe = without_keys(load_recipe(folder / "recipe.yaml"))
    best = read_record(folder / "head")
    metrics = read_metrics(folder)
    if not best.validation or best.step is None:
        raise UserError(f"The head of {folder} has lost its scores. Restore its draftsmith.json.")
    settings = {key: attrgetter(key)(recipe) for key in setting_names() if not key.startswith(NOT_SHOWN)}
    identity = earlier_identity(folder)
    if identity:  # recipe.yaml lacks the values that the run has derived
        settings |= {key: value for key, value in identity.derived.items() if key in settings}
    for key in ("data.train", "data.validation"):
        if settings[key]:
            settings[key] = [source.model_dump(exclude_defaults=True) for source in settings[key]]
    is_finished = bool(read_json_or_empty(folder / "run.json").get("finished"))
    run = ComparedRun(name, folder, settings, best.step, is_finished, best.validation)
    weights_digest = identity.contents.get(WEIGHTS_DIGEST) if identity else None
    verifier = weights_digest or best.verifier_fingerprint
    best_line: dict[str, Any] = next((line for line in metrics if line["step"] == best.step), {})

    def tallies(key: str) -> dict[str, Tally]:
        return {prompt: Tally(*tally) for prompt, tally in best_line.get(key, {}).items()}

    return _StoredRun(run, metrics, best, tallies(BY_PROMPT), tallies(SAMPLED_BY_PROMPT), verifier)


def _obstacle(first: _StoredRun, other: _StoredRun) -> str | None:
    """Why the difference between two runs' figures says nothing about which head is better."""
    pair = f"{first.run.name} and {other.run.name}"
    ours = first.run.settings
    theirs = other.run.settings
    same_prompts = "Score the heads on the same prompts with `draftsmith compare --prompts`."
    if first.verifier != other.verifier:
        return f"{pair} have different verifiers."
    if ours["validation.draft_tokens"] != theirs["validation.draft_tokens"]:
        fix = "Give the runs one validation.draft_tokens, or time the heads with `draftsmith evaluate`."
        return f"{pair} were scored at different draft lengths, and a longer draft accepts more and costs more. {fix}"
    for stored in (first, other):
        if not stored.by_prompt:
            return f"{stored.run.name} has no figure for each prompt in its metrics. {same_prompts}"
    if first.by_prompt.keys() != other.by_prompt.keys():
        obstacle = f"{pair} were scored on different prompts. {same_prompts}"
        if ours["seed"] != theirs["seed"]:
            obstacle += " Runs with other seeds hold out the same prompts if they have one data.seed."
        return obstacle
    if ours["validation.max_tokens"] != theirs["validation.max_tokens"]:
        return f"{pair} were scored on answers of different lengths. {same_prompts}"
    if len(first.by_prompt) < FEWEST_CONVERSATIONS:
        return f"An interval needs at least {FEWEST_CONVERSATIONS} held-out conversations. {MORE_PROMPTS}"
    return None


def _conclude(
    runs: list[ComparedRun], objection: str | None, obstacle: str | None, how_to_get_more_prompts: str
) -> tuple[Path | None, str]:
    """The folder of the clear winner, if there is one, and the conclusion in words.

    `objection` is why the first of the runs is not worth serving, and `obstacle` is why the runs cannot be compared.
    """
    first, *others = runs
    if objection:
        return None, f"There is no clear winner, and not even {first.name} is worth serving. {objection}"
    if not others:
        return None, "There is only one run, so there is nothing to compare it with."
    if obstacle:
        return None, f"There is no clear winner. {obstacle}"
    close = [run.name for run in others if run.difference and run.difference[1] >= 0]
    if close:
        return None, (
            f"There is no clear winner: on these prompts, {first.name} cannot be told from {', '.join(close)}. "
            f"More prompts would narrow the intervals. {how_to_get_more_prompts}"
        )
    return first.folder, f"{first.name} wins. The intervals allow for the choice of prompts, but not for the seed."


def _shown(value: Any) -> str:
    """A setting's value in the table. Sources that have nothing but a path are shown as their paths."""
    if isinstance(value, list) and all(isinstance(source, dict) and source.keys() == {"path"} for source in value):
        return ", ".join(source["path"] for source in value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
