"""Log the buffer's statistics beside SB3's own."""

from stable_baselines3.common.callbacks import BaseCallback

from ..checks import whole_number
from .buffer import CompressedReplayBuffer


class BufferStatsCallback(BaseCallback):
    """Records ``buffer.stats()`` under ``replay/``, so that it appears with SB3's next log lines.

    :param every: the number of steps of the vector env between two readings.
    """

    def __init__(self, every: int = 1000) -> None:
        super().__init__()
        self.every = whole_number("every", every)

    def _on_step(self) -> bool:
        if self.n_calls == 1 or self.n_calls % self.every == 0:
            self._record()
        return True

    def _on_training_end(self) -> None:
        self._record()

    def _record(self) -> None:
        buffer = getattr(self.model, "replay_buffer", None)
        if not isinstance(buffer, CompressedReplayBuffer):
            raise TypeError("BufferStatsCallback needs a model built with replay_buffer_class=CompressedReplayBuffer.")
        stats = buffer.stats()
        stats.update({f"frames_at_level_{level}": count for level, count in enumerate(stats.pop("frames_by_level"))})
        for name, value in stats.items():
            self.logger.record(f"replay/{name}", value)
