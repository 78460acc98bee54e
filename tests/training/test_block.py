"""Runs that train a block head."""

import signal
from functools import partial

import pytest

from draftsmith import UserError, check, load_recipe, train
from draftsmith.cli import main
from draftsmith.formats.folder import read_folder
from draftsmith.recipe.schema import HeadSettings
from draftsmith.verifier.config import derive_spec
from tests.support.jobs import assert_same_run, fork, launched_as, stop_after, zero
from tests.support.rows import random_rows, read_metrics, small_recipe, small_settings, write_rows
from tests.support.trained import reported, train_on_own_answers

BLOCK = ["head.kind=dspark", "head.layers=2"]


@pytest.fixture
def words(verifier_folder, tmp_path):
    """Updates of three packs, so that on two ranks one pack is empty."""
    data = write_rows(tmp_path / "rows.jsonl", random_rows(36))
    settings = small_settings(verifier_folder("qwen3"), data, tmp_path / "unused")
    return [*settings, *BLOCK, "train.tokens_per_update=768", "train.epochs=2"]


@pytest.mark.parametrize(("kind", "family"), [("dspark", "qwen3_vl"), ("dflash", "llama")])
def test_a_head_learns_and_check_predicts_what_training_reports(kind, family, verifier_folder, tmp_path):
    trained = train_on_own_answers(verifier_folder(family), tmp_path, f"head.kind={kind}", "head.layers=1", prompts=3)
    assert len(trained.counters["accepted_per_position"]) == 7
    assert trained.counters["accepted_per_position"][1] > 0
    assert f'"method": "{kind}", "num_speculative_tokens": 7' in trained.serve_command
    verdict = check(trained.head, prompts=tmp_path / "held_out.jsonl", max_tokens=trained.max_tokens)
    assert (verdict.findings, reported(verdict)) == ([], trained.counters)


def test_two_ranks_a_resume_and_stored_states_give_the_same_run(words, tmp_path):
    fork([*words, "train.state_budget_gb=0"], tmp_path / "alone").succeed()
    assert fork(words, tmp_path / "run", 2, partial(stop_after, 2)).wait() == [128 + signal.SIGTERM] * 2
    assert "step-000002" in fork(words, tmp_path / "run").succeed()
    assert {line["epoch"] for line in read_metrics(tmp_path / "run")} == {0, 1}
    assert_same_run(tmp_path / "run", tmp_path / "alone")


@pytest.mark.long
def test_deepspeed_gives_the_same_run(words, tmp_path):
    fork([*words, "train.optimizer=adamw"], tmp_path / "alone").succeed()
    fork(words, tmp_path / "zero", 2, **zero(2)).succeed()
    assert launched_as(tmp_path / "zero")[2] == 2
    assert_same_run(tmp_path / "zero", tmp_path / "alone")


def test_the_draft_length_is_the_blocks_unless_the_recipe_gives_one(verifier_folder, tmp_path):
    data, short = (
        write_rows(tmp_path / "rows.jsonl", random_rows(8)),
        [*BLOCK, "head.block_size=5", "train.max_steps=1"],
    )
    for length, asked in ((5, []), (3, ["validation.draft_tokens=3"])):
        result = train(small_recipe(verifier_folder("qwen3"), data, *short, *asked, f"output_dir={tmp_path}/{length}"))
        assert len(result.counters.accepted_per_position) == read_folder(result.head).pairing.draft_tokens == length
        assert train(load_recipe(tmp_path / str(length) / "recipe.yaml")) == result


def test_a_run_or_a_warm_start_keeps_its_kind(verifier_folder, tmp_path):
    given = verifier_folder("qwen3"), write_rows(tmp_path / "rows.jsonl", random_rows(8)), "train.max_steps=1"
    head = train(small_recipe(*given)).head
    with pytest.raises(UserError, match=r'head\.kind was "eagle3", and is now "dspark"'):
        train(small_recipe(*given, *BLOCK))
    with pytest.raises(UserError, match="keeps its kind, which is Eagle3"):
        train(small_recipe(*given, *BLOCK, f"head.init_from={head}", f"output_dir={tmp_path}/warm"))


@pytest.mark.parametrize(
    "given",
    [["head.layers=3"], ["head.block_size=5"], [*BLOCK, "head.classic=true"], [*BLOCK, "train.ttt_steps=7"]],
)
def test_a_setting_of_another_kind_is_refused(given):
    with pytest.raises(UserError, match=f"{given[-1].partition('=')[0]} is only for head.kind="):
        load_recipe("smollm2_135m", given)


def test_the_default_shape_for_qwen3_8b_is_the_published_one():
    from transformers import Qwen3Config

    spec = derive_spec(Qwen3Config(num_hidden_layers=36, eos_token_id=151645), HeadSettings(kind="dspark"))
    assert (spec.aux_layers, spec.layers, spec.draft_tokens, spec.markov_rank) == ((2, 10, 18, 26, 34), 5, 7, 256)
    assert spec.mask_token_id == 151645


def test_the_dry_run_names_the_block(words, capsys):
    main(["train", "--dry-run", "recipe=smollm2_135m", *words])
    assert "Block        DSpark, 2 layers, 7 drafts" in capsys.readouterr().out
