import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from draftsmith.batch.packs import Sample, Span, build_pack
from draftsmith.data.split import coverage, most_frequent
from draftsmith.training.schedule import plan_packs
from tests.support.heads import samples


@given(st.lists(st.integers(1, 50), max_size=200), st.integers(50, 200), st.integers(0, 9))
def test_no_sample_is_lost_or_repeated_and_no_pack_is_over_budget(lengths, capacity, seed):
    packs = plan_packs(np.array(lengths), capacity, seed)
    assert sorted(index for pack in packs for index in pack) == list(range(len(lengths)))
    assert all(0 < sum(lengths[index] for index in pack) <= capacity for pack in packs)
    assert packs == plan_packs(np.array(lengths), capacity, seed)


def test_packs_are_nearly_full():
    lengths = np.random.default_rng(0).integers(20, 600, 3000)
    assert lengths.sum() / (1024 * len(plan_packs(lengths, 1024, 0))) > 0.95


@given(st.lists(samples(), min_size=1, max_size=5))
def test_a_pack_holds_its_samples_end_to_end(conversations):
    pack = build_pack(conversations)
    assert [ids.tolist() for ids in pack.input_ids.split(pack.lengths)] == [s.input_ids for s in conversations]
    assert len(pack.chain_rows) == sum(sample.chains for sample in conversations)


def test_the_indices_of_a_pack():
    pack = build_pack([Sample([5, 6, 7], [(1, 3)]), Sample([1, 2, 3, 4, 5, 6, 7], [(2, 5), (6, 7)])])
    assert pack.positions.tolist() == [0, 1, 2, 0, 1, 2, 3, 4, 5, 6]
    assert (pack.chain_rows.tolist(), pack.chain_depths.tolist()) == ([0, 4, 5], [0, 0, 1])
    assert pack.spans == (Span(0, 0, 0, 1), Span(3, 4, 1, 2))


def test_the_draft_vocabulary_is_the_most_frequent_tokens_then_the_lowest_ids():
    counts = np.array([0, 0, 1, 0, 6, 3])
    assert most_frequent(counts, 2).tolist() == [4, 5]
    assert most_frequent(counts, 4).tolist() == [0, 2, 4, 5]
    assert coverage(counts, most_frequent(counts, 2)) == 0.9
