import json
import re
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from types import SimpleNamespace

import datasets
import pytest
import torch
from transformers import GenerationConfig

from draftsmith import UserError, regenerate
from draftsmith.cli import main
from draftsmith.engine import pool
from tests.reference.decoder import PlainVerifier
from tests.regeneration.chat_server import ChatServer, last_text
from tests.support.processes import ROOT
from tests.support.rows import chat, picture, random_rows, read_rows, small_recipe, small_settings, split_of, write_rows
from tests.support.verifiers import ID, TEMPLATES

PROMPTS = [chat(f"q{n}", "old", id=n) for n in range(40)]
ANSWERED = [chat(f"q{n}", f"re: q{n}", id=n, source_row=n + 1) for n in range(40)]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(pool, "FIRST_PAUSE_SECONDS", 0.01)


@pytest.fixture
def run(verifier_folder, tmp_path):
    def call(rows, *servers, words=(), verifier=None, **options):
        recipe = small_recipe(verifier or verifier_folder("qwen3"), write_rows(tmp_path / "in.jsonl", rows), *words)
        return written_rows(regenerate(recipe, tmp_path / "out.jsonl", urls=[s.url for s in servers], **options).file)

    return call


def written_rows(file):
    return [{key: row[key] for key in row if key != "source_digest"} for row in read_rows(file)]


def supervised(verifier, path, *words):
    corpus = split_of(small_recipe(verifier, path, "data.max_length=2000", *words)).corpus
    decode = corpus.template.tokenizer.decode
    return [decode(corpus[i].input_ids[a:b]) for i in corpus.usable if not corpus.rows[i] for a, b in corpus[i].answers]


def tool_call(city, identity):
    function = {"name": "weather", "arguments": json.dumps({"city": city}, ensure_ascii=False)}
    return {"id": identity, "type": "function", "function": function}


TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks", "parameters": {}}}]
WITH_TOOLS = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": None, "tool_calls": [tool_call("北京", "a"), tool_call("Oslo", "b")]},
    {"role": "tool", "content": "sun", "tool_call_id": "a"},
    {"role": "tool", "content": "rain", "tool_call_id": "b"},
    {"role": "assistant", "content": "old"},
    {"role": "user", "content": "Thanks"},
]


@pytest.mark.parametrize("cities", [["北京", "Oslo"], ["Rome"]], ids=["the same calls", "other calls"])
def test_system_prompts_tools_reasoning_and_later_turns_are_kept(cities, run, verifier_folder, tmp_path):
    def behave(body):
        if last_text(body) == "Weather?":
            return {"reasoning": "hm", "tool_calls": [tool_call(city, "new") for city in cities]}
        return (
            {"reasoning_content": "so", "content": "Mixed.", "finish_reason": "length"}
            if last_text(body) == "rain"
            else None
        )

    with ChatServer(behave) as server:
        row, _ = run([{"messages": WITH_TOOLS, "tools": TOOLS}, chat("other")], server, concurrency=1)
    _, second, third, _ = server.bodies
    assert row["tools"] == second["tools"] == TOOLS
    for messages in (second["messages"], row["messages"]):
        assert [{key: new[key] for key in old} for new, old in zip(messages, WITH_TOOLS[:5])] == WITH_TOOLS[:5]  # noqa: B905
    assert ("reasoning" in second["messages"][2]) == (len(cities) == 2)
    assert (third["messages"][5]["content"], third["messages"][5]["reasoning"]) == ("Mixed.", "so")

    template = TEMPLATES["chat"].replace("turn.content", "(turn.reasoning or '') + turn.content")
    calls = "".join(f'[weather {{"city": "{city}"}}]' for city in cities)
    expected = [f"hm{calls}<|im_end|>", "soMixed.", "re: Thanks<|im_end|>"]
    assert supervised(verifier_folder("qwen3", template), tmp_path / "out.jsonl") == expected


def test_a_logs_history_stays_context_and_its_template_arguments_go_along(run):
    log = {"request": chat("a", "theirs", "b", chat_template_kwargs={"mood": "dry"}), "response": None}
    with ChatServer() as server:
        (row,) = run([log], server, words=["data.chat_template_kwargs.enable_thinking=false"])
    answers = [(m["content"], m.get("weight")) for m in row["messages"][1::2]]
    assert answers == [("theirs", 0), ("re: b", None)]
    (body,) = server.bodies
    assert body["chat_template_kwargs"] == row["chat_template_kwargs"] == {"enable_thinking": False, "mood": "dry"}


def test_images_are_sent_and_stay_reachable_from_the_new_file(verifier_folder, tmp_path):
    picture().save(tmp_path / "a.png")
    data = write_rows(tmp_path / "in.jsonl", [{"image": "a.png", "question": "What?"}, chat("other")])
    with ChatServer() as server:
        recipe = small_recipe(verifier_folder("qwen3_vl"), data)
        out = regenerate(recipe, tmp_path / "elsewhere" / "out.jsonl", urls=[server.url], concurrency=1).file
    assert server.bodies[0]["messages"][0]["content"][0]["image_url"]["url"].startswith("data:image/png;base64,")
    assert split_of(small_recipe(verifier_folder("qwen3_vl"), out)).corpus[0].input_ids.count(ID["<|image_pad|>"]) == 6


def test_it_samples_as_the_generation_config_says(run, verifier_folder, tmp_path):
    folder = shutil.copytree(verifier_folder("qwen3"), tmp_path / "verifier")
    published = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.05}
    GenerationConfig(do_sample=True, **published).save_pretrained(folder)
    with ChatServer() as server:
        run(PROMPTS[:1], server, verifier=folder)
    assert {key: server.bodies[0][key] for key in published} == published


@pytest.mark.parametrize(("published", "temperature"), [({"do_sample": True}, 1), ({}, 0)])
def test_a_generation_config_without_a_temperature(published, temperature, run, verifier_folder, tmp_path):
    folder = shutil.copytree(verifier_folder("qwen3"), tmp_path / "verifier")
    GenerationConfig(**published).save_pretrained(folder)
    with ChatServer() as server:
        run(PROMPTS[:1], server, verifier=folder)
    assert server.bodies[0]["temperature"] == temperature


def test_requests_run_together_and_over_all_servers(run):
    together = threading.Barrier(8, timeout=60)
    with ChatServer(lambda body: together.wait() * 0) as first, ChatServer(lambda body: together.wait() * 0) as second:
        assert run(PROMPTS, first, second, concurrency=8, retries=0) == ANSWERED
    assert len(first.bodies) == len(second.bodies) == 20


def test_failures_and_stalls_are_retried_a_bounded_number_of_times(run, tmp_path):
    tries = Counter()

    def behave(body):
        text = last_text(body)
        tries[text] += 1
        if text == "q4" and tries[text] == 1:
            server.release.wait()
        once = {"q0": 500, "q1": 429, "q2": b'{"choices": [', "q3": b"{}", "q5": {"finish_reason": "abort"}}
        return {"q6": 503, "q7": 400}.get(text) or (once.get(text) if tries[text] == 1 else None)

    with ChatServer(behave) as server:
        assert run(PROMPTS, server, retries=2, timeout=3, concurrency=4) == ANSWERED[:6] + ANSWERED[8:]
    assert [tries[f"q{n}"] for n in range(9)] == [2] * 6 + [3, 1, 1]
    failed = sorted(read_rows(tmp_path / "out.failed.jsonl"), key=lambda row: row["source_row"])
    assert [row["place"] for row in failed] == [f"{tmp_path}/in.jsonl line {n}" for n in (7, 8)]
    assert [row["error"].split(":")[0] for row in failed] == ["no answer in 3 tries", "the server refused it"]

    with ChatServer() as server:
        assert run(PROMPTS, server) == ANSWERED
    assert len(server.bodies) == 2
    assert not (tmp_path / "out.failed.jsonl").exists()


def test_a_server_that_has_lost_its_model_costs_no_row(run):
    with ChatServer(lambda body: 404) as lost, ChatServer() as sound:
        assert run(PROMPTS, lost, sound, concurrency=2) == ANSWERED


def dying_after(count):
    def behave(body):
        if len(server.bodies) == count:
            server.__exit__()
        return 500 if len(server.bodies) >= count else None

    server = ChatServer(behave)
    return server


def test_a_server_that_dies_hands_over_to_another_or_stops_the_job(run, tmp_path):
    with pytest.raises(UserError, match=r"no longer answers\.\nRun the same command again"):
        run(PROMPTS, dying_after(11), concurrency=1)
    assert written_rows(tmp_path / "out.jsonl") == ANSWERED[:10]
    with ChatServer() as steady:
        assert run(PROMPTS, dying_after(5), steady, concurrency=1) == ANSWERED
    assert len(steady.bodies) == 26


@pytest.mark.long
def test_after_a_kill_no_row_is_lost_or_repeated(run, verifier_folder, tmp_path):
    out = tmp_path / "out.jsonl"
    data = write_rows(tmp_path / "in.jsonl", PROMPTS)
    with ChatServer(lambda body: last_text(body) in ("q3", "q20", "q21") and server.release.wait() and None) as server:
        command = [sys.executable, ROOT / "data" / "regenerate.py", "--out", out, "--url", server.url]
        job = subprocess.Popen([*command, "--concurrency=3", *small_settings(verifier_folder("qwen3"), data, "run")])
        while job.poll() is None and not (out.exists() and out.read_text().count("\n") == 19):
            time.sleep(0.05)
        with pytest.raises(UserError, match=rf"in use by another job \(process {job.pid}"):
            run(PROMPTS, server)
        job.kill()
        job.wait()
    with out.open("a") as file:
        file.write('{"id": 3, "messages": [{"ro')
    with ChatServer() as server:
        assert run(PROMPTS, server) == ANSWERED
    assert len(server.bodies) == 21


def test_no_file_is_overwritten_or_mixed(run, verifier_folder, tmp_path):
    with ChatServer() as server:
        (tmp_path / "out.jsonl").write_text("mine")
        with pytest.raises(UserError, match="already exists"):
            run(PROMPTS, server)
        assert (tmp_path / "out.jsonl").read_text() == "mine"
        for pattern in ("*.jsonl", "**/*.jsonl"):
            with pytest.raises(UserError, match="which is being read"):
                regenerate(small_recipe(verifier_folder("qwen3"), tmp_path / pattern), tmp_path / "new.jsonl")
        (tmp_path / "out.jsonl").unlink()
        run(PROMPTS[:2], server)
        with pytest.raises(UserError, match="begun with other data"):
            run(PROMPTS[1:3], server)
        with pytest.raises(UserError, match="begun with other data, another verifier or other sampling"):
            run(PROMPTS[:2], server, temperature=1)
    assert written_rows(tmp_path / "out.jsonl") == ANSWERED[:2]


def test_it_goes_on_after_a_broken_line_is_mended_or_removed_and_rows_are_added(run):
    words = ["data.max_bad_share=0.9"]
    with ChatServer() as server:
        run([PROMPTS[0], "broken", "broken", PROMPTS[2]], server, words=words)
        assert run(PROMPTS[:4], server, words=words) == ANSWERED[:4]
    assert sorted(map(last_text, server.bodies)) == ["q0", "q1", "q2", "q3"]


def test_another_split_is_not_taken_for_the_rows_that_are_done(run, tmp_path):
    splits = {"train": PROMPTS[:2], "test": PROMPTS[2:4]}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk(
        tmp_path / "saved"
    )
    with ChatServer() as server:
        run([], server, words=[f"data.train={tmp_path}/saved"])
        with pytest.raises(UserError, match="begun with other data"):
            run([], server, words=[f"data.train={{path: {tmp_path}/saved, split: test}}"])
    assert written_rows(tmp_path / "out.jsonl") == ANSWERED[:2]


def test_rows_that_repeat_a_prompt_are_told_apart_when_the_data_has_changed(run):
    requests = [
        chat("q", "one", "r"),
        chat("q", "two", "r"),
        chat("r"),
        chat("r", stop="x"),
        chat("r", reasoning_effort="low"),
    ]
    rows = [{"request": request, "id": n} for n, request in enumerate([*requests, chat("r")])]
    words = ["data.max_bad_share=0.9"]
    with ChatServer() as server:
        run(["broken", rows[1], "broken", *rows[3:]], server, words=words)
        assert [row["id"] for row in run(rows, server, words=words)] == list(range(6))
        assert [row["id"] for row in run(["broken"] * 6 + rows, server, words=words)] == list(range(6))
    assert len(server.bodies) == 5  # two of the six rows are one greedy request


def test_a_written_row_that_can_no_longer_be_used_is_named_with_the_cause(run):
    rows = [{"prompt": "Who wrote it?", "document": "A long letter from the bank, about a loan."}]
    with ChatServer() as server:
        run(rows, server, words=["data.train.ignore=document"])
        with pytest.raises(UserError, match="row 1 of the data, which can no longer be used: `document` is not read"):
            run(rows, server)


def test_the_file_keeps_its_rows_and_the_users_edits_without_the_cache(run, tmp_path, monkeypatch):
    with ChatServer() as server:
        run(PROMPTS[:2], server)
        out = tmp_path / "out.jsonl"
        out.write_text(out.read_text().replace("re: q1", "edited"))
        monkeypatch.setenv("DRAFTSMITH_CACHE", str(tmp_path / "another cache"))
        assert [row["messages"][1]["content"] for row in run(PROMPTS[:3], server)] == ["re: q0", "edited", "re: q2"]
    assert len(server.bodies) == 3


def test_a_list_of_failures_that_is_the_users_is_not_overwritten(run, tmp_path):
    (tmp_path / "out.failed.jsonl").write_text("mine")
    with ChatServer() as server, pytest.raises(UserError, match="would overwrite"):
        run(PROMPTS[:1], server)
    assert (tmp_path / "out.failed.jsonl").read_text() == "mine"


def test_each_cause_of_failure_is_named_with_its_count(run):
    with ChatServer(lambda body: 400) as server, pytest.raises(UserError) as refusal:
        run([*PROMPTS[:3], {"text": "a"}, chat([{"type": "input_audio"}]), chat([{"type": "input_audio"}])], server)
    for cause in ("3 rows, .*refused it", "2 rows, .*audio content", "1 row, .*unknown shape"):
        assert re.search(cause, str(refusal.value))


CONSTRAINTS = {"response_format": {"type": "json_object"}, "tool_choice": "required", "stop": ["END"]}


def test_a_logged_requests_constraints_are_sent_and_kept(run):
    anthropic = chat("b", stop_sequences=["END"], tool_choice={"type": "tool", "name": "weather"})
    responses = {"input": "c", "text": {"format": {"type": "json_schema", "name": "n", "schema": {"type": "object"}}}}
    log = [
        {"request": request}
        for request in (chat("a", **CONSTRAINTS), anthropic, responses, chat("d", guided_regex="a+"))
    ]
    expected = [
        CONSTRAINTS,
        {"stop": ["END"], "tool_choice": {"type": "function", "function": {"name": "weather"}}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "object"}}}},
        {"structured_outputs": {"regex": "a+"}},
    ]
    with ChatServer() as server:
        written = run(log, server)
    for rows in (sorted(server.bodies, key=last_text), written):
        constraints = [{key: row[key] for key in (*CONSTRAINTS, "structured_outputs") if key in row} for row in rows]
        assert constraints == expected


def test_transformers_keeps_a_stop_text_and_names_what_it_cannot_keep(run, verifier_folder):
    whole = PlainVerifier(verifier_folder("qwen3")).answer(chat("a"), 8)
    stop = next(letter for letter in whole if letter != whole[0])
    log = [{"request": chat("a", stop=stop)}, {"request": chat("a", response_format={"type": "json_object"})}]
    lines = []
    (row,) = run(log, words=["data.max_bad_share=0.5"], transformers=True, max_tokens=8, say=lines.append)
    assert (row["messages"][1]["content"], row["messages"][1]["finish_reason"]) == (whole.partition(stop)[0], "length")
    assert "line 2: only vLLM can keep its `response_format`" in lines[-1]


def test_too_many_failed_rows_are_an_error_and_the_others_are_kept(run, tmp_path):
    with ChatServer() as server, pytest.raises(UserError, match=r"line 2: unknown shape.*\n1 of the 2 rows"):
        run([PROMPTS[0], {"text": "a"}], server)
    assert written_rows(tmp_path / "out.jsonl") == ANSWERED[:1]


def test_without_a_server_transformers_answers_turn_by_turn(run, verifier_folder, tmp_path):
    plain = PlainVerifier(verifier_folder("qwen3_vl"))
    rows = random_rows(4, image_folder=tmp_path)
    written = run(rows, verifier=verifier_folder("qwen3_vl"), max_tokens=6, transformers=True)
    first = [plain.answer(row, 6) for row in rows]
    assert [row["messages"][1]["content"] for row in written] == first
    assert written[0]["messages"][1]["finish_reason"] == "length"
    assert written[3]["messages"][3]["content"].isalnum()


def test_transformers_running_out_of_memory_is_explained(run, monkeypatch):
    monkeypatch.setattr("draftsmith.regeneration.answering.generate_answers", lambda *_, **__: torch.empty(1 << 50))
    with pytest.raises(UserError, match=r"Out of memory while answering\.\nLower --concurrency"):
        run(PROMPTS, transformers=True)


def test_progress_tells_the_tokens_a_second_and_the_time_left(run, monkeypatch):
    """The server takes a minute for each row, and writes 600 tokens."""
    clock = SimpleNamespace(monotonic=lambda: 60 * len(server.bodies))
    for module in ("progress", "regeneration.meter"):
        monkeypatch.setattr(f"draftsmith.{module}.time", clock)
    lines = []
    with ChatServer() as server:
        run(PROMPTS[:3], server, concurrency=1, say=lines.append)
    assert [line for line in lines if line.startswith("row ")] == [
        f"row {done}/3  0 failed  10 tokens/s  0.02 rows/s  0:0{3 - done}:00 left" for done in (1, 2, 3)
    ]
    assert "The verifier has written 1,800 tokens in 180.0 s: 10 tokens/s" in lines


def test_mt_bench_becomes_data_to_train_on(reference_dir, verifier_folder, tmp_path, capsys):
    prompts = reference_dir / "datasets" / "mt_bench.jsonl"
    out = tmp_path / "out.jsonl"
    with ChatServer(lambda body: {"content": f"Answer {len(body['messages'])}"}) as server:
        main(
            [
                "regenerate",
                f"--out={out}",
                f"--url={server.url}",
                *small_settings(verifier_folder("qwen3"), prompts, out),
            ]
        )
    assert f"{out} holds 80 rows" in capsys.readouterr().out
    assert [row["category"] for row in read_rows(out)] == [row["category"] for row in read_rows(prompts)]
    assert supervised(verifier_folder("qwen3"), out) == ["Answer 1<|im_end|>", "Answer 3<|im_end|>"]
