"""Runs in vLLM's environment: `parse_answers.py JOB.json RESULT.json` asks vLLM's parsers and Harmony."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

from transformers import AutoTokenizer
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
        calls = [[call.name, json.loads(call.arguments)] for call in calls or []]
        yield [(reasoning or "").strip(), (content or "").strip(), calls]


def harmony_prompt(body):
    request = ChatCompletionRequest(model="m", **body)
    server = SimpleNamespace(renderer=None, supports_browsing=False, supports_code_interpreter=False)
    _, (prompt,) = OnlineRenderer._make_request_with_harmony(server, request, bool(request.tools))
    return harmony_utils.get_encoding().decode(prompt["prompt_token_ids"])


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    parsed = {name: list(parse(template)) for name, template in job["templates"].items()}
    Path(sys.argv[2]).write_text(json.dumps({"parsed": parsed, "prompts": list(map(harmony_prompt, job["requests"]))}))
