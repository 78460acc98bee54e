"""vLLM's reasoning and tool parsers must read a row's reasoning, text and calls back from the trained answer."""

import json

import pytest

from draftsmith.data.read.rows import BadRow
from draftsmith.data.shapes.parsing import parse_conversation
from draftsmith.data.shapes.standard import standard_row
from draftsmith.data.shapes.writing import request_body
from tests.support import vllm
from tests.support.published import (
    ARGUMENTS,
    HISTORIES,
    PUBLISHED,
    QUESTION,
    RESULT,
    TOOLS,
    answer_with,
    cases,
    published_folder,
    writer_for,
    written,
)

pytestmark = pytest.mark.vllm
PARSED = [name for name, template in PUBLISHED.items() if template.tool_parser]
SYSTEM = {"role": "system", "content": "Be brief."}
REMINDED = {
    "model": "m",
    "max_tokens": 8,
    "system": "Be brief.",
    "messages": [QUESTION, {"role": "system", "content": "It is Monday."}],
}
QUOTING = [*HISTORIES["after a result"][:-1], RESULT | {"content": '{"sky": "灰\\n"}\n'}]
REQUESTS = [
    parse_conversation(standard_row({"messages": system + history, "tools": tools}))
    for history in (*HISTORIES.values(), QUOTING, [*QUOTING, answer_with("So.", "Yes."), QUESTION])
    for system in ([], [SYSTEM])
    for tools in (None, TOOLS)
]


@pytest.fixture(scope="module")
def asked(reference_dir, tmp_path_factory):
    """What the parsers should find in each case of each template, vLLM's reply, and what it was asked."""
    jobs, wanted = {}, {}
    for name in PARSED:
        template, folder = PUBLISHED[name], published_folder(name, reference_dir, tmp_path_factory.mktemp(name))
        writer, wanted[name] = writer_for(folder), {}
        jobs[name] = template._asdict() | {"tokenizer": folder, "tools": TOOLS, "cases": []}
        for case in cases(name):
            thinking, history, reasoning, text, calls = case
            arguments = {} if thinking is None else {"enable_thinking": thinking}
            answer = answer_with(reasoning, text, calls)
            try:
                prompt, answer = written(writer, HISTORIES[history], answer, chat_template_kwargs=arguments)
            except BadRow:
                continue  # tests/data/test_answers.py says which rows may be refused
            stop = template.after_calls if calls else template.after_text
            jobs[name]["cases"].append({"prompt": prompt, "answer": answer, "stop": stop, "arguments": arguments})
            made = [["forecast", arguments] for arguments in ARGUMENTS[:calls]]
            wanted[name][case] = [reasoning if template.reasoning_parser else "", text, made]
    requests = [request_body(request) for request in REQUESTS]
    return (
        wanted,
        vllm.run_script("parse_answers.py", {"templates": jobs, "requests": requests, "reminded": REMINDED}),
        jobs,
    )


@pytest.mark.parametrize("name", PARSED)
def test_the_parsers_give_back_the_row(name, asked):
    wanted, found = asked[0][name], asked[1]["parsed"][name]
    assert len(wanted) >= 12
    for case, reply in zip(wanted, found, strict=True):
        message = reply["message"]
        calls = [
            [call["function"]["name"], json.loads(call["function"]["arguments"])] for call in message["tool_calls"]
        ]
        assert [(message["reasoning"] or "").strip(), (message["content"] or "").strip(), calls] == wanted[case], case


def logged_response(reply, is_streamed):
    if not is_streamed:
        return {"choices": [{"message": reply["message"], "finish_reason": "stop"}]}
    choices = [*({"delta": delta} for delta in reply["deltas"]), {"delta": {}, "finish_reason": "stop"}]
    return [{"object": "chat.completion.chunk", "choices": [choice | {"index": 0}]} for choice in choices]


@pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("name", PARSED)
def test_a_log_of_what_the_parsers_give_is_trained_on_as_the_model_wrote_it(name, is_streamed, asked):
    cases, job = asked[0][name], asked[2][name]
    writer = writer_for(job["tokenizer"])
    for case, sent, reply in zip(cases, job["cases"], asked[1]["parsed"][name], strict=True):
        if is_streamed and name == "kimi_k2_thinking" and case[1] != "first turn":
            continue  # after an earlier turn's reasoning, vLLM streams the new one as text and drops its closing tag
        history = HISTORIES[case[1]]
        request = {"messages": history, "tools": TOOLS, "chat_template_kwargs": sent["arguments"]}
        log = parse_conversation(standard_row({"request": request, "response": logged_response(reply, is_streamed)}))
        assert writer.write(log.before(len(history)), sent["prompt"], log.answers[len(history)]) == sent["answer"], case


@pytest.mark.parametrize("name", [name for name in PARSED if name != "gptoss"])  # vLLM does not use its template
def test_a_later_system_message_goes_where_the_messages_api_puts_it(name, asked):
    template = writer_for(asked[2][name]["tokenizer"]).template
    request = parse_conversation(standard_row({"request": REMINDED, "url": "/v1/messages?beta=true"}))
    assert request_body(template.as_sent(request))["messages"] == asked[1]["reminded"][name]


def test_gpt_oss_gets_the_prompts_that_harmony_builds(asked, reference_dir, tmp_path):
    template = writer_for(published_folder("gptoss", reference_dir, tmp_path)).template
    assert [template.render(request) for request in REQUESTS] == asked[1]["prompts"]
