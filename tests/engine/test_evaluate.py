import math

import pytest

from draftsmith import check, evaluate, train
from draftsmith.engine.counters import Counters
from draftsmith.formats.record import read_record, write_record
from tests.support import vllm
from tests.support.rows import chat, small_recipe, write_rows
from tests.support.trained import own_answers, train_on_own_answers

pytestmark = pytest.mark.vllm


@pytest.fixture(autouse=True)
def cpu_settings(monkeypatch):
    for name, value in vllm.environment().items():
        monkeypatch.setenv(name, value)


def test_evaluate_with_images_and_several_turns_equals_the_prediction(verifier_folder, tmp_path, monkeypatch):
    trained = train_on_own_answers(
        verifier_folder("qwen3_vl"), tmp_path, "verifier.mm_processor_kwargs.max_pixels=7000", prompts=3
    )
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}
    tools = {"messages": [*chat("lamp")["messages"], call, {"role": "tool", "content": "tea"}]}
    prompts = write_rows(
        tmp_path / "prompts.jsonl", [*trained.rows, {"turns": ["red", "why"], "category": "two"}, tools]
    )
    for name, value in vllm.environment(v2=True).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    options = {"prompts": prompts, "max_tokens": 8}
    report = evaluate(
        *(trained.head, tmp_path / "report"),
        **{"draft_tokens": [3], "concurrency": [1], "repeats": 1, "vllm_args": vllm.CPU_ARGUMENTS, **options},
        vllm=str(vllm.BIN / "vllm"),
    )
    (head,), predicted = report["heads"], check(trained.head, **options).counters.as_dict()
    assert head["acceptance"]["interval"] == pytest.approx(predicted.pop("interval"))
    assert {key: head["acceptance"][key] for key in predicted} == predicted
    assert (report["requests"], head["speed"]["1"]["identical_outputs"], head["speed"]["1"]["failed_requests"]) == (
        7,
        7,
        0,
    )
    assert report["vllm_version"].startswith("0.32")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drafts", "temperature", "teacher_temperature"), [("greedy", 0.1, 0.1), ("probabilistic", 0.25, 1)]
)
def test_the_acceptance_at_a_temperature_agrees_with_vllms(
    drafts, temperature, teacher_temperature, verifier_folder, tmp_path
):
    """A random verifier's logits are so close together that these are high temperatures.

    On the V2 runner: the CPU build's V1 runner casts the temperature to an integer when it verifies drafts.
    """
    verifier = verifier_folder("qwen3")
    rows = own_answers(verifier, tmp_path, 30, 16)
    settings = [f"train.teacher_temperature={teacher_temperature}", "train.learning_rate=0.02", "train.epochs=12"]
    result = train(small_recipe(verifier, write_rows(tmp_path / "rows.jsonl", rows), *settings))
    conversations = [vllm.first_turn(row) for row in rows[:4]]

    def predicted(temperature, is_probabilistic):
        write_record(result.head, read_record(result.head).replace(probabilistic_drafts=is_probabilistic))
        prompts = [chat(row["messages"][0]["content"]) for row in rows[:4]] * 100
        return check(result.head, prompts=prompts, max_tokens=16, temperature=temperature).counters

    ours = predicted(temperature, drafts == "probabilistic")
    # What the comparison must be able to tell apart: greedy answers, or the other kind of drafts.
    other = predicted(temperature if drafts == "probabilistic" else 0, False)

    drafting = vllm.speculative_config(result.serve_command) | {"draft_sample_method": drafts}
    engine = {"max_num_seqs": 25, "speculative_config": drafting}
    sampling = {"temperature": temperature, "n": 25}
    served = vllm.generate(verifier, None, conversations, 16, True, sampling, **engine)["counters"][-1]
    theirs = Counters(served["drafts"], tuple(served["accepted_per_position"]))

    # A round accepts n drafts with n^2 = 1 + 3 + 5 + ..., which gives the variance of one round.
    variance = sum((2 * n + 1) * rate for n, rate in enumerate(ours.rates)) - (ours.acceptance_length - 1) ** 2
    error = math.sqrt(variance / ours.drafts + variance / theirs.drafts)
    print(f"Predicted: {ours}\nIn vLLM: {theirs}\nThe other: {other}\nStandard error: {error:.3f}")
    assert ours.drafts > 2 * theirs.drafts
    assert abs(ours.acceptance_length - theirs.acceptance_length) < 4 * error
    assert abs(other.acceptance_length - theirs.acceptance_length) > 4 * error
    assert theirs.acceptance_length > 1 + 4 * error
