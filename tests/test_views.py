import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from .streams import assert_identical, assert_same, fill, synthetic, twins


def filled_twins():
    ours, stock = twins(150, spaces.Box(0, 255, (3, 20, 20), np.uint8), n_envs=3)
    fill(synthetic((1, 20, 20), 3, 0, 70, n_envs=3), ours, stock)
    return ours, stock


@pytest.fixture(scope="module")
def shared():
    return filled_twins()


small = st.integers(-4, 3)
parts = st.one_of(
    small,
    st.slices(50),
    st.sampled_from(
        [None, Ellipsis, [], np.arange(50) % 3 == 0, [True, False, True], np.arange(150).reshape(50, 3) > 99]
    ),
    st.lists(small, min_size=1, max_size=2),
    st.lists(st.lists(small, min_size=1, max_size=1), min_size=1, max_size=3),
)


@settings(max_examples=600)
@given(key=st.lists(parts, max_size=5).map(tuple), name=st.sampled_from(["next_observations", "actions", "rewards"]))
def test_indexes_like_numpy(shared, key, name):
    view, array = (getattr(buffer, name) for buffer in shared)
    try:
        expected = array[key]
    except IndexError:
        with pytest.raises(IndexError):
            view[key]
    else:
        if np.size(expected):  # Numpy skips some of its checks on an empty result.
            assert_identical(view[key], expected)


def test_behaves_like_an_array(shared):
    ours, stock = shared
    assert ours.rewards.mean() == stock.rewards.mean()
    assert_identical(ours.dones * (1 - ours.timeouts), stock.dones * (1 - stock.timeouts))
    assert_identical(list(ours.actions), list(stock.actions))
    assert (len(ours.observations), ours.observations.nbytes) == (len(stock.observations), stock.observations.nbytes)


def test_writes_reach_open_and_closed_segments():
    ours, stock = filled_twins()
    for buffer in (ours, stock):
        buffer.dones[buffer.pos - 1] = True
        buffer.dones[30][1] = 1
        buffer.rewards[::3, 1] += 0.5
        buffer.rewards[4:9] *= 3
        buffer.rewards *= 2
        buffer.actions[[1, 40], [2, 0]] = 7
    assert_same(ours, stock)
    with pytest.raises(TypeError, match="cannot be overwritten"):
        ours.observations[0] = 0
