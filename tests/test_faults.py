"""Bad input, Ctrl-C and threads."""

import ast
import itertools
import pickle
import queue
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

import compressed_replay
from compressed_replay import CompressedReplayBuffer, PrioritizedReplayBuffer

from .streams import ACTIONS, ATARI, assert_same, assert_same_batch, atari, fill, synthetic, twins


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, np.zeros((2, 84, 84, 4)), r"obs has shape \(2, 84, 84, 4\).*\(2, 4, 84, 84\)"),
        (1, np.zeros((4, 84, 84)), "next_obs has shape"),
        (2, np.zeros(3), "action has shape"),
        (3, np.zeros(3), "rewards"),
        (4, ["no", "yes"], "dones"),
        (5, [{}] * 3, "infos"),
        (5, {"lives": np.ones(2), "_lives": np.ones(2, bool)}, "one dict, as gymnasium's"),
        (5, {}, "one dict, as gymnasium's"),
    ],
)
def test_bad_add_names_the_cause_and_changes_nothing(position, value, message):
    ours, stock = twins(20, n_envs=2)
    for transition in atari("Pong", 15, 2):
        with pytest.raises(ValueError, match=message):
            ours.add(*transition[:position], value, *transition[position + 1 :])
        fill([transition], ours, stock)
    assert_same(ours, stock)


def test_missing_key():
    buffer = CompressedReplayBuffer(5, spaces.Dict(a=ACTIONS, b=ACTIONS), ACTIONS)
    with pytest.raises(ValueError, match=r"keys \['a', 'b'\]"):
        buffer.add({"a": [0]}, {"a": [0]}, [0], [0], [0], [{}])


def test_bad_options():
    with pytest.raises(TypeError, match=r"Unknown option 'nsteps'. Did you mean 'n_steps'"):
        CompressedReplayBuffer(5, ATARI, ACTIONS, nsteps=3)
    for name, value in [("n_steps", 0), ("n_steps", 1.5), ("gamma", 99), ("gamma", float("nan")), ("n_envs", "2")]:
        with pytest.raises(ValueError, match=name):
            CompressedReplayBuffer(5, ATARI, ACTIONS, **{name: value})


def test_sampling_when_empty():
    with pytest.raises(ValueError, match="empty"):
        twins(5)[0].sample(1)


def interrupted(call, after_lines):
    """Run ``call``, raising KeyboardInterrupt at a line of the library. Return whether it got that far."""
    lines = itertools.count()

    def trace(frame, event, _):
        if not frame.f_globals["__name__"].startswith("compressed_replay"):
            return None
        if event == "line" and next(lines) == after_lines:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("content", ["sprites", "noise"])
def test_ctrl_c_at_any_line_adds_all_or_nothing(content):
    rng = np.random.default_rng(0)
    image = spaces.Box(0, 255, (3, 60, 60), np.uint8)
    ours, stock = twins(80, spaces.Dict(a=image, b=image), n_envs=2)
    outcomes = set()
    for step, (obs, next_obs, *rest) in enumerate(synthetic((1, 60, 60), 3, 0, 1500, 2, content=content)):
        transition = ({"a": obs, "b": obs & 3}, {"a": next_obs, "b": next_obs & 3}, *rest)
        stopped = interrupted(lambda: ours.add(*transition), int(2 ** rng.uniform(5, 11)))  # noqa: B023
        outcomes.add((stopped, ours.pos != stock.pos))
        if ours.pos != stock.pos:
            stock.add(*transition)
        if stock.size():
            assert_same_batch(ours, stock, 8, seed=step)
        if step % 100 == 99:
            assert_same(pickle.loads(pickle.dumps(ours)), stock)
    assert outcomes == {(True, False), (True, True), (False, True)}


@pytest.mark.parametrize("options", [{}, {"max_error": 20, "aqm": {"force": True, "levels": 1, "words": 16}}])
def test_ctrl_c_during_upkeep_leaves_every_kept_transition_right(options):
    rng = np.random.default_rng(0)
    buffer = CompressedReplayBuffer(10**5, ATARI, spaces.Discrete(10**5), "cpu", max_bytes="600kB", **options)
    stream = list(atari("Enduro", 2500))
    for step, (obs, next_obs, _, *rest) in enumerate(stream):
        interrupted(lambda: buffer.add(obs, next_obs, np.array([step]), *rest), int(2 ** rng.uniform(6.5, 14)))  # noqa: B023
        if step % 250 == 249:
            batch = pickle.loads(pickle.dumps(buffer)).sample(64)
            originals = np.concatenate([stream[each][1] for each in batch.actions[:, 0]])
            assert np.abs(batch.next_observations.numpy().astype(int) - originals).max() <= options.get("max_error", 0)
            buffer.add(obs, next_obs, np.array([step]), *rest)  # One whole add makes up for all that were cut short.
            assert buffer.nbytes <= 600_000


def test_a_subclass_may_override_get_samples():
    class Doubling(CompressedReplayBuffer):
        def _get_samples(self, batch_inds, env=None):
            return super()._get_samples(np.tile(batch_inds, 2), env)

    buffer = Doubling(5, ATARI, ACTIONS, "cpu")
    fill(atari("Pong", 3), buffer)
    assert len(buffer.sample(4).rewards) == 8
    with pytest.raises(IndexError, match="Index 5 is out of bounds"):
        buffer._get_samples(np.array([0, 5]))


def test_one_thread_samples_while_another_adds():
    stream = list(atari("MsPacman"))
    buffer = CompressedReplayBuffer(500, ATARI, spaces.Discrete(len(stream)), "cpu")
    numbered = [(obs, next_obs, np.array([step]), *rest) for step, (obs, next_obs, _, *rest) in enumerate(stream)]
    fill(numbered[:1], buffer)
    turns, seen = queue.Queue(1), set()

    def add_in_turns():
        for start in range(1, len(numbered), 60):
            turns.get()
            fill(numbered[start : start + 60], buffer)

    adder = threading.Thread(target=add_in_turns, daemon=True)
    adder.start()
    for _ in range(50):
        turns.put(None)  # Lets the adder go on with some steps, while this thread samples.
        batch = buffer.sample(4)
        seen.update(batch.actions[:, 0].tolist())
        for obs, step, next_obs in zip(*batch[:3], strict=True):
            assert np.array_equal(obs, stream[step][0][0])
            assert np.array_equal(next_obs, stream[step][1][0])
    adder.join()
    assert min(seen) < 200 and max(seen) > 2400
    assert buffer.pos == len(stream) % 500


@pytest.mark.parametrize("content", ["sprites", "noise"])
def test_a_real_signal_in_a_prioritised_sample_is_a_keyboard_interrupt(content):
    buffer = PrioritizedReplayBuffer(200, spaces.Box(0, 255, (2, 60, 60), np.uint8), ACTIONS, "cpu", n_steps=2)
    fill(((a & 3, b & 3, *rest) for a, b, *rest in synthetic((1, 60, 60), 2, 0, 400, content=content)), buffer)
    buffer.sample(8)
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.random.default_rng(0).uniform(1e-4, 1e-3, 1000):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, delay)
                for _ in range(10**5):
                    buffer.sample(8)
    finally:
        signal.signal(signal.SIGALRM, before)


def test_no_kernel_returns_an_array_inside_a_tuple():
    for source in Path(compressed_replay.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.FunctionDef) and "kernel" in map(ast.unparse, node.decorator_list):
                assert "Array" not in ast.unparse(node.returns).removeprefix("Array"), (source, node.name)


def test_the_add_after_a_ctrl_c_is_within_the_budget():
    rng, stream = np.random.default_rng(0), atari("Enduro", 3000)
    buffer = CompressedReplayBuffer(10**5, ATARI, ACTIONS, "cpu", max_bytes="400kB")
    for transition in stream:
        interrupted(lambda: buffer.add(*transition), int(2 ** rng.uniform(6.5, 10)))  # noqa: B023
        buffer.add(*next(stream))
        assert buffer.nbytes <= 400_000
