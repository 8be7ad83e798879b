"""Level 0: an exact codebook of tiles. ``docs/architecture.md`` describes the method."""
