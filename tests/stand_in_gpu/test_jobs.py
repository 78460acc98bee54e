"""Whole jobs on several stand-in GPUs, launched as users launch them."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from safetensors.torch import load_file

from tests.support import mock_vllm
from tests.support.processes import ROOT, free_port
from tests.support.rows import chat, random_rows, read_metrics, read_rows, write_rows

pytestmark = pytest.mark.gpu
FAST_PATHS = [
    *("flash attention", "packing the conversations", "compiling the verifier", "packing the image chats"),
    *("packing the pictures", "compiling the vision tower", "compiling the head"),
]


def start(*arguments, gpus):
    command = [sys.executable, "-m", *map(str, arguments)]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpus}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **pipes)


def succeed(process):
    printed = process.communicate(timeout=900)[0]
    assert process.returncode == 0, printed
    return printed


def image_prompts(folder, count):
    rows = random_rows(count, image_folder=folder)
    return write_rows(folder / "rows.jsonl", [chat(r["messages"][0]["content"], images=r["images"]) for r in rows])


def test_the_flagship_recipe_takes_image_prompts_through_a_kill_to_an_export(verifier_folder, tmp_path):
    run, vllm = tmp_path / "run", mock_vllm.install(tmp_path)
    words = [f"verifier.name={verifier_folder('qwen3_vl')}", f"data.train={image_prompts(tmp_path, 60)}"]
    words += [f"output_dir={run}", f"engine.vllm={vllm}", "data.max_length=256", "train.tokens_per_update=512"]
    words += ["validation.prompts=2", "validation.max_tokens=6", "train.save_every=3", "train.max_steps=8"]
    launch = ["accelerate.commands.launch", "--main_process_port", free_port(), "train/eagle3.py", "recipe=qwen3vl_8b"]

    killed = start(*launch, *words, gpus="0,1")
    while killed.poll() is None and not (run / "checkpoints" / "step-000003").exists():
        time.sleep(0.01)
    with suppress(psutil.NoSuchProcess):
        for process in [psutil.Process(killed.pid), *psutil.Process(killed.pid).children(recursive=True)]:
            process.kill()
    printed = killed.communicate()[0]
    assert "Starting vLLM 2 times" in printed, printed
    servers = {server["environment"]["CUDA_VISIBLE_DEVICES"]: server for server in mock_vllm.records(tmp_path)}
    assert {gpu: server["requests"] for gpu, server in servers.items()} == {"0": 30, "1": 30}
    assert "OMP_NUM_THREADS" not in servers["0"]["environment"]

    printed = succeed(start(*launch, *words, gpus="0,1"))
    assert f"Resuming from {run}/checkpoints/step-000003" in printed
    assert "The verifier runs in bfloat16" in printed
    assert not re.search("^(Warning|Fast paths)", printed, re.M), printed
    launched = json.loads((run / "run.json").read_text())["launch"]
    assert (launched["world_size"], launched["device"], launched["wrapper"]) == (2, "cuda", "DistributedDataParallel")
    assert (launched["fast_paths"], launched["fast_paths_off"]) == (FAST_PATHS, {})
    updates = read_metrics(run)
    assert [update["step"] for update in updates] == list(range(1, 9))
    assert updates[-1]["loss"] < updates[0]["loss"]

    printed = succeed(start("draftsmith", "export", run, "--format=plain", "--out", tmp_path / "plain", gpus="0"))
    assert printed.splitlines()[-1].startswith("vllm serve ")
    assert all(weight.isfinite().all() for weight in load_file(tmp_path / "plain" / "model.safetensors").values())


@pytest.mark.parametrize(
    ("arguments", "groups"), [("", list("01234567")), ("-tp 2", ["0,1", "2,3", "4,5", "6,7"])], ids=["alone", "pairs"]
)
def test_regenerate_uses_all_eight_gpus(arguments, groups, verifier_folder, tmp_path):
    words = ["recipe=qwen3vl_8b", f"verifier.name={verifier_folder('qwen3_vl')}", f"--out={tmp_path}/out.jsonl"]
    words += [f"data.train={image_prompts(tmp_path, 16)}", f"--vllm={mock_vllm.install(tmp_path)}"]
    succeed(start("draftsmith", "regenerate", *words, f"--vllm-args={arguments}", gpus="0,1,2,3,4,5,6,7"))
    servers = mock_vllm.records(tmp_path)
    requests = {server["environment"]["CUDA_VISIBLE_DEVICES"]: server["requests"] for server in servers}
    assert requests == dict.fromkeys(groups, 16 // len(groups))
    assert len(read_rows(tmp_path / "out.jsonl")) == 16
    assert not any(psutil.pid_exists(server["pid"]) for server in servers)
