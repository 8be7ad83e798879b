"""AtariARI probes: how much game state a linear classifier can read from frames, before and after compression."""

from probes.baselines import DOWNSCALE, JPEG
from probes.cache import Cache
from probes.encoders import Encoder, dqn_encoder, random_cnn
from probes.features import Pixels
from probes.labels import GAMES, PAPER_GAMES, LabelWrapper
from probes.linear import Schedule
from probes.recording import Recording, record
from probes.settings import Setting
from probes.streaming import buffer_setting
from probes.study import Study

__all__ = [
    "DOWNSCALE",
    "GAMES",
    "JPEG",
    "PAPER_GAMES",
    "Cache",
    "Encoder",
    "LabelWrapper",
    "Pixels",
    "Recording",
    "Schedule",
    "Setting",
    "Study",
    "buffer_setting",
    "dqn_encoder",
    "random_cnn",
    "record",
]
