"""Clips with a deadline, over real sockets and a link whose rate follows a trace."""

import itertools
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from compressed_replay.arrays import Array
from compressed_replay.remote import Learner, Uplink
from compressed_replay.remote.layers import LayerEncoder
from experiments import results

from .link import ShapedLink, Trace
from .streams import Recording, recorded
from .wire import SOURCES, clips_of, exact_bytes, idle_learner

_CLIP_STEPS = 64
_STEPS, _WARM_CLIPS = 100_000, 128
_ROUND_TRIP = 0.02
_WIDE = 1e7


def _traces(first: float, whole: float, exact: float) -> dict[str, Trace]:
    """In terms of the mean rates that a clip's first channel, all its channels and its exact codes need."""
    low, middle = 1.5 * first, first + whole / 2
    return {
        "wide": [(10, 4 * exact)],
        "thin": [(30, low)],
        "stepping": [(6, rate) for rate in (4 * exact, 2 * whole, middle, low, middle, 4 * exact, low, 2 * whole)],
        "outages": [(7, middle), (3, 0)] * 2 + [(10, middle)],
        "too thin": [(10, first / 2)],
    }


class _Player:
    """Replays a recording at a steady pace, as an env would."""

    def __init__(self, recording: Recording, pace: float) -> None:
        self.steps, self._pace = recording.transitions(1 << 40), pace
        self.longest_add = 0.0

    def play(self, link: Uplink, n_clips: int) -> None:
        start = time.monotonic()
        for clip in range(n_clips):
            time.sleep(max(start + clip * _CLIP_STEPS / self._pace - time.monotonic(), 0))
            for _ in range(_CLIP_STEPS):
                transition, before = next(self.steps), time.perf_counter()
                link.add(*transition)
                self.longest_add = max(self.longest_add, time.perf_counter() - before)


def _channel_ends(learner: Learner, recording: Recording) -> Array:
    """For each clip after the warm-up, the bytes up to the end of its first channel and of its last."""
    version = learner._fitter.codec
    assert version is not None
    encoder = LayerEncoder.from_message(learner._server.schema, version.message)
    clips = itertools.islice(clips_of(recording, _STEPS, _CLIP_STEPS), _WARM_CLIPS, None)
    return np.array([encoder.encode(clip)[1] for clip in clips])[:, [0, -1]]


def _n_possible(sizes: Array, trace: Trace, interval: float, deadline: float) -> int:
    """How many first channels arrive on time from a sender that knows the trace and skips those that would not."""
    times = np.cumsum([0, *(seconds for seconds, _ in trace), deadline])
    carried = np.cumsum([0, *(seconds * rate for seconds, rate in trace), deadline * trace[-1][1]])
    count, used = 0, 0.0
    for number, size in enumerate(sizes):
        start, end = np.interp([number * interval, number * interval + deadline - _ROUND_TRIP], times, carried)
        if max(used, start) + size <= end:
            count, used = count + 1, max(used, start) + size
    return count


def _counts(link: Uplink, learner: Learner) -> dict[str, float]:
    sent, stored = link.stats(), learner.stats()
    counts = {name: sent[name] for name in ("clips", "clips_on_time", "clips_late", "bytes_sent")}
    counts |= {name: stored[name] for name in ("clips_exact", "clips_progressive", "codec_bytes")}
    return counts | {"channels": round(stored["mean_channels"] * stored["clips_progressive"])}


def _follow_traces(source: str, deadline: float, pace: float) -> dict[str, Any]:
    recording, rows = recorded(source, _STEPS), {}
    player = _Player(recording, pace)
    exact = exact_bytes(recording, _STEPS // 4, _CLIP_STEPS) / (_STEPS // 4) * pace
    with idle_learner(recording) as learner, ShapedLink(learner.address, [(1, _WIDE)], _ROUND_TRIP / 2) as shaped:
        threading.Thread(target=learner.learn, args=(1 << 40,)).start()
        with Uplink(*recording.spaces, shaped.address, deadline=deadline) as link:
            player.play(link, _WARM_CLIPS)
            for _ in range(2):  # The first fit has seen few frames, and another follows.
                time.sleep(1)
                learner._fitter.wait()
            ends, interval = _channel_ends(learner, recording), _CLIP_STEPS / pace
            needs = [round(rate) for rate in (*ends.mean(axis=0) / interval, exact)]
            for name, trace in _traces(*needs).items():
                before, player.longest_add = _counts(link, learner), 0
                seconds = sum(length for length, _ in trace)
                own, ends = np.split(ends, [round(seconds / interval)])
                shaped.follow(trace)
                player.play(link, len(own))
                time.sleep(deadline)
                shaped.follow([(1, _WIDE)])
                time.sleep(2 * deadline + 1)
                rows[name] = {key: count - before[key] for key, count in _counts(link, learner).items()} | {
                    "mean_rate": round(sum(length * rate for length, rate in trace) / seconds),
                    "possible": _n_possible(own[:, 0], trace, interval, deadline),
                    "longest_add_ms": round(1e3 * player.longest_add, 1),
                }
    return {"needs": needs, "traces": rows}


def deadlines(
    sources: tuple[str, ...] = SOURCES, deadline: float = 0.5, pace: float = 640, out: Path = results.FOLDER
) -> None:
    """How many clips are usable on time under steady, stepping and failing links.

    :param pace: the actor's steps a second.
    """
    jobs = {source: partial(_follow_traces, source, deadline, pace) for source in sources}
    results.measure("deadlines", out, {"deadline": deadline, "pace": pace}, jobs)
