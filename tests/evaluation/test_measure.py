import pytest

from draftsmith.data.prompts import read_prompts
from draftsmith.engine.client import Reply
from draftsmith.engine.counters import Counters
from draftsmith.evaluation.measure import acceptance_figures, build_requests, count_acceptance
from draftsmith.recipe.prompts import prompts_source


class EasyAndHard:
    """A client and its server. Each request takes one round, whose one draft is accepted if the prompt is easy."""

    def __init__(self):
        self.server = self
        self.counted = Counters.zero(1)

    def counters(self):
        return self.counted

    def send_all(self, bodies, concurrency):
        for body in bodies:
            self.counted += Counters(1, (int("easy" in str(body["messages"])),))
        return [Reply("an answer", prompt_tokens=10) for _ in bodies]


def test_a_file_that_is_sorted_by_category_gets_the_interval_of_its_single_prompts():
    rows = [{"turns": [f"{kind} {number}"], "category": kind} for kind in ("easy", "hard") for number in range(320)]
    client = EasyAndHard()
    requests, _ = build_requests(client, read_prompts(prompts_source(rows)).rows, concurrency=1)
    figures = acceptance_figures(count_acceptance(client, requests, concurrency=1), requests, draft_tokens=1)

    low, high = figures["interval"]
    margin_of_a_fair_coin = 1.96 * 0.5 / len(rows) ** 0.5
    assert figures["acceptance_length"] == 1.5
    # The spread of 32 batches is itself noisy. Batches of one category each would give 4.7 times the margin.
    assert (high - low) / 2 == pytest.approx(margin_of_a_fair_coin, rel=0.35)
    assert figures["by_category"]["easy"]["interval"] == [2.0, 2.0]
