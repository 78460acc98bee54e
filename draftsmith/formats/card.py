"""A head's model card. Its figures are those that training and `evaluate` measured, and no others."""

from typing import Any

from huggingface_hub import ModelCardData

from draftsmith.formats import markdown
from draftsmith.formats.config import NORM_FLAGS
from draftsmith.spec import HeadSpec


def model_card(spec: HeadSpec, base_model: str, serve_line: str, record: dict[str, Any], evaluation: str | None) -> str:
    training = record.get("training", {})
    sources = training.get("data", [])
    data = ModelCardData(
        base_model=base_model,
        datasets=[source["hub_id"] for source in sources if source["hub_id"]] or None,
        tags=["eagle3", "speculative-decoding", "vllm", "draftsmith"],
    )
    parts = [
        f"---\n{data.to_yaml()}\n---",
        f"# Eagle3 head for {markdown.text(base_model)}",
        "A draft head for speculative decoding. It is served beside that model, and does not change its answers.",
        markdown.code_block(serve_line, "sh"),
    ]
    if oldest := record.get("oldest_vllm"):
        parts.append(f"It needs vLLM {markdown.text(oldest)} or newer.")
    if record.get("custom_chat_template"):
        parts.append("It was trained with a chat template other than that model's own, which is not published here.")
    if "validation" in record:
        parts += _validation(record)
    if evaluation:
        parts.append(evaluation)
    if not ("validation" in record or evaluation):
        parts.append("Its acceptance has not been measured.")
    if sources:
        rows = [(s["hub_id"] or "a file", f"{s['rows']:,}", f"{s['tokens']:,}", s["weight"]) for s in sources]
        parts += ["## Data", markdown.table(["source", "rows", "tokens", "weight"], rows)]

    shape = {"aux layers": ", ".join(map(str, spec.aux_layers)), "draft vocabulary": f"{spec.draft_vocab_size:,}"}
    flags = {flag: getattr(spec, flag) for flag in (*NORM_FLAGS, "qk_norm")}
    settings = {key: value for key, value in training.get("settings", {}).items() if value is not None}
    parts += ["## Settings", markdown.table(["setting", "value"], (shape | flags | settings).items())]
    return "\n\n".join(parts) + "\n"


def _validation(record: dict[str, Any]) -> list[str]:
    runs = {"greedy": record["validation"]}
    if sampled := record.get("sampled_validation"):
        runs[f"temperature {sampled['temperature']}"] = sampled
    rows = []
    for name, run in runs.items():
        rates = ", ".join(f"{count / max(run['drafts'], 1):.1%}" for count in run["accepted_per_position"])
        rows.append((name, f"{run['acceptance_length']:.3f}", rates, f"{run['drafts']:,}"))
    return [
        "## Acceptance in training",
        "Counted as vLLM counts, on the base model's own answers to held-out prompts.",
        markdown.table(["decoding", "acceptance length", "accepted by position", "rounds"], rows),
    ]
