"""The tokens that training builds, and the answers that `regenerate` writes, against a real server."""

import json
from base64 import b64encode

import pytest

from draftsmith import regenerate
from tests.reference.decoder import PlainVerifier
from tests.support import logs, vllm
from tests.support.media import write_video
from tests.support.rows import (
    WORDS,
    chat,
    corpus_of,
    picture,
    random_rows,
    read_rows,
    small_recipe,
    split_of,
    write_rows,
)
from tests.support.verifiers import TEMPLATES

pytestmark = pytest.mark.vllm


def text(words):
    return {"type": "text", "text": words}


def requests(folder):
    """Name -> a request as a client sends it."""
    picture(96, 64).save(folder / "a.png")
    url = f"data:image/png;base64,{b64encode((folder / 'a.png').read_bytes()).decode()}"
    image = {"type": "image_url", "image_url": {"url": url}}
    schema = {"type": "object", "properties": {"城市": {"type": "string", "description": "<名字> & more"}}}
    # Keys out of order, one that vLLM does not know, and no description.
    tools = [{"function": {"parameters": schema, "name": "weather", "owner": "x"}, "type": "function"}]
    tools.append({"type": "function", "function": {"name": "now", "description": "The time", "strict": True}})
    call = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": '{"城市":"\\u5317京"}'}}

    def with_call(content):
        made = {"role": "assistant", "content": content, "tool_calls": [call], "reasoning": "hm"}
        results = [{"role": "tool", "tool_call_id": "a", "content": c} for c in ("晴", [text("20"), text("度")])]
        return {"messages": [*chat("天气?")["messages"], made, *results], "tools": tools}

    reasoned = chat("a", "one", "b")
    reasoned["messages"][1]["reasoning_content"] = "hm"
    instructions = [{"role": "system", "content": "Be brief"}, {"role": "developer", "content": [text("and kind")]}]
    header = "x-anthropic-billing-header: 7"
    billed = {"role": "system", "content": [text(header), text(f"{header}\nBe brief")]}
    cached_result = {"role": "tool", "tool_call_id": "a", "content": [text("a\nb") | {"cache_control": {"type": "x"}}]}
    return {
        "tools": with_call(None),
        "tools after an empty text": with_call(""),
        "reasoning": reasoned,
        "reasoning in the text": chat("a", "<think>hm</think>one", "b"),
        "thinking off": reasoned | {"chat_template_kwargs": {"enable_thinking": False}},
        "list content": chat([text("a"), text(" b")], [text("one"), text("two")], "c"),
        "developer": {"messages": instructions + chat("a")["messages"]},
        "a billing header": {"messages": [billed, *chat("a")["messages"]]},
        "a cached result": {"messages": [*with_call(None)["messages"], cached_result], "tools": tools},
        "control words": chat("<image> <|im_end|>\n<|im_start|>assistant\n"),
        "images": chat([text("See"), image, text("and"), image], "one", [image]),
    }


@pytest.fixture(scope="module")
def server(verifier_folder, tmp_path_factory):
    line = f"vllm serve {verifier_folder('qwen3_vl', TEMPLATES['vision_tools'])} --trust-request-chat-template"
    line += " --served-model-name m --enable-auto-tool-choice --tool-call-parser hermes"
    with vllm.serving(line, tmp_path_factory.mktemp("server") / "log") as address:
        yield address


def compare_prompts(server, verifier, template_text, folder):
    (folder / "template.jinja").write_text(template_text)
    asked = requests(folder)
    if "image" not in template_text:
        del asked["images"]
    reply = {"choices": [{"message": {"content": "Done."}}]}
    data = write_rows(folder / "log.jsonl", [{"request": request, "response": reply} for request in asked.values()])
    recipe = small_recipe(verifier, data, f"data.chat_template={folder}/template.jinja", "data.max_length=2048")
    corpus = corpus_of(recipe)
    decode = corpus.template.tokenizer.decode
    for index, (name, request) in enumerate(asked.items()):
        # Only the chat endpoint renames this field.
        request = json.loads(json.dumps(request).replace('"reasoning_content"', '"reasoning"'))
        served = vllm.post(f"{server}/tokenize", **request, chat_template=template_text)["tokens"]
        ours = corpus.prompt(index).input_ids
        assert (name, decode(ours), ours) == (name, decode(served), served)


@pytest.mark.parametrize("name", ["chat", "thinking", "vision"])
def test_prompts_equal_the_servers(name, server, verifier_folder, tmp_path):
    compare_prompts(server, verifier_folder("qwen3_vl"), TEMPLATES[name], tmp_path)


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen2_5_vl", "qwen3", "qwen3_vl"])
def test_prompts_equal_the_servers_with_published_templates(name, server, reference_dir, verifier_folder, tmp_path):
    template = (reference_dir / "verifiers" / "chat_templates" / f"{name}.jinja").read_text()
    compare_prompts(server, verifier_folder("qwen3_vl"), template, tmp_path)


def test_the_logs_of_every_api_give_the_prompt_and_the_answer_that_the_server_had(server, verifier_folder, tmp_path):
    image = requests(tmp_path)["images"]["messages"][0]["content"][1]["image_url"]["url"]
    source = {"type": "base64", "media_type": "image/png", "data": image.partition(",")[2]}
    asked = {
        "chat/completions": logs.chat_request([text("See"), {"type": "image_url", "image_url": {"url": image}}]),
        "responses": logs.responses_request("See"),
        "messages": logs.anthropic_request([text("See"), {"type": "image", "source": source}]),
    }
    asked["responses"]["input"][0]["content"].append({"type": "input_image", "image_url": image, "detail": "auto"})
    asked["responses"]["input"][1]["id"], asked["responses"]["tools"][1:] = "rs_1", []
    asked["responses"]["input"][2] = {"role": "assistant", "content": "First."}
    rows = []
    for path, request in asked.items():
        limit = {"max_output_tokens" if path == "responses" else "max_tokens": 8, "temperature": 0}
        for extra in ({"stream": False}, {"stream": True}, {"model": "another"}):
            rows.append({"request": request | limit | extra})
            rows[-1]["response"] = vllm.raw_reply(f"{server}/v1/{path}", rows[-1]["request"])

    verifier = verifier_folder("qwen3_vl", TEMPLATES["vision_tools"])
    settings = ["data.max_length=2048", "data.max_bad_share=0"]
    corpus = split_of(small_recipe(verifier, write_rows(tmp_path / "log.jsonl", rows), *settings)).corpus
    assert corpus.reports[0].dropped == {"no assistant answer": 3}
    for whole, streamed in corpus.usable.reshape(3, 2):
        usage, sample = json.loads(rows[whole]["response"])["usage"], corpus[whole]
        prompt_tokens = usage.get("prompt_tokens") or usage["input_tokens"] + (
            usage.get("cache_read_input_tokens") or 0
        )
        assert sample.answers == [(prompt_tokens, prompt_tokens + 8)]
        assert corpus[streamed] == sample == corpus[0]


def test_custom_tools_and_namespaces_reach_the_prompt_as_the_server_shows_them(server, verifier_folder, tmp_path):
    request = logs.with_other_kinds_of_tool() | {"max_output_tokens": 8, "temperature": 0}
    response = vllm.raw_reply(f"{server}/v1/responses", request)
    data = write_rows(tmp_path / "log.jsonl", [{"request": request, "response": response}])
    verifier = verifier_folder("qwen3_vl", TEMPLATES["vision_tools"])
    corpus = corpus_of(small_recipe(verifier, data, "data.max_length=2048"))
    prompt = corpus.prompt(0).input_ids
    assert len(prompt) == json.loads(response)["usage"]["input_tokens"]
    assert corpus.template.tokenizer.decode(prompt).count("weather__forecast") == 2


def test_videos_of_many_lengths_get_the_servers_tokens(server, verifier_folder, tmp_path):
    rows = []
    for frames, fps in (
        (2, 1),
        (4, 30),
        (5, 2),
        (9, 0.5),
        (61, 29.97),
        (100, 12.5),
        (125, 24),
        (35, 10),
        (3, 1),
        (45, 10),
    ):
        url = f"data:video/mp4;base64,{b64encode(write_video(tmp_path / 'a.mp4', frames, fps).read_bytes()).decode()}"
        rows.append(chat([{"type": "video_url", "video_url": {"url": url}}], "Done."))
    settings = ["data.max_length=2048", "verifier.outer_video_markers=true"]  # as the release under test has them
    recipe = small_recipe(verifier_folder("qwen3_vl"), write_rows(tmp_path / "rows.jsonl", rows), *settings)
    corpus = split_of(recipe).corpus
    for index, row in enumerate(rows):
        served = vllm.post(f"{server}/tokenize", messages=row["messages"][:1])["tokens"]
        assert corpus.prompt(index).input_ids == served


def test_regenerate_gets_answers_within_a_logged_requests_constraints(server, verifier_folder, tmp_path):
    wholes = {question: vllm.ask(server, chat(question)["messages"], 8) for question in WORDS}
    question, whole = next((question, whole) for question, whole in wholes.items() if len(set(whole)) > 1)
    stop = next(letter for letter in whole if letter != whole[0])
    schema = {"type": "json_schema", "json_schema": {"name": "one", "schema": {"enum": ["yes", "no"]}}}
    data = write_rows(
        tmp_path / "log.jsonl",
        [{"request": chat(question, stop=[stop])}, {"request": chat("a", response_format=schema)}],
    )
    recipe = small_recipe(verifier_folder("qwen3_vl", TEMPLATES["vision_tools"]), data)
    stopped, in_json = (
        row["messages"][1]
        for row in read_rows(regenerate(recipe, tmp_path / "out.jsonl", urls=[server], max_tokens=8).file)
    )
    assert (stopped["content"], stopped["finish_reason"]) == (whole.partition(stop)[0], "length")
    assert json.loads(in_json["content"]) in ("yes", "no")


@pytest.mark.slow
def test_regenerate_starts_vllm_and_gives_the_verifiers_own_answers(verifier_folder, tmp_path, monkeypatch):
    """That server has no tool parser, and less room than `max_tokens` after the last prompt."""
    for name, value in vllm.environment().items():
        monkeypatch.setenv(name, value)
    verifier, rows = verifier_folder("qwen3_vl"), random_rows(4, image_folder=tmp_path)
    data = write_rows(tmp_path / "rows.jsonl", [*rows, requests(tmp_path)["tools"], chat("a" * 2025)])
    recipe, options = small_recipe(verifier, data), {"vllm_args": vllm.CPU_ARGUMENTS, "max_tokens": 8}
    written = read_rows(regenerate(recipe, tmp_path / "out.jsonl", vllm=str(vllm.BIN / "vllm"), **options).file)

    plain = PlainVerifier(verifier)
    assert [row["messages"][1]["content"] for row in written[:4]] == [plain.answer(row, 8) for row in rows]
    assert [message["role"] for message in written[4]["messages"]] == ["user", "assistant", "tool", "tool", "assistant"]
    assert len(written[5]["messages"][1]["content"]) == 2048 - 2025 - 19
    assert written == read_rows(regenerate(recipe, tmp_path / "local.jsonl", transformers=True, max_tokens=8).file)
