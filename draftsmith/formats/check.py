"""Will vLLM serve this head well with this verifier? Judged from configs and tensor headers."""

from collections.abc import Iterator

from transformers import PreTrainedConfig

from draftsmith.formats.dialects import read_spec
from draftsmith.formats.findings import EXPORT_MENDS, Finding, fatal, warning
from draftsmith.formats.folder import Stored
from draftsmith.formats.tensors import read_tensors
from draftsmith.formats.verifier_files import fingerprint
from draftsmith.formats.vllm import AUX_LAYER_0, WITHOUT_EAGLE3, serves_eagle3
from draftsmith.recipe.schema import VerifierSettings
from draftsmith.spec import HeadSpec, head_rope, kv_shape

OTHER_VERIFIER = "Use the verifier that it was trained for, or train a head for this one."


def check_stored(stored: Stored, verifier: VerifierSettings, config: PreTrainedConfig, ranks: int = 1) -> list[Finding]:
    return [*file_findings(stored, config, ranks), *_weight_findings(stored, verifier, config)]


def file_findings(stored: Stored, config: PreTrainedConfig, ranks: int = 1) -> list[Finding]:
    """All that needs none of the verifier's weights, which includes every error."""
    spec, findings = read_spec(stored, config)
    of_tensors = read_tensors(spec, stored.tensors)[1]
    if any(finding.topic == "config" for finding in findings):
        # Such a config can ask for more tensors than we know, and for other shapes, but not for fewer.
        of_tensors = [finding for finding in of_tensors if finding.topic != "tensor shapes"]
    findings += of_tensors
    findings += [*pairing_findings(stored, spec, config), *_engine_findings(spec, config, ranks)]
    errors = [finding for finding in findings if finding.level == "error"]
    return errors + [finding for finding in findings if finding.topic not in {error.topic for error in errors}]


def pairing_findings(stored: Stored, spec: HeadSpec, config: PreTrainedConfig) -> Iterator[Finding]:
    text = config.get_text_config()
    made_for, given = stored.pairing.architectures, config.architectures or []
    if made_for and given and not set(made_for) & set(given):
        problem = f"It was trained for a {made_for[0]}, so it will accept next to nothing from a {given[0]}."
        yield fatal("verifier", f"{problem} {OTHER_VERIFIER}")
    width = stored.config.get("target_hidden_size") or spec.hidden_size
    if width != text.hidden_size:
        yield fatal(
            "hidden size", f"vLLM will fail: it is {width}, and the verifier's {text.hidden_size}. {OTHER_VERIFIER}"
        )
    if spec.vocab_size != text.vocab_size:
        problem = (
            f"It has {spec.vocab_size} tokens and the verifier {text.vocab_size}, so vLLM will fail or misread ids."
        )
        yield fatal("vocabulary", f"{problem} {OTHER_VERIFIER}")
    if not 0 <= spec.aux_layers[0] <= spec.aux_layers[-1] <= text.num_hidden_layers:
        problem = f"vLLM will fail: it reads {list(spec.aux_layers)}, but ids end at {text.num_hidden_layers}."
        yield fatal("aux layers", f"{problem} {OTHER_VERIFIER}")

    kv_heads, head_dim = kv_shape(config)
    if (spec.num_kv_heads, spec.head_dim) != (kv_heads, head_dim):
        problem = (
            f"It is {spec.num_kv_heads} x {spec.head_dim} and the verifier's {kv_heads} x {head_dim}. Older vLLM stops "
            "at start-up, and newer vLLM wastes KV memory. Train a new head; draftsmith gives it the verifier's shape."
        )
        yield Finding("error", "KV shape", problem, still_drafts=True)
    if spec.max_positions < text.max_position_embeddings:
        problem = f"It is {spec.max_positions:,} and the verifier's {text.max_position_embeddings:,}"
        problem += f", so longer prompts crash older vLLM, which does not raise it by itself. {EXPORT_MENDS}"
        yield Finding("error", "position limit", problem, still_drafts=True)
    if spec.rope != (theirs := head_rope(getattr(text, "rope_parameters", None), "The verifier")):
        problem = f"It has {spec.rope} and the verifier {theirs}. That is sound only if it was trained so"
        yield warning("RoPE", f"{problem}; otherwise it will accept less. `draftsmith export --rope-theta` sets theta.")


def _engine_findings(spec: HeadSpec, config: PreTrainedConfig, ranks: int) -> Iterator[Finding]:
    architecture = (config.architectures or [config.model_type])[0]
    if architecture in WITHOUT_EAGLE3:
        problem = f"vLLM 0.32 will not start: it has no Eagle3 support for {architecture}. Choose another verifier."
        yield Finding("error", "engine", problem)
    elif not serves_eagle3(config):
        yield warning(
            "engine", f"vLLM 0.32 is not known to serve Eagle3 for {architecture}. Try `draftsmith evaluate`."
        )
    if 0 in spec.aux_layers:
        yield warning("aux layers", f"{AUX_LAYER_0} Try `draftsmith evaluate`.")

    def splits(size: int) -> bool:
        # With fewer KV heads than ranks, vLLM copies them.
        kv_heads_split = spec.num_kv_heads % size == 0 or size % spec.num_kv_heads == 0
        return spec.num_heads % size == 0 and spec.intermediate_size % size == 0 and kv_heads_split

    if not splits(ranks):
        sizes = ", ".join(str(size) for size in range(1, spec.num_heads + 1) if splits(size))
        shape = f"{spec.num_heads} heads, {spec.num_kv_heads} KV heads and an MLP of {spec.intermediate_size}"
        yield Finding("error", "tensor parallelism", f"vLLM cannot split {shape} by {ranks}. Use one of {sizes}.")


def _weight_findings(stored: Stored, verifier: VerifierSettings, config: PreTrainedConfig) -> Iterator[Finding]:
    if not (recorded := stored.record.verifier_fingerprint):
        return
    if (found := fingerprint(verifier, config)) is None:
        problem = "They could not be read, so another fine-tune would go unnoticed. Check again where they are."
        yield warning("verifier's weights", problem)
    elif found != recorded:
        problem = "It was trained for another fine-tune or quantization, and will accept less from this one."
        yield warning(
            "verifier's weights", f"{problem} Measure that with --prompts, or fine-tune it with head.init_from."
        )
