"""That the benchmarks still run, at sizes too small to time."""

import json
import subprocess
import sys

import pytest

from tests.support.processes import ROOT

SMALL_STEP = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))  # as if they were not installed
sys.argv[1:] = ["--json", "--repeats=1"]
import step
step.CPU_WORKLOADS = [step.Workload("small", 2, 24, 0.5, 2)]
step.main()
"""
BEYOND_TRANSFORMERS = ["speculators", "pydantic", "datasets", "omegaconf", "accelerate", "PIL", "torchvision"]


@pytest.mark.parametrize("absent", [[], BEYOND_TRANSFORMERS], ids=["with the peer", "torch and transformers alone"])
def test_the_step_benchmark(absent):
    printed = subprocess.check_output([sys.executable, "-c", SMALL_STEP, *absent], cwd=ROOT / "benchmarks")
    (result,) = json.loads(printed)
    assert result["ours"]["peak_mib"] > 0
    if absent:
        assert result["time_ratio"] is result["memory_ratio"] is None
    else:
        assert 0 < result["ours"]["gigaflops"] < result["speculators"]["gigaflops"]
        assert result["time_ratio"] == result["speculators"]["seconds"] / result["ours"]["seconds"]
