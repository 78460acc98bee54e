"""A YAML file and `key=value` words -> a validated recipe."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from draftsmith.errors import UserError, first_line, nearest
from draftsmith.files import BUNDLED_RECIPES, user_path
from draftsmith.recipe.arguments import checked
from draftsmith.recipe.schema import Recipe, Section, SourceSettings

MAX_RECIPE_BYTES = 1 << 20
# YAML would read the folder 007 as 7, and the revision 12e45 as a float.
TEXT_KEYS = {
    *("output_dir", "verifier.name", "verifier.revision", "head.init_from", "train.states_dir"),
    *("data.train", "data.validation", "data.image_root", "data.chat_template"),
    *("push.repo_id", "push.base_model", "tracking.project"),
}


@checked
def load_recipe(recipe: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Read a bundled recipe by name, or a YAML file by path, and apply `key=value` overrides."""
    path = _find(str(recipe))
    settings = _read(path)
    for word in overrides:
        _override(settings, word)
    # Unresolved, so that `${...}` in a value stays text.
    values: Any = OmegaConf.to_container(settings, resolve=False)
    # A section whose keys are all commented out reads as null.
    values = {key: value for key, value in values.items() if value is not None}
    try:
        return Recipe.model_validate({"output_dir": f"runs/{path.stem}", "verifier": {}, "data": {}} | values)
    except ValidationError as error:
        # A mistyped key also shows as a missing one, and the mistyping is the cause.
        problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise UserError(_explain(problem)) from None


def recipe_yaml(recipe: Recipe) -> str:
    """The recipe with every default filled in, as a file that `load_recipe` reads back."""
    return OmegaConf.to_yaml(recipe.model_dump(mode="json"))


def setting_names(section: type[BaseModel] = Recipe, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            yield from setting_names(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


def _find(recipe: str) -> Path:
    path = BUNDLED_RECIPES.get(recipe, user_path(recipe))
    if not path.is_file():
        raise UserError(
            f"'{recipe}' is neither a bundled recipe nor a file. Did you mean '{nearest(path.stem, BUNDLED_RECIPES)}'?"
            f"\nThe bundled recipes are {', '.join(BUNDLED_RECIPES)}."
        )
    return path


def _read(path: Path) -> DictConfig:
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise UserError(f"{path} is over 1 MiB, too large for a recipe. Data goes in data.train=.")
    try:
        settings = OmegaConf.load(path)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        raise UserError(f"{path} is not a valid recipe: {' '.join(str(error).split())}") from None
    if not isinstance(settings, DictConfig):
        raise UserError(f"{path} must hold `key: value` settings, not a list.")
    return settings


def _override(settings: DictConfig, word: str) -> None:
    key, equals, text = word.partition("=")
    if not (key and equals and text):
        raise UserError(f"'{word}' is not a setting. Write key=value, without spaces, such as train.epochs=1.")
    try:
        value: Any = text
        if key not in TEXT_KEYS or re.fullmatch(r"null|\[.*\]|\{.*\}", text):
            parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]), resolve=False)
            value = parsed["value"]
        # A mapping adds to a section, but replaces a data source, whose split must not outlive its path.
        OmegaConf.update(settings, key, value, merge=key not in TEXT_KEYS)
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError) as error:
        raise UserError(f"Cannot read '{word}': {first_line(error)}. Write a list as [1,2,3].") from None


def _explain(problem: ErrorDetails) -> str:
    key = ".".join(map(str, problem["loc"]))
    if key.endswith(".bool"):
        return f"{key.removesuffix('.bool')} is auto, true or false, but got {problem['input']!r}."
    if problem["type"] == "missing":
        return f"The recipe needs {key}. Add it to the file, or pass {key}=..."
    if problem["type"] == "extra_forbidden":
        return _explain_unknown(key, problem)
    if problem["type"] == "value_error":
        return f"{key or 'recipe'}: {problem['ctx']['error']}."
    if key.endswith(".[key]"):
        mend = "Write {ours: yours}, such as {prompt: query}"
        return f"{key.removesuffix('.[key]')}: {mend}. Ours are {problem.get('ctx', {}).get('expected', 'text')}."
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
    in_other_sections = [name for name in names if name.split(".")[-1] == key.split(".")[-1]]
    return f"Unknown setting '{key}'. Did you mean '{nearest(key, in_other_sections or names)}'?"
