"""``Replay``: the core that every other interface is built on. ``docs/replay.md`` is its manual."""

import copy
import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from . import restoring, snapshot
from .arrays import Array, State, as_numpy
from .checks import real_number, refuse_unknown, whole_number, wrapped
from .codecs.layout import Layout
from .locks import new_lock
from .merging import Merger
from .policy.manager import NO_CAPACITY, Manager
from .policy.settings import FIXED_OPTIONS, Settings
from .sampling import starts
from .sampling.batches import read_batch
from .sampling.generator import ProcessGenerator
from .sampling.priorities import MAX_PRIORITY, Priorities, checked_priorities
from .sampling.returns import Returns
from .saveable import MappedFile, Saveable
from .stats import stats_of
from .storage import plain_data
from .storage.clip import Clip, CodedClip
from .storage.files import RefusedError
from .storage.pages import Pages
from .storage.progress import NEXT
from .storage.schema import Field, Schema
from .storage.staging import conformed, field_of
from .storage.tensors import copied

MAX_STREAMS = 1 << 20
_MAX_BATCH_STEPS = 1 << 28
_OWN_PARTS = "replay", "fields", "declared", "rng", "options", "metadata", "store", "priorities"  # Of a saved state.


class Replay(Saveable):
    """Keeps the steps of parallel streams, compressed, and samples steps or sequences. Threads may share it.

    :param capacity: the most steps to keep, of all streams together. By default there is no limit.
    :param alpha: sample in proportion to ``(priority + epsilon) ** alpha``. By default sampling is uniform.
    :param device: where batches are put as torch tensors, and where models train. By default batches are numpy's.
    :param fields: declares them, in place of the first ``add``. Values are then converted to their dtypes.
    :param end_fields: fields that are not zero at an episode's last step, in place of ``add``'s ``ends``.
    :param options: ``seed``; ``threads``; ``max_bytes`` and ``eviction`` (``docs/budgets.md``); ``max_error`` and
        others that allow loss (``docs/lossy.md``).
    """

    __module__ = "compressed_replay"  # Pickles name the class by its public path.
    KIND = "replay"

    def __init__(
        self,
        capacity: int | None = None,
        n_streams: int = 1,
        *,
        alpha: float | None = None,
        epsilon: float = 1e-6,
        device: Any = None,
        fields: Mapping[str, Field] | None = None,
        end_fields: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        self._settings = Settings.parse(options, list(inspect.signature(Replay).parameters)[:-1])
        self._n_streams = whole_number("n_streams", n_streams, most=MAX_STREAMS)
        self._capacity = whole_number("capacity", NO_CAPACITY if capacity is None else capacity, self._n_streams)
        self._prioritized, self._alpha = alpha is not None, 0.0
        self.alpha, self.epsilon = alpha, epsilon
        self._end_fields = [end_fields] if isinstance(end_fields, str) else end_fields
        self._converts = fields is not None
        self._all_streams = np.arange(self._n_streams)
        self._generator = ProcessGenerator(self._settings.seed)
        self.metadata: dict[str, Any] = {}  # Plain data of your own, which is saved with it.
        self._mapped_file: MappedFile | None = None
        self._wrapper: State | None = None  # What else the file had, if it was saved by a class built on this one.
        self.lock = new_lock()  # Every call takes it. Hold it to make several calls with no other thread's between.
        self._manager: Manager | None = None
        self._priorities: Priorities | None = None
        self.device = device
        if fields is not None:
            declared = {name: Field(*field).normalised() for name, field in fields.items()}
            self._adopt(self._new_manager(declared, self._end_fields))

    def _new_manager(self, fields: dict[str, Field], end_fields: Sequence[str] | None) -> Manager:
        reserved = ("id", "priority", "weight") if self._prioritized else ("id",)
        for name in fields:
            if not isinstance(name, str) or name[:1] in "\0" or name in reserved:
                raise ValueError(f"A field cannot be named {name!r}. Any text will do but {', '.join(reserved)}.")
        if not fields:
            raise ValueError("A step needs at least one field.")
        schema = Schema(fields, end_fields)
        manager = Manager(schema, self._n_streams, self._capacity, self._settings, self._prioritized, self._converts)
        if self._settings.allows_loss and not (manager.recoders or self._converts):
            raise ValueError(
                f"Loss is allowed, but none of the fields {list(fields)} is an image, so it has no effect."
            )
        return manager

    def _adopt(self, manager: Manager) -> None:
        manager.device = self._device
        self._priorities = Priorities(manager.store) if self._prioritized else None
        self._manager = manager

    @property
    def _started(self) -> Manager:
        if self._manager is None:
            raise ValueError("The replay is empty. Add steps first.")
        return self._manager

    # Adding and rewriting.

    def add(self, step: Mapping[str, Any], ends: Any = None, streams: Any = None) -> Array:
        """Add one step of some streams, and return its ids. The arrays are not kept, and may be reused.

        :param step: arrays or tensors by name, each with an entry for every stream added to.
        :param ends: for each of those streams, whether this is the last step of an episode.
        :param streams: their numbers, or a mask over all streams. By default all of them.
        """
        chosen = self._all_streams if streams is None else self._checked_streams(streams)
        if type(step) is not dict and not hasattr(step, "keys"):
            raise TypeError(f"A step must be a dict of arrays by name, not a {type(step).__name__}.")
        if self._mapped_file:
            self._refuse_if_mapped("add")
        with self.lock:
            if len(chosen) == 0:
                return chosen.copy()
            manager = self._manager
            if manager is None:
                manager = self._new_manager(
                    {name: field_of(name, values, len(chosen)) for name, values in step.items()}, self._end_fields
                )
            pairs = manager.staging.fill(step, ends, len(chosen))
            if self._manager is None:
                self._adopt(manager)
            return manager.add(pairs, chosen, chosen is self._all_streams)

    def _checked_streams(self, streams: Any) -> Array:
        chosen = as_numpy(streams)
        if chosen.dtype == bool and chosen.shape == (self._n_streams,):
            chosen = np.flatnonzero(chosen)
        if chosen.ndim != 1 or (chosen.dtype.kind not in "iu" and len(chosen)):
            raise ValueError(
                f"streams must be a list of numbers, or a mask of {self._n_streams}, not {streams!r:.200}."
            )
        chosen = chosen.astype(np.int64)
        if len(chosen) == self._n_streams and (chosen == self._all_streams).all():
            return self._all_streams
        ordered = np.sort(chosen)
        if len(chosen) and (ordered[0] < 0 or ordered[-1] >= self._n_streams or (ordered[1:] == ordered[:-1]).any()):
            raise ValueError(f"streams must differ, and be from 0 to {self._n_streams - 1}, unlike {streams!r:.200}.")
        return chosen

    def add_clip(self, clip: Clip | CodedClip) -> None:
        """Add the steps of a clip, as a remote learner receives them, to a replay of one stream."""
        if self._n_streams != 1:
            raise ValueError(f"Clips go to a replay of one stream, but this one has {self._n_streams}.")
        self._refuse_if_mapped("add")
        with self.lock:
            self._started.extend(clip)

    def end_episodes(self, streams: Any = None) -> None:
        """Make the newest step of some streams, by default all, the last of its episode. No field changes."""
        chosen = self._all_streams if streams is None else self._checked_streams(streams)
        self._refuse_if_mapped("end episodes")
        with self.lock:
            if self._manager:
                self._manager.end_episodes(chosen)

    def extend(self, other: Replay) -> None:
        """Add all steps of another replay, stream by stream, under new ids. No episode runs into another.

        Its stream ``s`` goes to stream ``s % n_streams``. Steps of a mapped replay stay in its file where they can.
        """
        if not isinstance(other, Replay):
            raise TypeError(f"extend takes a Replay, not a {type(other).__name__}. An SB3 buffer has one as .replay.")
        if other is self:
            raise ValueError("A replay cannot be extended with itself. Pass a copy.")
        self._refuse_if_mapped("extend")
        first, second = sorted([self.lock, other.lock], key=id)  # In one order, so that two calls cannot deadlock.
        with first, second:
            if len(other) == 0:
                return
            # Without a capacity it can part episodes by gaps, and so keep the other's way of ending them.
            inherits = self._manager is None and self._end_fields is None and self._capacity >= NO_CAPACITY
            end_fields = other._end_fields if inherits else self._end_fields
            manager = self._manager or self._new_manager(other.fields, end_fields)
            read = functools.partial(other.get, as_numpy=True)
            merger = Merger(manager, other._started.store, read, is_mapped=other.mapped_file is not None)
            if self._manager is None:
                self._end_fields, self.metadata = end_fields, copy.deepcopy(other.metadata) | self.metadata
                self._adopt(manager)
            merger.merge()

    def update(self, ids: Any, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        """Overwrite fields that are not images, or set ``priority``. Steps that have gone since are passed over.

        Each has the shape of ``ids`` and then its own. A sequence may also get one priority, for its first step.
        """
        ids, given = _ids_of(ids), {**(values or {}), **named}
        self._refuse_if_mapped("update")
        with self.lock:
            manager, flat = self._started, ids.reshape(-1)
            schema, priorities = manager.store.schema, None
            if manager.store.reader().locate(flat)[1] and len(unknown := flat[~self._were_given(flat)]):
                raise ValueError(f"Id {unknown[0]} is not from this buffer. Pass the ids or keys of its own batches.")
            if self._prioritized and "priority" in given:
                priorities = as_numpy(given.pop("priority"))
                if priorities.size != ids.size and priorities.shape != ids.shape[:-1]:
                    raise ValueError(f"priority has shape {priorities.shape}, but the ids have {ids.shape}.")
                prioritized_ids = flat if priorities.size == ids.size else ids[..., 0].flatten()
                priorities = checked_priorities(priorities)
            for name, new in given.items():
                if name == "priority" and name not in schema.fields:
                    raise ValueError("This replay has no priorities. Build it with alpha, such as 0.6.")
                refuse_unknown([name], schema.fields, "field")
                if not manager.is_rewritable(name):
                    raise ValueError(f"{name!r} is an image, which cannot be overwritten. Add new steps instead.")
                given[name] = conformed(name, new, schema.fields[name], ids.shape, same_dtype=False)
            if self._priorities and priorities is not None:
                self._priorities.update(prioritized_ids, (priorities + self._epsilon) ** self._alpha)
            if given:
                manager.rewrite(flat, given)

    def _were_given(self, ids: Array) -> Array:
        steps, streams = np.divmod(ids, self._n_streams)
        return (ids >= 0) & (steps < self._started.store.contents.progress.steps[NEXT, streams])

    def clear(self) -> None:
        """Drop every step. The fields stay, and ids go on from where they were."""
        self._refuse_if_mapped("clear")
        with self.lock:
            self._wrapper = None
            if self._manager:
                self._manager.clear()
                self._adopt(self._manager)

    def flush(self) -> None:
        """Finish now the compression that later adds would do a little at a time. Sampling never needs it."""
        with self.lock:
            if self._manager and not self._mapped_file:
                self._manager.flush()

    # Reading.

    def sample(
        self,
        batch_size: int,
        length: int | None = None,
        *,
        across_episodes: bool = False,
        beta: float = 0.4,
        **options: Any,
    ) -> dict[str, Any]:
        """Draw steps with replacement: each field as (batch_size, ...), and ``"id"``.

        :param length: draw sequences of so many steps of one stream, as (batch_size, length, ...).
        :param across_episodes: whether a sequence may run on past an episode's end.
        :param beta: with priorities, how far the batch's ``"weight"`` makes up for their bias, from 0 to 1.
        :param options: those of ``get``, such as ``n_steps``.
        """
        with self.lock:
            ids, weights = self.draw(batch_size, length, across_episodes=across_episodes, beta=beta)
            if weights is not None:  # They were drawn oldest first.
                order = self._generator.get().permutation(len(ids))
                ids, weights = ids[order], weights[order]
            return self.get(ids, extra=None if weights is None else {"weight": weights}, **options)

    def draw(
        self,
        batch_size: int,
        length: int | None = None,
        *,
        across_episodes: bool = False,
        beta: float = 0.4,
        rng: Any = None,
    ) -> tuple[Array, Array | None]:
        """The ids that ``sample`` would read and, with priorities, their weights.

        :param rng: a numpy generator to use in place of the replay's own.
        """
        batch_size = whole_number("batch_size", batch_size, least=0, most=_MAX_BATCH_STEPS)
        n_steps = 1 if length is None else whole_number("length", length, most=_MAX_BATCH_STEPS // max(batch_size, 1))
        with self.lock:
            if len(self) == 0:
                raise ValueError("Cannot sample: the replay is empty. Add steps first.")
            rng = rng or self._generator.get()
            arguments = self._started.store, self._priorities, rng, batch_size, n_steps, across_episodes
            ids, masses = starts.draw_starts(*arguments)
        if length is not None:
            ids = ids[:, None] + self._n_streams * np.arange(n_steps)
        if not self._prioritized:
            return ids, None
        return ids, ((masses.min(initial=np.inf) / masses) ** real_number("beta", beta, 0, 1)).astype(np.float32)

    def reseed(self, seed: int) -> None:
        """Start the generator that ``sample`` uses in this process anew."""
        with self.lock:
            self._generator.reseed(whole_number("seed", seed, least=0, most=(1 << 64) - 1))

    def get(
        self,
        ids: Any,
        fields: Collection[str] | None = None,
        *,
        n_steps: int | None = None,
        gamma: float = 0.99,
        reward: str = "reward",
        transform_rewards: Callable[[Array], Array] | None = None,
        next_from_successor: bool = False,
        missing_ok: bool = False,
        as_numpy: bool = False,
        extra: Mapping[str, Array] | None = None,
    ) -> dict[str, Any]:
        """The steps with these ids: each field as a new array of (*ids.shape, ...), and ``"id"``.

        :param fields: the names to read. By default all.
        :param n_steps: make the field ``reward`` the sum of up to so many, discounted by ``gamma``. The ``next_``
            fields and those that end episodes are then the last one's, and ``"discount"`` and ``"last_id"`` are added.
        :param transform_rewards: is applied to rewards before they are summed.
        :param next_from_successor: read ``next_NAME`` as ``NAME`` of the stream's next step, where there is one.
        :param missing_ok: give zeros for steps that are not held, in place of a ``KeyError``.
        :param as_numpy: give arrays even if the replay has a device.
        :param extra: more arrays for the batch, which then reach a GPU in the same copy.
        """
        ids = _ids_of(ids)
        flat = ids if ids.ndim == 1 else ids.reshape(-1)
        with self.lock:
            reader = self._started.store.reader()
            known, returns = reader.schema.fields, None
            if fields is not None:
                refuse_unknown(fields := [fields] if isinstance(fields, str) else fields, known, "field")
            names = known if fields is None else fields
            if n_steps is not None:
                returns = Returns.checked(reader.schema, names, n_steps, gamma, reward, transform_rewards)
            places, n_missing = reader.locate(flat)
            if n_missing and not missing_ok:
                gone = flat[places[:, 0] < 0][:1]
                why = "has been evicted" if self._were_given(gone)[0] else "is not from this buffer"
                raise KeyError(f"The step with id {gone[0]} {why}.")
            sender = None if as_numpy else self._sender
            batch = read_batch(
                reader, flat, places, names, returns, next_from_successor, {"id": flat, **(extra or {})}, sender
            )
        if ids.ndim != 1:
            for name in batch.keys() - (extra or {}).keys():
                batch[name] = batch[name].reshape(ids.shape + batch[name].shape[1:])
        return self._converted(batch, as_numpy)

    def _converted(self, batch: dict[str, Any], as_numpy: bool) -> dict[str, Any]:
        halves = self._started.store.schema.bfloat16_names
        if self._device is not None and not as_numpy:
            from .sampling.transfer import tensor_of  # It imports torch.

            return {name: tensor_of(values, self._device, name in halves) for name, values in batch.items()}
        for name in halves:
            if name in batch:
                batch[name] = (batch[name].astype(np.uint32) << 16).view(np.float32)
        return batch

    def ids(self, positions: Any = None) -> Array:
        """The ids of all steps, oldest first, or of those at some positions in that order."""
        with self.lock:
            count = len(self)
            positions = np.arange(count) if positions is None else wrapped(as_numpy(positions), count)
            if positions.size == 0:
                return positions
            return starts.ids_at(self._started.store, positions.reshape(-1)).reshape(positions.shape)

    def episodes(self) -> list[Array]:
        """The ids of each run of steps that no end and no gap breaks, by their first ids.

        A run may have lost its start or its end to eviction, and each stream's last may not have ended yet.
        """
        with self.lock:
            if len(self) == 0:
                return []
            ids, firsts = starts.runs(self._started.store, across_episodes=False)
        return sorted(np.split(ids, firsts[1:]), key=lambda episode: episode[0])

    def __len__(self) -> int:
        with self.lock:
            return len(self._manager.store) if self._manager else 0

    # What it is, and what it takes.

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def n_streams(self) -> int:
        return self._n_streams

    @property
    def settings(self) -> Settings:
        return self._settings

    @property
    def fields(self) -> dict[str, Field]:
        return dict(self._manager.store.schema.fields) if self._manager else {}

    @property
    def end_fields(self) -> list[str] | None:
        return None if self._end_fields is None else list(self._end_fields)

    @property
    def n_added(self) -> int:
        """The steps added so far, those that have gone included."""
        return self._manager.store.clock if self._manager else 0

    @property
    def layouts(self) -> dict[str, Layout]:
        """How each coded field was last found to be stacked."""
        choosers = self._started.appender.choosers
        return {name: chooser.layout for name, chooser in zip(self._started.store.schema.coded, choosers, strict=True)}

    @property
    def pages(self) -> Pages:
        """The closed pages as they are now, for tools that look inside. Their form may change between releases."""
        return self._started.store.pages

    @property
    def alpha(self) -> float | None:
        """A new value applies to later updates, as does one of ``epsilon``."""
        return self._alpha if self._prioritized else None

    @alpha.setter
    def alpha(self, alpha: float | None) -> None:
        if alpha is not None and not self._prioritized:
            raise AttributeError("This replay has no priorities. Give alpha when building one.")
        self._alpha = real_number("alpha", alpha, 0, 1) if self._prioritized else 0.0

    @property
    def epsilon(self) -> float:
        return self._epsilon

    @epsilon.setter
    def epsilon(self, epsilon: float) -> None:
        self._epsilon = real_number("epsilon", epsilon, 0, MAX_PRIORITY)

    @property
    def device(self) -> Any:
        return self._device

    @device.setter
    def device(self, device: Any) -> None:
        sender = None
        if device is not None:
            from .sampling import transfer  # It imports torch.

            device = transfer.named_device(device)
            sender = transfer.sender_to(device)
        self._device, self._sender = device, sender
        if self._manager:
            self._manager.device = device

    @property
    def nbytes(self) -> int:
        """All the memory that it holds."""
        with self.lock:
            return self._manager.budget.sizes().total() if self._manager else 0

    def stats(self) -> dict[str, Any]:
        """``nbytes``, its parts, and how it compares with plain arrays; ``docs/usage.md`` lists the keys."""
        with self.lock:
            return stats_of(self._manager, self._settings.aqm.levels, self._prioritized)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in FIXED_OPTIONS and hasattr(self, "_settings"):
            self._settings.refuse_change(name, value)
        super().__setattr__(name, value)

    # Saving.

    @property
    def mapped_file(self) -> MappedFile | None:
        return self._mapped_file

    def state_dict(self) -> State:
        """A copy of all that it holds, as a tree of arrays and JSON values."""
        self._refuse_if_mapped("copy its state")
        with self.lock:
            return copied(self.shared_state())

    def shared_state(self) -> State:
        """The same without copies, for classes that are built on this one. Hold ``lock`` while you use it."""
        fields = [
            [name, shape, plain_data.dtype_state(dtype), *rest] for name, (shape, dtype, *rest) in self.fields.items()
        ]
        arguments = {"capacity": self._capacity, "n_streams": self._n_streams, "end_fields": self._end_fields}
        with self.lock:
            manager = None if self._mapped_file else self._manager
            is_even = manager and not len(manager.store.contents.progress.arrivals)
            return {
                "replay": {**arguments, "alpha": self.alpha, "epsilon": self._epsilon},
                "fields": fields,
                "declared": self._converts,
                "rng": self._generator.rng.bit_generator.state,
                "options": self._settings.state(),
                "metadata": plain_data.state_of_named("its metadata", self.metadata),
                "store": manager and snapshot.snapshot(manager),
                "priorities": manager and self._priorities and self._priorities.state(),
                "wrapper": self._wrapper if is_even else None,
            }

    def load_state_dict(self, state: State) -> None:
        """Fill a new replay that was built with the same arguments."""
        with self.lock:
            if self.n_added:
                raise ValueError("Only a replay to which nothing was added can load a state.")
            if "replay" not in state:
                state = snapshot.upgraded(state, self._n_streams)
            self._refuse_if_mapped("load a state")
            self._mapped_file = file = state.get("mapped_file")
            self._generator.restore(state["rng"], file and file.sha256)
            self.metadata = dict(plain_data.value_from(state.get("metadata")) or {})
            self._wrapper = state.get("wrapper")
            if state["store"] is None:
                return
            fields = self.fields or {
                name: Field(shape, plain_data.dtype_from(dtype), *rest).normalised()
                for name, shape, dtype, *rest in state["fields"]
            }
            self._converts = bool(state["declared"])
            manager = self._new_manager(fields, self._end_fields)
            restoring.restore(manager, state["store"], read_only=bool(file))
            self._adopt(manager)
            if self._priorities:
                self._priorities.restore(state["priorities"], later=bool(file))

    def _locked(self) -> Any:
        return self.lock

    def _state(self) -> State:
        return self.shared_state()

    def _restore(self, state: State) -> None:
        self.load_state_dict(state)

    @classmethod
    def _from_other_kind(cls, kind: str, state: State) -> State | None:
        """That of the replay inside another class. The rest is kept, so that its files open as that class again."""
        if "replay" not in state and "store" in state:
            raise RefusedError(
                f"This {kind} was saved by release 0.3.0 or earlier, so only its own class opens it. "
                "Take the .replay of what that gives, or save it again."
            )
        if "replay" not in state:
            return None
        rest = {name: part for name, part in state.items() if name not in (*_OWN_PARTS, "wrapper")}
        wrapper = {"kind": kind, "clock": state["store"] and state["store"]["clock"], "state": rest}
        return {name: state[name] for name in _OWN_PARTS if name in state} | {"wrapper": wrapper, "device": None}

    @staticmethod
    def _empty(state: State) -> Replay:
        return Replay(**state["replay"], **state["options"])


def _ids_of(ids: Any) -> Array:
    """A copy, as int64."""
    array = ids if type(ids) is np.ndarray else as_numpy(ids)
    if array.dtype.kind not in "iu" and array.size:
        raise ValueError(f"These ids are not from this buffer: they are {array.dtype}, not integers.")
    return array.astype(np.int64, order="C")
