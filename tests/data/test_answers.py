"""An answer is what the model would write after its prompt, whatever the template prints for a finished turn."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftsmith.data.read.rows import BadRow
from tests.support.published import (
    HISTORIES,
    PUBLISHED,
    QUESTION,
    answer_with,
    cases,
    published_folder,
    save_with_template,
    writer_for,
    written,
)

CALLS = "{% for c in m.tool_calls or [] %}<|call|>{{ c.function.name }}{% endfor %}"


def template(turn, prompt="", end="<|end|>"):
    """`turn` writes an assistant's message `m`, and `prompt` follows the header of a new one."""
    others = "<|{{ m.role }}|>{{ m.content }}"
    loop = "{% for m in messages %}{% if m.role == 'assistant' %}<|assistant|>" + turn + "{% else %}" + others
    return (
        loop + "{% endif %}" + end + "{% endfor %}{% if add_generation_prompt %}<|assistant|>" + prompt + "{% endif %}"
    )


def switch(on, off):
    return "{{ " + f"{off!r} if enable_thinking is false else {on!r}" + " }}"


SAID = "{{ m.content }}" + CALLS
# For each kind of template: its text, and the answer "T" with the reasoning "R", with none, and with thinking off.
KINDS = {
    "a field of its own": (
        template("{% if m.inner_thought %}[MULL]{{ m.inner_thought }}[/MULL] {% endif %}" + SAID),
        ["[MULL]R[/MULL] T<|end|>", "T<|end|>", "T<|end|>"],
    ),
    "an open prompt, and an empty block of another form": (
        template(
            "{{ '<idea>\\n' ~ m.reasoning ~ '\\n</idea>\\n' if m.reasoning else '<idea></idea>' }}" + SAID,
            switch("<idea>\n", "<idea></idea>"),
        ),
        ["R\n</idea>\nT<|end|>", "\n</idea>\nT<|end|>", "T<|end|>"],
    ),
    "an open prompt, and only a closing tag in finished turns": (
        template("</think>" + SAID, switch("<think>", "</think>")),
        ["R</think>T<|end|>", "</think>T<|end|>", "T<|end|>"],
    ),
    "an empty block that only the prompt has": (
        template(SAID, switch("", "<|note>aside\n<note|>")),
        ["<|note>asideR\n<note|>T<|end|>", "T<|end|>", "T<|end|>"],
    ),
    "reasoning only beside a call": (
        template("{% if m.tool_calls and m.reasoning %}<|plan|>{{ m.reasoning }}<|go|>{% endif %}" + SAID),
        ["<|plan|>R<|go|>T<|end|>", "T<|end|>", "T<|end|>"],
    ),
    "an empty block in every finished turn": (
        template("<think></think>" + SAID),
        ["<think>R</think>T<|end|>", "<think></think>T<|end|>", "<think></think>T<|end|>"],
    ),
    "a block that both the prompt and the last turn open": (
        template("{{ '<think>\\n' if loop.last }}" + SAID, "<think>{{ '\\n' }}"),
        ["R\n</think>\n\nT<|end|>", "\n</think>\n\nT<|end|>", "\n</think>\n\nT<|end|>"],
    ),
    "blocks that open with the same tags around another name": (
        template(
            "{{ '' if enable_thinking is false else '<|open|>think<|sep|>' ~ m.reasoning ~ '<|close|>' }}"
            "<|open|>say<|sep|>" + SAID,
            switch("<|open|>think<|sep|>", "<|open|>say<|sep|>"),
        ),
        ["R<|close|><|open|>say<|sep|>T<|end|>", "<|close|><|open|>say<|sep|>T<|end|>", "T<|end|>"],
    ),
    "a system line that changes with the last message": (
        "{{ messages[-1].role }} last. "
        + template("{{ m.reasoning and '<think>' ~ m.reasoning ~ '</think>' }}" + SAID),
        ["<think>R</think>T<|end|>", "T<|end|>", "T<|end|>"],
    ),
}


@pytest.fixture(scope="module")
def writer_of(tmp_path_factory):
    return lambda text, *stops: writer_for(save_with_template(text, tmp_path_factory.mktemp("v"), stops or ["<|end|>"]))


def answer(writer, message, history=(QUESTION,), **row):
    return written(writer, list(history), {"role": "assistant"} | message, **row)[1]


@pytest.mark.parametrize("kind", KINDS)
def test_a_kind_of_template(kind, writer_of):
    text, wanted = KINDS[kind]
    writer, off = writer_of(text), {"chat_template_kwargs": {"enable_thinking": False}}
    reminded = [QUESTION, {"role": "system", "content": "Be brief."}]
    for history in (*HISTORIES.values(), reminded):
        got = [answer(writer, answer_with("R", "T"), history), answer(writer, answer_with("", "T"), history)]
        assert [*got, answer(writer, answer_with("", "T"), history, **off)] == wanted
    assert answer(writer, answer_with("R", "T"), finish_reason="length") == wanted[0].removesuffix("<|end|>")
    assert answer(writer, answer_with("R"), finish_reason="length") == wanted[0][: wanted[0].index("R") + 1]
    # A server without a reasoning parser logs the raw text.
    assert answer(writer, {"content": wanted[0].removesuffix("<|end|>")}) == wanted[0]
    if "enable_thinking" in text:
        with pytest.raises(BadRow, match="has reasoning, and thinking is off"):
            answer(writer, answer_with("R", "T"), **off)


@pytest.mark.parametrize(
    "message",
    [
        *({"content": "T", field: "R"} for field in ("reasoning", "reasoning_content", "thinking")),
        {"content": [{"type": "thinking", "thinking": "R"}, {"type": "text", "text": "T"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "R"}]}, {"type": "text", "text": "T"}]},
        {"content": [{"type": "reasoning", "text": "R"}, {"type": "text", "text": "T"}]},
        {"content": "<think>R</think>T"},
    ],
)
def test_reasoning_reaches_a_template_that_takes_it_only_as_a_part(message, writer_of):
    parts = "{% for p in m.content %}{{ '[THINK]' ~ p.thinking ~ '[/THINK]' if p.thinking else p.text }}{% endfor %}"
    writer = writer_of(template(parts).replace("{{ m.content }}", parts))
    assert answer(writer, message) == "[THINK]R[/THINK]T<|end|>"


def test_a_switch_that_leaves_no_mark_at_the_end_of_the_prompt(writer_of):
    turn = "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}" + SAID
    writer = writer_of("{{ 'Think first. ' if enable_thinking }}" + template(turn))
    assert answer(writer, answer_with("R", "T"), chat_template_kwargs={"enable_thinking": True}).startswith("<think>R")
    with pytest.raises(BadRow, match="thinking is off"):
        answer(writer, answer_with("R", "T"))


@pytest.mark.parametrize(
    ("end", "stops", "after_text", "after_call"),
    [
        ("", ["<|user|>", "<|tool|>"], "<|user|>", "<|tool|>"),
        ("<|wrap|> <|end|>\n", ["<|end|>"], "<|wrap|> <|end|>", "<|wrap|> <|end|>"),
        ("<|end|>\n", ["<|unused|>"], "<|end|>", "<|end|>"),
        ("{{ '<|wait|>' if m.tool_calls else '<|end|>' }}\n", ["<|end|>"], "<|end|>", "<|wait|>"),
        ("\n", ["<|unused|>"], "<|endoftext|>", "<|endoftext|>"),
    ],
    ids=["the next speaker", "after another token", "not in the config", "only the call's is not", "none"],
)
def test_the_token_that_ends_the_turn(end, stops, after_text, after_call, writer_of):
    writer = writer_of(template(SAID, end="{{ '' }}" + end.replace("\n", "{{ '\\n' }}")), *stops)
    assert answer(writer, answer_with(text="T")) == "T" + after_text
    assert answer(writer, answer_with(calls=1)) == "<|call|>forecast" + after_call


def test_a_text_that_the_template_prints_after_the_calls_goes_before_them(writer_of):
    assert answer(writer_of(template(CALLS + "{{ m.content }}")), answer_with("", "T", 1)) == "T<|call|>forecast<|end|>"


def test_a_template_that_refuses_an_empty_message_still_takes_a_bare_call(writer_of):
    refusal = "{{ raise_exception('empty') if not (m.content or m.tool_calls) }}"
    assert answer(writer_of(template(refusal + SAID)), answer_with(calls=1)) == "<|call|>forecast<|end|>"


def test_a_template_that_prints_only_the_first_call_says_so(writer_of):
    with pytest.raises(BadRow, match="leaves out tool calls"):
        answer(
            writer_of(template(SAID.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"))), answer_with(calls=2)
        )


def test_a_template_that_walks_only_a_users_parts_gets_the_answer_as_a_string(writer_of):
    walk = "{% for p in m.content %}{{ p.text }}{% endfor %}"
    for turn in ("{{ m.content }}", "{{ '' + m.content }}"):
        writer = writer_of(template("TURN").replace("{{ m.content }}", walk).replace("TURN", turn))
        assert answer(writer, answer_with("R", "T")) == "T<|end|>"
        assert not writer.writes_reasoning


def test_a_template_that_cuts_a_text_at_the_closing_tag_keeps_a_mention_of_it(writer_of):
    writer = writer_of(template("{{ m.content.split('</think>')[-1] }}", "<think>"))
    assert answer(writer, answer_with("R", "Use </think> here.")) == "R\n</think>\n\nUse </think> here.<|end|>"


def test_a_row_keeps_its_own_line_breaks_where_the_template_never_writes_reasoning(writer_of):
    writer = writer_of(template("{{ m.content.split('</think>')[-1] }}", "<think>"))
    for raw in ("R</think>\nT", "R\n</think>\nT", "R\n\n</think>\n\nT"):
        assert answer(writer, {"content": raw}) == raw + "<|end|>"


def test_the_tags_around_a_raw_logged_text_are_not_doubled(writer_of):
    writer = writer_of(template("<|say|>{{ m.content }}<|said|>"))
    assert {answer(writer, {"content": text}) for text in ("T", "<|say|>T<|said|>")} == {"<|say|>T<|said|><|end|>"}


def test_a_dropped_call_is_noticed_though_the_tool_is_named_like_a_marker(writer_of):
    call = {"type": "function", "function": {"name": "think", "arguments": {}}}
    with pytest.raises(BadRow, match="leaves out tool calls"):
        answer(writer_of(template("{{ m.content }}", "<think>")), answer_with("R", "T") | {"tool_calls": [call]})


def test_an_answer_that_the_template_splits_into_turns_is_refused(writer_of):
    writer = writer_of(template("{{ m.content }}{{ '<|end|><|assistant|>' if m.content and m.tool_calls }}" + CALLS))
    with pytest.raises(BadRow, match="as several turns"):
        answer(writer, answer_with("", "T", 1))
    assert answer(writer, answer_with("", "Say <|end|>.")) == "Say <|end|>.<|end|>"


def test_a_closing_tag_that_ends_every_message_does_not_mean_that_thinking_is_off(writer_of):
    turn = "{% if m.reasoning %}<|think|>{{ m.reasoning }}<|done|>{% endif %}<|say|>{{ m.content }}<|done|><|end|>"
    loop = "{% for m in messages %}{% if m.role == 'assistant' %}" + turn + "{% else %}<|user|>{{ m.content }}<|done|>"
    writer = writer_of(loop + "{% endif %}{% endfor %}")
    assert answer(writer, answer_with("R", "T")) == "<|think|>R<|done|><|say|>T<|done|><|end|>"


@pytest.fixture(scope="module")
def writers(writer_of):
    return {kind: writer_of(text) for kind, (text, _) in KINDS.items()}


words = st.text("ab <>/|[]\n", min_size=1, max_size=8).map(lambda text: f"x{text}x")


@given(kind=st.sampled_from(list(KINDS)), reasoning=words, text=words)
def test_any_reasoning_and_text_stand_where_the_short_ones_do(kind, reasoning, text, writers):
    wanted = KINDS[kind][1][0].replace("R", reasoning).replace("T<|end|>", f"{text}<|end|>")
    assert answer(writers[kind], answer_with(reasoning, text)) == wanted


def expected_refusal(name, thinking, reasoning, text, calls):
    """What these models cannot write, or their templates cannot show."""
    if thinking is False and reasoning:
        return "thinking is off"
    if calls > {"qwen2_5_vl": 0, "gptoss": 1, "llama3_1": 1}.get(name, 2):
        return "leaves out tool calls|only supports single tool-calls"
    return "leaves out the text beside" if name == "llama3_1" and text and calls else None


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_template(name, reference_dir, tmp_path):
    """tests/engine/test_answers.py gives the same answers to vLLM's parsers."""
    writer, published = writer_for(published_folder(name, reference_dir, tmp_path)), PUBLISHED[name]
    for thinking, history, reasoning, text, calls in cases(name):
        arguments = {"chat_template_kwargs": {"enable_thinking": thinking}}
        message = answer_with(reasoning, text, calls)
        if refusal := expected_refusal(name, thinking, reasoning, text, calls):
            with pytest.raises(BadRow, match=refusal):
                answer(writer, message, HISTORIES[history], **arguments)
            continue
        prompt, got = written(writer, HISTORIES[history], message, **arguments)
        stop = published.after_calls if calls else published.after_text
        assert got.endswith(stop) and got.count(stop) == 1
        assert (got.count("forecast"), text in got) == (calls, True)
        assert not reasoning or (reasoning in got) == bool(published.reasoning_parser) == writer.writes_reasoning
        assert got.count("</think>") <= 1 and not (prompt.rstrip().endswith("think>") and "<think>" in got)


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("name", PUBLISHED)
def test_a_reminder_before_an_answer_does_not_change_it(name, role, reference_dir, tmp_path):
    writer = writer_for(published_folder(name, reference_dir, tmp_path))
    for thinking, history, reasoning, text, calls in cases(name):
        if expected_refusal(name, thinking, reasoning, text, calls):
            continue
        arguments = {"chat_template_kwargs": {"enable_thinking": thinking}}
        message = answer_with(reasoning, text, calls)
        reminded = [*HISTORIES[history], {"role": role, "content": "Be brief."}]
        assert answer(writer, message, reminded, **arguments) == answer(
            writer, message, HISTORIES[history], **arguments
        )


def test_kimis_reasoning_is_trained_though_its_template_can_write_no_call(reference_dir, tmp_path):
    writer = writer_for(published_folder("kimi_k2_thinking", reference_dir, tmp_path, mended=False))
    assert answer(writer, answer_with("R", "T")) == "<think>R</think>T<|im_end|>"
    with pytest.raises(BadRow, match="'append' of 'list' object is unsafe"):
        answer(writer, answer_with(calls=1))
