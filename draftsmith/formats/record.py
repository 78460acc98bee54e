"""draftsmith.json: how a head was trained, how it has scored, and what its serve line needs."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, JsonValue
from transformers import PreTrainedConfig

from draftsmith.engine.counters import TOO_RARE, Counters, Interval
from draftsmith.engine.support import Format, needs_one_kv_cache, oldest_vllm
from draftsmith.errors import UserError, first_line
from draftsmith.files import FORMAT_VERSION, read_json, require_known_format, write_json
from draftsmith.heads.kinds import Spec
from draftsmith.pretrained import read_generation_config
from draftsmith.recipe.schema import VerifierSettings

RECORD = "draftsmith.json"
NGRAM_WINS = (
    "vLLM's n-gram drafting, which needs no head, is expected to be at least as fast. See docs/low-acceptance.md."
)


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Rival(_Part):
    """Another way to draft, on the same answers as the head."""

    counters: Counters
    speed_up: float
    lead: Interval | None = None  # 95%, of the head's acceptance length minus this one, paired by conversation


class Verdict(_Part):
    """A head against its rivals, at the traffic's temperature. Speed-ups are estimates for a lightly loaded GPU."""

    speed_up: float
    ngram: Rival | None = None
    parent: Rival | None = None

    @property
    def objection(self) -> str | None:
        if self.speed_up <= 1:
            return TOO_RARE
        if self.ngram and self.speed_up <= self.ngram.speed_up:
            return NGRAM_WINS
        return None


class Scores(_Part):
    """The result of one validation: vLLM's counters on the held-out prompts."""

    step: int | None = None
    validation: Counters | None = None  # greedy
    sampled_validation: Counters | None = None
    probabilistic_validation: Counters | None = None  # on the same sampled answers, if the head samples its drafts too
    probabilistic_drafts: bool | None = None  # whether those clearly win, so that the serve line asks for them
    verdict: Verdict | None = None
    validation_by_source: dict[int, Counters] | None = None  # by number, from 1, because a file's name can be private
    validation_by_length: dict[str, Counters] | None = None  # by the tokens in the prompt
    validation_by_kind: dict[str, Counters] | None = None  # the answers that call a tool, and the others

    @property
    def served(self) -> Counters | None:
        """What the serve line delivers at the traffic's temperature."""
        if self.probabilistic_drafts:
            return self.probabilistic_validation
        return self.sampled_validation or self.validation

    @property
    def objection(self) -> str | None:
        """Why the head is not worth serving, as far as these scores show."""
        if self.verdict:
            return self.verdict.objection
        if self.served and not self.served.can_pay:
            return TOO_RARE
        return None

    def as_dict(self) -> dict[str, JsonValue]:
        return self.model_dump(mode="json", exclude_none=True)


class SourceUse(_Part):
    hub_id: str | None = None
    rows: int
    tokens: int
    weight: float


class Parent(_Part):
    """The head that a warm start began with. A folder's name can be private, so a local head has only a digest."""

    digest: str
    hub_id: str | None = None


class Training(_Part):
    parent: Parent | None = None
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
    needs_one_kv_cache: bool = False
    mm_processor_kwargs: dict[str, JsonValue] = {}
    media_io_kwargs: dict[str, dict[str, JsonValue]] = {}
    outer_video_markers: bool = False
    chat_template_kwargs: dict[str, JsonValue] = {}
    chat_template: str | None = None  # the template's text, if it was not the verifier's own
    custom_chat_template: bool = False  # the head had a `chat_template`, and `push` has left it out
    withheld_arguments: list[str] = []  # of the template and the processor, whose texts `push` has left out
    training: Training = Training()
    same_head_as: list[str] | None = None  # the digests of the heads from which this differs only in its draft length

    def replace(self, **changes: object) -> "Record":
        return Record.model_validate(dict(self) | changes)

    def served_with(self, spec: Spec, form: Format, verifier: VerifierSettings, config: PreTrainedConfig) -> "Record":
        """This record, with the serve options that follow from the head's shape and the verifier."""
        has_min_p = bool(read_generation_config(verifier, config).min_p)
        return self.replace(
            oldest_vllm=oldest_vllm(spec, form, config, has_min_p),
            verifier_revision=verifier.revision,
            verifier_has_code=verifier.trust_remote_code or self.verifier_has_code,
            verifier_has_min_p=has_min_p,
            needs_one_kv_cache=needs_one_kv_cache(spec, config),
        )


def write_record(folder: Path, record: Record) -> None:
    write_json(folder / RECORD, record.replace(format_version=FORMAT_VERSION).as_dict())


def read_record(folder: Path) -> Record:
    path = folder / RECORD
    try:
        values = read_json(path) if path.exists() else {}
        require_known_format(values, path)
        return Record.model_validate(values)
    except (ValueError, TypeError) as error:
        advice = "Restore it. Without it, the head is read as another trainer's."
        raise UserError(f"{path} is damaged: {first_line(error)}\n{advice}") from None
