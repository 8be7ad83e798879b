"""``Replay``: its fields, its draws, its refusals and many streams."""

import functools
import pickle

import numpy as np
import pytest
import torch

from compressed_replay import CompressedReplayBuffer, Field, Replay

from .streams import ACTIONS, ATARI, assert_identical, atari, fill
from .test_faults import interrupted


def counting(n_steps, n_streams=1, episode=10**9, **options):
    replay = Replay(n_streams=n_streams, **options)
    for step in range(n_steps):
        replay.add({"step": np.full(n_streams, step)}, ends=np.full(n_streams, step % episode == episode - 1))
    return replay


def test_any_names_shapes_and_dtypes_come_back(tmp_path):
    rng = np.random.default_rng(0)
    step = {
        "a name/with spaces": rng.random((2, 3, 1)),
        "link0": rng.random(2) < 0.5,
        "text": np.array(["left", "up"]),
        "time": np.array(["2020-01-01", "2021-01-01"], "datetime64[s]"),
        "complex": rng.random((2, 2)).astype(np.complex64),
        "nothing": np.zeros((2, 0)),
        "record": np.ones(2, [("x", "i2"), ("y", "f8")]),
        "next_text": np.array(["down", "up"]),
        "next_alone": rng.integers(9, size=(2, 5), dtype=np.int8),
        "depth": rng.integers(60000, size=(2, 20, 20), dtype=np.uint16)[:, ::-1],
        "ends": rng.random(2),
    }
    replay = Replay(10, 2)
    ids = [replay.add(step) for _ in range(3)][-1]
    replay.save(tmp_path / "saved")
    for each in (replay, Replay.load(tmp_path / "saved")):
        batch = each.get(ids)
        assert_identical({name: batch[name] for name in step}, step)
        assert set(batch) == {*step, "id"}


def test_tensors_go_in_and_come_out():
    step = {"half": torch.randn(2, 3).bfloat16(), "state": torch.randn(2, 20, 20, requires_grad=True)}
    replay = Replay(10, 2, device="cpu")
    ids = replay.add(step, ends=torch.tensor([True, False]), streams=torch.tensor([1, 0]))
    torch.testing.assert_close(replay.get(ids), step | {"id": torch.tensor([1, 0])}, rtol=0, atol=0)
    batch = replay.sample(4, length=1)
    replay.update(batch["id"], half=batch["half"] * 2, state=batch["state"] + 0)
    replay.device = None
    assert_identical(replay.get(batch["id"])["half"], batch["half"].float().numpy() * 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"step": {"image": np.zeros((2, 20, 20), np.uint8)}}, r"lacks \['action'\]"),
        ({"more": np.zeros(2)}, r"new fields \['more'\]"),
        ({"image": np.zeros((2, 20, 21), np.uint8)}, r"image has shape \(2, 20, 21\)"),
        ({"image": np.zeros((2, 20, 20))}, "'image' is kept as uint8"),
        ({"action": np.zeros(1, int)}, "action has shape"),
        ({"action": [0.5, 1]}, "'action' is kept as int64"),
        ({"action": [[1], [2, 3]]}, "'action'"),
        ({"action": {"arm": [1, 2]}}, "'action' must be an array"),
        ({"ends": [True]}, "ends must be one flag for each of 2"),
        ({"streams": [0, 0]}, "streams must differ"),
        ({"streams": [0, 2]}, "from 0 to 1"),
        ({"streams": [-1, 0]}, "from 0 to 1"),
        ({"streams": [0.0, 1.0]}, "list of numbers"),
        ({"streams": [1]}, "has shape"),
    ],
)
def test_a_bad_step_is_refused_by_name_and_nothing_is_stored(change, message):
    replay, good = Replay(10, 2), {"image": np.ones((2, 20, 20), np.uint8), "action": [1, 2]}
    replay.add(good)
    arguments = {name: change.pop(name) for name in ("step", "ends", "streams") if name in change}
    with pytest.raises(ValueError, match=message):
        replay.add(**{"step": good | change, **arguments})
    assert replay.add(good).tolist() == [2, 3]
    assert replay.get(replay.ids())["action"].tolist() == [1, 2, 1, 2]


def test_a_bad_first_step_fixes_no_fields():
    replay = Replay(10, 2)
    for step, ends in [({"x": np.zeros(3)}, None), ({"id": [1, 2]}, None), ({}, None), ({"x": [1, 2]}, [1, 2, 3])]:
        with pytest.raises(ValueError):
            replay.add(step, ends)
    assert len(replay.add({"y": [1.5]}, streams=[False, True])) == len(replay) == 1
    assert len(replay.add({}, streams=[])) == 0


def test_other_mistakes_are_named():
    replay = Replay(10)
    with pytest.raises(ValueError, match="empty"):
        replay.sample(1)
    ids = replay.add({"image": np.ones((1, 20, 20), np.uint8), "x": np.float32([1]), "discount": [0.5]})
    for call, message in [
        (lambda: replay.get([1]), "not from this"),
        (lambda: replay.get([0.0]), "not integers"),
        (lambda: replay.get(ids, ["imag"]), "Did you mean 'image'"),
        (lambda: replay.update([5], x=[1]), "not from this"),
        (lambda: replay.update(ids, x=[2], image=np.ones((1, 20, 20), np.uint8)), "is an image"),
        (lambda: replay.update(ids, x=np.float64([0.1])), "kept as float32"),
        (lambda: replay.update(ids, x=[1, 2]), "has shape"),
        (lambda: replay.update(ids, priority=[1]), "with alpha"),
        (lambda: replay.sample(1, length=2), "No sequence of 2 steps fits.* is 1"),
        (lambda: replay.sample(10**6, length=10**6), "length must be"),
        (lambda: replay.sample(1, n_steps=2), "needs a field 'reward'"),
        (lambda: replay.sample(1, n_steps=2, reward="x"), "'discount'"),
        (lambda: setattr(replay, "max_bytes", 5), "cannot be changed"),
        (lambda: Replay(3, n_streams=4), "capacity"),
        (lambda: Replay(3, max_byte=4), "Did you mean 'max_bytes'"),
        (lambda: Replay(3, max_error=4).add({"x": [1]}), "no effect"),
    ]:
        with pytest.raises((KeyError, ValueError, TypeError, AttributeError), match=message):
            call()
    assert replay.get(0)["x"] == 1


@pytest.mark.parametrize("with_next", [False, True])
@pytest.mark.parametrize("in_turns", [False, True])
def test_stacks_share_their_frames_as_in_the_sb3_buffer(with_next, in_turns):
    replay, buffer, steps = (
        Replay(3000, 2),
        CompressedReplayBuffer(3000, ATARI, ACTIONS, "cpu", 2),
        list(atari("Pong", 1500, 2)),
    )
    fill(steps, buffer)
    for obs, next_obs, _, _, done, _ in steps:
        step = {"image": obs, "next_image": next_obs} if with_next else {"image": obs}
        for part in [[0], [1]] if in_turns else [[0, 1]]:
            replay.add({name: values[part] for name, values in step.items()}, done[part], part)
    assert replay.stats()["frames_by_level"][0] <= buffer.stats()["frames_by_level"][0] + 20
    assert replay.nbytes < 1.25 * buffer.nbytes
    assert_identical(replay.get(np.arange(3000))["image"], np.concatenate([step[0] for step in steps]))


@pytest.mark.parametrize(("episode", "length"), [(10**9, 5), (10, 4), (50, 50)])
def test_starts_are_uniform_over_those_that_fit(episode, length):
    replay = counting(160, 2, episode, capacity=270)
    for _ in range(30):
        replay.add({"step": [-1]}, streams=[0])
    fitting = np.concatenate([each[: max(len(each) - length + 1, 0)] for each in replay.episodes()])
    drawn = np.concatenate([replay.draw(size, length)[0][:, 0] for size in [20] * 1000 + [20_000]])
    starts, counts = np.unique(drawn, return_counts=True)
    assert_identical(starts, np.sort(fitting))
    assert np.abs(counts - counts.mean()).max() < 4.5 * counts.mean() ** 0.5


@pytest.mark.parametrize("episode", [10, 4])
def test_starts_follow_their_priorities(episode):
    replay = counting(40, 1, episode, alpha=0.5, epsilon=0)
    replay.update(replay.ids()[:, None] + [0, 0], priority=(1.0 + np.arange(40)) ** 2)  # One for each sequence.
    drawn = np.concatenate([replay.draw(size, 4)[0][:, 0] for size in [8] * 4000 + [30_000]])
    masses = np.where(np.arange(40) % episode <= episode - 4, 1 + np.arange(40), 0)
    np.testing.assert_allclose(np.bincount(drawn, minlength=40) / len(drawn), masses / masses.sum(), atol=0.004)


def test_it_draws_from_its_own_generator():
    before = pickle.dumps(np.random.get_state())
    batches = [counting(50, seed=seed, alpha=1).sample(20, 3)["id"].tolist() for seed in (0, 0, 1)]
    assert batches[0] == batches[1] != batches[2]
    assert pickle.dumps(np.random.get_state()) == before


def test_returns_take_their_flags_from_the_last_step():
    replay = Replay(fields={"reward": Field((), np.float32), "done": Field((), bool)}, end_fields="done")
    for step in range(5):
        replay.add({"reward": [2**step], "done": [step == 2]})
    batch = replay.get(range(5), n_steps=2, gamma=0.5)
    assert batch["reward"].tolist() == [2, 4, 4, 16, 16]
    assert batch["done"].tolist() == [False, True, True, False, False]


def test_a_bound_on_error_spares_latents_beside_pixels():
    replay, rng = Replay(max_error=8, aqm={"force": True, "levels": 1, "words": 8}), np.random.default_rng(0)
    images, latents = rng.integers(100, 110, (300, 1, 16, 16), np.uint8), rng.random((300, 1, 16, 16), np.float32)
    for image, latent in zip(images, latents, strict=True):
        replay.add({"image": image, "latent": latent})
    replay.flush()
    batch = replay.get(np.arange(300)[:, None])
    assert 0 < np.abs(batch["image"].astype(int) - images).max() <= 8
    assert_identical(batch["latent"], latents)


@pytest.mark.parametrize("shape", [(300,), (16, 16)])
def test_rewriting_builds_only_the_pages_that_it_touches_and_soon_none(shape):
    replay, rng = Replay(), np.random.default_rng(0)
    for _ in range(3000):
        replay.add({"state": np.zeros((1, *shape), np.float32)})
    replay.flush()
    before = list(replay.pages)
    replay.update([5, 6], state=rng.random((2, *shape), np.float32))
    assert [a is b for a, b in zip(before, replay.pages, strict=True)] == [False] + [True] * (len(before) - 1)
    replay.update(np.arange(3000), state=rng.random((3000, *shape), np.float32))
    pages, values = replay.pages, rng.random((3000, *shape), np.float32)
    replay.update(np.arange(3000), state=values)
    assert replay.pages is pages
    assert_identical(replay.get(np.arange(3000))["state"], values)


@pytest.mark.parametrize("options", [{"eviction": "reservoir"}, {"alpha": 0.5}])
def test_a_thousand_streams_under_a_budget_take_few_pages(options):
    replay, values = (
        Replay(n_streams=1024, max_bytes="16MB", **options),
        np.random.default_rng(0).random((200, 1024, 48), np.float32),
    )
    for step in values:
        replay.add({"x": step})
        assert replay.nbytes <= 16e6
    assert replay.nbytes > 0.9 * 16e6 and len(replay.pages) < 1200
    batch = replay.sample(500, length=3)
    assert_identical(batch["x"], values.reshape(-1, 48)[batch["id"]])


def test_recoding_keeps_up_with_many_streams():
    rng, replay = np.random.default_rng(0), Replay(n_streams=128, max_error=8, aqm={"levels": 1, "words": 16})
    for _ in range(256):
        replay.add({"image": rng.integers(100, 108, (128, 32, 32), np.uint8)})
    exact, lossy = replay.stats()["frames_by_level"]
    assert exact < lossy / 4
    assert replay.nbytes < len(replay) * 32 * 32 * 3 / 8 / 2  # Half of what three bits of noise a pixel take.


def test_ctrl_c_at_any_line_adds_or_rewrites_whole_values():
    replay, rng, added = Replay(50, 3, alpha=1), np.random.default_rng(0), {}
    for turn in range(1500):
        streams = rng.permutation(3)[: rng.integers(1, 4)]
        step = {
            "stream": streams,
            "turn": np.full(len(streams), turn),
            "image": np.full((len(streams), 16, 16), turn % 256, np.uint8),
        }
        n_before = replay.n_added
        interrupted(lambda: replay.add(step, streams=streams), int(2 ** rng.uniform(5, 10)))  # noqa: B023
        assert replay.n_added - n_before in (0, len(streams))
        added[turn] = replay.n_added - n_before
        if len(replay):
            batch = replay.sample(8)
            interrupted(
                functools.partial(replay.update, batch["id"], turn=batch["turn"], priority=rng.random(8)),
                int(2 ** rng.uniform(5, 10)),
            )
            assert (batch["image"] == batch["turn"][:, None, None] % 256).all()
            assert_identical(batch["id"] % 3, batch["stream"])
    kept = pickle.loads(pickle.dumps(replay)).get(replay.ids())["turn"]
    assert sorted(kept) == [turn for turn, count in added.items() for _ in range(count)][-50:]
