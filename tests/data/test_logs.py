"""A server's log gives the same conversation, whichever API it used and however the reply was kept."""

import itertools
import json
from copy import deepcopy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftsmith import UserError, regenerate, train
from draftsmith.cli import main
from draftsmith.data.read.rows import BadRow
from draftsmith.data.shapes.parsing import parse_conversation
from draftsmith.data.shapes.standard import standard_row
from draftsmith.data.sources import Source
from draftsmith.recipe.schema import SourceSettings
from tests.regeneration.chat_server import ChatServer
from tests.support.logs import (
    APIS,
    REASONING,
    TEXT,
    batch_reply,
    batch_request,
    chat_chunks,
    event_text,
    with_other_kinds_of_tool,
)
from tests.support.media import MediaServer, write_video
from tests.support.rows import chat, picture, small_recipe, small_settings, write_rows
from tests.support.verifiers import TEMPLATES


def read(row):
    conversation = parse_conversation(standard_row(deepcopy(row)))
    for answer in conversation.answers.values():
        answer["finish_reason"] = answer["finish_reason"] in ("length", "abort")
    return conversation


def whole(text):
    return {"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}]}


WANTED = read({"request": APIS["chat"][0]("Rain?"), "response": APIS["chat"][1]})
KEPT_AS = {
    "whole": lambda reply, events: reply,
    "a JSON string": lambda reply, events: json.dumps(reply),
    "a list of events": lambda reply, events: events,
    "a list of JSON strings": lambda reply, events: [*map(json.dumps, events), "[DONE]"],
    "a list of named events": lambda reply, events: [{"event": "e", "data": event} for event in events],
    "a list of lines": lambda reply, events: event_text(events).split("\n"),
    "raw text": lambda reply, events: event_text(events),
    "raw text with CRLF": lambda reply, events: event_text(events).replace("\n", "\r\n"),
    "raw text without blank lines": lambda reply, events: event_text(events).replace("\n\n", "\n").strip(),
    "raw text after a space": lambda reply, events: " " + event_text(events[1:]).partition("\n\n")[2],
    "a JSON string after a BOM": lambda reply, events: "\ufeff" + json.dumps(reply),
    "an event on each line": lambda reply, events: "\n".join(map(json.dumps, events)),
    "raw text in an envelope": lambda reply, events: {"status_code": 200, "body": event_text(events)},
}


def test_the_exchange_is_read_as_it_was_written():
    assert [message["role"] for message in WANTED.messages] == ["system", "user", "assistant", "tool", "assistant"]
    ((turn, answer),) = WANTED.answers.items()
    assert (turn, answer["reasoning"], answer["content"][0]["text"]) == (4, REASONING, TEXT)
    assert [call["function"]["arguments"] for call in answer["tool_calls"]] == [{"town": "Oslo"}] * 2


@pytest.mark.parametrize("kept_as", KEPT_AS)
@pytest.mark.parametrize("api", APIS)
def test_every_api_and_form_gives_the_same_conversation(api, kept_as):
    request, response = APIS[api][0]("Rain?"), KEPT_AS[kept_as](*APIS[api][1:])
    for row in (
        {"request": request},
        {"request": {"body": json.dumps(request)}},
        request,
        batch_request("1", request, ""),
    ):
        assert read(row | {"response": response}) == WANTED


@given(api=st.sampled_from(list(APIS)), cuts=st.lists(st.integers(0, 2500), max_size=9))
def test_the_reads_of_a_socket_may_end_anywhere(api, cuts):
    text, cuts = event_text(APIS[api][2]), [0, *sorted(cuts), None]
    pieces = [text[start:end] for start, end in itertools.pairwise(cuts)]
    assert read({"request": APIS[api][0]("Rain?"), "response": pieces}) == WANTED


@given(api=st.sampled_from(list(APIS)), share=st.floats(0.02, 1))
def test_a_stream_that_breaks_off_gives_the_start_of_the_answer_without_a_stop(api, share):
    text = event_text(APIS[api][2])
    row = standard_row({"request": APIS[api][0]("Rain?"), "response": text[: int(share * len(text))]})
    answer = read({"request": APIS[api][0]("Rain?"), "response": text[: int(share * len(text))]}).answers.get(4)
    if answer and answer != WANTED.answers[4]:
        assert answer["finish_reason"]
        assert REASONING.startswith(answer.get("reasoning", ""))
        assert TEXT.startswith("".join(part["text"] for part in answer["content"]))
    assert answer or row["why_no_answer"]


@pytest.mark.parametrize(
    "row",
    [
        {"request": chat("a"), "response": {"choices": [whole("b")["choices"][0] | {"stop_reason": "END"}]}},
        {"request": {"input": "a"}, "response": APIS["responses"][1] | {"status": "incomplete"}},
        {"request": chat("a"), "response": APIS["anthropic"][1] | {"stop_reason": "max_tokens"}},
        {"request": chat("a"), "response": APIS["anthropic"][1] | {"stop_reason": "stop_sequence"}},
    ],
)
def test_an_answer_that_no_stop_token_has_ended_is_cut_short(row):
    assert read(row).answers[1]["finish_reason"]


@pytest.mark.parametrize(
    "text",
    [
        *(
            "event: party\ndate: today",
            'data: {"a": 1}',
            "id: 7",
            "[1, 2]",
            '{"a": 1}',
            "[]",
            '{"error": "none", "a": 1}',
        ),
        *('{"choices": ["a", "b"]}', '{"a": 1}\n{"a": 2}', "Its id begins with chatcmpl-."),
    ],
)
def test_an_answer_that_is_logged_as_bare_text_may_look_like_yaml_or_json(text):
    assert read({"request": chat("a"), "response": text}) == read({"request": chat("a"), "response": whole(text)})


def test_thinking_is_off_where_any_api_says_so():
    requests = [chat("a", reasoning_effort="none"), {"input": "a", "reasoning": {"effort": "none"}}]
    for request in [*requests, chat("a", max_tokens=9, thinking={"type": "disabled"})]:
        assert read({"request": request}).template_arguments == {"reasoning_effort": "none", "enable_thinking": False}


ERRORS = [
    {"response": {"error": {"message": "busy", "code": 503}}},
    {"response": {"object": "error", "message": "too long"}},
    {"response": {"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}},
    {"response": {"object": "response", "status": "failed", "output": []}},
    {"response": {"detail": "Not Found"}},
    {"response": {"status_code": 502, "body": "upstream connect error"}},
    {"response": "upstream request timeout", "status": 504},
    {"response": "Internal Server Error"},
    {"response": "upstream connect error or disconnect/reset before headers. reset reason: connection failure"},
    {"response": "<html>\n<head><title>502 Bad Gateway</title></head></html>"},
    {"response": '{"error": "busy"}'},
    {"response": None, "error": "timeout"},
    {"response": [*chat_chunks()[:4], {"error": {"message": "engine dead"}}]},
    {"response": event_text([*chat_chunks()[:4], {"object": "error", "message": "engine dead"}])},
]


def test_an_error_reply_is_a_sound_row_without_an_answer_and_its_history_is_not_trained_on(split_of, tmp_path):
    request = chat("a", "an earlier answer", "b", model="m")
    rows = [{"request": request} | error for error in ERRORS] + [request | error for error in ERRORS]
    path = write_rows(tmp_path / "log.jsonl", [*rows, chat("a", "b"), chat("c", "Bad Gateway")])
    (report,) = split_of(path, "data.max_bad_share=0").corpus.reports
    assert (report.kept, report.dropped) == (2, {"no assistant answer": len(rows)})
    assert report.examples["no assistant answer"][0].endswith("the server replied with an error: busy")


values = st.recursive(
    st.none() | st.booleans() | st.integers(0, 600) | st.sampled_from(["", "a", "error", "data: {"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "text", "content"]), inner),
    max_leaves=4,
)


@given(api=st.sampled_from(list(APIS)), streamed=st.booleans(), value=values, choices=st.data())
def test_a_log_with_any_field_replaced_is_read_or_is_a_bad_row(api, streamed, value, choices):
    row = inner = deepcopy({"request": APIS[api][0]("Rain?"), "response": APIS[api][1 + streamed]})
    while True:
        key = choices.draw(st.sampled_from(list(inner) if isinstance(inner, dict) else range(len(inner))))
        if not (isinstance(inner[key], dict | list) and inner[key] and choices.draw(st.integers(0, 4))):
            break
        inner = inner[key]
    inner[key] = value
    try:
        assert all(message["role"] for message in read(row).messages)
    except BadRow as problem:
        assert problem.reason


def answers(split):
    corpus, decode = split.corpus, split.corpus.template.tokenizer.decode
    return [decode(corpus[index].input_ids, skip_special_tokens=True).split() for index in corpus.usable]


def test_a_batchs_replies_find_their_requests(split_of, verifier_folder, tmp_path):
    for day in ("monday", "tuesday"):  # the ids repeat, and the replies have another order
        (folder := tmp_path / "batches" / day).mkdir(parents=True)
        write_rows(folder / "in.jsonl", [batch_request(f"r{n}", chat(f"{day}{n}")) for n in range(3)])
        failed = batch_reply("r1", None, 400, {"error": {"message": "too long"}})
        write_rows(
            folder / "out.jsonl", [batch_reply("r2", whole(f"{day}2!")), failed, batch_reply("r0", whole(f"{day}0!"))]
        )
    split = split_of(tmp_path / "batches", "data.max_bad_share=0")
    assert answers(split) == [
        ["user", one, "assistant", f"{one}!"] for one in ("monday0", "monday2", "tuesday0", "tuesday2")
    ]
    assert "  joined 6 rows of a batch's output to their requests" in split.corpus.reports[0].lines()
    assert answers(split_of(folder, f"data.train={{path: {folder}, rows: 1}}")) == answers(split)[2:3]

    with ChatServer() as server:
        written = regenerate(small_recipe(verifier_folder("qwen3"), folder), tmp_path / "own.jsonl", urls=[server.url])
    assert (written.rows, written.failed_rows) == (3, 0)
    for name, problem in (("in.jsonl", "give the batch's output file"), ("out.jsonl", "without its request")):
        with pytest.raises(UserError, match=problem):
            split_of(folder / name)
    (folder / "out.jsonl").rename(tmp_path / "batches" / "monday" / "out2.jsonl")
    with pytest.raises(UserError, match="a custom_id that several batch rows have"):
        split_of(tmp_path / "batches")


def test_a_response_that_continues_another_gets_its_history(split_of, tmp_path):
    def turn(number, previous):
        output = [{"type": "reasoning", "summary": []}, {"role": "assistant", "content": f"a{number}"}]
        request = {"input": f"q{number}", "instructions": f"s{number}", "previous_response_id": previous}
        return {"request": request, "response": {"id": f"r{number}", "object": "response", "output": output}}

    path = write_rows(
        tmp_path / "log.jsonl", [turn(2, "r1"), turn(0, None), turn(1, "r0"), turn(3, "lost"), turn(4, "r4")]
    )
    split = split_of(path, "data.max_bad_share=0.5")
    assert " ".join(answers(split)[0]) == "system s2 user q0 assistant a0 user q1 assistant a1 user q2 assistant a2"
    assert split.corpus.reports[0].dropped == {"it continues a response that the log lacks": 2}


def test_one_log_of_every_shape_trains_and_its_report_accounts_for_every_row(verifier_folder, tmp_path, capsys):
    picture().save(tmp_path / "a.png")
    files = {"/a.png": (tmp_path / "a.png").read_bytes(), "/a.mp4": write_video(tmp_path / "a.mp4").read_bytes()}
    with MediaServer(files) as server:
        image, video = f"{server.url}/a.png", f"{server.url}/a.mp4"
        rows = [
            {"request": request(f"{api} {form}"), "response": KEPT_AS[form](reply, events)}
            for api, (request, reply, events) in APIS.items()
            for form in ("whole", "a list of events", "raw text")
        ]
        requests = [
            chat(
                [{"type": "image_url", "image_url": {"url": image}}, {"type": "video_url", "video_url": {"url": video}}]
            ),
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": image, "detail": "auto"}]}]},
            chat([{"type": "image", "source": {"type": "url", "url": image}}, {"type": "text", "text": "?"}]),
            chat([{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}]),
        ]
        rows += [{"request": request, "response": whole("That.")} for request in requests]
        rows += [
            batch_request("1", chat("batched")),
            batch_reply("1", whole("Yes.")),
            {"request": chat("a")} | ERRORS[0],
        ]
        rows += [batch_request("2", {"input": "a"}, "/v1/embeddings"), {"request": {"model": "m", "prompt": "Once"}}]
        verifier = verifier_folder("qwen3_vl", TEMPLATES["vision_tools"])
        words = ["data.allowed_media_domains=[127.0.0.1]", "data.max_length=900", "data.max_bad_share=0.06"]
        main(["prepare", *small_settings(verifier, write_rows(tmp_path / "log.jsonl", rows), "run"), *words, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["rows"], report["kept"]) == (18, 13)
    assert report["dropped"] == {
        "input_audio content is not supported": 1,
        "a batch reply, which is used with its request": 1,
        "no assistant answer": 1,
        "not a chat request": 2,
    }
    assert train(small_recipe(verifier, tmp_path / "log.jsonl", *words, "train.epochs=1")).counters.drafts


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(whole("A long answer."))[:-30],
        repr(whole("b")),
        repr(event_text(chat_chunks()).partition("\n\n")[2].encode()),
        "ChatCompletion(id='chatcmpl-1', choices=[Choice(finish_reason='stop')])",
        '{"id": "msg_0123456789", "type": "message", "content": [{"ty',
    ],
)
def test_a_reply_that_a_logger_has_mangled_is_not_taken_for_the_answer(text):
    for row in ({"request": chat("a")}, chat("a"), chat("a", model="m")):
        with pytest.raises(BadRow, match="not whole JSON"):
            read(row | {"response": text})


def test_a_chat_request_may_have_fields_that_anthropics_have():
    request = APIS["chat"][0]("Rain?") | {"thinking": {"type": "enabled"}, "system": "billing", "tool_choice": "auto"}
    assert read({"request": request, "response": APIS["chat"][1]}) == WANTED
    assert read({"request": request, "url": "/v1/chat/completions"}).tools == WANTED.tools


def test_a_response_that_goes_on_from_half_an_answer_is_refused():
    items = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b", "status": "in_progress"}]
    with pytest.raises(BadRow, match="does not ask for a new answer"):
        read({"request": {"input": items}, "response": APIS["responses"][1]})


def test_a_batchs_input_and_output_may_have_folders_of_their_own(split_of, tmp_path):
    for day, kind, row in [
        *((day, "input", batch_request("r", chat(day))) for day in ("monday", "tuesday")),
        *((day, "output", batch_reply("r", whole(f"{day}!"))) for day in ("monday", "tuesday")),
        ("wednesday", "output", batch_reply("r", whole("wednesday!"))),
    ]:
        (folder := tmp_path / "batches" / day / kind).mkdir(parents=True)
        write_rows(folder / "rows.jsonl", [row])
    split = split_of(tmp_path / "batches", "data.max_bad_share=0.34")
    assert answers(split) == [["user", day, "assistant", f"{day}!"] for day in ("monday", "tuesday")]
    assert split.corpus.reports[0].dropped["a batch reply without its request"] == 1


def test_a_custom_tool_and_a_namespace_become_functions():
    conversation = read({"request": with_other_kinds_of_tool()})
    calls = [call["function"] for message in conversation.messages for call in message.get("tool_calls", [])]
    assert [tool["function"]["name"] for tool in conversation.tools] == ["patch", "weather__forecast"]
    assert calls == [
        {"name": "patch", "arguments": {"input": "-a\n+北"}},
        {"name": "weather__forecast", "arguments": {"town": "Oslo"}},
    ]


def test_a_line_break_between_two_streamed_calls_is_no_further_turn():
    request, reply, _ = APIS["responses"]
    *before, last_call = reply["output"]
    line_break = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "\n"}]}
    assert (
        read({"request": request("Rain?"), "response": reply | {"output": [*before, line_break, last_call]}}) == WANTED
    )


@pytest.mark.parametrize(
    ("switch", "is_kept"),
    [
        ({}, False),
        ({"reasoning_effort": "none"}, True),
        ({"chat_template_kwargs": {"enable_thinking": False}}, True),
        ({"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}, False),
    ],
)
def test_a_reply_whose_reasoning_was_withheld_is_not_trained_on(switch, is_kept):
    row = {"request": chat("a", include_reasoning=False, **switch), "response": whole("b")}
    assert bool(read(row).answers) == is_kept


def test_a_query_does_not_hide_the_endpoint():
    with pytest.raises(BadRow, match="not a chat request"):
        read({"url": "/v1/messages/count_tokens?beta=true", "request": chat("a"), "response": {"input_tokens": 9}})


def test_for_harmony_a_response_continues_all_that_came_before(tmp_path):
    request, reply, _ = APIS["responses"]
    result = {"type": "function_call_output", "call_id": "b", "output": "Dry."}
    rows = [
        {"request": request("Rain?"), "response": reply | {"id": "first"}},
        {"request": {"input": [result], "previous_response_id": "first", "instructions": "Unseen."}},
    ]
    source = Source(SourceSettings(path=str(write_rows(tmp_path / "log.jsonl", rows))), uses_harmony=True)
    continued = parse_conversation(source[1])
    assert continued.messages[:-1] == WANTED.messages
    assert continued.tools == WANTED.tools
