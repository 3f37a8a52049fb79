import numpy as np
import pytest

from numpyro_mmd._base.types import Inputs
from numpyro_mmd._jax.batches import BLOCK_BUDGET, Sliced, Whole, batches_of, bucket

N = 203
SHARED = np.array([10.0, 20, 30])
ROWS = Inputs((np.arange(N, dtype=float), np.arange(2.0 * N).reshape(N, 2)), (SHARED,))
every_kind = pytest.mark.parametrize(
    "batches", [Whole(N), Sliced(N), Sliced(N, batch_size=7)], ids=["whole", "sliced", "small"]
)


def per_row(inputs):
    first, second = inputs.rows
    return {"sum": first + inputs.shared[0].sum(), "pair": 2 * second}


@every_kind
def test_blocks_hold_each_row_once_and_pad_with_a_real_row(batches):
    blocks = list(batches.blocks(ROWS, 1))
    assert {len(index) for index, _ in blocks} == {batches.block_size(1)}
    index = np.concatenate([index for index, _ in blocks])
    np.testing.assert_array_equal(index, np.r_[np.arange(N), np.full(len(index) - N, -1)])
    values = np.concatenate([block.rows[0] for _, block in blocks])
    np.testing.assert_array_equal(values, ROWS.rows[0][index])
    assert all(np.array_equal(block.shared[0], SHARED) for _, block in blocks)


@every_kind
def test_collect_is_the_function_of_all_rows(batches):
    np.testing.assert_equal(batches.collect(per_row, ROWS, 1), per_row(ROWS))


@every_kind
@pytest.mark.parametrize("count", [1, 70, 1000])
def test_a_covering_block_holds_the_rows_at_their_places(batches, count):
    index = np.random.default_rng(0).integers(0, N, count)
    block, places = batches.covering(ROWS, index)
    np.testing.assert_array_equal(block.rows[0][places], index)


@every_kind
@pytest.mark.parametrize("candidates, rows", [(1, 1), (5, 16), (70, 37)])
def test_each_candidate_gets_its_own_rows(batches, candidates, rows):
    rng, shapes = np.random.default_rng(0), set()
    thetas, index = rng.normal(size=(candidates, 1)), rng.integers(0, N, (candidates, rows))

    def function(axis, thetas, inputs):
        assert inputs.rows[0].ndim == (1 if axis is None else 2)
        shapes.add((thetas.shape, inputs.rows[0].shape))
        return thetas * inputs.rows[0]

    found = batches.over_candidates(function, thetas, ROWS, index, 1000)
    np.testing.assert_array_equal(found, thetas * index)
    assert len(shapes) == 1


def test_the_model_never_sees_a_dropped_row():
    dropped = np.isin(np.arange(N), [0, 100, N - 1])
    batches = Sliced(N).without(dropped)
    for seen in (
        batches.collect(lambda inputs: inputs.rows[0], ROWS, 1),
        batches.whole(ROWS).rows[0],
        batches.covering(ROWS, np.arange(N))[0].rows[0][:N],
    ):
        assert not dropped[seen.astype(int)].any()
        np.testing.assert_array_equal(seen[~dropped], np.flatnonzero(~dropped))
    assert Whole(N).without(dropped) is None


def test_buckets_are_few_and_waste_little():
    assert len({bucket(n) for n in range(100, 5001)}) <= 5
    assert max(-n % bucket(n) / (n + -n % bucket(n)) for n in range(200, 20_000)) < 0.25


def test_blocks_keep_to_the_budget_and_the_users_limit():
    assert BLOCK_BUDGET / 2 < 5000 * Sliced(10**7).block_size(5000) <= BLOCK_BUDGET
    assert Sliced(10**7, batch_size=100).block_size(1) == 100


def test_only_a_sliceable_model_is_sliced():
    assert batches_of(ROWS, N, sliceable=True, batch_size=10).block_size(1) == 10
    assert batches_of(ROWS, N, sliceable=False, batch_size=10).block_size(1) == N
