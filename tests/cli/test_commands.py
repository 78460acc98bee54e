import json
import os
import pty
import re
import shutil
import subprocess
import sys
import time
from contextlib import nullcontext, suppress

import pytest

import draftsmith
from draftsmith.cli import main
from tests.support.rows import chat, random_rows, small_settings, write_rows
from tests.support.verifiers import TEMPLATES

HEAVY_IMPORTS = """
import sys
from draftsmith.cli import main
try:
    main(sys.argv[1:])
finally:
    print("heavy:", sorted({"torch", "transformers", "datasets", "accelerate", "huggingface_hub"} & set(sys.modules)))
"""


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--help"], 0, "train a head"),
        (["train", "--help"], 0, "smollm2_135m"),
        (["train"], 2, "Name one recipe"),
        (["train", "recipe=smolm"], 2, "Did you mean 'smollm2_135m'?"),
        (["train", "recipe=smollm2_135m", "train.epoch=1"], 2, "Did you mean 'train.epochs'?"),
        (["train", "recipe=smollm2_135m", "--epochs", "1"], 2, "Settings are written key=value"),
    ],
)
def test_help_and_mistakes_are_answered_before_anything_heavy_is_imported(words, status, message):
    done = subprocess.run([sys.executable, "-c", HEAVY_IMPORTS, *words], capture_output=True, text=True)
    assert done.returncode == status
    assert message in done.stdout + done.stderr
    assert "heavy: []" in done.stdout
    assert len(done.stderr.splitlines()) <= 2


@pytest.fixture
def words(verifier_folder, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [chat("a", "[red]one"), chat("b", "two"), chat("c" * 300, "three")])
    return [
        *["recipe=smollm2_135m", *small_settings(verifier_folder("qwen3"), data, tmp_path / "run")],
        "data.max_bad_share=0.5",
    ]


def test_prepare_reports_as_json(words, capsys):
    main(["prepare", *words[:2], "--json", *words[2:]])
    dropped = {"no answer within data.max_length": 1}
    totals = {"rows": 3, "kept": 2, "tokens": 53, "supervised_tokens": 13, "dropped": dropped}
    totals |= {"truncated_tokens": 6, "requests": 2, "lost_requests": 1, "repeated_requests": 0}
    totals |= {"prompt_tokens": 0, "media_tokens": 0}
    printed = json.loads(capsys.readouterr().out)
    (source,) = printed.pop("sources")
    assert 0 < printed.pop("coverage") <= source["coverage"] <= 1
    assert printed.pop("ngram")["accepted_per_position"] == [0, 0, 0]
    assert printed == totals == {key: source[key] for key in totals}
    assert source["length_percentiles"] == {"50": 29, "90": 29, "99": 29, "100": 29}


def test_prepare_shows_the_supervised_tokens(words, capsys):
    main(["prepare", *words, "--show", "1"])
    printed = capsys.readouterr().out
    assert "<|im_start|>assistant\n⟦[red]one<|im_end|>⟧" in printed
    assert "two" not in printed


def test_prepare_shows_samples_from_all_over_a_log_and_its_system_prompt_once(verifier_folder, tmp_path, capsys):
    system = {"role": "system", "content": "Follow the rules.\n" * 300}
    rows = [{"messages": [system, *chat(f"question {number}", "yes")["messages"]]} for number in range(9)]
    verifier = shutil.copytree(verifier_folder("qwen3"), tmp_path / "verifier")
    config = json.loads((verifier / "config.json").read_text())
    (verifier / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    main(["prepare", f"verifier.name={verifier}", f"data.train={write_rows(tmp_path / 'log.jsonl', rows)}", "--show=3"])
    printed = capsys.readouterr().out
    assert re.findall(r"question (\d)", printed) == ["0", "4", "8"]
    assert (printed.count("Follow the rules."), printed.count("characters as above"), printed.count("⟦yes")) == (
        300,
        2,
        3,
    )


def test_a_dry_run_plans_for_the_launchers_gpus_and_prints_once(verifier_folder, tmp_path, capsys, monkeypatch):
    data = write_rows(tmp_path / "rows.jsonl", random_rows(60))
    command = ["train", f"verifier.name={verifier_folder('qwen3')}", f"data.train={data}", "--dry-run"]

    def plan(*settings):
        main([*command, *settings])
        printed = capsys.readouterr().out
        return printed, float(re.search(r"Training +([\d.]+) to", printed)[1])

    shared_by_eight = ["train.pack_tokens=128", "train.tokens_per_update=1024"]
    printed, hours = plan(*shared_by_eight)
    assert "This plan is for one GPU" in printed and "a new head needs hundreds" in printed
    assert "1 pack of up to 512 tokens" in plan()[0]

    monkeypatch.setenv("WORLD_SIZE", "8")
    assert "7 packs of up to 70 tokens" in plan()[0]  # the usual row has 70
    assert "7 packs of up to 71 tokens" in plan("data.train.regenerate=true")[0]  # estimated from the mean row
    printed, hours_on_eight = plan(*shared_by_eight)
    assert "idle" not in printed and hours_on_eight == hours
    assert float(re.search(r"On 8 GPUs, that is ([\d.]+) to", printed)[1]) == pytest.approx(
        hours_on_eight / 8, rel=0.06
    )
    printed, hours_with_six_idle = plan("train.pack_tokens=128", "train.tokens_per_update=256")
    assert "Some ranks will idle" in printed and hours_with_six_idle == pytest.approx(4 * hours, rel=0.1)
    assert "set train.pack_tokens=32." in printed
    assert "idle" not in plan("train.pack_tokens=32", "train.tokens_per_update=256")[0]

    monkeypatch.setenv("RANK", "3")
    main(command)
    assert capsys.readouterr().out == ""


def test_an_output_dir_that_is_a_file_is_a_mistake_and_not_a_crash(words, tmp_path, capsys):
    (tmp_path / "run").write_text("mine")
    with pytest.raises(SystemExit, match="2"):
        main(["train", *words])
    assert f"Cannot use {tmp_path / 'run'}" in capsys.readouterr().err
    assert (tmp_path / "run").read_text() == "mine"


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--draft-tokens=3,17", "--draft-tokens: Input should be less than or equal to 16, but got '17'"),
        ("--concurrency=1,,2", "--concurrency: Input should be a valid integer"),
        ("--repeats=0", "--repeats: Input should be greater than 0"),
        ("--temperature=nan", "--temperature: Input should be a finite number"),
    ],
)
def test_a_flag_past_its_limits_is_refused(flag, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["evaluate", "head", "--out=report", flag])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("evaluate", {"head": "a", "out": "b", "repeats": 0}, "repeats: Input should be greater than 0"),
        ("evaluate", {"head": "a", "out": "b", "draft_tokens": []}, "draft_tokens: .* at least 1 item"),
        ("evaluate", {"head": "a", "out": "b", "vllm_args": "-tp 2"}, "vllm_args: Input should be a list"),
        ("export", {"source": "a", "out": "b", "format": "gguf"}, "format: Input should be 'speculators' or 'plain'"),
        ("check", {"head": "a", "draft_tokens": 17}, "draft_tokens: .* less than or equal to 16"),
        ("load_recipe", {"recipe": "qwen3_8b", "overrides": "seed=1"}, "overrides: Input should be a list"),
        ("load_head", {"source": None}, "source: Input should be a valid string"),
        ("train", {"recipe": 8}, "recipe: give a Recipe, a dict"),
        ("regenerate", {"recipe": None, "out": "b"}, "recipe: give a Recipe, a dict"),
        ("push", {"head": "a", "repo_id": "me/head", "public": "me"}, "public: Input should be a valid boolean"),
    ],
)
def test_a_public_function_has_the_limits_of_its_command(name, arguments, message):
    with pytest.raises(draftsmith.UserError, match=message):
        getattr(draftsmith, name)(**arguments)


def test_every_public_name_loads():
    assert all(callable(getattr(draftsmith, name)) for name in draftsmith.__all__)
    assert not hasattr(draftsmith, "absent")


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_long_silence_gets_signs_of_life_which_stay_out_of_json(flags, monkeypatch, capsys):
    seen = []

    def wait_for_two(arguments):
        for _ in range(3000):
            seen.append(capsys.readouterr())
            if sum((printed.out + printed.err).count("still working") for printed in seen) >= 2:
                return
            time.sleep(0.01)

    monkeypatch.setattr("draftsmith.cli.entry.SILENT_SECONDS", 0.05)
    monkeypatch.setattr("draftsmith.cli.commands.prepare", wait_for_two)
    main(["prepare", *flags])
    out, err = map("".join, zip(*seen, strict=True))
    beats, other = (err, out) if flags else (out, err)
    assert beats.count("  still working, 0:00:") >= 2
    assert not other


@pytest.mark.long
def test_a_terminal_gets_a_bar(words):
    command = [sys.executable, "-m", "draftsmith", "train", *words, "train.max_steps=2"]
    screen, terminal = pty.openpty()
    process = subprocess.Popen(command, stdout=terminal, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    shown = b""
    with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as file:  # the end of a terminal is an error
        while chunk := file.read(4096):
            shown += chunk
    assert process.wait() == 0, shown
    assert re.search(r"━.*2/2.*loss \d", shown.decode())
    assert b"step 2/2" not in shown


@pytest.mark.parametrize(
    ("word", "status", "said"),
    [
        ("={enable_thinking:false}", 2, "Write {enable_thinking: false}"),
        (".enable_thinkng=false", 2, "Did you mean 'enable_thinking'?"),
        ('.enable_thinking="false"', 2, "Leave out the quotes"),
        *((f".enable_thinking={text}", 2, "Write true or false") for text in ("flase", "0", '"no"')),
        (".enable_thinking=“False”", 2, "Leave out the quotes"),
        (".thinking_budget=0", 0, "never reads data.chat_template_kwargs.thinking_budget"),
    ],
)
@pytest.mark.parametrize("command", ["prepare", "train"])
def test_a_template_argument_never_fails_in_silence(command, word, status, said, verifier_folder, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", random_rows(6))
    words = small_settings(verifier_folder("qwen3", TEMPLATES["thinking"]), data, tmp_path / "run")
    with pytest.raises(SystemExit, match="2") if status else nullcontext():
        main([command, *words, "train.max_steps=1", f"data.chat_template_kwargs{word}"])
    assert said in "".join(capsys.readouterr())


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_prepare_fails_if_nothing_is_left_to_train_on(flags, verifier_folder, tmp_path, capsys):
    data = write_rows(tmp_path / "rows.jsonl", random_rows(1))
    with pytest.raises(SystemExit, match="2"):
        main(["prepare", *small_settings(verifier_folder("qwen3"), data, tmp_path / "run"), *flags])
    assert "Nothing is left to train on" in capsys.readouterr().err


def test_prepare_shows_a_single_row_without_failing(verifier_folder, tmp_path, capsys):
    data = write_rows(tmp_path / "row.jsonl", [chat("why", "tea")])
    main(["prepare", f"verifier.name={verifier_folder('qwen3')}", f"data.train={data}", "--show", "1"])
    printed = capsys.readouterr().out
    assert "⟦tea" in printed
    assert "not to train on" in printed
