"""Actors without a deadline: everything arrives, exactly and once."""

import asyncio
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_contrib import QRDQN
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import StopTrainingOnMaxEpisodes
from stable_baselines3.common.logger import configure

from benchmarks.link import ShapedLink
from compressed_replay import CompressedReplayBuffer, PrioritizedDQN
from compressed_replay.remote import Actor, Learner, Uplink

from ..streams import ACTIONS, ATARI, assert_identical, atari, fill, synthetic, twins
from .world import (
    ACTOR_STRIDE,
    EPISODE,
    SPACES,
    Ticker,
    learn_beside,
    learn_until,
    listening,
    model,
    send,
    sending,
    stored_ticks,
)

MIXED = spaces.Dict(vector=spaces.Box(0, 255, (6,), np.uint8), image=spaces.Box(0, 255, (3, 36, 36), np.uint8))


def mixed():
    for vectors, images in zip(synthetic((3,), 2, 0, 300), synthetic((1, 36, 36), 3, 0, 300), strict=True):
        yield *({"vector": vectors[i], "image": images[i]} for i in (0, 1)), *images[2:]


@pytest.mark.parametrize(
    ("space", "stream"),
    [
        (ATARI, lambda: atari("MsPacman", 1500)),
        (MIXED, mixed),
        (spaces.Box(0, 255, (2, 64, 64), np.uint8), lambda: synthetic((1, 64, 64), 2, 0, 400, content="noise")),
        (spaces.Box(0, 99, (20, 60), np.float32), lambda: synthetic((20, 20), 3, 1, 300, dtype=np.float32)),
    ],
)
def test_the_learners_buffer_holds_what_a_local_one_would(space, stream):
    env = Ticker()
    env.observation_space, env.action_space = space, ACTIONS
    env.reset = lambda **_: (space.sample(), {})
    policy = "MultiInputPolicy" if space is MIXED else "MlpPolicy"
    options = {"policy_kwargs": {"net_arch": [], "normalize_images": False}, "learning_starts": 10**9}
    agent = DQN(policy, env, buffer_size=2000, replay_buffer_class=CompressedReplayBuffer, **options)
    _, stock = twins(2000, space)

    def act():
        with Uplink(space, ACTIONS, learner.address, clip_steps=100) as link:
            fill(stream(), link, stock)

    with listening(model=agent) as learner:
        learn_beside(learner, act)
    ours = agent.replay_buffer
    assert ours.size() == stock.size()
    for name in ("observations", "next_observations", "actions", "rewards", "dones"):
        assert_identical(getattr(ours, name), getattr(stock, name))
    assert (ours.timeouts[:] >= stock.timeouts).all()
    assert (ours.timeouts[:] * stock.dones == stock.timeouts).all()


@pytest.mark.parametrize("options", [{}, {"max_bytes": "200KB"}, {"eviction": "reservoir"}])
def test_a_small_buffer_keeps_right_transitions_of_several_actors(options):
    with listening(model=model(buffer_size=500, replay_buffer_kwargs=options)) as learner:
        runs = [sending(learner.address, range(i * 1000, i * 1000 + 700), clip_steps=20 + i) for i in (1, 2, 3)]
        learn_beside(learner, *runs)
    assert learner.stats()["transitions"] == 2100
    assert 400 < len(stored_ticks(learner.model.replay_buffer)) <= 500


def test_a_prioritised_learner_samples_what_actors_send():
    agent = PrioritizedDQN("MlpPolicy", Ticker(), buffer_size=150, learning_starts=50, policy_kwargs={"net_arch": []})
    with listening(model=agent) as learner:
        learn_beside(learner, sending(learner.address, range(1, 301), clip_steps=30))
    assert agent._n_updates > 0
    assert set(agent.replay_buffer.sample(500).rewards.ravel().tolist()) <= set(stored_ticks(agent.replay_buffer))


def test_a_clip_in_another_layout_than_the_buffers_is_stored_right():
    agent = model()
    still = np.zeros((1, 2, 32, 32), np.uint8)
    agent.replay_buffer.add(still, still, np.array([0]), [0], [True], [{}])
    with listening(model=agent) as learner:
        learn_beside(learner, sending(learner.address, range(1, 200), clip_steps=60))
    buffer = agent.replay_buffer
    assert stored_ticks(buffer, exact=False) == list(range(200))
    assert np.array_equal(buffer.observations[2:200, 0, 1], buffer.next_observations[1:199, 0, 1])
    assert np.array_equal(buffer.observations[1:200, 0, 1], buffer.next_observations[1:200, 0, 0])


def test_a_link_that_keeps_breaking_loses_and_doubles_nothing():
    with listening() as learner, ShapedLink(learner.address, [(1, 60_000)], delay=0.02) as link:

        def break_it():
            rng = np.random.default_rng(0)
            for _ in range(8):
                time.sleep(rng.uniform(0.1, 0.35))
                link.cut()

        learn_beside(learner, sending(link.address, range(1, 3001), clip_steps=25), break_it)
    assert stored_ticks(learner.model.replay_buffer) == list(range(1, 3001))


def test_a_learner_that_is_behind_holds_the_actor_back():
    added = []

    def act():
        with Uplink(*SPACES, learner.address, clip_steps=10) as link:
            for tick in range(1, 301):
                send(link, [tick])
                added.append(tick)

    with listening() as learner:
        thread = threading.Thread(target=act)
        thread.start()
        while len(added) < 99:
            time.sleep(0.05)
        time.sleep(0.3)
        assert len(added) == 99
        learn_beside(learner, thread.join)
    assert stored_ticks(learner.model.replay_buffer) == added


@pytest.mark.parametrize("algorithm", [DQN, QRDQN])
def test_the_learner_trains_at_its_ratio_logs_and_sends_weights(algorithm, tmp_path):
    def make():
        options = {"policy_kwargs": {"net_arch": [8]}, "learning_starts": 100, "learning_rate": 0.01, "batch_size": 4}
        return algorithm("MlpPolicy", Ticker(), replay_buffer_class=CompressedReplayBuffer, **options)

    teacher, pupil = make(), make()
    teacher.set_logger(configure(str(tmp_path), ["csv"]))
    with Learner(teacher, "127.0.0.1:0", updates_per_transition=0.125, weights_every=1) as learner:
        actor = threading.Thread(target=Actor(pupil, learner.address, clip_steps=20).run)
        actor.start()
        learner.learn(500)
        assert (teacher.num_timesteps, teacher._n_updates) == (500, 50)
        learner._ratio, pairs = 0, list(zip(*(each.policy.parameters() for each in (teacher, pupil)), strict=True))
        online = pairs[: len(pairs) // 2]
        learn_until(learner, lambda: all((a - b).abs().max() <= a.square().mean().sqrt() / 16 for a, b in online))
    actor.join(20)
    assert not actor.is_alive()
    assert not torch.equal(*pairs[-2])
    stored_ticks(teacher.replay_buffer)
    logged = (tmp_path / "progress.csv").read_text()
    assert all(key in logged for key in ("remote/bytes_in", "remote/weights_bytes", "rollout/ep_rew_mean"))


def test_actors_die_and_join_and_the_learner_restarts_from_a_checkpoint(tmp_path):
    def start(number):
        processes.append(subprocess.Popen([sys.executable, "-m", "tests.remote.world", learner.address, str(number)]))

    def counts():
        buffer = learner.model.replay_buffer
        return np.bincount(buffer.rewards[: buffer.size(), 0].astype(int) // ACTOR_STRIDE, minlength=4)

    processes, learner = [], listening()
    try:
        start(1)
        start(2)
        learn_until(learner, lambda: counts()[1:3].min() >= 200)
        processes[0].kill()
        start(3)
        # The checkpoint holds clips whose actors never hear so, and will send them again.
        learner._thread.call = lambda *_: None
        size = learner.model.replay_buffer.size()
        learn_until(learner, lambda: learner.model.replay_buffer.size() >= size + 100)
        learner.model.replay_buffer.save(tmp_path / "buffer")
        del learner._thread.call
        learner.close(finished=False)

        restored = model()
        restored.replay_buffer = CompressedReplayBuffer.load(tmp_path / "buffer")
        learner = listening(model=restored, address=learner.address)
        before = counts()
        learn_until(learner, lambda: (counts() - before)[2:].min() >= 600)
        learner.close()
        assert [process.wait(60) for process in processes[1:]] == [0, 0]
    finally:
        learner.close()
        for process in processes:
            process.kill()
    ticks = np.array(stored_ticks(restored.replay_buffer))
    for number in (1, 2, 3):
        own = ticks[ticks // ACTOR_STRIDE == number]
        assert own[0] == number * ACTOR_STRIDE + 1
        assert set(np.diff(own).tolist()) == {1, 2}  # A reset skips one tick; a lost clip would skip fifty.


def test_a_bad_step_is_refused_and_costs_no_other():
    def act():
        with Uplink(*SPACES, learner.address) as link:
            send(link, range(1, 20))
            with pytest.raises(ValueError, match="not a finite number"):
                link.add(*[np.zeros((1, 2, 32, 32), np.uint8)] * 2, np.array([0]), [np.nan], [False], [{}])
            send(link, range(20, 40))

    with listening() as learner:
        learn_beside(learner, act)
    assert stored_ticks(learner.model.replay_buffer) == list(range(1, 40))


def test_bad_settings_are_named():
    with pytest.raises(TypeError, match="replay_buffer_class"):
        Learner(DQN("MlpPolicy", Ticker(), buffer_size=10))
    with pytest.raises(ValueError, match="one uint8 image"):
        Uplink(spaces.Box(0, 1, (4,)), ACTIONS, deadline=1)
    with pytest.raises(ValueError, match="the limit is"):
        Uplink(spaces.Box(0, 255, (3000, 3000), np.uint8), ACTIONS)
    with listening() as learner, pytest.raises(OSError, match="in use"):
        listening(address=learner.address)
    with pytest.raises(ConnectionError, match="No learner at"):
        sending(learner.address, range(5), patience=0.2)()


def test_a_buffer_that_heeds_no_time_limits_takes_them_as_ends():
    with listening(model=model(replay_buffer_kwargs={"handle_timeout_termination": False})) as learner:
        learn_beside(learner, sending(learner.address, range(1, 200), clip_steps=50))
    batch = learner.model.replay_buffer._get_samples(np.arange(199))
    assert batch.dones[:, 0].tolist() == [tick % EPISODE == 0 for tick in range(1, 200)]


def test_callbacks_see_each_transition_and_can_stop_after_some_episodes():
    seen = []

    class Noting(StopTrainingOnMaxEpisodes):
        def _on_step(self):
            seen.append(tuple(self.locals[name][0] for name in ("rewards", "actions", "dones")))
            return super()._on_step()

    with listening() as learner:
        threading.Thread(target=sending(learner.address, range(1, 200), clip_steps=50), daemon=True).start()
        learner.learn(10**6, Noting(3))
    assert seen == [(tick, tick % 3, tick % EPISODE == 0) for tick in range(1, 3 * EPISODE + 1)]


def test_a_learner_refuses_a_buffer_whose_add_it_would_bypass():
    class Clipping(CompressedReplayBuffer):
        def add(self, *transition):
            super().add(*transition[:3], np.sign(transition[3]), *transition[4:])

    with pytest.raises(TypeError, match="never be called"):
        Learner(DQN("MlpPolicy", Ticker(), replay_buffer_class=Clipping), "127.0.0.1:0")


def test_it_works_where_uvloop_is_installed():
    uvloop = pytest.importorskip("uvloop")
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    try:
        with listening() as learner:
            learn_beside(learner, sending(learner.address, range(1, 100)))
    finally:
        asyncio.set_event_loop_policy(None)
    assert stored_ticks(learner.model.replay_buffer) == list(range(1, 100))


@pytest.mark.parametrize("error", [AssertionError, OSError, SystemExit, asyncio.CancelledError])
@pytest.mark.parametrize(
    "where", ["_Connection.connection_made", "_Connection.on_room", "Client.offer", "Client._visit"]
)
def test_no_failure_of_the_network_thread_leaves_an_actor_waiting(where, error, monkeypatch):
    def fail(*_):
        raise error("on purpose")

    monkeypatch.setattr(f"compressed_replay.remote.client.{where}", fail)
    monkeypatch.setattr("compressed_replay.remote.network_thread._GRACE_SECONDS", 0.1)
    with listening() as learner, ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(sending(learner.address, range(1, 600), clip_steps=10, patience=1))
        assert isinstance(outcome.exception(timeout=30), error)
