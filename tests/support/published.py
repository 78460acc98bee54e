"""Other people's chat templates, with the stop tokens of their models and the vLLM parsers that their cards name."""

import re
from itertools import product
from typing import NamedTuple

import transformers as hf

from draftsmith.data.chat.answers import AnswerWriter
from draftsmith.data.chat.template import load_template
from draftsmith.data.shapes.parsing import parse_conversation
from draftsmith.data.shapes.standard import standard_row
from draftsmith.recipe.schema import VerifierSettings
from draftsmith.verifier.config import read_config
from tests.support.verifiers import byte_tokenizer


class Published(NamedTuple):
    after_text: str
    after_calls: str
    reasoning_parser: str | None
    tool_parser: str | None
    has_switch: bool = False  # for thinking


DEEPSEEK_END = "<\uff5cend▁of▁sentence\uff5c>"
PUBLISHED = {
    "deepseek_v3_2": Published(DEEPSEEK_END, DEEPSEEK_END, "deepseek_v3", "deepseek_v32", True),
    "gemma4_31b": Published("<turn|>", "<|tool_response>", "gemma4", "gemma4", True),
    "glm4_7_flash": Published("<|user|>", "<|observation|>", "glm47", "glm47", True),
    "glm4moe": Published("<|user|>", "<|observation|>", "glm45", "glm45", True),
    "gptoss": Published("<|return|>", "<|call|>", "openai_gptoss", "openai"),
    "kimi_k2_thinking": Published("<|im_end|>", "<|im_end|>", "kimi_k2", "kimi_k2"),
    "llama3_1": Published("<|eot_id|>", "<|eot_id|>", None, "llama3_json"),
    "ministral3_reasoning": Published("</s>", "</s>", "mistral", "mistral"),
    "nemotron_3_nano": Published("<|im_end|>", "<|im_end|>", "nemotron_v3", "qwen3_coder", True),
    "qwen2_5": Published("<|im_end|>", "<|im_end|>", None, "hermes"),
    "qwen2_5_vl": Published("<|im_end|>", "<|im_end|>", None, None),
    "qwen3": Published("<|im_end|>", "<|im_end|>", "qwen3", "hermes", True),
    "qwen3_5_think": Published("<|im_end|>", "<|im_end|>", "qwen3", "qwen3_coder", True),
    "qwen3_vl": Published("<|im_end|>", "<|im_end|>", None, "hermes"),
}
REASONING, TEXT = "Rain is likely.\nLet me see.", "Take a coat."
PARAMETERS = {"type": "object", "properties": {"town": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "forecast", "description": "Weather.", "parameters": PARAMETERS}}]
ARGUMENTS = [{"days": 2, "town": "Oslo"}, {"days": 1, "town": "北京"}]


def save_with_template(text, folder, stop_tokens):
    """A verifier without weights, whose tokenizer has a token for each tag in the template."""
    tokenizer = byte_tokenizer(text)
    tags = re.findall(r"</?think>|</?tool_call>|<[|\uff5c][^<>\s]+>|<[^<>\s]+\|>|\[/?[A-Z_]+\]", text)
    tokenizer.add_tokens([*stop_tokens, *dict.fromkeys(tags), "<|python_tag|>"], special_tokens=True)
    tokenizer.bos_token, tokenizer.eos_token = "<|endoftext|>", "</s>" if "</s>" in stop_tokens else "<|endoftext|>"
    tokenizer.save_pretrained(folder)
    kind = hf.GptOssConfig if "<|call|>" in stop_tokens else hf.LlamaConfig
    kind(vocab_size=512, max_position_embeddings=32768).save_pretrained(folder)
    hf.GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(list(stop_tokens))).save_pretrained(folder)
    return folder


def writer_for(folder, **arguments):
    settings = VerifierSettings(name=str(folder))
    return AnswerWriter(load_template(settings, read_config(settings), arguments))


def published_folder(name, reference_dir, folder, mended=True):
    text = (reference_dir / "verifiers" / "chat_templates" / f"{name}.jinja").read_text()
    # This copy of Kimi's template changes a list, which transformers forbids, so as it is it can write no tool call.
    text = text.replace("_ = tool_response_queue.ids.append(formatted_id)", "_ = 0") if mended else text
    return save_with_template(text, folder, PUBLISHED[name][:2])


def answer_with(reasoning="", text="", calls=0):
    functions = [{"name": "forecast", "arguments": arguments} for arguments in ARGUMENTS[:calls]]
    made = [{"id": f"call0000{n}", "type": "function", "function": function} for n, function in enumerate(functions)]
    return {"role": "assistant", "content": text, "reasoning": reasoning, "tool_calls": made}


QUESTION = {"role": "user", "content": "Rain in Oslo?"}
RESULT = {"role": "tool", "content": "Wet.", "tool_call_id": "call00000"}
HISTORIES = {
    "first turn": [QUESTION],
    "second turn": [QUESTION, answer_with("Earlier.", "Yes."), QUESTION],
    "after a result": [QUESTION, answer_with("Earlier.", calls=1), RESULT],
}


def cases(name):
    """Each as (thinking, history, reasoning, text, the number of calls). Thinking is None where it has no switch."""
    switch = (True, False) if PUBLISHED[name].has_switch else (None,)
    for case in product(switch, HISTORIES, ("", REASONING), ("", TEXT), (0, 1, 2)):
        if case[3] or case[4]:
            yield case


def written(writer, history, answer, **row):
    """The prompt, and the answer that draftsmith trains on after it."""
    conversation = parse_conversation(standard_row({"messages": [*history, answer], "tools": TOOLS} | row))
    request = conversation.before(len(history))
    prompt = writer.template.render(request)
    return prompt, writer.write(request, prompt, conversation.answers[len(history)])
