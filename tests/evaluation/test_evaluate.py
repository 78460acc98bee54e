import json
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from markdown_it import MarkdownIt

from draftsmith import UserError, evaluate, push
from draftsmith.cli import main
from draftsmith.engine.client import Reply
from draftsmith.engine.server import started
from draftsmith.evaluation.run import Pass, Request, advise, speed_figures
from tests.support import heads
from tests.support.blocks import speculators_block_head
from tests.support.foreign import classic_head
from tests.support.hub import running_hub
from tests.support.rows import chat, read_rows, write_rows

NASTY = "<b>a|b</b> [link](x) *c* `d` $e$ [/red] &amp; 中文"


@pytest.fixture
def setup(tmp_path, verifier_folder):
    """The arguments of a small evaluation. Afterwards, no process of the stand-in may be left."""
    vllm, trace = tmp_path / "vllm", tmp_path / "trace"
    vllm.write_text(
        f'#!/bin/sh\nexec "{sys.executable}" "{Path(__file__).with_name("stand_in.py")}" --trace "{trace}" "$@"'
    )
    vllm.chmod(0o755)
    trace.touch()
    rows = [chat("a", category=NASTY), {"turns": ["b", "c" * 200], "category": "long"}, chat("refuse me")]
    yield {
        **{
            "head": heads.export(classic_head(), tmp_path / "head", verifier_folder("qwen3")),
            "out": tmp_path / "out",
            "vllm": str(vllm),
        },
        **{
            "prompts": write_rows(tmp_path / "prompts.jsonl", rows),
            "draft_tokens": [2],
            "concurrency": [1],
            "repeats": 2,
        },
    }
    processes = [psutil.Process(int(pid)) for pid in trace.read_text().split() if psutil.pid_exists(int(pid))]
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in psutil.wait_procs(processes, timeout=0.5)[1])


def words(setup):
    return ["evaluate", str(setup["head"]), *(f"--{key}={setup[key]}" for key in ("out", "prompts", "vllm"))]


def test_a_block_head_is_served_by_its_method_at_its_own_length(setup, verifier_folder, tmp_path):
    speculators_block_head("dspark", verifier_folder("qwen3"), ["full_attention"]).save_pretrained(tmp_path / "block")
    report = evaluate(**setup | {"head": tmp_path / "block", "draft_tokens": None, "repeats": 1})
    assert [head["draft_tokens"] for head in report["heads"]] == [3, 5]
    assert '"method": "dspark"' in (setup["out"] / "vllm-5-drafts.log").read_text()


def test_a_sweep_and_its_reports(setup, capsys, monkeypatch, tmp_path):
    main([*words(setup), "--draft-tokens", "1,3", "--concurrency", "1,4", "--vllm-args=--head-delay 0.1"])
    printed, report = capsys.readouterr().out, json.loads((setup["out"] / "report.json").read_text())
    assert (report["vllm_version"], report["requests"], report["refused_prompts"]) == ("1.2.3", 3, 1)
    assert "prompts.jsonl line 3" in printed
    acceptance = report["heads"][1]["acceptance"]
    assert (acceptance["drafts"], acceptance["accepted_per_position"]) == (6, [3, 3, 3])
    assert (acceptance["acceptance_length"], acceptance["conditional"]) == (2.5, [0.5, 1, 1])
    assert {name: group["drafts"] for name, group in acceptance["by_category"].items()} == {NASTY: 2, "long": 4}
    assert {name: group["drafts"] for name, group in acceptance["by_prompt_length"].items()} == {
        "up to 128": 4,
        "up to 512": 2,
    }
    assert report["heads"][0]["speed"]["4"]["identical_outputs"] == report["baseline"]["4"]["identical_outputs"] == 3
    assert "At concurrency 1, the head makes serving SLOWER" in printed
    assert NASTY in printed

    with running_hub(monkeypatch, tmp_path / "cache") as hub:
        push(setup["head"], "me/head", base_model="a/b", report=setup["out"])
        other = heads.export(heads.random_head(classic_head().spec, seed=1), tmp_path / "other")
        with pytest.raises(UserError, match="is of another head"):
            push(other, "me/other", base_model="a/b", report=setup["out"])
    files = hub.files["me/head"]
    assert files["speed.png"].startswith(b"\x89PNG") and files["acceptance.png"].startswith(b"\x89PNG")
    for page in ((setup["out"] / "report.md").read_text(), files["README.md"].decode()):
        tokens = MarkdownIt("commonmark").enable("table").parse(page)
        assert [("text", NASTY)] in [[(child.type, child.content) for child in t.children or []] for t in tokens]
        assert "SLOWER" in page
        assert str(tmp_path) not in page


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("crashes", "stopped while starting.*\n.*says: ValueError: max_model_len"),
        ("dies", "died.*\n.*CUDA out of memory"),
    ],
)
def test_a_server_that_fails_is_reported_with_the_cause_in_its_log(fault, message, setup):
    with pytest.raises(UserError, match=message):
        evaluate(**setup, vllm_args=["--fault", fault])


def test_failed_requests_are_counted(setup):
    report = evaluate(**setup, vllm_args=["--fault", "flaky"])
    assert report["heads"][0]["speed"]["1"]["failed_requests"] == 1
    assert "1 request failed" in report["advice"]["1"]["text"]


def test_a_missing_vllm(setup):
    with pytest.raises(UserError, match=r"Cannot find 'absent'\. Install vLLM"):
        evaluate(**setup | {"vllm": "absent"})
    Path(setup["vllm"]).write_text("#!/moved/bin/python\n")
    with pytest.raises(UserError, match="Cannot run"):
        evaluate(**setup)
    with pytest.raises(UserError, match="is not a server's URL"):
        evaluate(**setup, url="http://127.0.0.1:abc", baseline_url="localhost")


def test_trust_in_the_verifiers_code_reaches_vllm(setup, monkeypatch):
    def refuse(program, arguments, log):
        raise UserError(" ".join(arguments))

    monkeypatch.setattr("draftsmith.evaluation.run.started", refuse)
    with pytest.raises(UserError, match="--trust-remote-code"):
        evaluate(**setup, trust_remote_code=True)


def test_running_servers_are_used_and_left_running(setup, tmp_path):
    with_head = ["--speculative-config", '{"num_speculative_tokens": 4}']
    with started(setup["vllm"], with_head, tmp_path / "a") as head, started(setup["vllm"], [], tmp_path / "b") as alone:
        with pytest.raises(UserError, match="reports no speculative decoding"):
            evaluate(**setup, url=alone.url, baseline_url=alone.url)
        with pytest.raises(UserError, match="cannot be the baseline"):
            evaluate(**setup, url=head.url, baseline_url=head.url)
        report = evaluate(**setup, url=f"{head.url}/v1/", baseline_url=alone.url, temperature=0.7)
        assert head.is_up() and alone.is_up()
    assert report["heads"][0]["acceptance"]["accepted_per_position"] == [3] * 4
    assert "identical_outputs" not in report["baseline"]["1"]
    with pytest.raises(UserError, match="does not answer"):
        evaluate(**setup | {"out": tmp_path / "again"}, url=head.url, baseline_url=alone.url)


@pytest.mark.long
def test_a_terminated_evaluation_stops_its_server(setup):
    log = setup["out"] / "vllm-0-drafts.log"
    with subprocess.Popen([sys.executable, "-m", "draftsmith", *words(setup), "--vllm-args=--fault stalls"]) as process:
        while process.poll() is None and not (log.exists() and "POST" in log.read_text()):
            time.sleep(0.1)
        process.terminate()
        assert process.wait(30) == 130


def test_the_figures_and_the_advice():
    requests = [Request({}, "all", Reply("a", 10)), Request({}, "all", Reply("b", 600))]

    def passes(second_text, *seconds):
        return [Pass([Reply("a", 10, 11, 0.1, 0.6), Reply(second_text, 600, 9, 0.3, 1.1)], taken) for taken in seconds]

    alone = passes("b", 2, 4, 2.5)
    figures = {
        k: speed_figures(passes("x", *s), requests, alone, True) for k, s in {2: (1, 1.25, 1.6), 5: (2,)}.items()
    }
    assert figures[2]["tokens_per_second"] == {"median": 16, "min": 12.5, "max": 20}
    assert (figures[2]["speed_up"], figures[2]["identical_outputs"]) == (2, 1)
    assert figures[2]["first_token_ms"] == pytest.approx({"median": 200, "p99": 300})
    assert figures[2]["per_token_ms_by_prompt_length"] == pytest.approx({"up to 128": 50, "up to 2,048": 100})

    own = speed_figures(alone, requests, None, True)
    assert advise("1", own, figures) == {
        "draft_tokens": 2,
        "text": "At concurrency 1, use draft length 2, which is 2.00 times as fast as the verifier alone.",
    }
    assert "within the spread" in advise("1", own, {5: figures[5]})["text"]


def test_a_server_is_never_judged_without_a_baseline(setup):
    with pytest.raises(UserError, match="Give both --url"):
        evaluate(**setup, url="http://127.0.0.1:9")


@pytest.mark.parametrize(("release", "min_p"), [("0.34.0+cpu", 0), ("0.35.0", None), ("0.100.0rc1", None)])
def test_the_verifiers_min_p_is_turned_off_only_for_a_release_that_refuses_it(release, min_p, setup, tmp_path):
    evaluate(**setup | {"repeats": 1}, vllm_args=["--release", release, "--bodies", str(tmp_path / "bodies")])
    assert {body.get("min_p") for body in read_rows(tmp_path / "bodies")} == {min_p}
