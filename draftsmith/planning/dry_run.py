"""`train --dry-run`: the head, the memory, the cost and the gain of a run, before any weights load."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from transformers import PreTrainedConfig

from draftsmith.data.chat.answers import AnswerWriter
from draftsmith.data.chat.template import data_template
from draftsmith.data.corpus import CorpusReader
from draftsmith.data.size import Size, mean_row_tokens, source_size
from draftsmith.data.sources import Source
from draftsmith.data.split import Split
from draftsmith.engine.support import has_latent_attention, has_only_full_attention, kv_shape
from draftsmith.errors import UserError, counted
from draftsmith.files import user_path
from draftsmith.heads.block.model import BlockSpec
from draftsmith.heads.kinds import TITLES, Spec, meta_head
from draftsmith.planning import cost
from draftsmith.planning.memory_plan import INDENT, describe_memory, server_command
from draftsmith.progress import silent
from draftsmith.recipe.schema import Recipe, SourceSettings
from draftsmith.runs.folder import earlier_identity
from draftsmith.scoring.speed import Weights, drafting_cost, speed_up_range
from draftsmith.training.ranks import Ranks
from draftsmith.training.run import Run, describe_learning
from draftsmith.training.schedule import UpdatePlan, per_rank
from draftsmith.training.setup import plan_runs, prepare_data
from draftsmith.training.sizes import fit_to_estimate
from draftsmith.verifier.loading import weight_bytes


def describe_plan(given_recipe: Recipe, gpus: int = 1) -> Iterator[str]:
    notes: list[str] = []
    config, (run,) = plan_runs([given_recipe], Ranks(output=notes.append))
    writer = _answer_writer(run.recipe, config)
    losses, would_stop = _read_local_sources(run.recipe, writer)
    sizes = [source_size(settings, run.recipe, writer) for settings in run.recipe.data.train]
    split = None
    try:
        if not would_stop:
            split = _counted_split(run, config, sizes, gpus)
    except UserError as error:
        notes.append(f"`train` would stop: {error}")

    if split:  # unlike a source read by itself, the split also finds the answers that are repeated across sources
        losses = [list(report.losses()) for report in split.corpus.reports[: len(sizes)]]
    else:
        fit_to_estimate(run, cost.Work.of(run.recipe, sizes).epoch, mean_row_tokens(sizes), config, gpus)

    recipe = run.recipe
    spec = run.spec
    plan = UpdatePlan(split, recipe, spec.window) if split else None
    weights = Weights.of(recipe.verifier, config, spec)
    yield from _shape(recipe, config, spec)
    yield _window(run, config, is_counted=bool(split))
    yield from describe_memory(run, config, split, gpus)
    yield from _data(recipe, sizes, losses, split)
    if split:
        yield from _sharing(recipe, split, weights)
    yield from _cost(run, config, sizes, cost.Work.of(recipe, sizes, plan), weights, gpus)
    yield from _speed_up(recipe, spec, weights)
    yield from notes
    yield from _begun_run(given_recipe)


def _begun_run(recipe: Recipe) -> Iterator[str]:
    """A run that has begun keeps its aux layers and its verifier's commit, so it may need another server."""
    try:
        if not earlier_identity(user_path(recipe.output_dir)):
            return
        config, (run,) = plan_runs([recipe], Ranks(output=silent), resumes=True)
    except UserError as error:
        yield f"`train` would stop: {error}"
        return
    earlier = f"{recipe.output_dir} holds an earlier one, which keeps its own settings and takes no other data."
    yield f"This plan is for a new run. {earlier}"
    if run.recipe.verifier.states == "vllm":
        yield f"To resume it, start this server: {server_command(run, config)}"


def _read_local_sources(recipe: Recipe, writer: AnswerWriter | None) -> tuple[list[list[str]], bool]:
    """Tokenize the files on this machine. Returns each source's losses, and whether `train` would stop for them."""
    losses: list[list[str]] = []
    would_stop = False
    for settings in recipe.data.train:
        source_losses: list[str] = []
        losses.append(source_losses)
        is_on_hub = Source.of(settings, recipe.data).hub_id
        needs_download = is_on_hub and source_size(settings, recipe).basis
        if needs_download or not writer:
            continue
        reader = CorpusReader(recipe.data, recipe.verifier, writer.template, recipe.data.max_bad_share)
        report = reader.report(settings)
        if settings.regenerate:
            report = report.once_answered()
        source_losses += report.losses()
        if settings.regenerate is True:
            continue  # its answers will be rewritten, so faults in them do not stop `train`
        try:
            report.require_enough(recipe.data.max_bad_share)
        except UserError as error:
            source_losses.append(f"`train` would stop: {str(error).splitlines()[-1]}")
            would_stop = True
    return losses, would_stop


def _data(recipe: Recipe, sizes: Sequence[Size], losses: Sequence[list[str]], split: Split | None) -> Iterator[str]:
    for settings, size, source_losses in zip(recipe.data.train, sizes, losses, strict=True):
        yield f"Data         {settings.title}: {_size(settings, size)}"
        for text in source_losses:
            for line in text.splitlines():
                yield f"{INDENT}{line.strip()}"
    if any(size.basis for size in sizes):
        yield f"{INDENT}`draftsmith prepare` counts the tokens, and the figures below then use that count."
    if split:
        for report in split.corpus.reports[len(recipe.data.train) :]:
            for line in report.losses():
                yield f"Validation   {report.name}: {line.strip()}"


def _size(settings: SourceSettings, size: Size) -> str:
    tokens = f"{size.tokens:,.0f} tokens"
    if size.basis:
        tokens = f"not prepared; about {_rounded(size.tokens)} tokens in {counted(size.rows, 'row')}, {size.basis}"
    elif size.unanswered:
        prompts = counted(round(size.unanswered), "bare prompt")
        tokens = f"about {_rounded(size.tokens)} tokens, with the answers to {prompts}"
    return f"{tokens}; the verifier rewrites its answers first" if settings.regenerate is True else tokens


def _window(run: Run, config: PreTrainedConfig, *, is_counted: bool) -> str:
    is_undecided = run.given.head.sliding_window == "auto" and not is_counted and not run.warm_start
    if is_undecided and has_only_full_attention(config):
        return "Window       it follows from the lengths in the data"
    if run.spec.window:
        return f"Window       {run.spec.window:,} tokens"
    return "Window       none, so the head will accept less beyond the lengths in the data"


def _sharing(recipe: Recipe, split: Split, weights: Weights) -> Iterator[str]:
    trees = split.trees
    computed = int(trees.tokens.sum())
    yield f"Epoch        {computed:,} tokens, {trees.chains.sum() / computed:.0%} of them in answers"
    if not trees.shared.any():
        return
    yield f"{INDENT}Its samples have {trees.lengths.sum():,}, and a history that they share counts once."
    on_paths = f"{trees.tokens_on_paths:,} tokens"
    if recipe.verifier.states == "vllm":
        yield f"{INDENT}A server is sent {on_paths}. It computes a history once while its prefix cache holds that."
    elif weights.unbranched and trees.tokens_on_paths > computed:
        share = weights.unbranched / weights.verifier_layers
        yield f"{INDENT}{share:.0%} of this verifier's weights cannot take a tree's branches, and meet {on_paths}."


def _answer_writer(recipe: Recipe, config: PreTrainedConfig) -> AnswerWriter | None:
    """None if the tokenizer cannot be loaded. A dry run must work with only the verifier's config at hand."""
    with suppress(UserError):
        return AnswerWriter(data_template(recipe.data, recipe.verifier, config, recipe.engine.vllm))
    return None


def _shape(recipe: Recipe, config: PreTrainedConfig, spec: Spec) -> Iterator[str]:
    text = config.get_text_config()
    kv_heads, head_dim = kv_shape(config)
    parameters = sum(weight.numel() for weight in meta_head(spec).parameters())
    yield f"Verifier     {recipe.verifier.name} ({config.model_type}, {text.num_hidden_layers} layers)"
    yield f"Aux layers   {', '.join(map(str, spec.aux_layers))}"
    yield (
        f"Head         {parameters:,} parameters: width {spec.hidden_size}, MLP {spec.intermediate_size}, "
        f"{counted(spec.num_heads, 'query head')}, {spec.draft_vocab_size:,} of {spec.vocab_size:,} tokens"
    )
    if isinstance(spec, BlockSpec):
        layers = counted(spec.layers, "layer")
        drafts = counted(spec.draft_tokens, "draft")
        yield f"Block        {TITLES[spec.kind]}, {layers}, {drafts}"
    verifier_shape = "latent attention" if has_latent_attention(config) else f"{kv_heads} x {head_dim}"
    yield f"KV shape     head {spec.num_kv_heads} x {spec.head_dim}, verifier {verifier_shape}"


def _cost(
    run: Run, config: PreTrainedConfig, sizes: Sequence[Size], work: cost.Work, weights: Weights, gpus: int
) -> Iterator[str]:
    recipe = run.recipe
    spec = run.spec
    packs = counted(recipe.packs_per_update, "pack")
    updates = f"{work.updates:,}" if work.plan else f"about {work.updates:,}"
    yield f"Updates      {updates}, each with {packs} of up to {recipe.pack_tokens:,} tokens"
    for note in run.notes_on_updates(work.updates, gpus):
        yield f"{INDENT}{note}"
    yield f"Optimizer    {describe_learning(recipe)}"

    downloads = [size.download_bytes for size in sizes]
    data = "an unknown amount" if None in downloads else _gb(sum(filter(None, downloads)))
    yield f"Download     {_gb(_verifier_download(recipe, config))} for the verifier, and {data} for the data"
    disk = cost.disk_bytes(recipe, spec, work, sizes)
    parts = ", ".join(f"{name} {_gb(size)}" for name, size in disk.items())
    yield f"Disk         up to about {_gb(sum(disk.values()))} beside the downloads: {parts}"

    if work.rows_to_answer:
        answers = f"{counted(round(work.rows_to_answer), 'row')}, unless their answers are in the cache"
        yield f"Regenerating {_range(cost.answering_hours(work, weights))} GPU hours in vLLM, for {answers}"
    yield from _training_time(recipe, cost.training_hours(recipe, spec, work, weights), gpus)
    yield (
        f"{INDENT}These are estimates for an H100 that sustains {_range(cost.TRAINING.teraflops)} TFLOP/s in training, "
        f"and {_range(cost.ANSWERING.teraflops)} in decoding."
    )
    yield f"{INDENT}`train --probe` measures training on your devices."


def _training_time(recipe: Recipe, hours_on_one: tuple[float, float], gpus: int) -> Iterator[str]:
    """An update takes as long as its busiest rank does, and the GPUs that wait for that one are paid for too."""
    share_of_the_busiest = per_rank(recipe.packs_per_update, gpus) / recipe.packs_per_update
    least, most = (share_of_the_busiest * hours for hours in hours_on_one)
    max_hours = recipe.train.max_hours
    limit = f"; train.max_hours ends it after {max_hours:g} by the clock" if max_hours else ""
    yield f"Training     {_range((gpus * least, gpus * most))} GPU hours{limit}"
    if gpus == 1:
        yield f"{INDENT}This plan is for one GPU. To plan for eight, put WORLD_SIZE=8 before the command."
    else:
        yield f"{INDENT}On {gpus} GPUs, that is {_range((least, most))} hours by the clock, without communication."


def _speed_up(recipe: Recipe, spec: Spec, weights: Weights) -> Iterator[str]:
    drafts = recipe.validation.draft_tokens
    example_lengths = (1.5, 2, 2.5, 3) if drafts < 5 else (2, 3, 4, 5)
    lengths = [length for length in example_lengths if length < drafts + 1]
    drafting = drafting_cost(drafts, spec, weights)
    gains = (f"{_range(speed_up_range(length, drafting))} times at {length}" for length in lengths)
    yield f"Speed-up     by acceptance length, with {counted(drafts, 'draft')}: {', '.join(gains)}"
    yield f"{INDENT}That is an estimate for a lightly loaded GPU; a busy one gains less. `evaluate` measures it."


def _counted_split(run: Run, config: PreTrainedConfig, sizes: Sequence[Size], gpus: int) -> Split | None:
    """The run's own split, if the data is prepared and the verifier will not rewrite it."""
    recipe = run.recipe
    is_estimated = any(size.basis or size.unanswered for size in sizes)
    is_rewritten = any(source.regenerate is True for source in recipe.data.train)
    if is_estimated or is_rewritten:
        return None
    for source in recipe.data.validation or []:
        if not source.regenerate and source_size(source, recipe).basis:
            return None
    split = prepare_data([run], config, Ranks(output=silent), asks_verifier=False, planned_ranks=gpus)
    return split if len(split.train) else None


def _verifier_download(recipe: Recipe, config: PreTrainedConfig) -> int:
    verifier = recipe.verifier
    if verifier.is_local:
        return 0
    size = weight_bytes(verifier.model_copy(update={"dtype": "auto"}), config)
    cached_config = try_to_load_from_cache(verifier.name, "config.json", revision=verifier.revision)
    if not isinstance(cached_config, str):
        return size
    cached_size = sum(file.stat().st_size for file in Path(cached_config).parent.glob("*.safetensors"))
    return max(size - cached_size, 0)


def _rounded(value: float) -> str:
    """To two significant digits, without an exponent."""
    rounded = float(f"{value:.2g}")
    return f"{rounded:,.10f}".rstrip("0").rstrip(".")


def _range(values: tuple[float, float]) -> str:
    return " to ".join(map(_rounded, values))


def _gb(size: float) -> str:
    if size >= 1e8:
        return f"{_rounded(size / 1e9)} GB"
    return f"{_rounded(round(size / 1e6, 2))} MB"
