"""`train` has the verifier answer first, and trains on the very tokens that it has written."""

import json
import os
import re
import shutil
from functools import partial

import pytest

from draftsmith import UserError, probe, regenerate, train
from draftsmith.cli import main
from draftsmith.engine import pool
from draftsmith.errors import Stopped
from draftsmith.regeneration import answering, clients
from draftsmith.training import own_answers
from draftsmith.training.answer_job import AnswerJob
from draftsmith.training.faults import Watchdog
from draftsmith.training.ranks import join_ranks
from draftsmith.training.setup import plan_runs, prepare_data
from draftsmith.verifier.server_proof import ServerProof
from tests.reference.decoder import PlainVerifier
from tests.regeneration.chat_server import ChatServer, last_text
from tests.support import mock_vllm
from tests.support.jobs import fork, stop_after
from tests.support.rows import (
    chat,
    random_rows,
    read_metrics,
    read_rows,
    small_recipe,
    small_settings,
    split_of,
    write_rows,
)
from tests.support.verifiers import ID, TEMPLATES

PROMPTS = [{"prompt": f"q{number}"} for number in range(20)]


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("DRAFTSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(pool, "FIRST_PAUSE_SECONDS", 0.01)


@pytest.fixture
def recipe_of(verifier_folder, tmp_path):
    def build(rows, *words, family="qwen3"):
        data = write_rows(tmp_path / "rows.jsonl", rows)
        return small_recipe(verifier_folder(family), data, "engine.max_tokens=6", "train.epochs=1", *words)

    return build


def answers(recipe):
    """The texts that a run of the recipe trains on."""
    ranks = join_ranks()
    config, (run,) = plan_runs([recipe], ranks)
    corpus = prepare_data([run], config, ranks).corpus
    decode = corpus.template.tokenizer.decode
    spans = (corpus[index].input_ids[a:b] for index in corpus.usable for a, b in corpus[index].answers)
    return [decode(span).removesuffix("<|im_end|>") for span in spans]


def test_bare_prompts_train_without_vllm_and_later_runs_reuse_the_answers(recipe_of, tmp_path, monkeypatch, capsys):
    rows = [chat(row["messages"][0]["content"], images=row["images"]) for row in random_rows(8, image_folder=tmp_path)]
    recipe = recipe_of(rows, family="qwen3_vl")
    assert train(recipe).counters.drafts
    assert "The verifier answers 8 rows first" in capsys.readouterr().out

    monkeypatch.setattr(answering, "load_model", None)
    assert answers(recipe) == [PlainVerifier(recipe.verifier.name).answer(row, 6) for row in rows]
    main(["prepare", *small_settings(recipe.verifier.name, tmp_path / "rows.jsonl", "run"), "engine.max_tokens=6"])
    assert "with the verifier's own answers" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("regenerate", "wanted"),
    [
        ("auto", ["old", "re: b", "old", "older"]),
        ("true", ["re: a", "re: b", "re: c", "re: d"]),
        ("false", ["old", "old", "older"]),
    ],
)
def test_which_rows_are_answered(regenerate, wanted, recipe_of):
    rows = [chat("a", "old"), chat("b"), chat("c", "old", "d", "older")]
    with ChatServer() as server:
        words = [f"engine.urls={server.url}", f"data.train.regenerate={regenerate}", "data.max_bad_share=0.5"]
        assert answers(recipe_of(rows, *words, "validation.prompts=1")) == wanted


def test_a_source_with_answers_needs_no_server(recipe_of):
    assert len(answers(recipe_of(random_rows(3), "engine.vllm=/nowhere/vllm"))) == 3


def test_a_run_with_a_row_that_nobody_can_answer_resumes(recipe_of):
    recipe = recipe_of(
        [*random_rows(30), {"messages": [{"role": "system", "content": "Be brief."}]}], "train.max_steps=1"
    )
    assert train(recipe) == train(recipe)


def test_too_many_broken_rows_are_refused_before_any_is_answered(recipe_of):
    rows = [*PROMPTS, *[{"messages": [{"role": "wizard", "content": "hi"}]}] * 3]
    with ChatServer() as server, pytest.raises(UserError, match=r"line 21(.|\n)*3 of the 23 rows"):
        answers(recipe_of(rows, "data.train.regenerate=true", f"engine.urls={server.url}"))
    assert not server.bodies


def test_a_warm_start_that_made_no_update_leaves_its_answers_to_no_other_data(recipe_of, tmp_path, monkeypatch):
    head = train(recipe_of(random_rows(8), "train.max_steps=1", f"output_dir={tmp_path}/first")).head
    with ChatServer() as server:
        words = f"engine.urls={server.url}", f"head.init_from={head}", "train.max_steps=1"
        with monkeypatch.context() as patch, pytest.raises(TypeError):
            patch.setattr(Watchdog, "inspect", None)
            train(recipe_of(PROMPTS, *words))
        train(recipe_of([{"prompt": f"other {number}"} for number in range(20)], *words))
    assert len(server.bodies) == 40


def test_the_engines_settings_reach_the_server_and_others_give_other_answers(recipe_of):
    with ChatServer() as server:
        for words in ([], [], ["train.epochs=3", "data.max_length=200"], ["engine.temperature=0.5"]):
            answers(recipe_of(PROMPTS, f"engine.urls={server.url}", *words))
    assert [(body["max_tokens"], body["temperature"]) for body in server.bodies] == [(6, 0)] * 20 + [(6, 0.5)] * 20


def test_a_server_that_dies_loses_no_answer(recipe_of):
    def behave(body):
        return 503 if last_text(body) in ("q3", "q4") else None

    with ChatServer(behave) as server, pytest.raises(UserError, match=r"status 503.*\n2 of the 20 rows"):
        answers(recipe_of(PROMPTS, f"engine.urls={server.url}"))
    with pytest.raises(UserError, match="does not answer"):
        answers(recipe_of(PROMPTS, f"engine.urls={server.url}", "engine.retry_seconds=0"))
    with ChatServer() as server:
        assert answers(recipe_of(PROMPTS, f"engine.urls={server.url}")) == [f"re: q{n}" for n in range(20)]
    assert sorted(map(last_text, server.bodies)) == ["q3", "q4"]


def test_a_probe_stores_no_failure_that_the_run_would_try_again(recipe_of):
    with ChatServer(lambda body: 503) as server, pytest.raises(UserError, match="status 503"):
        probe(recipe_of(PROMPTS, f"engine.urls={server.url}"))
    with ChatServer() as server:
        assert answers(recipe_of(PROMPTS, f"engine.urls={server.url}")) == [f"re: q{n}" for n in range(20)]


def test_a_large_job_without_vllm_stops_unless_it_can_do_without_the_answers(recipe_of, monkeypatch, capsys):
    monkeypatch.setattr(own_answers, "MAX_HOURS_IN_TRANSFORMERS", 1e-9)
    for recipe in (partial(recipe_of, PROMPTS), partial(recipe_of, random_rows(9), "data.train.regenerate=true")):
        with pytest.raises(UserError, match=r"vLLM is not installed(.|\n)*pip install vllm"):
            answers(recipe())
    assert len(answers(recipe_of([*(chat(f"a{n}", "old") for n in range(30)), chat("b")]))) == 30
    assert "cannot be asked for the last 1 row" in capsys.readouterr().out


def test_a_row_that_fails_does_not_keep_the_answer_that_it_was_to_lose(recipe_of):
    rows = [chat(f"q{number}", "old") for number in range(30)]
    rows[0]["messages"].append({"role": "assistant", "content": "old, and after no question"})
    with ChatServer(lambda body: 400 if last_text(body) == "q3" else None) as server:
        found = answers(recipe_of(rows, "data.train.regenerate=true", f"engine.urls={server.url}"))
    assert found == [f"re: q{number}" for number in range(30) if number != 3]


def stopped(recipe, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Watchdog, "inspect", Watchdog.inspect)  # so that it is restored
        stop_after(1)
        with pytest.raises(Stopped):
            train(recipe)


def test_a_run_that_began_on_the_given_answers_is_not_taken_for_one_that_replaces_them(recipe_of, monkeypatch):
    stopped(recipe_of(random_rows(20)), monkeypatch)
    with pytest.raises(UserError, match=r"holds another run: .*regenerate: true"):
        train(recipe_of(random_rows(20), "data.train.regenerate=true"))


def test_a_run_resumes_on_its_own_answers_without_a_server_or_the_cache(recipe_of, tmp_path, monkeypatch):
    with ChatServer() as server:
        stopped(recipe := recipe_of(PROMPTS, f"engine.urls={server.url}", "engine.retry_seconds=0"), monkeypatch)
    shutil.rmtree(tmp_path / "cache")
    (kept,) = (tmp_path / "run" / "answers").iterdir()
    sound = kept.read_text()
    kept.write_text(sound.replace("re: q1", "re: q2"))
    with pytest.raises(UserError, match="which are gone or damaged"):
        train(recipe)
    kept.write_text(sound)
    with pytest.raises(UserError, match=r"engine\.max_tokens was 6"):
        train(recipe_of(PROMPTS, "engine.max_tokens=7"))
    assert train(recipe).counters.drafts


def own_cache_on_each_node():
    os.environ["DRAFTSMITH_CACHE"] += f"-of-node-{os.environ['RANK']}"


@pytest.mark.long
def test_nodes_without_a_shared_disk_ask_each_row_once_and_resume(verifier_folder, tmp_path):
    with ChatServer() as server:
        words = small_settings(verifier_folder("qwen3"), write_rows(tmp_path / "rows.jsonl", PROMPTS), "run")
        words += [f"engine.urls={server.url}", "train.tokens_per_update=512", "train.max_steps=1"]
        for name in ("first", "second"):
            assert "kept 20 of 20" in fork(words, tmp_path / name, 2, own_cache_on_each_node, nodes=2).succeed()
        shutil.rmtree(tmp_path / "cache-of-node-1")
        assert "already finished" in fork(words, tmp_path / "first", 2, own_cache_on_each_node, nodes=2).succeed()
    assert len(server.bodies) == 20


@pytest.mark.long
@pytest.mark.parametrize("nodes", [1, 2])
def test_nodes_share_out_the_rows_and_all_ranks_train_on_all_answers(nodes, recipe_of, verifier_folder, tmp_path):
    with ChatServer() as server:
        words = small_settings(verifier_folder("qwen3"), write_rows(tmp_path / "rows.jsonl", PROMPTS), "run")
        words += [f"engine.urls={server.url}", "train.tokens_per_update=512", "train.epochs=1"]
        fork(words, tmp_path / "two", ranks=2, nodes=nodes).succeed()
        fork(words, tmp_path / "one").succeed()
    assert sorted(map(last_text, server.bodies)) == sorted(row["prompt"] for row in PROMPTS)
    one, two = ([line["loss"] for line in read_metrics(tmp_path / name)] for name in ("one", "two"))
    assert two == pytest.approx(one, rel=1e-4)


def slow_on_node_1():
    clients.USUAL_ROWS = 2
    if os.environ["RANK"] == "1":
        ServerProof.models = lambda proof: {server.url: "slow" for server in proof.pool.models}


@pytest.mark.long
def test_a_node_with_a_slow_server_holds_back_only_the_rows_that_it_has_taken(verifier_folder, tmp_path):
    """The second node's requests are answered only when 90 of the 100 rows have been asked for."""

    def behave(body):
        if len(server.bodies) >= 90:
            server.release.set()
        if "slow" in body.get("model", ""):
            assert server.release.wait(60)

    data = write_rows(tmp_path / "rows.jsonl", [chat(f"q{number}") for number in range(100)])
    with ChatServer(behave) as server:
        words = [*small_settings(verifier_folder("qwen3"), data, "run"), f"engine.urls={server.url}"]
        printed = fork([*words, "train.max_steps=1"], tmp_path / "run", 2, slow_on_node_1, nodes=2).succeed()
    assert len(server.bodies) == 100
    assert sum(body["model"] == "slow" for body in server.bodies) <= 10
    assert "The verifier has written 60,000 tokens" in printed


def no_vllm_on_node_1():
    if os.environ["RANK"] == "1":
        os.environ["PATH"] = os.environ["PATH"].partition(os.pathsep)[2]


@pytest.mark.long
def test_a_node_whose_servers_cannot_start_says_so_and_the_others_answer_its_rows(verifier_folder, tmp_path):
    mock_vllm.install(tmp_path).rename(tmp_path / "mock-vllm")
    words = small_settings(verifier_folder("qwen3"), write_rows(tmp_path / "rows.jsonl", PROMPTS), "run")
    words += ["engine.vllm=mock-vllm", "train.max_steps=1"]
    path = f"{tmp_path}{os.pathsep}{os.environ['PATH']}"
    printed = fork(words, tmp_path / "run", 2, no_vllm_on_node_1, nodes=2, PATH=path).succeed()
    assert "Warning: node 1 answers no more rows. Cannot find 'mock-vllm'" in printed
    assert "kept 20 of 20 rows" in printed


def note_each_ranks_work():
    def noted(name, function, count):
        def call(*arguments):
            print(f"rank {os.environ['RANK']} {name} {count(*arguments)}", flush=True)
            return function(*arguments)

        return call

    answering.LOCAL_BATCH = 4
    AnswerJob._read = noted("checks", AnswerJob._read, lambda job, numbers: len(numbers))
    answering.load_model = noted("loads", answering.load_model, lambda *arguments: 1)


@pytest.mark.long
def test_without_vllm_each_rank_checks_and_answers_a_part_of_the_rows(verifier_folder, tmp_path):
    rows = [chat(row["messages"][0]["content"]) for row in random_rows(20)]
    words = small_settings(verifier_folder("qwen3"), write_rows(tmp_path / "rows.jsonl", rows), "run")
    words += ["engine.max_tokens=6", "train.max_steps=1", "data.max_bad_share=0.5"]
    printed = fork(words, tmp_path / "run", 2, note_each_ranks_work).succeed()
    assert sorted(re.findall(r"rank \d \w+ \d+", printed)) == [
        f"rank {rank} {work}" for rank in (0, 1) for work in ("checks 10", "loads 1")
    ]
    (file,) = (tmp_path / "cache").glob("answers-by-row/*.jsonl")
    assert sorted(row["source_row"] for row in read_rows(file)) == list(range(1, 21))


def test_the_written_tokens_are_used_until_the_text_the_prompt_or_the_template_changes(verifier_folder, tmp_path):
    """The server's tokens spell a space that its parser has trimmed from the text, so the two can be told apart."""
    verifier, data = verifier_folder("qwen3"), write_rows(tmp_path / "in.jsonl", [chat("a", "old"), chat("b", "old")])
    corpus = split_of(small_recipe(verifier, data)).corpus
    written = [*corpus.template.encode(" new"), ID["<|im_end|>"]]

    def behave(body):
        choice = {"message": {"content": "new"}, "finish_reason": "stop", "token_ids": written}
        prompt = corpus.prompt("ab".index(last_text(body))).input_ids
        return json.dumps(
            {"choices": [choice], "prompt_token_ids": prompt} if body["return_token_ids"] else {}
        ).encode()

    with ChatServer(behave) as server:
        out = regenerate(small_recipe(verifier, data), tmp_path / "out.jsonl", urls=[server.url]).file
        words = [f"engine.urls={server.url}", "data.train.regenerate=true"]
        assert answers(small_recipe(verifier, data, *words)) == [" new", " new"]
    assert answers(small_recipe(verifier, out)) == [" new", " new"]
    assert answers(small_recipe(verifier_folder("qwen3", TEMPLATES["chat"] + "{# #}"), out)) == ["new", "new"]
    rows = read_rows(out)
    rows[0]["messages"][0]["content"], rows[1]["messages"][1]["content"] = "edited", "edited"
    assert answers(small_recipe(verifier, write_rows(out, rows))) == ["new", "edited"]


def test_marked_rows_are_neither_answered_nor_counted_as_failures(recipe_of, tmp_path):
    rows = [row | {"train": number >= 8} for number, row in enumerate(PROMPTS)]
    with ChatServer() as server:
        recipe = recipe_of(rows, "data.train.regenerate=true", f"engine.urls={server.url}")
        assert len(answers(recipe)) == 12
        written = regenerate(recipe, tmp_path / "own.jsonl")
    assert (written.rows, written.failed_rows) == (12, 0)
