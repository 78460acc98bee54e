"""Will vLLM serve this head well with this verifier? Judged from configs and tensor headers."""

from collections.abc import Iterable, Iterator

from transformers import PreTrainedConfig

from draftsmith.engine.support import EXPORT_MENDS, Finding, engine_findings, fatal, kv_shape, warning
from draftsmith.errors import UserError
from draftsmith.formats.config import read_spec
from draftsmith.formats.folder import HeadFiles
from draftsmith.formats.tensors import read_tensors
from draftsmith.heads.eagle3.model import HeadSpec
from draftsmith.recipe.schema import VerifierSettings
from draftsmith.verifier.config import head_rope
from draftsmith.verifier.files import fingerprint

OTHER_VERIFIER = "Use the verifier that it was trained for, or train a head for this one."


def check_files(
    files: HeadFiles, verifier: VerifierSettings, config: PreTrainedConfig, tensor_parallel_size: int = 1
) -> list[Finding]:
    return [*file_findings(files, config, tensor_parallel_size), *_weight_findings(files, verifier, config)]


def file_findings(files: HeadFiles, config: PreTrainedConfig, tensor_parallel_size: int = 1) -> list[Finding]:
    """The findings that need none of the verifier's weights. Every error is among them."""
    spec, findings = read_spec(files, config)
    of_tensors = read_tensors(spec, files.tensors)[1]
    if any(finding.topic == "config" for finding in findings):
        # A config that draftsmith cannot run may rightly have more tensors, or other shapes, than it expects.
        of_tensors = [finding for finding in of_tensors if finding.topic != "tensor shapes"]
    findings += of_tensors
    findings += [*pairing_findings(files, spec, config), *engine_findings(spec, config, tensor_parallel_size)]
    errors = [finding for finding in findings if finding.level == "error"]
    return errors + [finding for finding in findings if finding.topic not in {error.topic for error in errors}]


def pairing_findings(files: HeadFiles, spec: HeadSpec, config: PreTrainedConfig) -> Iterator[Finding]:
    text = config.get_text_config()
    made_for, given = files.pairing.architectures, config.architectures or []
    if made_for and given and not set(made_for) & set(given):
        problem = f"It was trained for a {made_for[0]}, so it will accept next to nothing from a {given[0]}."
        yield fatal("verifier", f"{problem} {OTHER_VERIFIER}")
    width = files.config.get("target_hidden_size") or spec.hidden_size
    if width != text.hidden_size:
        problem = f"vLLM will fail: it is {width}, and the verifier's {text.hidden_size}."
        yield fatal("hidden size", f"{problem} {OTHER_VERIFIER}")
    if spec.vocab_size != text.vocab_size:
        problem = f"It has {spec.vocab_size} tokens and the verifier {text.vocab_size}. vLLM will fail or misread ids."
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


def require_importable(findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.blocks_import:
            raise UserError(f"The head's {finding.topic}: {finding.text}")


def _weight_findings(files: HeadFiles, verifier: VerifierSettings, config: PreTrainedConfig) -> Iterator[Finding]:
    if not (recorded := files.record.verifier_fingerprint):
        return
    if (found := fingerprint(verifier, config)) is None:
        problem = "They could not be read, so another fine-tune would go unnoticed. Check again where they are."
        yield warning("verifier's weights", problem)
    elif found != recorded:
        problem = "It was trained for another fine-tune or quantization, and will accept less from this one."
        mend = "Measure that with --prompts, or fine-tune it with head.init_from."
        yield warning("verifier's weights", f"{problem} {mend}")
