from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from draftsmith.engine.counters import Counters
from draftsmith.scoring.diagnosis import _span, pieces
from draftsmith.scoring.misses import Figures, Mark, MarkedToken, Turn
from draftsmith.verifier.answers import Answer


def test_each_token_is_marked_by_the_round_that_meets_it():
    answer, unused = Answer([1, 2, 3, 4, 5, 9, 6, 7, 0, 0], 8), [0, 0]
    drafts = [[2, 3], unused, unused, [5, 8], unused, [1, 7], [7, 0], unused]
    turn = Turn.of("question", drafts, answer, vocabulary=range(9), ngram=Counters.zero(2))
    assert [(token.token, token.mark, token.draft) for token in turn.tokens] == [
        *((1, "undrafted", None), (2, "accepted", None), (3, "accepted", None), (4, "undrafted", None)),
        *((5, "accepted", None), (9, "outside", 8), (6, "missed", 1), (7, "accepted", None)),
    ]
    figures = Figures.of([turn], 2, None)
    assert (figures.counters.drafts, figures.misses, figures.misses_outside_vocabulary) == (4, 2, 1)


def test_the_pieces_of_an_answer_spell_its_text(verifier_folder):
    tokenizer = AutoTokenizer.from_pretrained(verifier_folder("qwen3"))

    @given(st.text("a <é中🙂\n", min_size=1))
    def holds(text):
        tokens = [MarkedToken(token, Mark.ACCEPTED) for token in tokenizer.encode(text, add_special_tokens=False)]
        tokens[-1] = tokens[-1]._replace(mark=Mark.MISSED)
        shown = [(piece, own[-1].mark) for piece, own in pieces(tokens, tokenizer)]
        assert shown == [*((character, "accepted") for character in text[:-1]), (text[-1], "missed")]

    holds()


def test_a_character_of_several_tokens_shows_the_mark_of_each(verifier_folder):
    tokenizer = AutoTokenizer.from_pretrained(verifier_folder("qwen3"))
    first, second, third = tokenizer.encode("中", add_special_tokens=False)
    tokens = [MarkedToken(first, Mark.ACCEPTED), MarkedToken(second, Mark.ACCEPTED)]
    (piece,) = pieces([*tokens, MarkedToken(third, Mark.MISSED, draft=second)], tokenizer)
    text, attributes = _span(*piece, tokenizer)
    assert "var(--accepted) 0 33%, var(--accepted) 0 67%, var(--missed) 0 100%" in attributes["style"]
    assert (text, attributes["title"]) == ("中", "drafted: a part of a character")
