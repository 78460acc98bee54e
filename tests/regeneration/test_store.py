"""The store of answers: what is asked again after an edit, and what is never kept."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from draftsmith import UserError, regenerate, train
from draftsmith.engine import pool, server
from draftsmith.files import digest
from draftsmith.regeneration.store import Shards
from tests.regeneration.chat_server import ChatServer, last_text
from tests.support import mock_vllm
from tests.support.foreign import edit_config, edit_tensors
from tests.support.rows import chat, corpus_of, picture, read_rows, small_recipe, write_rows

LENGTHS = {"a": 2, "b": 5, "c": 9}  # of the answer to each question, in tokens


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(pool, "FIRST_PAUSE_SECONDS", 0.01)


def answer_of_its_length(body):
    length = min(LENGTHS[last_text(body)], body["max_tokens"])
    reason = "stop" if length == LENGTHS[last_text(body)] else "length"
    choice = {"message": {"content": "x" * length}, "finish_reason": reason}
    return json.dumps({"choices": [choice], "usage": {"completion_tokens": length}}).encode()


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def change_weights(folder):
    edit_tensors(folder, lambda tensors: tensors["model.language_model.layers.0.mlp.up_proj.weight"][-1, -1].add_(1))


def change_processor(folder):
    file = folder / "processor_config.json"
    edit_json(file, image_processor=json.loads(file.read_text())["image_processor"] | {"image_mean": [0.1] * 3})


# An edit -> what it does to the verifier's folder, its settings, and which requests it affects.
EDITS = {
    "nothing": (None, [], "none"),
    "training settings": (None, ["train.epochs=7", "seed=3"], "none"),
    "a note beside the weights": (lambda folder: (folder / "README.md").write_text("Ours"), [], "none"),
    "one weight": (change_weights, [], "all"),
    "the config": (lambda folder: edit_config(folder, lambda c: c["text_config"].update(rms_norm_eps=0.1)), [], "all"),
    "the tokenizer": (lambda folder: edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"}), [], "all"),
    "a penalty": (lambda folder: edit_json(folder / "generation_config.json", repetition_penalty=1.2), [], "all"),
    "the precision": (None, ["verifier.dtype=float16"], "all"),
    "the temperature": (None, ["engine.temperature=0.5"], "all"),
    "a template argument": (None, ["data.chat_template_kwargs.mood=dry"], "all"),
    "a server's memory": (None, ["engine.args=--gpu-memory-utilization 0.5"], "none"),
    "the processor": (change_processor, [], "pictures"),
    "the pictures' size": (None, ["verifier.mm_processor_kwargs.max_pixels=5000"], "pictures"),
    "the videos' frames": (None, ["verifier.media_io_kwargs.video.fps=1"], "none"),
}
# A conversation is its questions, and the seed of its picture, if it has one.
conversations = st.lists(
    st.tuples(st.text("abc", min_size=1, max_size=3), st.none() | st.integers(0, 1)), min_size=1, max_size=5
)


def needed_requests(rows, limit):
    """Each request by all that it says, with the limit if that cuts its answer."""
    requests = set()
    for questions, seed in rows:
        history = ()
        for question in questions:
            cut = limit if LENGTHS[question] > limit else None
            requests.add((seed, history, question, cut))
            history += (question, min(LENGTHS[question], limit))
    return requests


def asked_for(rows, limit, verifier, folder, words):
    """The pictures have the same names at every call, whatever they show."""
    data = []
    for number, (questions, seed) in enumerate(rows):
        texts = [text for question in questions for text in (question, "old")]
        if seed is not None:
            picture(seed=seed).save(folder / f"{number}.png")
            texts[0] = [{"type": "image", "image": f"{number}.png"}, {"type": "text", "text": texts[0]}]
        data.append(chat(*texts))
    recipe = small_recipe(verifier, write_rows(folder / "rows.jsonl", data), *words)
    (folder / "out.jsonl").unlink(missing_ok=True)
    with ChatServer(answer_of_its_length) as mock:
        mock.verifiers = (verifier,)
        written = read_rows(regenerate(recipe, folder / "out.jsonl", urls=[mock.url], max_tokens=limit).file)
    answers = [[len(message["content"]) for message in row["messages"][1::2]] for row in written]
    assert answers == [[min(LENGTHS[question], limit) for question in questions] for questions, _ in rows]
    return sorted((len(body["messages"]), last_text(body)) for body in mock.bodies)


def as_asked(requests):
    return sorted((len(history) + 1, question) for _, history, question, _ in requests)


def with_every_edit(test):
    rows = [("ab", None), ("ac", None), ("a", 0)]
    for edit in EDITS:
        test = example(before=rows, added=[], kept=3, limits=(6, 6), edit=edit)(test)
    return test


@with_every_edit
@settings(max_examples=25)
@given(
    before=conversations,
    added=conversations,
    kept=st.integers(0, 5),
    limits=st.tuples(*[st.sampled_from([3, 6, 20])] * 2),
    edit=st.sampled_from([*EDITS, *["nothing"] * 12]),
)
def test_after_any_edit_exactly_the_affected_requests_are_asked_again(
    before, added, kept, limits, edit, verifier_folder
):
    change_files, words, affected = EDITS[edit]
    after = added + before[:kept][::-1]
    if edit == "the temperature":  # a row that is repeated then gets a sample of its own
        after = list(dict.fromkeys(after))
    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, DRAFTSMITH_CACHE=f"{scratch}/cache"):
        folder = Path(scratch)
        verifier = shutil.copytree(verifier_folder("qwen3_vl"), folder / "verifier")
        stored = needed_requests(before, limits[0])
        assert asked_for(before, limits[0], verifier, folder, []) == as_asked(stored)

        verifier = verifier.rename(folder / "moved")
        if change_files:
            change_files(verifier)
        still_valid = {"none": stored, "all": set(), "pictures": {key for key in stored if key[0] is None}}[affected]
        assert asked_for(after, limits[1], verifier, folder, words) == as_asked(
            needed_requests(after, limits[1]) - still_valid
        )


@pytest.fixture
def recipe_of(verifier_folder, tmp_path):
    return lambda rows, *words: small_recipe(verifier_folder("qwen3"), write_rows(tmp_path / "in.jsonl", rows), *words)


def test_train_and_regenerate_share_their_answers(recipe_of, tmp_path):
    rows = [chat(f"q{number}") for number in range(22)]
    with ChatServer() as mock:
        regenerate(recipe_of(rows[:20]), tmp_path / "first.jsonl", urls=[mock.url])
        train(recipe_of(rows[:21], f"engine.urls={mock.url}", "train.max_steps=1"))
        regenerate(recipe_of(rows), tmp_path / "second.jsonl", urls=[mock.url])
    assert sorted(map(last_text, mock.bodies)) == sorted(f"q{number}" for number in range(22))


def test_a_repeated_row_gets_a_sample_of_its_own_and_keeps_it(recipe_of, tmp_path):
    with ChatServer(lambda body: {"content": os.urandom(8).hex()}) as mock:
        files = [
            regenerate(recipe_of([chat("a")] * count), tmp_path / f"{count}.jsonl", urls=[mock.url], temperature=1).file
            for count in (3, 4)
        ]
    three, four = ([row["messages"][1]["content"] for row in read_rows(file)] for file in files)
    assert four[:3] == three
    assert len(set(four)) == len(mock.bodies) == 4


def test_a_request_that_fails_is_not_sent_again_for_each_row_that_needs_it(recipe_of, tmp_path):
    rows = [chat("b"), *(chat("a", "old", f"q{number}") for number in range(9))]
    with ChatServer(lambda body: 400 if last_text(body) == "a" else 0) as mock:
        result = regenerate(recipe_of(rows, "data.max_bad_share=1"), tmp_path / "out.jsonl", urls=[mock.url])
    assert (result.rows, result.failed_rows, len(mock.bodies)) == (1, 9, 4)


def test_one_bad_sample_of_a_shared_request_costs_one_row(recipe_of, tmp_path):
    rows = [chat("a", "old", f"q{number}") for number in range(30)]
    with ChatServer(lambda body: {"content": " " if len(mock.bodies) == 1 else "b"}) as mock:
        assert regenerate(recipe_of(rows), tmp_path / "out.jsonl", urls=[mock.url], temperature=1).rows == 29


def test_a_repeated_row_that_has_failed_is_asked_again_and_takes_no_other_sample(recipe_of, tmp_path):
    recipe = recipe_of([chat("a")] * 3, "data.max_bad_share=0.5")
    with ChatServer(lambda body: 400 if len(mock.bodies) == 1 else {"content": str(len(mock.bodies))}) as mock:
        for _ in range(2):
            out = regenerate(recipe, tmp_path / "out.jsonl", urls=[mock.url], temperature=1, concurrency=1).file
    assert [row["messages"][1]["content"] for row in read_rows(out)] == ["4", "2", "3"]


def test_a_row_whose_answers_have_other_places_is_another_row(recipe_of, tmp_path):
    edited = {"messages": [{"role": "user", "content": text} for text in "ab"]}
    with ChatServer() as mock:
        regenerate(recipe_of([chat("a", "old", "b")]), tmp_path / "out.jsonl", urls=[mock.url])
        with pytest.raises(UserError, match="would lose 1 row"):
            regenerate(recipe_of([edited]), tmp_path / "out.jsonl", urls=[mock.url])


def test_a_server_that_is_told_to_change_the_model_has_answers_of_its_own(recipe_of, tmp_path):
    program = mock_vllm.install(tmp_path)
    for number, arguments in enumerate(["", "--max-num-seqs 8", "--quantization fp8", "--quantization fp8 --seed 1"]):
        regenerate(recipe_of([chat("a")]), tmp_path / f"{number}.jsonl", vllm=program, vllm_args=arguments.split())
    assert sorted("fp8" in started["arguments"] for started in mock_vllm.records(tmp_path)) == [False, True]


def reply(**choice):
    return json.dumps({"choices": [{"message": {"content": "a"}, "finish_reason": "stop"} | choice]}).encode()


BAD_REPLIES = {
    "answer is empty": reply(message={"content": ""}),
    "answer is empty: message": reply(message={"content": "\n\n<|im_end|>"}),
    "a filter has cut off": reply(finish_reason="content_filter"),
    "its finish_reason is None": reply(finish_reason=None),
    "a token that the verifier lacks": reply(token_ids=[65, 10**6]),
    "token_ids.0: Input should be greater": reply(token_ids=[-1]),
    "token_ids: Input should be a valid array": reply(token_ids="abc"),
    "recursion limit": b'{"choices": [{"message": {"content": ' + b"[" * 9999,
    "its reply has over": b" " * (2 << 20),
}


@pytest.mark.parametrize("cause", BAD_REPLIES)
def test_a_bad_reply_fails_its_row_and_is_not_stored(cause, recipe_of, tmp_path, monkeypatch):
    monkeypatch.setattr(server, "MAX_REPLY_BYTES", 1 << 20)
    recipe = recipe_of([chat("a", "old")])
    with ChatServer(lambda body: BAD_REPLIES[cause]) as broken, pytest.raises(UserError, match=cause):
        regenerate(recipe, tmp_path / "out.jsonl", urls=[broken.url], retries=0)
    with ChatServer() as sound:
        (row,) = read_rows(regenerate(recipe, tmp_path / "out.jsonl", urls=[sound.url]).file)
    assert row["messages"][1]["content"] == "re: a"


def test_a_server_of_another_model_is_asked_for_no_answer(recipe_of, verifier_folder, tmp_path):
    with ChatServer(lambda body: 404) as mock, pytest.raises(UserError, match="has not shown that it is"):
        mock.verifiers = (verifier_folder("granite"),)
        regenerate(recipe_of([chat("a")]), tmp_path / "out.jsonl", urls=[mock.url], retries=0)
    assert not any("messages" in body for body in mock.bodies)


@given(st.sampled_from(["lines", "index"]), st.integers(0, 200), st.booleans())
def test_a_kill_or_damage_at_any_byte_costs_only_the_values_that_it_touches(kind, place, is_cut):
    values = {digest(number): {"answer": "x" * number} for number in range(6)}
    with tempfile.TemporaryDirectory() as scratch:
        shards = Shards(Path(scratch))
        for key, value in values.items():
            shards.put(key, value)
        shards.close()
        (file,) = Path(scratch).glob(f"*.{kind}")
        content = bytearray(file.read_bytes())
        place %= len(content)
        touched = content[:place].count(b"\n") if kind == "lines" else place // 16
        content[place] ^= 0x55
        file.write_bytes(content[:place] if is_cut else content)

        shards.refresh()
        lost = range(touched, 6) if is_cut else [touched]
        expected = [None if number in lost else value for number, value in enumerate(values.values())]
        assert [shards.get(key) for key in values] == expected


def test_a_server_that_sizes_pictures_otherwise_has_no_answer_kept(verifier_folder, tmp_path):
    picture(160, 160).save(tmp_path / "a.png")
    data = write_rows(tmp_path / "in.jsonl", [chat("<image>a", "old", images=["a.png"])])
    served = corpus_of(small_recipe(verifier_folder("qwen3_vl"), data)).prompt(0).input_ids
    with ChatServer(lambda body: json.dumps(json.loads(reply()) | {"prompt_token_ids": served}).encode()) as mock:
        smaller = small_recipe(verifier_folder("qwen3_vl"), data, "verifier.mm_processor_kwargs.max_pixels=5000")
        for _ in range(2):
            with pytest.raises(UserError, match="Start it with --mm-processor-kwargs"):
                regenerate(smaller, tmp_path / "out.jsonl", urls=[mock.url])
        assert regenerate(small_recipe(verifier_folder("qwen3_vl"), data), tmp_path / "out.jsonl", urls=[mock.url]).rows
    assert len(mock.bodies) == 3


def test_after_a_failover_the_server_that_sized_the_picture_is_named(verifier_folder, tmp_path):
    picture(160, 160).save(tmp_path / "a.png")
    data = write_rows(tmp_path / "in.jsonl", [chat("<image>a", "old", images=["a.png"])])
    served = corpus_of(small_recipe(verifier_folder("qwen3_vl"), data)).prompt(0).input_ids
    answer = json.dumps(json.loads(reply()) | {"prompt_token_ids": served}).encode()
    smaller = small_recipe(verifier_folder("qwen3_vl"), data, "verifier.mm_processor_kwargs.max_pixels=5000")
    with (
        ChatServer(lambda body: 503) as failing,
        ChatServer(lambda body: answer) as other,
        pytest.raises(UserError, match=f":{other.server_port} gives a request's media"),
    ):
        regenerate(smaller, tmp_path / "out.jsonl", urls=[failing.url, other.url])
    assert len(failing.bodies) == 1


def test_an_answer_is_cut_only_by_the_context_or_a_loop(recipe_of, tmp_path):
    looping = {"content": "ab" * 900, "finish_reason": "repetition"}
    recipe = recipe_of([chat("loop"), chat("long")], "data.max_length=null")
    with ChatServer(lambda body: dict(looping) if last_text(body) == "loop" else {"content": "ab" * 900}) as mock:
        out = regenerate(recipe, tmp_path / "out.jsonl", urls=[mock.url]).file
    assert all("max_tokens" not in body and body["repetition_detection"] for body in mock.bodies)
    requests = corpus_of(recipe_of(read_rows(out), "data.max_length=null")).requests
    assert (requests.ends - requests.starts).tolist() == [1024, 1801]
