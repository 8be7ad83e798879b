"""What a store reports about itself; ``docs/usage.md`` explains the keys."""

from typing import Any

from ..codecs.pnc.decoder import ProgressiveDecoder
from .store import Store

SIZE_NAMES = ("codes", "codebook", "hash_table", "dictionaries", "indices", "metadata", "open_groups", "spare", "model")


def stats_of(store: Store, plain_bytes: int) -> dict[str, Any]:
    """:param plain_bytes: what a transition takes uncompressed."""
    sizes, (shelf, block, _) = store.sizes(), store.contents
    frames_by_level = [block.n_frames if block else 0] + [0] * store.settings.aqm.levels * bool(store.ladders)
    progressive = {each: n for each, n in shelf.live_frames.items() if isinstance(each.decoder, ProgressiveDecoder)}
    for segment in shelf.segments:
        for format_, track in zip(segment.formats, segment.tracks, strict=True):
            if format_ in progressive:
                continue
            for level, count in enumerate(format_.decoder.frames_by_level(track)[: len(frames_by_level)]):
                frames_by_level[level] += count
    stats = {
        "transitions": store.n_transitions,
        "nbytes": sizes.total(),
        "stock_nbytes": store.n_transitions * plain_bytes,
        "ratio": store.n_transitions * plain_bytes / sizes.total(),
        "frames_by_level": frames_by_level,
        **({"progressive_frames": sum(progressive.values())} if progressive else {}),
        **{f"{name}_bytes": sizes[name] for name in (*SIZE_NAMES, *store.outside_sizes())},
    }
    for trainer in [ladder.trainer for ladder in store.ladders if ladder.trainer][:1]:
        squared_unit, drift = trainer.geometry.unit**2, trainer.drift()
        stats.update(
            aqm_updates=trainer.n_updates,
            aqm_slowdown=trainer.slowdown,
            aqm_streaming_error=trainer.streaming_error * squared_unit,
            aqm_frozen_levels=sum(trainer.frozen),
        )
        if drift is not None:
            stats["aqm_drift"] = drift * squared_unit
    return stats
