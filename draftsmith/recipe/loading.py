"""A YAML file or a dict, and overrides -> a validated recipe."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from io import StringIO
from operator import getitem
from pathlib import Path
from typing import Annotated, Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import SkipValidation, ValidationError

from draftsmith.errors import UserError, counted, first_line, nearest
from draftsmith.files import BUNDLED_RECIPES, read_json_or_empty, user_path
from draftsmith.recipe.arguments import read_as
from draftsmith.recipe.mistakes import explain, explain_source
from draftsmith.recipe.rows import as_json, with_rows_in_files
from draftsmith.recipe.schema import Recipe, SourceSettings, as_sources, setting_names

MAX_RECIPE_BYTES = 1 << 20
# YAML would read the folder 007 as 7, and the revision 12e45 as a float.
TEXT_KEYS = {
    *("output_dir", "verifier.name", "verifier.revision", "head.init_from", "train.states_dir"),
    *("data.train", "data.validation", "data.image_root", "data.chat_template"),
    *("push.repo_id", "push.base_model", "push.license", "tracking.project"),
    *("engine.urls", "engine.vllm", "engine.args"),
}
# YAML 1.1 reads 0042 as the octal number 34, and 1:30 as 90. Quoted, they are read as a person would, or refused.
MISREAD_NUMBER = r"[-+]?(0[\d_]+|\d[\d_]*(:\d+)+(\.\d*)?)"
# Two extra keys that carry a recipe's origin among its settings. `validate_recipe` takes them out again.
BUNDLED = "settings of a bundled recipe"
BUNDLED_NAME = "name of a bundled recipe"
NULL = "null|Null|NULL|None|none"
SOURCE_LISTS = ("data.train", "data.validation")
REMOVED_FROM_TRAIN = ("muon_momentum", "step_decay")  # stored recipes have these, and must still open
GivenRecipe = Annotated[Recipe | str | Path | Mapping[str, Any], SkipValidation]
Overrides = Annotated[Sequence[str] | Mapping[str, Any], SkipValidation]


def load_recipe(recipe: GivenRecipe, overrides: Overrides = ()) -> Recipe:
    """`recipe` is a bundled recipe's name, a YAML file or a dict. `overrides` are `key=value` words or a dict."""
    return validate_recipe(read_settings(recipe, overrides))


def as_recipe(recipe: GivenRecipe, overrides: Overrides = ()) -> Recipe:
    if isinstance(recipe, Recipe) and not overrides:
        return recipe
    return load_recipe(recipe, overrides)


def read_settings(recipe: GivenRecipe, overrides: Overrides = ()) -> dict[str, Any]:
    """The settings that are given, not validated yet."""
    name = "default"
    settings = OmegaConf.create()
    if isinstance(recipe, str | Path):
        path = _find(str(recipe))
        name = path.stem
        settings = _read(path)
        if _is_of_a_moved_run(path, settings):
            settings.output_dir = str(path.parent)
        if recipe in BUNDLED_RECIPES:
            bundled: Any = settings
            settings[BUNDLED] = [f"{section}.{key}" for section, keys in bundled.items() for key in keys]
            settings[BUNDLED_NAME] = name
    elif isinstance(recipe, Recipe):
        _set_all(settings, _given_values(recipe))
    elif isinstance(recipe, Mapping):
        _set_all(settings, recipe)
    else:
        raise UserError(f"recipe: give a Recipe, a dict, a file or a bundled recipe's name, but got {recipe!r:.60}.")
    if isinstance(overrides, Mapping):
        _set_all(settings, overrides)
    else:
        for word in read_as(Sequence[str], overrides, "overrides"):
            _override(settings, word)
    # A section whose keys are all commented out reads as null.
    values = {key: value for key, value in _as_dict(settings).items() if value is not None}
    return {"output_dir": f"runs/{name}", "verifier": {}, "data": {}} | values


def validate_recipe(values: dict[str, Any]) -> Recipe:
    removed = []
    if isinstance(values.get("train"), dict):
        removed = [f"train.{key}" for key in values["train"] if key in REMOVED_FROM_TRAIN]
        kept = {key: value for key, value in values["train"].items() if key not in REMOVED_FROM_TRAIN}
        values = values | {"train": kept}
    try:
        recipe = Recipe.model_validate({key: values[key] for key in values if key not in (BUNDLED, BUNDLED_NAME)})
    except ValidationError as error:
        raise UserError(explain(error)) from None
    recipe._bundled = frozenset(values.get(BUNDLED, ()))
    recipe._bundled_name = values.get(BUNDLED_NAME)
    recipe._removed = tuple(removed)
    return recipe


def read_source(source: str | Mapping[str, Any], name: str) -> SourceSettings:
    """A source outside a recipe: a path, or its options as a mapping or as YAML in braces. `name` is for errors."""
    options: Any = source
    if isinstance(source, str):
        has_options = re.fullmatch(r"\s*\{.*:.*\}\s*", source, re.DOTALL)
        options = parse_value(name, source) if has_options else {"path": source}
    try:
        return SourceSettings.model_validate(_plain(name, dict(options)))
    except ValidationError as error:
        raise UserError(explain_source(error, name)) from None


def with_settings(recipe: Recipe, settings: Mapping[str, Any]) -> Recipe:
    """The recipe with these values, by their dotted names, in place of its own. Its verifier stays pinned."""
    values = _given_values(recipe)
    for name, value in settings.items():
        section, _, key = name.rpartition(".")
        if section:
            values.setdefault(section, {})[key] = value
        else:
            values[key] = value
    changed = validate_recipe(values)
    return changed.model_copy(update={"verifier": changed.verifier.at_commit(recipe.verifier.commit)})


def setting_values(recipe: Recipe) -> dict[str, Any]:
    """Every setting by its dotted name, as JSON holds it."""
    values = recipe.model_dump(mode="json")
    return {name: reduce(getitem, name.split("."), values) for name in setting_names()}


def chosen_settings(recipe: Recipe) -> set[str]:
    """The settings that the user has given. Those of a bundled recipe are defaults, like the schema's."""
    names = set()
    for name, value in recipe.model_dump(exclude_unset=True).items():
        names.add(name)
        if isinstance(value, dict):
            names.update(f"{name}.{key}" for key in value)
    return names - recipe._bundled


def _given_values(recipe: Recipe) -> dict[str, Any]:
    origin = {BUNDLED: sorted(recipe._bundled), BUNDLED_NAME: recipe.bundled_name}
    return recipe.model_dump(exclude_unset=True) | origin


def recipe_yaml(recipe: Recipe) -> str:
    """The recipe with every default filled in, as a file that `load_recipe` reads back."""
    text = OmegaConf.to_yaml(recipe.model_dump(mode="json"))
    return _unambiguous(text, none_as="'None'")


def _as_dict(settings: DictConfig) -> Any:
    """Unresolved, so that `${...}` in a value stays text."""
    return OmegaConf.to_container(settings, resolve=False)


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
        text = _unambiguous(path.read_text(encoding="utf-8-sig"))
        settings = OmegaConf.load(StringIO(text))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (yaml.YAMLError, OmegaConfBaseException, OSError) as error:
        problem = re.sub(r'in "<[^>]*>", ', "in ", " ".join(str(error).split()))
        raise UserError(f"{path} is not a valid recipe: {problem}") from None
    if not isinstance(settings, DictConfig):
        raise UserError(f"{path} must hold `key: value` settings, not a list.")
    return settings


def _unambiguous(text: str, none_as: str = "null") -> str:
    """The YAML text, with quotes around the numbers that YAML would misread, and with `none_as` for a bare None."""
    pieces = []
    copied_until = 0
    for token in yaml.scan(text):
        if not isinstance(token, yaml.ScalarToken):
            continue
        if token.plain and re.fullmatch(f"{MISREAD_NUMBER}|None", token.value):
            assert token.start_mark and token.end_mark  # only a token made outside the scanner lacks them
            replacement = none_as if token.value == "None" else f"'{token.value}'"
            pieces += [text[copied_until : token.start_mark.index], replacement]
            copied_until = token.end_mark.index
    return "".join(pieces) + text[copied_until:]


def _is_of_a_moved_run(path: Path, settings: DictConfig) -> bool:
    """Whether this is the recipe.yaml of a run whose folder has moved, and whose output_dir the user has not edited."""
    output_dir = _as_dict(settings).get("output_dir")
    run_file = path.with_name("run.json")
    if not (path.name == "recipe.yaml" and run_file.is_file() and isinstance(output_dir, str)):
        return False
    folder = path.parent.resolve()
    named_folder = user_path(output_dir).resolve()
    original_output_dir = read_json_or_empty(run_file).get("output_dir")
    if named_folder == folder:
        return False
    if original_output_dir:
        return original_output_dir == output_dir
    # run.json does not say where the run began. A move usually keeps the folder's name, and an edit changes it.
    return named_folder.name == folder.name


def _override(settings: DictConfig, word: str) -> None:
    key, equals, text = word.partition("=")
    if not (key and equals and text):
        raise UserError(f"'{word}' is not a setting. Write key=value, without spaces, such as train.epochs=1.")
    _set(settings, key, parse_value(key, text), word)


def parse_value(key: str, text: str) -> Any:
    if key in TEXT_KEYS and re.fullmatch(NULL, text):
        return None
    is_source_text = key.startswith(SOURCE_LISTS) and key.endswith((".path", ".prompts", ".ignore"))
    is_list_or_mapping = re.fullmatch(r"\[.*\]|\{.*\}", text)
    if (key in TEXT_KEYS or is_source_text) and not is_list_or_mapping:
        return text
    with _reading(f"{key}={text}"):
        parsed = OmegaConf.from_dotlist([f"value={_unambiguous(text)}"])
        return _as_dict(parsed)["value"]


def _set_all(settings: DictConfig, values: Mapping[str, Any], prefix: str = "") -> None:
    """Set values from a Python mapping, whose keys may be nested or dotted."""
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key in Recipe.model_fields:
            _set_all(settings, value, f"{key}.")
            continue
        if key in SOURCE_LISTS or key.endswith(".path"):
            value = with_rows_in_files(value)
        _set(settings, key, _plain(key, value), key)


def _plain(key: str, value: Any) -> Any:
    """The value as JSON holds it."""
    try:
        return json.loads(json.dumps(value, default=as_json))
    except (TypeError, ValueError) as error:
        raise UserError(f"Cannot use the value of {key}: {first_line(error)}.") from None


def _set(settings: DictConfig, key: str, value: Any, as_typed: str) -> None:
    with _reading(as_typed):
        key = _spell_out_source(settings, key)
        # A mapping adds to a section, but replaces a data source, whose split must not outlive its path.
        OmegaConf.update(settings, key, value, merge=key not in TEXT_KEYS)
    if key != BUNDLED and BUNDLED in settings:
        # What the user sets no longer counts as a default of the bundled recipe.
        if key in Recipe.model_fields and isinstance(value, dict):
            chosen = {f"{key}.{name}" for name in value}
        else:
            chosen = {".".join(key.split(".")[:2])}
        settings[BUNDLED] = [name for name in settings[BUNDLED] if name not in chosen]


@contextmanager
def _reading(as_typed: str) -> Iterator[None]:
    try:
        yield
    except (yaml.YAMLError, OmegaConfBaseException, ValueError, TypeError) as error:
        raise UserError(f"Cannot read '{as_typed}': {first_line(error)}. Write a list as [1,2,3].") from None


def _spell_out_source(settings: DictConfig, key: str) -> str:
    """Let a key reach into a source that was given as a bare path. The number of an only source may be left out."""
    for name in SOURCE_LISTS:
        match = re.fullmatch(rf"{name}(?:\.(\d+)|\[(\d+)\])?\.(\D.*)", key)  # data.train[.0 or [0]].rows
        if not match:
            continue
        number = match[1] or match[2]
        setting = match[3]
        data = _as_dict(settings).get("data") or {}
        value = data.get(name.removeprefix("data."))
        sources = as_sources(value) if value else []
        is_ambiguous = not number and len(sources) > 1
        if is_ambiguous or int(number or 0) >= len(sources):
            count = counted(len(sources), "source")
            raise UserError(f"Cannot set {key}: {name} has {count}. They are numbered from 0, as in {name}.0.rows.")
        OmegaConf.update(settings, name, sources, merge=False)
        return f"{name}.{number or 0}.{setting}"
    return key
