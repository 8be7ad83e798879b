"""Place actors on a Ray cluster, and restart those that die. Needs the ``ray`` extra."""

from collections.abc import Callable
from typing import Any

import torch

from ..checks import whole_number
from .actor import Actor


def _play(make_actor: Callable[[int], Actor], index: int, steps: int | None) -> dict[str, float]:
    torch.set_num_threads(1)
    return make_actor(index).run(steps)


def place_actors(make_actor: Callable[[int], Actor], count: int, steps: int | None = None, **options: Any) -> list[Any]:
    """Spread actors over the cluster. Return a reference to each one's result, for ``ray.get``.

    An actor whose process or node dies starts anew. One that raises does not, and ``ray.get`` raises.

    :param make_actor: builds an actor, on its node, from an index below ``count``.
    :param steps: as for ``Actor.run``.
    :param options: Ray's for each task, such as ``num_cpus`` (1).
    """
    try:
        import ray
    except ImportError as error:
        raise ImportError("Placing actors needs the ray extra: pip install ray") from error
    if not ray.is_initialized():  # Ray would start a cluster by itself, open to the network.
        raise RuntimeError("Call ray.init() first. docs/remote.md says how to keep a cluster private.")
    defaults = {"num_cpus": 1, "max_retries": -1, "scheduling_strategy": "SPREAD"}
    task = ray.remote(_play).options(**defaults | options)
    return [task.remote(make_actor, index, steps) for index in range(whole_number("count", count, most=4096))]
