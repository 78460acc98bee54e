"""vLLM builds gpt-oss's prompts with OpenAI's Harmony library, and not with the chat template.

These two steps make the template's text equal Harmony's where the two are known to differ.
"""

import json
import re

from draftsmith.data.shapes.conversation import Message, text_of

ARCHITECTURE = "GptOssForCausalLM"
INSTRUCTIONS = "<|start|>developer<|message|># Instructions\n\n"
RESULT = re.compile(r'(<\|start\|>functions\.\S+) to=assistant<\|channel\|>commentary<\|message\|>("(?:[^"\\]|\\.)*")')


def before_the_template(message: Message) -> Message:
    """Harmony keeps the reasoning that led to a call. The template reads it from `thinking`, and never beside text."""
    is_bare_call = "tool_calls" in message and not text_of(message)
    if is_bare_call and "reasoning" in message:
        return message | {"thinking": message["reasoning"]}
    return message


def after_the_template(text: str) -> str:
    """Harmony adds no blank line to the instructions, and writes a tool's result as it is, under another header."""
    before, header, after = text.partition(INSTRUCTIONS)
    instructions, end, rest = after.partition("<|end|>")
    text = before + header + instructions.removesuffix("\n\n") + end + rest
    return RESULT.sub(lambda m: f"{m[1]}<|channel|>commentary to=assistant<|message|>{json.loads(m[2])}", text)
