"""The commands and their flags."""

import argparse
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, get_args

from pydantic import NonNegativeInt

from draftsmith import __version__
from draftsmith.cli import commands
from draftsmith.errors import UserError
from draftsmith.files import BUNDLED_RECIPES
from draftsmith.recipe.arguments import (
    Count,
    Counts,
    Domains,
    DraftLengths,
    DraftTokens,
    Dtype,
    License,
    Seconds,
    Temperature,
    Theta,
    read_as,
)

VERIFIER_HELP = "a Hub id or a folder (default: the one that the head names)"
HEAD_HELP = "the folder of a head, a run or a checkpoint, or a Hub id"
DOMAINS_HELP = "the hosts from which the prompts' images and videos may be fetched"
TRUST_HELP = "run code that comes with the verifier"


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="draftsmith", description="Train Eagle3 and DSpark draft heads for vLLM.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_commands(subparsers)
    if not argv or argv[0] not in subparsers.choices:
        return parser.parse_args(argv)  # this prints the help, the version or the mistake
    command = subparsers.choices[argv[0]]
    arguments, unknown = command.parse_known_intermixed_args(argv[1:])  # settings may stand on both sides of a flag
    if unknown:
        advice = "Settings are written key=value, without dashes." if "words" in arguments else "See its --help."
        command.error(f"unknown argument {unknown[0]}. {advice}")
    return arguments


def _add_commands(subparsers: Any) -> None:
    def new_command(name: str, summary: str, **options: Any) -> argparse.ArgumentParser:
        command = subparsers.add_parser(name, help=summary, description=summary, **options)
        command.set_defaults(run=getattr(commands, name.replace("-", "_")))
        return command

    def with_recipe(name: str, summary: str) -> argparse.ArgumentParser:
        epilog = f"Bundled recipes: {', '.join(BUNDLED_RECIPES)}. docs/settings.md lists every setting."
        command = new_command(name, summary, epilog=epilog)
        command.add_argument("words", nargs="*", metavar="key=value", help="recipe=NAME or recipe=FILE, and settings")
        return command

    train = with_recipe("train", "train a head, and leave the best one in <output_dir>/head")
    add = train.add_mutually_exclusive_group().add_argument
    add("--dry-run", action="store_true", help="print the plan and an estimate of its cost, and stop")
    add("--probe", action="store_true", help="time a few real updates, say how long the run would take, and stop")

    sweep = with_recipe("sweep", "train a head for each combination of values, as in train.learning_rate=1e-3,3e-3")
    sweep.add_argument("--dry-run", action="store_true", help="list the runs and their memory, and stop")

    summary = "show how runs differ in their settings and their acceptance, or score any heads on the same prompts"
    _compare_flags(new_command("compare", summary, argument_default=argparse.SUPPRESS))

    prepare = with_recipe("prepare", "tokenize the data ahead of a job, and report on it")
    output = prepare.add_mutually_exclusive_group()
    output.add_argument("--show", type=int, default=0, metavar="N", help="print N samples with their answers marked")
    output.add_argument("--json", action="store_true", help="print the totals as one JSON object")
    output.add_argument("--states", action="store_true", help="also run the verifier, and fill train.states_dir")

    _regenerate_flags(with_recipe("regenerate", "have the verifier rewrite the answers of data.train"))
    _serve_states_flags(
        with_recipe("serve-states", "run the vLLM server for verifier.states=vllm, behind VLLM_API_KEY")
    )

    def with_head(name: str, summary: str, metavar: str = "HEAD") -> argparse.ArgumentParser:
        # An option that is not given stays unset, so that its default is the library function's.
        command = new_command(name, summary, argument_default=argparse.SUPPRESS)
        command.add_argument(metavar.lower(), metavar=metavar, help=HEAD_HELP)
        return command

    _export_flags(with_head("export", "write anyone's head in either format", "SOURCE"))
    _check_flags(with_head("check", "say whether a head fits its verifier and vLLM; exit 1 if not"))
    _push_flags(with_head("push", "upload a head and its model card to the Hugging Face Hub"))
    _evaluate_flags(with_head("evaluate", "measure acceptance and speed-up in vLLM"))


def _compare_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("runs", nargs="+", metavar="RUN", help="the output_dir of a run or of a sweep; with --prompts, any head")
    add("--out", metavar="FILE", help="a PNG file for the runs' overlaid curves")
    add("--json", action="store_true", help="print one JSON object")
    add("--prompts", metavar="SOURCE", help="load the verifier, and score the heads on its answers to these")
    add = command.add_argument_group("with --prompts").add_argument
    add("--verifier", metavar="NAME", help=VERIFIER_HELP)
    add("--allowed-media-domains", type=_as(Domains), metavar="HOST,HOST", help=DOMAINS_HELP)
    add("--draft-tokens", type=_as(DraftTokens), metavar="K", help="default: the shortest that the heads store")
    add("--temperature", type=_as(Temperature), metavar="T", help="default: 0, greedy")
    add("--max-tokens", type=_as(Count), metavar="N", help="the longest answer (default: 256)")
    add("--trust-remote-code", action="store_true", help=TRUST_HELP)


def _regenerate_flags(command: argparse.ArgumentParser) -> None:
    add: Callable[..., object] = partial(command.add_argument, default=argparse.SUPPRESS)
    add("--out", required=True, metavar="FILE", help="a JSONL file; run the same command again to go on with it")
    add(
        "--url",
        dest="urls",
        action="extend",
        type=lambda text: text.split(","),
        metavar="URL,URL",
        help="running OpenAI-compatible servers of the verifier",
    )
    add("--vllm", metavar="PATH", help="the vllm executable to start (default: vllm, if it is installed)")
    add("--vllm-args", type=shlex.split, metavar="TEXT", help="more for `vllm serve`: --vllm-args='-tp 2'")
    add("--transformers", action="store_true", help="generate in this process, even if vLLM is installed")
    add("--concurrency", type=_as(Count), metavar="N", help="rows in flight in all (default: what the servers hold)")
    add("--max-tokens", type=_as(Count), metavar="N", help="the longest answer (default: as engine.max_tokens)")
    add("--temperature", type=_as(Temperature), metavar="T", help="default: the verifier's generation config's")
    add("--retries", type=_as(NonNegativeInt), metavar="N", help="for a request that fails or stalls (default: 5)")
    add("--timeout", type=_as(Seconds), metavar="SECONDS", help="for one request (default: 1800)")


def _serve_states_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--folder", required=True, metavar="DIR", help="for the states; the trainers must see it under the same path")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=_as(Count), default=8000, metavar="N", help="default: %(default)s")


def _export_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--out", required=True, metavar="DIR", help="a new folder")
    add("--format", choices=["speculators", "plain"], help="plain is read by vLLM and SGLang (default: speculators)")
    add("--verifier", metavar="NAME", help=VERIFIER_HELP)
    add("--embeddings", action="store_true", help="include the embedding table, for an engine that cannot share it")
    add("--dtype", choices=get_args(Dtype), help="default: the source's")
    add("--draft-tokens", type=_as(DraftTokens), metavar="K", help="the draft length to store (default: the source's)")
    add("--rope-theta", type=_as(Theta), metavar="X", help="the theta that the head was trained with")
    add("--norm-output", type=_as(bool), metavar="true|false", help="whether it was trained on normed fed-back states")
    add("--trust-remote-code", action="store_true", help=TRUST_HELP)


def _check_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--verifier", metavar="NAME", help=VERIFIER_HELP)
    add("--engine", choices=["vllm", "sglang"], help="the engine that will serve it (default: vllm)")
    add("--tensor-parallel-size", type=_as(Count), metavar="N", help="as you will give it to vLLM (default: 1)")
    add("--prompts", metavar="SOURCE", help="also load the verifier, and predict vLLM's counters on these")
    add("--allowed-media-domains", type=_as(Domains), metavar="HOST,HOST", help=DOMAINS_HELP)
    add("--draft-tokens", type=_as(DraftLengths), metavar="K,K", help="default: the length that the head stores")
    add("--temperature", type=_as(Temperature), metavar="T", help="default: 0, greedy")
    add("--out", metavar="DIR", help="for each prompt's figures, and a page that shows where the drafts miss")
    add("--max-tokens", type=_as(Count), metavar="N", help="the longest answer (default: 256)")
    add("--trust-remote-code", action="store_true", help=TRUST_HELP)
    add("--json", action="store_true", help="print one JSON object")


def _push_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("repo_id", metavar="REPO_ID", help="owner/name")
    add("--public", action="store_true", help="default: private")
    add("--base-model", metavar="HUB_ID", help="the verifier's Hub id, if the head was trained on a local folder")
    add("--report", metavar="DIR", help="the output of `draftsmith evaluate`, for the model card")
    add("--license", "--licence", type=_as(License), metavar="ID", help="for the model card, such as apache-2.0")
    add("--force", action="store_true", help="upload it even if its run has found it not worth serving")
    add("--dry-run", action="store_true", help="upload nothing, and write the card to look at")
    add("--out", metavar="DIR", help="where a dry run writes the card (default: model-card)")


def _evaluate_flags(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--out", required=True, metavar="DIR", help="for report.json, report.md, its plots and vLLM's logs")
    add("--prompts", metavar="SOURCE", help="default: a small bundled set")
    add("--allowed-media-domains", type=_as(Domains), metavar="HOST,HOST", help=DOMAINS_HELP)
    add("--verifier", metavar="NAME", help=VERIFIER_HELP)
    add(
        "--draft-tokens",
        type=_as(DraftLengths),
        metavar="K,K",
        help="a server for each (default: 2,3,5, or 3 and a block head's own)",
    )
    add("--concurrency", type=_as(Counts), metavar="N,N", help="requests in flight (default: 1,8)")
    add("--repeats", type=_as(Count), metavar="N", help="timed passes over the prompts (default: 3)")
    add("--max-tokens", type=_as(Count), metavar="N", help="the longest answer (default: 256)")
    add("--temperature", type=_as(Temperature), metavar="T", help="default: a logged request's own, and else 0")
    add("--ngram", action="store_true", help="also time vLLM's n-gram drafting, which needs no head")
    add("--vllm", metavar="PATH", help="the vllm executable (default: vllm)")
    add("--vllm-args", type=shlex.split, metavar="TEXT", help="more for `vllm serve`: --vllm-args='--enforce-eager'")
    add("--url", help="a running server with the head, in place of starting one")
    add("--baseline-url", metavar="URL", help="a running server without it; with --url alone, nothing is timed")
    add("--hardware", metavar="TEXT", help="what the servers run on, for the report (default: this machine's device)")
    add("--trust-remote-code", action="store_true", help=TRUST_HELP)


def _as(kind: Any) -> Callable[[str], Any]:
    """An argparse `type` that validates a flag as the library function validates its keyword."""

    def read(text: str) -> Any:
        value = text.split(",") if kind in (Counts, DraftLengths) else text
        try:
            return read_as(kind, value)
        except UserError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return read
