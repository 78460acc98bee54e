"""Publishing a head on the Hugging Face Hub, with a model card that shows only measured figures."""

import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from huggingface_hub import HfApi, ModelCardData, hf_hub_download

from draftsmith.downloads import UNLOADABLE
from draftsmith.engine.counters import Counters
from draftsmith.engine.support import serve_command
from draftsmith.errors import UserError, first_line
from draftsmith.files import is_hub_id, read_json, read_json_or_empty, user_path
from draftsmith.formats.config import NORM_FLAGS
from draftsmith.formats.convert import import_head, write_head
from draftsmith.formats.folder import HeadFiles, Record, read_folder
from draftsmith.heads.block.model import BlockSpec
from draftsmith.heads.kinds import TITLES, Spec
from draftsmith.recipe.arguments import Kind, checked

# An earlier head's weight files. They are deleted, because a loader would prefer them to model.safetensors.
OLD_WEIGHTS = ["model.safetensors.index.json", "model-*.safetensors", "pytorch_model*"]
MODEL_FILES = ("config.json", ".safetensors", ".bin", ".gguf", ".pt", ".pth", ".ckpt", ".onnx", ".h5", ".npz")
OTHER_DRAFTERS = "(?i)dflash|dspark|peagle|parallel_draft|pard_token|ptd_token|mask_token|block_size"
STATUS_MENDS = {
    401: "The Hub does not accept your token. Run `hf auth login`, or set HF_TOKEN.",
    403: "Your token may not write there. Use a write token, and your own name or your organisation's.",
}


@checked
def push(
    head: str | Path,
    repo_id: str,
    *,
    public: bool = False,
    base_model: str | None = None,
    report: str | Path | None = None,
) -> str:
    """Upload the head and a model card in one commit, and return the repository's URL."""
    files = read_folder(head)
    spec, tensors = import_head(files, None)
    pairing = replace(files.pairing, verifier=base_model_id(files.pairing.verifier, base_model, "--base-model"))
    # Another trainer's "models/mine" could be a Hub id or a folder. draftsmith writes a folder's absolute path.
    with _explained(f"Cannot look up {pairing.verifier}"):
        if not (base_model or files.record.format_version or HfApi().repo_exists(pairing.verifier)):
            raise UserError(
                f"The head's verifier, {pairing.verifier}, is not on the Hub. Give its id with --base-model."
            )
    record = _public(files.record)
    verifier = replace(files, record=record).verifier(pairing.verifier)
    record = record.replace(verifier_revision=verifier.revision)
    line = serve_command(repo_id, files.form, verifier, record, pairing.draft_tokens, spec.kind)

    # Only what is written here goes up, whatever else lies in the head's folder.
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_head(folder, spec, tensors, files.form, pairing, record)
        evaluation = _evaluation_section(user_path(report), files, folder) if report else None
        (folder / "README.md").write_text(model_card(spec, pairing.verifier, line, record, evaluation), "utf-8")
        url = open_repository(repo_id, public=public, kind=spec.kind)
        with _explained(f"The upload to {repo_id} failed, and the head is still in {files.location}"):
            commit: Any = {"commit_message": f"Upload the {TITLES[spec.kind]} head", "delete_patterns": OLD_WEIGHTS}
            HfApi().upload_folder(repo_id=repo_id, folder_path=folder, **commit)
    return url


def open_repository(repo_id: str, *, public: bool, kind: Kind) -> str:
    """Create the repository if need be. Refuse it if it is read-only, has another visibility, or holds a model."""
    if not is_hub_id(repo_id):
        raise UserError(f"'{repo_id}' is not a Hub id. Write it as owner/name.")
    api = HfApi()
    with _explained(f"Cannot write to {repo_id}"):
        url = api.create_repo(repo_id, private=not public, exist_ok=True)
        api.auth_check(repo_id, write=True)
        if (info := api.model_info(repo_id)).private == public:
            state, mend = ("private", "Make it public on the Hub") if public else ("public", "Ask for a public upload")
            raise UserError(f"{repo_id} exists and is {state}. {mend}, or choose another name.")
        names = [file.rfilename for file in info.siblings or []]
        has_model = any(name.endswith(MODEL_FILES) for name in names)
        if has_model and not ("config.json" in names and _holds_a_head(repo_id, kind)):
            problem = f"{repo_id} holds a model that is no {TITLES[kind]} head, and would lose it."
            raise UserError(f"{problem} Choose another name.")
    return str(url)


def _holds_a_head(repo_id: str, kind: Kind) -> bool:
    """Other kinds of drafter, such as DFlash and P-EAGLE, share fields with an Eagle3 head, and must not pass."""
    config = read_json_or_empty(Path(hf_hub_download(repo_id, "config.json")))
    if kind != "eagle3":
        return HeadFiles(repo_id, config, {}, Record()).kind == kind
    if any(re.search(OTHER_DRAFTERS, key) and value not in (None, False) for key, value in config.items()):
        return False
    if "speculators_model_type" in config:
        return config["speculators_model_type"] == "eagle3"
    architectures = str(config.get("architectures"))
    is_eagle3 = "Eagle3" in architectures or ("draft_vocab_size" in config and "ForCausalLM" in architectures)
    return is_eagle3 and not re.search(OTHER_DRAFTERS, architectures)


def base_model_id(verifier: str, given: str | None, option: str) -> str:
    name = given or verifier
    if not is_hub_id(name) or (not given and Path(name).exists()):
        raise UserError(
            f"A published head needs its verifier's Hub id, not a folder. Give it with {option}=owner/name."
        )
    return name


def _evaluation_section(report: Path, files: HeadFiles, folder: Path) -> str:
    """Copy an evaluation's plots, and return its text as a section of the card."""
    try:
        summary, text = read_json(report / "report.json"), (report / "report.md").read_text("utf-8")
    except (OSError, ValueError) as error:
        raise UserError(f"{report} is not the output of `draftsmith evaluate`: {first_line(error)}") from None
    if summary.get("head_digest") != files.digest:
        raise UserError(f"The report in {report} is of another head. Evaluate this one, or leave out --report.")
    for plot in re.findall(r"\]\((\w+\.png)\)", text):
        shutil.copy(report / plot, folder)
    return re.sub(r"^#", "##", text.strip(), flags=re.MULTILINE)


def _public(record: Record) -> Record:
    """A template file can hold a private system prompt, so the card only says that there was one."""
    return record.replace(
        chat_template=None,
        custom_chat_template=bool(record.chat_template) or record.custom_chat_template,
        chat_template_kwargs=_without_prose(record.chat_template_kwargs),
        mm_processor_kwargs=_without_prose(record.mm_processor_kwargs),
    )


def _without_prose(arguments: dict[str, Any]) -> dict[str, Any]:
    """Keep only switches, numbers and single words, because an option can be a private prompt or a path."""
    kept = {key: _without_prose(value) for key, value in arguments.items() if isinstance(value, dict)}
    return kept | {
        key: value for key, value in arguments.items() if re.fullmatch(r"[\w.-]{1,32}|[\d.,\[\] ]+", str(value))
    }


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    try:
        yield
    except UNLOADABLE as error:
        cause = error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error
        status = getattr(getattr(cause, "response", None), "status_code", 0)
        mend = STATUS_MENDS.get(status, "Run the command again once that is mended.")
        raise UserError(f"{failure}: {first_line(cause)}\n{mend}") from None


def model_card(spec: Spec, base_model: str, serve_line: str, record: Record, evaluation: str | None) -> str:
    sources = record.training.data
    data = ModelCardData(
        base_model=base_model,
        datasets=[source.hub_id for source in sources if source.hub_id] or None,
        tags=[spec.kind, "speculative-decoding", "vllm", "draftsmith"],
    )
    parts = [
        f"---\n{data.to_yaml()}\n---",
        f"# {TITLES[spec.kind]} head for {markdown_text(base_model)}",
        "A draft head for speculative decoding. It is served beside that model, and does not change its answers.",
        markdown_code(serve_line, "sh"),
    ]
    if record.oldest_vllm:
        parts.append(f"It needs vLLM {markdown_text(record.oldest_vllm)} or newer.")
    if record.verifier_has_min_p:
        parts.append("That model samples with a min-p, which vLLM accepts beside a head only from 0.35 on.")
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
        parts += ["## Data", markdown_table(["source", "rows", "tokens", "weight"], rows)]

    shape = {"aux layers": ", ".join(map(str, spec.aux_layers)), "draft vocabulary": f"{spec.draft_vocab_size:,}"}
    names = ("layers", "block_size", "markov_rank") if isinstance(spec, BlockSpec) else (*NORM_FLAGS, "qk_norm")
    flags = {name: getattr(spec, name) for name in names}
    settings = {key: value for key, value in record.training.settings.items() if value is not None}
    parts += ["## Settings", markdown_table(["setting", "value"], (shape | flags | settings).items())]
    return "\n\n".join(parts) + "\n"


def _validation(scores: list[Counters]) -> list[str]:
    rows = []
    for score in scores:
        name = f"temperature {score.temperature}" if score.temperature else "greedy"
        rates = ", ".join(f"{rate:.1%}" for rate in score.rates)
        rows.append((name, f"{score.acceptance_length:.3f}", rates, f"{score.drafts:,}"))
    return [
        "## Acceptance in training",
        "Counted as vLLM counts, on the base model's own answers to held-out prompts.",
        markdown_table(["decoding", "acceptance length", "accepted by position", "rounds"], rows),
    ]


def markdown_text(value: object) -> str:
    """Escape a value, so that no user's text is read as markup, a link or a mention."""
    return re.sub(r"([\\`*_\[\]|$~@:!])", r"\\\1", escape(" ".join(str(value).split()), quote=False))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [
        [markdown_text(cell) for cell in header],
        ["---"] * len(header),
        *([markdown_text(cell) for cell in row] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def markdown_code(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"
