import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from draftsmith import UserError, check, export, load_head, load_recipe, train
from draftsmith.engine.counters import Counters
from draftsmith.formats.folder import read_folder
from draftsmith.recipe.loading import read_settings
from draftsmith.training.faults import Watchdog
from draftsmith.training.validation import Scored, Validator
from tests.reference.decoder import PlainVerifier, speculate
from tests.support.foreign import edit_tensors, save_as
from tests.support.rows import chat, random_rows, read_metrics, small_recipe, write_rows
from tests.support.trained import train_on_own_answers


@pytest.fixture(scope="module")
def source(verifier_folder, tmp_path_factory):
    settings = ["head.classic=true", "head.aux_layers=[1,3,7]"]
    return train_on_own_answers(verifier_folder("qwen3"), tmp_path_factory.mktemp("source"), *settings)


@pytest.fixture
def warm_start(source, verifier_folder, tmp_path):
    """Other data and other head settings than the source's, and the same validation prompts."""

    def run(head, *overrides, family="qwen3"):
        held_out = write_rows(tmp_path / "held_out.jsonl", source.rows)
        settings = [
            f"data.validation={held_out}",
            "validation.prompts=6",
            "validation.max_tokens=16",
            "train.max_steps=2",
            "head.draft_vocab_size=50",
        ]
        data = write_rows(tmp_path / "rows.jsonl", random_rows(9, seed=4))
        return train(small_recipe(verifier_folder(family), data, *settings, f"head.init_from={head}", *overrides))

    return run


def step_0(result):
    line = read_metrics(result.head.parent)[0]
    assert line["step"] == 0
    return {key: line["validation"][key] for key in ("drafts", "accepted_per_position")}


@pytest.mark.parametrize("tool", ["ours", "eagle"])
def test_a_warm_start_scores_at_step_0_what_its_source_scores(tool, source, warm_start, verifier_folder, tmp_path):
    before, head = load_head(source.head), source.head
    if tool != "ours":
        head = save_as(tool, before, tmp_path, verifier_folder("qwen3"), eagle_aux_hidden_state_layer_ids=[1, 3, 7])
    result = warm_start(head)
    assert step_0(result) == source.counters
    assert source.counters["accepted_per_position"][-1] > 0
    after = load_head(result.head)
    assert after.spec == before.spec
    assert after.spec.is_classic
    assert torch.equal(after.draft_ids, before.draft_ids)


def test_a_head_with_embeddings_of_its_own_keeps_them(source, warm_start, verifier_folder, tmp_path):
    head = export(source.head, tmp_path / "own", embeddings=True).folder
    edit_tensors(head, lambda tensors: tensors["embed_tokens.weight"][::2].neg_())
    wanted = speculate(PlainVerifier(verifier_folder("qwen3")), head, source.rows, 16, 3)
    result = warm_start(head)
    assert step_0(result) == wanted != source.counters
    assert torch.equal(load_head(result.head).own_embeddings, load_head(head).own_embeddings)
    assert check(result.head).findings == []


@pytest.fixture
def in_chinese(source, verifier_folder, tmp_path):
    """The bytes of these answers are tokens that the source cannot draft."""
    data = write_rows(tmp_path / "rows.jsonl", [chat(f"{n} why", "石头在北方的河里") for n in range(12)])
    settings = read_settings(small_recipe(verifier_folder("qwen3"), data, f"head.init_from={source.head}"))
    del settings["head"]["draft_vocab_size"]
    return lambda *overrides: load_recipe(settings, ["train.max_steps=3", *overrides])


def test_a_larger_vocabulary_keeps_the_old_rows_and_adds_the_new_datas_tokens(source, in_chinese, capsys):
    recipe = in_chinese("head.draft_vocab_size=130")
    before, result = load_head(source.head), train(recipe)
    after, printed = load_head(result.head), capsys.readouterr().out
    is_old = torch.isin(after.draft_ids, before.draft_ids)
    assert (len(after.draft_ids), is_old.sum()) == (130, 100)
    assert torch.equal(after.lm_head.weight[is_old], before.lm_head.weight)
    verifier_rows = load_file(Path(recipe.verifier.name) / "model.safetensors")["lm_head.weight"]
    assert torch.equal(after.lm_head.weight[~is_old], verifier_rows[after.draft_ids[~is_old]])
    chinese = AutoTokenizer.from_pretrained(recipe.verifier.name).encode("石头在北方的河里", add_special_tokens=False)
    assert set(chinese) - set(before.draft_ids.tolist()) and set(chinese) <= set(after.draft_ids.tolist())
    assert "can never draft" not in printed

    assert read_folder(result.head).record.training.parent.digest == read_folder(source.head).digest
    assert read_folder(result.head).record.training.settings["train.learning_rate"] == 1.5e-4
    assert train(load_recipe(result.head.parent / "recipe.yaml")) == result


def test_low_coverage_is_flagged_before_training_with_a_size_that_mends_it(in_chinese, tmp_path, capsys):
    train(in_chinese())
    before_training = capsys.readouterr().out.partition("Training with")[0]
    assert "Warning: the head can never draft" in before_training
    mend = re.search(r"head\.draft_vocab_size=\d+", before_training)[0]
    train(in_chinese(mend, f"output_dir={tmp_path}/mended"))
    assert "can never draft" not in capsys.readouterr().out


def test_a_run_says_where_its_settings_work_against_it(in_chinese, capsys):
    doubts = ["Only 1 prompt can be held out", "So few conversations", "learns 2 drafts", "learning_rate to 0.003"]
    result = train(in_chinese("train.ttt_steps=2", "train.learning_rate=3e-3", "head.start_copying=true"))
    printed = capsys.readouterr().out
    assert [doubt for doubt in doubts if doubt not in printed] == []
    published = read_folder(result.head).record.training.settings
    assert (published["train.optimizer"], published["head.start_copying"]) == ("muon", False)

    prompts = [chat(f"{n} how", "a") for n in range(3)]
    train(in_chinese(), {"data.validation": prompts, "output_dir": result.head.parent.with_name("again")})
    printed = capsys.readouterr().out
    assert [doubt for doubt in doubts if doubt in printed] == [] and "Note:" not in printed


def test_a_head_that_accepts_nothing_is_not_recommended(in_chinese, monkeypatch, capsys):
    nothing = Counters(50, (0, 0, 0))
    monkeypatch.setattr(Validator, "count", lambda *arguments: {0: Scored(nothing, None, nothing, False)})
    train(in_chinese())
    printed = capsys.readouterr().out
    assert "Do not deploy" in printed and "Serve it" not in printed


def test_a_warm_start_that_cannot_hold_is_refused(source, warm_start):
    with pytest.raises(UserError, match=r"keeps its aux layers, \[1, 3, 7\]"):
        warm_start(source.head, "head.aux_layers=[2,4,5]")
    with pytest.raises(UserError, match="trained for a Qwen3ForCausalLM"):
        warm_start(source.head, family="llama")


def test_a_warm_start_that_never_trained_leaves_nothing_to_the_next_run(source, warm_start, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Watchdog, "inspect", None)
        for settings in ([], ["head.init_from=null", "head.draft_vocab_size=20"]):
            with pytest.raises(TypeError):
                warm_start(source.head, *settings)
    result = warm_start(source.head, "head.init_from=null", "head.draft_vocab_size=21")
    assert load_head(result.head).spec.draft_vocab_size == 21


def test_a_warm_start_holds_out_no_prompt_that_its_ancestors_were_trained_on(verifier_folder, tmp_path):
    def run(name, rows, *words):
        data = write_rows(tmp_path / f"{name}.jsonl", rows)
        recipe = small_recipe(
            verifier_folder("qwen3"), data, f"output_dir={tmp_path / name}", "train.max_steps=1", *words
        )
        return train(recipe).history[-1]["validation_by_prompt"].keys()

    rows = random_rows(40)
    first = run("first", rows)
    assert run("second", rows, f"head.init_from={tmp_path}/first/head", "seed=1", "validation.prompts=4") == first
    assert run("third", rows[::-1], f"head.init_from={tmp_path}/second", "seed=2") == first
    with pytest.raises(UserError, match="trained on every prompt that could be held out"):
        run(
            "fourth",
            rows,
            f"head.init_from={tmp_path}/third",
            f"data.validation={write_rows(tmp_path / 'seen.jsonl', rows[:1])}",
        )
