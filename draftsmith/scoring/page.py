"""The files of `check --out`: a line of figures for each prompt, and a page of the worst and the best answers."""

import json
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import Any

from draftsmith.errors import counted
from draftsmith.files import replacing
from draftsmith.progress import Table
from draftsmith.scoring.misses import Mark, MarkedToken, Prediction, ScoredPrompt, summary

FIGURES, PAGE = "acceptance.jsonl", "misses.html"
WORST, BEST = 10, 5
FEWEST_ROUNDS = 4  # a shorter answer is the worst or the best only by chance
LONGEST_QUESTION = 1000
LONGEST_CHARACTER = 4  # in tokens; a tokenizer may give each byte of a character its own
UNDECODED = "\ufffd"  # what a tokenizer shows for an incomplete character
LEGEND = {
    Mark.ACCEPTED: "accepted",
    Mark.MISSED: "missed",
    Mark.OUTSIDE: "missed, and outside the draft vocabulary",
    Mark.UNDRAFTED: "not drafted: the first token, or the one after a fully accepted round",
}
HOW_TO_READ = "Point at a miss to see the head's draft. A character made of several tokens has a stripe for each."
HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Why drafts miss</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 62rem; margin: 2rem auto;
  padding: 0 1rem; overflow-wrap: anywhere }
.table { overflow-x: auto } table { border-collapse: collapse; overflow-wrap: break-word }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #ddd; text-align: left }
td + td + td { white-space: nowrap }
section { border-top: 1px solid #ddd; margin-top: 1.2rem } h3 { margin: .7rem 0 0 } h3 + p { margin: 0; color: #555 }
.question, .answer { white-space: pre-wrap; margin: .6rem 0 }
.question { background: #f3f3f3; padding: .5rem .7rem }
.answer { font: 14px/1.8 ui-monospace, monospace }
.answer span, .legend span { border-radius: 3px; margin-right: 1px } .legend span { margin-right: .6rem }
:root { --undrafted: #fff; --accepted: #c4ecc9; --missed: #ffd2c2; --outside: #d9c7ff }
.accepted { background: var(--accepted) }
.missed { background: var(--missed); border-bottom: 2px solid #c8401a }
.outside { background: var(--outside); border-bottom: 2px dotted #4b1fb0 }
</style></head><body>
<h1>Why drafts miss</h1>"""


def write_diagnosis(folder: Path, predictions: Sequence[Prediction], tokenizer: Any, method: str) -> None:
    """The page shows the answers at the first of the draft lengths."""
    with replacing(folder / FIGURES) as partial, partial.open("w", encoding="utf-8", errors="replace") as file:
        for prediction in predictions:
            for prompt in prediction.prompts:
                figures = {k: v for k, v in prompt.figures.as_dict().items() if k not in ("prompts", "interval")}
                line = {"place": prompt.place, "category": prompt.category, "draft_tokens": prediction.draft_tokens}
                print(json.dumps(line | figures, ensure_ascii=False), file=file)
    with replacing(folder / PAGE) as partial:
        partial.write_text("\n".join(_page(predictions, tokenizer, method)), encoding="utf-8", errors="replace")


def _page(predictions: Sequence[Prediction], tokenizer: Any, method: str) -> Iterator[str]:
    yield from (HEAD, f"<p>{escape(method)}</p>", _table(summary(predictions)))
    shown = predictions[0]
    telling = [prompt for prompt in shown.prompts if prompt.figures.counters.drafts >= FEWEST_ROUNDS] or shown.prompts
    ranked = sorted(telling, key=lambda prompt: prompt.figures.counters.acceptance_length)
    best = ranked[len(ranked) - min(BEST, len(ranked) // 2) :]
    worst = ranked[: min(WORST, len(ranked) - len(best))]
    legend = " ".join(f'<span class="{mark}">{text}</span>' for mark, text in LEGEND.items())
    for title, prompts in (("worst", worst), ("best", best[::-1])):
        if prompts:
            yield f"<h2>The {title} answers, with {counted(shown.draft_tokens, 'draft token')}</h2>"
            yield f'<p class="legend">{legend}<br>{HOW_TO_READ}</p>'
            yield from (_section(prompt, tokenizer) for prompt in prompts)
    yield "</body></html>\n"


def _table(table: Table) -> str:
    rows = [("th", table.header), *(("td", row) for row in table.rows)]
    lines = ("<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>" for tag, cells in rows)
    return f'<div class="table"><table>{"".join(lines)}</table></div>'


def _section(prompt: ScoredPrompt, tokenizer: Any) -> str:
    figures = prompt.figures
    about = f"{prompt.place}; category {prompt.category}; {figures.misses:,} missed"
    about += f", {figures.misses_outside_vocabulary:,} of them outside the draft vocabulary"
    parts = [f"<section><h3>Acceptance length {figures.counters.acceptance_length:.2f}</h3><p>{escape(about)}</p>"]
    for turn in prompt.turns:
        question, half = turn.question, LONGEST_QUESTION // 2
        if len(question) > LONGEST_QUESTION:
            question = f"{question[:half]}\n[{len(question) - 2 * half:,} characters are left out]\n{question[-half:]}"
        spans = "".join(_span(text, tokens, tokenizer) for text, tokens in pieces(turn.tokens, tokenizer))
        parts.append(f'<div class="question" dir="auto">{escape(question)}</div>')
        parts.append(f'<div class="answer" dir="auto">{spans}</div>')
    return "".join(parts) + "</section>"


def _span(text: str, tokens: Sequence[MarkedToken], tokenizer: Any) -> str:
    marks = [token.mark for token in tokens]
    attributes = f'class="{max(marks, key=list(Mark).index)}"'
    if len(set(marks)) > 1:
        stripes = (f"var(--{mark}) 0 {end / len(marks):.0%}" for end, mark in enumerate(marks, start=1))
        attributes += f' style="background: linear-gradient(to right, {", ".join(stripes)})"'
    if drafts := [tokenizer.decode([token.draft]) for token in tokens if token.draft is not None]:
        shown = ("a part of a character" if UNDECODED in draft else repr(draft) for draft in drafts)
        attributes += f' title="drafted: {escape(", ".join(shown))}"'
    return f"<span {attributes}>{escape(text)}</span>"


def pieces(tokens: Sequence[MarkedToken], tokenizer: Any) -> Iterator[tuple[str, Sequence[MarkedToken]]]:
    """Each token's text. Tokens that share a character become one piece.

    A piece is decoded after the piece before it, because some tokenizers drop the space at the start of a text.
    """
    ids, before, start = [token.token for token in tokens], 0, 0
    for end in range(1, len(ids) + 1):
        known, text = (tokenizer.decode(ids[before:stop], clean_up_tokenization_spaces=False) for stop in (start, end))
        if not text.endswith(UNDECODED) or end == len(ids) or end - start > 4 * LONGEST_CHARACTER:
            yield text[len(known) :], tokens[start:end]
            before, start = start, end
