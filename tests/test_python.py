"""The library as a Python program meets it."""

import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest

import draftsmith
from draftsmith import UserError, check, load_recipe, regenerate, train
from draftsmith.data.prompts import read_prompts
from draftsmith.recipe.prompts import prompts_source
from tests.support.processes import ROOT
from tests.support.rows import chat, picture, random_rows, read_metrics, read_rows, small_recipe, split_of, write_rows


@pytest.fixture
def settings(verifier_folder, tmp_path):
    return {
        "output_dir": tmp_path / "run",
        "verifier": {"name": verifier_folder("qwen3")},
        "data": {"max_length": 256, "workers": 0},
        "train": {"tokens_per_update": 256, "max_steps": np.int64(2)},
        "validation.max_tokens": 6,
    }


def test_a_dict_is_a_recipe_or_its_overrides():
    wanted = load_recipe("smollm2_135m", ["train.epochs=1", "head.aux_layers=[1,2]", "output_dir=007"])
    given = {"train": {"epochs": 1}, "head.aux_layers": (1, 2), "output_dir": "007"}
    assert load_recipe("smollm2_135m", given) == wanted
    assert load_recipe(wanted.model_dump()) == load_recipe(wanted) == wanted
    with pytest.raises(UserError, match=r"Did you mean 'train\.learning_rate'"):
        load_recipe(wanted, {"train": {"lr": 1}})


def test_rows_in_a_list_a_dataset_and_a_file_train_alike(settings, tmp_path):
    rows, histories = [{"messages": row["messages"]} for row in random_rows(20)], []
    for name, data in enumerate([write_rows(tmp_path / "rows.jsonl", rows), rows, datasets.Dataset.from_list(rows)]):
        result = train(settings, {"data.train": data, "output_dir": tmp_path / str(name)})
        assert result.history == read_metrics(tmp_path / str(name))
        histories.append([line["loss"] for line in result.history])
    assert histories[0] == histories[1] == histories[2] and len(histories[0]) == 2
    assert train(settings | {"data.train": rows, "output_dir": tmp_path / "1"}).history[-1]["step"] == 2

    prompts = [chat("red stone"), chat("why")]
    forms = ["red stone", "why"], prompts, datasets.Dataset.from_list(prompts), write_rows(tmp_path / "p", prompts)
    assert len({check(result.head, prompts=form, max_tokens=6).counters for form in forms}) == 1


def test_a_dataset_is_read_as_it_is_selected(settings):
    table = datasets.Dataset.from_list([chat(f"{number} why", "tea") for number in range(30)])
    recipe = load_recipe(settings | {"data.train": [{"path": table.select(range(7)), "weight": 2}, table]})
    assert [report.rows for report in split_of(recipe).corpus.reports] == [7, 30]


def test_pictures_in_memory_are_those_in_files(verifier_folder, tmp_path):
    picture().save(tmp_path / "a.png")
    in_file = [chat(f"<image>{number}", "tea", images=["a.png"]) for number in range(3)]
    recipe = small_recipe(verifier_folder("qwen3_vl"), write_rows(tmp_path / "rows.jsonl", in_file))
    in_memory = [row | {"images": [picture()]} for row in in_file]
    wanted = split_of(recipe).corpus[0]
    for rows in (in_memory, datasets.Dataset.from_list(in_memory)):
        assert split_of(load_recipe(recipe, {"data.train": rows})).corpus[0].input_ids == wanted.input_ids
    with pytest.raises(UserError, match="row at index 1: it holds a set"):
        load_recipe(recipe, {"data.train": [in_file[0], {"messages": {1}}]})


def test_regenerate_takes_a_dict(settings, tmp_path):
    given = settings | {"data.train": [chat("why"), chat("red")]}
    assert regenerate(given, tmp_path / "own.jsonl", transformers=True, max_tokens=4).rows == 2


def test_dir_shows_the_public_names():
    assert [name for name in dir(draftsmith) if not name.startswith("_")] == sorted(draftsmith.__all__)


@pytest.mark.long
def test_a_type_checker_sees_the_public_names(tmp_path):
    program = "import draftsmith as d\n" + "".join(f"reveal_type(d.{name})\n" for name in draftsmith.__all__)
    (tmp_path / "program.py").write_text(f"{program}d.trian")
    command = [sys.executable, "-m", "mypy", tmp_path / "program.py"]
    printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert printed.count('Revealed type is "def (') == len(draftsmith.__all__)
    assert 'has no attribute "trian"' in printed


def test_bare_lists_of_messages_are_rows_and_a_mistyped_source_is_not(settings):
    (source,) = load_recipe(settings | {"data.train": [row["messages"] for row in random_rows(5)]}).data.train
    assert len(read_rows(Path(source.path))) == 5
    with pytest.raises(UserError, match="file"):
        load_recipe(settings | {"data.train": [{"file": "a.jsonl", "weight": 2}]})
    with pytest.raises(UserError, match=r"dataset\['train'\]"):
        load_recipe(settings | {"data.train": datasets.DatasetDict(train=datasets.Dataset.from_list([chat("a")]))})


def test_category_0_is_a_category():
    rows = [{"prompt": "a", "category": 0}, {"prompt": "b"}]
    assert [row.category for row in read_prompts(prompts_source(rows)).rows] == ["0", "none"]


def test_prompts_take_the_options_of_a_source(tmp_path):
    rows = [
        {"frage": f"Wer {number}?", "document": "A long letter from the bank, about a loan."} for number in range(3)
    ]
    path = write_rows(tmp_path / "{a}.jsonl", rows)
    options = {"path": path, "columns": {"prompt": "frage"}, "ignore": "document", "rows": 2}
    typed = f"{{path: '{path}', columns: {{prompt: frage}}, ignore: document, rows: 2}}"
    for given in (options, typed):
        prompts = read_prompts(prompts_source(given))
        assert (len(prompts.rows), prompts.skipped) == (2, [])
    assert prompts_source("{2024}/{a}").path == "{2024}/{a}"
    with pytest.raises(draftsmith.UserError, match=r"Unknown setting 'prompts\.ask'"):
        prompts_source("{path: scans, ask: Read it.}")
