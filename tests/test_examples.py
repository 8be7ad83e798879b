"""Each example runs from its command line for a few hundred steps, and fills its buffer properly."""

import ast
import os
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import tyro
from stable_baselines3 import DQN

from compressed_replay import CompressedReplayBuffer

ROOT = Path(__file__).parent.parent


def run(name, arguments):
    return tyro.cli(runpy.run_path(str(ROOT / "examples" / name))["main"], args=arguments.split())


def test_quick_start(monkeypatch):
    learn = DQN.learn  # The README shows this file whole, so it has no options.
    monkeypatch.setattr(DQN, "learn", lambda model, _: learn(model, 200))
    stats = runpy.run_path(str(ROOT / "examples" / "quick_start.py"))["model"].replay_buffer.stats()
    assert stats["transitions"] == 200
    assert stats["ratio"] > 20


def test_rl_zoo_by_yaml_alone(tmp_path):
    # In a process of its own, since importing RL Zoo patches gymnasium.
    command = [sys.executable, "-m", "rl_zoo3.train", "--conf-file", ROOT / "examples" / "rl_zoo.yml"]
    command += ["--algo", "dqn", "--env", "PongNoFrameskip-v4", "--seed", "0", "--num-threads", "1", "-n", "200"]
    command += ["--hyperparams", "learning_starts:150", "--eval-freq", "-1", "--save-replay-buffer"]
    variables = {**os.environ, "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    subprocess.run(command, cwd=tmp_path, env=variables, check=True, timeout=600)
    buffer = pickle.loads(next(tmp_path.rglob("replay_buffer.pkl")).read_bytes())
    assert isinstance(buffer, CompressedReplayBuffer)
    assert (buffer.size(), buffer.buffer_size) == (200, 1_000_000)


def test_the_torch_loop_stores_the_ends_of_episodes():
    replay = run("torch_loop.py", "--steps 200 --time-limit 20")
    episodes = [replay.get(ids, as_numpy=True) for ids in replay.episodes()]
    assert [len(episode["id"]) for episode in episodes] == [20] * 8 + [8] * 4  # Each env spent two steps on resets.
    for episode in episodes:
        obs, next_obs = episode["obs"], episode["next_obs"]
        np.testing.assert_array_equal(next_obs[:, :-1], obs[:, 1:])  # No transition crosses a reset,
        np.testing.assert_array_equal(next_obs[:-1], obs[1:])  # and none is missing.
        assert not episode["terminated"].any()


def test_cloning_learns_from_a_recorded_file(tmp_path):
    before, after = run("behaviour_cloning.py", f"--file {tmp_path / 'demos'} --steps 400 --epochs 12 --workers 0")
    assert before < 0.6 and after > 0.8


def test_the_world_model_learns_from_sequences():
    replay, losses = run("world_model.py", "--steps 120 --time-limit 50")
    assert np.mean(losses[-10:]) < losses[0] / 20
    assert [len(episode) for episode in replay.episodes()] == [50] * 8 + [18] * 4  # No reset became a step.
    assert replay.get(replay.ids())["state"].any(dim=1).float().mean() > 0.5


def test_sac_from_pixels():
    model = run("sac_pixels.py", "--steps 210")
    buffer = model.replay_buffer
    assert model._n_updates == 55
    assert buffer.sample(2).observations["camera"].shape == (2, 9, 48, 48)
    assert np.ptp(buffer.observations["camera"][10:200, 0], axis=0).max() > 100
    assert buffer.timeouts[199, 0] == 1


def test_sac_with_hindsight():
    model = run("sac_hindsight.py", "--steps 130")
    buffer = model.replay_buffer
    assert model._n_updates == 15
    assert buffer.stats()["ratio"] > 10
    batch = buffer.sample(200)
    reached = (batch.next_observations["achieved_goal"] == batch.observations["desired_goal"]).flatten(1).all(dim=1)
    assert 10 < reached.sum() < 190  # Acting at random, it hardly ever reaches the goal that it was given.
    np.testing.assert_array_equal(batch.rewards[:, 0], reached.float() - 1)


def test_the_torchrl_loop_learns_from_slices():
    buffer, losses = run("torchrl_slices.py", "--steps 400 --time-limit 30")
    assert len(buffer) == 400
    assert np.mean(losses[-5:]) < losses[0] / 10
    batch = buffer.sample()
    np.testing.assert_array_equal(
        batch["observation"][:, 1:], batch["next", "observation"][:, :-1]
    )  # No reset is crossed.
    assert buffer["state"].any(dim=-1).float().mean() > 0.5


def test_a_learner_and_two_actors():
    command = [sys.executable, ROOT / "examples" / "remote.py", "--steps", "520"]
    variables = {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    printed = subprocess.run(command, env=variables, check=True, timeout=600, capture_output=True, text=True).stdout
    assert ast.literal_eval(printed.splitlines()[-1])["transitions"] >= 520
