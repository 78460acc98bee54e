"""draftsmith.json, the record that is published with a head: how it was trained, its scores, and how to serve it."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, JsonValue
from transformers import PreTrainedConfig

from draftsmith.engine.counters import Counters
from draftsmith.engine.support import Format, oldest_vllm
from draftsmith.errors import UserError, first_line
from draftsmith.files import read_json, write_json
from draftsmith.heads.eagle3.model import HeadSpec
from draftsmith.recipe.schema import VerifierSettings
from draftsmith.verifier.answers import read_generation_config

FORMAT_VERSION = 1
RECORD = "draftsmith.json"


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Scores(_Part):
    """The result of one validation: vLLM's counters on the held-out prompts."""

    step: int | None = None
    validation: Counters | None = None  # greedy
    sampled_validation: Counters | None = None
    validation_by_source: dict[int, Counters] | None = None  # by number, from 1, because a file's name can be private

    def as_dict(self) -> dict[str, JsonValue]:
        return self.model_dump(mode="json", exclude_none=True)


class SourceUse(_Part):
    hub_id: str | None = None
    rows: int
    tokens: int
    weight: float


class Training(_Part):
    data: list[SourceUse] = []
    settings: dict[str, JsonValue] = {}


class Record(Scores):
    """The content of draftsmith.json. Another trainer's head has no such file, and gets the defaults."""

    format_version: int = 0
    oldest_vllm: str | None = None
    verifier_revision: str | None = None
    verifier_fingerprint: str | None = None
    verifier_has_code: bool = False
    verifier_has_min_p: bool = False
    mm_processor_kwargs: dict[str, JsonValue] = {}
    chat_template_kwargs: dict[str, JsonValue] = {}
    chat_template: str | None = None  # the template's text, if it was not the verifier's own
    custom_chat_template: bool = False  # the head had a `chat_template`, and `push` has left it out
    training: Training = Training()

    def replace(self, **changes: object) -> "Record":
        return Record.model_validate(dict(self) | changes)

    def served_with(
        self, spec: HeadSpec, form: Format, verifier: VerifierSettings, config: PreTrainedConfig
    ) -> "Record":
        """This record, with the serve options that follow from the head's shape and the verifier."""
        return self.replace(
            oldest_vllm=oldest_vllm(spec, form, config),
            verifier_revision=verifier.revision,
            verifier_has_code=verifier.trust_remote_code or self.verifier_has_code,
            verifier_has_min_p=bool(read_generation_config(verifier, config).min_p),
        )


def write_record(folder: Path, record: Record) -> None:
    write_json(folder / RECORD, record.replace(format_version=FORMAT_VERSION).as_dict())


def read_record(folder: Path) -> Record:
    path = folder / RECORD
    try:
        values = read_json(path) if path.exists() else {}
        if isinstance(values, dict) and values.get("format_version", 0) > FORMAT_VERSION:
            raise UserError(f"{folder} was written by a newer draftsmith. Upgrade to read it.")
        return Record.model_validate(values)
    except (ValueError, TypeError) as error:
        mend = "Restore it. Without it, the head is read as another trainer's."
        raise UserError(f"{path} is damaged: {first_line(error)}\n{mend}") from None
