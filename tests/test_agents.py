"""The commands of ``python -m agents``, on runs of a few hundred steps."""

import json
import socket
import threading

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN

from agents import recipes
from agents.__main__ import main
from agents.bandwidth import MeteredLink
from agents.folder import RunFolder
from agents.grid import cells
from agents.network import median_frame
from agents.tables import Estimate
from compressed_replay import CompressedReplayBuffer

from .streams import atari, fill


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setitem(recipes._SMALL, "learning_starts", 360)
    monkeypatch.setitem(recipes._SMALL, "batch_size", 4)
    monkeypatch.setattr(recipes, "median_frame", lambda env: median_frame(env, 5))
    monkeypatch.setattr("agents.sweep._RANDOM_GAMES", 1)


def command(text, out):
    main([*text.split(), "--out", str(out)])
    return json.loads((out / "summary.json").read_text()) if (out / "summary.json").exists() else None


TRAIN = "train --game ms_pacman --steps 400 --eval-games 1 --recipe small"


def test_the_stock_buffer_and_ours_give_the_same_agent(tmp_path):
    ours, stock = (
        command(f"{TRAIN} --buffer-size 200 --buffer {name}", tmp_path / name) for name in ("compressed", "stock")
    )
    assert ours["steps"] == 400
    assert ours["mean_return"] == stock["mean_return"] >= 60  # Whole games, and ten points a pellet.
    assert 50 * ours["buffer_bytes"] < stock["buffer_bytes"] == 200 * 56_468
    first, second = (DQN.load(tmp_path / name / "model.zip") for name in ("compressed", "stock"))
    assert first._n_updates == 10
    assert torch.equal(first.q_net.q_net[0].weight, second.q_net.q_net[0].weight)
    assert list((tmp_path / "stock" / "logs").glob("events.*"))


@pytest.mark.parametrize(
    "options", ["--buffer prioritized", "--algorithm qrdqn --max-bytes 5MB", "--buffer stock --buffer-size 800"]
)
def test_an_interrupted_run_resumes_with_its_buffer(options, tmp_path, monkeypatch):
    save, text = RunFolder.save, f"{TRAIN} --checkpoint-every 100 {options}"

    def save_twice(folder, agent, progress):
        if agent.num_timesteps > 200:
            (folder.path / "partial").mkdir()
            raise KeyboardInterrupt
        save(folder, agent, progress)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="resumes"):
        patch.setattr(RunFolder, "save", save_twice)
        command(text, tmp_path)
    folder = RunFolder(tmp_path)
    before = folder.resume(folder.run)[0].replay_buffer
    with pytest.raises(SystemExit, match="'seed': 0"):
        command(f"{text} --seed 1", tmp_path)
    assert command(text, tmp_path)["steps"] == 400
    after, rows = folder.resume(folder.run)[0].replay_buffer, before.size()
    assert after.size() == 2 * rows
    assert np.array_equal(after.observations[:rows], before.observations[:rows])
    assert np.logical_or(after.timeouts[:rows], after.dones[:rows]).ravel()[-4:].all()  # The games start anew there.
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-400"]


def test_mistakes_get_one_line_and_claim_no_folder(tmp_path):
    for text, reason in [
        ("train --game Pang", "Unknown game"),
        (f"{TRAIN} --buffer stock --max-error 8", "no max_error"),
        (f"{TRAIN} --max-bytes 1KB", "too small"),
    ]:
        with pytest.raises(SystemExit, match=reason):
            command(text, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_zoo_recipe_is_rl_zoos():
    agent = recipes.Run("Pong", recipe="zoo").make_agent()
    assert (agent.n_envs, agent.buffer_size, agent.learning_starts, agent.train_freq.frequency) == (1, 10**5, 10**5, 4)
    assert isinstance(agent.replay_buffer, CompressedReplayBuffer)


def test_an_actor_and_a_learner_are_one_command_each(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    actor = threading.Thread(target=main, args=(f"actor --game MsPacman --recipe small --address {address}".split(),))
    actor.start()
    summary = command(f"{TRAIN.replace('train', 'learner')} --address {address}", tmp_path)
    actor.join()
    assert (summary["steps"], summary["remote"]["clips_exact"]) == (400, 2)


def test_a_sweep_runs_identical_buffers_once_and_resumes(tmp_path, capsys):
    text = "curves --games MsPacman --seeds 0 --steps 400 --eval-games 1 --budgets 6MB 1GB --buffers stock extra exact"
    command(text, tmp_path)
    runs = {path.parent.name: path.stat().st_mtime_ns for path in tmp_path.glob("*/summary.json")}
    assert sorted(runs) == ["MsPacman-104-0", "MsPacman-whole-0"]
    assert capsys.readouterr().out.count("| MsPacman") == 7
    command(text, tmp_path)
    assert runs == {path.parent.name: path.stat().st_mtime_ns for path in tmp_path.glob("*/summary.json")}
    assert (tmp_path / "returns_by_memory.png").exists()


def test_a_run_that_outgrew_a_budget_does_not_count_for_it():
    grid = {"games": ["Pong"], "seeds": [0], "budgets": [1000, 5000], "buffers": ["exact"]}
    outcomes = {"Pong/costs": {"stock": 9}, "Pong/whole/0": {"peak_bytes": 2000}}
    small, large = cells({"settings": {"steps": 80}, "grid": grid, "results": outcomes})
    assert (small.options["max_bytes"], large.key) == ("1000", "Pong/whole/0")


def test_an_interval_covers_the_spread_of_seeds():
    assert Estimate.of([{"returns": [0, 0]}, {"returns": [10, 10]}])[:3] == (5, 0, 10)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_metered_link_keeps_to_its_rate(progressive, monkeypatch):
    monkeypatch.setattr("compressed_replay.remote.fitter._FIRST_FRAMES", 100)
    link = MeteredLink(recipes.Run("MsPacman", recipe="small").make_agent(1), 40, progressive, fit_steps=30)
    fill(atari("MsPacman"), link)
    assert 0.8 * 40 * 3000 < link.n_bytes < 1.1 * 40 * 3000
    assert (link.buffer.size() > 1900) == progressive
