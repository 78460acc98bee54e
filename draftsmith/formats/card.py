"""A head's model card. Its figures are those that training and `evaluate` measured, and no others."""

from huggingface_hub import ModelCardData

from draftsmith.formats import markdown
from draftsmith.formats.config import NORM_FLAGS
from draftsmith.formats.record import Record, Score
from draftsmith.spec import HeadSpec


def model_card(spec: HeadSpec, base_model: str, serve_line: str, record: Record, evaluation: str | None) -> str:
    sources = record.training.data
    data = ModelCardData(
        base_model=base_model,
        datasets=[source.hub_id for source in sources if source.hub_id] or None,
        tags=["eagle3", "speculative-decoding", "vllm", "draftsmith"],
    )
    parts = [
        f"---\n{data.to_yaml()}\n---",
        f"# Eagle3 head for {markdown.text(base_model)}",
        "A draft head for speculative decoding. It is served beside that model, and does not change its answers.",
        markdown.code_block(serve_line, "sh"),
    ]
    if record.oldest_vllm:
        parts.append(f"It needs vLLM {markdown.text(record.oldest_vllm)} or newer.")
    if record.custom_chat_template:
        parts.append("It was trained with a chat template other than that model's own, which is not published here.")
    if scores := [score for score in (record.validation, record.sampled_validation) if score]:
        parts += _validation(scores)
    if evaluation:
        parts.append(evaluation)
    if not (scores or evaluation):
        parts.append("Its acceptance has not been measured.")
    if sources:
        rows = [(s.hub_id or "a file", f"{s.rows:,}", f"{s.tokens:,}", s.weight) for s in sources]
        parts += ["## Data", markdown.table(["source", "rows", "tokens", "weight"], rows)]

    shape = {"aux layers": ", ".join(map(str, spec.aux_layers)), "draft vocabulary": f"{spec.draft_vocab_size:,}"}
    flags = {flag: getattr(spec, flag) for flag in (*NORM_FLAGS, "qk_norm")}
    settings = {key: value for key, value in record.training.settings.items() if value is not None}
    parts += ["## Settings", markdown.table(["setting", "value"], (shape | flags | settings).items())]
    return "\n\n".join(parts) + "\n"


def _validation(scores: list[Score]) -> list[str]:
    rows = []
    for score in scores:
        name = f"temperature {score.temperature}" if score.temperature else "greedy"
        rates = ", ".join(f"{count / max(score.drafts, 1):.1%}" for count in score.accepted_per_position)
        rows.append((name, f"{score.acceptance_length:.3f}", rates, f"{score.drafts:,}"))
    return [
        "## Acceptance in training",
        "Counted as vLLM counts, on the base model's own answers to held-out prompts.",
        markdown.table(["decoding", "acceptance length", "accepted by position", "rounds"], rows),
    ]
