"""A run on an agent's log with no settings: what it computes, what it derives, and what it reports."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from draftsmith import UserError, check, load_head, load_recipe, train
from draftsmith.cli import main
from draftsmith.errors import Stopped
from draftsmith.training import room, sizes
from draftsmith.training.faults import Watchdog
from draftsmith.training.ranks import Ranks
from draftsmith.training.schedule import UpdatePlan
from draftsmith.training.setup import plan_runs, prepare_data
from draftsmith.training.validation import Validator
from draftsmith.verifier.hooks import Verifier
from tests.support.jobs import stop_after
from tests.support.rows import chat, read_metrics, read_rows, write_rows
from tests.support.trees import as_appended, as_log, distinct_tokens, trained_requests
from tests.support.verifiers import TEMPLATES

SYSTEM = {"role": "system", "content": "You book flights. " * 10}


def conversation(number, turns=5):
    texts = [text for turn in range(turns) for text in (f"{number} asks {turn}." + " Well?" * 15, f"Reply {turn}." * 3)]
    return {"messages": [SYSTEM, *chat(*texts)["messages"]]}


@pytest.fixture
def settings(verifier_folder, tmp_path):
    data = write_rows(tmp_path / "log.jsonl", as_log(map(conversation, range(10)))[::-1])
    verifier = verifier_folder("qwen3", TEMPLATES["thinking"])
    return {"verifier.name": verifier, "data.train": data, "output_dir": tmp_path / "run", "validation.max_tokens": 8}


def derived(settings, ranks=None):
    """A new run, with its split."""
    ranks = ranks or Ranks()
    config, (run,) = plan_runs([load_recipe(settings)], ranks)
    return run, prepare_data([run], config, ranks)


def dry_run_of(settings, capsys):
    capsys.readouterr()
    main(["train", "--dry-run", *(f"{name}={value}" for name, value in settings.items())])
    return capsys.readouterr().out


def test_the_verifier_computes_each_token_about_once_and_the_summary_has_the_lengths(settings, monkeypatch, capsys):
    capture, fit, computed = Verifier.capture, Validator.store_answers, []

    def counting_from_now_on(validator):
        fit(validator)
        monkeypatch.setattr(Verifier, "capture", lambda self, p: computed.append(len(p.input_ids)) or capture(self, p))

    monkeypatch.setattr(Validator, "store_answers", counting_from_now_on)
    result = train(settings)
    printed = capsys.readouterr().out
    requests = trained_requests(derived(settings)[1].trees)
    assert sum(len(prompt + answer) for prompt, answer in requests) > 3 * sum(computed)
    assert distinct_tokens(requests) <= sum(computed) <= 1.15 * distinct_tokens(requests)
    assert f"Epoch        {sum(computed):,} tokens, " in dry_run_of(settings, capsys)

    by_length = result.history[-1]["validation_by_length"]
    assert list(by_length) == ["up to 512", "up to 2,048"]
    assert sum(counters["drafts"] for counters in by_length.values()) == result.counters.drafts
    assert "prompts of up to 2,048 tokens: acceptance length" in printed.partition("The best head")[2]
    assert load_head(result.head).spec.window == 1024


def test_check_scores_a_log_as_validation_does_when_the_prompts_pass_the_window(settings, tmp_path):
    held_out = write_rows(tmp_path / "held_out.jsonl", as_log([conversation(99)]))
    sharp = {"train.teacher_temperature": 0.02, "train.learning_rate": 0.02, "train.epochs": 6}
    result = train(settings | sharp | {"data.validation": held_out, "head.sliding_window": 32})
    predicted = check(result.head, prompts=held_out, max_tokens=8).counters
    assert (predicted.drafts, predicted.accepted_per_position) == (
        result.counters.drafts,
        result.counters.accepted_per_position,
    )


def test_answers_that_call_a_tool_are_counted_apart(settings, monkeypatch, capsys):
    calls = iter([True, False] * 99)
    monkeypatch.setattr(Validator, "_calls_a_tool", lambda *arguments: next(calls))
    result = train(settings | {"train.max_steps": 1})
    assert (
        sum(counters["drafts"] for counters in result.history[-1]["validation_by_kind"].values())
        == result.counters.drafts
    )
    assert re.search(r"  tool calls: acceptance length.*\n  prose: acceptance", capsys.readouterr().out)


def test_only_the_states_within_the_window_are_stored(settings, tmp_path):
    sizes_on_disk = []
    for window in (None, 32):
        states = tmp_path / f"states-{window}"
        more = {"head.sliding_window": window, "train.states_dir": states, "output_dir": tmp_path / str(window)}
        train(settings | more | {"train.epochs": 1})
        sizes_on_disk.append(sum(file.stat().st_size for file in states.glob("*/pack-*")))
    assert sizes_on_disk[1] < 0.6 * sizes_on_disk[0]


def test_a_resumed_run_keeps_its_trees_and_its_window_on_another_device(settings, tmp_path, monkeypatch):
    settings["train.tokens_per_update"] = 1000
    unbroken = train(settings | {"output_dir": tmp_path / "unbroken"})
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(Watchdog, "inspect", Watchdog.inspect)
        stop_after(1)
        train(settings)
    monkeypatch.setattr(sizes, "work_that_fits", lambda *arguments: 1000)
    monkeypatch.setattr(sizes, "SHORTEST_DERIVED_WINDOW", 64)
    monkeypatch.setattr(sizes, "SHARE_BEYOND_THE_WINDOW", 0.99)
    train(tmp_path / "run" / "recipe.yaml")
    assert [line["loss"] for line in read_metrics(tmp_path / "run")] == [line["loss"] for line in unbroken.history]
    in_effect = json.loads((tmp_path / "run" / "run.json").read_text())["identity"]["derived"]
    assert (in_effect["head.sliding_window"], in_effect["data.max_length"]) == (1024, 2048)


def test_a_small_device_cuts_the_trees_and_then_names_itself_as_the_limit(settings, monkeypatch):
    whole = derived(settings)[1].trees
    monkeypatch.setattr(sizes, "work_that_fits", lambda *arguments: 1500)
    run, split = derived(settings)
    assert len(split.trees) > len(whole) and run.recipe.pack_tokens == 1500 // 4
    assert trained_requests(split.trees) == trained_requests(whole)

    monkeypatch.setattr(sizes, "work_that_fits", lambda *arguments: 700)
    with pytest.raises(UserError, match=r"memory holds an estimated 700 tokens.* set data\.max_length=\d+ ") as error:
        derived(settings)
    enough = re.search(r"max_length=(\d+)", str(error.value))[1]
    assert trained_requests(derived(settings | {"data.max_length": enough})[1].trees) == trained_requests(whole)


def test_a_small_device_loses_only_the_requests_that_do_not_fit_it_alone(settings, verifier_folder, monkeypatch):
    rows = [conversation(number) for number in range(30)]
    plain = settings | {"verifier.name": verifier_folder("qwen3")}
    plain["data.validation"] = write_rows(settings["data.train"].with_name("held_out.jsonl"), [conversation(99)])
    write_rows(settings["data.train"], rows)
    whole = derived(plain)[1].trees

    write_rows(settings["data.train"], [*rows, chat("Go on.", "And on. " * 75)])
    monkeypatch.setattr(sizes, "work_that_fits", lambda *arguments: 1100)
    split = derived(plain)[1]
    assert trained_requests(split.trees) == trained_requests(whole)
    assert split.trees.parts.answers.max() < whole.parts.answers.min() == 5
    assert (split.trees.tokens + 3 * split.trees.chains).max() <= 1100
    assert "left out 1 request. The device's memory" in "\n".join(split.corpus.reports[0].lines())


def test_the_dry_run_cuts_the_trees_as_a_small_device_does(settings, monkeypatch, capsys):
    monkeypatch.setattr(sizes, "work_that_fits", lambda *arguments: 1500)
    printed = dry_run_of(settings, capsys)
    assert f"Epoch        {derived(settings)[1].trees.tokens.sum():,} tokens" in printed


@pytest.mark.parametrize("greets", [False, True])
def test_a_resumed_run_finds_the_very_requests_that_it_held_out(greets, settings):
    rows = [conversation(number) for number in range(30)]
    for number, row in enumerate(rows if greets else []):
        row["messages"].insert(1, {"role": "assistant", "content": f"Hello, ticket {number}."})
    write_rows(settings["data.train"], rows if greets else as_appended(rows)[::-1])
    settings |= {"train.max_steps": 1}
    drawn = derived(settings)[1].held_out
    train(settings)
    config, runs = plan_runs([load_recipe(settings)], Ranks(), resumes=True)
    assert prepare_data(runs, config, Ranks()).held_out.tolist() == drawn.tolist()


@pytest.mark.parametrize(("enough_updates", "packs"), [(2, 8), (400, 1)])
def test_long_trees_go_to_all_eight_ranks_if_enough_updates_remain(
    enough_updates, packs, settings, tmp_path, monkeypatch
):
    monkeypatch.setattr("draftsmith.training.defaults.ENOUGH_UPDATES", enough_updates)
    monkeypatch.setattr(room, "host_bytes", lambda: 1e12)
    system = {"role": "system", "content": "You book flights. " * 60}
    rows = [{"messages": [system, *conversation(number)["messages"][1:]]} for number in range(100)]
    run, _ = derived(settings | {"data.train": write_rows(tmp_path / "long.jsonl", rows)}, Ranks(size=8, on_node=8))
    assert run.recipe.pack_tokens > 8192
    assert run.recipe.packs_per_update == packs


@pytest.mark.parametrize(
    ("family", "window"),
    [("llama", 1024), ("deepseek_v3", 1024), ("mistral", 24), ("gpt_oss", None), ("qwen3_5", None)],
)
@pytest.mark.parametrize("kind", ["eagle3", "dspark"])
def test_a_window_is_the_default_only_where_it_costs_the_server_nothing(
    family, window, kind, settings, verifier_folder
):
    run, _ = derived(settings | {"verifier.name": verifier_folder(family), "head.kind": kind})
    assert run.spec.window == window


def test_the_window_covers_the_ends_of_long_answers(settings, verifier_folder):
    write_rows(settings["data.train"], [chat(f"Go {number}.", "And on. " * 28) for number in range(20)])
    assert derived(settings | {"verifier.name": verifier_folder("qwen3")})[0].spec.window == 256


def test_a_head_without_a_window_is_told_up_to_which_length_it_holds(settings, verifier_folder, capsys):
    result = train(settings | {"verifier.name": verifier_folder("qwen2_sliding"), "train.max_steps": 1})
    assert re.search(r"no sliding window, and was trained on up to 9\d\d tokens", capsys.readouterr().out)
    assert "kv-cache" not in result.serve_command


def test_the_dry_run_counts_attention_by_the_true_positions(settings):
    trees = derived(settings)[1].trees
    branches = trees.branches(np.arange(len(trees)))[1]
    for window in (None, 100):
        pairs = sum(min(position + 1, window or 9999) for one in branches for position in range(one.shared, one.length))
        assert trees.attended(window) == pytest.approx(pairs, rel=0.01)


def test_the_dry_run_shows_the_losses_of_prepare_and_what_would_stop_a_run(settings, tmp_path, capsys):
    data = write_rows(tmp_path / "broken.jsonl", [*read_rows(settings["data.train"]), {"text": "a"}])
    printed = dry_run_of(settings | {"data.train": data, "data.max_length": 700}, capsys)
    assert "dropped 1 row, such as" in printed and "data.max_length=700 cut off" in printed
    assert re.search(r"`train` would stop: .* Set data\.max_length=", printed)


def test_the_dry_run_says_how_much_a_verifier_that_cannot_branch_saves(settings, verifier_folder, capsys):
    for family, share in (("lfm2", "100%"), ("qwen3_5", r"\d\d%")):
        printed = dry_run_of(settings | {"verifier.name": verifier_folder(family, TEMPLATES["thinking"])}, capsys)
        assert re.search(rf" {share} of this verifier's weights cannot take a tree's branches", printed)


@pytest.mark.parametrize(
    ("name", "gigabytes", "advice"),
    [("Qwen3-8B", 85, None), ("Qwen3-8B", 45, "train.pack_tokens="), ("Qwen3-32B", 85, "of them on one node")],
)
def test_the_dry_run_says_what_would_fit(
    name, gigabytes, advice, reference_dir, settings, tmp_path, monkeypatch, capsys
):
    config = reference_dir / "verifiers" / "configs" / name
    monkeypatch.setattr(room, "H100_BYTES", gigabytes * 1e9)
    printed = dry_run_of(settings | {"verifier.name": config, "train.pack_tokens": 16000}, capsys)
    assert ("does not fit" in printed) == bool(advice)
    assert not advice or advice in printed.partition("It would with")[2]


def test_the_dry_run_shards_the_verifier_over_the_planned_gpus(reference_dir, settings, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "8")
    config = reference_dir / "verifiers" / "configs" / "Qwen3-32B"
    printed = dry_run_of(settings | {"verifier.name": config, "train.tokens_per_update": 49152}, capsys)
    assert "sharded over 8 GPUs" in printed
    assert "8 packs of up to 6,144 tokens" in printed
    assert "does not fit" not in printed


def test_the_dry_run_knows_that_train_would_stop_for_requests_that_do_not_fit(settings, monkeypatch, capsys):
    monkeypatch.setattr(sizes, "work_that_fits", lambda *arguments: 700)
    with pytest.raises(UserError, match=r"requests of .* cannot be used") as refusal:
        derived(settings)
    assert f"`train` would stop: {refusal.value}" in dry_run_of(settings, capsys)


@pytest.mark.parametrize(
    ("ranks", "more", "is_shared"),
    [(8, {}, True), (4, {}, False), (8, {"engine.urls": ["http://a"]}, False), (8, {"train.states_dir": "a"}, False)],
)
def test_a_server_on_the_ranks_gpus_leaves_less_room_for_a_pack(
    ranks, more, is_shared, reference_dir, settings, monkeypatch
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(room, "device_bytes", lambda device: 85e9)
    monkeypatch.setattr(room, "has_bfloat16", lambda device: True)
    verifier = reference_dir / "verifiers" / "configs" / "Qwen3-8B"
    recipe = load_recipe(settings | {"verifier.name": verifier, "verifier.states": "vllm"} | more)
    config, runs = plan_runs([recipe], Ranks())
    on_gpus = SimpleNamespace(device=torch.device("cuda"), on_node=ranks, gather=lambda value: [value])
    memory = room.room_of(on_gpus, runs[0].recipe, config).memory
    servers_bytes = 16.4e9 + 8e9  # the weights and the cache
    assert memory == pytest.approx(85e9 - servers_bytes if is_shared else 85e9, rel=0.01)


def test_long_requests_share_their_updates_so_that_no_rank_waits_long(settings, verifier_folder):
    lengths = np.random.default_rng(0).lognormal(np.log(80), 1, 1200).clip(4, 1500).astype(int)
    write_rows(settings["data.train"], [chat(f"{number}", "x" * length) for number, length in enumerate(lengths)])
    eight_packs = {"train.pack_tokens": 256, "train.tokens_per_update": 2048, "train.epochs": 2}
    run, split = derived(settings | eight_packs | {"verifier.name": verifier_folder("qwen3")})
    plan = UpdatePlan(split, run.recipe, None)

    for epoch in (0, 1):
        packs = [pack for update in plan.updates if update.epoch == epoch for pack in update.packs]
        assert sorted(packs) == list(range(len(plan.packs)))
    assert plan.work.argmax() in plan.updates[0].packs + plan.updates[1].packs
    slowest = np.array([plan.work[update.packs].max() for update in plan.updates])
    assert 2 * plan.work.sum() / (8 * slowest.sum()) > 0.85
    assert abs(np.corrcoef(slowest, np.arange(len(slowest)))[0, 1]) < 0.3  # the long ones are spread over the run
