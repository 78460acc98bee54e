"""Whether to serve a head: its figures beside those of its parent and of n-gram drafting, on the same answers."""

from collections.abc import Iterator, Mapping

from draftsmith.engine.counters import Counters, Interval, interval_text
from draftsmith.formats.record import Rival, Scores, Verdict
from draftsmith.progress import Table
from draftsmith.scoring.intervals import Tally, paired_difference, total
from draftsmith.scoring.speed import head_speed_up, ngram_speed_up

ByConversation = Mapping[str, Counters]


def summed(counters: ByConversation) -> Counters:
    first = next(iter(counters.values()))
    return total(counters.values(), len(first.accepted_per_position), first.temperature)


def tallies(counters: ByConversation) -> dict[str, Tally]:
    return {name: Tally.of(counters[name]) for name in counters}


def lead_over(ours: ByConversation, theirs: ByConversation) -> Interval | None:
    """The 95% interval of our acceptance length minus theirs, paired by conversation."""
    return paired_difference([Tally.of(ours[name]) for name in ours], [Tally.of(theirs[name]) for name in ours])


def judge(head: ByConversation, ngram: ByConversation, parent: ByConversation | None, drafting_cost: float) -> Verdict:
    counters = summed(ngram)
    speed_up = ngram_speed_up(counters.acceptance_length)
    ngram_rival = Rival(counters=counters, speed_up=speed_up, lead=lead_over(head, ngram))

    parent_rival = None
    if parent and parent.keys() == head.keys():  # a resumed run's data may read differently
        counters = summed(parent)
        speed_up = head_speed_up(counters.acceptance_length, drafting_cost)
        parent_rival = Rival(counters=counters, speed_up=speed_up, lead=lead_over(head, parent))

    speed_up = head_speed_up(summed(head).acceptance_length, drafting_cost)
    return Verdict(speed_up=speed_up, ngram=ngram_rival, parent=parent_rival)


def verdict_table(scores: Scores) -> Table:
    head = scores.served
    verdict = scores.verdict
    assert head and verdict
    rows = [["this head", _with_interval(head), "", f"{verdict.speed_up:.2f}"]]
    for name, rival in (("its parent", verdict.parent), ("n-gram lookup", verdict.ngram)):
        if rival:
            difference = head.acceptance_length - rival.counters.acceptance_length
            lead = f"{difference:+.3f} ({interval_text(rival.lead, '+')})"
            rows.append([name, _with_interval(rival.counters), lead, f"{rival.speed_up:.2f}"])
    decoding = f"sampled at temperature {head.temperature}" if head.temperature else "greedy"
    header = ["drafts from", "acceptance length (95%)", "this head's lead (95%)", "expected speed-up"]
    return Table(f"On the verifier's answers, {decoding}", header, rows)


def verdict_notes(scores: Scores) -> Iterator[str]:
    assert scores.served and scores.verdict
    yield break_even_note(scores.served, scores.verdict)
    yield "The speed-ups are estimates for a lightly loaded GPU. `draftsmith evaluate --ngram` measures them."
    parent = scores.verdict.parent
    if not parent:
        return
    clearly_leads = parent.lead and parent.lead[0] > 0
    if not scores.step:
        yield "No update has improved on the parent, so this head has its weights."
    elif not clearly_leads:
        yield "On these requests, this head cannot be told from its parent."


def break_even_note(head: Counters, verdict: Verdict) -> str:
    round_cost = head.acceptance_length / verdict.speed_up
    rival = "the verifier alone"
    needed = round_cost
    if verdict.ngram and verdict.ngram.speed_up > 1:
        rival = "n-gram drafting"
        needed *= verdict.ngram.speed_up
    note = f"A round with this head costs about {round_cost:.2f} passes of the verifier. To beat {rival}, "
    if needed >= 1 + len(head.accepted_per_position):
        return f"{note}even accepting all of its drafts would not be enough."
    note += f"it needs an acceptance length above {needed:.2f}."
    if not head.interval or head.interval[0] <= needed <= head.interval[1]:
        note += " On more prompts, the verdict could change."
    return note


def acceptance_table(groups: list[tuple[str, Counters]]) -> Table:
    rows = []
    for name, counters in groups:
        rates = [f"{rate:.1%}" for rate in counters.rates]
        rows.append([name, f"{counters.drafts:,}", _with_interval(counters), *rates])
    positions = [f"draft {number}" for number in range(1, len(rates) + 1)]
    title = (
        "The share of the rounds in which each draft is accepted. The answers are greedy unless a row says otherwise"
    )
    return Table(title, ["requests", "rounds", "acceptance length (95%)", *positions], rows)


def _with_interval(counters: Counters) -> str:
    return f"{counters.acceptance_length:.3f} ({interval_text(counters.interval)})"
