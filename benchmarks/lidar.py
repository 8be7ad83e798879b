"""KITTI's LiDAR scans under the AQM paper's criterion: the symmetric nearest-neighbour RMSE of two point clouds."""

import itertools
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from compressed_replay import StreamMemory
from compressed_replay.arrays import Array
from experiments import results

from . import timing

_LASERS, _AZIMUTHS = 64, 512
_ELEVATIONS = np.radians(np.linspace(2, -24.8, _LASERS))[:, None]  # The nominal ones of a Velodyne HDL-64E.
_ANGLES = np.linspace(0, 2 * np.pi, _AZIMUTHS, endpoint=False)
_ROWS_AROUND, _COLUMNS_AROUND = 2, 3


def lidar(data: Path, limit: float = 0.188, out: Path = results.FOLDER) -> None:
    """Compression of range images, with each decoder and with rounding alone.

    Args:
        data: A folder with KITTI's Velodyne scans, as .bin or binary .pcd files, at any depth. The published run has
            those of https://github.com/udacity/SFND_3D_Object_Tracking and SFND_Lidar_Obstacle_Detection.
        limit: In metres.
    """
    timing.prepare()
    paths = sorted(path for path in data.rglob("*") if path.suffix in (".bin", ".pcd"))
    if not paths:
        raise SystemExit(f"{data} holds no .bin or .pcd files.")
    scans = np.stack([_ranges(path) for path in paths])
    variants: dict[str, Any] = {
        "conv": {"force": True},
        "table": {"force": True, "decoder": "table"},
        "rounding": {"levels": 0},
    }
    jobs = {name: partial(_stored, scans, limit, aqm) for name, aqm in variants.items()}
    results.measure("lidar", out, {"scans": len(scans), "scan_bytes": scans[0].nbytes, "limit": limit}, jobs)


def _ranges(path: Path) -> Array:
    """Metres by laser and azimuth. Points come laser by laser, and a cell without one lies between its neighbours."""
    data = path.read_bytes()
    if path.suffix == ".pcd":
        header, data = data.split(b"DATA binary\n", 1)
        data = data[: 16 * int(header.split(b"POINTS")[1])]
    points = np.frombuffer(data, np.float32).reshape(-1, 4)[:, :3]
    angles, ranges = np.arctan2(points[:, 1], points[:, 0]) % (2 * np.pi), np.linalg.norm(points, axis=1)
    lasers = np.minimum(np.cumsum(np.diff(angles, prepend=0) < -np.pi), _LASERS - 1)
    grid = np.zeros((_LASERS, _AZIMUTHS), np.float32)
    grid[lasers, np.minimum(angles / (2 * np.pi) * _AZIMUTHS, _AZIMUTHS - 1).astype(int)] = ranges
    for row in grid[: lasers[-1] + 1]:
        row[:] = np.interp(_ANGLES, _ANGLES[row > 0], row[row > 0], period=2 * np.pi)
    return grid


def _points(ranges: Array) -> Array:
    flat = np.cos(_ELEVATIONS)
    directions = np.broadcast_arrays(flat * np.cos(_ANGLES), flat * np.sin(_ANGLES), np.sin(_ELEVATIONS))
    return ranges * np.array(directions, np.float32)


def nearby_rmse(originals: Array, others: Array) -> Array:
    """The criterion, with each point's neighbour sought only in nearby cells. So it is never under the true one."""
    found = []
    for first, second in zip(map(_points, originals), map(_points, others), strict=True):
        total = 0.0
        for ours, theirs in ((first, second), (second, first)):
            padded = np.pad(theirs, [(0, 0), (_ROWS_AROUND,) * 2, (_COLUMNS_AROUND,) * 2], "edge")
            least = np.full((_LASERS, _AZIMUTHS), np.inf, np.float32)
            for row, column in itertools.product(range(2 * _ROWS_AROUND + 1), range(2 * _COLUMNS_AROUND + 1)):
                gaps = ours - padded[:, row : row + _LASERS, column : column + _AZIMUTHS]
                np.minimum(least, np.einsum("ijk,ijk->jk", gaps, gaps), out=least)
            total += float(least.mean())
        found.append(np.sqrt(total / 2))
    return np.array(found)


def _true_rmse(original: Array, other: Array) -> float:
    from scipy.spatial import KDTree

    first, second = (_points(each).reshape(3, -1).T for each in (original, other))
    return float(np.sqrt(np.mean(np.square([KDTree(first).query(second)[0], KDTree(second).query(first)[0]]))))


def _stored(scans: Array, limit: float, aqm: dict[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = {"distortion": f"{__name__}:nearby_rmse", "max_distortion": limit, "aqm": aqm}
    memory = StreamMemory(scans.shape[1:], np.float32, device="cpu", **options)
    memory.add(scans, np.zeros(len(scans), int))
    memory.flush()
    errors, stats = list(map(_true_rmse, scans, memory[:][0], strict=True)), memory.stats()
    return {
        **{name: stats[name] for name in ("nbytes", "model_bytes", "frames_by_level")},
        "rounded_frames": stats.get("rounded_frames", 0),
        "mean_rmse": float(np.mean(errors)),
        "largest_rmse": max(errors),
    }
