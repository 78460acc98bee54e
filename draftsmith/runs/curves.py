"""A run's metrics as a picture."""

from pathlib import Path
from typing import Any

from draftsmith.files import replacing


def draw_curves(lines: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6))
    figure.subplots_adjust(left=0.05, right=0.98, bottom=0.14, top=0.9, wspace=0.22)
    loss, accuracy, acceptance = figure.subplots(1, 3)
    updates = [line for line in lines if "loss" in line and not line.get("skipped")]
    for axes, key, title in ((loss, "step_losses", "loss"), (accuracy, "step_accuracies", "accuracy on training text")):
        for number, values in enumerate(zip(*(line[key] for line in updates), strict=True), start=1):
            axes.plot([line["step"] for line in updates], values, linewidth=1, label=f"draft {number}")
        axes.set(title=title, xlabel="update")
    for key, label in (("validation", "greedy"), ("sampled_validation", "sampled")):
        if points := [(line["step"], line[key]["acceptance_length"]) for line in lines if key in line]:
            acceptance.plot(*zip(*points, strict=True), marker="o", label=label)
    acceptance.set(title="acceptance length on held-out prompts", xlabel="update")
    acceptance.sharex(loss)
    for axes in (loss, acceptance):
        if axes.lines:
            axes.legend(loc="upper right" if axes is loss else "lower right")
    with replacing(path) as partial:
        figure.savefig(partial, format="png", dpi=90)
