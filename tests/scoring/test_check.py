import json
import shutil
import subprocess
import sys

import pytest
import torch

from draftsmith import UserError, check, compare
from draftsmith.cli import main
from draftsmith.data.prompts import read_prompts
from draftsmith.recipe.prompts import prompts_source
from draftsmith.verifier.sources import HookSource
from tests.reference.decoder import PlainVerifier, speculate
from tests.support.pages import ParsedPage
from tests.support.rows import chat, read_rows, write_rows
from tests.support.trained import reported, train_on_own_answers
from tests.support.trees import as_log


@pytest.fixture(scope="module")
def trained(verifier_folder, tmp_path_factory):
    return train_on_own_answers(verifier_folder("qwen3_vl"), tmp_path_factory.mktemp("trained"))


def test_check_predicts_the_independent_decoders_counters(trained, verifier_folder, tmp_path, capsys):
    prompts = write_rows(tmp_path / "prompts.jsonl", [row | {"messages": row["messages"][:1]} for row in trained.rows])
    capsys.readouterr()
    main(["check", str(trained.head), "--prompts", str(prompts), "--draft-tokens", "5", "--max-tokens", "11", "--json"])
    printed = json.loads(capsys.readouterr().out)
    wanted = speculate(PlainVerifier(verifier_folder("qwen3_vl")), trained.head, trained.rows, 11, 5)
    assert {key: printed[key] for key in wanted} == wanted
    assert printed["acceptance_length"] == pytest.approx(1 + sum(wanted["accepted_per_position"]) / wanted["drafts"])


def test_a_later_turn_follows_the_verifiers_own_answer(trained, verifier_folder, tmp_path):
    own = PlainVerifier(verifier_folder("qwen3_vl")).answer(chat("red stone"), 12)
    rows = {
        "turns": {"turns": ["red stone", "why"]},
        "written out": chat("red stone", own, "why"),
        "one": chat("red stone"),
    }
    counted = {
        n: check(trained.head, prompts=write_rows(tmp_path / n, [row]), max_tokens=12) for n, row in rows.items()
    }
    assert counted["turns"] == counted["written out"] != counted["one"]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ("verifier.hooks.Verifier.capture", "loading the verifier"),
        ("verifier.sources.generate_answers", "answering the prompts"),
    ],
)
def test_running_out_of_memory_is_explained(step, message, trained, tmp_path, monkeypatch):
    monkeypatch.setattr(f"draftsmith.{step}", lambda *arguments, **options: torch.empty(1 << 50))
    with pytest.raises(UserError, match=f"Out of memory while {message}"):
        check(trained.head, prompts=write_rows(tmp_path / "prompts.jsonl", [chat("red stone")]))


def test_a_log_of_requests_has_the_intervals_of_its_conversations(trained, tmp_path):
    chats = [chat(first, "yes", "why", "so", "and", "then") for first in ("red stone", "blue", "a tree", "the sea")]
    log = write_rows(tmp_path / "log.jsonl", as_log(chats))
    whole, logged = (check(trained.head, prompts=rows, max_tokens=8).predictions[0] for rows in (chats, log))
    assert (whole.overall.prompts, logged.overall.prompts) == (4, 12)
    low, high = whole.overall.counters.interval
    assert low < high
    assert logged.overall.counters.interval == pytest.approx((low, high))
    assert logged.verdict.ngram.lead == pytest.approx(whole.verdict.ngram.lead)

    other = shutil.copytree(trained.head, tmp_path / "other")
    two = write_rows(tmp_path / "two.jsonl", as_log(chats[:2]))
    assert compare([trained.head, other], prompts=two, max_tokens=8).runs[1].difference is None


def test_a_row_is_asked_wherever_it_has_an_answer_or_waits_for_one(tmp_path):
    (row,) = read_prompts(prompts_source([chat("a", "given", "b", None, "c", category=7)])).rows
    assert (row.request_turns, row.category) == ([1, 3, 5], "7")
    texts = [message["content"][0]["text"] for message in row.request(["unused", "filled"]).messages]
    assert texts == ["a", "given", "b", "filled", "c"]
    assert all(row.request_turns for row in read_prompts(prompts_source("bundled:prompts")).rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": []}, "no user message"),
        (chat("a" * 3000), "too long"),
        (chat("<image>", images=["no.png"]), "missing"),
    ],
)
def test_a_bad_prompt_is_skipped_and_named(row, message, trained, tmp_path):
    verdict = check(trained.head, prompts=write_rows(tmp_path / "prompts.jsonl", [chat("a"), row]), max_tokens=8)
    (skipped,) = verdict.skipped
    assert f"line 2: {message}" in skipped
    assert verdict.counters == check(trained.head, prompts=["a"], max_tokens=8).counters
    with pytest.raises(UserError, match=f"None of the rows .* line 1: {message}"):
        check(trained.head, prompts=write_rows(tmp_path / "bad.jsonl", [row]))


def test_several_draft_lengths_take_one_pass_of_the_verifier(trained, verifier_folder, monkeypatch):
    passes, answer = [], HookSource.answer
    monkeypatch.setattr(HookSource, "answer", lambda *arguments: passes.append(1) or answer(*arguments))
    rows = [row | {"messages": row["messages"][:1], "category": f"{len(row['images'])} images"} for row in trained.rows]
    verdict = check(trained.head, prompts=rows, draft_tokens=[2, 5], max_tokens=11)
    assert len(passes) == 1
    plain = PlainVerifier(verifier_folder("qwen3_vl"))
    for prediction, length in zip(verdict.predictions, (2, 5), strict=True):
        assert reported(prediction.overall) == speculate(plain, trained.head, trained.rows, 11, length)
    with_two_images = verdict.predictions[0].by_category["2 images"]
    assert reported(with_two_images) == speculate(plain, trained.head, trained.rows[2::3], 11, 2)


def test_a_temperature_is_seeded_and_changes_the_answers(trained):
    greedy, sampled, again = (
        check(trained.head, prompts=["red stone", "why"], max_tokens=12, temperature=t).counters for t in (0, 2, 2)
    )
    assert (greedy.temperature, sampled.temperature) == (None, 2)
    assert sampled == again
    assert sampled.acceptance_length < greedy.acceptance_length


def test_the_page_and_the_figures_keep_a_users_text_as_text(trained, tmp_path, capsys):
    nasty = '<script>alert("x")</script> <img src=a onerror=b> &amp; 中文'
    prompts = write_rows(tmp_path / "prompts.jsonl", [chat(nasty, category=nasty), chat("red stone"), {"messages": []}])
    main(["check", str(trained.head), f"--prompts={prompts}", "--max-tokens=16", f"--out={tmp_path}/why"])
    assert "Skipped 1 row" in capsys.readouterr().out
    figures = read_rows(tmp_path / "why" / "acceptance.jsonl")
    assert [(line["place"][-6:], line["category"]) for line in figures] == [("line 1", nasty), ("line 2", "none")]

    page = ParsedPage((tmp_path / "why" / "misses.html").read_text())
    assert {"this head", "n-gram lookup"} <= set(page.texts)
    assert page.texts.count(nasty) == 2  # as a category, and as a question
    assert not {"script", "img", "link", "a"} & {tag for tag, _ in page.tags}
    assert any(own.get("title", "").startswith("drafted") for _, own in page.tags)


OFFLINE = """
import sys
from draftsmith.cli import main
sys.addaudithook(lambda event, arguments: event == "socket.getaddrinfo" and sys.exit(f"reached for {arguments}"))
recipe, prompts = sys.argv[1:]
main(["prepare", recipe])
main(["train", recipe, "--dry-run"])
main(["train", recipe, "output_dir=run", "train.max_steps=1"])
main(["export", "run", "--format", "plain", "--out", "plain", "--embeddings"])
main(["check", "plain", "--prompts", prompts, "--max-tokens", "4"])
"""


@pytest.mark.long
def test_the_commands_work_offline_without_a_token(trained, tmp_path):
    folder = trained.head.parents[1]
    command = ["env", "-u", "HF_TOKEN", "HF_HUB_OFFLINE=1", f"HF_HOME={tmp_path}/empty", sys.executable, "-c", OFFLINE]
    printed = subprocess.check_output(
        [*command, f"recipe={folder}/run/recipe.yaml", folder / "held_out.jsonl"], cwd=tmp_path
    )
    assert b"Predicted for vLLM" in printed
