"""Templates whose finished turns differ from what the model writes in rarer ways, and the ids of tool calls."""

import re

import pytest

from draftsmith.data.prompts import PromptRow
from draftsmith.data.read.rows import BadRow
from draftsmith.data.shapes.parsing import parse_conversation
from draftsmith.data.shapes.standard import standard_row
from draftsmith.data.shapes.writing import request_body
from tests.support.published import HISTORIES, QUESTION, answer_with, save_with_template, writer_for, written

CALLS = "{% for c in m.tool_calls or [] %}<|call|>{{ c.function.name }}{% endfor %}"
SAID = "{{ m.content }}" + CALLS


def template(turn=SAID, others="{{ m.content }}<|end|>", prompt=""):
    loop = "{% for m in messages %}<|{{ m.role }}|>{% if m.role == 'assistant' %}" + turn + "<|end|>{% else %}" + others
    return loop + "{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>" + prompt + "{% endif %}"


@pytest.fixture
def writer_of(tmp_path):
    return lambda text, *stops: writer_for(save_with_template(text, tmp_path, stops or ["<|end|>"]))


def answer(writer, message, history=(QUESTION,), **row):
    return written(writer, list(history), message, **row)[1]


@pytest.mark.parametrize(
    "closing",
    [
        "{{ '' if loop.last else ' ' }}<|end|>",
        "<|end|>{{ '' if loop.last else ' ' }}",
        "{{ '<|last|>' if loop.last else ';' }}<|end|>",
        "{{ ' Be brief.' if loop.last }}<|end|>",
    ],
)
@pytest.mark.parametrize("prompt", ["", "<think>"])
def test_a_message_that_is_closed_otherwise_when_it_is_the_last(closing, prompt, writer_of):
    writer = writer_of(template(others="{{ m.content }}" + closing, prompt=prompt))
    closed = "\n</think>\n\n" if prompt else ""
    for history in HISTORIES.values():
        assert answer(writer, answer_with(text="T"), history) == f"{closed}T<|end|>"
        assert answer(writer, answer_with(calls=1), history) == f"{closed}<|call|>forecast<|end|>"


def test_a_prompt_that_ends_with_words_of_its_own(writer_of):
    writer = writer_of(template(prompt="Step one: "))
    for history in HISTORIES.values():
        assert answer(writer, answer_with(text="Stop. So: T"), history) == "Stop. So: T<|end|>"


def test_such_words_may_open_the_reasoning(writer_of):
    writer = writer_of(template("{{ m.reasoning ~ ' [MY REPLY] ' if m.reasoning }}" + SAID, prompt="Step one: "))
    for message in (answer_with("R", "T"), answer_with(text="R [MY REPLY] T")):
        assert answer(writer, message) == "R [MY REPLY] T<|end|>"
    assert answer(writer, answer_with(text="T")) == " [MY REPLY] T<|end|>"


def test_a_prompt_that_names_another_speaker_is_refused(writer_of):
    with pytest.raises(BadRow, match="does not follow its own prompt"):
        answer(writer_of(template("Bot: " + SAID, prompt="Guide: ")), answer_with(text="T"))


@pytest.mark.parametrize(
    ("stops", "after_call"),
    [
        (["<|endoftext|>", "<|over|>"], "<|over|>"),
        (["<|over|>", "<|endoftext|>"], "<|over|>"),
        (["<|endoftext|>", "<|run_tool|>", "<|over|>"], "<|run_tool|>"),
    ],
)
def test_a_stop_token_that_the_template_never_writes(stops, after_call, writer_of):
    writer = writer_of(template(), *stops)
    assert answer(writer, answer_with(text="T")) == "T<|over|>"
    assert answer(writer, answer_with(text="T"), finish_reason="length") == "T"
    assert answer(writer, answer_with(calls=1)) == f"<|call|>forecast{after_call}"


@pytest.mark.parametrize("pieces", ["m.content.steps", "m['content']['steps']", "m.content"])
def test_reasoning_that_the_template_takes_only_from_typed_pieces(pieces, writer_of):
    piece = "{{ '<|in|>' ~ p.text ~ '<|out|>' if p.type == 'own_thoughts' }}{{ p.text if p['type'] == 'reply' }}"
    walk = "{% for p in " + pieces + " %}" + piece + "{% endfor %}"
    writer = writer_of(template("{% if m.content is string %}{{ m.content }}{% else %}" + walk + "{% endif %}"))
    for history in HISTORIES.values():
        assert answer(writer, answer_with("R", "T"), history) == "<|in|>R<|out|>T<|end|>"
        assert answer(writer, answer_with("", "T"), history) == "T<|end|>"


def without_ids():
    calls = [{"function": call["function"]} for call in answer_with(calls=2)["tool_calls"]]
    return [QUESTION, {"role": "assistant", "tool_calls": calls}, *[{"role": "tool", "content": "Wet."}] * 2]


@pytest.mark.parametrize(
    ("demand", "name"),
    [
        ("id | length == 9", "{{ c.function.name }}"),
        ("id | length == 24", "{{ c.function.name }}"),
        ("id.startswith('use-')", "{{ c.function.name }}"),
        ("id.isdigit()", "{{ c.function.name }}"),
        ("id", ""),
    ],
)
def test_calls_and_results_get_ids_that_the_template_accepts(demand, name, writer_of):
    macro = "{% macro show(id) %}({{ id if " + demand + " else raise_exception('Bad id.') }}){% endmacro %}"
    turn = "{{ m.content }}{% for c in m.tool_calls or [] %}<|call|>" + name + "{{ show(c.id) }}{% endfor %}"
    writer = writer_of(macro + template(turn, "{{ show(m.tool_call_id) if m.role == 'tool' }}{{ m.content }}<|end|>"))
    messages = without_ids()
    first_prompt, calls = written(writer, messages[:1], messages[1])
    prompt, text = written(writer, messages, answer_with(text="T"))
    assert prompt.startswith(first_prompt + calls) and text == "T<|end|>"

    request = parse_conversation(standard_row({"messages": messages}))
    sent = request_body(writer.template.as_sent(request))["messages"]
    ids = [call["id"] for call in sent[1]["tool_calls"]]
    assert len(set(ids)) == 2 and [result["tool_call_id"] for result in sent[2:]] == ids
    assert re.findall(r"\((.*?)\)", prompt) == ids * 2


def test_the_usual_ids_are_those_of_any_request(writer_of):
    request = parse_conversation(standard_row({"messages": without_ids()}))
    assert request_body(writer_of(template()).template.as_sent(request)) == request_body(request)


@pytest.mark.parametrize(
    ("guard", "prompt"),
    [
        ("", "<|system|>A.<|end|><|user|>Q<|end|><|system|>B.<|end|><|assistant|>"),
        (
            "{{ raise_exception('First!') if m.role == 'system' and not loop.first }}",
            "<|system|>A.B.<|end|><|user|>Q<|end|><|assistant|>",
        ),
    ],
)
def test_a_reminder_joins_the_system_prompt_only_if_the_template_demands_it(guard, prompt, writer_of):
    writer = writer_of(template(others=guard + "{{ m.content }}<|end|>"))
    history = [{"role": role, "content": text} for role, text in [("system", "A."), ("user", "Q"), ("system", "B.")]]
    assert written(writer, history, answer_with(text="Yes.")) == (prompt, "Yes.<|end|>")
    assert PromptRow(parse_conversation(standard_row({"messages": history})), {}, "").request_turns == [3]


def test_instructions_with_a_developer_message_keep_their_order(writer_of):
    guard = "{{ raise_exception('First!') if m.role == 'system' and not loop.first }}"
    writer = writer_of(template(others=guard + "{{ m.content }}<|end|>"))
    history = [{"role": "developer", "content": "A."}, {"role": "system", "content": "B."}, QUESTION]
    prompt, _ = written(writer, history, answer_with(text="Yes."))
    assert prompt.startswith("<|system|>A.\n\nB.<|end|>")


def test_a_request_may_end_with_a_developer_message(writer_of):
    history = [
        {"role": "system", "content": "A."},
        {"role": "user", "content": "Q"},
        {"role": "developer", "content": "B."},
    ]
    prompt = "<|system|>A.\n\nB.<|end|><|user|>Q<|end|><|assistant|>"
    assert written(writer_of(template()), history, answer_with(text="Yes.")) == (prompt, "Yes.<|end|>")
    request = parse_conversation(standard_row({"messages": history}))
    assert PromptRow(request, {}, "").request_turns == [3]
    assert writer_of(template()).template.as_sent(request) == request


@pytest.mark.parametrize(("logged", "text"), [("Look.", "Look.\n"), ("Look.\n", "Look.\n"), ("\n\n", "")])
def test_the_space_before_a_call_is_written_once(logged, text, writer_of):
    writer = writer_of(template("{{ m.content }}{{ '\n' if m.content and m.tool_calls }}" + CALLS))
    assert answer(writer, answer_with(text=logged, calls=1)) == f"{text}<|call|>forecast<|end|>"
