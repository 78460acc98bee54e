"""A head's model card, which shows only measured figures and nothing private."""

import re
from collections.abc import Iterable, Sequence
from html import escape

from huggingface_hub import ModelCardData

from draftsmith.engine.counters import interval_text
from draftsmith.engine.support import ONE_KV_CACHE, PROBABILISTIC_NOTE
from draftsmith.errors import counted
from draftsmith.formats.config import NORM_FLAGS
from draftsmith.formats.folder import Pairing
from draftsmith.formats.record import Record
from draftsmith.heads.block.model import BlockSpec
from draftsmith.heads.kinds import TITLES, Spec

TAG = "draftsmith"


def model_card(
    spec: Spec, pairing: Pairing, serve_line: str, record: Record, evaluation: str | None, license: str | None
) -> str:
    base_model = pairing.verifier
    datasets = [source.hub_id for source in record.training.data if source.hub_id]
    data = ModelCardData(
        base_model=base_model,
        license=license,
        datasets=list(dict.fromkeys(datasets)) or None,
        tags=[spec.kind, "speculative-decoding", "vllm", TAG],
    )
    parts = [
        f"---\n{data.to_yaml()}\n---",
        f"# {TITLES[spec.kind]} head for {markdown_text(base_model)}",
        "A draft head for speculative decoding. It is served beside that model, and does not change its answers.",
        markdown_code(serve_line, "sh"),
        f"With this line, the head drafts {counted(pairing.draft_tokens, 'token')} in each round.",
    ]
    parts += _notes(spec, record)
    if record.validation:
        parts += _validation_section(record)
    if evaluation:
        parts.append(evaluation)
    if not (record.validation or evaluation):
        parts.append("Its acceptance has not been measured.")
    if record.training.data:
        rows = [
            (source.hub_id or "a file", f"{source.rows:,}", f"{source.tokens:,}", source.weight)
            for source in record.training.data
        ]
        parts += ["## Data", markdown_table(["source", "rows", "tokens", "weight"], rows)]
    parts += ["## Settings", markdown_table(["setting", "value"], _settings(spec, record).items())]
    return "\n\n".join(parts) + "\n"


def _notes(spec: Spec, record: Record) -> list[str]:
    """Paragraphs on what the head needs from vLLM, and on where it comes from."""
    parts = []
    if record.oldest_vllm:
        parts.append(f"It needs vLLM {markdown_text(record.oldest_vllm)} or newer.")
    if record.probabilistic_drafts:
        parts.append(PROBABILISTIC_NOTE)
    if isinstance(spec, BlockSpec):
        parts.append("Before vLLM 0.35, it needs the V2 model runner: set `VLLM_USE_V2_MODEL_RUNNER=1`.")
    if record.needs_one_kv_cache:
        parts.append(f"The head has a sliding window. Without `{ONE_KV_CACHE}`, that costs vLLM KV capacity.")
    if record.verifier_has_min_p:
        parts.append("That model samples with a min-p, which vLLM accepts beside a head only from 0.35 on.")
    if record.custom_chat_template:
        parts.append("It was trained with a chat template other than that model's own, which is not published here.")
    if record.withheld_arguments:
        names = markdown_text(", ".join(record.withheld_arguments))
        parts.append(f"The serve line lacks these arguments of its training, whose values are not published: {names}.")
    parent = record.training.parent
    if parent:
        name = markdown_text(parent.hub_id or "another head")
        parts.append(f"It was fine-tuned from {name} (digest {markdown_text(parent.digest)}).")
    return parts


def _settings(spec: Spec, record: Record) -> dict[str, object]:
    settings: dict[str, object] = {
        "aux layers": ", ".join(map(str, spec.aux_layers)),
        "draft vocabulary": f"{spec.draft_vocab_size:,}",
    }
    names = ("layers", "block_size", "markov_rank") if isinstance(spec, BlockSpec) else (*NORM_FLAGS, "qk_norm")
    for name in names:
        settings[name] = getattr(spec, name)
    settings["sliding window"] = spec.window or "none"
    for name, value in record.training.settings.items():
        if value is not None:
            settings[name] = value
    return settings


def _validation_section(record: Record) -> list[str]:
    ngram = record.verdict.ngram if record.verdict else None
    all_scores = {
        "": record.validation,
        ", likeliest drafts": record.sampled_validation,
        ", probabilistic drafts": record.probabilistic_validation,
        ", n-gram drafting without the head": ngram.counters if ngram else None,
    }
    rows = []
    for suffix, score in all_scores.items():
        if not score:
            continue
        decoding = f"temperature {score.temperature}" if score.temperature else "greedy"
        rates = ", ".join(f"{rate:.1%}" for rate in score.rates)
        length = f"{score.acceptance_length:.3f}"
        interval = interval_text(score.interval)
        rows.append((decoding + suffix, len(score.rates), length, interval, rates, f"{score.drafts:,}"))
    header = ["decoding", "draft tokens", "acceptance length", "95% interval", "accepted by position", "rounds"]
    return [
        "## Acceptance in training",
        "Counted as vLLM counts, on the base model's own answers to held-out prompts.",
        markdown_table(header, rows),
    ]


def markdown_text(value: object) -> str:
    """Escape a value, so that no user's text is read as markup, a link or a mention."""
    one_line = " ".join(str(value).split())
    return re.sub(r"([\\`*_\[\]|$~@:!])", r"\\\1", escape(one_line, quote=False))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[markdown_text(cell) for cell in header], ["---"] * len(header)]
    for row in rows:
        lines.append([markdown_text(cell) for cell in row])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def markdown_code(code: str, language: str) -> str:
    most_backticks = max(map(len, re.findall("`+", code)), default=0)
    fence = "`" * max(3, most_backticks + 1)
    return f"{fence}{language}\n{code}\n{fence}"
