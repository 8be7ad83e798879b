"""DQN as a plain PyTorch loop on gymnasium's vector envs. Only the buffer comes from a library."""

import copy
from typing import Any

import gymnasium
import numpy as np
import torch
import tyro
from gymnasium import wrappers
from torch import nn

from compressed_replay import Replay
from compressed_replay.atari import make_env

GAMMA, TARGET_EVERY = 0.99, 1000


def make_envs(game: str, n_envs: int, time_limit: int) -> gymnasium.vector.VectorEnv[Any, Any, Any]:
    def make() -> gymnasium.Env[Any, Any]:
        env = wrappers.TimeLimit(wrappers.AtariPreprocessing(make_env(game)), time_limit)
        return wrappers.FrameStackObservation(wrappers.RecordEpisodeStatistics(env), 4)

    return gymnasium.vector.SyncVectorEnv([make] * n_envs)


def make_network(n_actions: int) -> nn.Module:
    layers: list[nn.Module] = []
    for n_in, n_out, side, stride in [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]:
        layers += nn.Conv2d(n_in, n_out, side, stride), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 7 * 7, 512), nn.ReLU(), nn.Linear(512, n_actions))


def main(
    game: str = "Pong", steps: int = 1_000_000, n_envs: int = 4, time_limit: int = 27_000, seed: int = 0
) -> Replay:
    rng, device = np.random.default_rng(seed), "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(seed)
    envs = make_envs(game, n_envs, time_limit)
    action_space: Any = envs.single_action_space
    replay = Replay(1_000_000, n_envs, device=device, seed=seed)
    network = make_network(int(action_space.n)).to(device)
    target, optimizer = copy.deepcopy(network), torch.optim.Adam(network.parameters(), lr=1e-4)

    obs, _ = envs.reset(seed=seed)
    playing = np.ones(n_envs, bool)
    for step in range(0, steps, n_envs):
        with torch.no_grad():
            greedy = network(torch.as_tensor(obs, device=device) / 255).argmax(1).cpu().numpy()
        explores = rng.random(n_envs) < np.interp(step, (0, steps / 10), (1, 0.01))
        actions = np.where(explores, rng.integers(action_space.n, size=n_envs), greedy)
        next_obs, rewards, terminated, truncated, info = envs.step(actions)

        fields = {"obs": obs, "next_obs": next_obs, "action": actions, "terminated": terminated}
        fields["reward"], ends = np.sign(rewards).astype(np.float32), terminated | truncated
        replay.add({name: values[playing] for name, values in fields.items()}, ends[playing], streams=playing)
        # An env spends the step after its episode's end on a reset, which is no transition.
        obs, playing = next_obs, ~ends
        for env in np.flatnonzero(ends):
            print(f"step {step:,}: return {info['episode']['r'][env]:g}, {replay.nbytes / 1e6:.1f} MB")

        if step >= steps // 20:
            batch = replay.sample(32)
            with torch.no_grad():  # A time limit is not the end of the game, so only `terminated` stops the return.
                best = target(batch["next_obs"] / 255).amax(1) * ~batch["terminated"]
            values = network(batch["obs"] / 255).gather(1, batch["action"][:, None])[:, 0]
            optimizer.zero_grad()
            nn.functional.smooth_l1_loss(values, batch["reward"] + GAMMA * best).backward()
            optimizer.step()
        if step % TARGET_EVERY < n_envs:
            target.load_state_dict(network.state_dict())
    envs.close()
    print(replay.stats())
    return replay


if __name__ == "__main__":
    tyro.cli(main)
