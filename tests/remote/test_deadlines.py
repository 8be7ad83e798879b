"""Actors with a deadline."""

import threading
import time

import numpy as np
import pytest

from benchmarks.link import ShapedLink
from compressed_replay import CompressedReplayBuffer
from compressed_replay.codecs.pnc.decoder import ProgressiveDecoder
from compressed_replay.remote import Uplink

from .world import SPACES, learn_beside, learn_until, listening, model, send, sending, stack, stored_ticks


def decoders(buffer):
    formats = buffer.replay.pages.live_frames
    return [each.codec for each in formats if isinstance(each.codec, ProgressiveDecoder)]


def test_with_room_every_clip_is_exact():
    with listening(fit_steps=1) as learner:
        (stats,) = learn_beside(learner, sending(learner.address, range(1, 641), deadline=60))
    assert stored_ticks(learner.model.replay_buffer) == list(range(1, 641))
    assert (stats["clips_on_time"], learner.stats()["clips_progressive"]) == (10, 0)


def test_the_actor_waits_neither_for_a_dead_link_nor_for_a_missing_learner():
    with listening() as learner, ShapedLink(learner.address, [(1, 0)]) as link:
        stats = sending(link.address, range(1, 1001), deadline=0.1, clip_steps=10)()
    assert (stats["clips"], stats["clips_dropped"]) == (100, 100)
    assert sending(learner.address, range(1, 101), deadline=0.1, clip_steps=10)()["clips_dropped"] == 10


@pytest.fixture(scope="module")
def squeezed():
    """A learner whose link was wide, thin, dead, thin and wide, with two fits of its codec."""
    stop = threading.Event()

    def act():
        with Uplink(*SPACES, link.address, deadline=0.6, clip_steps=32) as uplink:
            tick = 1
            while not stop.is_set():
                send(uplink, range(tick, tick + 32))
                tick += 32
                time.sleep(0.05)
        results.update(uplink.stats())

    def wait_for(name, more):
        target = learner.stats()[name] + more
        learn_until(learner, lambda: learner.stats()[name] >= target)

    results, agent = {}, model(learning_starts=200, batch_size=2, replay_buffer_kwargs={"n_steps": 3})
    options = {"model": agent, "fit_steps": 150, "refresh_every": 500, "updates_per_transition": 0.01}
    with listening(**options) as learner, ShapedLink(learner.address, [(1, 1e7)]) as link:
        actor = threading.Thread(target=act)
        actor.start()
        try:
            wait_for("codec_bytes", 1)
            wait_for("clips_exact", 5)
            link.follow([(1, 7000)])
            learn_until(learner, lambda: len(decoders(agent.replay_buffer)) >= 2)
            link.follow([(1.5, 0), (1, 7000)])
            wait_for("clips_dropped", 3)
            wait_for("clips_progressive", 5)
            link.follow([(1, 1e7)])
            wait_for("clips_exact", 10)
        finally:
            stop.set()
        learn_beside(learner, actor.join)
    return learner, results


def test_every_clip_is_stored_whole_or_counted_as_dropped(squeezed):
    learner, sent = squeezed
    stats, ticks = learner.stats(), stored_ticks(learner.model.replay_buffer, exact=False)
    assert sent["clips_on_time"] + sent["clips_late"] + sent["clips_dropped"] == sent["clips"]
    assert stats["clips_exact"] + stats["clips_progressive"] + stats["clips_dropped"] == sent["clips"]
    assert len(ticks) == 32 * (stats["clips_exact"] + stats["clips_progressive"])
    assert np.array_equal(learner.model.replay_buffer.actions[: len(ticks), 0, 0], np.array(ticks) % 3)
    assert 1 <= stats["mean_channels"] <= 8
    assert learner.model.replay_buffer.stats()["progressive_frames"] >= 33 * stats["clips_progressive"]


def test_cut_clips_show_their_own_frames_and_exact_ones_are_exact(squeezed):
    buffer = squeezed[0].model.replay_buffer
    ticks = stored_ticks(buffer, exact=False)
    stored = buffer.observations[: len(ticks), 0].astype(float)
    own, other = (np.square(stored - [stack(tick + shift) for tick in ticks]).mean(axis=(1, 2, 3)) for shift in (0, 11))
    assert (own == 0).sum() == 32 * squeezed[0].stats()["clips_exact"]
    assert (own.reshape(-1, 32).mean(axis=1) < other.reshape(-1, 32).mean(axis=1)).all()


def test_progressive_codes_of_every_version_survive_a_restart(squeezed, tmp_path):
    buffer = squeezed[0].model.replay_buffer
    buffer.save(tmp_path / "buffer")
    agent = model()
    agent.replay_buffer = loaded = CompressedReplayBuffer.load(tmp_path / "buffer")
    assert len(decoders(loaded)) == len(decoders(buffer)) >= 2
    assert np.array_equal(loaded.next_observations[: buffer.size()], buffer.next_observations[: buffer.size()])
    with listening(model=agent) as learner:
        assert learner._fitter.codec.format.codec in decoders(loaded)
