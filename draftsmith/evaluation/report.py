"""report.json -> tables for the terminal, and a Markdown report with plots."""

import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from draftsmith.engine.counters import interval_text
from draftsmith.errors import counted
from draftsmith.files import write_json
from draftsmith.formats.card import markdown_table, markdown_text
from draftsmith.progress import Table

Report = dict[str, Any]
PLOTS = {"speed.png": "Output speed with and without the head", "acceptance.png": "Acceptance by draft position"}
SPEED_COLUMNS = [
    "concurrency",
    "draft tokens",
    "output tokens/s (range)",
    "speed-up (95%)",
    "of decoding alone",
    "first token ms, median / p99",
    "ms per token, median / p99",
    "failed",
    "same output as the verifier",
]
ACCEPTANCE_COLUMNS = [
    "draft tokens",
    "requests",
    "acceptance length",
    "95% interval",
    "accepted by position",
    "given the previous",
]


def write_report(report: Report, folder: Path) -> None:
    write_json(folder / "report.json", report)
    plots = {}
    if report["baseline"]:
        plots["speed.png"] = _plot_speed
    plots["acceptance.png"] = _plot_acceptance
    for name, plot in plots.items():
        plot(report).savefig(folder / name, dpi=120)
    parts = ["# Evaluation in vLLM", markdown_text(method(report))]
    parts.append("\n".join(f"- {markdown_text(text)}" for text in conclusions(report)))
    parts += [f"![{PLOTS[name]}]({name})" for name in plots]
    for table in tables(report):
        parts += [f"## {table.title}", markdown_table(table.header, table.rows)]
    (folder / "report.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")


def method(report: Report) -> str:
    if report["temperature"] is None:
        decoding = "sampled as they were logged"
    elif report["temperature"]:
        decoding = f"sampled at temperature {report['temperature']}"
    else:
        decoding = "greedy"

    notes = ""
    if report["refused_prompts"]:
        notes += f" The server refused {report['refused_prompts']} more."
    if report["skipped_rows"]:
        notes += f" {counted(report['skipped_rows'], 'row')} of the prompts could not be used."
    if report["servers_by_url"]:
        notes += " The servers were given by URL, so what they served, and with which arguments, was not verified."
    elif report["other_verifier"]:
        notes += " The verifier was given with --verifier, and is not the one that the head names."
    arguments = f", with {shlex.join(report['vllm_arguments'])}" if report["vllm_arguments"] else ""
    timing = f"; {counted(report['repeats'], 'timed repeat')} after a warm-up" if report["baseline"] else ""
    return (
        f"vLLM {report['vllm_version']} on {report['hardware'] or 'unknown hardware'}, in "
        f"{report['dtype'] or 'an unknown dtype'}{arguments}; {counted(report['requests'], 'request')} from "
        f"{report['prompts']}, {decoding}, of at most {report['max_tokens']} output tokens{timing}.{notes}"
    )


def conclusions(report: Report) -> list[str]:
    if not report["advice"]:
        return ["The speed was not measured. That needs a server without the head, in --baseline-url."]
    return [advice["text"] for advice in report["advice"].values()]


def tables(report: Report) -> Iterator[Table]:
    if report["baseline"]:
        yield _speed_table(report)
    rows = [_acceptance_cells(drafts, drafter["acceptance"]) for drafts, drafter in _drafters(report).items()]
    yield Table("Acceptance", [*ACCEPTANCE_COLUMNS], rows)
    yield _category_table(report)
    yield _prompt_length_table(report)


def _speed_table(report: Report) -> Table:
    rows = []
    for concurrency in report["baseline"]:
        for drafts, speeds in _series(report):
            speed = speeds[concurrency]
            rate = speed["tokens_per_second"]
            identical = speed.get("identical_outputs")
            rows.append(
                [
                    concurrency,
                    drafts,
                    f"{rate['median']:.1f} ({rate['min']:.1f}-{rate['max']:.1f})",
                    _speed_up(speed),
                    _speed_up(speed, "decoding_"),
                    _times_cell(speed["first_token_ms"].values()),
                    _times_cell(speed["per_token_ms"].values()),
                    str(speed["failed_requests"]),
                    "-" if identical is None else f"{identical} of {report['requests']}",
                ]
            )
    return Table("Speed", [*SPEED_COLUMNS], rows)


def _category_table(report: Report) -> Table:
    rows = []
    for drafts, drafter in _drafters(report).items():
        for category, figures in drafter["acceptance"]["by_category"].items():
            rows.append([category, *_acceptance_cells(drafts, figures)])
    return Table("By category", ["category", *ACCEPTANCE_COLUMNS], rows)


def _prompt_length_table(report: Report) -> Table:
    header = ["prompt tokens", *ACCEPTANCE_COLUMNS]
    lowest_concurrency = next(iter(report["baseline"]), None)  # None if nothing was timed
    if lowest_concurrency:
        header.append(f"ms per token at concurrency {lowest_concurrency}, with / without")
    rows = []
    for drafts, drafter in _drafters(report).items():
        for group, figures in drafter["acceptance"]["by_prompt_length"].items():
            row = [group, *_acceptance_cells(drafts, figures)]
            if lowest_concurrency:
                with_drafts = drafter["speed"][lowest_concurrency]["per_token_ms_by_prompt_length"][group]
                alone = report["baseline"][lowest_concurrency]["per_token_ms_by_prompt_length"][group]
                row.append(_times_cell([with_drafts, alone]))
            rows.append(row)
    return Table("By prompt length", header, rows)


def _drafters(report: Report) -> dict[str, Report]:
    """The figures of each server that drafts, under its name in the column of draft tokens."""
    drafters = {str(head["draft_tokens"]): head for head in report["heads"]}
    ngram = report.get("ngram")
    if ngram:
        drafters[f"{ngram['draft_tokens']} by n-gram"] = ngram
    return drafters


def _series(report: Report) -> list[tuple[str, Report]]:
    """Each server's name, and its speeds by concurrency. The verifier alone comes first."""
    series = [("no head", report["baseline"])]
    for name, drafter in _drafters(report).items():
        series.append((name, drafter["speed"]))
    return series


def _acceptance_cells(drafts: str, figures: Report) -> list[str]:
    return [
        drafts,
        str(figures["requests"]),
        f"{figures['acceptance_length']:.3f}",
        interval_text(figures["interval"]),
        ", ".join(f"{rate:.0%}" for rate in figures["rates"]),
        ", ".join(f"{rate:.0%}" for rate in figures["conditional"]),
    ]


def _speed_up(speed: Report, prefix: str = "") -> str:
    """With the prefix `decoding_`, it is the speed-up of decoding alone."""
    speed_up = speed.get(f"{prefix}speed_up")
    if not speed.get(f"{prefix}conclusive"):
        return "inconclusive" if speed_up else "-"
    low, high = speed[f"{prefix}speed_up_interval"]
    return f"{speed_up:.2f} ({low:.2f}-{high:.2f})"


def _times_cell(milliseconds: Iterable[float | None]) -> str:
    return " / ".join("-" if value is None else f"{value:.1f}" for value in milliseconds)


def _plot_speed(report: Report) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    series = _series(report)
    width = 0.8 / len(series)
    for index, (drafts, speeds) in enumerate(series):
        rates = [speed["tokens_per_second"] for speed in speeds.values()]
        offset = (index - (len(series) - 1) / 2) * width
        below = [rate["median"] - rate["min"] for rate in rates]
        above = [rate["max"] - rate["median"] for rate in rates]
        is_baseline = index == 0
        bars = axes.bar(
            [slot + offset for slot in range(len(rates))],
            [rate["median"] for rate in rates],
            width,
            yerr=[below, above],
            label=drafts if is_baseline else f"draft length {drafts}",
            color="0.65" if is_baseline else f"C{index - 1}",
        )
        labels = [f"{speed['speed_up']:.2f}x" if speed.get("conclusive") else "" for speed in speeds.values()]
        axes.bar_label(bars, labels, fontsize=8)
    axes.set_xticks(range(len(report["baseline"])), list(report["baseline"]))
    axes.set(title=PLOTS["speed.png"], xlabel="concurrent requests", ylabel="output tokens/s (median and range)")
    axes.margins(y=0.1)
    figure.legend(loc="outside right upper")
    return figure


def _plot_acceptance(report: Report) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for head in report["heads"]:
        label = f"draft length {head['draft_tokens']}: acceptance length {head['acceptance']['acceptance_length']:.2f}"
        axes.plot(range(1, head["draft_tokens"] + 1), head["acceptance"]["rates"], marker="o", label=label)
    axes.set_xticks(range(1, max(head["draft_tokens"] for head in report["heads"]) + 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(title=PLOTS["acceptance.png"], xlabel="draft position", ylabel="rounds accepted this far", ylim=(0, 1.03))
    axes.legend()
    return figure
