import shutil
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftsmith import UserError
from draftsmith.data.chat import tokens
from draftsmith.data.chat.answers import AnswerWriter
from draftsmith.data.chat.samples import read_pretokenized, tokenize
from draftsmith.data.chat.template import load_template
from draftsmith.data.read.rows import BadRow
from draftsmith.data.shapes.parsing import parse_conversation
from draftsmith.data.shapes.standard import standard_row
from draftsmith.recipe.schema import VerifierSettings
from draftsmith.verifier.config import read_config
from tests.support.rows import chat
from tests.support.trees import whole_samples
from tests.support.verifiers import TEMPLATES, byte_tokenizer

END = "<|im_end|>"


@cache
def template_of(name, **arguments):
    settings = VerifierSettings(name=str(name))
    return load_template(settings, read_config(settings), arguments)


@pytest.fixture(scope="module")
def chatml(verifier_folder):
    return template_of(verifier_folder("qwen3"))


def samples_of(row, template, max_length=10_000):
    return whole_samples(tokenized(row, template, max_length).samples)


def tokenized(row, template, max_length):
    return tokenize(parse_conversation(standard_row(row)), [], AnswerWriter(template), max_length)


def supervised(row, template, max_length=10_000):
    """For each sample, the text of its answers."""
    decode = template.tokenizer.decode
    return [[decode(s.input_ids[a:b]) for a, b in s.answers] for s in samples_of(row, template, max_length)]


texts = st.text(min_size=1, max_size=12) | st.sampled_from(["42", "null", "<image>", END, "<|im_start|>assistant\n"])


@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=4))
def test_the_answers_and_their_end_tokens_are_supervised_and_nothing_else(chatml, turns):
    row = chat(*(text for turn in turns for text in turn))
    assert supervised(row, chatml) == [[answer + END for _, answer in turns]]
    whole = chatml.tokenizer.apply_chat_template(row["messages"])["input_ids"]
    assert samples_of(row, chatml)[0].input_ids == whole[:-1]  # all but the newline after the last end token


def test_the_real_tokenizer_keeps_the_prompt_whole_when_the_answer_could_merge_with_it():
    template = template_of("HuggingFaceTB/SmolLM2-135M-Instruct")
    row = chat("Say nothing.", "\n\nVery well.")
    (sample,) = samples_of(row, template)
    prompt = template.tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"]
    assert sample.input_ids[: sample.answers[0][0]] == prompt
    assert supervised(row, template) == [["\n\nVery well." + END]]


def test_a_real_vision_template_that_needs_a_part_in_every_message():
    template = template_of("HuggingFaceTB/SmolVLM-256M-Instruct")
    assert supervised(chat("a", "one", "b", "two"), template) == [[" one<end_of_utterance>", " two<end_of_utterance>"]]


def test_an_answer_that_was_cut_short_has_no_end_token(chatml):
    assert supervised(chat("a", "one", "b", "two", finish_reason="length"), chatml) == [["one" + END, "two"]]


def test_a_long_row_loses_its_tail(chatml):
    row = chat("hi", "abcdefgh", "more", "ijk")
    prompt = samples_of(row, chatml)[0].answers[0][0]
    assert supervised(row, chatml, prompt + 3) == [["abc"]]
    assert supervised(row, chatml, prompt + 15) == [["abcdefgh" + END]]
    assert supervised(row, chatml, prompt + 1) == []


@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=4), st.integers(4, 200))
def test_every_answer_token_is_kept_once_or_counted_as_lost(chatml, turns, max_length):
    row = chat(*(text for turn in turns for text in turn))
    (whole,), (samples, _, losses, *_) = samples_of(row, chatml), tokenized(row, chatml, max_length)
    kept = [token for s in samples for a, b in s.answers for token in s.input_ids[a:b]]
    wanted = [token for a, b in whole.answers for token in whole.input_ids[a:b]]
    lost = sum(loss.tokens for loss in losses)
    assert (kept, lost) == (wanted[: len(kept)], len(wanted) - len(kept))
    assert all(s.input_ids == whole.input_ids[: len(s.input_ids)] and len(s.input_ids) <= max_length for s in samples)


def test_a_long_conversation_is_tokenized_in_linear_time(chatml, monkeypatch):
    encode, characters = chatml.encode, []
    monkeypatch.setattr(chatml, "encode", lambda text: characters.append(len(text)) or encode(text))
    (sample,) = samples_of(chat(*["a", "b"] * 80), chatml)
    assert len(sample.answers) == 80
    assert sum(characters) < 4 * len(chatml.tokenizer.decode(sample.input_ids))


@pytest.mark.parametrize("name", ["chat", "thinking"])
def test_a_long_conversation_is_rendered_in_linear_time(name, verifier_folder, monkeypatch):
    chatml = template_of(verifier_folder("qwen3", TEMPLATES[name]))
    render, messages = chatml.render, []
    monkeypatch.setattr(chatml, "render", lambda one, *a: messages.append(len(one.messages)) or render(one, *a))
    totals = []
    for turns in (20, 80):
        messages.clear()
        assert sum(len(sample.answers) for sample in samples_of(chat(*["", "b"] * turns), chatml)) == turns
        totals.append(sum(messages))
    assert totals[1] < 6 * totals[0]  # it would be 16 times as many if every prompt were rendered whole


NUMBERED = TEMPLATES["chat"].replace("turn.role + ", "turn.role + 'x' * (loop.index // 9) + ")


@given(
    turns=st.lists(st.tuples(st.text("ab ", max_size=3), st.text("cd", max_size=3), st.booleans()), max_size=14),
    template=st.sampled_from([TEMPLATES["chat"], TEMPLATES["thinking"], TEMPLATES["plain"], NUMBERED]),
    max_length=st.integers(30, 500),
)
def test_a_few_turns_at_a_time_give_what_each_whole_prompt_gives(turns, template, max_length, verifier_folder):
    row = chat("first", "answer", *(text for turn in turns for text in turn[:2]))
    for message, (_, _, is_context) in zip(row["messages"][3::2], turns, strict=True):
        message["weight"] = 0 if is_context and len(message["content"]) == 1 else 1
    conversation, results = parse_conversation(standard_row(row)), []
    for at_once in (2, 99):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tokens, "TURNS_AT_ONCE", at_once)
            results.append(tokenize(conversation, [], writer_of(verifier_folder("qwen3", template)), max_length))
    assert results[0] == results[1]


SYSTEM_FIRST = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('First!') }}{% endfor %}"

HOISTING = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}" + TEMPLATES["chat"].replace(
    "for turn in messages", "for turn in messages if turn.role != 'system'"
)


def with_instructions(turns, roles_by_turn):
    """A chat of so many turns, with an instruction before the question of some of them."""
    messages = []
    for turn in range(turns):
        if turn in roles_by_turn:
            messages.append({"role": roles_by_turn[turn], "content": f"Rule {turn}."})
        messages += chat(f"q{turn}", f"a{turn}")["messages"]
    return {"messages": messages}


@pytest.mark.parametrize(
    ("role", "text"),
    [("system", SYSTEM_FIRST + TEMPLATES["chat"]), ("developer", TEMPLATES["chat"]), ("system", HOISTING)],
    ids=["by the Messages API", "by the chat API", "by the template"],
)
def test_a_later_instruction_that_moves_to_the_start_keeps_the_time_linear(role, text, verifier_folder, monkeypatch):
    chatml = template_of(verifier_folder("qwen3", text))
    render, messages = chatml.render, []
    monkeypatch.setattr(chatml, "render", lambda one, *a: messages.append(len(one.messages)) or render(one, *a))
    totals = []
    for turns in (18, 72):
        messages.clear()
        before, after = tokenized(with_instructions(turns, {turns // 2: role}), chatml, 10_000).samples
        assert len(before.answers) == len(after.answers) == turns // 2
        totals.append(sum(messages))
    assert totals[1] < 6 * totals[0]


@given(
    roles_by_turn=st.dictionaries(st.integers(0, 13), st.sampled_from(["system", "developer"]), max_size=4),
    guard=st.sampled_from(["", SYSTEM_FIRST]),
    template=st.sampled_from([TEMPLATES["chat"], TEMPLATES["thinking"], NUMBERED, HOISTING]),
    max_length=st.integers(100, 900),
)
def test_a_few_turns_at_a_time_place_later_instructions_as_each_whole_prompt_does(
    roles_by_turn, guard, template, max_length, verifier_folder
):
    conversation = parse_conversation(standard_row(with_instructions(14, roles_by_turn)))
    writer = writer_of(verifier_folder("qwen3", guard + template))
    results = []
    for at_once in (2, 99):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(tokens, "TURNS_AT_ONCE", at_once)
            results.append(tokenize(conversation, [], writer, max_length))
    assert results[0] == results[1]


def test_a_moved_instruction_hides_no_mistake_of_the_turns_before_it(verifier_folder):
    template = template_of(verifier_folder("qwen3", SYSTEM_FIRST + NUMBERED))
    row = with_instructions(20, {19: "system"})
    *_, before, _ = samples_of(row, template)
    prompt = template.tokenizer.apply_chat_template(row["messages"][:37], add_generation_prompt=True)["input_ids"]
    assert before.input_ids[: before.answers[-1][0]] == prompt


@cache
def writer_of(folder):
    return AnswerWriter(template_of(folder))


@pytest.mark.parametrize("thinking", [True, False])
def test_a_template_that_rewrites_history_gives_a_sample_for_each_turn(thinking, verifier_folder):
    template = template_of(verifier_folder("qwen3", TEMPLATES["thinking"]), enable_thinking=thinking)
    row = chat("a", "one", "b", "two")
    opening = "<think></think>" if thinking else ""
    assert supervised(row, template) == [[f"{opening}one{END}"], [f"{opening}two{END}"]]
    for turn, sample in zip((1, 3), samples_of(row, template), strict=True):
        prompt = template.tokenizer.apply_chat_template(
            row["messages"][:turn], add_generation_prompt=True, enable_thinking=thinking
        )
        assert sample.input_ids[: sample.answers[0][0]] == prompt["input_ids"]


REASONED = [
    *({"content": "one", key: "hm"} for key in ("reasoning", "reasoning_content", "thinking")),
    {"content": [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "one"}]},
    {"content": "<think>\nhm\n</think>\n\none"},
    {"content": "hm\n</think>\n\none"},
    {"content": "<think>hm</think>one", "reasoning": "hm"},
]
# Its prompt opens the reasoning, and it never writes any.
OPENS_THINKING = TEMPLATES["chat"].replace("assistant\\n' }}", "assistant\\n<think>\\n' }}")


def answered(**answer):
    return {"messages": [{"role": "user", "content": "a"}, {"role": "assistant"} | answer]}


@pytest.mark.parametrize("answer", REASONED)
def test_reasoning_is_supervised_however_it_is_stored(answer, verifier_folder):
    writes, opens = (template_of(verifier_folder("qwen3", text)) for text in (TEMPLATES["thinking"], OPENS_THINKING))
    assert supervised(answered(**answer), writes) == [[f"<think>hm</think>one{END}"]]
    assert supervised(answered(**answer), opens) == [[f"hm\n</think>\n\none{END}"]]


def test_with_thinking_off_reasoning_is_refused_and_a_closing_tag_is_text(verifier_folder):
    template = template_of(verifier_folder("qwen3", TEMPLATES["thinking"]), enable_thinking=False)
    for answer in REASONED:
        with pytest.raises(BadRow, match="cannot express it: message 2 has reasoning, and thinking is off"):
            samples_of(answered(**answer), template)
    for text in ("Write </think>.", "<think> opens it.", "Use <think> and\n</think>\n."):
        assert supervised(answered(content=text), template) == [[text + END]]


@pytest.mark.parametrize("answer", [{"reasoning": "hm"}, {"content": "<think>hm"}])
def test_reasoning_that_was_cut_short_is_not_closed(answer, verifier_folder):
    writes, opens = (template_of(verifier_folder("qwen3", text)) for text in (TEMPLATES["thinking"], OPENS_THINKING))
    assert supervised(answered(**answer, finish_reason="length"), writes) == [["<think>hm"]]
    assert supervised(answered(**answer, finish_reason="length"), opens) == [["hm"]]


def test_a_template_without_an_end_token_gets_the_verifiers(verifier_folder):
    template = template_of(verifier_folder("qwen3", TEMPLATES["plain"]))
    assert supervised(chat("a", "one"), template) == [[" one" + END]]


def test_tool_calls_are_supervised_and_their_results_are_not(chatml):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "北京"}'}}
    row = chat("a", None, tools=[{"type": "function", "function": {"name": "weather"}}])
    row["messages"][1]["tool_calls"] = [call]
    row["messages"] += [{"role": "tool", "content": "sun"}, {"role": "assistant", "content": "Sunny."}]
    assert supervised(row, chatml) == [['[weather {"city": "北京"}]' + END, "Sunny." + END]]
    assert chatml.tokenizer.decode(samples_of(row, chatml)[0].input_ids).startswith("<|im_start|>tools")


@pytest.mark.parametrize("words", [None, "Let me look up the weather."])
def test_a_template_that_leaves_out_tool_calls_says_so(words, verifier_folder):
    row = chat("a", words)
    row["messages"][1]["tool_calls"] = [{"name": "weather"}]
    with pytest.raises(BadRow, match="cannot express it: it leaves out tool calls"):
        samples_of(row, template_of(verifier_folder("qwen3_vl")))


def test_a_template_that_leaves_out_the_text_beside_a_call_says_so(verifier_folder):
    text = TEMPLATES["chat"].replace("turn.content", "('' if turn.tool_calls else turn.content)")
    with pytest.raises(BadRow, match="leaves out the text beside a tool call"):
        samples_of(answered(content="Wait.", tool_calls=[{"name": "f"}]), template_of(verifier_folder("qwen3", text)))


def test_text_parts_are_joined_as_vllm_joins_them(chatml, verifier_folder):
    row = chat([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], "one")
    assert samples_of(row, chatml) == samples_of(chat("a\nb", "one"), chatml)
    takes_parts = template_of(verifier_folder("qwen3_vl"))
    assert samples_of(row, takes_parts) == samples_of(chat("ab", "one"), takes_parts)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (1, "not a JSON object"),
        ({"text": "a"}, "unknown shape: its columns are text"),
        ({"messages": ["a"]}, "list of objects"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "unknown role: 'robot'"),
        (chat("a"), "no assistant answer"),
        (chat("a", ""), "no assistant answer"),
        (chat("a", [["b"]]), "content is not text"),
        (chat("a", "half \ud83d"), "not valid Unicode"),
        (chat([{"type": "audio_url", "audio_url": {"url": "a.wav"}}], "b"), "audio_url content is not supported"),
        (chat([{"type": "input_audio", "input_audio": {}}], "b"), "input_audio content is not supported"),
    ],
)
def test_a_bad_row_says_why(row, message, chatml):
    with pytest.raises(BadRow, match=message):
        samples_of(row, chatml)


def test_a_verifier_without_a_template_is_refused_when_a_row_needs_one(verifier_folder, tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        (tmp_path / name).write_bytes((verifier_folder("qwen3") / name).read_bytes())
    template = template_of(tmp_path)
    assert read_pretokenized({"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]}, template, 8).samples
    writer = AnswerWriter(template)
    assert not writer.writes_reasoning and not writer.markers.call_opening
    with pytest.raises(UserError, match="has no chat template"):
        samples_of(chat("Hi?", "Hello."), template)


@pytest.mark.parametrize("row", [chat("Is <extra70> new?", "Yes."), chat("What is new?", "It is <extra70>.")])
def test_a_token_that_was_added_past_the_models_vocabulary_is_named(row, verifier_folder, tmp_path):
    tokenizer = byte_tokenizer(TEMPLATES["chat"])
    tokenizer.add_tokens([f"<extra{number}>" for number in range(80)])
    tokenizer.save_pretrained(shutil.copytree(verifier_folder("qwen3"), tmp_path / "verifier"))
    template = template_of(tmp_path / "verifier")
    assert samples_of(chat("Is <extra1> new?", "Yes."), template)
    with pytest.raises(BadRow, match="gives '<extra70>' the id 334, and the model has 320 tokens"):
        samples_of(row, template)
