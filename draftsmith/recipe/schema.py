"""Every setting, with its default, its limits and its description. `make docs` copies them into docs/settings.md."""

import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)
from pydantic.types import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from draftsmith.files import user_path
from draftsmith.recipe.arguments import DEFAULT_DRAFT_TOKENS, MAX_DRAFT_TOKENS, Domains, DraftTokens, Kind, License

USUAL_PACKS_PER_UPDATE = 8  # which 1, 2, 4 or 8 GPUs share evenly
USUAL_PACK_TOKENS = 4096
USUAL_EPOCHS = 2
LARGEST_UPDATE = 49152  # tokens; a derived update is larger only if its ranks or its prefix trees need that
SHORTEST_WINDOW = 2 * MAX_DRAFT_TOKENS

Text = Annotated[str, Field(min_length=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Switch = bool | Literal["auto"]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="wrap")
    @classmethod
    def a_switch_is_no_number(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        """Python counts true as 1, so `learning_rate=true` would pass."""
        value = validate(given)
        pairs = [(given, value)]
        if isinstance(given, list):
            pairs = list(zip(given, value, strict=False))
        for before, after in pairs:
            if isinstance(before, bool) and not isinstance(after, bool):
                raise ValueError("it takes a number, not true or false")
        return value


class VideoSampling(Section):
    """How frames are taken from a video, under the names and with the defaults of vLLM's `--media-io-kwargs`."""

    fps: PositiveFloat | None = None
    """The frames to take from each second of a file, up to 30; 2 if unset. For a list of frames, their rate; 1 if
    unset."""

    min_frames: PositiveInt = 4
    """The fewest frames to take from a file."""

    max_frames: PositiveInt = 768
    """The most frames to take from a file."""

    num_frames: Annotated[int, Field(ge=-1)] = 32
    """The most frames to use of a list of frames. -1 uses them all."""


class VerifierSettings(Section):
    name: Text
    """A Hub id or a local folder."""

    revision: Text | None = None
    """A Hub branch, tag or commit."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`float32`, `bfloat16` or `float16`. `auto` is half precision on a GPU that has bfloat16, and else `float32`."""

    states: Literal["hooks", "vllm"] = "hooks"
    """Who computes the verifier's states: `hooks` in the trainer's process, or a `vllm` server."""

    dequantize: bool = True
    """False keeps block FP8 weights in FP8."""

    shard: Switch = "auto"
    """Whether to shard the verifier over a node's ranks. `auto` does so if it does not fit one GPU."""

    compile: Switch = "auto"
    """Whether to compile the verifier's layers. `auto` does so on CUDA."""

    trust_remote_code: bool = False
    """Run Python code that comes with the verifier."""

    mm_processor_kwargs: dict[str, JsonValue] = {}
    """vLLM's options for the image and video processor, such as `{max_pixels: 1003520}`."""

    media_io_kwargs: dict[Literal["video"], dict[str, JsonValue]] = {}
    """vLLM's options for taking frames from a video, such as `{video: {fps: 1}}`."""

    outer_video_markers: bool = False
    """Keep the two marker tokens that Qwen3-VL's template puts around a whole video."""

    _commit: str | None = None  # no setting: the commit that `revision` named when the job began

    @field_validator("media_io_kwargs")
    @classmethod
    def known_video_options(cls, options: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        video_options = options.get("video", {})
        unknown = sorted(video_options.keys() - VideoSampling.model_fields.keys())
        if unknown:
            raise ValueError(f"video has no option '{unknown[0]}' here, only {', '.join(VideoSampling.model_fields)}")
        VideoSampling.model_validate(video_options)
        return options

    @field_validator("name")
    @classmethod
    def expand_home(cls, name: str) -> str:
        # A shell leaves the tilde in `verifier.name=~/model` alone.
        if name.startswith("~"):
            return str(user_path(name))
        return name

    @property
    def is_local(self) -> bool:
        return Path(self.name).is_dir()

    @property
    def reference(self) -> str:
        """A name that holds in any working directory."""
        if self.is_local:
            return str(Path(self.name).resolve())
        return self.name

    @property
    def commit(self) -> str | None:
        return self._commit

    @property
    def pinned_revision(self) -> str | None:
        """The revision to read the verifier's files at."""
        return self._commit or self.revision

    def at_commit(self, commit: str | None) -> Self:
        pinned = self.model_copy()
        pinned._commit = commit
        return pinned

    @property
    def hub_arguments(self) -> dict[str, Any]:
        """What every `from_pretrained` call for this verifier takes."""
        return {"revision": self.pinned_revision, "trust_remote_code": self.trust_remote_code}


Column = Literal[
    "messages", "conversations", "instruction", "input", "output", "history", "prompt", "completion", "question",
    "answer", "turns", "request", "response", "input_ids", "loss_mask", "system", "reasoning", "tools", "image",
    "images", "video", "videos", "context", "finish_reason", "chat_template_kwargs",
]  # fmt: skip


def _as_list(value: Any) -> Any:
    """A single text stands for a list of one."""
    if isinstance(value, str):
        return [value]
    return value


Texts = Annotated[list[Text], BeforeValidator(_as_list)]


class SourceSettings(Section):
    path: Text
    """A file, a glob, a folder or the id of a Hub data set."""

    config: Text | None = None
    """The config of a data set that has several."""

    split: Text = "train"
    """The split of a data set."""

    rows: PositiveInt | None = None
    """Use only the first N rows. Of JSON, CSV or parquet on the Hub, only the files that hold them are downloaded."""

    weight: Annotated[float, Field(gt=0, le=100)] = 1.0
    """How often each row is seen in an epoch. 0.5 uses a fixed half of the rows."""

    columns: dict[Column, Text] = {}
    """Maps draftsmith's column names to yours. A dot reaches into an object or a list, as in `out.-1.text`."""

    regenerate: Switch = "auto"
    """Which rows the verifier answers before training: all, none, or with `auto` those without an answer."""

    ignore: Texts = []
    """Keys that no model saw or wrote, and that would make a row unusable or mark it as not for training. `*` matches
    any characters."""

    prompts: Texts = []
    """For a folder of pictures, what to ask about each."""

    @property
    def title(self) -> str:
        """Several sources may be configs of one data set."""
        if self.config:
            return f"{self.path} ({self.config})"
        return self.path


def as_sources(value: Any) -> Any:
    """A single source stands for a list of one, and a bare path for a source without options."""
    if not isinstance(value, list):
        value = [value]
    sources = []
    for entry in value:
        if isinstance(entry, str | Path):
            sources.append({"path": str(entry)})
        else:
            sources.append(entry)
    return sources


Sources = Annotated[list[SourceSettings], BeforeValidator(as_sources), Field(min_length=1)]


class DataSettings(Section):
    train: Sources
    """One source or a list of them."""

    validation: Sources | None = None
    """Sources of validation prompts, which need no answers. If unset, they are held out of `data.train`."""

    max_length: Annotated[int, Field(ge=4)] | None = None
    """The most tokens in a request with its answer. If unset, the verifier's context, or what fits the device."""

    chat_template: Text | None = None
    """A Jinja file that replaces the verifier's chat template."""

    chat_template_kwargs: dict[str, JsonValue] = {}
    """Arguments for the chat template, such as `{enable_thinking: false}`."""

    image_root: Text | None = None
    """The media folder. If unset, the data file's folder, or the working directory for a Hub data set."""

    allowed_media_domains: Domains = []
    """The hosts from which images and videos may be fetched."""

    max_bad_share: Share = 0.05
    """The share of a source's rows that may be lost before the run stops."""

    workers: NonNegativeInt | None = None
    """The processes that tokenize rows and decode images. If unset, one for each core tokenizes (up to 64), and up to 4
    for each rank decode. With 0, the main process does both."""

    seed: Seed | None = None
    """Fixes only the split and the packs. If unset, it is `seed`."""

    @property
    def length_limit(self) -> int:
        return self.max_length or sys.maxsize

    def ignoring_unread_keys(self) -> Self:
        ignore_all = {"ignore": ["*"]}
        train = [source.model_copy(update=ignore_all) for source in self.train]
        validation = [source.model_copy(update=ignore_all) for source in self.validation or []]
        return self.model_copy(update={"train": train, "validation": validation})


def _as_words(value: Any) -> Any:
    if isinstance(value, str):
        return shlex.split(value)
    if isinstance(value, list):
        return [str(word) for word in value]
    return value


def _as_urls(value: Any) -> Any:
    if isinstance(value, str):
        return value.split(",")
    return value or []


class EngineSettings(Section):
    urls: Annotated[list[Text], BeforeValidator(_as_urls)] = []
    """Running vLLM servers of the verifier. Without any, the run starts vLLM when it needs it."""

    vllm: Text | None = None
    """The `vllm` program to start, if it is in another environment."""

    args: Annotated[list[str], BeforeValidator(_as_words)] = []
    """More arguments for the vLLM that the run starts, as a text or a list."""

    max_tokens: PositiveInt | None = None
    """The longest answer that the verifier writes for the data. If unset, 32,768, or `data.max_length` if less."""

    temperature: NonNegativeFloat | None = None
    """The temperature of those answers. If unset, that of the verifier's generation config."""

    retry_seconds: NonNegativeFloat = 180.0
    """How long a run waits while none of `engine.urls` answers."""


OF_EAGLE3 = ("classic", "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "qk_norm")
OF_BLOCK_HEADS = ("layers", "block_size")


class HeadSettings(Section):
    kind: Kind = "eagle3"
    """`eagle3`, or a block head: `dspark` or `dflash`. A warm start has its parent's kind."""

    layers: Annotated[int, Field(ge=1, le=32)] | None = None
    """The layers of a block head; 5 if unset."""

    block_size: Annotated[int, Field(ge=2, le=MAX_DRAFT_TOKENS)] | None = None
    """The positions in a block, up to 16. If unset, 7 for DSpark and 8 for DFlash, which both make 7 drafts."""

    aux_layers: Annotated[list[NonNegativeInt], Field(min_length=1)] | None = None
    """The verifier's layers whose inputs the head reads, counted from 0. With L layers, id L is the input of the final
    norm. If unset, 2, 0.7 L and L - 3, or for a block head five from 2 to L - 2."""

    draft_vocab_size: PositiveInt | Literal["auto"] | None = "auto"
    """How many tokens the head can propose. `auto` is derived, and `null` is the whole vocabulary."""

    sliding_window: Annotated[int, Field(ge=SHORTEST_WINDOW)] | Literal["auto"] | None = "auto"
    """How many of the latest tokens the head sees, at least 32. `auto` follows the data, and `null` is all."""

    init_from: Text | None = None
    """Fine-tune this head: a folder, a run or a Hub id."""

    start_copying: bool = True
    """Start a new Eagle3 head with weights that copy from earlier text, and a new block head with weights that attend
    to the latest tokens."""

    classic: bool = False
    """Train the head of the Eagle3 paper, for older engines. It has vLLM's own aux layers and none of the norms
    below."""

    norm_before_residual: bool = False
    """Start the residual connection after the layer's input norm."""

    norm_before_fc: bool = False
    """Normalise all aux states together. This needs `head.fc_norm=false`."""

    fc_norm: bool = True
    """Normalise each aux state before `fc`, the layer that merges them."""

    norm_output: bool = True
    """The next draft step reads the state after the final norm."""

    qk_norm: bool = False
    """Normalise the queries and keys, as Qwen3 does."""

    @model_validator(mode="after")
    def one_norm_before_fc(self) -> Self:
        if self.norm_before_fc and self.fc_norm:
            raise ValueError("norm_before_fc and fc_norm exclude each other; add head.fc_norm=false")
        return self

    @property
    def inherits_kind(self) -> bool:
        return bool(self.init_from) and "kind" not in self.model_fields_set

    @model_validator(mode="after")
    def only_settings_of_its_kind(self) -> Self:
        if self.inherits_kind:
            return self  # this is checked again when the kind is known
        foreign_settings: tuple[str, ...]
        if self.kind == "eagle3":
            foreign_settings = OF_BLOCK_HEADS
            other_kinds = "dspark or dflash"
        else:
            foreign_settings = OF_EAGLE3
            other_kinds = "eagle3"
        for name in foreign_settings:
            if getattr(self, name) != HeadSettings.model_fields[name].default:
                raise ValueError(f"head.{name} is only for head.kind={other_kinds}")
        return self


class TrainSettings(Section):
    epochs: PositiveInt | None = None
    """Passes over the data. If unset, it is derived."""

    max_steps: PositiveInt | None = None
    """Stop after this many updates. The learning-rate schedule is shortened to fit."""

    max_hours: PositiveFloat | None = None
    """Stop after this much training time. The learning-rate schedule is shortened to fit."""

    ttt_steps: DraftTokens | None = None
    """How many drafts in a row an Eagle3 head is trained to make, up to 16. Derived if unset."""

    teacher_temperature: PositiveFloat = 1.0
    """Below 1, the head's target is sharpened towards the verifier's greedy token."""

    freeze_output_head: bool = True
    """Do not train the head's output layer, which starts as a copy of the verifier's."""

    tokens_per_update: PositiveInt | None = None
    """The batch size in tokens, for all ranks together, rounded to whole packs. Derived if unset."""

    pack_tokens: PositiveInt | None = None
    """The tokens in one forward pass, which decide the memory. If unset, an eighth of an update but at least 4,096,
    adjusted to the data, the device and the ranks."""

    optimizer: Literal["auto", "muon", "adamw"] = "auto"
    """`muon` or `adamw`. `auto` is Muon, but AdamW under DeepSpeed."""

    learning_rate: PositiveFloat | None = None
    """The peak of a rate that rises and then falls linearly. Derived if unset."""

    warmup_share: Share = 0.05
    """The share of the updates during which the learning rate rises."""

    weight_decay: NonNegativeFloat | None = None
    """The decay of the head's matrices, except its output layer. Derived if unset."""

    max_grad_norm: PositiveFloat = 1.0
    """The gradient is clipped to this norm."""

    compile: Switch = "auto"
    """Whether to compile the head, which needs a C compiler. `auto` does so on CUDA."""

    state_budget_gb: NonNegativeFloat = 20.0
    """The disk space in which a run may keep the verifier's states for later epochs and validations."""

    states_dir: Text | None = None
    """Keep the verifier's states here for other runs, whatever their size."""

    save_every: PositiveInt = 500
    """The updates between checkpoints."""

    save_minutes: PositiveFloat = 30.0
    """The longest time between checkpoints."""

    keep_checkpoints: PositiveInt = 3
    """How many of the latest checkpoints are kept, beside the best one."""


class ValidationSettings(Section):
    every: PositiveInt | None = None
    """The updates between validations. Derived if unset. The last update is always validated."""

    prompts: PositiveInt = 128
    """The most prompts to hold out."""

    max_tokens: Annotated[int, Field(ge=2)] = 256
    """The longest answer to a held-out prompt."""

    draft_tokens: DraftTokens = DEFAULT_DRAFT_TOKENS
    """The draft length for validation and the serve line, up to 16. A block head defaults to its own."""

    temperature: NonNegativeFloat | None = None
    """The temperature at which the best head is chosen and judged. If unset, the traffic's."""


class TrackingSettings(Section):
    to: Annotated[list[Text] | None, BeforeValidator(_as_list)] = None
    """Trackers, by accelerate's names. `[]` is none. If unset, `wandb` if you are logged in or set `WANDB_MODE`."""

    project: Text = "draftsmith"
    """The trackers' project."""


class PushSettings(Section):
    repo_id: Text | None = None
    """Push the head to this Hub repository when training ends."""

    public: bool = False
    """Make that repository public."""

    base_model: Text | None = None
    """The Hub id of a verifier that is a local folder."""

    license: License | None = None
    """The licence for the model card, such as `apache-2.0`."""


class ExportSettings(Section):
    dtype: Literal["auto", "float32"] = "auto"
    """The dtype of the saved head: `float32`, or with `auto` that of the verifier's checkpoint."""


class Recipe(Section):
    output_dir: Text
    """The run's folder."""

    seed: Seed = 0
    """Fixes the split, the packs, their order and the head's first weights."""

    verifier: VerifierSettings
    data: DataSettings
    engine: EngineSettings = EngineSettings()
    head: HeadSettings = HeadSettings()
    train: TrainSettings = TrainSettings()
    validation: ValidationSettings = ValidationSettings()
    tracking: TrackingSettings = TrackingSettings()
    export: ExportSettings = ExportSettings()
    push: PushSettings = PushSettings()
    _bundled: frozenset[str] = frozenset()  # the settings that only a bundled recipe has given
    _bundled_name: str | None = None
    _removed: tuple[str, ...] = ()  # the given settings that no longer exist

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self.model_dump() == other.model_dump()

    @model_validator(mode="after")
    def only_eagle3_unrolls(self) -> Self:
        if self.head.kind != "eagle3" and self.train.ttt_steps not in (None, DEFAULT_DRAFT_TOKENS):
            raise ValueError("train.ttt_steps is only for head.kind=eagle3; head.block_size sets a block's drafts")
        return self

    @property
    def bundled_name(self) -> str | None:
        """The bundled recipe that this one is based on, if any."""
        return self._bundled_name

    @property
    def data_seed(self) -> int:
        if self.data.seed is None:
            return self.seed
        return self.data.seed

    @property
    def removed_settings(self) -> tuple[str, ...]:
        return self._removed

    # Until the data has been read, these stand in for the settings that follow from it.

    @property
    def epochs(self) -> int:
        return self.train.epochs or USUAL_EPOCHS

    @property
    def draft_steps(self) -> int:
        return self.train.ttt_steps or max(DEFAULT_DRAFT_TOKENS, self.validation.draft_tokens)

    @property
    def tokens_per_update(self) -> int:
        return self.train.tokens_per_update or LARGEST_UPDATE

    @property
    def pack_tokens(self) -> int:
        return self.train.pack_tokens or min(usual_pack_tokens(self.tokens_per_update), self.data.length_limit)

    @property
    def packs_per_update(self) -> int:
        return max(1, round(self.tokens_per_update / self.pack_tokens))


def usual_pack_tokens(tokens_per_update: int) -> int:
    smallest_pack = min(tokens_per_update, USUAL_PACK_TOKENS)
    return max(tokens_per_update // USUAL_PACKS_PER_UPDATE, smallest_pack)


def setting_names(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from setting_names(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name
