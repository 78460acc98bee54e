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


def reminded(question):
    turns = [("system", "Be brief."), ("user", question), ("system", "It is Monday.")]
    return {"messages": [{"role": role, "content": text} for role, text in turns]}


class SystemMessageFirst:
    """A client of a server that refuses long requests, and whose template may refuse a later system message."""

    def __init__(self, takes_later_ones):
        self.takes_later_ones = takes_later_ones

    def send_all(self, bodies, concurrency):
        return [self.reply(body["messages"]) for body in bodies]

    def reply(self, messages):
        if "system" in [message["role"] for message in messages[1:]] and not self.takes_later_ones:
            return Reply(error="the system message must come first", is_refused=True)
        if "long" in str(messages):
            return Reply(error="too long", is_refused=True)
        return Reply("an answer", prompt_tokens=10)


@pytest.mark.parametrize(
    ("takes_later_ones", "wanted"),
    [(True, ["Be brief.", "Why?", "It is Monday."]), (False, ["Be brief.It is Monday.", "Why?"])],
)
def test_a_later_system_message_is_sent_as_training_renders_it(takes_later_ones, wanted):
    rows = read_prompts(prompts_source([reminded("Why?"), reminded("Why so long?")])).rows
    (request,), (refusal,) = build_requests(SystemMessageFirst(takes_later_ones), rows, concurrency=1)
    assert [message["content"] for message in request.body["messages"]] == wanted
    assert refusal.endswith("too long")


def test_a_request_that_fails_by_chance_is_not_sent_as_another_prompt():
    class Flaky(SystemMessageFirst):
        def reply(self, messages):
            return Reply(error="the reply broke off") if len(messages) == 3 else super().reply(messages)

    rows = read_prompts(prompts_source([reminded("Why?"), {"turns": ["How?"]}])).rows
    (request,), (failure,) = build_requests(Flaky(takes_later_ones=True), rows, concurrency=1)
    assert request.body["messages"] == [{"role": "user", "content": "How?"}]
    assert failure.endswith("broke off")
