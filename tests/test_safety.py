"""With default settings, no key or private text leaks, and no file of the user's is lost."""

import gzip
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from draftsmith import UserError, check, compare, load_recipe, push, regenerate, train
from draftsmith.cli import main
from draftsmith.engine.capture import discard
from draftsmith.engine.launch import started
from draftsmith.engine.server import Server
from draftsmith.formats.card import markdown_table
from draftsmith.recipe.grid import expand
from draftsmith.recipe.loading import recipe_yaml
from draftsmith.recipe.secrets import is_public_name, public_settings, public_values, split_off_keys
from draftsmith.training.ranks import Ranks
from draftsmith.training.setup import _require_lockstep
from tests.regeneration.chat_server import ChatServer
from tests.support.hub import running_hub
from tests.support.jobs import fork, set_command_line
from tests.support.processes import ROOT, free_port
from tests.support.rows import ANY_FAMILY, chat, random_rows, small_recipe, small_settings, write_rows

KEYS = ["engine.args=--api-key SECRET-1 --hf_token=SECRET-2 --seed 3", "engine.urls=http://me:SECRET-3@127.0.0.1:9"]


@pytest.fixture
def job(verifier_folder, tmp_path):
    return verifier_folder("qwen3"), write_rows(tmp_path / "rows.jsonl", random_rows(12))


def holding(text, folder):
    return [file for file in folder.rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


@settings(derandomize=True, max_examples=25, deadline=None)
@given(st.text().map("SECRET{}".format))
def test_no_free_text_is_public(text):
    arguments = {"persona": text, "nested": {"list": [1, text], "size": [2, 3]}, "effort": "low", "think": False}
    assert public_values(arguments) == {"nested": {"size": [2, 3]}, "effort": "low", "think": False}


def test_the_keys_within_a_templates_argument_are_not_public():
    words = ["data.chat_template_kwargs={think: false, debts: {SECRET: 4}, people: [{SECRET: true}]}"]
    assert public_settings(load_recipe("smollm2_135m", words))["data.chat_template_kwargs"] == {"think": False}


@pytest.mark.parametrize(("value", "is_public"), [(7, True), (0.003, True), (1e-5, True), ("555-867-5309", False)])
def test_digits_in_a_runs_name_are_public_only_as_a_number(value, is_public):
    _, (recipe,) = expand("smollm2_135m", {"data.chat_template_kwargs.name": [value]})
    assert is_public_name(Path(recipe.output_dir).name, recipe) == is_public


def test_the_public_settings_have_numbers_and_a_hub_id_but_no_path():
    public = public_settings(load_recipe("smollm2_135m", [*KEYS, "output_dir=SECRET", "data.train=SECRET.jsonl"]))
    assert "SECRET" not in str(public)
    assert (public["verifier.name"], public["train.optimizer"]) == ("HuggingFaceTB/SmolLM2-135M-Instruct", "auto")


def test_no_key_is_in_a_runs_folder_or_in_what_is_printed(job, tmp_path, capsys):
    train(small_recipe(*job, "train.max_steps=1", *KEYS))
    train(small_recipe(*job, "train.max_steps=1", f"output_dir={tmp_path / 'other'}"))
    assert not holding("SECRET", tmp_path / "run")
    assert load_recipe(tmp_path / "run" / "recipe.yaml").engine.args == ["--seed", "3"]

    file = tmp_path / "other" / "recipe.yaml"  # as an earlier release has written it
    file.write_text(file.read_text().replace("args: []", "args: [--api-key, SECRET-4]"))
    print(compare([tmp_path / "run", tmp_path / "other"], tmp_path / "curves.png"))
    main(["train", *small_settings(*job, tmp_path / "third"), *KEYS, "verifier.states=vllm", "--dry-run"])
    assert "SECRET-" not in capsys.readouterr().out


@pytest.mark.long
def test_wandb_gets_neither_keys_nor_prompts(job, tmp_path):
    words = [*small_settings(*job, tmp_path / "run"), *KEYS, "data.chat_template_kwargs.persona=SECRET-5"]
    (tmp_path / "tracked").mkdir()
    variables = {"WANDB_MODE": "offline", "WANDB_DIR": str(tmp_path / "tracked"), "WANDB_ERROR_REPORTING": "false"}

    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    subprocess.run(["git", "-C", tmp_path, "remote", "add", "origin", "https://example.invalid/SECRET-6"], check=True)
    variables["WANDB_GIT_ROOT"] = str(tmp_path)

    fault = partial(set_command_line, words)
    fork([*words, "train.max_steps=1"], tmp_path / "run", fault=fault, HOME=str(tmp_path), **variables).succeed()
    assert holding("train/learning_rate", tmp_path / "tracked")
    assert not holding("SECRET", tmp_path / "tracked")


@pytest.mark.long
def test_wandb_gets_no_text_from_the_name_of_a_sweeps_run(job, tmp_path):
    words = [*small_settings(*job, tmp_path / "sweep"), "train.max_steps=1"]
    variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    grid = "data.chat_template_kwargs.persona=SECRET,7"
    fork([*words, grid], tmp_path / "sweep", command=("sweep",), **variables).succeed()

    # One of the runs is started alone, as after a kill that came before the sweep had got to it.
    folder = tmp_path / "sweep" / "persona-SECRET-too"
    fork([*words, "data.chat_template_kwargs.persona=SECRET-too"], folder, **variables).succeed()
    assert list(folder.glob("wandb/offline-*/*.wandb"))

    records = b"".join(file.read_bytes() for file in tmp_path.glob("sweep/*/wandb/offline-*/*.wandb"))
    assert b"persona-7" in records
    assert b"SECRET" not in records


@pytest.mark.parametrize("url", ["http://me:SECRET@127.0.0.1:{}", "SECRET@127.0.0.1:{}"])
def test_an_error_shows_no_login(url):
    with pytest.raises(UserError, match=r"127\.0\.0\.1") as refusal:
        Server(url.format(free_port())).models()
    assert "SECRET" not in str(refusal.value)


def test_a_server_gets_its_keys_through_its_environment(tmp_path):
    assert split_off_keys(["m", "--api-key", "a", "b", "-tp", "2"]) == (["m", "-tp", "2"], {"VLLM_API_KEY": "a"})
    program = tmp_path / "vllm"
    program.write_text('#!/bin/sh\necho "arguments: $*"; echo "variables: $VLLM_API_KEY $HF_TOKEN"')
    program.chmod(0o755)
    arguments = ["model", "--api-key", "SECRET-1", "--hf-token=SECRET-2"]
    with pytest.raises(UserError, match="stopped while starting"), started(str(program), arguments, tmp_path / "log"):
        pass
    given_arguments, variables = (tmp_path / "log").read_text().splitlines()
    assert "SECRET" not in given_arguments
    assert variables == "variables: SECRET-1 SECRET-2"


@pytest.mark.parametrize(("names", "stays"), [(["lm_head.weight"], True), (["hidden_states", "token_ids"], False)])
def test_a_reply_can_have_only_a_file_of_states_deleted(names, stays, tmp_path):
    file = tmp_path / "model.safetensors"
    save_file({name: torch.zeros(1) for name in names}, file)
    discard(file, Server("http://127.0.0.1:9"))
    assert file.exists() == stays


@pytest.mark.parametrize("name", ["recipe.yaml", "run.json", "metrics.jsonl", "report.html"])
def test_a_run_overwrites_no_file_of_the_users(name, job, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text('{"mine": 1}')
    with pytest.raises(UserError, match=f"would overwrite .*{name}"):
        train(small_recipe(*job))
    assert (tmp_path / "run" / name).read_text() == '{"mine": 1}'


def test_a_logs_text_cannot_steer_the_terminal(job, tmp_path, capsys):
    verifier, data = job
    failed = {"request": chat("Hello?"), "response": {"error": {"message": "Bad \x1b[2J"}}}
    write_rows(data, [chat("Hi \x1b]0;title\x07", "Hello."), failed, *random_rows(30)])
    main(["prepare", *small_settings(verifier, data, tmp_path / "run"), "--show", "1"])
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert r"Hi \x1b]0;title\x07" in printed and r"Bad \x1b[2J" in printed


def test_a_category_that_looks_like_a_picture_stays_text(tmp_path):
    stored = ROOT / "tests" / "fixtures" / "format-1-90a0b5b"
    report = shutil.copytree(stored / "report", tmp_path / "report")
    (report / "chart.png").write_text("private")
    with (report / "report.md").open("a") as file:
        print("", markdown_table(["category"], [["![x](chart.png)"]]), sep="\n", file=file)
    push(stored / "finished", "me/head", base_model="me/verifier", report=report, dry_run=True, out=tmp_path / "card")
    assert {file.name for file in tmp_path.glob("card/*.png")} == {"speed.png", "acceptance.png"}


@pytest.mark.parametrize("other_url", ["http://me:SECRET-6@127.0.0.1:8", "http://me:SECRET-6@127.0.0.1:9"])
def test_ranks_with_other_urls_are_refused_without_their_logins(other_url, monkeypatch):
    by_rank = []
    monkeypatch.setattr(Ranks, "gather", lambda ranks, own: by_rank.append(own) or by_rank)
    _require_lockstep(load_recipe("smollm2_135m", KEYS), Ranks())
    with pytest.raises(UserError, match=r"Rank 1 .*engine\.urls") as refusal:
        _require_lockstep(load_recipe("smollm2_135m", [f"engine.urls={other_url}"]), Ranks())
    assert "SECRET" not in str(refusal.value)


def test_others_can_read_no_copy_of_the_users_text(verifier_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("DRAFTSMITH_CACHE", str(tmp_path / "cache"))
    rows = write_rows(tmp_path / "rows.jsonl", [chat(f"SECRET {number}") for number in range(12)])
    (log := tmp_path / "log.jsonl.gz").write_bytes(gzip.compress(rows.read_bytes()))
    rows.unlink()
    usual_mask = os.umask(0o022)
    try:
        with ChatServer() as server:
            settings = [f"engine.urls={server.url}", "train.max_steps=1", f"train.states_dir={tmp_path}/states"]
            recipe = small_recipe(verifier_folder("qwen3"), log, *settings)
            head = train(recipe).head
            regenerate(recipe, tmp_path / "own.jsonl")
        check(head, prompts=log, max_tokens=4, out=tmp_path / "page")
    finally:
        os.umask(usual_mask)
    copies = [*holding("SECRET", tmp_path), *tmp_path.glob("cache/*/*.arrow"), *tmp_path.glob("states/*")]
    assert {file.relative_to(tmp_path).parts[0] for file in copies} >= {"cache", "run", "own.jsonl", "states"}
    assert [file for file in [*copies, tmp_path / "page" / "misses.html"] if file.stat().st_mode & 0o077] == []


@pytest.mark.parametrize("name", ["misses.html", "acceptance.jsonl"])
def test_check_replaces_its_own_page_and_no_file_of_the_users(name, job, tmp_path):
    head = train(small_recipe(*job, "train.max_steps=1")).head
    for _ in range(2):
        check(head, prompts=["a"], max_tokens=4, out=tmp_path / "page")
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="would overwrite"):
        check(head, prompts=["a"], max_tokens=4, out=tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_a_useless_head_is_pushed_only_by_force(job, tmp_path, monkeypatch):
    with running_hub(monkeypatch, tmp_path / "hub-cache") as hub:
        with pytest.raises(UserError, match="has not been pushed"):
            train(small_recipe(*job, "train.max_steps=1", "push.repo_id=me/head", "push.base_model=owner/base"))
        with pytest.raises(UserError, match="has not been pushed"):
            push(tmp_path / "run", "me/head", base_model="owner/base")
        assert hub.commits == 0
        main(["push", str(tmp_path / "run"), "me/head", "--base-model=owner/base", "--force"])
        assert hub.commits == 1


def test_no_head_is_trained_that_vllm_would_refuse(job, verifier_folder, tmp_path):
    recipe_of = partial(small_recipe, verifier_folder("gemma2"), job[1], "train.max_steps=1")
    with pytest.raises(UserError, match="could not be served"):
        train(recipe_of())
    assert not (tmp_path / "run").exists()
    assert train(recipe_of(ANY_FAMILY)).serve_command.endswith("--model-impl transformers")


@pytest.mark.parametrize("text", ["None", "null", "007", "1:30", "true", "1e3", "~"])
def test_a_template_argument_reads_back_from_a_runs_recipe_as_the_same_text(text, job, tmp_path):
    recipe = load_recipe(small_recipe(*job), {"data.chat_template_kwargs.persona": text})
    (tmp_path / "recipe.yaml").write_text(recipe_yaml(recipe))
    assert load_recipe(tmp_path / "recipe.yaml").data.chat_template_kwargs == {"persona": text}
