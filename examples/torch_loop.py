"""DQN as a plain PyTorch loop on gymnasium's vector envs. Only the buffer comes from a library."""

import copy
from typing import Any

import gymnasium
import numpy as np
import torch
import tyro
from gymnasium import wrappers
from torch import nn

from compressed_replay import CompressedReplayBuffer
from compressed_replay.atari import make_env

GAMMA, TARGET_EVERY = 0.99, 1000


def make_envs(game: str, n_envs: int, time_limit: int) -> gymnasium.vector.VectorEnv[Any, Any, Any]:
    def make() -> gymnasium.Env[Any, Any]:
        env = wrappers.TimeLimit(wrappers.AtariPreprocessing(make_env(game)), time_limit)
        return wrappers.FrameStackObservation(wrappers.RecordEpisodeStatistics(env), 4)

    # By default an env resets in a step of its own, which is no transition and must not be stored. The
    # buffer takes a step of every env at once, so have them reset within the step that ends an episode.
    return gymnasium.vector.SyncVectorEnv([make] * n_envs, autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP)


def make_network(n_actions: int) -> nn.Module:
    layers: list[nn.Module] = []
    for n_in, n_out, side, stride in [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]:
        layers += nn.Conv2d(n_in, n_out, side, stride), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, n_actions))


def main(
    game: str = "Pong", steps: int = 1_000_000, n_envs: int = 4, time_limit: int = 27_000, seed: int = 0
) -> CompressedReplayBuffer:
    np.random.seed(seed)  # The buffer samples with numpy's global generator.
    torch.manual_seed(seed)
    envs = make_envs(game, n_envs, time_limit)
    observation_space: Any = envs.single_observation_space
    action_space: Any = envs.single_action_space
    buffer = CompressedReplayBuffer(1_000_000, observation_space, action_space, n_envs=n_envs)
    network = make_network(int(action_space.n)).to(buffer.device)
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), lr=1e-4)

    obs, _ = envs.reset(seed=seed)
    for step in range(0, steps, n_envs):
        with torch.no_grad():
            greedy = network(torch.as_tensor(obs, device=buffer.device) / 255).argmax(1).cpu().numpy()
        explores = np.random.random(n_envs) < np.interp(step, (0, steps / 10), (1, 0.01))
        actions = np.where(explores, np.random.randint(action_space.n, size=n_envs), greedy)
        following, rewards, terminated, truncated, info = envs.step(actions)

        # Where an episode ended, `following` already starts the next one.
        next_obs, ended = following.copy(), terminated | truncated
        for env in np.flatnonzero(ended):
            next_obs[env] = info["final_obs"][env]
            print(f"step {step:,}: return {info['final_info']['episode']['r'][env]:g}, {buffer.nbytes / 1e6:.1f} MB")
        # A time limit is not the end of the game: marked so, it is sampled with a `done` of 0.
        infos = [{"TimeLimit.truncated": cut} for cut in truncated & ~terminated]
        buffer.add(obs, next_obs, actions, np.sign(rewards), ended, infos)
        obs = following

        if step >= steps // 20:
            batch: Any = buffer.sample(32)
            with torch.no_grad():
                best = target(batch.next_observations / 255).amax(1, keepdim=True)
            values = network(batch.observations / 255).gather(1, batch.actions)
            optimizer.zero_grad()
            nn.functional.smooth_l1_loss(values, batch.rewards + GAMMA * (1 - batch.dones) * best).backward()
            optimizer.step()
        if step % TARGET_EVERY < n_envs:
            target.load_state_dict(network.state_dict())
    envs.close()
    print(buffer.stats())
    return buffer


if __name__ == "__main__":
    tyro.cli(main)
