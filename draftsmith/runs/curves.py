"""The metrics of one run, or of several, as plots."""

from collections.abc import Sequence
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from draftsmith.files import replacing

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Metrics = list[dict[str, Any]]  # the lines of metrics.jsonl

PLOT_MAKER = "draftsmith compare"  # in the picture's metadata, so that only its own pictures are replaced
MOST_POINTS = 80  # in a curve of the updates; each is the mean of its neighbours
VALIDATIONS = {
    "validation": "greedy",
    "sampled_validation": "sampled",
    "probabilistic_validation": "sampled, probabilistic drafts",
}
RIVALS = {"ngram": ("n-gram lookup", ":"), "parent": ("the parent", "--")}  # each one's label and line style


def run_curves(metrics: Metrics) -> list[str]:
    """The plots of a run's page, as SVG elements."""
    acceptance = _new_axes("Acceptance length on held-out prompts, with 95% intervals")
    for number, (key, label) in enumerate(VALIDATIONS.items()):
        _plot_validations(acceptance, metrics, key, color=f"C{number}", label=label)
    verdict: dict[str, Any] = next((line["verdict"] for line in reversed(metrics) if "verdict" in line), {})
    for key, (label, linestyle) in RIVALS.items():
        if key in verdict:
            length = verdict[key]["counters"]["acceptance_length"]
            acceptance.axhline(length, color="gray", linestyle=linestyle, label=label)
    if acceptance.lines:
        acceptance.set_xlim(left=0)
        acceptance.set_ylim(bottom=1)

    loss = _new_axes("Loss on the training text")
    accuracy = _new_axes("Accuracy on the training text")
    for axes, key in ((loss, "step_losses"), (accuracy, "step_accuracies")):
        steps, by_draft = _smoothed(metrics, key)
        for number, values in enumerate(by_draft, start=1):
            axes.plot(steps, values, linewidth=1.2, label=f"draft {number}")
    return [_as_svg(axes) for axes in (acceptance, loss, accuracy) if axes.lines]


def draw_comparison(runs: dict[str, Metrics], path: Path) -> None:
    """`runs` has each run's metrics under its name."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    figure = Figure(figsize=(11, 4.2 + 0.11 * len(runs)), layout="constrained")
    accuracy, acceptance = figure.subplots(1, 2, sharex=True)
    handles = []
    for number, metrics in enumerate(runs.values()):
        style: dict[str, Any] = {"color": f"C{number % 10}", "linestyle": ("-", "--", ":", "-.")[number // 10 % 4]}
        # Losses of different settings do not compare, but the first draft's accuracy does.
        steps, by_draft = _smoothed(metrics, "step_accuracies")
        if steps:
            accuracy.plot(steps, by_draft[0], linewidth=1, **style)
        _plot_validations(acceptance, metrics, "validation", **style)
        handles.append(Line2D([], [], **style))
    accuracy.set(title="the first draft's accuracy on training text", xlabel="update")
    acceptance.set(title="greedy acceptance length on held-out prompts, with 95% intervals", xlabel="update")

    # A legend leaves out a label that begins with an underscore, and reads one with dollar signs as a formula.
    legend = figure.legend(handles, [f" {name}" for name in runs], loc="outside lower center", ncols=2)
    for text in legend.get_texts():
        text.set_parse_math(False)
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=100, metadata={"Software": PLOT_MAKER})


def _plot_validations(axes: "Axes", metrics: Metrics, key: str, **style: Any) -> None:
    validations = {line["step"]: line[key] for line in metrics if key in line}
    if not validations:
        return
    lengths = [counters["acceptance_length"] for counters in validations.values()]
    axes.plot(list(validations), lengths, marker="o", **style)
    for step, counters in validations.items():
        if counters.get("interval"):
            axes.vlines(step, *counters["interval"], color=style["color"], alpha=0.35, linewidth=5)


def _smoothed(metrics: Metrics, key: str) -> tuple[list[int], Sequence[Sequence[float]]]:
    """The steps, and for each draft its values at those steps."""
    updates = [line for line in metrics if "loss" in line and not line.get("skipped")]
    width = len(updates) // MOST_POINTS + 1
    groups = [updates[start : start + width] for start in range(0, len(updates), width)]
    means = [np.mean([line[key] for line in group], axis=0) for group in groups]
    return [group[-1]["step"] for group in groups], np.transpose(means).tolist()


def _new_axes(title: str) -> "Axes":
    from matplotlib.figure import Figure

    axes = Figure(figsize=(5.4, 3.8), layout="constrained").subplots()
    axes.set_title(title, loc="left", fontsize="medium")
    axes.set_xlabel("update")
    axes.locator_params("x", integer=True)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _as_svg(axes: "Axes") -> str:
    figure: Any = axes.figure
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize="small")
    file = StringIO()
    figure.savefig(file, format="svg")
    document = file.getvalue()
    return document[document.index("<svg") :]
