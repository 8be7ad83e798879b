"""``compressed-replay convert``, with Minari itself and a plain model of Dopamine's ring as the oracles."""

import gzip
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from compressed_replay import CompressedReplayBuffer, Recorder, Replay
from compressed_replay.cli.commands import main
from compressed_replay.datasets import minari as our_minari
from compressed_replay.datasets import writing

from .streams import assert_identical, fill, synthetic
from .test_cli import refusal
from .test_datasets import Counting

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def assert_same_tree(ours, expected):
    assert type(ours) is type(expected)
    if isinstance(expected, dict):
        assert ours.keys() == expected.keys()
        for key in expected:
            assert_same_tree(ours[key], expected[key])
    elif isinstance(expected, tuple | list):
        for one, other in zip(ours, expected, strict=True):
            assert_same_tree(one, other)
    else:
        assert_identical(ours, expected)


def make_minari(jpeg=False, odd_info=None):
    rng, episodes = np.random.default_rng(0), []
    for number, count in enumerate([7, 1, 12]):
        images = rng.integers(256, size=(count + 1, 32, 32), dtype=np.uint8)
        infos = {"lives": rng.integers(5, size=count + 1), "arm": {"force": rng.random((count, 2))}}
        episode = minari.data_collector.EpisodeBuffer(
            seed=2**63 + number,
            options={"goal": {"at": np.float32([number, 2])}, "level": "hard"},
            observations={"image": images, "rest": (np.arange(count + 1), [f"é{t}" for t in range(count + 1)])},
            actions=rng.random((count, 2), np.float32),
            rewards=rng.random(count),
            terminations=np.arange(count) == count - 1 + number,  # Some end with neither flag.
            truncations=np.arange(count) == count - number,
            infos=infos | (odd_info if odd_info and number else {}),
        )
        episodes.append(episode)
    described = {"observation_space": Counting.observation_space, "action_space": Counting.action_space}
    return minari.create_dataset_from_buffers(
        "lab/first-v0", episodes, author="A", description="Three.", jpeg_encoding=jpeg, **described
    )


@pytest.mark.parametrize("jpeg", [False, True])
def test_minari_comes_back_exactly(jpeg, monkeypatch, capsys):
    monkeypatch.setattr(our_minari, "_WRITTEN_BYTES", 11_000)  # Episodes are then written in several parts,
    monkeypatch.setattr(writing, "PART_BYTES", 1)  # and read into several files.
    first = make_minari(jpeg)
    main(["convert", "lab/first-v0", "saved"])
    replay = Replay.load("saved")
    for ids, episode in zip(replay.episodes(), first, strict=True):
        assert_identical(replay.get(ids)["next_obs['image']"], episode.observations["image"][1:])
        assert_identical(replay.get(ids)["info['lives']"], episode.infos["lives"][:-1])
    main(["convert", "saved", "lab/second-v0"])
    assert capsys.readouterr().out == "Wrote 20 steps to saved\nWrote 20 steps to lab/second-v0\n"

    second = minari.load_dataset("lab/second-v0")
    assert_same_tree([vars(each) for each in second], [vars(each) for each in first])
    assert_same_tree(*(list(each.storage.get_episode_metadata(range(3))) for each in (second, first)))
    changed = {"dataset_id": "lab/second-v0", "jpeg_encoding": False, "dataset_size": 0}
    assert second.storage.metadata | {"dataset_size": 0} == first.storage.metadata | changed
    assert not list(Path().rglob(".*"))


def test_a_recording_goes_to_minari():
    env = Recorder(inner := Counting())
    for _ in range(3):
        env.reset()
        while not any(env.step(env.action_space.sample())[2:4]):
            pass
    env.replay.save("saved")
    main(["convert", "saved", "counting-v1"])
    dataset = minari.load_dataset("counting-v1")
    assert (dataset.observation_space, dataset.action_space) == (inner.observation_space, inner.action_space)
    for episode, rows in zip(dataset, inner.log, strict=True):
        assert_identical(episode.observations["image"], np.stack([rows[0][0], *[row[2] for row in rows]]))
        assert_identical(episode.truncations, [row[-1] for row in rows])


def test_an_sb3_buffer_goes_to_minari_with_every_transition_and_no_other():
    buffer = CompressedReplayBuffer(400, spaces.Box(0, 255, (2, 8, 8), np.uint8), spaces.Discrete(18), n_envs=2)
    steps = list(synthetic((1, 8, 8), 2, 0, 150, 2, content="noise"))  # Some jump with no done.
    fill(steps, buffer)
    buffer.save("saved")
    main(["convert", "saved", "buffer-v0"])
    found = [
        (each.observations[t : t + 2].tobytes(), each.actions[t], each.rewards[t], each.terminations[t], truncated)
        for each in minari.load_dataset("buffer-v0")
        for t, truncated in enumerate(each.truncations)
    ]
    expected = [
        (obs[i].tobytes() + next_obs[i].tobytes(), action[i], reward[i], done[i] and not cut, cut)
        for obs, next_obs, action, reward, done, infos in steps
        for i, cut in enumerate(info["TimeLimit.truncated"] for info in infos)
    ]
    assert sorted(found) == sorted(expected)


def test_mistakes_are_named_and_leave_nothing():
    make_minari(odd_info={"late": np.zeros(2)})
    replay = Replay()
    replay.add({"obs": [1.0], "action": [1]})
    replay.save("saved")
    before = set(Path().rglob("*"))
    assert "info['late'] of episode 1" in refusal("convert lab/first-v0 new")
    assert "saved exists already" in refusal("convert lab/first-v0 saved")
    assert "neither a Minari data set" in refusal("convert lab new")
    assert "no file or folder" in refusal("convert nothing new")
    assert "such as pong-v0" in refusal("convert saved new")
    assert "needs the field 'next_obs'" in refusal("convert saved new-v0")
    assert set(Path().rglob("*")) == before
    main(["convert", "lab/first-v0", "new", "--skip-infos"])
    assert len(Replay.load("new")) == 20


class Ring:
    """Keeps and writes rows as Dopamine does, and lists each true transition."""

    def __init__(self, capacity, depth, shape=(6, 6), logs=False, time_limits=False):
        self.capacity, self.depth, self.logs, self.time_limits = capacity, depth, logs, time_limits
        self.rng, self.count, self.n_saved, self.transitions = np.random.default_rng(0), 0, 0, []
        self.store = {
            "observation": np.full((capacity, *shape), 9, np.uint8),
            "action": np.ones(capacity, np.int32),
        }
        self.store |= {"reward": np.ones(capacity, np.float32), "terminal": np.ones(capacity, np.uint8)}

    def put(self, *row):
        for array, value in zip(self.store.values(), row, strict=True):
            array[self.count % self.capacity] = value
        self.count += 1

    def play(self, length, terminal):
        frames = self.rng.integers(1, 256, (self.depth + length, *self.store["observation"].shape[1:]), np.uint8)
        frames[: self.depth - 1] = frames[-1] = 0
        for _ in range(self.depth - 1):
            self.put(0, 0, 0, 0)
        for t in range(length):
            action, ends = self.count, terminal and t == length - 1
            self.put(frames[self.depth - 1 + t], action, t / 2, ends)
            if terminal or t < length - 1:  # What the last step before a time limit led to is not kept.
                stacks = frames[t : t + self.depth], frames[t + 1 : t + 1 + self.depth]
                self.transitions.append((action, *stacks, t / 2, ends))
            if self.logs and self.count % self.capacity == self.capacity - 1:
                self.save(self.count)

    def save(self, add_count):
        arrays = {f"$store$_{name}": array for name, array in self.store.items()} | {"add_count": np.array(add_count)}
        arrays["invalid_range"] = (self.count - 1 + np.arange(self.depth + 1)) % self.capacity
        Path("run/replay_logs").mkdir(parents=True, exist_ok=True)
        for name, array in arrays.items():
            with gzip.open(f"run/replay_logs/{name}_ckpt.{self.n_saved}.gz", "wb", compresslevel=1) as file:
                np.save(file, array)
        if self.time_limits:
            Path(f"run/replay_logs/episode_end_indices_ckpt.{self.n_saved}.gz").write_bytes(b"never opened")
        self.n_saved += 1

    def check(self, is_kept=lambda row: True):
        """An action is the number of its row, so an episode is a run of them."""
        main(["convert", "run", "saved"])
        replay, expected = Replay.load("saved"), [each for each in self.transitions if is_kept(each[0])]
        batch, rows = replay.get(replay.ids()), np.array([each[0] for each in expected])
        for name, column in zip(
            ["action", "obs", "next_obs", "reward", "terminated"], zip(*expected, strict=True), strict=True
        ):
            np.testing.assert_array_equal(batch[name], column)
        ends = (np.diff(rows, append=-1) != 1) | batch["terminated"]
        assert [ids[-1] for ids in replay.episodes()] == np.flatnonzero(ends).tolist()
        assert_identical(batch["truncated"], ends & ~batch["terminated"])


@pytest.mark.parametrize(("depth", "time_limits"), [(4, False), (4, True), (1, False)])
def test_dopamines_logs_are_joined_across_files(depth, time_limits):
    ring = Ring(50, depth, logs=True, time_limits=time_limits)
    for number in range(50):
        ring.play(10 - ring.depth + 1 if number % 3 else 20 - ring.depth + 1, not (time_limits and number % 4 == 1))
        if ring.n_saved == 3:
            break
    ring.play(5, terminal=False)
    ring.save(ring.count % 50)
    assert ring.n_saved == 4
    ring.check()


def test_a_lap_that_dopamine_did_not_log_is_a_gap():
    ring = Ring(41, 4, logs=True)
    for _ in range(9):  # The second lap ends within padding, so it has no log.
        ring.play(7, terminal=True)
    ring.save(ring.count % 41)
    ring.check(lambda row: row < 40 or row >= 52)


def test_dopamines_checkpoints_may_overlap_or_leave_gaps():
    ring = Ring(50, 4)
    for n_episodes in 4, 1, 4:  # They hold rows 30 to 79, 50 to 99, and 130 to 179.
        for _ in range(n_episodes):
            ring.play(17, terminal=True)
        ring.save(ring.count)
    ring.check(lambda row: 33 <= row < 100 or row >= 133)
    main(["convert", "saved", "atari-v0"])
    assert minari.load_dataset("atari-v0").action_space == spaces.Discrete(180)


@pytest.mark.parametrize("fault", ["cut", "flipped", "missing", "pickle"])
def test_a_damaged_checkpoint_is_refused(fault):
    ring = Ring(50, 4)
    ring.play(30, terminal=True)
    ring.save(ring.count)
    path = Path("run/replay_logs", "add_count_ckpt.0.gz" if fault == "pickle" else "$store$_observation_ckpt.0.gz")
    data = path.read_bytes()
    path.unlink()
    if fault != "missing":
        flipped = data[:500] + bytes([sum(data[500:501]) ^ 1]) + data[501:]
        path.write_bytes({"cut": data[:500], "flipped": flipped, "pickle": gzip.compress(pickle.dumps(33))}[fault])
    assert ("no file of its observations" if fault == "missing" else path.name) in refusal("convert run saved")
    assert list(Path().iterdir()) == [Path("run")]


def test_converting_takes_less_memory_than_the_data(monkeypatch):
    monkeypatch.setattr(writing, "PART_BYTES", 1 << 20)
    monkeypatch.setattr("compressed_replay.datasets.dopamine._READ_BYTES", 1 << 18)
    ring = Ring(400, 4, shape=(32768,))
    for _ in range(20):
        ring.play(16, terminal=True)
    ring.save(ring.count)
    ring.check()  # This also loads the kernels.
    tracemalloc.start()
    main(["convert", "run", "again"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path("again").stat().st_size / 2
