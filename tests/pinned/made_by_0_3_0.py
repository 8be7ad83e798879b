"""How the pinned files were made. It runs only in a checkout of the commit that wrote each format.

``format_1.b64`` is from 17151ef: ``write_format_1``, then xz and base64.
``format_2.b64`` is from fd6b444: ``write_format_2``, then tar, xz and base64. Its models are a few hundred numbers,
fitted to the made-up frames of ``steps.py``, and its progressive codec is written out by hand.
"""

import pickle

import numpy as np
from compressed_replay.store.cutter import Cutter
from compressed_replay.store.segment import Format
from gymnasium import spaces

from compressed_replay import CompressedReplayBuffer, PrioritizedReplayBuffer, ProgressiveCodec, StreamMemory
from compressed_replay.codecs.chunks import Chunks
from compressed_replay.codecs.sparse import Sparse
from compressed_replay.remote.intake import Intake
from compressed_replay.remote.layers import ReceivedClip

from ..streams import ACTIONS, fill
from ..test_progressive_format import state
from .steps import FORMAT_1_SPACE, IMAGE, MIXED_SPACE, VECTOR, stack, transitions

TINY = {"force": True, "levels": 1, "words": 4, "patch": 2}


def write_format_1(path):
    buffer = CompressedReplayBuffer(60, FORMAT_1_SPACE, ACTIONS, "cpu", max_error={"lossy": 9}, aqm=TINY)
    fill(transitions(FORMAT_1_SPACE, 0, 1), buffer)
    buffer._store.fields[0].retire(Chunks(256, differenced=True))
    fill(transitions(FORMAT_1_SPACE, 1, 50), buffer)
    buffer.flush()
    ladder = buffer._store.ladders[0]
    ladder._compressor = ladder.format = ladder.layout = None
    buffer.save(path)


def write_format_2(folder):
    mixed = CompressedReplayBuffer(
        120, MIXED_SPACE, ACTIONS, "cpu", 2, n_steps=3, gamma=0.5, max_error={"lossy": 9}, aqm=TINY
    )
    fill(transitions(MIXED_SPACE, 0, 1, 2), mixed)
    mixed._store.fields[0].retire(Chunks(256, differenced=True))
    mixed._store.fields[2].retire(Sparse(8, 4))
    fill(transitions(MIXED_SPACE, 1, 100, 2), mixed)
    mixed.flush()
    mixed.save(folder / "mixed")
    mixed.note = "mine"
    (folder / "mixed.pkl").write_bytes(pickle.dumps(mixed))

    prioritized = PrioritizedReplayBuffer(40, VECTOR, ACTIONS, "cpu", 2, alpha=1, epsilon=0)
    fill(transitions(VECTOR, 0, 7, 2), prioritized)
    prioritized.reset()
    fill(transitions(VECTOR, 0, 33, 2), prioritized)
    prioritized.update_priorities([14 + 2 * 20, 14 + 2 * 32 + 1], [3, 5])
    prioritized.save(folder / "prioritized")

    listed = CompressedReplayBuffer(90, VECTOR, ACTIONS, "cpu", 3, eviction="reservoir", max_bytes="1MB")
    fill(transitions(VECTOR, 0, 100, 3), listed)
    listed.save(folder / "listed")
    np.save(folder / "listed.npy", listed.observations[:])

    blank = CompressedReplayBuffer(10, VECTOR, ACTIONS, "cpu")
    blank.full = True
    fill(transitions(VECTOR, 1, 4), blank)
    blank.save(folder / "blank")

    keyed = spaces.Dict([(("arm", 0), VECTOR), (7, IMAGE)])
    odd_keys = CompressedReplayBuffer(10, keyed, ACTIONS, "cpu", max_error={7: 9}, aqm=TINY)
    fill(transitions(keyed, 0, 5), odd_keys)
    odd_keys.save(folder / "odd_keys")

    memory = StreamMemory((16, 16), max_mse=0.05, aqm=TINY | {"freeze": False}, capacity=50)
    memory.add([stack(step)[0] for step in range(70)], np.arange(70))
    memory.flush()
    memory.save(folder / "memory")
    np.savez(folder / "memory.npz", images=memory[:][0], next_labels=memory.sample(8)[1])

    received, codec = CompressedReplayBuffer(100, IMAGE, ACTIONS, "cpu"), ProgressiveCodec.from_state(state(16, 16))
    intake, cutter, signature = Intake(received), Cutter(received._store.schema, 1, 10), received._signature
    for step, (obs, next_obs, *rest) in enumerate(transitions(IMAGE, 0, 20)):
        for clip in cutter.add(signature.pairs(obs, next_obs), signature.columns(*rest)):
            if step < 10:
                intake.add_exact(clip, "an actor", 4)
            else:
                data, format_ = codec.encode(clip.images()[:, 0]), Format(clip.layouts[0], codec.decoder)
                intake.add_progressive(ReceivedClip(clip.records, format_, data, len(clip.frames[0]), 3))
    received.save(folder / "received")
    np.save(folder / "received.npy", received.next_observations[:20])
