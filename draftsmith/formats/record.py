"""draftsmith.json: how a head was trained, how well it did, and what serving it takes. It is published."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, JsonValue

from draftsmith.errors import UserError, first_line
from draftsmith.files import read_json, write_json

FORMAT_VERSION = 1
RECORD = "draftsmith.json"


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Score(_Part):
    """vLLM's counters on the held-out prompts."""

    drafts: int
    accepted_per_position: tuple[int, ...]
    acceptance_length: float
    temperature: float | None = None


class Scores(_Part):
    step: int | None = None
    validation: Score | None = None  # greedy
    sampled_validation: Score | None = None
    validation_by_source: dict[int, Score] | None = None  # numbered from 1, because a file's name can be private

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
    """All defaults for another trainer's head, which has no such file."""

    format_version: int = 0
    oldest_vllm: str | None = None
    verifier_revision: str | None = None
    verifier_fingerprint: str | None = None
    verifier_has_code: bool = False
    verifier_has_min_p: bool = False
    mm_processor_kwargs: dict[str, JsonValue] = {}
    chat_template_kwargs: dict[str, JsonValue] = {}
    chat_template: str | None = None  # the text, if it was not the verifier's own
    custom_chat_template: bool = False  # there was such a text, and `push` has left it out
    training: Training = Training()

    def replace(self, **changes: object) -> "Record":
        return Record.model_validate(dict(self) | changes)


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
