"""That the benchmarks still run, at sizes too small to time, and that the estimate counts what it says."""

import json
import re
import subprocess
import sys
import time

import psutil
import pytest
import torch

from tests.support import mock_vllm
from tests.support.jobs import ON_CPU
from tests.support.processes import ROOT
from tests.support.rows import chat, write_rows

WITHOUT_PACKAGES = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))  # as if they were not installed
sys.argv[1:] = ["--json", "--repeats=1", "--small"]
import step
step.main()
"""
BEYOND_TRANSFORMERS = ["speculators", "pydantic", "datasets", "omegaconf", "accelerate", "PIL", "torchvision"]


@pytest.fixture
def benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


@pytest.mark.long
@pytest.mark.parametrize("absent", [[], BEYOND_TRANSFORMERS], ids=["with the peer", "torch and transformers alone"])
def test_the_step_benchmark(absent):
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_PACKAGES, *absent], cwd=ROOT / "benchmarks")
    (result,) = json.loads(printed)
    assert result["ours"]["peak_mib"] > 0
    if absent:
        assert result["time_ratio"] is result["memory_ratio"] is None
    else:
        assert 0 < result["ours"]["gigaflops"] < result["speculators"]["gigaflops"]


def test_the_step_benchmark_divides_the_right_figures(benchmarks, monkeypatch):
    import step

    taken, peaks = {"ours": 2, "speculators": 5, "capture": 6, "bare": 4, "layers": 3}, iter([100, 400, 50])
    monkeypatch.setattr(step, "seconds", lambda actions, repeats: {name: taken[name] for name in actions})
    monkeypatch.setattr(step, "peak_mib", lambda action: next(peaks))
    result = step.measure(step.SMALL_WORKLOAD, repeats=1, peak_tflops=None, with_peer=True)
    assert (result["ours"]["peak_mib"], result["speculators"]["peak_mib"]) == (100, 400)
    assert (result["time_ratio"], result["memory_ratio"], result["verifier_share"]) == (2.5, 0.25, 0.75)
    assert (result["capture_ratio"], result["capture_ratio_without_logits"]) == (1.5, 2)
    assert result["ours"]["tokens_per_second"] == 24


def test_the_step_benchmark_gives_both_dspark_heads_the_same_shape_and_anchors(benchmarks):
    import peer
    import step

    verifier, spec = step.random_verifier(False, sees=False, kind="dspark")
    pack = spec.for_training(step.SMALL_WORKLOAD.pack(), [0])
    theirs, given = peer.build_model(spec, torch.arange(4096), verifier.io), peer.inputs(pack, verifier.capture(pack))
    ours = step.our_objective(verifier, spec, 7).head
    shapes = [{name: w.shape for name, w in head.named_parameters() if w.requires_grad} for head in (ours, theirs)]
    assert shapes[0] == shapes[1]
    assert given["max_anchors"] == len(pack.blocks.chains) > 0
    assert peer.loss(theirs, given, 7).isfinite()

    anchors, drawn = pack.blocks.last_rows + 1, theirs._build_attention_mask
    with peer.trained_as_ours(pack, step_decay=0.6) as more:
        *_, taken, is_valid = drawn(given["loss_mask"], len(anchors), given["document_ids"], anchors.device)
        assert peer.loss(theirs, given | more, 7) != peer.loss(theirs, given, 7)
    assert taken[is_valid].tolist() == [anchor for anchor in anchors.tolist() if anchor < len(pack.input_ids) - 7]


@pytest.mark.slow
def test_the_table_of_defaults_pairs_each_setting_with_the_first_row(reference_dir, tmp_path):
    command = [sys.executable, ROOT / "benchmarks" / "defaults.py", reference_dir / "race", "--out", tmp_path]
    command += ["--rows=20", "--prompts=4", "--settings", "head.start_copying", "muon_momentum"]
    rows = subprocess.check_output(command, text=True).splitlines()[-3:]
    (base, base_length, blank), *others = (row.strip("|").split("|") for row in rows)
    assert (base, blank.strip()) == (" the defaults for 2 epochs ", "")
    assert [label for label, _, _ in others] == [" `head.start_copying=false` ", " `muon_momentum=0.85` "]
    for _, length, difference in others:
        gap = float(length.split()[0]) - float(base_length.split()[0])
        assert float(difference.split()[0]) == pytest.approx(gap, abs=0.002) and gap != 0


def test_the_ledger_counts_products_traffic_and_waits(benchmarks):
    from ledger import Ledger

    ledger, rows, width = Ledger(), 30_000, 7_000
    with ledger.counting():
        x, weight = torch.empty(rows, width, dtype=torch.bfloat16), torch.empty(width, width, dtype=torch.bfloat16)
        mask = torch.arange(rows) < 10
        for part, work in {"product": lambda: x @ weight.T, "sum": lambda: x + x[0], "mask": lambda: x[mask]}.items():
            with ledger.charged_to(part):
                result = work()
    product, added, masked = (ledger.costs[part] for part in ("product", "sum", "mask"))
    assert (product.flops, product.launches, product.other_ms) == (2.94e12, 1, 0)
    assert product.ms == pytest.approx(4.2)  # at 700 TFLOP/s
    assert (added.flops, added.bytes, added.waits) == (0, 840_014_000, 0)
    assert added.ms == added.other_ms == pytest.approx(0.28, rel=1e-3)  # at 3 TB/s
    assert (masked.waits, result.shape) == (1, (10, width))


def test_a_compiled_part_is_counted_by_its_fused_kernels_at_any_length(benchmarks, monkeypatch):
    from fusion import FusionPlanner
    from ledger import Ledger

    from draftsmith.batch.fast_paths import FastPath, compiled

    ledger, path, compile = Ledger(), FastPath("a gated product", on=True), torch.compile
    planner = FusionPlanner(ledger)
    monkeypatch.setattr(torch, "compile", lambda function, **rest: compile(function, backend=planner, **rest))
    with ledger.counting():
        weight = torch.empty(512, 512)
        gated = compiled(lambda x: (x @ weight).sigmoid() * x + 1, path)
        for rows in (100, 3000):
            with ledger.charged_to(rows):
                gated(torch.empty(rows, 512))
    assert (path.fault, planner.graphs) == (None, 1)
    for rows in (100, 3000):
        # The product reads two matrices and writes one. All the rest is one kernel, which does the same.
        assert (ledger.costs[rows].launches, ledger.costs[rows].bytes) == (2, 4 * 512 * (5 * rows + 512))


@pytest.mark.slow
def test_the_estimate_of_a_gpus_step_meets_its_targets():
    printed = subprocess.check_output([sys.executable, ROOT / "benchmarks" / "step.py", "--on-paper", "--json"])
    text, pictures = json.loads(printed)

    def part(result, name, key="parts"):
        return next(row for row in result[key] if row["part"] == name)

    assert (text["workload"], text["tokens"]) == ("Qwen3-8B", 16000)
    # Two FLOPs for each of the layers' 6.95 billion weights and each token, and causal attention within 2,000 tokens.
    assert part(text, "the verifier's layers")["flops"] == pytest.approx(16000 * (13.89e9 + 36 * 4 * 4096 * 1000), 1e-3)
    assert text["verifier_other_ms"] <= 45 < part(text, "the verifier's layers", "plain_parts")["other_ms"]
    assert part(text, "the teacher's summary")["ms"] <= 27 < part(text, "the teacher's summary", "plain_parts")["ms"]
    assert part(text, "the head, forward and backward")["waits"] == 0
    assert part(pictures, "the vision tower's layers")["waits"] == 0
    assert part(pictures, "the vision tower's layers", "plain_parts")["waits"] >= 27
    assert text["graphs_after_start_up"] == pictures["graphs_after_start_up"] == 0


@pytest.mark.slow
def test_the_gpu_check_reports_every_part_though_one_fails(tmp_path, tmp_path_factory, monkeypatch):
    """The GPU tests are the part that fails, because they see no GPU here."""
    for name, value in ON_CPU.items():
        monkeypatch.setenv(name, value)
    program = mock_vllm.install(tmp_path_factory.mktemp("vllm"))
    command = [sys.executable, ROOT / "benchmarks" / "gpu_check.py", "--small", "--out", tmp_path, "train.ttt_steps=2"]
    done = subprocess.run([*command, "--vllm", program], capture_output=True, text=True)
    assert done.returncode == 1, done.stdout + done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["report.md"]
    report = (tmp_path / "report.md").read_text()
    for wanted in (
        *("| Training | passed |", "| The GPU tests | failed: exit status 1 |", "| The step benchmark | passed |"),
        *(
            "tokens/s, the median of 3 updates",
            "GB allocated; `--dry-run` estimates 5.0 GB",
            "packing the image chats, packing the pictures |",
            "| off: flash attention | the device is not a CUDA GPU |",
        ),
        *(f"| median seconds of an update: {phase} |" for phase in ("data", "verifier", "head")),
        *(
            "| Regeneration | passed |",
            "tokens/s, for 14,400 tokens in",
            "; `--dry-run` estimates 0.000067 to 0.00027 |",
        ),
        *("This test needs a CUDA device", "small, 48 tokens"),
    ):
        assert wanted in report


@pytest.mark.long
def test_the_regeneration_benchmark_counts_the_requests_that_each_server_holds():
    command = [sys.executable, ROOT / "benchmarks" / "regenerate.py", "--servers=8", "--requests=32", "--seconds=0.25"]
    figures = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    assert (figures["requests"], figures["most_at_once"]) == (32, [4] * 8)


@pytest.mark.slow
def test_the_agents_benchmark_computes_fewer_tokens_as_trees(reference_dir, tmp_path):
    """Qwen3's template writes an answer otherwise in a history, so a tree has each twice. Few turns gain little."""
    log = write_rows(tmp_path / "log.jsonl", [chat(*(f"Turn {turn}. " * 30 for turn in range(16)))])
    template = reference_dir / "verifiers" / "chat_templates" / "qwen3.jinja"
    command = [sys.executable, ROOT / "benchmarks" / "agents.py", log, template, "--turns", "3", "--lengths", "800"]
    printed = subprocess.check_output(command, text=True)
    as_trees, one_by_one = (int(count.replace(",", "")) for count in re.findall(r"([\d,]+) tokens in", printed))
    assert 2 * as_trees < one_by_one and "Training on " in printed


def test_the_stores_benchmark_finds_every_answer_again(benchmarks, verifier_folder, tmp_path, monkeypatch):
    from store import measure

    monkeypatch.setenv("DRAFTSMITH_CACHE", str(tmp_path))  # so that it is restored
    assert measure(verifier_folder("qwen3"), str(tmp_path), 100)["found"] == 100


def test_a_part_of_the_gpu_check_that_hangs_is_stopped_with_all_its_processes(benchmarks):
    from gpu_check import Part

    part = Part("Training", time.monotonic(), deadline=2)
    launcher = (
        "import subprocess as s; rank = s.Popen(['sleep', '600'], start_new_session=True); print(rank.pid); rank.wait()"
    )
    rank = int(part.run("-c", launcher))
    assert part.problem == "stopped at its time limit, 2 s after the start"
    assert not psutil.pid_exists(rank) or psutil.Process(rank).status() == psutil.STATUS_ZOMBIE
    assert part.run("-c", "print('a later command of the same part')") == ""


def test_the_gpu_check_says_at_once_that_it_needs_a_gpu():
    done = subprocess.run([sys.executable, ROOT / "benchmarks" / "gpu_check.py"], capture_output=True, text=True)
    assert done.returncode == 2 and "a CUDA device" in done.stderr
