"""The verifier's own chat template and tokenizer, used as vLLM uses them."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from difflib import get_close_matches
from functools import cached_property
from typing import Any

import jinja2
import transformers
from torch import Tensor
from transformers import AutoProcessor, AutoTokenizer, PreTrainedConfig, TokenizersBackend

from draftsmith.data.chat import harmony
from draftsmith.data.chat.builders import MODULES, PromptBuilder, architecture_with_builder
from draftsmith.data.media.reading import Decoded, Media
from draftsmith.data.media.vision import Vision
from draftsmith.data.read.rows import CANNOT_EXPRESS, BadRow
from draftsmith.data.shapes.call_ids import USUAL_FORM, id_forms, with_ids
from draftsmith.data.shapes.conversation import (
    Conversation,
    Message,
    media_count,
    message_of,
    text_of,
)
from draftsmith.data.shapes.messages import INSTRUCTION_ROLES
from draftsmith.downloads import OFFLINE_FIX, loading
from draftsmith.errors import UserError, first_line
from draftsmith.files import digest, user_path
from draftsmith.pretrained import has_file, position_limit, read_generation_config, stop_token_ids, takes_images
from draftsmith.recipe.schema import DataSettings, VerifierSettings

PROBE = "Zq7probe"  # a word that no template contains, to find out where a template writes a text
CLOCK_CALL = r"""strftime_now\(\s*(["'])(?P<format>.*?)\1\s*\)"""
MAX_TEMPLATE_BYTES = 1 << 20
AS_GIVEN = "content_as_given"  # a probe's content under this key reaches the template as it is


@dataclass(eq=False)
class Template:
    tokenizer: Any
    vision: Vision | None
    config: PreTrainedConfig
    arguments: dict[str, Any]  # they go to the template at every call
    stop_ids: list[int]  # the tokens at which vLLM ends an answer
    custom: str | None  # a template's text, in place of the verifier's
    now: datetime | None = None  # the time that a template prints, if it is not to be the clock's
    builder: PromptBuilder | None = None  # vLLM's code, in place of any template
    refusal: str | None = None  # why no prompt can be built; pre-tokenized rows need none

    def __post_init__(self) -> None:
        if self.builder:
            self.text = self.builder.source
        else:
            processor_template = self.vision.processor.chat_template if self.vision else None
            self.text = self.custom or processor_template or self.tokenizer.chat_template
        self.max_positions = position_limit(self.config)
        self.vocab_size: int = self.config.get_text_config().vocab_size
        self.added_tokens = {number: token.content for number, token in self.tokenizer.added_tokens_decoder.items()}

    @property
    def uses_harmony(self) -> bool:
        return self.config.model_type == "gpt_oss"

    @property
    def prints_the_date(self) -> bool:
        return "strftime_now" in f"{self.text} {self.tokenizer.chat_template}"

    @cached_property
    def media_ids(self) -> set[int]:
        """The tokens that stand for an image or a video. In Llama 4 the template's placeholder is not the model's."""
        if not self.vision:
            return set()
        placeholders = self.vision.placeholder_ids
        return {*placeholders.values(), getattr(self.config, "image_token_id", None) or placeholders["image"]}

    @cached_property
    def stop_tokens(self) -> list[str]:
        texts = (self.tokenizer.decode([number]) for number in self.stop_ids if 0 <= number < len(self.tokenizer))
        return [text for text in texts if text.strip()]

    def render(self, request: Conversation, answer: Message | None = None) -> str:
        """The text of the request, followed by the answer or else by the opening of one."""
        if not answer:
            return self._render(self.as_sent(request), None, prompt=True)
        *history, answer = self.as_sent(replace(request, messages=[*request.messages, answer])).messages
        return self._render(replace(request, messages=history), answer, prompt=False)

    def render_history(self, request: Conversation) -> str:
        """The text of the request, without the opening of an answer."""
        return self._render(self.as_sent(request), None, prompt=False)

    def as_sent(self, request: Conversation) -> Conversation:
        """The request as it is rendered and as a server must get it, with an id on each tool call and result."""
        request = self._with_system_first(request)
        if not any("tool_calls" in message or message["role"] == "tool" for message in request.messages):
            return request
        return replace(request, messages=with_ids(request.messages, self._id_form))

    def _with_system_first(self, request: Conversation) -> Conversation:
        """If the template refuses a later system message, vLLM's Messages API appends its text to the first."""
        joined = request.with_one_system_message()
        if joined is None or self._takes_later_system_messages:
            return request
        return joined

    def moved_instructions(self, conversation: Conversation) -> list[int]:
        """The indices of the system and developer messages, if the template or vLLM moves those to a prompt's start."""
        roles = [message["role"] for message in conversation.messages]
        if self._moved_roles.isdisjoint(roles):
            return []
        return [index for index, role in enumerate(roles) if role in INSTRUCTION_ROLES]

    @cached_property
    def _moved_roles(self) -> set[str]:
        question = message_of("user", "Zq7question")
        moved = set()
        for role in INSTRUCTION_ROLES:
            messages = [question, message_of("assistant", "Yes."), message_of(role, PROBE), message_of("user", "Why?")]
            with suppress(BadRow):
                text = self.render(Conversation(messages, {}, [], None, {}))
                if PROBE in text.partition(text_of(question))[0]:
                    moved.add(role)
        return moved

    @cached_property
    def _takes_later_system_messages(self) -> bool:
        messages = [message_of(role, PROBE) for role in ("system", "user", "system", "user")]
        try:
            self._render(Conversation(messages, {}, [], None, {}), None, prompt=False)
        except BadRow:
            return False
        return True

    @cached_property
    def _id_form(self) -> str:
        """The first form of ids with which the template writes a call and takes its result."""
        call = {"type": "function", "function": {"name": PROBE, "arguments": {}}}
        parameters = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": PROBE, "description": "Looks.", "parameters": parameters}}
        question = message_of("user", "Zq7question")
        messages = [question, message_of("assistant", "") | {"tool_calls": [call]}, message_of("tool", "Done.")]
        for form in id_forms(str(self.text)):
            with suppress(BadRow):
                text = self._render(Conversation(with_ids(messages, form), {}, [], [tool], {}), None, prompt=True)
                if PROBE in text.rpartition(text_of(question))[2]:
                    return form
        return USUAL_FORM

    def _render(self, request: Conversation, answer: Message | None, prompt: bool) -> str:
        if self.refusal:
            raise UserError(self.refusal)
        history = request.messages
        if self.uses_harmony:
            history = [harmony.before_the_template(message) for message in history]
        messages = [message | {"content": self._content(message)} for message in self._without_developer(history)]
        try:
            if answer:
                text = self._with_answer(messages, answer, request)
            else:
                text = self._apply(messages, request.tools, prompt, request.template_arguments)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
        except (jinja2.TemplateError, TypeError, ValueError, RecursionError) as error:
            raise BadRow(CANNOT_EXPRESS, first_line(error)) from None
        return harmony.after_the_template(text) if self.uses_harmony else text

    def encode(self, text: str) -> list[int]:
        try:
            input_ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        except TypeError:
            raise BadRow("not valid Unicode", "it has half of a surrogate pair") from None
        largest = max(input_ids, default=0)
        if largest >= self.vocab_size:
            token = self.tokenizer.decode([largest])[:40]
            problem = f"the tokenizer gives {token!r} the id {largest:,}, and the model has {self.vocab_size:,} tokens"
            raise BadRow("a token that the verifier lacks", f"{problem}; resize its embeddings, or remove the token")
        return input_ids

    def decode(self, media: Media) -> Decoded:
        if not self.vision:
            raise BadRow(f"{media.kind}s, but the verifier {why_text_only(self.config)}")
        return self.vision.decode(media)

    def pixel_inputs(self, decoded: Iterable[Decoded]) -> dict[str, Tensor]:
        return self.vision.pixel_inputs(decoded) if self.vision else {}

    @cached_property
    def fingerprint(self) -> str:
        """A digest of everything that decides a conversation's tokens."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        vocabulary = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        tokenizer = (vocabulary, repr(self.tokenizer.special_tokens_map), self.tokenizer.chat_template)
        limits = (self.max_positions, self.vocab_size, self.stop_ids, transformers.__version__)
        return digest(tokenizer, self.text, self.vision and self.vision.fingerprint, limits, str(self.now))

    @cached_property
    def identity(self) -> str:
        """A digest of the vocabulary, the template and the stop tokens, which no library's release changes."""
        text = self.builder.name if self.builder else self.text
        return digest(sorted(self.tokenizer.get_vocab().items()), text, sorted(self.stop_ids), self.vocab_size)

    def _without_developer(self, messages: list[Message]) -> list[Message]:
        """If the template lacks the developer role, vLLM joins all instructions into one system message.

        The chat API does this itself, so the request that it is sent must stay as it is.
        """
        has_developer_role = any(name in str(self.text) for name in ('"developer"', "'developer'"))
        if has_developer_role or all(message["role"] != "developer" for message in messages):
            return messages
        others = [message for message in messages if message["role"] not in INSTRUCTION_ROLES]
        if others == messages[1:]:
            return [messages[0] | {"role": "system"}, *others]
        texts = (text_of(message) for message in messages if message["role"] in INSTRUCTION_ROLES)
        instructions = "\n\n".join(text for text in texts if text)
        return [{"role": "system", "content": [{"type": "text", "text": instructions}]}, *others]

    @cached_property
    def takes_parts(self) -> bool:
        """Whether the template walks a list of parts, or wants each content as one string."""
        try:
            text = self._apply([{"role": "user", "content": [{"type": "text", "text": PROBE}]}], None, True, {})
        except (jinja2.TemplateError, TypeError):
            return False
        return PROBE in text and f"{PROBE}'" not in text and f'{PROBE}"' not in text

    def _with_answer(self, messages: list[Message], answer: Message, request: Conversation) -> str:
        """Some templates walk the parts of a user's message, and fail on an answer's or print them as a list."""
        if AS_GIVEN in answer:
            as_given = [*messages, answer | {"content": answer[AS_GIVEN]}]
            return self._apply(as_given, request.tools, False, request.template_arguments)
        content = self._content(answer)
        if isinstance(content, list):
            with suppress(jinja2.TemplateError, TypeError):
                as_parts = [*messages, answer | {"content": content}]
                text = self._apply(as_parts, request.tools, False, request.template_arguments)
                if not content or repr(content) not in text:
                    return text
        texts = [part for part in answer["content"] if part["type"] == "text"]
        as_string = [*messages, answer | {"content": text_of({"content": texts})}]
        return self._apply(as_string, request.tools, False, request.template_arguments)

    def _content(self, message: Message) -> Any:
        parts = message["content"]
        if self.takes_parts and (media_count(message) or message["role"] != "tool"):
            return parts
        placeholders = [self.vision.placeholders.get(part["type"]) for part in parts] if self.vision else []
        return "\n".join(filter(None, [*placeholders, text_of(message)]))

    def _apply(self, messages: list[Message], tools: list[Any] | None, prompt: bool, arguments: dict[str, Any]) -> str:
        if self.builder:
            return self.builder.apply(messages, tools, prompt, self.arguments | arguments)
        # With tools vLLM prefers the tokenizer's template to the processor's.
        from_tokenizer = self.tokenizer.chat_template and (tools or self.vision is None) and not self.custom
        text = None if from_tokenizer else self.text
        now = self.now
        if now:  # transformers lets no function into a template, so its calls of the clock are replaced
            text = self.tokenizer.get_chat_template(text, tools)
            text = re.sub(CLOCK_CALL, lambda call: json.dumps(now.strftime(call["format"])), text)
        return self.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=text,
            add_generation_prompt=prompt,
            tokenize=False,
            **self.arguments | arguments,
        )


def load_template(
    verifier: VerifierSettings,
    config: PreTrainedConfig,
    arguments: dict[str, Any],
    custom: str | None = None,
    vllm: str | None = None,
) -> Template:
    """`vllm` is the command of the vLLM whose encoder is to build the prompts, if the verifier needs one."""
    architecture = architecture_with_builder(config)
    if architecture and custom:
        raise UserError(
            f"vLLM ignores any chat template for {architecture}, and builds its prompts with an encoder of its own. "
            "Remove data.chat_template."
        )
    # tokenizers raises a bare Exception for a file that it cannot parse.
    with loading(f"the tokenizer or processor of '{verifier.name}'", errors=(Exception,)):
        loader: Any = AutoProcessor if takes_images(config) and _has_processor(verifier) else AutoTokenizer
        if architecture and MODULES[architecture]:
            loader = TokenizersBackend  # vLLM takes tokenizer.json as it is, whatever class the files name
        loaded = loader.from_pretrained(verifier.name, **verifier.hub_arguments)
    has_vision = hasattr(loaded, "image_processor") and hasattr(loaded, "image_token")
    if verifier.mm_processor_kwargs and not has_vision:
        raise UserError(f"'{verifier.name}' {why_text_only(config)}. Remove verifier.mm_processor_kwargs.")
    tokenizer = loaded.tokenizer if hasattr(loaded, "image_processor") else loaded
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        advice = "Save it beside the weights." if verifier.is_local else OFFLINE_FIX
        raise UserError(f"Found no tokenizer for '{verifier.name}'. {advice}")
    vision = Vision(loaded, verifier) if has_vision else None
    stop_ids = stop_token_ids(read_generation_config(verifier, config), tokenizer)
    template = Template(tokenizer, vision, config, arguments, stop_ids, custom)
    if architecture:
        try:
            return replace(template, builder=PromptBuilder(architecture, tokenizer, vllm))
        except UserError as error:
            template.refusal = str(error)
    elif not template.text:
        template.refusal = (
            f"'{verifier.name}' has no chat template. Use the instruction-tuned model that you serve, "
            "or give the server's template in data.chat_template."
        )
    return template


def _has_processor(verifier: VerifierSettings) -> bool:
    return any(has_file(verifier, name) for name in ("processor_config.json", "preprocessor_config.json"))


def why_text_only(config: PreTrainedConfig) -> str:
    return "has no image processor beside it that draftsmith can use" if takes_images(config) else "takes only text"


def data_template(
    data: DataSettings, verifier: VerifierSettings, config: PreTrainedConfig, vllm: str | None = None
) -> Template:
    """The template with a recipe's data.chat_template and data.chat_template_kwargs."""
    return load_template(verifier, config, data.chat_template_kwargs, read_template_file(data), vllm)


def check_arguments(template: Template) -> list[str]:
    """Refuse a mistyped template argument, which could leave thinking on unnoticed. Returns notes on unused ones."""
    words = set(re.findall(r"\w+", f"{template.text} {template.tokenizer.chat_template}"))
    warnings = []
    for key, value in template.arguments.items():
        setting = f"data.chat_template_kwargs.{key}"
        found = re.fullmatch(r"(\w+) *[:=] *(.+)", key)
        if found:
            raise UserError(f"data.chat_template_kwargs has the key '{key}'. Write {{{found[1]}: {found[2]}}}.")
        if isinstance(value, str) and re.fullmatch(r"(?i)\W*(true|false)\W*", value):
            raise UserError(f"{setting} is the text {value!r}, which a template takes for true. Leave out the quotes.")
        if key.startswith("enable_") and value is not False and value not in (True, None):
            raise UserError(f"{setting} is {value!r}, which a template does not take for false. Write true or false.")
        if key not in words:
            close = get_close_matches(key, words, n=1, cutoff=0.85)
            if close:
                raise UserError(f"The chat template never reads {setting}. Did you mean '{close[0]}'?")
            warnings.append(f"Note: this chat template never reads {setting}, so it has no effect.")
    return warnings


def read_template_file(data: DataSettings) -> str | None:
    if not data.chat_template:
        return None
    file = user_path(data.chat_template)
    try:
        if file.stat().st_size > MAX_TEMPLATE_BYTES:
            raise ValueError("it is over 1 MiB")
        text = file.read_text(encoding="utf-8-sig")
        if "messages" not in text or file.suffix == ".json":
            raise ValueError("it must be a Jinja template that writes `messages`")
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot use data.chat_template, {file}: {first_line(error)}") from None
    return text
