"""Data sets: recorded from gymnasium, or converted from and to other formats. ``docs/datasets.md`` is the manual."""
