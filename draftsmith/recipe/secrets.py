"""Keys and private text among the settings, and what is left of a recipe without them."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from draftsmith.files import is_hub_id
from draftsmith.recipe.loading import SOURCE_LISTS, setting_values
from draftsmith.recipe.schema import Recipe

SECRET = r"api.key|hf.token|secret|password"
KEY_VARIABLES = {"--api-key": "VLLM_API_KEY", "--hf-token": "HF_TOKEN"}  # vLLM also reads these flags' values there
# Any other text may be private, such as a prompt, a path, a host or a key.
PUBLIC_WORDS = (
    *("auto", "float32", "bfloat16", "float16", "hooks", "vllm", "eagle3", "dspark", "dflash", "muon", "adamw"),
    *("none", "minimal", "low", "medium", "high", "xhigh", "max"),
)
PUBLIC_FLAG = r"dtype$|quantization$|backend$|^-q$"
KEYS_IN_A_TEMPLATE_ARGUMENT = r"^(--default.chat.template.kwargs\.[^.=]+)\.[^=]*"  # vLLM takes JSON as dotted flags
PUBLIC_VALUE = r"-?[\d.]+[kKmMgG]?|true|false|auto"


def public_settings(recipe: Recipe) -> dict[str, Any]:
    """The recipe as others may see it, by dotted names."""
    values = setting_values(recipe)
    public = public_values({name: values[name] for name in values if name not in SOURCE_LISTS})
    public["data.chat_template_kwargs"] = public_template_arguments(values["data.chat_template_kwargs"])
    if is_hub_id(recipe.verifier.name) and not recipe.verifier.is_local:
        public["verifier.name"] = recipe.verifier.name
    return public


def is_public_name(name: str, recipe: Recipe) -> bool:
    """Whether a name such as `learning_rate-0.001` has no word or number that the recipe's public settings lack."""
    word = r"[^\W_]+"
    public_words = re.findall(word, json.dumps(public_settings(recipe)))
    return set(re.findall(word, name)) <= set(public_words)


def public_template_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """An argument that is a mapping is left out whole, because a template can print its keys as text."""
    return {name: value for name, value in arguments.items() if _is_public(value)}


def public_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Only the switches, the numbers and a few known words."""
    kept = {}
    for name, value in values.items():
        if isinstance(value, dict):
            kept[name] = public_values(value)
        elif _is_public(value):
            kept[name] = value
    return kept


def _is_public(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_public, value))
    return value is None or isinstance(value, int | float) or value in PUBLIC_WORDS


def without_keys(recipe: Recipe) -> Recipe:
    """The recipe as a run's folder may hold it."""
    arguments, _ = split_off_keys(recipe.engine.args)
    urls = [without_login(url) for url in recipe.engine.urls]
    engine = recipe.engine.model_copy(update={"args": without_secrets(arguments), "urls": urls})
    return recipe.model_copy(update={"engine": engine})


def without_login(url: str) -> str:
    return re.sub(r"^(\w+://)?[^/]*@", r"\1", url)


def split_off_keys(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """vLLM's other arguments, and the keys as environment variables, which neither its log nor `ps` shows."""
    others = []
    keys: dict[str, str] = {}
    variable = None
    for word in arguments:
        value = word
        if word.startswith("-"):
            flag, _, value = word.partition("=")
            variable = KEY_VARIABLES.get(flag.replace("_", "-"))
        if not variable:
            others.append(word)
        elif value:
            keys.setdefault(variable, value)
    return others, keys


def without_secrets(arguments: Sequence[str]) -> list[str]:
    """vLLM's arguments for a line that the user is to run, with a placeholder in the place of each key."""
    return _replacing_values(arguments, _is_secret, "YOUR_SECRET")


def public_arguments(arguments: Sequence[str]) -> list[str]:
    """vLLM's arguments as others may see them."""
    words = _replacing_values(arguments, _is_private, "HIDDEN")
    return [re.sub(KEYS_IN_A_TEMPLATE_ARGUMENT, r"\1.HIDDEN", word) for word in words]


def _is_secret(flag: str, value: str) -> bool:
    if value.startswith("{"):  # a JSON value may hold a secret under any flag
        return bool(re.search(SECRET, flag + value))
    return bool(re.search(SECRET, flag))


def _is_private(flag: str, value: str) -> bool:
    is_known_as_public = re.search(PUBLIC_FLAG, flag) or re.fullmatch(PUBLIC_VALUE, value)
    return _is_secret(flag, value) or not is_known_as_public


def _replacing_values(arguments: Sequence[str], is_replaced: Callable[[str, str], bool], placeholder: str) -> list[str]:
    """A value is either joined to its flag by `=`, or is a word that follows the flag."""
    words = []
    flag = ""
    for word in arguments:
        prefix = ""
        value = word
        if word.startswith("-"):
            flag, equals, value = word.partition("=")
            prefix = flag + equals
        if value and is_replaced(flag, value):
            value = placeholder
        words.append(prefix + value)
    return words
