"""Settings that the schema refuses -> one message that names the mistake and what to write instead."""

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from draftsmith.errors import nearest
from draftsmith.recipe.schema import SHORTEST_WINDOW, SourceSettings, setting_names

# What other trainers call these settings.
OTHER_NAMES = {
    "lr": "train.learning_rate",
    **dict.fromkeys(("num_epochs", "num_train_epochs"), "train.epochs"),
    **dict.fromkeys(("batch_size", "per_device_train_batch_size", "global_batch_size"), "train.tokens_per_update"),
    **dict.fromkeys(("seq_len", "max_seq_len", "max_seq_length", "total_seq_len", "max_model_len"), "data.max_length"),
    **dict.fromkeys(("model", "model_name", "model_name_or_path", "target_model_path"), "verifier.name"),
    **dict.fromkeys(("dataset", "data_path", "train_data_path"), "data.train"),
    **dict.fromkeys(("warmup", "warmup_ratio", "warmup_steps"), "train.warmup_share"),
    **dict.fromkeys(("out", "output", "save_path"), "output_dir"),
    **dict.fromkeys(("speculator_type", "method", "algorithm"), "head.kind"),
    "steps": "train.max_steps",
    "num_layers": "head.layers",
    "ttt_length": "train.ttt_steps",
    "num_speculative_tokens": "validation.draft_tokens",
}


def explain(error: ValidationError) -> str:
    return _explain(_cause(error))


def explain_source(error: ValidationError, name: str) -> str:
    """For a source that is given outside a recipe, as the argument `name`."""
    problem = _cause(error)
    problem["loc"] = (name, 0, *problem["loc"])  # as in a recipe's list of sources
    return _explain(problem).replace(f"{name}.0.", f"{name}.")


def _cause(error: ValidationError) -> ErrorDetails:
    """A mistyped key also shows as a missing one, and the mistyping is the cause."""
    return min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")


def _explain(problem: ErrorDetails) -> str:
    key = ".".join(map(str, problem["loc"]))
    if key.endswith(".bool"):
        return f"{key.removesuffix('.bool')} is auto, true or false, but got {problem['input']!r}."
    if key.startswith("head.sliding_window."):
        return f"head.sliding_window is auto, null, or at least {SHORTEST_WINDOW} tokens, but got {problem['input']!r}."
    if key.startswith("head.draft_vocab_size."):
        return f"head.draft_vocab_size is auto, null, or a number of tokens above 0, but got {problem['input']!r}."
    if problem["type"] == "missing":
        return f"The recipe needs {key}. Add it to the file, or pass {key}=..."
    if problem["type"] == "extra_forbidden":
        return _explain_unknown(key, problem)
    if problem["type"] == "value_error":
        return f"{key or 'recipe'}: {problem['ctx']['error']}."
    if key.startswith("verifier.media_io_kwargs.") and key.endswith(".[key]"):
        return "verifier.media_io_kwargs takes only options for video, such as verifier.media_io_kwargs.video.fps=1."
    if key.endswith(".[key]"):
        advice = "Write {ours: yours}, such as {prompt: query}"
        expected = problem.get("ctx", {}).get("expected", "text")
        return f"{key.removesuffix('.[key]')}: {advice}. Ours are {expected}."
    if problem["type"] == "model_type":
        return f"{key} holds several settings, such as {nearest(key, setting_names())}, but got {problem['input']!r}."
    return f"{key}: {problem['msg']}, but got {problem['input']!r}."


def _explain_unknown(key: str, problem: ErrorDetails) -> str:
    names = list(setting_names())
    if key in names:
        return f"Write '{key}' in a recipe file as nested keys, with '{key.split('.')[-1]}' indented below its section."
    if any(isinstance(part, int) for part in problem["loc"]):
        names = list(setting_names(SourceSettings, key.rpartition(".")[0] + "."))
    elif isinstance(problem["input"], dict) and problem["input"]:
        key += f".{next(iter(problem['input']))}"
    last = key.split(".")[-1]
    in_other_sections = [name for name in names if name.split(".")[-1] == last or name == OTHER_NAMES.get(last)]
    return f"Unknown setting '{key}'. Did you mean '{nearest(key, in_other_sections or names)}'?"
