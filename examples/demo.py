"""Train DQN on a real game for about a minute, and compare the buffer's memory with SB3's."""

import tyro
from stable_baselines3 import DQN

from compressed_replay import CompressedReplayBuffer
from compressed_replay.atari import make_vec_env


def main(game: str = "Pong", steps: int = 15_000) -> None:
    print("The first run also compiles the buffer's kernels, which takes some seconds.")
    model = DQN(
        "CnnPolicy",
        make_vec_env(game),
        buffer_size=1_000_000,
        learning_starts=steps // 3,
        replay_buffer_class=CompressedReplayBuffer,
    )
    model.learn(steps, progress_bar=True)
    assert isinstance(model.replay_buffer, CompressedReplayBuffer)
    stats = model.replay_buffer.stats()
    print(f"{stats['transitions']:,} transitions of {game}, every pixel exact:")
    print(f"  SB3's ReplayBuffer     {stats['stock_nbytes'] / 1e6:9.2f} MB")
    print(f"  CompressedReplayBuffer {stats['nbytes'] / 1e6:9.2f} MB, {stats['ratio']:,.0f} times less")


if __name__ == "__main__":
    tyro.cli(main)
