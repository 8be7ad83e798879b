"""What transitions and weights cost on the wire."""

from collections.abc import Iterator

from compressed_replay.remote.exact import ExactEncoder
from compressed_replay.signature import Signature
from compressed_replay.store.clip import Clip
from compressed_replay.store.cutter import Cutter

from .streams import Recording


def clips_of(recording: Recording, n_steps: int, clip_steps: int) -> Iterator[Clip]:
    signature = Signature(*recording.spaces, 1)
    cutter = Cutter(signature.schema, 1, clip_steps)
    for obs, next_obs, *rest in recording.transitions(n_steps):
        yield from cutter.add(signature.pairs(obs, next_obs), signature.columns(*rest))  # type: ignore[arg-type]
    yield from cutter.cut()


def exact_bytes(recording: Recording, n_steps: int, clip_steps: int) -> int:
    """Of a new connection's exact clips: frames, codebook, actions, rewards and dones."""
    encoder = ExactEncoder(Signature(*recording.spaces, 1).schema)
    return sum(len(encoder.encode(clip)) for clip in clips_of(recording, n_steps, clip_steps))
