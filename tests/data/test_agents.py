"""Agents' traffic: each answer once, each token once, and whole conversations held out."""

import random
import re
from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, Qwen3Config

from draftsmith import UserError, load_recipe
from draftsmith.batch.packs import BRANCH_MARGIN
from draftsmith.data.chat import tokens
from draftsmith.data.chat.answers import AnswerWriter
from draftsmith.data.chat.encoder import Encoder
from draftsmith.data.chat.loops import without_loop
from draftsmith.data.chat.markers import Markers
from draftsmith.data.chat.samples import tokenize
from draftsmith.data.chat.template import Template, load_template
from draftsmith.data.media.locations import MediaAccess
from draftsmith.data.prompts import read_prompts
from draftsmith.data.shapes.parsing import parse_conversation
from draftsmith.data.split import hold_out
from draftsmith.data.trees import TreeLimit
from draftsmith.recipe.prompts import prompts_source
from draftsmith.recipe.schema import VerifierSettings
from draftsmith.verifier.config import read_config
from tests.support.rows import chat, corpus_of, read_rows, small_recipe, split_of, write_rows
from tests.support.trees import all_trees, as_appended, as_log, distinct_tokens, trained_requests
from tests.support.verifiers import TEMPLATES

SYSTEM = {"role": "system", "content": "You book flights. " * 8}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def conversation(number, turns=4, opening=(), reasons=False):
    texts = [
        text for turn in range(turns) for text in (f"Customer {number} asks {turn}.", f"Reply {turn} to {number}.")
    ]
    messages = chat(*opening, *texts)["messages"]
    for message in messages[1::2] if reasons else ():
        message["reasoning"] = "Let me see."
    return {"messages": [SYSTEM, *messages]}


def recipe_for(folder, tmp_path, *files, settings=()):
    paths = [str(write_rows(tmp_path / f"{len(list(tmp_path.iterdir()))}.jsonl", rows)) for rows in files]
    return small_recipe(folder, tmp_path / "unused", f"data.train={paths}", "data.max_length=null", *settings)


def held_out_customers(split):
    """The customers whose requests are scored, and those whose answers are trained on."""
    decode = split.corpus.template.tokenizer.decode
    scored = [decode(split.corpus.prompt(number).input_ids) for number in split.held_out]
    trained = [decode(prompt) for prompt, _ in trained_requests(split.trees)]
    return [
        {text.split("Customer ")[1].split()[0] for text in texts if "Customer" in text} for texts in (scored, trained)
    ]


@pytest.mark.parametrize("template", ["chat", "thinking"])
def test_every_form_of_a_log_gives_the_same_answers_each_once(template, verifier_folder, tmp_path):
    folder = verifier_folder("qwen3", TEMPLATES[template])
    conversations = [conversation(number, reasons=True) for number in range(12)]
    log, appended = as_log(conversations), as_appended(conversations)
    random.Random(0).shuffle(log)
    random.Random(0).shuffle(appended)
    forms = [[conversations], [log], [appended], [log[:20], log[20:]], [appended, conversations, log]]

    corpora = [corpus_of(recipe_for(folder, tmp_path, *files)) for files in forms]
    expected = trained_requests(all_trees(corpora[0]))
    assert len(expected) == 48
    for corpus in corpora:
        trees = all_trees(corpus)
        assert trained_requests(trees) == expected
        assert 0.9 * trees.tokens.sum() <= distinct_tokens(expected) + BRANCH_MARGIN * (template == "thinking") * 48
        assert sum(report.supervised_tokens for report in corpus.reports) == sum(len(one[1]) for one in expected)
    assert "72 of its 120 answers repeat another" in "\n".join(corpora[2].reports[0].lines())


def test_other_answers_to_the_same_prompt_are_all_kept(verifier_folder, tmp_path):
    rows = [{"messages": [SYSTEM, *chat("Hi", answer)["messages"]]} for answer in ("Hello.", "Hello there.", "Hello.")]
    corpus = corpus_of(recipe_for(verifier_folder("qwen3"), tmp_path, rows))
    answers = [corpus.template.tokenizer.decode(answer) for _, answer in trained_requests(all_trees(corpus))]
    assert sorted(answers) == ["Hello there.<|im_end|>", "Hello.<|im_end|>"]


def test_ordinary_chats_have_no_branches(verifier_folder, tmp_path):
    rows = [chat(f"Question {number}", "An answer.", "More?", "No.") for number in range(20)]
    assert not all_trees(corpus_of(recipe_for(verifier_folder("qwen3"), tmp_path, rows))).shared.any()


@pytest.mark.parametrize("limit", [TreeLimit(tokens=600), TreeLimit(work=900)])
def test_a_tree_that_passes_its_limit_is_cut_and_loses_nothing(limit, verifier_folder, tmp_path):
    folder = verifier_folder("qwen3", TEMPLATES["thinking"])
    corpus = corpus_of(recipe_for(folder, tmp_path, [conversation(number, turns=5) for number in range(3)]))
    whole, cut = all_trees(corpus), all_trees(corpus, limit)
    assert len(cut) > len(whole)
    assert all(map(limit.allows, cut.tokens, cut.chains))
    assert trained_requests(cut) == trained_requests(whole)


@pytest.mark.parametrize("opening", [(), ("Hi", "Hello."), ("2 + 2?", "4.", "3 + 3?", "6.")], ids=len)
@pytest.mark.parametrize("count", [6, 40])
def test_whole_conversations_are_held_out_in_any_form_and_scored_at_all_turns(
    count, opening, verifier_folder, tmp_path
):
    conversations = [conversation(number, 2 + number % 5, opening) for number in range(count)]
    splits = []
    for rows in (conversations, as_log(conversations)[::-1], as_appended(conversations)):
        splits.append(
            split_of(recipe_for(verifier_folder("qwen3"), tmp_path, rows, settings=["validation.prompts=99"]))
        )
    scored, trained = held_out_customers(splits[0])
    assert scored and scored.isdisjoint(trained) and len(scored | trained) == count
    assert all(held_out_customers(split) == [scored, trained] for split in splits)
    assert len(splits[0].held_out) >= sum(2 + int(number) % 5 for number in scored)


def with_the_time(rows, place):
    """The requests, each with other text in its system prompt or in its tool's description."""
    stamped = []
    for number, row in enumerate(rows):
        time = f"The time is {number}."
        if place == "system":
            stamped.append({"messages": [SYSTEM | {"content": time}, *row["messages"][1:]]})
        else:
            stamped.append(row | {"tools": [{"type": "function", "function": {"name": "f", "description": time}}]})
    return stamped


@pytest.mark.parametrize("place", ["system", "tools"])
@pytest.mark.parametrize("opening", [(), ("Hi", "Hello.")], ids=len)
def test_instructions_that_change_with_each_request_do_not_split_a_conversation(
    place, opening, verifier_folder, tmp_path
):
    rows = with_the_time(as_appended([conversation(number, 6, opening) for number in range(5)]), place)
    scored, trained = held_out_customers(split_of(recipe_for(verifier_folder("qwen3"), tmp_path, rows)))
    assert scored and scored.isdisjoint(trained) and len(scored | trained) == 5
    prompts = [row for row in read_prompts(prompts_source(rows)).rows if "Customer" in str(row.conversation.messages)]
    assert len({row.conversation_id for row in prompts}) == 5


@pytest.mark.parametrize("form", [list, as_log])
def test_conversations_may_differ_only_in_their_system_prompts(form):
    texts = ["Summarise it.", "Done.", "Shorter.", "Yes.", "Again.", "No."]
    rows = []
    for number in range(12):
        document = SYSTEM | {"content": f"Document {number}"}
        rows.append({"messages": [document, *chat(*texts[: 2 + 2 * (number % 3)])["messages"]]})
    assert len({row.conversation_id for row in read_prompts(prompts_source(form(rows))).rows}) == 12


def test_a_log_that_grows_holds_out_what_it_did_and_nothing_that_was_trained_on(verifier_folder, tmp_path):
    earlier = None
    for count, turns in ((60, 2), (90, 3), (200, 3)):
        rows = as_log([conversation(number, turns) for number in range(count)])
        split = split_of(recipe_for(verifier_folder("qwen3"), tmp_path, rows, settings=["validation.prompts=99"]))
        scored, trained = held_out_customers(split)
        assert earlier is None or (earlier[0] < scored and earlier[1] < trained)
        earlier = scored, trained


def test_check_and_evaluate_take_each_logged_request_once():
    conversations = [conversation(number) for number in range(3)]
    asked = []
    for rows in (conversations, as_log(conversations), as_appended(conversations)):
        prompts = read_prompts(prompts_source(rows)).rows
        asked.append([row.conversation.before(turn).messages for row in prompts for turn in row.request_turns])
    assert len(asked[0]) == 12
    assert asked[0] == asked[1] == asked[2]


@pytest.mark.parametrize("form", [list, as_log, as_appended])
@pytest.mark.parametrize("opening", [(), ("Summarise what follows.", "Go on.")])
def test_the_prompts_of_check_and_evaluate_know_their_conversations(form, opening):
    rows = form([conversation(number, opening=opening) for number in range(6)])
    customers = defaultdict(set)
    for row in read_prompts(prompts_source(rows)).rows:
        for customer in re.findall(r"Customer (\d+)", str(row.conversation.messages)):
            customers[row.conversation_id].add(int(customer))
    assert sorted(map(list, customers.values())) == [[number] for number in range(6)]


@pytest.mark.parametrize("form", [list, as_log, as_appended])
def test_requests_past_the_limit_are_lost_and_the_message_has_a_value_that_would_do(form, verifier_folder, tmp_path):
    rows = form([conversation(number, turns=8) for number in range(4)])
    with pytest.raises(UserError, match=r"12 of the 32 r.* They pass data.max_length=450\. Set data") as refusal:
        corpus_of(recipe_for(verifier_folder("qwen3"), tmp_path, rows, settings=["data.max_length=450"]))
    enough = str(refusal.value).split("Set ")[1].split(",")[0]
    (report,) = corpus_of(recipe_for(verifier_folder("qwen3"), tmp_path, rows, settings=[enough])).reports
    assert (report.requests - report.repeated_requests, report.truncated_tokens) == (32, 0)


def reasoning_agent(rounds, steps, thought="Let me see."):
    """In each round the user asks, and the agent calls a tool so many times before it answers."""
    messages = [SYSTEM]
    for number in range(rounds):
        messages.append({"role": "user", "content": f"Task {number}."})
        for step in range(steps(number)):
            call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": f'{{"at": {step}}}'}}
            messages.append({"role": "assistant", "content": "", "reasoning": thought, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": "a", "content": f"Found {step}."})
        messages.append({"role": "assistant", "content": f"Done with {number}.", "reasoning": thought})
    return {"messages": messages, "tools": [{"type": "function", "function": {"name": "look", "parameters": {}}}]}


@pytest.fixture
def qwen3_template(verifier_folder, reference_dir):
    return verifier_folder("qwen3", (reference_dir / "verifiers" / "chat_templates" / "qwen3.jinja").read_text())


def test_prompts_that_fit_again_once_the_reasoning_is_dropped_are_kept(qwen3_template, tmp_path):
    agent = reasoning_agent(4, lambda number: 0 if number else 4, thought="Hm. " * 60)
    messages = agent["messages"]
    rows = [
        {"request": agent | {"messages": messages[:turn]}, "response": {"choices": [{"message": message}]}}
        for turn, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
    whole, log = (corpus_of(recipe_for(qwen3_template, tmp_path, form)) for form in ([agent], rows))
    assert 0 < whole.reports[0].lost_requests == log.reports[0].lost_requests < 4
    assert trained_requests(all_trees(whole)) == trained_requests(all_trees(log))


@pytest.mark.parametrize("steps", [lambda number: 2, lambda number: (0, 20, 3)[number % 3]], ids=["short", "long"])
def test_an_agent_that_reasons_is_prepared_in_linear_time(steps, qwen3_template, monkeypatch):
    verifier = VerifierSettings(name=str(qwen3_template))
    config = read_config(verifier)
    config.max_position_embeddings = 1 << 17
    writer = AnswerWriter(load_template(verifier, config, {}))
    render, rendered = Template.render, []
    monkeypatch.setattr(
        Template, "render", lambda self, one, *more: rendered.append(len(one.messages)) or render(self, one, *more)
    )

    costs = []
    for rounds in (12, 36):
        rendered.clear()
        tokenize(parse_conversation(reasoning_agent(rounds, steps), MediaAccess()), [], writer, 1 << 17)
        costs.append(sum(rendered))
    assert costs[1] < 4 * costs[0]

    agent = parse_conversation(reasoning_agent(12, steps), MediaAccess())
    in_linear_time = tokenize(agent, [], writer, 1 << 17)
    monkeypatch.setattr(tokens, "TURNS_AT_ONCE", 9999)
    assert in_linear_time == tokenize(agent, [], writer, 1 << 17)


def test_odd_turns_in_a_long_conversation_cost_themselves_and_no_quadratic_time(qwen3_template, monkeypatch):
    verifier = VerifierSettings(name=str(qwen3_template))
    config = read_config(verifier)
    config.max_position_embeddings = 1 << 17
    writer = AnswerWriter(load_template(verifier, config, {"enable_thinking": False}))
    row = conversation(0, turns=40)
    for turn in (2, 8, 30):
        row["messages"][turn]["reasoning"] = "Thinking is off."
    render, lengths = Template.render, []
    monkeypatch.setattr(
        Template, "render", lambda self, one, *more: lengths.append(len(one.messages)) or render(self, one, *more)
    )
    found = tokenize(parse_conversation(row), [], writer, 1 << 17)
    assert (len(found.turns), len(found.odd_turns)) == (37, 3)
    assert sum(length > 40 for length in lengths) < 10
    monkeypatch.setattr(tokens, "TURNS_AT_ONCE", 9999)
    assert found[:2] == tokenize(parse_conversation(row), [], writer, 1 << 17)[:2]


@pytest.mark.parametrize("ending", ["A", "B", "C", "D"])
def test_a_conversation_that_forks_has_its_history_computed_once(ending, verifier_folder, tmp_path):
    history = conversation(0, turns=15)["messages"]
    rows = [{"messages": history + chat(question * 70, "So.")["messages"]} for question in (ending, "xy")]
    trees = all_trees(corpus_of(recipe_for(verifier_folder("qwen3"), tmp_path, rows)))
    assert trees.tokens.sum() <= distinct_tokens(trained_requests(trees)) + BRANCH_MARGIN


def test_an_answer_that_several_sources_have_gets_the_highest_of_their_weights(verifier_folder, tmp_path):
    rows = [chat(f"Question {number}", "An answer.") for number in range(40)]
    files = [write_rows(tmp_path / f"{count}.jsonl", rows[:count]) for count in (40, 10)]
    held_out = write_rows(tmp_path / "held_out.jsonl", [chat("Another", "An answer.")])
    sources = f"data.train=[{files[0]}, {{path: {files[1]}, weight: 5}}]"
    split = split_of(small_recipe(verifier_folder("qwen3"), files[0], sources, f"data.validation={held_out}"))
    assert split.repeats[:50].tolist() == [0] * 10 + [1] * 30 + [5] * 10


def test_a_pre_tokenized_log_holds_out_whole_conversations(verifier_folder, tmp_path):
    folder = verifier_folder("qwen3")
    log = corpus_of(recipe_for(folder, tmp_path, as_log([conversation(number) for number in range(30)])))
    rows = [
        {"input_ids": prompt + answer, "loss_mask": [0] * len(prompt) + [1] * len(answer)}
        for prompt, answer in trained_requests(all_trees(log))
    ]
    scored, trained = held_out_customers(split_of(recipe_for(folder, tmp_path, rows)))
    assert scored.isdisjoint(trained) and len(scored) < 10 and len(scored | trained) == 30


def test_requests_that_the_verifier_could_never_serve_are_counted_and_stop_no_run(verifier_folder, tmp_path):
    (report,) = corpus_of(recipe_for(verifier_folder("qwen3"), tmp_path, as_log([conversation(0, turns=40)]))).reports
    assert 4 < report.lost_requests == 40 - report.requests
    assert "the verifier's context of 2,048 tokens cut off" in "\n".join(report.lines())


@given(st.lists(st.integers(0, 500), min_size=1, max_size=300), st.integers(0, 3000), st.integers(0, 299))
def test_a_loop_is_cut_after_1024_tokens_and_any_other_answer_is_kept(pattern, before, extra):
    start = list(range(1000, 1000 + before))
    answer = start + pattern * (2000 // len(pattern)) + pattern[: extra % len(pattern)]
    assert max(1024, before) <= without_loop(answer) <= max(1024, before + 2 * len(pattern))
    assert without_loop([*start, *pattern, *pattern]) == before + 2 * len(pattern) or len(set(pattern)) < len(pattern)


@pytest.fixture(scope="module")
def smollm():
    verifier = VerifierSettings(name=SMOLLM)
    return load_template(verifier, read_config(verifier), {})


pieces = st.sampled_from(["<|im_start|>", "<|im_end|>", "<|im_", "end|>", " ", "\n", "user", "a", "é"])


@given(st.lists(st.tuples(st.integers(0, 60), st.lists(pieces, max_size=8)), max_size=6))
def test_texts_that_begin_alike_are_encoded_as_each_is_alone(smollm, edits):
    encode, text = Encoder(smollm), ""
    for kept, added in edits:
        text = text[:kept] + "".join(added)
        assert encode(text) == smollm.encode(text)


@pytest.mark.parametrize(
    ("name", "opening"),
    [("qwen3", '<tool_call>\n{"name": "'), ("llama3_1", '{"name": "'), ("gptoss", "to=functions."), ("qwen2_5_vl", "")],
)
def test_the_opening_of_a_tool_call_is_found_in_the_template(name, opening, verifier_folder, reference_dir):
    verifier = VerifierSettings(name=str(verifier_folder("qwen3")))
    text = (reference_dir / "verifiers" / "chat_templates" / f"{name}.jinja").read_text()
    assert Markers(load_template(verifier, read_config(verifier), {}, text)).call_opening == opening


@pytest.mark.long
@pytest.mark.parametrize("log", ["airline", pytest.param("coding", marks=pytest.mark.slow)])
@pytest.mark.parametrize("template", ["qwen3", pytest.param("qwen2_5", marks=pytest.mark.slow)])
def test_real_logs_keep_every_answer_and_are_computed_about_once(template, log, reference_dir, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.chat_template = (reference_dir / "verifiers" / "chat_templates" / f"{template}.jinja").read_text()
    tokenizer.save_pretrained(tmp_path / "verifier")
    Qwen3Config(vocab_size=49152, max_position_embeddings=131072, eos_token_id=2).save_pretrained(tmp_path / "verifier")
    file = reference_dir / "datasets" / f"agent_{log}.jsonl"
    rows = as_log(read_rows(file))
    random.Random(0).shuffle(rows)

    epochs = []
    for data in (file, write_rows(tmp_path / "log.jsonl", rows)):
        recipe = load_recipe({"verifier.name": str(tmp_path / "verifier"), "data.train": str(data)})
        corpus = corpus_of(recipe)
        trees = hold_out(corpus, recipe).trees
        epochs.append(trained_requests(trees))
        assert (corpus.reports[0].requests, corpus.reports[0].truncated_tokens) == (len(rows), 0)
        assert trees.tokens.sum() <= 1.15 * distinct_tokens(epochs[-1])
    assert epochs[0] == epochs[1]
