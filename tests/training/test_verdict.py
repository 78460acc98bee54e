"""The end of a run: the head against its parent and against n-gram drafting, and the lines that serve it."""

import json

import pytest

from draftsmith import UserError, check, compare, push, train
from draftsmith.cli import main
from draftsmith.engine.counters import Counters
from draftsmith.engine.support import PROBABILISTIC_NOTE
from draftsmith.formats.record import Rival, Verdict, read_record, write_record
from draftsmith.runs.curves import run_curves
from draftsmith.scoring.verdict import break_even_note
from draftsmith.training.validation import Scored, Validator
from tests.support.pages import ParsedPage
from tests.support.rows import chat, random_rows, small_recipe, small_settings, write_rows
from tests.support.trained import train_on_own_answers
from tests.support.trees import as_log
from tests.support.vllm import speculative_config


def at(length, spread=0):
    """Counters of 100 rounds with this acceptance length."""
    return Counters(100, (round(100 * (length - 1) / 3) + spread,) * 3)


@pytest.fixture
def scripted(verifier_folder, tmp_path, monkeypatch):
    """Trains with made-up acceptance lengths: (likeliest, probabilistic, n-gram) for each prompt set in turn."""

    def run(figures, *settings):
        figures = iter(figures)

        def count(self, head, prompt_set):
            likeliest, probabilistic, ngram = next(figures)
            return {
                number: Scored(at(likeliest, index), probabilistic and at(probabilistic, index), at(ngram), False)
                for index, number in enumerate(prompt_set.prompts)
            }

        monkeypatch.setattr(Validator, "count", count)
        data = write_rows(tmp_path / "rows.jsonl", random_rows(40))
        return train(small_recipe(verifier_folder("qwen3"), data, "train.max_steps=1", *settings))

    return run


@pytest.mark.parametrize(
    ("head", "ngram", "objection"),
    [(1.09, 1.0, "too rarely"), (2.5, 2.2, "n-gram drafting"), (2.5, 1.3, None)],
)
def test_a_head_is_served_only_if_it_beats_no_drafts_and_free_ones(head, ngram, objection, scripted, tmp_path, capsys):
    result = scripted([(head, None, ngram)])
    printed = capsys.readouterr().out
    assert ("Serve it" in printed) == (objection is None) == (result.objection is None)
    assert ('"method": "ngram_gpu"' in printed) == (objection == "n-gram drafting")
    assert result.verdict.ngram.counters.acceptance_length == pytest.approx(ngram)
    assert result.verdict.ngram.lead[0] < head + 0.03 - ngram < result.verdict.ngram.lead[1]
    assert 0.5 * head < result.verdict.speed_up < head / 1.35
    if objection:
        with pytest.raises(UserError, match=f"has not been pushed.*{objection}"):
            push(result.head, "me/head", base_model="a/b")


@pytest.mark.parametrize(
    ("head", "headline"), [(2.5, "This head is worth serving."), (1.09, "Do not deploy this head.")]
)
def test_a_run_leaves_a_page_with_its_verdict_and_none_of_its_text(head, headline, scripted, tmp_path):
    result = scripted([(head, None, 1.3)], f"output_dir={tmp_path}/<b>it's")
    html = (result.head.parent / "report.html").read_text()
    page = ParsedPage(html)
    assert {headline, result.serve_command, "n-gram lookup", f"{result.counters.rates[2]:.1%}"} <= set(page.texts)
    assert not {"script", "img", "link", "a", "b"} & {tag for tag, _ in page.tags}
    assert "<!-- n-gram lookup -->" in html  # the baseline in a plot's legend
    questions = [row["messages"][0]["content"] for row in random_rows(40)]
    assert not any(question in html for question in questions if " " in question)


def test_a_page_is_there_while_the_run_trains_and_never_replaces_the_users(scripted, tmp_path):
    file = tmp_path / "run" / "report.html"

    def figures():
        yield 2.5, None, 1.0
        assert "The run has not finished, and was at step 1." in file.read_text()
        file.write_text("mine")
        yield 2.8, None, 1.0

    scripted(figures(), "train.max_steps=2", "validation.every=1")
    assert file.read_text() == "mine"


def test_the_line_keeps_the_verifiers_name_and_its_drafting_part_stands_alone_too(scripted, verifier_folder, capsys):
    line = scripted([(2.5, None, 1.0)]).serve_command
    printed = capsys.readouterr().out.splitlines()
    (alone,) = [text for text in printed if text.startswith("--speculative-config")]
    assert printed[-1] == line == f"vllm serve {verifier_folder('qwen3')} {alone}"


@pytest.mark.parametrize(("probabilistic", "wins"), [(2.8, True), (2.2, False)])
def test_probabilistic_drafts_are_served_where_they_win(probabilistic, wins, scripted):
    result = scripted([(3.1, None, 1.0), (2.5, probabilistic, 1.3)], "validation.temperature=0.8")
    assert (speculative_config(result.serve_command).get("draft_sample_method") == "probabilistic") == wins
    assert result.sampled_counters.acceptance_length == pytest.approx(max(probabilistic, 2.5) + 0.03)
    assert result.verdict.ngram.counters.acceptance_length == pytest.approx(1.3)


def test_the_card_and_an_export_say_what_probabilistic_drafts_need(scripted, tmp_path, capsys):
    head = scripted([(3.1, None, 1.0), (2.5, 2.8, 1.3)], "validation.temperature=0.8").head
    capsys.readouterr()
    main(["export", str(head), f"--out={tmp_path / 'copy'}"])
    assert PROBABILISTIC_NOTE in capsys.readouterr().out
    push(head, "me/head", base_model="a/b", dry_run=True, out=tmp_path / "upload")
    assert PROBABILISTIC_NOTE in (tmp_path / "upload" / "README.md").read_text()


@pytest.mark.parametrize(("ngram", "winner"), [(1.0, "b"), (2.6, None)])
def test_runs_are_ranked_at_the_traffics_temperature_and_must_beat_free_drafts(ngram, winner, scripted, tmp_path):
    for name, greedy, sampled in (("a", 3.1, 2.2), ("b", 2.8, 2.5)):
        figures = [(greedy, None, 1.0), (sampled, 1.3, ngram)]
        scripted(figures, "validation.temperature=0.8", f"output_dir={tmp_path / name}")
    comparison = compare([tmp_path / "a", tmp_path / "b"])
    assert [run.counters.acceptance_length for run in comparison.runs] == pytest.approx([2.53, 2.23])
    assert comparison.winner == (winner and tmp_path / winner)


def test_compare_shows_the_derived_settings_that_differ(scripted, tmp_path):
    parent = scripted([(2.5, None, 1.0)], "train.learning_rate=null").head
    settings = ["train.learning_rate=null", f"head.init_from={parent}", f"output_dir={tmp_path / 'child'}"]
    child = scripted([(2.5, None, 1.0), (2.8, None, 1.0)], *settings).head
    assert [run.settings["train.learning_rate"] for run in compare([parent, child]).runs] == [1.5e-4, 3e-3]


def test_the_best_head_is_the_best_at_the_traffics_temperature(scripted):
    first = [(2.5, None, 1.0), (2.2, 1.9, 1.0)]
    second = [(2.8, None, 1.0), (1.9, 1.6, 1.0)]
    result = scripted([*first, *second], "validation.temperature=1", "train.max_steps=2", "validation.every=1")
    assert result.counters.acceptance_length == pytest.approx(2.53)


@pytest.mark.parametrize(
    ("child", "said"), [(2.8, None), (2.5, "cannot be told from its parent"), (2.2, "No update has improved")]
)
def test_a_refresh_is_held_against_its_parent(child, said, scripted, tmp_path, capsys):
    parent = scripted([(2.5, None, 1.0)]).head
    settings = [f"head.init_from={parent}", f"output_dir={tmp_path / 'refreshed'}"]
    capsys.readouterr()
    verdict = scripted([(2.5, None, 1.0), (child, None, 1.0)], *settings).verdict
    printed = capsys.readouterr().out
    assert verdict.parent.counters.acceptance_length == pytest.approx(2.53)
    assert verdict.parent.lead == pytest.approx([max(child - 2.5, 0)] * 2)
    assert "│ its parent" in printed
    assert (said in printed) if said else "cannot be told" not in printed and "No update" not in printed


def test_the_monthly_refresh_is_one_command(verifier_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    log = as_log(random_rows(90))
    words = [f"verifier.name={verifier_folder('qwen3')}", "data.train=log.jsonl", "validation.max_tokens=8"]
    write_rows(tmp_path / "log.jsonl", log[:60])
    main(["train", *words, "output_dir=march"])
    write_rows(tmp_path / "log.jsonl", log)
    capsys.readouterr()
    main(["train", *words, "head.init_from=march", "output_dir=april"])
    printed = capsys.readouterr().out
    assert "learning rate 0.00015, weight decay 0.1" in printed
    assert all(f"│ {name}" in printed for name in ("this head", "its parent", "n-gram lookup"))


def test_prepare_gives_the_ngram_baseline_of_a_log(verifier_folder, tmp_path, capsys):
    """Each answer repeats its question. With a token for each byte, every draft from the second round on is right."""
    texts = [f"{number} abcdefghijklmnopqrstuvwxyz" for number in range(10, 40)]
    data = write_rows(tmp_path / "log.jsonl", as_log([chat(text, text) for text in texts]))
    words = small_settings(verifier_folder("qwen3"), data, tmp_path / "run")
    main(["prepare", *words, "--json"])
    ngram = json.loads(capsys.readouterr().out)["ngram"]
    assert ngram["acceptance_length"] > 2.5
    main(["prepare", *words])
    assert f"as the data has them: acceptance length {ngram['acceptance_length']:.3f}" in capsys.readouterr().out


def test_compare_scores_any_heads_as_check_does(verifier_folder, tmp_path, capsys):
    heads = []
    for name, settings in {
        "a": ["head.sliding_window=32"],
        "b": ["head.aux_layers=[1,6]", "train.max_steps=1"],
    }.items():
        (tmp_path / name).mkdir()
        heads.append(train_on_own_answers(verifier_folder("qwen3"), tmp_path / name, *settings).head)
    options = {"prompts": [chat(f"{number} " + "red stone " * 5) for number in range(5)], "max_tokens": 16}

    comparison = compare(heads, **options)
    checked = {head: check(head, **options) for head in heads}
    assert {run.folder: run.counters for run in comparison.runs} == {head: checked[head].counters for head in heads}
    assert comparison.runs[0].counters != comparison.runs[1].counters and comparison.runs[1].difference
    assert comparison.ngram == checked[heads[0]].predictions[0].overall.ngram

    prompts = write_rows(tmp_path / "prompts.jsonl", options["prompts"])
    capsys.readouterr()
    main(["compare", *map(str, heads), f"--prompts={prompts}", "--max-tokens=4", "--temperature=0.5"])
    assert "Acceptance at temperature 0.5 on the given prompts" in capsys.readouterr().out

    # Heads are compared with one kind of drafts, whatever their serve lines ask for.
    for head, drafts in zip(heads, ("drafts its likeliest tokens", "samples its drafts"), strict=True):
        write_record(head, read_record(head).replace(probabilistic_drafts=True))
        assert f"Every head {drafts}" in compare(heads, **options, temperature=0.5).conclusion
    with pytest.raises(UserError, match="Give the prompts with --prompts"):
        compare(heads, temperature=0.5)


@pytest.mark.filterwarnings("error")
def test_a_run_that_stops_before_its_first_validation_has_only_the_curves_of_its_updates():
    updates = [{"step": step, "loss": 2.0, "step_losses": [2.0], "step_accuracies": [0.1]} for step in (1, 2)]
    assert len(run_curves(updates)) == 2


@pytest.mark.parametrize(("interval", "is_open"), [((1.6, 1.79), False), ((1.5, 1.9), True), (None, True)])
def test_the_verdict_names_the_length_to_reach_and_says_if_the_interval_holds_it(interval, is_open):
    head = Counters(100, (70,), interval=interval)
    verdict = Verdict(speed_up=1.7 / 1.5, ngram=Rival(counters=Counters(100, (32,)), speed_up=1.2))
    note = break_even_note(head, verdict)
    assert "about 1.50 passes" in note and "above 1.80." in note
    assert ("could change" in note) == is_open
    unbeatable = Verdict(speed_up=1.7 / 1.5, ngram=Rival(counters=Counters(100, (65,)), speed_up=1.5))
    assert "To beat n-gram drafting, even accepting all" in break_even_note(head, unbeatable)
