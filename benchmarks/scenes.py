"""Rendered scenes of other libraries, as gymnasium envs whose observations are single pictures."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from PIL import Image

from compressed_replay.arrays import Array

_SIDE = 84
_PICTURE = spaces.Box(0, 255, (_SIDE, _SIDE, 3), np.uint8)
Step = tuple[Array, float, bool, bool, dict[str, Any]]


class DeepMindControl(gymnasium.Env[Array, Array]):
    """At action repeat 2, as in DrQ-v2. Actions are smoothed, since white noise hardly moves a body.

    :param depth: observe millimetres from the camera, as uint16, in place of colour.
    """

    def __init__(self, domain: str, task: str, camera: int = 0, depth: bool = False) -> None:
        from dm_control import suite

        self._env, self._camera, self._depth = suite.load(domain, task, task_kwargs={"random": 0}), camera, depth
        self._action = np.zeros(self._env.action_spec().shape)
        self.action_space = spaces.Box(-1, 1, self._action.shape)
        self.observation_space = spaces.Box(0, 65535, (_SIDE, _SIDE, 1), np.uint16) if depth else _PICTURE

    def _observe(self) -> Array:
        picture = self._env.physics.render(_SIDE, _SIDE, self._camera, depth=self._depth)
        return (1000 * picture[..., None]).clip(0, 65535).astype(np.uint16) if self._depth else picture.copy()

    def reset(self, **_: Any) -> tuple[Array, dict[str, Any]]:
        self._env.reset()
        return self._observe(), {}

    def step(self, action: Array) -> Step:
        self._action = (0.8 * self._action + 0.6 * action).clip(-1, 1)
        first, second = self._env.step(self._action), self._env.step(self._action)
        return self._observe(), first.reward + second.reward, False, second.last(), {}

    def close(self) -> None:
        self._env.physics.free()


class ViZDoom(gymnasium.Env[Array, Any]):
    """At action repeat 4, shrunk from 160x120. An action presses one button."""

    def __init__(self, scenario: str) -> None:
        import vizdoom

        self._game = game = vizdoom.DoomGame()
        game.load_config(str(Path(vizdoom.scenarios_path) / f"{scenario}.cfg"))
        game.set_doom_config_path("/dev/null")
        game.set_screen_resolution(vizdoom.ScreenResolution.RES_160X120)
        game.set_screen_format(vizdoom.ScreenFormat.RGB24)
        game.set_window_visible(False)
        game.set_seed(0)
        game.init()
        self._buttons = np.eye(game.get_available_buttons_size()).tolist()
        self.observation_space, self.action_space = _PICTURE, spaces.Discrete(len(self._buttons))

    def _observe(self) -> Array:
        if state := self._game.get_state():  # There is none once an episode has ended.
            picture = Image.fromarray(state.screen_buffer)
            self._picture = np.array(picture.resize((_SIDE, _SIDE), Image.Resampling.BOX))
        return self._picture

    def reset(self, **_: Any) -> tuple[Array, dict[str, Any]]:
        self._game.new_episode()
        return self._observe(), {}

    def step(self, action: int) -> Step:
        reward = self._game.make_action(self._buttons[action], 4)
        return self._observe(), reward, self._game.is_episode_finished(), False, {}

    def close(self) -> None:
        self._game.close()


class Crafter(gymnasium.Env[Array, Any]):
    def __init__(self) -> None:
        import crafter

        self._env = crafter.Env(seed=0)
        self.observation_space = spaces.Box(0, 255, (64, 64, 3), np.uint8)
        self.action_space = spaces.Discrete(self._env.action_space.n)

    def reset(self, **_: Any) -> tuple[Array, dict[str, Any]]:
        return self._env.reset(), {}

    def step(self, action: int) -> Step:
        picture, reward, done, _ = self._env.step(action)
        return picture, reward, done, False, {}


SCENES: dict[str, Callable[[], Any]] = {
    "walker": partial(DeepMindControl, "walker", "walk"),
    "cheetah": partial(DeepMindControl, "cheetah", "run"),
    "quadruped": partial(DeepMindControl, "quadruped", "walk", camera=2),
    "finger": partial(DeepMindControl, "finger", "spin"),
    "walker-depth": partial(DeepMindControl, "walker", "walk", depth=True),
    "ViZDoom": partial(ViZDoom, "health_gathering"),
    "ViZDoom-line": partial(ViZDoom, "defend_the_line"),
    "Crafter": Crafter,
}
