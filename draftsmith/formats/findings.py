"""Something that is wrong, or may be wrong, with a head."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from draftsmith.errors import UserError

EXPORT_MENDS = "`draftsmith export` writes a mended copy."


@dataclass(frozen=True)
class Finding:
    level: Literal["error", "warning"]  # with an error, vLLM will not serve the head well
    topic: str
    text: str  # what will happen, and how to mend it
    blocks_import: bool = False  # draftsmith cannot know, or cannot run, what the head computes
    still_drafts: bool = False  # despite either, newer vLLM gives the acceptance that `check` predicts

    def __str__(self) -> str:
        return f"{self.level}: {self.topic}: {self.text}"


def fatal(topic: str, text: str) -> Finding:
    return Finding("error", topic, text, blocks_import=True)


def mendable(topic: str, text: str) -> Finding:
    return Finding("error", topic, f"{text} {EXPORT_MENDS}")


def warning(topic: str, text: str, *, blocks_import: bool = False) -> Finding:
    return Finding("warning", topic, text, blocks_import)


def require_importable(findings: Iterable[Finding]) -> None:
    for finding in findings:
        if finding.blocks_import:
            raise UserError(f"The head's {finding.topic}: {finding.text}")
