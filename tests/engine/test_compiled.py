"""The main job through the real compiler: it learns what the uncompiled one does, and vLLM delivers what it reports."""

import json

import pytest

from draftsmith import load_recipe, train
from draftsmith.files import BUNDLED_DATA
from tests.support import vllm
from tests.support.jobs import launch, launched_as, succeed
from tests.support.rows import read_metrics, read_rows, small_settings, write_rows
from tests.support.trained import own_answers

pytestmark = [pytest.mark.vllm, pytest.mark.slow]
OF_TEXT = ["packing the conversations", "compiling the verifier"]
COMPILED = ["verifier.compile=true", "train.compile=true"]


def assert_as_uncompiled(folder, uncompiled, fast_paths):
    """Returns the counters that the run reports for its head."""
    ours, theirs = ([line["loss"] for line in read_metrics(run)] for run in (folder, uncompiled))
    print("largest relative difference of a loss:", max(abs(a / b - 1) for a, b in zip(ours, theirs, strict=True)))
    assert ours == pytest.approx(theirs, rel=1e-3)
    assert json.loads((folder / "run.json").read_text())["launch"]["fast_paths"] == fast_paths
    score = json.loads((folder / "head" / "draftsmith.json").read_text())["validation"]
    assert 0 < score["accepted_per_position"][-1] < score["drafts"]
    return {key: score[key] for key in ("drafts", "accepted_per_position")}


def test_smollm2(tmp_path):
    rows = read_rows(BUNDLED_DATA["bundled:sample"])[-6:]
    words = [f"data.validation={write_rows(tmp_path / 'held_out.jsonl', rows)}", "validation.max_tokens=48"]
    words += ["data.train={path: 'bundled:sample', rows: 60}"]
    for name, more in (("plain", []), ("compiled", COMPILED)):
        recipe = load_recipe("smollm2_135m", [*words, *more, f"output_dir={tmp_path / name}"])
        head = train(recipe).head
    reported = assert_as_uncompiled(head.parent, tmp_path / "plain", [*OF_TEXT, "compiling the head"])

    conversations = [row["messages"][: [m["role"] for m in row["messages"]].index("assistant")] for row in rows]
    assert vllm.generate(recipe.verifier.name, head, conversations, 48)["counters"][-1] == reported


@pytest.mark.parametrize("shards", [1, 2])
def test_qwen3_vl_with_pictures_on_two_ranks(shards, verifier_folder, tmp_path):
    verifier = verifier_folder("qwen3_vl")
    rows = own_answers(verifier, tmp_path, 24, 16)
    words = small_settings(verifier, write_rows(tmp_path / "rows.jsonl", rows), "unused")
    words += [f"data.validation={write_rows(tmp_path / 'held_out.jsonl', rows[:6])}", "validation.prompts=6"]
    words += ["validation.max_tokens=16", "train.teacher_temperature=0.02", "train.learning_rate=0.02"]
    words += ["train.epochs=8", "train.tokens_per_update=512", f"verifier.shard={shards > 1}"]
    for name, more in (("plain", []), ("compiled", COMPILED)):
        succeed(launch("ddp.yaml", [*words, *more, f"output_dir={tmp_path / name}"]))
        assert launched_as(tmp_path / name) == (2, "DistributedDataParallel", None, shards)
    paths = [
        *OF_TEXT,
        "packing the image chats",
        "packing the pictures",
        "compiling the vision tower",
        "compiling the head",
    ]
    reported = assert_as_uncompiled(tmp_path / "compiled", tmp_path / "plain", paths)

    prompts = [vllm.first_turn(row) for row in rows[:6]]
    assert vllm.generate(verifier, tmp_path / "compiled" / "head", prompts, 16, v2=True)["counters"][-1] == reported
