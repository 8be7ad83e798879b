"""The buffer beside SB3's on inputs, shapes and interfaces that it was not tuned on."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from compressed_replay import CompressedReplayBuffer
from experiments import results, rivals

from . import timing
from .streams import Recording, recorded

# The usual 57, of Bellemare et al. (2013) and Wang et al. (2016).
STANDARD_GAMES = (  # noqa: SIM905
    "Alien Amidar Assault Asterix Asteroids Atlantis BankHeist BattleZone BeamRider Berzerk Bowling Boxing Breakout "
    "Centipede ChopperCommand CrazyClimber Defender DemonAttack DoubleDunk Enduro FishingDerby Freeway Frostbite "
    "Gopher Gravitar Hero IceHockey Jamesbond Kangaroo Krull KungFuMaster MontezumaRevenge MsPacman NameThisGame "
    "Phoenix Pitfall Pong PrivateEye Qbert Riverraid RoadRunner Robotank Seaquest Skiing Solaris SpaceInvaders "
    "StarGunner Surround Tennis TimePilot Tutankham UpNDown Venture VideoPinball WizardOfWor YarsRevenge Zaxxon"
).split()
GAME_STEPS = 20_000
INPUT_STEPS = {
    **dict.fromkeys(("Pong-rgb", "MsPacman-rgb", "CarRacing", "MiniGrid"), 20_000),
    "HalfCheetah-pixels": 1500,
    **dict.fromkeys(("MsPacman-noisy", "Pong-static"), 20_000),
    **dict.fromkeys(("CartPole", "LunarLander", "HalfCheetah", "Humanoid", "MiniGrid-symbols", "MsPacman-ram"), 50_000),
}
_STOCK_BYTES = 1 << 30  # Far more than the processor's caches. Its times do not depend on its size beyond that.
_CHUNK_FRAMES = 8

Stream = Iterator[tuple[Any, ...]]


def wide(only: str = "", game: str = "MsPacman", steps: int = 100_000, out: Path = results.FOLDER) -> None:
    """Memory, add and sample beside SB3's: 57 games, other inputs, and one game through each shape and interface.

    Args:
        only: Measure just the cases whose names contain this, such as game/, input/ or use/.
    """
    timing.prepare()
    one = partial(_compare, game, steps)
    jobs: dict[str, Callable[[], Any]] = {
        **{f"game/{name}": partial(_compare, f"{name}-sticky", GAME_STEPS) for name in STANDARD_GAMES},
        **{f"input/{source}": partial(_compare, source, count) for source, count in INPUT_STEPS.items()},
        "use/one env": partial(one, batches=(32, 256, 1024)),
        **{f"use/{count} envs": partial(one, n_envs=count) for count in (4, 16, 64)},
        "use/a buffer of 10,000": partial(one, size=10_000),
        "use/5-step returns": partial(one, n_steps=5),
        "use/a `Dict` with a vector": partial(one, arrange=_with_vector),
        "use/arrays in C order": partial(one, arrange=_in_c_order),
        "use/a budget of 3 MB": partial(one, options={"max_bytes": "3MB"}),
        "use/a budget of 3 MB, balanced": partial(one, options={"max_bytes": "3MB", "eviction": "balanced"}),
    }
    settings = {"game": game, "steps": steps, "game_steps": GAME_STEPS}
    results.measure("wide", out, settings, {key: job for key, job in jobs.items() if only in key})


def _in_c_order(stream: Stream) -> Stream:
    return ((obs.copy(), next_obs.copy(), *rest) for obs, next_obs, *rest in stream)


def _with_vector(stream: Stream) -> Stream:
    rng = np.random.default_rng(0)
    following = rng.random((1, 8), np.float32)
    for obs, next_obs, *rest in stream:
        vector, following = following, rng.random((1, 8), np.float32)
        yield {"image": obs, "vector": vector}, {"image": next_obs, "vector": following}, *rest


def _compare(
    source: str,
    steps: int,
    size: int | None = None,
    batches: tuple[int, ...] = (32, 256),
    arrange: Callable[[Stream], Stream] = iter,
    options: dict[str, Any] | None = None,
    **both: Any,
) -> dict[str, Any]:
    """:param options: for our buffer, and ``both`` for SB3's too."""
    recording, n_envs = recorded(source, steps), both.get("n_envs", 1)
    observations: Any = recording.spaces[0]
    if arrange is _with_vector:
        observations = spaces.Dict(image=observations, vector=spaces.Box(0, 1, (8,)))
    stock_size = min(size or steps, _STOCK_BYTES // (2 * recording.depth * recording.frames[0].nbytes))

    def fill(buffer: Any, count: int) -> tuple[Any, Stream, int]:
        return buffer, arrange(recording.transitions(count // n_envs, n_envs)), count // n_envs

    build = partial(
        CompressedReplayBuffer, size or steps, observations, recording.spaces[1], "cpu", **both, **options or {}
    )
    warm = build()
    timing.time_adds(*fill(warm, 1500)[:2])
    warm.sample(1)
    buffers: dict[str, Any] = {
        "ours": build(),
        "stock": rivals.stock(stock_size, observations, recording.spaces[1], **both),
    }
    adds = timing.adds_in_turns({"ours": fill(buffers["ours"], steps), "stock": fill(buffers["stock"], stock_size)})

    def timed(call: Callable[[Any], Any], count: int) -> dict[str, float]:
        return timing.in_turns({name: partial(call, buffer) for name, buffer in buffers.items()}, 7, 1024 // count)

    def view(buffer: Any) -> Any:
        return buffer.observations[np.random.randint(buffer.size(), size=256), 0]

    stats = buffers["ours"].stats()
    return {
        **{name: stats[name] for name in ("transitions", "nbytes", "stock_nbytes")},
        "zstd_nbytes": _zstd_bytes(recording, stats),
        "add_us": {name: round(float(np.mean(times)) * 1e6, 2) for name, times in adds.items()},
        "longest_add_ms": round(max(adds["ours"]) * 1e3, 1),
        "sample_us": {str(count): timed(partial(_sample, count), count) for count in batches},
        "view_us": None if arrange is _with_vector else timed(view, 256),
    }


def _sample(count: int, buffer: Any) -> Any:
    return buffer.sample(count)


def _zstd_bytes(recording: Recording, stats: dict[str, Any]) -> int:
    """For as many transitions as are kept: frames under zstd, and SB3's arrays of actions, rewards and ends."""
    frames, count = recording.frames, stats["transitions"]
    columns = stats["stock_nbytes"] - 2 * recording.depth * frames[0].nbytes * count
    return rivals.zstd_bytes(frames, _CHUNK_FRAMES) * count // len(recording.dones) + columns
