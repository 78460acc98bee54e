from pathlib import Path

import pytest

from draftsmith import UserError
from draftsmith.recipe.grid import expand, split_words
from draftsmith.recipe.loading import read_settings


def runs(*words):
    single, grid = split_words(words)
    folder, recipes = expand(read_settings("smollm2_135m", single), grid)
    assert {Path(recipe.output_dir).parent for recipe in recipes} == {Path(folder)}
    return {Path(recipe.output_dir).name: recipe for recipe in recipes}


def test_every_combination_gets_a_folder_whatever_the_order_and_the_spelling():
    by_name = runs("train.learning_rate=1e-3,3e-3", "train.ttt_steps=3,5", "train.epochs=1")
    assert {name: (r.train.learning_rate, r.train.ttt_steps, r.train.epochs) for name, r in by_name.items()} == {
        "learning_rate-0.001_ttt_steps-3": (0.001, 3, 1),
        "learning_rate-0.001_ttt_steps-5": (0.001, 5, 1),
        "learning_rate-0.003_ttt_steps-3": (0.003, 3, 1),
        "learning_rate-0.003_ttt_steps-5": (0.003, 5, 1),
    }
    assert runs("train.epochs=1", "train.ttt_steps=5,3,3", "train.learning_rate=0.003,0.001") == by_name


def test_a_comma_in_brackets_belongs_to_its_value():
    by_name = runs("head.aux_layers=[2,15,27],[1,2],null", "data.train=[a.jsonl,b.jsonl]", "engine.urls=a,b")
    assert [recipe.head.aux_layers for recipe in by_name.values()] == [[2, 15, 27], [1, 2], None]
    assert {(len(recipe.data.train), len(recipe.engine.urls)) for recipe in by_name.values()} == {(2, 2)}


def test_a_setting_of_one_kind_of_head_varies_only_that_kind():
    assert sorted(runs("head.kind=eagle3,dspark", "head.layers=1,2", "train.ttt_steps=3,5")) == [
        *("kind-dspark_layers-1", "kind-dspark_layers-2", "kind-eagle3_ttt_steps-3", "kind-eagle3_ttt_steps-5")
    ]


def test_paths_become_distinct_names_within_the_sweeps_folder():
    assert len(runs("data.train=../a/x.jsonl,../b/x.jsonl,../B/x.jsonl")) == 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["train.epochs=1"], "needs a setting with several values"),
        (["train.epochs=1,"], "has an empty value"),
        (["train.lr=1,2"], "Did you mean 'train.learning_rate'"),
        (["train.epochs=1,many"], "train.epochs: "),
        ([f"{key}=1,2,3,4,5" for key in ("seed", "train.epochs", "train.ttt_steps")], "125 runs"),
    ],
)
def test_a_mistake_is_named(words, message):
    with pytest.raises(UserError, match=message):
        runs(*words)


def test_a_setting_of_a_swept_source_holds_for_each_source():
    recipes = runs("data.train.rows=500", "data.train=a.jsonl,b.jsonl").values()
    assert [(source.path, source.rows) for r in recipes for source in r.data.train] == [
        ("a.jsonl", 500),
        ("b.jsonl", 500),
    ]
