"""Run by ``test_cluster.py``, and only inside a network namespace that has loopback alone."""

import os
import signal
import socket
import sys
from pathlib import Path

import numpy as np

from compressed_replay.remote import Actor, place_actors

from .world import ACTOR_STRIDE, learn_until, listening, model, stored_ticks


def main(folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    import ray

    def make_actor(index):
        (folder / f"{os.getpid()}.pid").touch()
        return Actor(model(len(list(folder.glob("*.pid")))), address, clip_steps=50)

    def has_sent(number):
        return (np.asarray(buffer.rewards[: buffer.size()]) // ACTOR_STRIDE == number).any()

    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    with listening() as learner:
        address, buffer = learner.address, learner.model.replay_buffer
        results = place_actors(make_actor, 1)
        learn_until(learner, lambda: has_sent(1))
        os.kill(int(next(folder.glob("*.pid")).stem), signal.SIGKILL)
        learn_until(learner, lambda: has_sent(2))
    assert ray.get(results, timeout=60)[0]["steps"] >= 50
    stored_ticks(buffer)
    ray.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
