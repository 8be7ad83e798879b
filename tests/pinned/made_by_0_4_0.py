"""How ``format_3.b64`` and ``format_4.b64`` were made: ``write``, then xz and base64.

The first is from before a save kept the open segments.
"""

from compressed_replay import Replay
from compressed_replay.codecs.blocks.codec import Blocks

from .steps import format_3_steps, lossy_steps


def write(path):
    replay = Replay(100, 2, alpha=1, epsilon=0, seed=5)
    for number, (step, ends, streams) in enumerate(format_3_steps(0, 8)):
        ids = replay.add(step, ends, streams)
        if number == 0:
            for chooser in replay._manager.appender.choosers[:3]:
                chooser.retire(Blocks(chooser.layout, decorrelated=chooser.layout.dtype.itemsize == 1))
            replay.flush()
    replay.update(ids[:1], priority=[9], reward=[-1])
    replay.save(path)


def write_lossy(path):
    """``format_4_lossy.b64``. Its first field is at a neural level, and its second, of noise, is rounded."""
    replay = Replay(60, max_error=9, aqm={"decoder": "conv", "force": True})
    for step in lossy_steps(0, 40):
        replay.add(step)
    replay._manager.recoders[1].teacher.give_up()
    replay.flush()
    replay.save(path)
