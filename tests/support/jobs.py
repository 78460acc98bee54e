"""Jobs in processes of their own: started by `accelerate launch` as users do, or forked, which spares the imports."""

import json
import multiprocessing
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support.processes import ROOT, free_port
from tests.support.rows import read_metrics

SCRIPTS = Path(sys.executable).parent
ON_CPU = {"PATH": f"{SCRIPTS}{os.pathsep}{os.environ['PATH']}", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    [
        "draftsmith.training.train",
        "matplotlib.figure",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "tests.support.verifiers",
    ]
)
ROUNDING = 1e-4


def launch(config, words, *flags, **variables):
    command = [SCRIPTS / "accelerate", "launch", "--config_file", ROOT / "train" / config, "--num_processes", "2"]
    command += ["--main_process_port", str(free_port()), *flags, ROOT / "train" / "eagle3.py", "recipe=smollm2_135m"]
    environment = os.environ | ON_CPU | variables
    return subprocess.Popen(
        [*command, *words], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def succeed(process):
    printed = process.communicate(timeout=400)[0]
    assert process.returncode == 0, printed
    return printed


def zero(stage):
    """What `accelerate launch` sets for a DeepSpeed config."""
    return {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": str(stage)}


@dataclass
class Forked:
    ranks: list
    log: Path

    def wait(self):
        """Each rank's exit status."""
        for process in self.ranks:
            process.join(180)
            process.kill()
        return [process.exitcode for process in self.ranks]

    def succeed(self):
        assert self.wait() == [0] * len(self.ranks), self.log.read_text()
        return self.log.read_text()

    def until(self, condition):
        """Wait for it, and say whether the job still runs."""
        while self.ranks[0].is_alive() and not condition():
            time.sleep(0.001)
        return self.ranks[0].is_alive()


def fork(words, folder, ranks=1, fault=None, command=("train",), nodes=1, **variables):
    """Run into `folder`. Every rank first calls `fault`, a function of a module."""
    log, processes, port = folder.with_suffix(".log"), [], free_port()
    log.write_text("")
    for rank in range(ranks):
        placed = {"RANK": rank, "LOCAL_RANK": rank % (ranks // nodes), "WORLD_SIZE": ranks}
        placed |= {"LOCAL_WORLD_SIZE": ranks // nodes}
        placed |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        environment = os.environ | ON_CPU | variables | ({k: str(v) for k, v in placed.items()} if ranks > 1 else {})
        arguments = [*command, "recipe=smollm2_135m", *words, f"output_dir={folder}"]
        processes.append(FORKS.Process(target=_main, args=(arguments, environment, log, fault)))
        processes[-1].start()
    return Forked(processes, log)


def _main(arguments, environment, log, fault):
    import torch

    from draftsmith.cli import main

    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    if fault:
        fault()
    main(arguments)


def launched_as(folder):
    got = json.loads((folder / "run.json").read_text())["launch"]
    return got["world_size"], got["wrapper"], got["zero_stage"], got["verifier_shards"]


def steps_logged(folder):
    return (folder / "metrics.jsonl").read_text().count("\n") if (folder / "metrics.jsonl").exists() else 0


def last_state(folder):
    """The weights and the optimizer's moments in the last checkpoint."""
    last = max((folder / "checkpoints").glob("step-*"))
    return load_file(last / "model.safetensors") | load_file(last / "optimizer.safetensors")


def state_error(folder, other):
    """The largest relative distance between two runs' last tensors of the same name."""
    ours, theirs = last_state(folder), last_state(other)
    assert ours.keys() == theirs.keys()
    return max(float((ours[n].double() - theirs[n].double()).norm() / theirs[n].double().norm()) for n in ours)


def assert_same_run(folder, alone):
    ours, theirs = read_metrics(folder), read_metrics(alone)
    assert len(theirs) >= 6
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in ours] == pytest.approx([line[key] for line in theirs], rel=ROUNDING)
    assert ours[-1]["validation"] == theirs[-1]["validation"]
    assert state_error(folder, alone) < ROUNDING


def set_command_line(words):
    sys.argv[1:] = words


def stop_after(step):
    """A fault: SIGTERM reaches only the last rank, so that the job stops after that step."""
    import signal

    from draftsmith.training.faults import Watchdog

    inspect = Watchdog.inspect

    def signalled(self, *arguments):
        rank, size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        if self.progress.step == step - (size > 1) and rank == size - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return inspect(self, *arguments)

    Watchdog.inspect = signalled
