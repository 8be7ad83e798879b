import dataclasses

import gymnasium
import numpy as np
import pytest
from stable_baselines3.common.atari_wrappers import WarpFrame

from compressed_replay.atari import make_env
from probes import GAMES, PAPER_GAMES, LabelWrapper, record
from probes.addresses import check_addresses
from probes.labels import Variable, variables_of
from probes.recording import protocol_env
from probes.split import split_recording


def test_the_table_has_24_games_of_distinct_ram_bytes():
    assert (len(GAMES), len(PAPER_GAMES)) == (24, 22)
    for game in GAMES:
        addresses = [variable.address for variable in variables_of(game)]
        assert len(set(addresses)) == len(addresses)
        assert set(addresses) <= set(range(128))
    assert Variable("num_lives_direction", 60, ("display", "misc")) in variables_of("asteroids")
    assert Variable("tile_color_10", 1, ()) in variables_of("ALE/Qbert-v5")


def test_the_wrapper_labels_resets_and_steps_with_ram_bytes():
    env = LabelWrapper(make_env("Breakout", obs_type="ram"))
    seen = [env.reset(seed=0), *(env.step(1 + step % 2)[::4] for step in range(60))]
    for ram, info in seen:
        assert (info["labels"]["ball_x"], info["labels"]["player_x"]) == (ram[99], ram[72])
    assert len({info["labels"]["ball_x"] for _, info in seen}) > 10


def test_the_wrapper_refuses_games_without_labels():
    with pytest.raises(ValueError, match=r"Known games: Asteroids, .*Pong"):
        LabelWrapper(make_env("Enduro"))
    with pytest.raises(ValueError, match="needs an Atari game"):
        LabelWrapper(gymnasium.make("CartPole-v1"))


def test_labels_belong_to_their_frames(pong):
    x, y = (pong.labels[:, [v.name for v in pong.variables].index(name)].astype(int) for name in ("ball_x", "ball_y"))
    rows = np.flatnonzero((x > 80) & (x < 180) & (y > 60) & (y < 190))[:300]
    centres = np.array([np.argwhere(pong.frames[row, 34:194] == 236).mean(axis=0) for row in rows])
    offsets = centres - np.column_stack([y[rows], x[rows]])
    assert np.abs(offsets - np.median(offsets, axis=0)).mean() < 1.5


def test_small_frames_are_the_ones_an_agent_sees(small_pong):
    first, _ = WarpFrame(protocol_env("Pong")).reset(seed=0)
    np.testing.assert_array_equal(small_pong.frames[0], first[..., 0])


def test_a_lost_life_ends_an_episode_and_short_ones_are_dropped():
    recording = record("MsPacman", 2300, (84, 84))
    lengths = np.bincount(recording.episodes)
    assert lengths.min() > 64
    assert len(lengths) > 10
    assert len(recording.frames) == len(recording.labels) == lengths.sum() < 2300


def test_the_split_keeps_episodes_whole_and_test_frames_unseen(pong):
    split = split_recording(pong)
    train, validation, test = (set(pong.episodes[rows]) for rows in (split.train, split.validation, split.test))
    assert (len(train), len(validation), len(test), len(train | validation | test)) == (7, 1, 2, 10)
    seen = {pong.frames[row].tobytes() for row in (*split.train, *split.validation)}
    dealt = np.flatnonzero(np.isin(pong.episodes, list(test)))
    assert list(split.test) == [row for row in dealt if pong.frames[row].tobytes() not in seen] != list(dealt)
    probed = {pong.variables[column].name for column in split.columns}
    assert {"ball_x", "player_y"} <= probed
    assert not {"player_x", "enemy_x"} & probed


def test_too_little_play_is_an_error(small_pong):
    with pytest.raises(ValueError, match="at least 650"):
        record("Pong", 100)
    with pytest.raises(ValueError, match="2 episodes"):
        split_recording(dataclasses.replace(small_pong, episodes=small_pong.episodes % 2))


def test_the_screen_check_tells_right_addresses_from_wrong_ones():
    claims = {"ball_x": 49, "ball_y": 54, "swapped_x": 54, "enemy_x": 45, "enemy_y": 50, "paddle_x": 51}
    rows = check_addresses("Pong", [Variable(name, address, ()) for name, address in claims.items()], 300, trials=8)
    assert [row["verdict"] for row in rows] == ["moves", "moves", "other axis", "too steady", "follows", "unconfirmed"]
