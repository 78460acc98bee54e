import json
import re
import shlex
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import psutil
import pytest
from markdown_it import MarkdownIt

from draftsmith import UserError, evaluate, export, push
from draftsmith.cli import main
from draftsmith.engine.client import Reply
from draftsmith.engine.launch import started
from draftsmith.evaluation import run
from draftsmith.evaluation.advice import advise, by_batch_size, doubt, ratio_interval
from draftsmith.evaluation.conditions import read_conditions
from draftsmith.evaluation.measure import Pass, Request, speed_figures
from draftsmith.formats.folder import read_folder
from tests.support import heads
from tests.support.blocks import speculators_block_head
from tests.support.foreign import classic_head
from tests.support.hub import running_hub
from tests.support.rows import chat, read_rows, write_rows
from tests.support.trees import as_log
from tests.support.vllm import speculative_config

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


@pytest.mark.parametrize("conversations", [2, 3])
def test_a_conversation_is_one_observation_however_many_requests_it_has(conversations, setup, tmp_path):
    chats = [chat(f"question {number}", "a", "b" * 200, "c", "d", "e") for number in range(conversations)]
    log = write_rows(tmp_path / "log.jsonl", as_log(chats))
    acceptance = evaluate(**setup | {"prompts": log, "repeats": 1})["heads"][0]["acceptance"]
    assert acceptance["requests"] == 3 * conversations
    for figures in (acceptance, *acceptance["by_prompt_length"].values()):
        assert bool(figures["interval"]) == (conversations >= 3)


@pytest.mark.parametrize(("family", "instructions"), [("gpt_oss", "First."), ("qwen3", "Second.")])
def test_a_chained_request_gets_the_history_that_vllm_gives_this_verifier(
    family, instructions, setup, verifier_folder, tmp_path
):
    answer = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "No."}]}
    reply = {"id": "a", "object": "response", "status": "completed", "output": [answer]}
    log = [
        {"request": {"input": "Rain?", "instructions": "First."}, "response": reply},
        {"request": {"input": "Snow?", "instructions": "Second.", "previous_response_id": "a"}},
    ]
    setup |= {"prompts": write_rows(tmp_path / "log.jsonl", log), "verifier": verifier_folder(family)}
    evaluate(**setup, vllm_args=["--bodies", str(tmp_path / "bodies")])
    sent = {tuple(message["content"] for message in body["messages"]) for body in read_rows(tmp_path / "bodies")}
    assert sent == {("First.", "Rain?"), (instructions, "Rain?", "No.", "Snow?")}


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


def test_the_figures_of_timed_passes():
    requests = [Request({}, "all", 0, Reply("a", 10)), Request({}, "all", 0, Reply("b", 600))]

    def passes(second_text, *seconds):
        return [Pass([Reply("a", 10, 11, 0.1, 0.6), Reply(second_text, 600, 9, 0.3, 1.1)], taken) for taken in seconds]

    alone = passes("b", 2, 4, 2.5)
    figures = speed_figures(passes("x", 1, 1.25, 1.6), requests, alone, True)
    assert figures["tokens_per_second"] == {"median": 16, "min": 12.5, "max": 20}
    assert (figures["speed_up"], figures["identical_outputs"]) == (2, 1)
    assert figures["decoding_speed_up"] == 1  # these replies differ from the baseline's only in their passes' times
    assert figures["first_token_ms"] == pytest.approx({"median": 200, "p99": 300})
    assert figures["per_token_ms_by_prompt_length"] == pytest.approx({"up to 128": 50, "up to 2,048": 100})

    own = speed_figures(alone, requests, None, True)
    assert own["tokens_per_second"] == {"median": 8, "min": 5, "max": 10}


@pytest.mark.parametrize(
    ("seconds", "acceptance_length", "length", "conclusive", "said"),
    [
        ((1, 1.01, 0.99), 2.5, 3, True, "use draft length 3, which is 2.00 times as fast"),
        ((3, 3.01, 2.99), 2.5, 0, True, "makes serving SLOWER: 0.67 times"),
        ((1.5, 1.9, 2.5), 2.5, 0, False, "within the noise"),
        ((1.99, 1.99, 1.99), 2.5, 0, False, "within the noise"),
        ((1.49,), 1.12, 0, False, "one repeat cannot tell"),
        ((1.49, 1.49, 1.49), 1.12, 0, False, "acceptance length of 1.12 cannot gain as much"),
    ],
)
def test_advice_needs_a_difference_beyond_the_noise(seconds, acceptance_length, length, conclusive, said):
    requests, reply = [Request({}, "all", 0, Reply("a", 10))], Reply("a", 10, 20, 0.1, 0.6)
    alone = [Pass([reply], taken) for taken in (2, 2.01, 1.99)[: len(seconds)]]
    speed = speed_figures([Pass([reply], taken) for taken in seconds], requests, alone, True)
    head = {"draft_tokens": 3, "speed": {"1": speed}, "acceptance": {"acceptance_length": acceptance_length}}
    advice = advise("1", speed_figures(alone, requests, None, True), [head])
    assert (advice["draft_tokens"], advice["conclusive"]) == (length, conclusive)
    assert said in advice["text"]
    assert conclusive or "times as fast" not in advice["text"]


def test_two_equal_servers_are_seldom_told_apart():
    speeds = np.random.default_rng(0).lognormal(sigma=0.1, size=(2000, 2, 3)).tolist()
    intervals = [ratio_interval(*pair) for pair in speeds]
    assert 0.93 < np.mean([low <= 1 <= high for low, high in intervals]) < 0.97


@pytest.mark.parametrize(("served", "is_refused"), [("head", False), ("other", True), ("verifier", False)])
def test_a_server_that_names_another_head_is_refused(served, is_refused, setup, verifier_folder, tmp_path):
    other = heads.export(heads.random_head(classic_head().spec, seed=1), tmp_path / "other")
    name = {"head": setup["head"], "other": other, "verifier": verifier_folder("qwen3")}[served]
    arguments = ["--speculative-config", '{"num_speculative_tokens": 2}', "--served-model-name", str(name)]
    outcome = pytest.raises(UserError, match=f"{name}, which is not this head") if is_refused else nullcontext()
    with started(setup["vllm"], arguments, tmp_path / "log") as server, outcome:
        evaluate(**setup, url=server.url)
    assert (setup["out"] / "report.json").exists() != is_refused


def test_a_url_alone_gives_the_acceptance_and_no_speed(setup, tmp_path):
    with started(setup["vllm"], ["--speculative-config", '{"num_speculative_tokens": 4}'], tmp_path / "log") as head:
        report = evaluate(**setup, url=head.url, hardware="1 x L40S")
        with pytest.raises(UserError, match="Give the one with the head in --url"):
            evaluate(**setup, baseline_url=head.url)
    assert report["heads"][0]["acceptance"]["accepted_per_position"] == [3] * 4
    assert report["heads"][0]["speed"] == report["baseline"] == report["advice"] == {}
    page = (setup["out"] / "report.md").read_text()
    assert "The speed was not measured" in page and "vLLM 1.2.3 on 1 x L40S" in page and "speed.png" not in page


def test_the_winner_gets_a_serve_line_and_its_export_keeps_the_report(setup, tmp_path, capsys, monkeypatch):
    """The stand-in's timings are replaced, so that the machine's load cannot change the winner."""
    seconds, timed = iter([2.0, 1.5, 1.0]), run.time_passes
    monkeypatch.setattr(run, "time_passes", lambda *given: [Pass(timed(*given)[0].replies, next(seconds))] * 3)
    with setup["prompts"].open("a") as file:
        file.write("not JSON\n")
    private = "--vllm-args=--api-key sk-1 --download-dir /home/me --dtype float32"
    main([*words(setup), "--draft-tokens=2,5", "--concurrency=1", private])
    printed = capsys.readouterr().out
    assert "Skipped 1 row" in printed and "use draft length 5" in printed
    assert '"num_speculative_tokens": 5' in printed.splitlines()[-1] and "sk-1" not in printed

    for form in ("speculators", "plain"):
        exported = export(setup["head"], tmp_path / form, format=form, draft_tokens=5).folder
        assert read_folder(exported).pairing.draft_tokens == 5
    options = {"base_model": "a/b", "report": setup["out"], "dry_run": True, "out": tmp_path / "card"}
    card = Path(push(tmp_path / "speculators", "me/head", **options)).read_text()
    assert "vLLM 1.2.3 on " in card and "CPU cores" in card and "--dtype float32" in card
    assert "the head drafts 5 tokens" in card
    assert "sk-1" not in card and "/home/me" not in card
    with pytest.raises(UserError, match="of another head"):
        push(tmp_path / "plain", "me/head", **options)


def test_the_printed_export_changes_only_the_draft_length(setup, verifier_folder, tmp_path, capsys, monkeypatch):
    seconds, timed = iter([2.0, 1.0]), run.time_passes
    monkeypatch.setattr(run, "time_passes", lambda *given: [Pass(timed(*given)[0].replies, next(seconds))] * 3)
    plain = export(setup["head"], tmp_path / "my head", format="plain").folder
    main(
        [
            *words(setup | {"head": plain}),
            "--draft-tokens=5",
            "--concurrency=1",
            f"--verifier={verifier_folder('qwen3')}",
        ]
    )
    (command,) = re.findall("`draftsmith (export .*)`", capsys.readouterr().out)
    main([str(tmp_path / "copy") if word == "FOLDER" else word for word in shlex.split(command)])
    copy = read_folder(tmp_path / "copy")
    assert (copy.form, copy.pairing.draft_tokens) == ("plain", 5)
    assert (tmp_path / "copy" / "model.safetensors").read_bytes() == (plain / "model.safetensors").read_bytes()


def test_a_report_shows_no_text_of_the_users_arguments(tmp_path):
    (log := tmp_path / "log").write_text("device_config=cpu")
    public = ["--enforce-eager", "-tp", "2", "--max-model-len=8k", "--kv-cache-dtype", "fp8"]
    private = ["--served-model-name", "acme", "--api-key=123", "--kv-transfer-config", '{"password": "acme"}']
    hidden = ["--served-model-name", "HIDDEN", "--api-key=HIDDEN", "--kv-transfer-config", "HIDDEN"]
    private.append("--default-chat-template-kwargs.debts.acme=4")
    hidden.append("--default-chat-template-kwargs.debts.HIDDEN=4")
    assert read_conditions(log, public + private, None)["vllm_arguments"] == public + hidden


@pytest.mark.parametrize(("release", "min_p"), [("0.34.0+cpu", 0), ("0.35.0", None), ("0.100.0rc1", None)])
def test_the_verifiers_min_p_is_turned_off_only_for_a_release_that_refuses_it(release, min_p, setup, tmp_path):
    evaluate(**setup | {"repeats": 1}, vllm_args=["--release", release, "--bodies", str(tmp_path / "bodies")])
    assert {body.get("min_p") for body in read_rows(tmp_path / "bodies")} == {min_p}


def test_one_repeat_shows_no_speed_up_of_decoding_either(setup):
    speed = evaluate(**setup | {"repeats": 1})["heads"][0]["speed"]["1"]
    assert speed["decoding_speed_up"] > 0
    assert "| inconclusive | inconclusive |" in (setup["out"] / "report.md").read_text()


def test_decoding_may_be_clearly_faster_although_long_prefills_hide_that():
    def passes(decoding, prefills):
        return [Pass([Reply("a", 9000, 101, prefill, prefill + decoding)], prefill + decoding) for prefill in prefills]

    requests = [Request({}, "all", 0, Reply("a", 9000))]
    figures = speed_figures(passes(1, [30, 34, 38]), requests, passes(2, [30, 34, 38]), True)
    assert "within the noise" in doubt(figures, 3)
    assert doubt(figures, 3, "decoding_speed_up") is None
    assert "cannot gain as much" in doubt(figures, 1.5, "decoding_speed_up")


def test_the_speed_up_of_decoding_leaves_out_the_prefill():
    requests = [Request({}, "all", 0, Reply("a", 9000))]
    alone = [Pass([Reply("a", 9000, 101, 8, 12)], 12)]
    figures = speed_figures([Pass([Reply("a", 9000, 101, 8, 10)], 10)], requests, alone, True)
    assert (figures["speed_up"], figures["decoding_speed_up"]) == pytest.approx((1.2, 2))


@pytest.mark.parametrize(
    ("logged", "given", "temperature", "top_p"), [(0.6, None, 0.6, 0.9), (None, None, None, 0.9), (0.6, 0, 0, None)]
)
def test_requests_go_as_logged_and_share_the_prefix_cache(logged, given, temperature, top_p, setup, tmp_path):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    log = as_log([chat("a", "b", "c", "d", tools=tools)])
    for row in log:
        row["request"] |= {"temperature": logged, "top_p": 0.9, "stop": ["x"], "tool_choice": "required"}
    setup |= {"prompts": write_rows(tmp_path / "log.jsonl", log), "concurrency": [3], "repeats": 1}
    report = evaluate(**setup, temperature=given, vllm_args=["--bodies", str(tmp_path / "bodies")])

    bodies = read_rows(tmp_path / "bodies")
    assert {(body["temperature"], body.get("top_p"), *body["stop"]) for body in bodies} == {(temperature, top_p, "x")}
    assert all(body["tools"][0]["function"]["name"] == "f" for body in bodies)
    assert ("identical_outputs" in report["baseline"]["3"]) == (given == 0)
    # The last pass has both turns under one salt. A repeat, which fills the concurrency, has another.
    salts = [body["cache_salt"] for body in bodies]
    assert sorted(map(salts[-3:].count, set(salts[-3:]))) == [1, 2]
    assert len({(body["cache_salt"], len(body["messages"])) for body in bodies}) == len(bodies)


def test_ngram_drafting_is_timed_beside_the_head_and_the_draft_length_follows_the_batch(setup, capsys, monkeypatch):
    # At the concurrencies 1, 4 and 8: the verifier alone, n-gram drafting, and the head with 2 and with 5 drafts.
    seconds = iter([2.0, 2.0, 2.0, 1.8, 1.8, 1.8, 1.5, 1.5, 2.5, 1.0, 1.7, 3.0])
    timed = run.time_passes
    monkeypatch.setattr(run, "time_passes", lambda *given: [Pass(timed(*given)[0].replies, next(seconds))] * 3)
    main([*words(setup), "--draft-tokens=2,5", "--concurrency=1,4,8", "--ngram", "--repeats=1"])
    printed = capsys.readouterr().out
    assert '"method": "ngram_gpu"' in (setup["out"] / "vllm-n-gram-drafts.log").read_text()
    assert "2 by n-gram" in printed and printed.count("which needs no head, was faster: 1.11 times") == 1
    speculative = speculative_config(printed.splitlines()[-1])
    assert speculative["num_speculative_tokens"] == 5
    assert speculative["num_speculative_tokens_per_batch_size"] == [[1, 1, 5], [2, 4, 2], [5, 8, 0]]


def test_batch_sizes_with_one_draft_length_are_one_range_and_doubt_sets_none():
    levels = {"1": (3, True), "16": (3, True), "4": (0, False), "64": (1, True)}
    advice = {
        level: {"draft_tokens": length, "conclusive": known, "slower_lengths": []}
        for level, (length, known) in levels.items()
    }
    assert by_batch_size(advice) == [[1, 16, 3], [17, 64, 1]]


def test_a_length_is_not_carried_on_to_a_batch_size_at_which_it_was_slower():
    def head(length, speed_ups):
        speeds = {
            level: {"speed_up": ratio, "speed_up_interval": [ratio - 0.04, ratio + 0.04], "failed_requests": 0}
            for level, ratio in speed_ups.items()
        }
        return {"draft_tokens": length, "acceptance": {"acceptance_length": 3}, "speed": speeds}

    heads = [head(2, {"1": 1.5, "64": 0.99}), head(5, {"1": 1.9, "64": 0.7})]
    advice = {level: advise(level, {"failed_requests": 0}, heads) for level in ("1", "64")}
    assert not advice["64"]["conclusive"]
    assert by_batch_size(advice) == [[1, 1, 5], [2, 64, 0]]


def test_a_block_head_gets_a_line_for_each_concurrency_if_its_best_length_differs(
    setup, verifier_folder, tmp_path, capsys, monkeypatch
):
    speculators_block_head("dspark", verifier_folder("qwen3"), ["full_attention"]).save_pretrained(tmp_path / "block")
    seconds = iter([2.0, 2.0, 1.5, 1.5, 1.0, 1.7])  # at the concurrencies 1 and 4: no head, 2 drafts and 5 drafts
    timed = run.time_passes
    monkeypatch.setattr(run, "time_passes", lambda *given: [Pass(timed(*given)[0].replies, next(seconds))] * 3)
    main([*words(setup | {"head": tmp_path / "block"}), "--draft-tokens=2,5", "--concurrency=1,4", "--repeats=1"])
    served = [speculative_config(line) for line in capsys.readouterr().out.splitlines() if line.startswith("vllm ")]
    assert [config["num_speculative_tokens"] for config in served] == [5, 2]
    assert not any("num_speculative_tokens_per_batch_size" in config for config in served)
