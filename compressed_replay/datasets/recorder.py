"""Wrappers that record a gymnasium env's transitions into a replay."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from ..arrays import Array, as_numpy
from ..replay import Replay
from ..sb3.spaces import Space
from ..storage.schema import NEXT
from .naming import flattened, leaves, spaces_metadata

Fields = dict[str, Array]  # Each with the envs along its first axis.


class _Recording:
    """Knows each env's last observation, and whether its next step is a transition."""

    def __init__(self, replay: Replay | None, n_envs: int, observation_space: Space, action_space: Space) -> None:
        self.replay = Replay(n_streams=n_envs) if replay is None else replay
        if not isinstance(self.replay, Replay):
            raise TypeError(f"Expected a Replay to record into, not a {type(replay).__name__}.")
        if self.replay.n_streams != n_envs:
            raise ValueError(f"The replay has {self.replay.n_streams} streams, but needs n_streams={n_envs}.")
        leaves("obs", observation_space)  # This refuses spaces that cannot be kept.
        self._actions = leaves("action", action_space)
        self.replay.end_episodes()  # Those of an earlier recording.
        self.replay.metadata |= spaces_metadata(observation_space, action_space)
        self._obs: Fields = {}
        self._is_playing = np.zeros(n_envs, bool)
        self._last_ids = np.full(n_envs, -1)  # Of the episodes that are going on.

    def cut(self, envs: Array) -> None:
        """Before a reset. An episode that is cut short counts as truncated."""
        if len(ids := self._last_ids[envs & (self._last_ids >= 0)]):
            with self.replay.lock:
                self.replay.update(ids, truncated=np.ones(len(ids), bool))
                self.replay.end_episodes(envs)
        self._last_ids[envs], self._is_playing[envs] = -1, False

    def begin(self, obs: Fields, envs: Array) -> None:
        """After a reset."""
        for name, values in self._obs.items():
            obs[name][~envs] = values[~envs]
        self._obs, self._is_playing[envs] = obs, True

    def add(self, action: Fields, outcome: list[Any], obs: Fields, final_obs: Fields | None) -> None:
        """:param outcome: the rewards, ``terminated`` and ``truncated``.
        :param final_obs: what the step led to, if envs reset within the step that ends an episode.
        """
        reward, terminated, truncated = (as_numpy(values).reshape(len(self._is_playing)) for values in outcome)
        step = self._obs | {NEXT + name: values for name, values in (final_obs or obs).items()}
        for name, space in self._actions.items():
            values = action[name].reshape(len(reward), *(space.shape or ()))
            step[name] = values if values.dtype.kind == "U" else values.astype(space.dtype)
        step |= {"reward": reward.astype(np.float64), "terminated": terminated != 0, "truncated": truncated != 0}
        playing, ends = self._is_playing, step["terminated"] | step["truncated"]
        if playing.any():
            chosen = step if playing.all() else {name: values[playing] for name, values in step.items()}
            ids = self.replay.add(chosen, None if self.replay.end_fields is not None else ends[playing], playing)
            self._last_ids[playing] = np.where(ends[playing], -1, ids)
        # Unless an env has been reset already, it spends its next step on that.
        self._obs, self._is_playing = obs, ~ends if final_obs is None else np.ones_like(ends)


class Recorder(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds each transition to ``replay``: ``obs``, ``next_obs``, ``action``, ``reward``, ``terminated``, ``truncated``.

    :param replay: of one stream. By default a new one without limits.
    """

    def __init__(self, env: gymnasium.Env[Any, Any], replay: Replay | None = None) -> None:
        if not isinstance(env, gymnasium.Env):
            raise TypeError(f"Expected a gymnasium.Env, not a {type(env).__name__}. VectorRecorder takes a VectorEnv.")
        super().__init__(env)
        self._recording = _Recording(replay, 1, env.observation_space, env.action_space)
        self.replay = self._recording.replay

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._recording.cut(np.ones(1, bool))
        obs, info = self.env.reset(seed=seed, options=options)
        self._recording.begin(_batch_of_one("obs", self.observation_space, obs), np.ones(1, bool))
        return obs, info

    def step(self, action: Any) -> Any:
        taken = _batch_of_one("action", self.action_space, action)  # Before the env can change it.
        obs, *outcome, _ = result = self.env.step(action)
        self._recording.add(taken, outcome, _batch_of_one("obs", self.observation_space, obs), None)
        return result


def _batch_of_one(name: str, space: Space, value: Any) -> Fields:
    return {leaf: array[None] for leaf, array in flattened(name, space, value).items()}


class VectorRecorder(VectorWrapper):  # type: ignore[type-arg, unused-ignore]
    """``Recorder`` for a vector env, in any autoreset mode. Each env is a stream."""

    def __init__(self, env: VectorEnv[Any, Any, Any], replay: Replay | None = None) -> None:
        if not isinstance(env, VectorEnv):
            raise TypeError(f"Expected a gymnasium VectorEnv, not a {type(env).__name__}. Recorder takes one env.")
        super().__init__(env)
        self._recording = _Recording(replay, env.num_envs, env.single_observation_space, env.single_action_space)
        self.replay = self._recording.replay
        # Envs of one class may share their metadata, so a later one may have overwritten the mode there.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        self._resets_at_once = mode in (AutoresetMode.SAME_STEP, AutoresetMode.SAME_STEP.value)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        envs = np.array((options or {}).get("reset_mask", np.ones(self.num_envs)), bool)  # The env removes the mask.
        obs, info = self.env.reset(seed=seed, options=options)
        self._recording.cut(envs)
        self._recording.begin(flattened("obs", self.single_observation_space, obs), envs)
        return obs, info

    def step(self, actions: Any) -> Any:
        space, taken = self.single_observation_space, flattened("action", self.single_action_space, actions)
        obs, reward, terminated, truncated, info = result = self.env.step(actions)
        final_obs = None
        if self._resets_at_once:
            final_obs = self._final_observations(obs, as_numpy(terminated) | as_numpy(truncated), info)
        self._recording.add(taken, [reward, terminated, truncated], flattened("obs", space, obs), final_obs)
        return result

    def _final_observations(self, obs: Any, ends: Array, info: Any) -> Fields:
        """The observations, with each ended episode's last in the place of the next one's first."""
        fields = flattened("obs", self.single_observation_space, obs)
        for env in np.flatnonzero(ends).tolist():
            for name, values in flattened("obs", self.single_observation_space, _final_obs(info, env)).items():
                if values.shape != fields[name].shape[1:]:
                    raise ValueError("info['final_obs'] is unlike the observations. Wrap each env, not the vector env.")
                fields[name][env] = values
        return fields


def _final_obs(info: Any, env: int) -> Any:
    try:
        return info[env]["final_obs"] if isinstance(info, list) else info["final_obs"][env]
    except KeyError:
        raise ValueError("An env was reset within its last step, but its info has no 'final_obs'.") from None
