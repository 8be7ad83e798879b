"""Reclaim the words that a codec learned for frames that are gone, by writing the remaining frames again.

Without a budget, the pages of a sealed codec move to the present one, a page at a time. Under a budget there
is no room to keep both for long, so all of them move at once to a new one.
"""

import numpy as np

from ..codecs.base import CodecFullError, n_frames
from ..codecs.chunks import Chunks
from ..storage.pages import Format, Page, Pages
from ..storage.store import Store
from .chooser import CodecChooser

_BATCH_BYTES = 4 << 20
_REBUILT_FRAMES = 1 << 16  # The most that a budget should have to recode at once.
_MIN_RETIRED_BYTES = 128 << 10  # A smaller codebook is not worth starting again.


def retire_worn(choosers: list[CodecChooser], pages: Pages, waste_bytes: int) -> None:
    """Seal codecs of whose frames a third are gone, or that would take too long to rebuild. No block may be open."""
    for chooser in choosers:
        if (learner := chooser.learner) and chooser.format:
            size = learner.sizes().total()
            is_worn = 3 * pages.live_frames[chooser.format] <= 2 * learner.n_written and size >= _MIN_RETIRED_BYTES
            if is_worn or (learner.n_written >= _REBUILT_FRAMES and size >= waste_bytes * 7 // 8):
                chooser.retire()


def compact_one_page(store: Store, choosers: list[CodecChooser]) -> int | None:
    """Move the newest page of a sealed codec that has lost half its frames. Return its steps, if there was one."""
    pages = store.pages
    for number, chooser in enumerate(choosers):
        if not (chooser.learner and chooser.format):
            continue
        sparse = {
            format_
            for format_, live in pages.live_frames.items()
            if format_ is not chooser.format
            and format_.layout == chooser.layout
            and 2 * live <= format_.codec.n_written
        }
        for position in reversed(range(len(pages) if sparse else 0)):
            if pages[position].formats[number] in sparse:
                try:
                    store.replace({position: _recoded(pages[position], number, chooser.format)})
                except CodecFullError:
                    chooser.retire()
                return pages[position].n_steps
    return None


def drop_false_start(store: Store) -> None:
    """Free a codebook that is larger than half its frames, as when the second step showed them to be stacked."""
    first = store.pages[0]
    for number, old in enumerate(first.formats):
        frame_bytes, is_sealed = old.layout.frame_bytes, old.codec.learns and not old.codec.writable
        if is_sealed and 2 * old.codec.sizes().total() > store.pages.live_frames[old] * frame_bytes:
            new = Format(old.layout, Chunks(frame_bytes, differenced=False))
            store.replace({i: _recoded(page, number, new) for i, page in enumerate(store.pages) if old in page.formats})


def most_wasteful(pages: Pages, least_bytes: int) -> Format | None:
    """A format of whose words over ``least_bytes`` serve only frames that are gone, judging by their codes' share."""
    wasted = {
        format_: format_.codec.sizes().total() * (1 - live / format_.codec.track_bytes)
        for format_, live in pages.live_bytes.items()
        if live < format_.codec.track_bytes
    }
    return max((format_ for format_ in wasted if wasted[format_] > least_bytes), key=wasted.__getitem__, default=None)


def rebuild(store: Store, choosers: list[CodecChooser], old: Format) -> None:
    """Replace a format, which no open block may use, by one learned from just the frames that are left."""
    new = Format(old.layout, old.codec.choices(old.layout)[0])
    users = {position: page for position, page in enumerate(store.pages) if old in page.formats}
    store.replace({position: _recoded(page, page.formats.index(old), new) for position, page in users.items()})
    writers = [chooser for chooser in choosers if chooser.format is old]
    for chooser in writers:
        chooser.format = new
    if not writers:
        new.codec.seal()


def _recoded(page: Page, number: int, target: Format) -> Page:
    codec, tracks = page.formats[number].codec, page.track_list(number)
    writer, batch = target.codec.writer(len(tracks)), max(_BATCH_BYTES // codec.frame_bytes, 1)
    for position, track in enumerate(tracks):
        for first in range(0, n_frames(track), batch):
            frames = codec.decode(track, first, min(batch, n_frames(track) - first))
            writer.append(frames, np.full(len(frames), position))
    target.codec.take_new_bytes()  # These words are not the incoming frames' to pay for.
    return page.changed(coded={number: (target, (writer.finish(), writer.finished_sizes()))})
