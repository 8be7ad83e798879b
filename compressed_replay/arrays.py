"""The types that the whole package speaks in."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
