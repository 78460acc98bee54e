"""The verifier's own chat template and tokenizer, used as vLLM uses them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jinja2
import transformers
from PIL.Image import Image
from torch import Tensor
from transformers import AutoProcessor, AutoTokenizer, PreTrainedConfig

from draftsmith.data.chat.conversation import IMAGE, Conversation, Message, text_of
from draftsmith.data.chat.media import Vision
from draftsmith.data.read.rows import CANNOT_EXPRESS, BadRow
from draftsmith.downloads import OFFLINE_MEND, loading
from draftsmith.errors import UserError, first_line
from draftsmith.files import digest, user_path
from draftsmith.recipe.schema import DataSettings, VerifierSettings

PROBE = "Zq7probe"  # a word that no template contains, to find out where a template writes a text
# Servers without a reasoning parser, and many data sets, leave reasoning in the content between these tags.
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
MAX_TEMPLATE_BYTES = 1 << 20


@dataclass(eq=False)
class Template:
    tokenizer: Any
    vision: Vision | None
    config: PreTrainedConfig
    arguments: dict[str, Any]  # they go to the template at every call
    custom: str | None  # a template's text, in place of the verifier's

    def __post_init__(self) -> None:
        self.text = self.custom or (self.vision and self.vision.processor.chat_template) or self.tokenizer.chat_template
        self.max_positions: int = self.config.get_text_config().max_position_embeddings
        self.vocab_size: int = self.config.get_text_config().vocab_size
        self.added_tokens = {number: token.content for number, token in self.tokenizer.added_tokens_decoder.items()}

    def render(self, request: Conversation, answer: Message | None = None) -> str:
        """The text of the request, followed by the answer or else by the opening of one."""
        messages = self._without_developer([*request.messages, *([answer] if answer else [])])
        messages = [message | {"content": self._content(message)} for message in messages]
        try:
            return self._apply(messages, request.tools, answer is None, request.template_arguments)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
        except (jinja2.TemplateError, TypeError, ValueError, RecursionError) as error:
            raise BadRow(CANNOT_EXPRESS, first_line(error)) from None

    def encode(self, text: str) -> list[int]:
        try:
            return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        except TypeError:
            raise BadRow("not valid Unicode", "it has half of a surrogate pair") from None

    def pixel_inputs(self, images: list[Image]) -> dict[str, Tensor]:
        return self.vision.pixel_inputs(images) if self.vision and images else {}

    @cached_property
    def ending(self) -> tuple[str, str]:
        """How an answer's end differs from the verifier's: the text that the template adds, and the text it omits."""
        closing = self._probe(PROBE).rpartition(PROBE)[2]
        for token_id in self.encode(closing):
            if (token := self.added_tokens.get(token_id, "")).strip():
                return closing.partition(token)[2], ""
        # Templates such as LLaVA's write no end-of-turn token, though the verifier does.
        return closing, self.tokenizer.eos_token

    @cached_property
    def thinks(self) -> bool:
        """Whether an answer's reasoning is trained on: the template writes it, or opens it in the prompt."""
        written = self._probe("Yes", reasoning=PROBE, reasoning_content=PROBE)
        return PROBE in written or self._probe(None).rstrip().endswith(THINK_OPEN)

    @cached_property
    def fingerprint(self) -> str:
        """A digest of everything that decides a conversation's tokens."""
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        vocabulary = backend.to_str() if backend else sorted(self.tokenizer.get_vocab().items())
        tokenizer = (vocabulary, repr(self.tokenizer.special_tokens_map), self.tokenizer.chat_template)
        limits = (self.max_positions, self.vocab_size, transformers.__version__)
        return digest(tokenizer, self.text, self.vision and self.vision.fingerprint, limits)

    def _probe(self, answer: str | None, **fields: str) -> str:
        request = Conversation([{"role": "user", "content": [{"type": "text", "text": "Hello"}]}], {}, [], None, {})
        message = {"role": "assistant", "content": [{"type": "text", "text": answer}], **fields}
        return self.render(request, message if answer else None)

    def _without_developer(self, messages: list[Message]) -> list[Message]:
        """If the template lacks the developer role, vLLM joins all instructions into one system message."""
        knows_it = any(name in str(self.text) for name in ('"developer"', "'developer'"))
        if knows_it or all(message["role"] != "developer" for message in messages):
            return messages
        others = [message for message in messages if message["role"] not in ("system", "developer")]
        if others == messages[1:]:
            return [messages[0] | {"role": "system"}, *others]
        texts = (text_of(message) for message in messages if message["role"] in ("system", "developer"))
        return [{"role": "system", "content": [{"type": "text", "text": "\n\n".join(filter(None, texts))}]}, *others]

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether the template walks a list of parts, or wants each content as one string."""
        try:
            text = self._apply([{"role": "user", "content": [{"type": "text", "text": PROBE}]}], None, True, {})
        except (jinja2.TemplateError, TypeError):
            return False
        return PROBE in text and f"{PROBE}'" not in text and f'{PROBE}"' not in text

    def _content(self, message: Message) -> Any:
        parts = message["content"]
        images = parts.count(IMAGE)
        if self._takes_parts and (images or message["role"] != "tool"):
            return parts
        placeholders = [self.vision.placeholder] * images if self.vision else []
        return "\n".join(filter(None, [*placeholders, text_of(message)]))

    def _apply(self, messages: list[Message], tools: list[Any] | None, prompt: bool, arguments: dict[str, Any]) -> str:
        # With tools vLLM prefers the tokenizer's template to the processor's.
        own = self.tokenizer.chat_template and (tools or self.vision is None) and not self.custom
        return self.tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=None if own else self.text,
            add_generation_prompt=prompt,
            tokenize=False,
            **self.arguments | arguments,
        )


def load_template(
    verifier: VerifierSettings, config: PreTrainedConfig, arguments: dict[str, Any], custom: str | None = None
) -> Template:
    takes_images = hasattr(config, "vision_config")
    kind = AutoProcessor if takes_images else AutoTokenizer
    with loading(f"the tokenizer or processor of '{verifier.name}'"):
        loaded = kind.from_pretrained(verifier.name, **verifier.hub_arguments)
    if takes_images and not hasattr(loaded, "image_processor"):
        raise UserError(f"'{verifier.name}' takes images but has no processor. Save its processor beside it.")
    if verifier.mm_processor_kwargs and not takes_images:
        raise UserError(f"'{verifier.name}' takes only text. Remove verifier.mm_processor_kwargs.")
    tokenizer = loaded.tokenizer if takes_images else loaded
    # Without its files, transformers makes a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        mend = "Save it beside the weights." if verifier.is_local else OFFLINE_MEND
        raise UserError(f"Found no tokenizer for '{verifier.name}'. {mend}")
    vision = Vision(loaded, verifier.mm_processor_kwargs) if takes_images else None
    if not (template := Template(tokenizer, vision, config, arguments, custom)).text:
        raise UserError(
            f"'{verifier.name}' has no chat template. Use the instruction-tuned model that you serve, "
            "or give the server's template in data.chat_template."
        )
    return template


def data_template(data: DataSettings, verifier: VerifierSettings, config: PreTrainedConfig) -> Template:
    """The template with a recipe's data.chat_template and data.chat_template_kwargs."""
    return load_template(verifier, config, data.chat_template_kwargs, read_template_file(data))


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
