"""Mapped files, merging and recording, beside plain lists of steps."""

import copy
import pickle

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch.utils.data import DataLoader

from compressed_replay import (
    CompressedReplayBuffer,
    DamagedError,
    PrioritizedReplayBuffer,
    Recorder,
    Replay,
    VectorRecorder,
)
from compressed_replay.storage import files, tensors

from .streams import ACTIONS, ATARI, assert_identical, assert_same, assert_sound, atari, fill, synthetic, twins


def filled(n_steps, n_streams=1, seed=0, uneven=False, content="sprites", **options):
    """Every step has a number of its own."""
    replay, rng = Replay(n_streams=n_streams, **options), np.random.default_rng(seed)
    stream = synthetic((1, 20, 20), 3, 0, n_steps, n_streams, content=content, seed=seed)
    for t, (obs, next_obs, _, reward, done, _) in enumerate(stream):
        numbers = seed * 10**6 + t * n_streams + np.arange(n_streams)
        step = {"obs": obs, "next_obs": next_obs, "reward": reward, "done": done, "number": numbers}
        chosen = rng.random(n_streams) < (0.8 if uneven else 1)
        ends = None if "end_fields" in options else done[chosen]
        replay.add({name: values[chosen] for name, values in step.items()}, ends, chosen)
    return replay


def episodes_of(replay):
    """By the number of their first step."""
    episodes = [replay.get(ids, list(replay.fields), as_numpy=True) for ids in replay.episodes()]
    return {int(each["number"][0]): {name: each[name] for name in sorted(replay.fields)} for each in episodes}


def assert_same_episodes(ours, expected):
    assert_identical(dict(sorted(ours.items())), dict(sorted(expected.items())))


def mapped(replay, folder, name="saved"):
    replay.save(folder / name)
    return Replay.load(folder / name, mmap=True)


# Mapped files.


@pytest.mark.parametrize(
    "options",
    [{}, {"capacity": 500}, {"capacity": 500, "uneven": True, "alpha": 1}, {"capacity": 300, "eviction": "reservoir"}],
    ids=str,
)
def test_a_mapped_replay_gives_what_the_saved_one_does(options, tmp_path):
    replay = filled(400, 3, **options)
    if replay.alpha:
        replay.update(replay.ids(), priority=np.arange(len(replay)) % 7)
    for arguments in {}, {"length": 5}, {"length": 40, "across_episodes": True}, {"n_steps": 3}:
        if "eviction" in options and "length" in arguments:
            arguments["length"] = 2
        opened = mapped(replay, tmp_path)
        opened.reseed(1)
        replay.reseed(1)
        assert_identical(opened.sample(50, **arguments), replay.sample(50, **arguments))
    assert_identical(opened.ids(), replay.ids())
    assert_same_episodes(episodes_of(opened), episodes_of(replay))
    assert opened.stats()["frames_by_level"] == replay.stats()["frames_by_level"]


def test_a_mapped_replay_is_read_only_and_outlives_its_file(tmp_path):
    replay = filled(30)
    opened, step = mapped(replay, tmp_path), replay.get([0], list(replay.fields))
    del step["id"]
    calls = [lambda: opened.add(step), lambda: opened.update([0], reward=[1.0]), lambda: opened.extend(replay)]
    for call in *calls, opened.clear, opened.end_episodes, opened.state_dict, lambda: opened.save(tmp_path / "other"):
        with pytest.raises(ValueError, match=r"read-only view of .*saved"):
            call()
    pickled = pickle.dumps(opened)
    assert len(pickled) < 500
    assert_same_episodes(episodes_of(pickle.loads(pickled)), episodes_of(replay))
    filled(5, seed=1).save(tmp_path / "saved")
    assert_same_episodes(episodes_of(opened), episodes_of(replay))
    with pytest.raises(ValueError, match="has been replaced"):
        pickle.loads(pickled)


def test_damage_is_found_when_its_part_is_first_read(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "BLOCK_BYTES", 256)
    replay = filled(300, capacity=300, alpha=1)
    replay.save(tmp_path / "saved")
    data, ids, rng = (tmp_path / "saved").read_bytes(), replay.ids(), np.random.default_rng(0)
    first, expected = 8 + int.from_bytes(data[:8], "little"), replay.get(ids, n_steps=3)
    outcomes = set()
    for at in rng.integers(first, len(data), size=120):
        (tmp_path / str(at)).write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        results = []
        try:
            opened = Replay.load(tmp_path / str(at), mmap=True)
        except DamagedError:
            outcomes.add("refused")
            continue
        for rows in np.array_split(np.arange(300), 6):
            try:
                batch = opened.get(ids[rows], n_steps=3)
            except DamagedError:
                results.append(False)
            else:
                assert_identical(batch, {name: values[rows] for name, values in expected.items()})
                results.append(True)
        outcomes.add("all" if all(results) else "some" if any(results) else "none")
    assert outcomes >= {"refused", "some"}


def test_opening_reads_no_page_and_no_codebook(tmp_path, monkeypatch):
    whole, part = Replay(), filled(300, capacity=300, content="noise")
    part.flush()
    for _ in range(60):
        whole.extend(part)
    whole.save(tmp_path / "saved")
    crc32, sizes = tensors.zlib.crc32, []
    monkeypatch.setattr(tensors.zlib, "crc32", lambda data: sizes.append(len(data)) or crc32(data))
    opened = Replay.load(tmp_path / "saved", mmap=True)
    assert sum(sizes) < (tmp_path / "saved").stat().st_size / 200
    assert_identical(opened.get([9000]), whole.get([9000]))
    assert sum(sizes) < (tmp_path / "saved").stat().st_size / 5


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_each_worker_of_a_data_loader_draws_its_own_batches(tmp_path):
    replay = filled(300)
    opened = mapped(replay, tmp_path)
    opened.sample(1)

    def epoch(source, n_workers=2, method="fork"):
        options = {"num_workers": n_workers, "multiprocessing_context": method}
        batches = list(DataLoader([16] * 2 * n_workers, None, collate_fn=source.sample, **options))
        for batch in batches:
            assert_identical(batch, replay.get(batch["id"]))
        return [tuple(batch["id"]) for batch in batches]

    torch.manual_seed(0)
    drawn = epoch(opened) + epoch(opened) + epoch(replay)
    assert len(set(drawn)) == 12
    for method in "forkserver", "spawn":  # A worker of these takes seconds to start.
        torch.manual_seed(0)
        assert epoch(opened, 1, method) == [drawn[0], drawn[2]]


def test_two_readers_of_a_file_draw_other_batches(tmp_path):
    opened = mapped(filled(300), tmp_path)
    readers = [opened, copy.copy(opened), Replay.load(tmp_path / "saved", mmap=True)]
    assert len({tuple(reader.sample(16)["id"]) for reader in readers}) == 3


# The files of other classes.


@pytest.mark.parametrize("mmap", [False, True])
def test_an_sb3_buffers_file_opens_as_a_replay(saved, mmap):
    (_, stock), replay = twins(200), Replay.load(saved, mmap=mmap)
    fill(atari("Pong", 300), stock)
    batch, rows = replay.get(replay.ids()), np.arange(100, 300) % 200
    assert_identical(batch["next_obs"], stock.next_observations[rows, 0])
    assert_identical(batch["actions"], stock.actions[rows, 0])
    assert type(batch["obs"]) is np.ndarray
    assert_same(pickle.loads(pickle.dumps(CompressedReplayBuffer.load(saved, mmap=mmap))), stock)


def test_it_opens_as_the_buffer_again_with_what_was_added_and_rewritten(tmp_path):
    ours, stock = twins(100, n_envs=2, n_steps=3, gamma=0.5)
    steps, ours.note = list(atari("Pong", 90, 2)), "mine"
    fill(steps[:70], ours)
    fill(steps, stock)
    ours.save(tmp_path / "saved")
    replay = Replay.load(tmp_path / "saved")
    for obs, next_obs, action, reward, done, _ in steps[70:]:
        small = {"actions": action[:, None], "rewards": reward, "dones": done, "timeouts": [0, 0]}
        replay.add({"obs": obs, "next_obs": next_obs, **small})
    replay.update(replay.ids(), rewards=np.full(100, 2))
    stock.rewards[:] = 2
    replay.save(tmp_path / "saved")
    loaded = CompressedReplayBuffer.load(tmp_path / "saved")
    assert_same(loaded, stock)
    assert loaded.note == "mine"
    with pytest.raises(ValueError, match="not a saved prioritized replay buffer"):
        PrioritizedReplayBuffer.load(tmp_path / "saved")

    step = {name: values for name, values in replay.get([179]).items() if name != "id"}
    uneven, cleared = copy.deepcopy(replay), copy.deepcopy(replay)
    uneven.add(step, streams=[1])
    cleared.clear()
    for other in uneven, cleared, filled(3):
        other.save(tmp_path / "saved")
        with pytest.raises(ValueError, match=r"Open it with Replay\.load"):
            CompressedReplayBuffer.load(tmp_path / "saved")


def test_metadata_is_saved_and_safetensors_opens_the_file(tmp_path):
    import safetensors.numpy

    replay = filled(50)
    replay.metadata = {"policy": ("ppo", 3), "mean": np.float32([1, 2])}
    for loaded in mapped(replay, tmp_path), Replay.load(tmp_path / "saved"), copy.deepcopy(replay):
        np.testing.assert_equal(loaded.metadata, replay.metadata)
    theirs, ours = safetensors.numpy.load_file(tmp_path / "saved"), files.read(tmp_path / "saved")["arrays"]
    assert_identical(dict(sorted(theirs.items())), dict(sorted(ours.items())))
    replay.metadata["env"] = object()
    with pytest.raises(TypeError, match="Cannot save its metadata"):
        replay.save(tmp_path / "saved")
    assert len(Replay.load(tmp_path / "saved")) == 50


# Merging.


@pytest.mark.parametrize("from_files", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_streams": 2, "alpha": 1},
        {"capacity": 5000},
        {"capacity": 5000, "n_streams": 2},
        {"end_fields": ["done"]},
        {"max_bytes": "20MB", "end_fields": ["done"]},
    ],
    ids=str,
)
def test_extend_keeps_every_episode_whole_and_apart(options, from_files, tmp_path):
    ending = {"end_fields": ["done"]} if "end_fields" in options else {}
    sources = [
        filled(150, 3, seed=1, uneven=True, capacity=300, **ending),
        filled(200, seed=2, capacity=120, eviction="reservoir", **ending),
        filled(40, 2, seed=3, content="noise", **ending),
    ]
    target, before = filled(30, seed=4, **options), [source.stats() for source in sources]
    expected = episodes_of(target)
    for number, source in enumerate(sources):
        target.extend(mapped(source, tmp_path, str(number)) if from_files else source)
        expected |= episodes_of(source)
    assert [source.stats() for source in sources] == before
    step = {name: values for name, values in target.get(target.ids([0])).items() if name != "id"} | {"number": [-1]}
    target.add(step, streams=[0])
    expected[-1] = {name: np.asarray(step[name]) for name in sorted(step)}
    assert_sound(target)
    assert_same_episodes(episodes_of(target), expected)
    assert_same_episodes(episodes_of(mapped(target, tmp_path)), expected)
    assert len(np.unique(target.sample(20 * len(target), fields=[])["id"])) == len(target)

    kept, rewards = [episodes_of(source) for source in sources], np.random.default_rng(0).random(len(target))
    target.update(target.ids(), reward=rewards)
    assert_identical(target.get(target.ids())["reward"], rewards)
    for number, source in enumerate(sources):
        assert_same_episodes(episodes_of(Replay.load(tmp_path / str(number)) if from_files else source), kept[number])


def test_extend_copies_codes_and_rewritten_frames_without_sharing_them(tmp_path):
    source = Replay()
    for t in range(50):
        half = torch.full((1, 2), t / 7, dtype=torch.bfloat16)
        source.add({"x": np.full((1, 3), t, float), "next_x": np.full((1, 3), t + 1.0), "half": half})
    source.update(np.arange(50), x=np.random.default_rng(0).random((50, 3)))
    expected = source.get(np.arange(50))
    for target in Replay(), Replay(max_bytes="1MB"):
        for other in source, mapped(source, tmp_path):
            target.extend(other)
        assert_identical(target.get(np.arange(50, 100)) | {"id": np.arange(50)}, expected)
        target.update(np.arange(100), x=np.zeros((100, 3)))
        assert not target.get(np.arange(100))["x"].any()
        assert_identical(source.get(np.arange(50)), expected)


def test_extend_past_the_capacity_keeps_the_newest_and_lossy_frames_stay_as_they_were(tmp_path):
    source, target = filled(300, capacity=300), Replay(70)
    target.extend(source)
    assert copy.deepcopy(target).ids().tolist() == [*range(230, 300)]
    assert_identical(target.get(target.ids()), source.get(np.arange(230, 300)))

    lossy, target = filled(150, max_error=40, aqm={"force": True, "levels": 1, "words": 4}), Replay()
    lossy.flush()
    assert lossy.stats()["frames_by_level"][1] > 0
    target.extend(mapped(lossy, tmp_path))
    assert_same_episodes(episodes_of(target), episodes_of(lossy))


def test_sb3_buffers_merge_with_no_false_done(saved):
    merged, buffer = Replay(), CompressedReplayBuffer.load(saved)
    merged.extend(buffer.replay)
    merged.extend(Replay.load(saved, mmap=True))
    assert [len(ids) for ids in merged.episodes()] == [200, 200]
    assert not merged.get(merged.ids())["dones"].any()


def test_a_refused_extend_changes_nothing():
    target, other = filled(20, capacity=99, end_fields=["done"]), Replay()
    other.add({"obs": np.zeros((1, 3, 20, 20))})
    before = pickle.dumps(target)
    for source, error, message in [
        (other, ValueError, r"'done' is bool \(\) here, but missing"),
        (filled(9), ValueError, r"episodes end by the fields \['done'\] here"),
        (filled(9, end_fields=["done"]), ValueError, "has not ended"),
        (target, ValueError, "itself"),
        (CompressedReplayBuffer(5, ATARI, ACTIONS), TypeError, r"has one as \.replay"),
    ]:
        with pytest.raises(error, match=message):
            target.extend(source)
    assert pickle.dumps(target) == before


# Recording.


class Counting(gymnasium.Env):
    """It keeps its own log of true transitions, and reuses one array for its observations."""

    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (32, 32), np.uint8), rest=spaces.Tuple([spaces.Discrete(999), spaces.Text(6)])
    )
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, length=3):
        self.length, self.time, self.image, self.log = length, 0, np.zeros((32, 32), np.uint8), []

    def observe(self):
        self.time += 1
        self.image[self.time % 32] = self.time * self.length % 256
        return {"image": self.image, "rest": (self.time, f"t{self.time}")}

    def reset(self, *, seed=None, options=None):
        self.log.append([])
        return self.observe(), {}

    def step(self, action):
        before = self.image.copy(), self.time
        obs, ends = self.observe(), len(self.log[-1]) + 1 == self.length + len(self.log) % 2
        outcome = self.time / 3, ends and self.time % 2 == 0, ends and self.time % 2 == 1
        self.log[-1].append([*before, self.image.copy(), f"t{self.time}", np.float32(action), *outcome])
        return obs, *outcome, {}


def assert_recorded(replay, envs):
    names = ["obs['image']", "obs['rest'][0]", "next_obs['image']", "next_obs['rest'][1]", "action", "reward"]
    for stream, env in enumerate(envs):
        ours = [replay.get(ids) for ids in replay.episodes() if ids[0] % len(envs) == stream]
        theirs = [episode for episode in env.log if episode]
        assert len(ours) == len(theirs) > 3
        for episode, rows in zip(ours, theirs, strict=True):
            if rows is not env.log[-1]:
                rows[-1][-1] = not rows[-1][-2]  # One that a reset cut short is truncated.
            for name, column in zip([*names, "terminated", "truncated"], zip(*rows, strict=True), strict=True):
                np.testing.assert_array_equal(episode[name], column)


@pytest.mark.parametrize("autoreset", [False, True])
@pytest.mark.parametrize("options", [{}, {"capacity": 999, "end_fields": ["terminated", "truncated"]}], ids=str)
def test_recorder(autoreset, options):
    inner = Counting()
    env = Recorder(gymnasium.wrappers.Autoreset(inner) if autoreset else inner, Replay(**options))
    env.reset()
    for t in range(40):
        _, _, terminated, truncated, _ = env.step([t / 64, 0])
        if t % 11 == 5 or ((terminated or truncated) and not autoreset):
            env.reset()
    assert_recorded(env.replay, [inner])


@pytest.mark.parametrize("mode", AutoresetMode)
def test_vector_recorder(mode):
    inner = [Counting(length) for length in (1, 3, 4)]
    # Gymnasium keeps final_obs without a copy, so there the env must not reuse its array.
    makers = [lambda env=env: gymnasium.wrappers.TransformObservation(env, copy.deepcopy, None) for env in inner]
    envs = VectorRecorder(SyncVectorEnv(makers, copy=False, autoreset_mode=mode))
    envs.reset()
    for t in range(40):
        _, _, terminated, truncated, _ = envs.step(envs.action_space.sample())
        mask = (terminated | truncated) & (mode == AutoresetMode.DISABLED) | [False, t % 7 == 1, False]
        if t == 20 or mask.any():
            envs.reset(options=None if t == 20 else {"reset_mask": mask})
    assert_recorded(envs.replay, inner)


def test_recorders_refuse_what_they_cannot_keep():
    envs, env = SyncVectorEnv([Counting] * 2), Counting()
    with pytest.raises(TypeError, match="VectorRecorder takes"):
        Recorder(envs)
    with pytest.raises(ValueError, match="needs n_streams=2"):
        VectorRecorder(envs, Replay())
    env.action_space = spaces.Sequence(spaces.Discrete(2))
    with pytest.raises(TypeError, match="Sequence space has no fixed shape"):
        Recorder(env)
