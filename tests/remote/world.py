"""A stream whose every transition can be checked from its reward alone, and a learner to send it to."""

import contextlib
import socket
import struct
import sys
import threading
import time

import gymnasium
import numpy as np
from gymnasium import spaces
from stable_baselines3 import DQN
from stable_baselines3.common.callbacks import BaseCallback

from compressed_replay import CompressedReplayBuffer
from compressed_replay.remote import Actor, Learner, Uplink

SPACES = spaces.Box(0, 255, (2, 32, 32), np.uint8), spaces.Discrete(3)
EPISODE = 37
ACTOR_STRIDE = 1_000_000


def frame(tick):
    image = np.full((32, 32), 40, np.uint8)
    image[tick % 23 :][:6, tick * 3 % 26 :][:, :6] = 220
    image[31, :16] = np.random.default_rng(tick + 1).integers(30, 50, 16)
    return image


def stack(tick):
    return np.stack([frame(tick - 1), frame(tick)])


class Ticker(gymnasium.Env):
    """The reward is the tick. Episodes end by turns with a done and with a time limit; a reset skips a tick."""

    observation_space, action_space = SPACES

    def __init__(self, number=0):
        self.tick = number * ACTOR_STRIDE

    def reset(self, *, seed=None, options=None):
        self.tick += 1
        return stack(self.tick), {}

    def step(self, action):
        tick, self.tick = self.tick, self.tick + 1
        return stack(self.tick), float(tick), tick % (2 * EPISODE) == 0, tick % (2 * EPISODE) == EPISODE, {}


def model(number=0, **options):
    options = {"learning_starts": 10**9, "buffer_size": 100_000, "policy_kwargs": {"net_arch": [16]}, **options}
    return DQN("MlpPolicy", Ticker(number), replay_buffer_class=CompressedReplayBuffer, device="cpu", **options)


def send(link, ticks, pause=0.0):
    for tick in ticks:
        ended, info = tick % EPISODE == 0, {"TimeLimit.truncated": tick % (2 * EPISODE) == EPISODE}
        link.add(stack(tick)[None], stack(tick + 1)[None], np.array([tick % 3]), [tick], [ended], [info])
        time.sleep(pause)


def stored_ticks(buffer, exact=True):
    """The ticks in a buffer, oldest first, after checking that each is right and is there once."""
    rows = (np.arange(buffer.size()) + (buffer.pos if buffer.full else 0)) % buffer.buffer_size
    ticks = buffer.rewards[rows, 0].astype(int)
    assert len(set(ticks.tolist())) == len(ticks)
    assert np.array_equal(buffer.dones[rows, 0] * (1 - buffer.timeouts[rows, 0]), ticks % (2 * EPISODE) == 0)
    ends = np.logical_or(buffer.dones[rows, 0], buffer.timeouts[rows, 0])
    assert (ends[:-1] | (np.diff(ticks) == 1)).all()  # No n-step return runs into another's transitions.
    if exact and len(ticks):
        assert np.array_equal(buffer.observations[rows, 0], [stack(tick) for tick in ticks])
        assert np.array_equal(buffer.next_observations[rows, 0], [stack(tick + 1) for tick in ticks])
    return ticks.tolist()


class _Done(Exception):
    pass


class Until(BaseCallback):
    def __init__(self, condition, seconds=90):
        super().__init__()
        self.condition, self.end = condition, time.monotonic() + seconds

    def _on_step(self):
        return True

    def _on_rollout_end(self):
        assert time.monotonic() < self.end, "timed out"
        if self.condition():
            raise _Done


def learn_until(learner, condition):
    with contextlib.suppress(_Done):
        learner.learn(10**9, Until(condition))


def learn_beside(learner, *functions):
    """Learn while the functions run in threads, and until what they sent is stored. Return their results."""
    results = [None] * len(functions)

    def run(index):
        try:
            results[index] = functions[index]()
        except Exception as error:
            results[index] = error

    threads = [threading.Thread(target=run, args=(index,), daemon=True) for index in range(len(functions))]
    for thread in threads:
        thread.start()
    learn_until(learner, lambda: not any(thread.is_alive() for thread in threads) and not learner._server.hurried)
    learner._intake.flush()
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def sending(address, ticks, pause=0.0, **options):
    def run():
        with Uplink(*SPACES, address, **options) as link:
            send(link, ticks, pause)
        return link.stats()

    return run


def listening(**options):
    return Learner(options.pop("model", None) or model(), options.pop("address", "127.0.0.1:0"), **options)


def connect(learner):
    return socket.create_connection(("127.0.0.1", int(learner.address.rpartition(":")[2])), timeout=20)


def framed(kind, data):
    return struct.pack("<BH", kind, len(data)) + data


def read_until(connection, kind):
    """The next message of a kind."""
    stream = connection.makefile("rb", buffering=0)
    while True:
        first, size = struct.unpack("<BH", connection.recv(3, socket.MSG_WAITALL))
        data = b""
        while len(data) < size:
            data += stream.read(size - len(data))
        if first == kind:
            return data


if __name__ == "__main__":
    Actor(model(int(sys.argv[2])), sys.argv[1], clip_steps=50).run()
