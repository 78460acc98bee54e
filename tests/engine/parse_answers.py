"""Runs in vLLM's environment: `parse_answers.py JOB.json RESULT.json` asks vLLM's parsers and Harmony."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

from transformers import AutoTokenizer
from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.parser import harmony_utils
from vllm.parser import ParserManager
from vllm.renderers.online_renderer import OnlineRenderer


def parse(job):
    tokenizer, is_harmony = AutoTokenizer.from_pretrained(job["tokenizer"]), job["reasoning_parser"] == "openai_gptoss"
    kind = ParserManager.get_parser(job["tool_parser"], job["reasoning_parser"], True, is_harmony=is_harmony)
    for case in job["cases"]:
        arguments = {"chat_template_kwargs": case["arguments"]}
        request = ChatCompletionRequest(model="m", messages=[], tools=job["tools"], tool_choice="auto", **arguments)
        if is_harmony:
            token_ids = harmony_utils.get_encoding().encode(case["answer"], allowed_special="all")
        else:
            token_ids = tokenizer.encode(case["answer"], add_special_tokens=False)
        # A server leaves the stop token out of the text.
        text = case["answer"].removesuffix(case["stop"])
        parser = kind(tokenizer, request.tools, **arguments)
        reasoning, content, calls = parser.parse(text, request, True, model_output_token_ids=token_ids)
        functions = [{"name": call.name, "arguments": call.arguments} for call in calls or []]
        message = {"reasoning": reasoning, "content": content, "tool_calls": [{"function": f} for f in functions]}

        encoding = harmony_utils.get_encoding() if is_harmony else tokenizer
        prompt_ids = tokenizer.encode(case["prompt"], add_special_tokens=False)
        parser = kind(tokenizer, request.tools, **arguments)
        deltas = []
        for piece, piece_ids, finished in pieces(token_ids, encoding):
            piece = piece.removesuffix(case["stop"]) if finished else piece
            delta = parser.parse_delta(piece, piece_ids, request, prompt_ids, finished=finished)
            if delta:
                deltas.append(delta.model_dump(exclude_none=True))
        yield {"message": message, "deltas": deltas}


def pieces(token_ids, encoding):
    """As a server streams them: a token at a time, unless it ends within a character."""
    start = 0
    for end in range(1, len(token_ids) + 1):
        piece = encoding.decode(token_ids[start:end])
        if not piece.endswith("\ufffd"):
            yield piece, token_ids[start:end], end == len(token_ids)
            start = end


def messages_for(job, body):
    """What the Messages API hands to this verifier's template."""
    template = AutoTokenizer.from_pretrained(job["tokenizer"]).chat_template
    merges = AnthropicServingMessages._detect_merge_inline_system(template)
    request = AnthropicMessagesRequest(**body)
    return list(AnthropicServingMessages.to_chat_completion_request(request, merge_inline_system=merges).messages)


def harmony_prompt(body):
    request = ChatCompletionRequest(model="m", **body)
    server = SimpleNamespace(renderer=None, supports_browsing=False, supports_code_interpreter=False)
    _, (prompt,) = OnlineRenderer._make_request_with_harmony(server, request, bool(request.tools))
    return harmony_utils.get_encoding().decode(prompt["prompt_token_ids"])


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    parsed = {name: list(parse(template)) for name, template in job["templates"].items()}
    result = {"parsed": parsed, "prompts": list(map(harmony_prompt, job["requests"]))}
    result["reminded"] = {name: messages_for(template, job["reminded"]) for name, template in job["templates"].items()}
    Path(sys.argv[2]).write_text(json.dumps(result))
