"""The storage for TorchRL against its ``LazyTensorStorage``."""

import copy
import io
import multiprocessing
import pickle

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack
from torchrl.data import (
    FlatStorageCheckpointer,
    LazyTensorStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
    TensorDictRoundRobinWriter,
)

from benchmarks.interfaces import rollouts
from compressed_replay import CompressedReplayBuffer, DamagedError
from compressed_replay.torchrl import CompressedStorage
from compressed_replay.torchrl.slots import Slots

from .streams import ACTIONS, ATARI, atari, fill, recording, synthetic

SIZE = 59  # With three envs, it is rounded up.


def batches(count, ndim=1, length=7):
    """What a collector of one env, or of three, gives: (length,) or (3, length)."""
    n_envs, generator = 3 if ndim == 2 else 1, torch.Generator().manual_seed(0)
    stream = synthetic((1, 16, 18), 3, 0, count * length, n_envs)
    episodes, counts, steps = torch.arange(n_envs), torch.zeros(n_envs, 1, dtype=torch.long), []
    for obs, next_obs, actions, rewards, dones, _ in stream:
        done = torch.from_numpy(dones)[:, None]
        following = {"pixels": next_obs, "reward": rewards, "done": done, "terminated": done, "step_count": counts + 1}
        step = {
            "pixels": obs,
            "action": actions,
            "step_count": counts,
            "is_init": counts == 0,
            "latent": torch.randn(n_envs, 16, 16, generator=generator),
            "half": torch.randn(n_envs, 5, generator=generator).bfloat16(),
            "agents": TensorDict({"place": torch.randn(n_envs, 2, 3, generator=generator)}, [n_envs, 2]),
            "collector": {"traj_ids": episodes},
            "next": following,
        }
        steps.append(TensorDict(step, [n_envs]))
        episodes, counts = episodes + n_envs * done[:, 0], (counts + 1) * ~done
        if len(steps) == length:
            batch, steps = torch.stack(steps, 1).refine_names(None, "time"), []
            yield batch if ndim == 2 else batch[0]


def twins(ndim=1, count=0, sampler=RandomSampler, writer=TensorDictRoundRobinWriter):
    buffers = [
        TensorDictReplayBuffer(storage=kind(SIZE, ndim=ndim), sampler=sampler(), writer=writer(), batch_size=12)
        for kind in (CompressedStorage, LazyTensorStorage)
    ]
    extend(batches(count, ndim), *buffers)
    return buffers


def extend(stream, *buffers):
    for batch in stream:
        for buffer in buffers:
            buffer.extend(batch.clone())


def assert_equal(ours, stock):
    assert (ours.shape, ours.device) == (stock.shape, stock.device)
    if isinstance(stock, torch.Tensor):
        assert ours.dtype == stock.dtype and torch.equal(ours, stock)
        return
    assert (set(ours.keys()), ours.names) == (set(stock.keys()), stock.names)
    for key, value in stock.items():
        assert_equal(ours[key], value)


def assert_same_sample(ours, stock, seed=0):
    samples = []
    for buffer in ours, stock:
        torch.manual_seed(seed)
        np.random.seed(seed)  # The prioritised samplers draw from numpy.
        samples.append(buffer.sample())
    assert_equal(*samples)
    assert {type(each) for each in samples[0].values(True, True)} == {torch.Tensor}
    return samples[0]


def assert_same(ours, stock):
    assert (len(ours), ours.storage.shape) == (len(stock), stock.storage.shape)
    assert_equal(ours[:], stock[:])
    assert_same_sample(ours, stock)


SAMPLERS = {
    "random": RandomSampler,
    "without replacement": SamplerWithoutReplacement,
    "prioritized": lambda: PrioritizedSampler(60, 0.7, 0.5),
    "slices": lambda: SliceSampler(slice_len=3),
    "slices by ends": lambda: SliceSampler(slice_len=3, end_key=("next", "done"), cache_values=True),
    "padded slices": lambda: SliceSampler(slice_len=6, strict_length=False, output_layout="batch_time"),
    "slices without replacement": lambda: SliceSamplerWithoutReplacement(slice_len=2, strict_length=False),
    "prioritized slices": lambda: PrioritizedSliceSampler(60, 0.7, 0.5, slice_len=3),
}


@pytest.mark.filterwarnings("ignore:SliceSampler returned a short")
@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_batches_equal_torchrls_as_the_ring_wraps(sampler, ndim):
    ours, stock = twins(ndim, sampler=SAMPLERS[sampler])
    for seed, batch in enumerate(batches(20 // ndim, ndim)):
        extend([batch], ours, stock)
        sample = assert_same_sample(ours, stock, seed)
        if sampler.startswith("prioritized"):
            sample["td_error"] = sample["latent"][..., 0, 0].abs()
            for buffer in ours, stock:
                buffer.update_tensordict_priority(sample)
    assert_same(ours, stock)


def test_a_step_may_be_one_bare_tensor():
    ours, stock = (ReplayBuffer(storage=kind(SIZE), batch_size=4) for kind in KINDS)
    extend((batch["pixels"] for batch in batches(10)), ours, stock)
    assert_equal(ours[:], stock[:])
    assert_equal(ours[ROWS], stock[ROWS])


@pytest.mark.parametrize("ndim", [1, 2])
def test_single_steps_lists_lazy_stacks_and_more_than_fits(ndim):
    ours, stock = (ReplayBuffer(storage=kind(SIZE, ndim=ndim), batch_size=4) for kind in KINDS)
    (batch,) = batches(1, ndim, length=150)
    for buffer in ours, stock:
        buffer.add(batch[..., 0])
        buffer.extend(lazy_stack(list(batch[..., 1:5].unbind(-1)), ndim - 1))
        buffer.extend(list(batch[5:9]) if ndim == 1 else batch[:, 5:9])
    assert_same(ours, stock)
    extend([batch], ours)
    extend(batch.split(10, -1), stock)
    assert_same(ours, stock)
    for buffer in ours, stock:
        buffer.empty()
        buffer.extend(batch[..., 20:30])
    assert_same(ours, stock)


KINDS = CompressedStorage, LazyTensorStorage
ROWS = torch.tensor([4, 0, -1, 9])
READS = [
    lambda buffer: buffer.storage[1],
    lambda buffer: buffer[-2:],
    lambda buffer: buffer[2:2],
    lambda buffer: buffer[ROWS % 3],
    lambda buffer: buffer[[1, 2]],
    lambda buffer: buffer.storage[1:11:3],
    lambda buffer: buffer.storage[buffer.storage[:]["is_init"][..., 0]],
    lambda buffer: buffer.storage.flatten()[ROWS],
    lambda buffer: buffer["next", "pixels"][..., 1, 2:9:2, 3],
    lambda buffer: buffer["latent"].transpose(0, -1)[3],
    lambda buffer: buffer["latent"].movedim(0, -1)[2:5],
    lambda buffer: buffer["latent"].reshape(-1)[100:700:7],
    lambda buffer: buffer["latent"].unbind(0)[2].view(torch.int32),
    lambda buffer: buffer["latent"][..., ROWS, ROWS],
    lambda buffer: buffer.storage[:]["half"][None, 2:4].expand(2, *[-1] * (buffer.storage.ndim + 1)).float(),
    lambda buffer: torch.cat([buffer["step_count"], buffer["next", "step_count"]]).cumsum(0),
    lambda buffer: torch.tensor(buffer["action"].tolist()) + torch.tensor(np.asarray(buffer["action"])),
    lambda buffer: pickle.loads(pickle.dumps(copy.deepcopy(buffer[2:5]))),
]


@pytest.mark.parametrize(("ndim", "count"), [(1, 2), (1, 12), (2, 2), (2, 4)])
@pytest.mark.parametrize("inference", [False, True])
def test_views_read_as_torchrls(ndim, count, inference):
    ours, stock = twins(ndim, count)
    with torch.inference_mode(inference):
        for read in READS:
            assert_equal(read(ours), read(stock))
    for index in torch.tensor([len(stock)]), len(stock):
        with pytest.raises(IndexError):
            ours.storage[index]


def write_a_batch_back(buffer):
    batch = buffer[ROWS[:2] % 3]
    batch["latent"] += 1
    buffer[ROWS[:2] % 3] = batch


def end_an_episode(buffer):
    buffer.storage[:]["collector", "traj_ids"][5:] += 100_000  # More than the 16 bits that held these so far.


def write_what_was_sampled(buffer):
    torch.manual_seed(1)
    batch = buffer.sample()
    buffer.storage[batch["index"].unbind(-1)] = batch.select("latent", "half").apply(torch.sin)


def patch(buffer):
    torch.manual_seed(2)
    batch = buffer.sample()
    patch = {("next", "reward"): batch["next", "reward"] + 5}
    assert buffer.update_if_present(
        index=batch["index"], generation=batch["index_generation"], patch=patch
    ).updated.all()


WRITES = [
    write_a_batch_back,
    end_an_episode,
    write_what_was_sampled,
    patch,
    lambda buffer: buffer.set_at_("latent", buffer.storage[ROWS]["latent"] * 2, ROWS),
    lambda buffer: buffer.set_(("next", "reward"), buffer.storage[:]["next", "reward"] - 1),
    lambda buffer: buffer.update_(buffer.storage[:].select("step_count", "agents") * 3),
    lambda buffer: buffer.storage.__setitem__(slice(2, 6), buffer.storage[7].select("action")),
    lambda buffer: buffer.storage[2]["half"].zero_(),
    lambda buffer: buffer[1:4]["latent"].transpose(-1, 0)[2].fill_(7),
    lambda buffer: buffer["action"].__setitem__(buffer["action"] > 9, -1),
    lambda buffer: buffer.storage[:]["action"].index_put_((torch.tensor([1, 1]),), torch.tensor(2), accumulate=True),
    lambda buffer: torch.neg(buffer.storage[5:7]["latent"], out=buffer.storage[:2]["latent"]),
]


@pytest.mark.parametrize(("ndim", "count"), [(1, 2), (1, 12), (2, 4)])
def test_writes_act_as_in_torchrl(ndim, count):
    writer = lambda: TensorDictRoundRobinWriter(track_generations=True)  # noqa: E731
    ours, stock = twins(ndim, count, SAMPLERS["slices"], writer)
    for write in WRITES:
        write(ours)
        write(stock)
        assert_same(ours, stock)
    extend(batches(2, ndim), ours, stock)
    assert_same(ours, stock)


def test_slices_decode_each_batch_once_and_nothing_else(monkeypatch):
    ours, _ = twins(count=12, sampler=SAMPLERS["slices"])
    ours.sample()
    extend(batches(1), ours)
    read, counts = Slots.read, {}

    def counting(self, slots, keys):
        counts.update({key: counts.get(key, 0) + slots.size for key in keys})
        return read(self, slots, keys)

    monkeypatch.setattr(Slots, "read", counting)
    ours.sample()
    assert counts["pixels",] == counts["next", "pixels"] == 12
    assert counts["collector", "traj_ids"] == 12 + 2  # The sampler also looks at the two ends of the ring.
    counts.clear()
    ours.set_at_("latent", torch.zeros(4, 16, 16), ROWS)
    assert counts["latent",] == 4 and ("pixels",) not in counts


def test_what_is_refused_changes_nothing():
    ours, stock = twins(count=3)
    (batch,) = batches(1)
    refused = {
        "lack the keys": lambda: ours.extend(batch.exclude("action")),
        "has no keys": lambda: ours.extend(batch.clone().set("new", torch.ones(7))),
        "has shape": lambda: ours.extend(batch.clone().set("latent", torch.ones(7, 2))),
        "kept as int64": lambda: ours.extend(batch.clone().set("action", torch.arange(7) / 6)),
        "kept as bfloat16": lambda: ours.extend(batch.clone().set("half", torch.ones(7, 5))),
        "Only dense tensors": lambda: ours.extend(batch.clone().set_non_tensor("task", "walk")),
        "is a dict": lambda: ours.storage.set(21, {"action": torch.ones(3)}),
        "cannot trace": lambda: CompressedStorage(9, compilable=True),
        "is an image": lambda: ours.__setitem__(slice(7, 14), batch),
        "cannot be overwritten": lambda: ours["pixels"].zero_(),
        "holds no step yet": lambda: ours.__setitem__(slice(30, 37), batch),
        "read-only": lambda: ours["action"].numpy().fill(0),
        "in place": lambda: ours["action"].unsqueeze_(0),
        "no memory to share": lambda: ours["action"].share_memory_(),
        "neither max_bytes": lambda: CompressedStorage(9, max_bytes="1GB"),
        "Did you mean 'ndim'": lambda: CompressedStorage(9, ndims=2),
    }
    for message, call in refused.items():
        with pytest.raises((ValueError, TypeError, IndexError, RuntimeError), match=message):
            call()
    extend([batch], ours, stock)
    assert_same(ours, stock)


def test_a_writer_that_picks_its_own_rows_can_replace_all_but_images():
    ours, stock = twins(writer=lambda: TensorDictMaxValueWriter(rank_key="score"))
    for batch in batches(14):
        for step in batch.select("latent").set("score", batch["latent"][:, 0, 0]):
            ours.add(step.clone())
            stock.add(step.clone())
    assert_same(ours, stock)


@pytest.mark.parametrize("ndim", [1, 2])
@pytest.mark.parametrize("way", ["dumps", "state_dict", "pickle"])
def test_a_saved_buffer_goes_on(way, ndim, tmp_path):
    ours, stock = twins(ndim, 2, SAMPLERS["slices"])
    for buffer in ours, stock:
        buffer.empty()
    extend(batches(11, ndim), ours, stock)
    loaded, _ = twins(ndim, ndim - 1, SAMPLERS["slices"])
    if way == "dumps":
        ours.dumps(tmp_path)
        loaded.loads(tmp_path)
    elif way == "state_dict":
        torch.save(ours.state_dict(), file := io.BytesIO())
        loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    else:
        loaded = pickle.loads(pickle.dumps(ours))
    assert_same(loaded, stock)
    extend(batches(2, ndim), loaded, stock)
    assert_same(loaded, stock)


def test_a_file_that_does_not_fit_is_refused(tmp_path):
    ours, stock = twins(count=2)
    ours.storage.dumps(tmp_path)
    with pytest.raises(ValueError, match="max_size=59 and ndim=1"):
        CompressedStorage(100).loads(tmp_path)
    with pytest.raises(ValueError, match="another kind of storage"):
        ours.storage.load_state_dict(stock.storage.state_dict())
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(DamagedError):
        ours.storage.loads(tmp_path)
    assert_same(ours, stock)
    ours.storage.checkpointer = FlatStorageCheckpointer()
    with pytest.raises(TypeError, match="no checkpointer"):
        ours.storage.dumps(tmp_path)


def test_other_processes_cannot_write(monkeypatch):
    ours, _ = twins(count=1)
    with pytest.raises(RuntimeError, match="between processes"):
        multiprocessing.get_context("spawn").Process(target=len, args=(ours.storage,)).start()
    monkeypatch.setattr("os.getpid", lambda: -1)  # As after a fork.
    for write in lambda: extend(batches(1), ours), lambda: ours["action"].zero_():
        with pytest.raises(RuntimeError, match="between processes"):
            write()


def test_loss_is_given_by_key():
    storage = CompressedStorage(SIZE, max_error={"pixels": 4})
    extend(batches(1), ReplayBuffer(storage=storage))
    assert storage._slots.replay.settings.max_error == {"'pixels'": 4}
    with pytest.raises(ValueError, match="A limit is given for 'action'"):
        extend(batches(1), ReplayBuffer(storage=CompressedStorage(SIZE, max_error={"action": 4})))


def test_atari_takes_about_the_bytes_of_the_sb3_buffer():
    ours, sb3 = TensorDictReplayBuffer(storage=CompressedStorage(10**6)), CompressedReplayBuffer(10**6, ATARI, ACTIONS)
    extend(rollouts(recording("Pong"), 3000), ours)
    fill(atari("Pong"), sb3)
    nbytes = ours.storage.nbytes
    assert nbytes < 1.3 * sb3.nbytes
    ours.set_sampler(SliceSampler(slice_len=8))
    ours.sample(8)
    assert ours.storage.nbytes == nbytes + 2 * 3000  # The episode numbers are now kept decoded.
