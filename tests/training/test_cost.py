"""What `--dry-run` and `--probe` foretell, against what a run then does."""

import json
import re
import shutil
from types import SimpleNamespace

import datasets
import pytest
import torch
from huggingface_hub import HfApi
from torch.utils.flop_counter import FlopCounterMode

from draftsmith import UserError, load_recipe, probe, train
from draftsmith.cli import main
from draftsmith.data.size import source_size
from draftsmith.planning import cost
from draftsmith.training.trainer import Trainer
from draftsmith.verifier.config import derive_spec, read_config
from tests.support.rows import chat, random_rows, small_settings, write_rows


@pytest.fixture
def words(verifier_folder, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", random_rows(60))
    return ["recipe=smollm2_135m", *small_settings(verifier_folder("qwen3"), data, tmp_path / "run")]


def plan(words, capsys):
    capsys.readouterr()
    main(["train", "--dry-run", *words])
    return {line[:13].strip(): line[13:] for line in capsys.readouterr().out.splitlines()}


def test_a_dry_run_gives_the_updates_and_the_disk_of_the_run(words, tmp_path, capsys):
    words += ["train.save_every=1", "train.keep_checkpoints=2"]
    lines, result = plan(words, capsys), train(load_recipe("smollm2_135m", words[1:]))
    assert lines["Updates"].startswith(f"{len(result.history)}, each with 1 pack")
    assert lines["Download"] == "0 MB for the verifier, and 0 MB for the data"
    assert "Regenerating" not in lines

    def size(folder):
        return sum(file.stat().st_size for file in folder.iterdir())

    # The last two checkpoints, the best one, and the one that is being written.
    at_most = 4 * size(max((tmp_path / "run" / "checkpoints").glob("step-*"))) + size(result.head)
    assert 1e6 * float(re.search(r"checkpoints ([\d.]+) MB", lines["Disk"])[1]) == pytest.approx(at_most, rel=0.15)


@pytest.mark.parametrize("settings", [[], ["train.pack_tokens=256"]])
def test_an_estimate_of_the_updates_knows_that_a_long_row_is_not_split(settings, verifier_folder, tmp_path, capsys):
    data = write_rows(tmp_path / "long.jsonl", [chat(f"{row} " + "q" * 600, "a" * 900) for row in range(20)])
    words = [f"verifier.name={verifier_folder('qwen3')}", f"data.train={data}", *settings]
    counted = int(plan(words, capsys)["Updates"].partition(",")[0])
    estimated = re.match(r"about (\d+)", plan([*words, "data.train.regenerate=true"], capsys)["Updates"])
    assert int(estimated[1]) == pytest.approx(counted, rel=0.1)


@pytest.mark.parametrize(
    "settings", [[], ["train.ttt_steps=6"], ["head.kind=dspark", "head.layers=2", "train.state_budget_gb=0"]]
)
def test_the_hours_rest_on_the_operations_that_a_run_does(settings, words, monkeypatch):
    settings = [*settings, "train.optimizer=adamw", "validation.prompts=1", "data.train.rows=12"]
    recipe = load_recipe("smollm2_135m", [*words[1:], *settings])
    counter, train_on = FlopCounterMode(display=False), Trainer._train_on
    counted = []

    def counting(*arguments):
        with counter:
            signalled = train_on(*arguments)
        counted.append(sum(count for op, count in counter.get_flop_counts()["Global"].items() if "mm" in str(op)))
        return signalled

    monkeypatch.setattr(Trainer, "_train_on", counting)
    train(recipe)
    config, work = read_config(recipe.verifier), cost.Work.of(recipe, [source_size(recipe.data.train[0], recipe)])
    spec = derive_spec(config, recipe.head)
    monkeypatch.setattr(cost, "TRAINING", cost.Pace((1, 1), (torch.inf, torch.inf)))
    monkeypatch.setattr(cost, "attention_flops", lambda *arguments: (0, 0))  # its kernel is no matrix product to torch
    hours, _ = cost.training_hours(recipe, spec, work, cost.Weights.of(recipe.verifier, config, spec))
    assert hours * 3600 * 1e12 == pytest.approx(sum(counted), rel=0.2)


def test_the_disk_includes_the_arrow_copy_of_a_parquet_file(words, tmp_path, capsys, monkeypatch):
    def unpacked_bytes(*more):
        return 1e6 * float(re.search(r"unpacked data ([\d.]+) MB", plan([*words, *more], capsys)["Disk"])[1])

    monkeypatch.setenv("DRAFTSMITH_CACHE", str(tmp_path / "cache"))
    assert unpacked_bytes() == 0
    rows = [row | {"id": "x" * 50_000} for row in random_rows(20)]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    parquet = f"data.train={tmp_path}/rows.parquet"
    estimate = unpacked_bytes(parquet)
    copy = max((tmp_path / "cache").rglob("*.arrow"), key=lambda file: file.stat().st_size)
    main(["prepare", *words, parquet])
    assert estimate == unpacked_bytes(parquet) == pytest.approx(copy.stat().st_size, rel=0.05)


def test_the_disk_includes_the_arrow_copy_of_a_hub_data_sets_rows(words, capsys, monkeypatch):
    split = {"name": "train", "num_examples": 1000, "num_bytes": 8e9}
    card = {"dataset_info": {"splits": [split], "download_size": 3e9}}
    monkeypatch.setattr(HfApi, "dataset_info", lambda *arguments, **options: SimpleNamespace(card_data=card))
    assert "unpacked data 4 GB" in plan([*words, "data.train={path: owner/set, rows: 500}"], capsys)["Disk"]


def test_a_hub_data_set_of_unknown_size_is_taken_to_have_the_rows_that_are_asked_for(words, capsys, monkeypatch):
    monkeypatch.setattr(HfApi, "dataset_info", lambda *arguments, **options: SimpleNamespace(card_data=None))
    assert "in 250,000 rows" in plan([*words, "data.train={path: owner/set, rows: 250000}"], capsys)["Data"]


def test_token_ids_that_are_written_as_json_are_estimated_as_tokens(tmp_path):
    rows = [{"input_ids": json.dumps([100] * 20), "loss_mask": json.dumps([1] * 20)}]
    recipe = load_recipe("smollm2_135m", [f"data.train={write_rows(tmp_path / 'ids.jsonl', rows)}"])
    assert source_size(recipe.data.train[0], recipe).tokens == 20


def budgeted_tokens(words, capsys):
    return int(re.search(r"([\d,]+) tokens", plan(words, capsys)["Data"])[1].replace(",", ""))


@pytest.mark.parametrize("answer", ["yes", "河流很长石头很重" * 2, "1234567 + 89 = 1234656"])
def test_the_rows_of_a_file_are_counted_in_any_script(answer, words, tmp_path, capsys):
    data = write_rows(tmp_path / "many.jsonl", [chat(f"{number} why", answer) for number in range(700)])
    words += [f"data.train={data}"]
    counted = budgeted_tokens(words, capsys)
    main(["prepare", *words, "--json"])
    assert counted == json.loads(capsys.readouterr().out)["tokens"]


def test_without_a_tokenizer_rows_are_estimated_by_their_bytes(words, verifier_folder, tmp_path, capsys):
    (tmp_path / "config-only").mkdir()
    shutil.copy(verifier_folder("qwen3") / "config.json", tmp_path / "config-only")
    data = write_rows(tmp_path / "one.jsonl", [chat("q" * 40, "a" * 200)])
    line = plan([*words, f"verifier.name={tmp_path}/config-only", f"data.train={data}"], capsys)["Data"]
    assert line.endswith("about 80 tokens in 1 row, estimated from the bytes of 1 row")


@pytest.mark.parametrize(("file", "text"), [("tokenizer.json", "{}"), ("tokenizer_config.json", "[]")])
def test_a_damaged_tokenizer_stops_a_run_with_a_message_but_not_a_dry_run(
    file, text, words, verifier_folder, tmp_path, capsys
):
    verifier = shutil.copytree(verifier_folder("qwen3"), tmp_path / "damaged")
    (verifier / file).write_text(text)
    words += [f"verifier.name={verifier}"]
    assert "from the bytes of 60 rows" in plan(words, capsys)["Data"]
    with pytest.raises(UserError, match="Cannot load the tokenizer"):
        train("smollm2_135m", words[1:])


def test_a_row_that_will_be_rewritten_counts_though_the_template_refuses_its_old_answer(words, tmp_path, capsys):
    (tmp_path / "plain.jinja").write_text(
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    row = chat("q" * 30, "a" * 50)
    row["messages"][1]["tool_calls"] = [{"type": "function", "function": {"name": "look", "arguments": "{}"}}]
    words += [f"data.train={write_rows(tmp_path / 'calls.jsonl', [row])}", f"data.chat_template={tmp_path}/plain.jinja"]
    assert budgeted_tokens(words, capsys) == 0
    assert budgeted_tokens([*words, "data.train.0.regenerate=true"], capsys) == 100  # with 10 for each message


def test_every_turn_of_a_bare_prompt_is_budgeted(words, tmp_path, capsys):
    data = write_rows(tmp_path / "turns.jsonl", [chat("q" * 10, "", "q" * 500, "")])
    assert budgeted_tokens([*words, f"data.train={data}", "data.max_length=1024"], capsys) == 950


def test_bare_prompts_are_budgeted_for_their_answers(words, tmp_path, capsys):
    data = write_rows(tmp_path / "prompts.jsonl", [chat(f"{number} why") for number in range(30)])
    assert "GPU hours in vLLM, for 30 rows" in plan([*words, f"data.train={data}"], capsys)["Regenerating"]


def test_a_bare_prompt_keeps_the_count_of_the_other_rows_and_is_counted_once_it_has_an_answer(words, tmp_path, capsys):
    data = write_rows(tmp_path / "mixed.jsonl", [*random_rows(30), chat("why red")])
    words += [f"data.train={data}", "engine.max_tokens=4"]
    main(["prepare", *words])
    assert plan(words, capsys)["Data"].endswith("with the answers to 1 bare prompt")
    updates = len(train(load_recipe("smollm2_135m", words[1:])).history)
    lines = plan(words, capsys)
    assert lines["Updates"].startswith(f"{updates}, each") and "Regenerating" not in lines


def test_the_speed_up_stays_below_the_acceptance_length(reference_dir, tmp_path, capsys):
    verifier, data = reference_dir / "verifiers/configs/Qwen3-8B", write_rows(tmp_path / "rows.jsonl", random_rows(9))
    line = plan(["recipe=qwen3_8b", f"verifier.name={verifier}", f"data.train={data}"], capsys)["Speed-up"]
    ranges = [tuple(map(float, found)) for found in re.findall(r"([\d.]+) to ([\d.]+) times at ([\d.]+\d|\d)", line)]
    assert [length for _, _, length in ranges] == [1.5, 2, 2.5, 3]
    assert all(length / 2 < low < high < length for low, high, length in ranges)


def test_a_probe_foretells_the_updates_and_leaves_nothing(words, tmp_path, capsys):
    recipe = load_recipe("smollm2_135m", words[1:])
    measured = probe(recipe)
    assert "tokens/s on 1 x cpu" in capsys.readouterr().out
    assert [path.name for path in tmp_path.iterdir()] == ["rows.jsonl"]
    assert min(measured.tokens_per_second, measured.peak_memory_gb, measured.seconds) > 0
    assert measured.updates == pytest.approx(len(train(recipe).history), rel=0.2)
