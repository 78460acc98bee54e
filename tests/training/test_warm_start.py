import pytest
import torch

from draftsmith import UserError, check, export, load_head, train
from draftsmith.training.faults import Watchdog
from tests.reference.decoder import PlainVerifier, speculate
from tests.support.foreign import edit_tensors, save_as
from tests.support.rows import random_rows, read_metrics, small_recipe, write_rows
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
