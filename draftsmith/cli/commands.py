"""What each command does with its parsed arguments."""

import json
import os
import shlex
import signal
import sys
from argparse import Namespace
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import draftsmith
from draftsmith.errors import UserError
from draftsmith.files import BUNDLED_RECIPES
from draftsmith.recipe.arguments import Count, read_as
from draftsmith.recipe.grid import expand, split_words
from draftsmith.recipe.loading import read_settings, validate_recipe
from draftsmith.recipe.schema import Recipe

if TYPE_CHECKING:
    from draftsmith.scoring.check import CheckResult


def train(arguments: Namespace) -> None:
    recipe = _recipe(arguments.words)
    if arguments.dry_run:
        from draftsmith.planning.dry_run import describe_plan

        if _is_first_rank():
            gpus = read_as(Count, os.environ.get("WORLD_SIZE", "1"), "WORLD_SIZE")
            print("\n".join(describe_plan(recipe, gpus)))
    elif arguments.probe:
        draftsmith.probe(recipe)
    else:
        draftsmith.train(recipe)


def sweep(arguments: Namespace) -> None:
    words, grid = split_words(arguments.words)
    settings = _settings(words, has_verifier="verifier.name" in grid)
    _, recipes = expand(settings, grid)  # even without --dry-run, so that a mistake shows before torch loads
    if arguments.dry_run:
        from draftsmith.experiments.sweep import describe_groups, sharing_groups
        from draftsmith.planning.memory_plan import describe_memory_of_sweep

        if _is_first_rank():
            groups = sharing_groups(recipes)
            print(describe_groups(groups), describe_memory_of_sweep(groups), sep="\n")
    else:
        draftsmith.sweep(settings, grid)


def compare(arguments: Namespace) -> None:
    comparison = draftsmith.compare(**_options(arguments))
    if "json" in arguments:
        runs = [vars(run) | {"counters": run.counters.as_dict()} for run in comparison.runs]
        ngram = comparison.ngram.as_dict() if comparison.ngram else None
        print(json.dumps(vars(comparison) | {"runs": runs, "ngram": ngram}, default=str))
    else:
        print(comparison)


def prepare(arguments: Namespace) -> None:
    recipe = _recipe(arguments.words)
    from draftsmith.training.prepare import prepare_tokens, store_states

    if arguments.states:
        store_states(recipe)
    else:
        prepare_tokens(recipe, shown=arguments.show, as_json=arguments.json)


def regenerate(arguments: Namespace) -> None:
    recipe = _recipe(arguments.words)
    _stop_servers_on_signals()
    written = draftsmith.regenerate(recipe, **_options(arguments), say=partial(print, flush=True))
    print(f"Train on them with {shlex.quote(f'data.train={written.file}')}")


def serve_states(arguments: Namespace) -> None:
    recipe = _recipe(arguments.words)
    from draftsmith.training.state_server import serve_states

    serve_states(recipe, **_options(arguments))


def export(arguments: Namespace) -> None:
    from draftsmith.engine.support import NEEDS_V2, PROBABILISTIC_NOTE
    from draftsmith.formats.record import read_record

    exported = draftsmith.export(**_options(arguments))
    if exported.mended:
        print(f"Mended: {', '.join(exported.mended)}")
    for finding in exported.findings:
        print(finding)
    if exported.sglang_command:
        for finding in exported.sglang_findings:
            print(f"In SGLang, {finding}")
        print(f"To launch it in SGLang:\n\n{exported.sglang_command}\n")
    if exported.kind != "eagle3":
        print(NEEDS_V2)
    if read_record(exported.folder).probabilistic_drafts:
        print(PROBABILISTIC_NOTE)
    print(f"The head is in {exported.folder}. Serve it with vLLM {exported.oldest_vllm} or newer:")
    print(f"\n{exported.serve_command}")


def check(arguments: Namespace) -> None:
    if "prompts" in arguments and "json" not in arguments:
        print("Checking the files; then the verifier answers the prompts", flush=True)
    checked = draftsmith.check(**_options(arguments))
    if "json" in arguments:
        result = {"ok": checked.ok, "findings": [asdict(finding) for finding in checked.findings]}
        predictions = [prediction.as_dict() for prediction in checked.predictions]
        if predictions:
            result |= predictions[0] | {"predictions": predictions, "skipped": checked.skipped}
        print(json.dumps(result))
    else:
        _print_findings(checked, getattr(arguments, "engine", None))
        if checked.predictions:
            _print_predictions(checked, getattr(arguments, "out", None))
        elif "prompts" in arguments:
            print("Its acceptance cannot be predicted, for the reason above.")
    if not checked.ok:
        sys.exit(1)


def _print_findings(checked: "CheckResult", engine: str | None) -> None:
    from draftsmith.formats.drafters import KIND_TOPIC

    for finding in checked.findings:
        print(finding)
    if any(finding.topic == KIND_TOPIC for finding in checked.findings):
        return  # draftsmith cannot check this kind of head, so it gives no verdict
    engine_title = "SGLang" if engine == "sglang" else "vLLM"
    if checked.ok:
        print(f"No fault was found that would stop {engine_title} from serving this pair.")
    else:
        print(f"{engine_title} will not serve this pair well.")


def _print_predictions(checked: "CheckResult", out: str | None) -> None:
    from draftsmith.data.prompts import skipped_note
    from draftsmith.scoring.diagnosis import FIGURES, PAGE
    from draftsmith.scoring.misses import hints, summary

    if checked.skipped:
        print(skipped_note(checked.skipped))
    print(summary(checked.predictions))
    for prediction in checked.predictions:
        counters = prediction.overall.counters
        decoding = f"at temperature {counters.temperature}" if counters.temperature else "greedy"
        print(f"Predicted for vLLM, {decoding}, with draft length {prediction.draft_tokens}: {counters}")
    for hint in hints(checked.predictions):
        print(hint)
    if out:
        print(
            f"Open {Path(out) / PAGE} to see where the drafts miss. Each prompt's figures are in {FIGURES} beside it."
        )


def push(arguments: Namespace) -> None:
    where = draftsmith.push(**_options(arguments))
    if "dry_run" in arguments:
        print(f"Nothing was uploaded. The card is in {where}")
    else:
        print(f"Pushed to {where}")


def evaluate(arguments: Namespace) -> None:
    from draftsmith.evaluation.report import conclusions, method, tables

    _stop_servers_on_signals()
    report = draftsmith.evaluate(**_options(arguments), say=partial(print, flush=True))
    print(*tables(report), method(report), *conclusions(report), f"The report is in {arguments.out}.", sep="\n")
    if "serve_command" not in report:
        for concurrency, advice in report["advice"].items():
            if "serve_command" in advice:
                print(f"\nThis line is for a concurrency of {concurrency}:\n\n{advice['serve_command']}")
        return
    by_batch_size = report["draft_tokens_by_batch_size"]
    if len(by_batch_size) == 1:
        _, _, length = by_batch_size[0]
        command = _export_command(arguments, length)
        print(f"\n`{command}` stores draft length {length} in a copy of the head. This line serves it now:")
    else:
        lengths = ", ".join(f"{length} from {first} on" for first, _, length in by_batch_size)
        print(f"\nThis line sets the draft length by the number of requests in a batch ({lengths}):")
    print(f"\n{report['serve_command']}")


def _export_command(arguments: Namespace, draft_tokens: int) -> str:
    """The `export` that changes only the draft length of the head that `evaluate` was given."""
    from draftsmith.formats.folder import read_folder

    words = ["draftsmith", "export", arguments.head, "--draft-tokens", str(draft_tokens), "--out", "FOLDER"]
    if read_folder(arguments.head).form == "plain":
        words += ["--format", "plain"]
    if "verifier" in arguments:
        words += ["--verifier", arguments.verifier]
    if "trust_remote_code" in arguments:
        words.append("--trust-remote-code")
    return shlex.join(words)


def _stop_servers_on_signals() -> None:
    # By default these end Python at once, which would leave the servers running.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)


def _is_first_rank() -> bool:
    """A launcher starts a command once for each GPU."""
    return os.environ.get("RANK", "0") == "0"


def _recipe(words: list[str]) -> Recipe:
    return validate_recipe(_settings(words))


def _settings(words: list[str], *, has_verifier: bool = False) -> dict[str, Any]:
    names = [word.removeprefix("recipe=") for word in words if word.startswith("recipe=")]
    overrides = [word for word in words if not word.startswith("recipe=")]
    names_verifier = has_verifier or any(word.startswith("verifier.name=") for word in words)
    if not names and names_verifier:
        names = ["default"]
    if len(names) != 1:
        raise UserError(f"Name one recipe: recipe=FILE.yaml, or recipe= one of {', '.join(BUNDLED_RECIPES)}.")
    return read_settings(names[0], overrides)


def _options(arguments: Namespace) -> dict[str, Any]:
    """The parsed flags, as keywords for the command's library function."""
    return {name: value for name, value in vars(arguments).items() if name not in ("run", "json", "words")}
