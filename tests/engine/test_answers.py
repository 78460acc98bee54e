"""vLLM's reasoning and tool parsers must read a row's reasoning, text and calls back from the trained answer."""

import pytest

from draftsmith.data.read.rows import BadRow
from draftsmith.data.shapes.conversation import parse_conversation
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
QUOTING = [*HISTORIES["after a result"][:-1], RESULT | {"content": '{"sky": "灰\\n"}\n'}]
REQUESTS = [
    parse_conversation(standard_row({"messages": system + history, "tools": tools}))
    for history in (*HISTORIES.values(), QUOTING, [*QUOTING, answer_with("So.", "Yes."), QUESTION])
    for system in ([], [SYSTEM])
    for tools in (None, TOOLS)
]


@pytest.fixture(scope="module")
def asked(reference_dir, tmp_path_factory):
    """What the parsers should find in each case of each template, and vLLM's reply."""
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
                _, answer = written(writer, HISTORIES[history], answer, chat_template_kwargs=arguments)
            except BadRow:
                continue  # tests/data/test_answers.py says which rows may be refused
            stop = template.after_calls if calls else template.after_text
            jobs[name]["cases"].append({"answer": answer, "stop": stop, "arguments": arguments})
            made = [["forecast", arguments] for arguments in ARGUMENTS[:calls]]
            wanted[name][case] = [reasoning if template.reasoning_parser else "", text, made]
    requests = [request_body(request) for request in REQUESTS]
    return wanted, vllm.run_script("parse_answers.py", {"templates": jobs, "requests": requests})


@pytest.mark.parametrize("name", PARSED)
def test_the_parsers_give_back_the_row(name, asked):
    wanted, found = asked[0][name], asked[1]["parsed"][name]
    assert len(wanted) >= 12
    assert dict(zip(wanted, found, strict=True)) == wanted


def test_gpt_oss_gets_the_prompts_that_harmony_builds(asked, reference_dir, tmp_path):
    template = writer_for(published_folder("gptoss", reference_dir, tmp_path)).template
    assert [template.render(request) for request in REQUESTS] == asked[1]["prompts"]
