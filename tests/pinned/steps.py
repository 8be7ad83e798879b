"""The made-up transitions that the pinned files hold."""

import numpy as np
from gymnasium import spaces

IMAGE = spaces.Box(0, 255, (2, 16, 16), np.uint8)
VECTOR = spaces.Box(0, 99, (2,))
FORMAT_1_SPACE = spaces.Dict(chunks=IMAGE, lossy=IMAGE, tiles=IMAGE, vector=VECTOR)
MIXED_SPACE = spaces.Dict(chunks=IMAGE, lossy=IMAGE, sparse=VECTOR, tiles=IMAGE, vector=VECTOR)


def stack(step):
    rows, columns = np.indices((16, 16))
    frames = [np.where(abs(rows - at % 13) + abs(columns - at % 7) < 3, 200, rows * 4) for at in (step, step + 1)]
    return np.uint8(frames)


def observe(space, steps):
    if isinstance(space, spaces.Dict):
        return {key: observe(entry, steps) for key, entry in space.items()}
    if space == IMAGE:
        return np.stack([stack(step) for step in steps])
    return np.float32([[step, 1] for step in steps])


def transitions(space, first, last, n_envs=1):
    """Each env is a thousand steps ahead of the one before."""
    for step in range(first, last):
        steps = step + 1000 * np.arange(n_envs)
        yield observe(space, steps), observe(space, steps + 1), steps % 3, steps % 10 == 0, steps == 20, [{}] * n_envs


def format_3_steps(first, last):
    """Arguments of ``Replay.add``. The second stream sits out every third step."""
    rows, columns, channels = np.indices((16, 20, 3))
    for step in range(first, last):
        streams = np.arange(1 if step % 3 == 2 else 2)
        moved = columns + 2 * step + 7 * streams[:, None, None, None]
        colour = moved**2 // 9 + rows * moved % 7 + rows * channels + (rows == step) * step * channels
        fields = {
            "colour": np.uint8(colour),
            "depth": np.uint16(colour[..., 2] * 131),
            "planes": np.uint8(colour).transpose(0, 3, 1, 2),
            "tiles": np.stack([stack(step + stream) for stream in streams]),
            "reward": np.float32(streams + step),
        }
        yield fields, streams + step == 4, streams


def lossy_steps(start, stop):
    rows, columns, channels = np.indices((16, 18, 3))
    for step in range(start, stop):
        ramp = (9 * rows + columns * step // 4 + 61 * channels**2).astype(np.uint8)
        yield {
            "ramp": ramp[None],
            "noise": ((rows * 37 + columns * 101 + step) ** 2 % 251).astype(np.uint8)[None, ..., 0],
        }
