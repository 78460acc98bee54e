"""Publishing a head on the Hugging Face Hub, with its model card."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import HfApi, hf_hub_download

from draftsmith.downloads import UNLOADABLE
from draftsmith.engine.support import serve_command
from draftsmith.errors import UserError, first_line
from draftsmith.files import (
    is_hub_id,
    read_json,
    read_json_or_empty,
    refuse_to_overwrite,
    require_known_format,
    user_path,
)
from draftsmith.formats.card import TAG, model_card
from draftsmith.formats.convert import import_head, write_head
from draftsmith.formats.drafters import block_kind
from draftsmith.formats.folder import HeadFiles, read_folder
from draftsmith.formats.record import Record
from draftsmith.heads.kinds import TITLES
from draftsmith.recipe.arguments import Kind, License, checked
from draftsmith.recipe.secrets import public_template_arguments, public_values

# An earlier head's weight files. They are deleted, because a loader would prefer them to model.safetensors.
OLD_WEIGHTS = ["model.safetensors.index.json", "model-*.safetensors", "pytorch_model*"]
CARD = "README.md"
CARD_FOLDER = "model-card"
MODEL_FILES = ("config.json", ".safetensors", ".bin", ".gguf", ".pt", ".pth", ".ckpt", ".onnx", ".h5", ".npz")
OTHER_DRAFTERS = "(?i)dflash|dspark|peagle|parallel_draft|pard_token|ptd_token|mask_token|block_size"
ADVICE_BY_STATUS = {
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
    license: License | None = None,
    dry_run: bool = False,
    out: str | Path | None = None,
    force: bool = False,
) -> str:
    """Upload the head and a model card in one commit, and return the repository's URL.

    A dry run sends nothing. It writes the card and its plots to the folder `out`, and returns the card's path.
    A head that its own validation has found useless is uploaded only with `force`.
    """
    if out and not dry_run:
        raise UserError("--out is where a dry run writes the card. Add --dry-run, or leave out --out.")
    _require_hub_id(repo_id)
    files = read_folder(head)
    if not (dry_run or force):
        require_worth_serving(files.record, repo_id)
    spec, tensors = import_head(files, None)
    verifier_id = base_model_id(files.pairing.verifier, base_model, "--base-model")
    pairing = replace(files.pairing, verifier=verifier_id)
    # Another trainer's "models/mine" could be a Hub id or a folder. draftsmith writes a folder's absolute path.
    may_be_a_folder = not (base_model or files.record.format_version)
    if may_be_a_folder and not dry_run:
        with _explained(f"Cannot look up {verifier_id}"):
            is_on_hub = HfApi().repo_exists(verifier_id)
        if not is_on_hub:
            raise UserError(f"The head's verifier, {verifier_id}, is not on the Hub. Give its id with --base-model.")
    record = _public(files.record)
    verifier = replace(files, record=record).verifier(verifier_id)
    record = record.replace(verifier_revision=verifier.revision)
    line = serve_command(repo_id, verifier, record, pairing.draft_tokens, spec.kind)

    # Only what is written here goes up, whatever else lies in the head's folder.
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        evaluation = _evaluation_section(user_path(report), files, folder) if report else None
        (folder / CARD).write_text(model_card(spec, pairing, line, record, evaluation, license), "utf-8")
        if dry_run:
            return str(_keep_card(folder, user_path(out or CARD_FOLDER)))
        write_head(folder, spec, tensors, files.form, pairing, record)
        url = open_repository(repo_id, public=public, kind=spec.kind)
        with _explained(f"The upload to {repo_id} failed, and the head is still in {files.location}"):
            HfApi().upload_folder(
                repo_id=repo_id,
                folder_path=folder,
                commit_message=f"Upload the {TITLES[spec.kind]} head",
                delete_patterns=OLD_WEIGHTS,
            )
    return url


def require_worth_serving(record: Record, repo_id: str) -> None:
    if record.objection:
        problem = f"The head has not been pushed to {repo_id}, where it might replace a good one. {record.objection}"
        raise UserError(f"{problem}\n`draftsmith push --force` uploads it all the same.")


def _keep_card(written: Path, out: Path) -> Path:
    """Copy a dry run's card and plots to `out`. They may replace an earlier card, but no other README."""
    card = out / CARD
    has_earlier_card = card.exists() and f"\n- {TAG}\n".encode() in card.read_bytes()
    if not has_earlier_card:
        refuse_to_overwrite(out, sorted(file.name for file in written.iterdir()), "Give --out another folder.")
    out.mkdir(parents=True, exist_ok=True)
    for file in written.iterdir():
        shutil.copyfile(file, out / file.name)
    return card


def _require_hub_id(repo_id: str) -> None:
    if not is_hub_id(repo_id):
        raise UserError(f"'{repo_id}' is not a Hub id. Write it as owner/name.")


def open_repository(repo_id: str, *, public: bool, kind: Kind) -> str:
    """Create the repository if need be. Refuse it if it is read-only, has another visibility, or holds a model."""
    _require_hub_id(repo_id)
    api = HfApi()
    with _explained(f"Cannot write to {repo_id}"):
        url = api.create_repo(repo_id, private=not public, exist_ok=True)
        api.auth_check(repo_id, write=True)
        info = api.model_info(repo_id)
        if info.private == public:
            if public:
                raise UserError(f"{repo_id} exists and is private. Make it public on the Hub, or choose another name.")
            raise UserError(f"{repo_id} exists and is public. Ask for a public upload, or choose another name.")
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
        return block_kind(config) == kind
    if any(re.search(OTHER_DRAFTERS, key) and value not in (None, False) for key, value in config.items()):
        return False
    if "speculators_model_type" in config:
        return config["speculators_model_type"] == "eagle3"
    architectures = str(config.get("architectures"))
    is_eagle3 = "Eagle3" in architectures or ("draft_vocab_size" in config and "ForCausalLM" in architectures)
    return is_eagle3 and not re.search(OTHER_DRAFTERS, architectures)


def base_model_id(verifier: str, given: str | None, option: str) -> str:
    name = given or verifier
    if not is_hub_id(name) or (not given and Path(name).exists()):  # a relative folder can look like a Hub id
        raise UserError(
            f"A published head needs its verifier's Hub id, not a folder. Give it with {option}=owner/name."
        )
    return name


def _evaluation_section(report: Path, files: HeadFiles, folder: Path) -> str:
    """Copy an evaluation's plots, and return its text as a section of the card."""
    try:
        summary = read_json(report / "report.json")
        text = (report / "report.md").read_text("utf-8")
    except (OSError, ValueError) as error:
        raise UserError(f"{report} is not the output of `draftsmith evaluate`: {first_line(error)}") from None
    require_known_format(summary, report / "report.json")
    if summary.get("head_digest") not in files.equivalent_digests:
        raise UserError(f"The report in {report} is of another head. Evaluate this one, or leave out --report.")
    for plot in re.findall(r"^!\[.*\]\((\w+\.png)\)$", text, re.MULTILINE):
        shutil.copy(report / plot, folder)
    return re.sub(r"^#", "##", text.strip(), flags=re.MULTILINE)


def _public(record: Record) -> Record:
    """A template or its arguments can hold a private system prompt, so the card only says that they are left out."""
    arguments = record.chat_template_kwargs | record.mm_processor_kwargs
    template_arguments = public_template_arguments(record.chat_template_kwargs)
    processor_arguments = public_values(record.mm_processor_kwargs)
    public = template_arguments | processor_arguments
    withheld = [name for name in arguments if public.get(name) != arguments[name]]
    return record.replace(
        chat_template=None,
        custom_chat_template=bool(record.chat_template) or record.custom_chat_template,
        withheld_arguments=[*record.withheld_arguments, *withheld],
        chat_template_kwargs=template_arguments,
        mm_processor_kwargs=processor_arguments,
    )


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    """Turn an error of the Hub's into a message that begins with `failure` and ends with advice."""
    try:
        yield
    except UNLOADABLE as error:
        cause = error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error
        response = getattr(cause, "response", None)
        status = getattr(response, "status_code", 0)
        advice = ADVICE_BY_STATUS.get(status, "Run the command again once that is fixed.")
        raise UserError(f"{failure}: {first_line(cause)}\n{advice}") from None
