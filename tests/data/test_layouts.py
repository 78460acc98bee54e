"""The layouts of gateways, tracers, trainers and public data sets, and what happens to a key that none of them has."""

import json
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftsmith import UserError
from draftsmith.cli import main
from draftsmith.data.media.reading import load_image, portable
from draftsmith.data.prompts import read_prompts
from draftsmith.data.read.rows import BadRow
from draftsmith.data.shapes.parsing import parse_conversation
from draftsmith.data.shapes.standard import standard_row
from draftsmith.data.shapes.unread import require_read
from draftsmith.data.sources import Source
from draftsmith.recipe.schema import SourceSettings
from tests.support.rows import chat, corpus_of, picture, small_recipe, write_rows
from tests.support.verifiers import TEMPLATES

FUNCTION = {"name": "tide", "description": "Gives high water.", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"port": "north"}
CALL = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": json.dumps(ARGUMENTS)}}
THOUGHT = "The table gives 06:10."
HISTORY = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "High water?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": "06:10"},
]
REPLY = {"role": "assistant", "content": "Ten past six.", "reasoning_content": THOUGHT}
RESPONSE = {"object": "chat.completion", "choices": [{"message": REPLY, "finish_reason": "stop"}]}
REQUEST = {"model": "m", "messages": HISTORY, "tools": TOOLS}
NOTES = {"user_agent": "a client 1.0 (Linux)", "note": "Sent from the second region.", "cost": 0.1}
SPAN = {
    "gen_ai.system_instructions": [{"type": "text", "content": "Be brief."}],
    "gen_ai.tool.definitions": [{"type": "function"} | FUNCTION],
    "gen_ai.input.messages": [
        {"role": "user", "parts": [{"type": "text", "content": "High water?"}]},
        {"role": "assistant", "parts": [{"type": "tool_call", "id": "c1", "name": "tide", "arguments": ARGUMENTS}]},
        {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": "06:10"}]},
    ],
    "gen_ai.output.messages": [
        {
            "role": "assistant",
            "parts": [{"type": "reasoning", "content": THOUGHT}, {"type": "text", "content": "Ten past six."}],
            "finish_reason": "stop",
        }
    ],
}
OTLP_SPAN = {
    "spanId": "1",
    "attributes": [{"key": k, "value": {"stringValue": json.dumps(v)}} for k, v in SPAN.items()],
}
ITEMS = [
    *HISTORY[:2],
    {"type": "function_call", "call_id": "c1"} | CALL["function"],
    {"type": "function_call_output", "call_id": "c1", "output": "06:10"},
]
REPLY_ITEMS = [
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": THOUGHT}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": REPLY["content"]}]},
]
ANTHROPICS_TOOL = {"name": "tide", "description": FUNCTION["description"], "input_schema": FUNCTION["parameters"]}
GENERATION = {"id": "1", "traceId": "2", "type": "GENERATION", "metadata": NOTES}


def read(row, with_answers=True, ignore=(), **columns):
    """The prompt of each answer, and that answer."""
    fields = standard_row(row, columns)
    require_read(fields, [*ignore, *columns.values()], with_answers=with_answers)
    whole = parse_conversation(fields)
    answers = {turn: answer | {"finish_reason": None} for turn, answer in whole.answers.items()}
    return whole.messages, answers, whole.tools, [media.location for media in whole.media]


def encoded(row):
    """As a sheet holds it."""
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()}


def with_reply(**fields):
    return {"choices": [{"message": {"role": "assistant", "content": REPLY["content"]} | fields}]}


LOGS = {
    "LiteLLM": {"messages": HISTORY, "model_parameters": {"tools": TOOLS}, "response": RESPONSE, "metadata": NOTES},
    "LiteLLM's spend log": {"messages": {}, "proxy_server_request": REQUEST, "response": RESPONSE, "status": "success"},
    "Langfuse": GENERATION | {"input": {"messages": HISTORY, "tools": TOOLS}, "output": REPLY},
    "Langfuse, bare": GENERATION | {"input": HISTORY, "output": RESPONSE, "modelParameters": {"tools": TOOLS}},
    "Langfuse for LangChain": GENERATION
    | {"input": [*HISTORY, {"role": "tool", "content": TOOLS[0]}], "output": REPLY},
    "Langfuse for the Responses API": GENERATION
    | {"input": {"input": ITEMS, "tools": [FUNCTION]}, "output": REPLY_ITEMS},
    "LiteLLM for the Responses API": {
        "call_type": "aresponses",
        "messages": ITEMS[1:],
        "model_parameters": {"instructions": "Be brief.", "tools": [FUNCTION]},
        "response": RESPONSE,
    },
    "LiteLLM for Anthropic's API": {
        "call_type": "anthropic_messages",
        "proxy_server_request": {"system": "Be brief.", "messages": HISTORY[1:], "tools": [ANTHROPICS_TOOL]},
        "response": RESPONSE,
    },
    "a span's columns": SPAN,
    "a span": {"name": "chat m", "context": {"span_id": "1"}, "attributes": encoded(SPAN) | NOTES},
    "OTLP": OTLP_SPAN,
    "OpenHands": {"messages": HISTORY, "kwargs": {"tools": TOOLS}, "response": RESPONSE, "args": [], "cost": 0},
    "functions": {"request": {"messages": HISTORY, "functions": [FUNCTION]}, "response": RESPONSE},
    "OpenRouter": {
        "request": REQUEST,
        "response": with_reply(reasoning_details=[{"type": "reasoning.text", "text": THOUGHT}, {"data": "x"}]),
    },
}


@pytest.mark.parametrize("form", [dict, encoded])
@pytest.mark.parametrize("name", LOGS)
def test_a_gateways_row_is_the_request_and_the_reply(name, form):
    assert read(form(LOGS[name])) == read({"request": REQUEST, "response": RESPONSE})


def test_tools_that_openhands_has_put_into_the_prompts_text_are_not_added_again():
    row = chat("Q") | {"tools": TOOLS, "raw_messages": HISTORY, "response": with_reply(tool_calls=[CALL])}
    assert read(row | {"raw_response": RESPONSE}) == read({"request": chat("Q"), "response": RESPONSE})


@pytest.mark.parametrize(
    "row",
    [
        chat("Q") | {"status": "failure", "response": {}, "error_str": "Too many."},
        GENERATION | {"input": HISTORY, "level": "ERROR", "statusMessage": "Too many.", "output": "Too many."},
        {"gen_ai.input.messages": HISTORY, "error.type": "Too many."},
    ],
)
def test_a_gateways_failure_is_a_logged_error(row):
    assert standard_row(row)["why_no_answer"].endswith("Too many.")


@pytest.mark.parametrize(
    "row", [GENERATION | {"type": "SPAN", "input": "a", "output": "b"}, OTLP_SPAN | {"attributes": []}]
)
def test_other_steps_of_a_trace_are_sound_and_give_nothing(row):
    with pytest.raises(BadRow) as problem:
        read(row)
    assert problem.value.is_sound


@pytest.mark.parametrize(
    "text",
    ["a... (litellm_truncated skipped 5 chars) ...b", "redacted-by-litellm", "[REDACTED]", "@@@langfuseMedia:id=1@@@"],
)
def test_a_text_that_a_logger_has_cut_or_hidden_is_never_used(text):
    for row in (chat(text, "A"), {"request": chat("Q"), "response": text}):
        with pytest.raises(BadRow, match="the logger has cut or hidden"):
            read(row)
    assert read(chat("What does [REDACTED] mean?", "A"))


@pytest.mark.parametrize(
    "row",
    [
        {"type": "user", "sessionId": "1", "parentUuid": None, "message": {"role": "user", "content": "Q"}},
        {"timestamp": "1", "type": "response_item", "payload": {"role": "user"}},
    ],
)
def test_a_coding_tools_history_is_refused_for_what_it_lacks(row):
    with pytest.raises(BadRow, match="lack the system prompt and the tools"):
        read(row)


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


THINKING = {"messages": [*turns(("user", "Q")), {"role": "assistant", "content": "A", "reasoning": THOUGHT}]}
PLAIN_CALL = {"name": "tide", "arguments": ARGUMENTS}
CALLING = {"messages": [*turns(("user", "Q")), {"role": "assistant", "tool_calls": [PLAIN_CALL]}], "tools": TOOLS}
THINKING_CALL = CALLING | {"messages": [CALLING["messages"][0], CALLING["messages"][1] | {"reasoning": THOUGHT}]}
EXCHANGES = [{"user": "Q", "assistant": "A", "source": "scans"}, {"user": "R", "assistant": "B", "source": "scans"}]


@pytest.mark.parametrize(
    ("row", "usual"),
    [
        ({"input": turns(("user", "Q")), "output": "A", "reasoning": "on", "used_in_training": "A, B"}, chat("Q", "A")),
        (chat("Q", "A", reasoning="off", expected_answer="It is A.", license="CC BY 4.0"), chat("Q", "A")),
        (chat("Q", response="A", reasoning_content=THOUGHT), THINKING),
        (chat("Q", "A", metadata={"reasoning": THOUGHT}), THINKING),
        (chat("Q", [{"text": THOUGHT, "thought": True}, {"text": "A"}]), THINKING),
        ({"messages": CALLING["messages"], "metadata": json.dumps({"tools": TOOLS})}, CALLING),
        ({"messages": turns(("user", "Q"), ("tool_call", json.dumps(PLAIN_CALL))), "tools": TOOLS}, CALLING),
        *(
            (CALLING | {"messages": turns(("user", "Q"), ("function_call", text))}, THINKING_CALL)
            for call in (json.dumps(PLAIN_CALL), f"<tool_call>{json.dumps(PLAIN_CALL)}</tool_call>")
            for text in [f"<think>\n{THOUGHT}\n</think>\n\n{call}"]
        ),
        ({"query": "Q", "response": "A", "rejected_response": "Not this one."}, chat("Q", "A")),
        ({"instruction": "Q", "chosen": "A", "rejected": "Not this one."}, chat("Q", "A")),
        (chat("Q", chosen={"from": "gpt", "value": "A"}, rejected={"from": "gpt", "value": "No."}), chat("Q", "A")),
        ({"prompt": "Q", "chosen": chat("Q", "A")["messages"]}, chat("Q", "A")),
        (chat("Q", "A", kto_tag="False"), chat("Q")),
        ({"conversation": [{"human": "Q", "assistant": "A"}]}, chat("Q", "A")),
        ({"instruction": "Q", "output": "A", "text": "### Task:\nQ\n### Reply:\nA"}, chat("Q", "A")),
        (chat("Q", "A", prompt="Or, put otherwise, q?", generations=["A", "Another try."]), chat("Q", "A")),
        (
            {"messages": [*ITEMS, {"object": "response", "output": REPLY_ITEMS}]},
            {"messages": [*HISTORY, REPLY]},
        ),
        *(
            (CALLING | {"messages": turns(("user", "Q"), ("tool_call", {"name": "tide", key: ARGUMENTS}))}, CALLING)
            for key in ("args", "parameters")
        ),
        ({"prompt": "Q", "completion": "A", "label": False}, chat("Q")),
        ({"messages": turns(("user", "Q"), ("assistant", "A"), ("exit", "Done.")), "info": NOTES}, chat("Q", "A")),
        (
            {"images": ["a.png", "b.png"], "texts": EXCHANGES, "relevance_ratings": [5, 4], "source": "scans"},
            chat("<image><image>Q", "A", "R", "B", images=["a.png", "b.png"]),
        ),
        ({"images": [], "texts": EXCHANGES}, chat("Q", "A", "R", "B")),
    ],
)
def test_a_trainers_or_a_data_sets_layout_needs_no_mapping(row, usual):
    assert read(row) == read(usual)


@pytest.mark.parametrize(
    "mark",
    [
        *({key: False} for key in ("loss", "train", "training", "weight", "loss_scale")),
        {"masked": True},
        {"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]},
        {"content": [{"type": "text", "text": "A", "train": False}]},
    ],
    ids=str,
)
def test_every_trainers_mark_makes_a_turn_context(mark):
    row = chat("Q", "A", "R", "B")
    row["messages"][1] |= mark
    row["messages"][3] |= {key: not value for key, value in mark.items() if isinstance(value, bool)}
    assert list(read(row)[1]) == [3]


@pytest.mark.parametrize(
    ("more", "on_the_answer", "named"),
    [
        ({"choices": ["a", "b"]}, {}, "choices"),
        ({"scan": "page.JPG"}, {}, "images: scan"),
        ({"scan": {"bytes": b"123"}}, {}, "images: scan"),
        ({"turn_mask": [0, 1]}, {}, "turn_mask"),
        ({"steps": [{"name": "tide", "arguments": "{}"}]}, {}, "steps"),
        ({}, {"compute_loss": False}, "compute_loss"),
        ({}, {"images": ["a.png"]}, "images"),
        ({}, {"toolCalls": [{"toolName": "tide"}]}, "toolCalls"),
        ({"choices": {"text": ["dry", "wet"]}}, {}, "choices"),
        ({"A": "Paris", "B": "Rome"}, {}, "A, B"),
        ({"weights": [0, 1]}, {}, "weights"),
        ({"info": {"tools": TOOLS}}, {}, "info.tools"),
        ({"screenshot": "data:image/png;base64,AAAA"}, {}, "images: screenshot"),
    ],
)
def test_what_is_not_read_is_named_until_the_user_calls_it_harmless(more, on_the_answer, named):
    row = chat("Q", "A", **more)
    row["messages"][1] |= on_the_answer
    with pytest.raises(BadRow, match=named):
        read(row, with_answers=False)
    assert read(row, ignore=[*more, *on_the_answer]) == read(chat("Q", "A"))


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"question": "Q", "answer": "25", "solution": "Five times five, then."}, "solution"),
        (chat("Q", [{"type": "text", "text": "A", "reasoning": THOUGHT}]), "reasoning"),
        ({"messages": [*chat("Q")["messages"], {"role": "assistant", "content": "", "text": THOUGHT}]}, "text"),
        (chat("Q", model="m", response="A", system_prompt="Be brief."), "system_prompt"),
        (chat("Q", "A", tools=[{"name": "tide", "shape": {"type": "object"}}]), "shape"),
        ({"messages": turns(("user", "Q"), ("tool_call", {"name": "tide", "with": ARGUMENTS}))}, "with"),
    ],
)
def test_a_loss_at_any_depth_is_named(row, named):
    with pytest.raises(BadRow, match=f"`{named}`"):
        read(row)


def test_labels_and_copies_are_harmless_and_an_old_answer_does_not_matter_to_a_prompt():
    labels = {"id": "a.png", "topic": "Rome, and how it fell.", "createdAt": "1 May", "rank": 4, "bucket": "hard"}
    assert read(chat("Why so?", "A", prompt="Why so?", **labels)) == read(chat("Why so?", "A"))
    assert read({"prompt": "Q", "canonical": "return 1"}, with_answers=False) == read(chat("Q"))


keys = st.from_regex(r"zq[a-z]{1,6}(\.[a-z]{2}q)?", fullmatch=True)
paths = st.lists(keys | st.sampled_from(["metadata", "kwargs", "data"]), max_size=2).flatmap(
    lambda folders: keys.map(lambda key: [*folders, key])
)


@given(st.sampled_from(["tools", "reasoning", "completion"]), paths, st.booleans(), st.booleans())
def test_a_part_under_an_unknown_key_is_named_with_the_mapping_that_reads_it(part, path, is_json, is_log):
    usual = {"messages": HISTORY, "tools": TOOLS, "reasoning": THOUGHT, "completion": REPLY["content"]}
    if is_log and part == "tools":
        usual = {"messages": HISTORY, "tools": TOOLS, "response": RESPONSE}
    moved = usual[part]
    for key in reversed(path):
        moved = {key: json.dumps(moved) if is_json and not isinstance(moved, str) else moved}
    row = {key: value for key, value in usual.items() if key != part} | moved

    with pytest.raises(BadRow) as problem:
        read(row)
    assert path[-1] in str(problem.value)
    assert read(row, **{part: ".".join(path)}) == read(usual)


@given(keys, st.booleans())
def test_reasoning_under_an_unknown_key_of_the_answer_is_named(key, is_log):
    answer = {"role": "assistant", "content": "A", key: THOUGHT}
    row = {"request": chat("Q"), "response": {"choices": [{"message": answer}]}}
    with pytest.raises(BadRow, match=key):
        read(row if is_log else {"messages": [*chat("Q")["messages"], answer]})


def test_a_mapping_reaches_into_lists():
    row = {"in": [{"text": "Q"}], "out": json.dumps([{"text": "Old"}, {"text": "A"}])}
    assert read(row, ignore=["out.*"], prompt="in.0.text", completion="out.-1.text") == read(chat("Q", "A"))


@pytest.mark.parametrize(
    ("document", "rows"),
    [
        ([*HISTORY, REPLY], 1),
        ([[*HISTORY, REPLY], [*HISTORY, REPLY]], 2),
        ({"resourceSpans": [{"scopeSpans": [{"spans": [OTLP_SPAN] * 3}]}]}, 3),
    ],
)
@pytest.mark.parametrize("indent", [None, 1])
def test_a_file_may_be_one_conversation_or_a_batch_of_spans(document, rows, indent, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(document, indent=indent))
    source = Source(SourceSettings(path=str(tmp_path / "a.json")))
    assert [len(source[row]["messages"]) for row in range(len(source))] == [5] * rows


ROWS_OF_EACH_KIND = {
    "chat": lambda question: chat(question, "A"),
    "pair": lambda question: {"prompt": question, "completion": "A"},
    "prompt": lambda question: {"prompt": question},
    "span": lambda question: {"attributes": SPAN | {"gen_ai.input.messages": chat(question)["messages"]}},
    "log": lambda question: {"request": chat(question), "response": {"choices": [{"message": REPLY}]}},
}


@pytest.mark.parametrize("kind", ROWS_OF_EACH_KIND)
@pytest.mark.parametrize("mark", [{"weight": 0}, {"train": False}, {"Train": "No"}, {"ignore": True}], ids=str)
def test_a_row_that_is_marked_as_not_for_training_can_only_be_scored(mark, kind, tmp_path):
    row = ROWS_OF_EACH_KIND[kind]
    harmless = {"weight": 0.5, "train": True, "label": 0, "loss": 0.0, "masked": True}
    path = str(write_rows(tmp_path / "rows.jsonl", [row("Q") | mark, row("R") | harmless]))

    source = Source(SourceSettings(path=path), for_training=True)
    with pytest.raises(BadRow, match="marked as not for training"):
        source.checked(0, with_answers=False)
    assert source.checked(1, with_answers=True)
    assert Source(SourceSettings(path=path, ignore=[*mark]), for_training=True).checked(0, with_answers=True)
    assert len(read_prompts(SourceSettings(path=path)).rows) == 2


def test_marked_rows_leave_training_without_stopping_it_and_may_be_validated_on(verifier_folder, tmp_path):
    rows = [chat(f"Q{number}", "A", train=number >= 4) for number in range(10)]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    held_out = write_rows(tmp_path / "held_out.jsonl", rows[:4])
    training, validation = corpus_of(
        small_recipe(verifier_folder("qwen3"), data, f"data.validation={held_out}")
    ).reports
    assert (training.kept, training.dropped) == (6, {"marked as not for training": 4})
    assert validation.kept == 4
    with pytest.raises(UserError, match="marked as not for training: its `train` is False"):
        corpus_of(small_recipe(verifier_folder("qwen3"), held_out))


def test_an_odd_turn_costs_only_itself_and_is_counted(verifier_folder, tmp_path):
    refusing = "{{ raise_exception('No question.') if messages | length == 1 }}" + TEMPLATES["chat"]
    broken = {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": '{"port": "nor'}]}
    opening = turns(("system", "S"), ("assistant", "Welcome."), ("user", "Q"))
    rows = [{"messages": [*opening, broken, *turns(("tool", "Bad."), ("assistant", "Which?"))]}]
    recipe = small_recipe(verifier_folder("qwen3", refusing), write_rows(tmp_path / "rows.jsonl", rows))
    corpus = corpus_of(recipe)
    ((start, end),) = corpus[0].answers
    assert corpus.template.tokenizer.decode(corpus[0].input_ids[start:end]) == "Which?<|im_end|>"
    said = "\n".join(corpus.reports[0].warnings)
    assert all(cause in said for cause in ("No question.", "not a JSON object", "a tool that their prompt lacks"))


def test_a_folder_of_pictures_is_a_source_and_prepare_counts_its_image_tokens(verifier_folder, tmp_path, capsys):
    (tmp_path / "scans" / "more").mkdir(parents=True)
    for number, name in enumerate(("a.png", "more/b.JPG")):
        picture(seed=number).save(tmp_path / "scans" / name)
    words = ["prepare", f"verifier.name={verifier_folder('qwen3_vl')}", f"data.train={tmp_path / 'scans'}"]
    with pytest.raises(UserError, match="in place of the path") as refusal:
        Source(SourceSettings(path=str(tmp_path / "scans")))
    (advised,) = shlex.split(str(refusal.value).partition("in place of the path: ")[2])
    main([*words, f"data.train={advised}", "--show", "9"])
    assert capsys.readouterr().out.count("Transcribe this page.") == 2

    main([*words, "data.train.0.prompts=[Read it., Describe it.]", "--show", "9"])
    shown = capsys.readouterr().out
    assert (shown.count("Read it."), shown.count("Describe it.")) == (2, 2)
    image_tokens = shown.count("<|image_pad|>")
    assert image_tokens > 4 and f", {image_tokens} of them for images" in shown

    main([*words, "data.train.0.prompts=Read it: line by line.", "--json"])
    counted = json.loads(capsys.readouterr().out)
    assert counted["media_tokens"] == image_tokens / 2

    main(["train", *words[1:], "data.train.0.prompts=Read it: line by line.", "--dry-run"])
    with_answers = round(counted["prompt_tokens"] + 2 * 400, -1)
    assert f"about {with_answers} tokens, with the answers to 2 bare prompts" in capsys.readouterr().out


def test_a_tiffs_thumbnail_is_no_page_and_its_damage_is_reported(tmp_path):
    thumbnail = picture(16, 16)
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    picture().save(tmp_path / "one.tif", save_all=True, append_images=[thumbnail])
    cut = tmp_path / "cut.tif"
    picture().save(cut, save_all=True, append_images=[picture(seed=1), picture(seed=2)], compression="tiff_lzw")
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size * 8 // 10])
    prompts = read_prompts(SourceSettings(path=f"{tmp_path}/*.tif", prompts=["Read it."]))
    assert [row.place for row in prompts.rows] == [f"{cut} page 1", f"{cut} page 2", f"{tmp_path}/one.tif"]
    (skipped,) = prompts.skipped
    assert skipped.startswith(f"{cut} page 3: unreadable image")


def test_no_page_in_a_folder_of_scans_is_lost_in_silence(verifier_folder, tmp_path, capsys):
    scans, pages = tmp_path / "scans", [picture(seed=seed) for seed in range(3)]
    scans.mkdir()
    pages[0].save(scans / "fax.TIFF", save_all=True, append_images=pages[1:])
    (scans / "notes.txt").write_text("Scanned on Monday.")
    prompts = read_prompts(SourceSettings(path=str(scans), prompts=["Read it."]))
    assert [row.place for row in prompts.rows] == [f"{scans}/fax.TIFF page {number}" for number in (1, 2, 3)]
    read = [load_image(row.conversation.media[0]) for row in prompts.rows]
    assert [image.tobytes() for image in read] == [page.tobytes() for page in pages]

    assert prompts.skipped == ["notes.txt: not a picture"]
    assert portable(prompts.rows[1].conversation.media[0]).startswith("data:image/png")

    words = ["prepare", f"verifier.name={verifier_folder('qwen3_vl')}", f"data.train={scans}", "data.train.prompts=Go."]
    main(words)
    assert "left out 1 file of the folder: notes.txt" in capsys.readouterr().out
    pages[0].save(scans / "letter.pdf")
    with pytest.raises(SystemExit):
        main(words)
    assert "letter.pdf: vLLM takes no .pdf file" in capsys.readouterr().err
