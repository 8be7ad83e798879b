"""Play with the learner's weights, and send it the transitions."""

import copy
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from ..checks import whole_number
from ..sb3.signature import Observations
from .greeting import q_network
from .security import DEFAULT_ADDRESS
from .uplink import Uplink


class Actor:
    """Steps a model's envs for a ``Learner``. Build the model as the learner's, with any number of envs.

    :param options: those of ``Uplink``, such as ``deadline`` and ``credentials``.
    """

    def __init__(self, model: OffPolicyAlgorithm, address: str = DEFAULT_ADDRESS, **options: Any) -> None:
        self._network = q_network(model)
        if (env := model.get_env()) is None:
            raise ValueError("The actor's model has no env. Pass one when building or loading it.")
        self._model, self._env, self._address, self._options = model, env, address, options
        self._rng = np.random.default_rng(model.seed)

    def run(self, steps: int | None = None) -> dict[str, float]:
        """Play so many transitions, or until the learner has finished. Return ``Uplink.stats`` and the ``steps``."""
        env, limit, played = self._env, np.inf if steps is None else whole_number("steps", steps), 0
        both_spaces = env.observation_space, env.action_space
        with Uplink(*both_spaces, self._address, n_envs=env.num_envs, network=self._network, **self._options) as link:
            obs: Any = env.reset()
            while played < limit and not link.finished:
                link.sync()
                actions = self._choose(obs, link.exploration_rate)
                before = copy.deepcopy(obs)  # Some wrappers write the next observation over it.
                obs, rewards, dones, infos = env.step(actions)
                link.add(before, _with_terminal(obs, dones, infos), actions, rewards, dones, infos)
                played += env.num_envs
        return {"steps": played, **link.stats()}

    def _choose(self, obs: Observations, epsilon: float) -> np.ndarray[Any, Any]:
        space, count = self._env.action_space, self._env.num_envs
        assert isinstance(space, spaces.Discrete)
        actions, explore = (
            self._rng.integers(int(space.n), size=count) + int(space.start),
            self._rng.random(count) < epsilon,
        )
        return (
            actions
            if explore.all()
            else np.where(explore, actions, self._model.policy.predict(obs, deterministic=True)[0])
        )


def _with_terminal(obs: Any, dones: Any, infos: list[dict[str, Any]]) -> Observations:
    """Next observations, with an ended episode's last in place of the next one's first."""
    if not dones.any():
        return obs
    obs = copy.deepcopy(obs)
    for env in np.flatnonzero(dones):
        if (last := infos[env].get("terminal_observation")) is not None:
            for array, value in [(obs[key], last[key]) for key in obs] if isinstance(obs, dict) else [(obs, last)]:
                array[env] = value
    return obs
