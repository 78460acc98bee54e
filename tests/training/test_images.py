import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from draftsmith import UserError, load_head, load_recipe, train
from draftsmith.data.corpus import Corpus
from draftsmith.training.batches import BatchLoader
from draftsmith.verifier.hooks import Verifier
from draftsmith.verifier.sources import HookSource
from tests.support.processes import ROOT
from tests.support.rows import ANY_FAMILY, random_rows, read_metrics, small_recipe, write_rows


@pytest.fixture
def recipe_of(verifier_folder, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", random_rows(12, image_folder=tmp_path))
    return lambda *overrides: small_recipe(verifier_folder("qwen3_vl"), data, *overrides)


@pytest.mark.long
def test_the_qwen3vl_8b_command_with_a_small_verifier(recipe_of, tmp_path):
    small = recipe_of()
    command = [Path(sys.executable).parent / "accelerate", "launch", ROOT / "train" / "eagle3.py", "recipe=qwen3vl_8b"]
    command += [f"verifier.name={small.verifier.name}", f"data.train={small.data.train[0].path}", "train.max_steps=2"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert printed.splitlines()[-1].startswith(f"vllm serve {small.verifier.name} --speculative-config")
    head = tmp_path / "runs" / "qwen3vl_8b" / "head"
    assert load_head(head).spec.aux_layers == (2, 4, 5)
    assert "mrope" not in (head / "config.json").read_text()


def test_pixels_are_decoded_in_workers_and_only_until_the_states_are_stored(recipe_of, tmp_path, monkeypatch):
    decode, log = Corpus.pixel_inputs, tmp_path / "decodes"

    def logged(*arguments):
        with log.open("a") as file:
            file.write(f"{os.getpid()}\n")
        return decode(*arguments)

    monkeypatch.setattr(Corpus, "pixel_inputs", logged)
    result = train(recipe_of("data.workers=1", "train.epochs=4", "verifier.mm_processor_kwargs.max_pixels=9999"))
    processes = log.read_text().split()
    assert processes.count(str(os.getpid())) == 1  # the held-out prompts
    assert 1 < len(processes) < len(read_metrics(result.head.parent))
    assert json.loads((result.head / "draftsmith.json").read_text())["mm_processor_kwargs"] == {"max_pixels": 9999}


def test_workers_hand_over_their_packs_without_shared_memory(recipe_of, tmp_path, monkeypatch):
    """A container has 64 MB of it by default, which is less than one pack of pictures."""

    def no_space(*arguments):
        raise RuntimeError("unable to allocate shared memory(shm): No space left on device")

    alone = train(recipe_of(f"output_dir={tmp_path}/alone"))
    monkeypatch.setattr(torch.UntypedStorage, "_share_fd_cpu_", no_space)
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=0))
    loaders, load = [], BatchLoader.load
    monkeypatch.setattr(BatchLoader, "load", lambda loader, *packs: loaders.append(loader) or load(loader, *packs))
    result = train(recipe_of("data.workers=null"))
    assert loaders[0].workers > 0
    assert [update["loss"] for update in result.history] == [update["loss"] for update in alone.history]


def test_pixels_leave_the_workers_in_the_verifiers_dtype(recipe_of, monkeypatch):
    states, arrived = HookSource.states, set()

    def noted(self, requests):
        for request in requests:
            if request.key:  # not the validation prompts, which no worker reads
                arrived.update((name, tensor.dtype) for name, tensor in request.pack.pixel_inputs.items())
            yield from states(self, [request])

    monkeypatch.setattr(HookSource, "states", noted)
    train(recipe_of("data.workers=1", "verifier.dtype=bfloat16", "train.max_steps=2"))
    assert arrived == {("pixel_values", torch.bfloat16), ("image_grid_thw", torch.int64)}


def test_an_image_that_vanishes_during_the_run_is_named(recipe_of, tmp_path, monkeypatch):
    validation = write_rows(tmp_path / "text.jsonl", random_rows(1, seed=5))
    monkeypatch.setattr(Verifier, "check_vision", lambda *arguments: (tmp_path / "0-4-0.png").unlink())
    with pytest.raises(UserError, match=r"^\S+ line 5: missing image: \S+0-4-0\.png"):
        train(recipe_of("data.workers=1", f"data.validation={validation}", f"output_dir={tmp_path}/second"))


def unmarked(inputs):
    """Positions that count an image's tokens as text."""
    return {"position_ids": torch.arange(inputs["input_ids"].shape[1])[None]}


def test_images_that_a_pack_gets_wrong_run_one_conversation_at_a_time(recipe_of, tmp_path, monkeypatch):
    packed = train(recipe_of("train.max_steps=2"))
    monkeypatch.setattr(Verifier, "_positions", lambda self, pack: pack.positions[None])
    singly = train(recipe_of("train.max_steps=2", f"output_dir={tmp_path}/singly"))
    losses = [[line["loss"] for line in read_metrics(run.head.parent)] for run in (packed, singly)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_capture_that_is_wrong_on_images_is_refused_at_start_up(recipe_of, monkeypatch):
    monkeypatch.setattr(Verifier, "_positions", lambda self, pack: pack.positions[None])
    monkeypatch.setattr("draftsmith.verifier.hooks.with_token_types", lambda model, inputs: inputs | unmarked(inputs))
    with pytest.raises(UserError, match="cannot capture Qwen3VLForConditionalGeneration exactly on images"):
        train(recipe_of())


@pytest.mark.slow
def test_the_loss_falls_on_real_pictures_with_a_real_verifier(reference_dir, tmp_path, capsys):
    words = ["verifier.name=HuggingFaceTB/SmolVLM-256M-Instruct", f"data.train={reference_dir}/datasets/mllm_demo.json"]
    words += ["verifier.mm_processor_kwargs={size: {longest_edge: 1024}}"]  # up to five tiles an image
    words += [
        ANY_FAMILY,
        "train.epochs=25",
        "train.learning_rate=3e-3",
        "validation.max_tokens=24",
        "head.draft_vocab_size=4096",
        f"output_dir={tmp_path}",
    ]
    train(load_recipe("qwen3vl_2b", words))
    printed, losses = capsys.readouterr().out, [line["loss"] for line in read_metrics(tmp_path)]
    print(printed, losses)
    assert re.match(r"Warning: vLLM [\d.]+ will not start: its class for Idefics3\w+ has no Eagle3 support", printed)
    assert losses[-1] < losses[0] / 2
