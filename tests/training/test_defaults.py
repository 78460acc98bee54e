"""The settings that follow from the job."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig

from draftsmith import UserError, load_head, load_recipe, sweep, train
from draftsmith.cli import main
from draftsmith.files import BUNDLED_RECIPES
from draftsmith.recipe.loading import chosen_settings, read_settings
from draftsmith.recipe.schema import HeadSettings
from draftsmith.training import defaults, sizes
from draftsmith.training.defaults import Epoch, draft_steps, learning_rate, update_settings, validation_interval
from draftsmith.training.ranks import Ranks
from draftsmith.training.setup import plan_runs, prepare_data
from draftsmith.verifier.config import derive_spec
from tests.support.heads import SMALL
from tests.support.rows import chat, random_rows, small_recipe, write_rows
from tests.support.trees import as_log

RACE = Epoch(tokens=250_000, answer_tokens=165_000)
LARGE = Epoch(tokens=260e6, answer_tokens=195e6)


def recipe(*settings):
    return load_recipe("default", ["verifier.name=a/b", *settings])


def sizes_for(epoch, *settings, **options):
    values = update_settings(recipe("train.epochs=2", *settings), epoch, **options)
    return values["train.tokens_per_update"], values["train.pack_tokens"], values["train.weight_decay"]


def derived(verifier, data, *settings):
    """The recipe of a new run, once its data has been read."""
    given = load_recipe("default", [f"verifier.name={verifier}", f"data.train={data}", "data.workers=0", *settings])
    config, (run,) = plan_runs([given], Ranks())
    prepare_data([run], config, Ranks())
    return run.recipe


def test_a_small_job_gets_hundreds_of_updates_and_a_large_one_the_published_values():
    assert sizes_for(RACE) == (1024, 1024, 1.43)
    assert sizes_for(Epoch(62_000, 41_000)) == (512, 512, 2.0)
    assert sizes_for(LARGE) == sizes_for(LARGE, world_size=8) == (49152, 6144, 0.1)
    assert [draft_steps(recipe(), epoch.answer_tokens) for epoch in (RACE, LARGE)] == [3, 7]
    widths = (64, 576, 960, 4096, 8192)
    rates = [learning_rate(replace(SMALL, hidden_size=width), is_warm_start=False) for width in widths]
    assert rates == [3e-3, 3e-3, 2.3e-3, 1.1e-3, 1e-3]


def test_only_a_small_job_gets_a_third_epoch():
    of_the_race = update_settings(recipe(), RACE)
    assert (of_the_race["train.epochs"], of_the_race["train.weight_decay"]) == (3, 0.96)
    assert update_settings(recipe(), Epoch(12e6, 8e6))["train.epochs"] == 2
    assert update_settings(recipe("train.epochs=1"), RACE)["train.epochs"] == 1


def test_a_warm_start_learns_slowly_and_keeps_what_it_knows():
    assert learning_rate(SMALL, is_warm_start=True) == 1.5e-4
    assert sizes_for(RACE, "head.init_from=parent")[2] == 0.1


def test_ranks_share_a_small_update_and_add_to_a_large_one():
    assert sizes_for(RACE, world_size=8)[:2] == (1024, 128)
    assert sizes_for(LARGE, world_size=16)[:2] == (98304, 6144)


@pytest.mark.parametrize(
    ("update", "ranks", "largest_pack", "pack"),
    [
        (256_000, 16, None, 16_000),
        (256_000, 32, 23_094, 8000),
        (256_000, 8, 23_094, 16_000),
        (256_000, 1, 23_094, 16_000),
        (73_728, 6, None, 12_288),
        (73_728, 6, 10_000, 6144),
        (65_536, 32, None, 4096),
        (262_144, 128, 23_094, 4096),
        (32_768, 16, None, 4096),
        (8192, 8, None, 4096),
    ],
)
def test_the_users_own_update_is_shared_evenly_by_the_ranks(update, ranks, largest_pack, pack):
    options = {"world_size": ranks, "largest_pack": largest_pack}
    assert sizes_for(LARGE, f"train.tokens_per_update={update}", **options)[:2] == (update, pack)


@pytest.mark.parametrize(("usual_tree", "pack"), [(3000, 4000), (5000, 8192), (30_000, 30_000)])
def test_an_even_share_is_never_smaller_than_the_usual_tree(usual_tree, pack):
    settings = ["train.tokens_per_update=65536", "data.max_length=4000"]
    assert sizes_for(LARGE, *settings, world_size=8, usual_tree=usual_tree)[1] == pack


@pytest.mark.parametrize(("tokens", "packs"), [(5e6, 1), (20e6, 3), (50e6, 8)])
def test_ranks_idle_before_long_trees_leave_a_job_too_few_updates(tokens, packs):
    agents_log = Epoch(tokens, answer_tokens=tokens / 5)
    assert sizes_for(agents_log, world_size=8, usual_tree=30_000)[:2] == (packs * 30_000, 30_000)


def test_what_the_user_gives_stays():
    given = ["train.tokens_per_update=3000", "train.pack_tokens=100", "train.weight_decay=0"]
    assert sizes_for(LARGE, *given, world_size=8, usual_tree=500) == (3000, 100, 0)
    assert draft_steps(recipe("train.ttt_steps=2"), LARGE.answer_tokens) == 2
    assert draft_steps(recipe("validation.draft_tokens=5"), RACE.answer_tokens) == 5


@given(st.integers(10, 10**11), st.floats(0.01, 1), st.integers(1, 64), st.integers(0, 10**5), st.integers(4096, 10**6))
def test_every_working_rank_has_equally_many_packs_and_they_fit(tokens, answer_share, ranks, usual_tree, largest_pack):
    options = {"world_size": ranks, "usual_tree": usual_tree, "largest_pack": largest_pack}
    update, pack, decay = sizes_for(Epoch(tokens, answer_share * tokens), **options)
    packs, rest = divmod(update, pack)
    assert packs > 0 and not rest
    if packs < ranks:
        assert 2 * tokens / (pack * ranks) < defaults.ENOUGH_UPDATES
    else:
        assert packs % ranks == 0
    assert min(usual_tree, largest_pack) <= pack <= largest_pack
    assert 0.1 <= decay <= 2


@pytest.mark.parametrize(("updates", "chains", "interval"), [(1, 5, 1), (500, 660, 250), (10_000, 37_000, 500)])
def test_validations_are_few_where_they_would_cost_much(updates, chains, interval):
    plan = SimpleNamespace(updates=[SimpleNamespace(chains=chains)] * updates)
    assert validation_interval(recipe(), plan) == interval
    assert validation_interval(recipe("validation.every=7"), plan) == 7


@pytest.mark.parametrize(
    ("layers", "width", "mlp", "vocabulary", "aux_layers", "draft_vocabulary"),
    [
        (30, 576, 1536, 49152, (2, 21, 27), 8192),
        (32, 960, 2560, 49152, (2, 22, 29), 16384),
        (36, 4096, 12288, 151936, (2, 25, 33), 32000),
        (10, 64, 96, 320, (2, 6, 7), 320),
    ],
)
def test_the_heads_shape_follows_from_the_verifier(layers, width, mlp, vocabulary, aux_layers, draft_vocabulary):
    config = LlamaConfig(num_hidden_layers=layers, hidden_size=width, intermediate_size=mlp, vocab_size=vocabulary)
    spec = derive_spec(config, HeadSettings())
    assert (spec.aux_layers, spec.draft_vocab_size) == (aux_layers, draft_vocabulary)
    assert derive_spec(config, HeadSettings(classic=True)).aux_layers == (2, layers // 2, layers - 3)


@pytest.mark.parametrize("name", BUNDLED_RECIPES)
def test_no_bundled_recipe_tunes_the_training(name):
    settings = read_settings(name, ["verifier.name=a/b"])
    assert set(settings.get("train", ())) <= {"epochs"}
    assert set(settings.get("head", ())) <= {"kind", "layers"}


def test_a_run_records_what_it_derived_and_its_recipe_leaves_that_open(verifier_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    words = [f"verifier.name={verifier_folder('qwen3')}", f"data.train={write_rows(tmp_path / 'a', random_rows(30))}"]
    main(["train", *words, "validation.max_tokens=4"])
    assert "Fitting the head's first weights" in capsys.readouterr().out
    identity = json.loads((tmp_path / "runs/default/run.json").read_text())["identity"]
    wanted = {"epochs": 3, "tokens_per_update": 512, "learning_rate": 3e-3, "weight_decay": 2, "ttt_steps": 3}
    assert {name: identity["derived"][f"train.{name}"] for name in wanted} == wanted
    assert not set(identity["chosen"]) & {f"train.{name}" for name in wanted}
    stored = load_recipe("runs/default/recipe.yaml")
    assert "train.learning_rate" in chosen_settings(stored) and stored.train.learning_rate is None

    monkeypatch.setattr(defaults, "SMALLEST_UPDATE", 2048)
    monkeypatch.setattr(defaults, "HIGHEST_RATE", 2e-3)
    train(stored)
    assert "has already finished" in capsys.readouterr().out


def test_a_large_job_keeps_short_drafts_if_long_ones_would_cost_a_request(
    verifier_folder, tmp_path, monkeypatch, capsys
):
    data = write_rows(tmp_path / "rows.jsonl", [*random_rows(12), chat("long", "tea " * 60)])
    monkeypatch.setattr(defaults, "LARGE_JOB", 10)
    assert derived(verifier_folder("qwen3"), data).train.ttt_steps == 7
    monkeypatch.setattr(sizes, "work_that_fits", lambda recipe, *rest: 4200 // recipe.draft_steps)
    assert derived(verifier_folder("qwen3"), data).train.ttt_steps == 3
    assert "With 7, 1 request would not fit" in capsys.readouterr().out
    monkeypatch.setattr(sizes, "work_that_fits", lambda recipe, *rest: 600 - recipe.draft_steps)
    assert derived(verifier_folder("qwen3"), data, "data.max_bad_share=0.9").train.ttt_steps == 7  # it fits at neither


@pytest.mark.parametrize(("logged", "setting", "wanted"), [(0.6, "null", 0.6), (None, "null", 1), (0.6, 0.2, 0.2)])
def test_validation_samples_as_the_logged_requests_did(logged, setting, wanted, verifier_folder, tmp_path):
    log = as_log([chat(f"{number} why", "tea") for number in range(40)])
    for row in log:
        row["request"]["temperature"] = logged
    data = write_rows(tmp_path / "log.jsonl", log)
    assert derived(verifier_folder("qwen3"), data, f"validation.temperature={setting}").validation.temperature == wanted


def test_rows_that_are_no_log_are_validated_as_the_verifier_decodes(verifier_folder, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", random_rows(12))
    assert derived(verifier_folder("qwen3"), data).validation.temperature == 0


def test_a_recipe_with_a_removed_setting_opens_and_says_so(verifier_folder, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", random_rows(12))
    with_it = small_recipe(verifier_folder("qwen3"), data, "train.max_steps=1", "train.step_decay=0.1")
    assert load_head(train(with_it).head)
    assert "train.step_decay is no longer a setting" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"train\.muon_momentum is no longer a setting"):
        sweep(with_it, {"train.muon_momentum": [0.8, 0.9]})


@pytest.mark.parametrize("key", ["num_nextn_predict_layers", "mtp_num_hidden_layers"])
@pytest.mark.parametrize("layers", [0, 1])
def test_a_verifiers_own_mtp_layers_are_named_before_training(key, layers, verifier_folder, tmp_path):
    file = shutil.copytree(verifier_folder("qwen3"), tmp_path / "verifier") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {key: layers}))
    notes = []
    plan_runs([recipe(f"verifier.name={file.parent}")], Ranks(output=notes.append))
    assert any('"method": "mtp"' in note for note in notes) == bool(layers)
