"""Other tools' names for columns, messages and parts."""

import json

import pytest

from draftsmith import UserError
from draftsmith.data.read.rows import BadRow
from draftsmith.data.shapes.parsing import parse_conversation
from draftsmith.data.shapes.standard import standard_row
from tests.support.rows import chat, write_rows


def read(row, **columns):
    return parse_conversation(standard_row(row, columns))


def parts(**values):
    return [{"type": kind, "value": value} for kind, value in values.items()]


ASKED, SHAREGPT = chat("Q")["messages"], [{"from": "human", "value": "Q"}]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (chat(parts(text="Q"), parts(text="A")), {}),
        (chat(json.dumps(parts(text="Q")), json.dumps(parts(text="A"))), {}),
        ({"messages": [{"role": "user", "text": "Q"}, {"role": "assistant", "message": "A"}]}, {}),
        ({"messages": [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": ["A"]}]}, {}),
        *(
            ({key: turns, "response": "A"}, {})
            for key in ("prompt", "question", "messages")
            for turns in (ASKED, SHAREGPT)
        ),
        ({"instruction": json.dumps(SHAREGPT), "output": [{"from": "gpt", "value": "A"}]}, {}),
        ({"input": ASKED, "output": {"role": "assistant", "content": "A"}}, {}),
        ({"x": SHAREGPT, "y": "A"}, {"prompt": "x", "completion": "y"}),
        ({"x": ASKED, "y": "A"}, {"messages": "x", "answer": "y"}),
        ({"Question": "Q", "ANSWER": "A"}, {}),
        ({"question": "Q", "Answer": "A"}, {}),
        (chat("Q", "A", input="Q", model="m"), {}),
        ({"question": "Q", "answer": "A", "context": ""}, {}),
    ],
)
def test_these_are_all_one_question_and_its_answer(row, columns):
    assert read(row, **columns) == read(chat("Q", "A"))


def test_a_label_beside_messages_is_no_answer_and_a_list_of_texts_is_a_users_turns():
    assert not read({"messages": ASKED, "answer": "42"}).answers
    assert read({"prompt": ["a", "b"]}) == read({"turns": ["a", "b"]})


def test_parts_with_values_hold_reasoning_calls_images_and_weights():
    call, tool = {"name": "look", "arguments": {"at": "it"}}, {"name": "look", "parameters": {}}
    given = chat(
        parts(image_url="a.png", text="Q"),
        parts(text="Old"),
        "More",
        parts(reasoning="R", text="A", tool_call=json.dumps(call)),
    )
    given["messages"][1]["loss_weight"] = 0.0
    wanted = chat("<image>Q", "Old", "More", "A", images=["a.png"], tools=[tool])
    wanted["messages"][1]["weight"] = 0
    wanted["messages"][3] |= {"reasoning": "R", "tool_calls": [call]}
    assert read(given | {"tools": json.dumps([tool])}) == read(wanted)


@pytest.mark.parametrize(
    ("extra", "question"),
    [
        ({"context": "P"}, "Q\nP"),
        ({"passage": "P"}, "Q\nP"),
        ({"context": ["P", "R"]}, "Q\nP\nR"),
        ({"context": "Q"}, "Q"),
        *(({name: "a.png"}, "<image>Q") for name in ("img_path", "image_path", "image_url", "Picture", "image_files")),
    ],
)
def test_a_questions_passage_or_picture_is_used(extra, question):
    wanted = chat(question, "A", images=["a.png"] * ("<image>" in question))
    assert read({"question": "Q", "answer": "A"} | extra) == read(wanted)


def test_a_row_with_a_column_that_is_not_read_is_unusable_until_the_source_ignores_it(split_of, tmp_path):
    rows = [
        {"question": f"Q{number}", "answer": "A", "document": "Long.", "audio_path": "a.wav"} for number in range(2)
    ]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(UserError, match=r"`document` is not .*\[document, audio_path\].*{context: document}"):
        split_of(path)
    assert split_of(path, "data.train.0.ignore=[document, audio_*]").corpus.reports[0].kept == 2


@pytest.mark.parametrize("turn", [0, 1])
def test_a_message_whose_text_has_an_unknown_key_names_that_key(turn, split_of, tmp_path):
    row = chat("Q", "A")
    row["messages"][turn]["utterance"] = row["messages"][turn].pop("content")
    with pytest.raises(UserError, match="line 1: a message has `utterance` and no `content`"):
        split_of(write_rows(tmp_path / "rows.jsonl", [row]))


@pytest.mark.parametrize(
    ("row", "usual"),
    [
        (chat("<image>Q", images=["a.png"], response="A", model="m"), chat("<image>Q", "A", images=["a.png"])),
        ({"instruction": "Q", "input": "", "context": "P", "output": "A"}, chat("Q\nP", "A")),
        ({"instruction": "Q", "input": "I", "context": "P", "output": "A"}, chat("Q\nI\nP", "A")),
        ({"question": "Q", "response": "A", "system_prompt": "S"}, chat("Q", "A", system="S")),
        ({"prompt": "Q", "completion": "A", "System": "S"}, chat("Q", "A", system="S")),
        (
            chat("Q", tools=[{"name": "n", "input_schema": {"a": 1}}]),
            chat("Q", tools=[{"name": "n", "parameters": {"a": 1}}]),
        ),
    ],
)
def test_no_column_that_the_model_should_see_is_lost(row, usual):
    assert read(row) == read(usual)


def test_an_answer_may_be_json_that_looks_like_parts():
    text = json.dumps(parts(text="A", image="b"))
    assert read(chat("Q", text)).answers[1]["content"] == [{"type": "text", "text": text}]


@pytest.mark.parametrize(
    "block",
    [
        {"type": "tool_use"},
        {"type": "tool_result", "content": [{"type": "json", "json": 1}]},
        {"type": "tool_result", "content": [1]},
    ],
)
def test_an_anthropic_block_that_cannot_be_read_is_a_bad_row(block):
    with pytest.raises(BadRow):
        read(chat([block], "A"))


def test_a_picture_column_is_only_named_for_a_verifier_that_takes_text(split_of, tmp_path):
    rows = [{"question": f"Q{n}", "answer": "A", "image_url": "https://example.com/a"} for n in range(2)]
    with pytest.raises(UserError, match="`image_url` is not read"):
        split_of(write_rows(tmp_path / "rows.jsonl", rows))


@pytest.mark.parametrize(
    "row",
    [
        chat("Q", [{"type": "reasoning", "text": "R"}, {"type": "text", "text": "A"}]),
        {"request": chat("Q"), "response": "A", "video": "a.mp4"},
    ],
)
def test_reasoning_parts_and_a_logged_video_are_read(row):
    assert read(row).answers
