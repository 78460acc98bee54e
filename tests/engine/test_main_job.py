"""Bare prompts -> a served head, on two ranks that each have a real vLLM server which the run starts."""

import json
import re
import time
from contextlib import suppress

import psutil
import pytest

from draftsmith.files import BUNDLED_DATA
from tests.support import vllm
from tests.support.jobs import launch, launched_as, succeed
from tests.support.rows import chat, random_rows, read_rows, small_settings, write_rows

pytestmark = [pytest.mark.vllm, pytest.mark.slow]
ENGINE = [f"engine.vllm={vllm.BIN / 'vllm'}", "engine.args=--dtype=float32 --enforce-eager"]


def processes_of(cache):
    """The job's processes, whoever their parent is by now."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("DRAFTSMITH_CACHE") == str(cache):
                found.append(process)
    return found


def train_through_a_kill(words, folder):
    """Returns the serve line, and the counters that the run has reported."""
    cache, run = folder / "cache", folder / "run"
    # vLLM renames its processes, which hides their environment unless SPT_NOENV is set.
    variables = vllm.environment() | {"DRAFTSMITH_CACHE": str(cache), "SPT_NOENV": "1"}
    del variables["VLLM_ENABLE_V1_MULTIPROCESSING"]  # as for users, each server has an engine process and a worker
    words = [*words, *ENGINE, f"output_dir={run}"]

    killed = launch("ddp.yaml", words, **variables)
    while not any(file.stat().st_size for file in cache.glob("answer-store/*/*.index")):
        assert killed.poll() is None, killed.communicate()[0]
        time.sleep(0.01)
    assert sum("serve" in process.cmdline() for process in processes_of(cache)) >= 2
    assert sum(process.name().startswith("VLLM::") for process in processes_of(cache)) >= 2
    for process in [psutil.Process(killed.pid), *psutil.Process(killed.pid).children()]:  # the launcher and its ranks
        process.kill()
    deadline = time.monotonic() + 30
    while processes_of(cache) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not processes_of(cache)
    killed.communicate()

    printed = succeed(launch("ddp.yaml", words, **variables))
    print(printed)
    assert "Starting vLLM 2 times" in printed
    logs = [log.read_text() for log in cache.glob("answer-store/vllm-*.log")]
    assert [bool(re.search("POST /v1/chat/completions.* 200", log)) for log in logs] == [True, True]
    assert not processes_of(cache)
    assert launched_as(run)[:2] == (2, "DistributedDataParallel")
    scores = json.loads((run / "head" / "draftsmith.json").read_text())["validation"]
    assert 0 < scores["accepted_per_position"][0] < scores["drafts"]
    serve_line = re.search("^vllm serve .*", printed, re.M)[0]
    return serve_line, {key: scores[key] for key in ("drafts", "accepted_per_position")}


def test_smollm2(tmp_path):
    questions = [row["messages"][:1] for row in read_rows(BUNDLED_DATA["bundled:sample"])]
    rows = [{"messages": messages} for messages in questions if messages[0]["role"] == "user"][:86]
    words = [f"data.train={write_rows(tmp_path / 'prompts.jsonl', rows[6:])}", "engine.max_tokens=64"]
    words += [f"data.validation={write_rows(tmp_path / 'held_out.jsonl', rows[:6])}", "validation.max_tokens=48"]
    serve_line, reported = train_through_a_kill([*words, "train.tokens_per_update=2048"], tmp_path)

    with vllm.serving(serve_line, tmp_path / "served.log") as server:
        for row in rows[:6]:
            vllm.ask(server, row["messages"], 48)
        time.sleep(1)  # the last round's counters follow its reply
        print(reported)
        assert vllm.server_counters(server) == reported


def test_image_prompts_on_a_small_qwen3_vl(verifier_folder, tmp_path):
    verifier = verifier_folder("qwen3_vl")
    rows = [chat(row["messages"][0]["content"], images=row["images"]) for row in random_rows(306, 0, tmp_path)]
    words = small_settings(verifier, write_rows(tmp_path / "prompts.jsonl", rows[6:]), "unused")
    words += [f"data.validation={write_rows(tmp_path / 'held_out.jsonl', rows[:6])}", "validation.prompts=6"]
    words += ["validation.max_tokens=16", "engine.max_tokens=16", "train.tokens_per_update=512"]
    words += ["train.teacher_temperature=0.02", "train.learning_rate=0.02", "data.max_bad_share=0.5"]
    _, reported = train_through_a_kill(words, tmp_path)

    served = vllm.generate(verifier, tmp_path / "run" / "head", [vllm.first_turn(row) for row in rows[:6]], 16, v2=True)
    print(reported)
    assert served["counters"][-1] == reported
