"""A learner, and two actors in processes of their own that play Pong for it.

On other machines, give both ends the learner's address and their credentials: see docs/remote.md.
"""

import multiprocessing

import tyro
from stable_baselines3 import DQN

from compressed_replay import CompressedReplayBuffer
from compressed_replay.atari import make_vec_env
from compressed_replay.remote import Actor, Learner


def make_model(seed: int) -> DQN:
    env = make_vec_env("Pong", seed=seed)
    return DQN("CnnPolicy", env, replay_buffer_class=CompressedReplayBuffer, learning_starts=500, seed=seed)


def act(address: str, seed: int) -> None:
    print(Actor(make_model(seed), address).run())


def main(steps: int = 5000) -> None:
    with Learner(make_model(0), "127.0.0.1:0") as learner:
        context = multiprocessing.get_context("spawn")
        actors = [context.Process(target=act, args=(learner.address, seed), daemon=True) for seed in (1, 2)]
        for actor in actors:
            actor.start()
        learner.learn(steps)
    for actor in actors:
        actor.join(10)  # One that had not joined yet would wait for a learner to come back.
    print(learner.stats())


if __name__ == "__main__":
    tyro.cli(main)
