import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from compressed_replay import atari
from compressed_replay.kernels import prefix


@numba.njit
def write_and_read(values, kinds, table, codes):
    data, counts = np.zeros(prefix.MAX_BYTES * len(values) + 8, np.uint8), np.zeros_like(codes)
    at = end = 0
    for i in range(len(values)):
        end = prefix.put(data, end, codes, counts, 0, kinds[i], values[i])
    read = np.zeros((2, len(values)), np.int64)
    for i in range(len(values)):
        read[0, i], read[1, i], at = prefix.get(data, at, table, 0)
    return read, at, end, counts[0]


def round_trip(values, kinds, counts):
    table = prefix.learn_table(counts)
    read, at, end, counts = write_and_read(values, kinds, table, prefix.codes_of(table)[None])
    assert read.tolist() == [kinds.tolist(), values.tolist()]
    assert at == end
    return end, counts


@given(st.lists(st.tuples(st.integers(0, 2**30 - 1), st.integers(0, 3)), min_size=1), st.integers(0, 99))
def test_any_table_codes_any_value(pairs, seed):
    counts = (2 ** np.random.default_rng(seed).uniform(-20, 25, prefix.N_SYMBOLS)).astype(np.int32)
    round_trip(*np.array(pairs).T.copy(), counts)


def test_learned_codes_approach_the_entropy():
    values = np.random.default_rng(0).geometric(0.1, 20_000) - 1
    _, counts = round_trip(values, 0 * values, np.zeros(prefix.N_SYMBOLS, np.int32))
    shares = np.unique(values, return_counts=True)[1] / len(values)
    assert round_trip(values, 0 * values, counts)[0] / len(values) < 0.3 - (shares * np.log2(shares)).sum()


def test_game_names_as_people_type_them():
    typed = ["mspacman", " Ms. Pac-Man", "ms_pacman", "ALE/MsPacman-v5", "MsPacmanNoFrameskip-v4"]
    assert {atari.game_name(name) for name in typed} == {"MsPacman"}
    with pytest.raises(ValueError, match=r"Unknown game 'Pang'.*Pong"):
        atari.game_name("Pang")
