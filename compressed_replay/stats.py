"""What a replay reports about itself; ``docs/usage.md`` explains the keys."""

from collections import Counter
from typing import Any

from .policy.manager import Manager

SIZE_NAMES = ("codes", "codebook", "hash_table", "dictionaries", "indices", "metadata", "open_groups", "spare", "model")


def stats_of(manager: Manager | None, n_levels: int, prioritized: bool) -> dict[str, Any]:
    """:param manager: None before the fields are known."""
    sizes, count, step_bytes = Counter[str](), 0, 0
    frames_by_level, without_level = [0], Counter[str]()
    if manager:
        (pages, block, _), sizes, count = manager.store.contents, manager.budget.sizes(), len(manager.store)
        step_bytes = sum(field.nbytes for field in manager.store.schema.fields.values())
        frames_by_level = [sum(field.n_frames for field in block.fields) if block else 0]
        frames_by_level += [0] * n_levels if manager.recoders else []
        for page in pages:
            for number, format_ in enumerate(page.formats):
                if format_.codec.exact:
                    frames_by_level[0] += page.n_frames[number]
                    continue
                by_level = [
                    sum(each) for each in zip(*map(format_.codec.frames_by_level, page.track_list(number)), strict=True)
                ]
                without_level[f"{format_.codec.kind}_frames"] += page.n_frames[number] - sum(by_level)
                for level, n_frames in enumerate(by_level[: len(frames_by_level)]):
                    frames_by_level[level] += n_frames
    return {
        "transitions": count,
        "nbytes": sizes.total(),
        "stock_nbytes": count * step_bytes,
        "ratio": count * step_bytes / max(sizes.total(), 1),
        "frames_by_level": frames_by_level,
        **+without_level,
        **{f"{name}_bytes": sizes[name] for name in (*SIZE_NAMES, *(["priorities"] if prioritized else []))},
        **next(filter(None, [recoder.stats() for recoder in manager.recoders] if manager else []), {}),
    }
