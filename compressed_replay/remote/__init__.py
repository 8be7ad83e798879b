"""Actors that send their transitions to a learner over a link that may be thin. See ``docs/remote.md``."""

from .actor import Actor
from .client import TurnedAwayError
from .cluster import place_actors
from .credentials import make_credentials
from .learner import Learner
from .uplink import Uplink

__all__ = ["Actor", "Learner", "TurnedAwayError", "Uplink", "make_credentials", "place_actors"]
