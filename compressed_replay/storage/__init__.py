"""The store of segments: frame sharing, eviction and files. It knows nothing of SB3."""
