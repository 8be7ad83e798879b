"""Check position variables against the screen: ``python -m probes.addresses``.

The check writes other values into a variable's byte, runs the emulator on from the same saved state, and looks at
where the screen changed. A correct horizontal position moves that place sideways, a vertical one up and down.
Some bytes are copies that the game overwrites, so the check also asks whether, in undisturbed play, the contents of
some line of the screen move in step with the byte.
"""

import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ale_py
import numpy as np
import tyro
from numpy.typing import NDArray
from tqdm import tqdm

from compressed_replay.atari import game_name
from probes.labels import GAMES, POSITION_CATEGORIES, Variable, variables_of
from probes.recording import protocol_env, random_action
from probes.report import write_rows
from probes.split import LOWEST_ENTROPY_NATS, entropy_nats

N_VALUES = 5
# Some games draw from the last frame's RAM, and some draw an object only in every second frame.
FRAMES_RUN = 3
# An object moved if it spread over this many pixels along one axis, and twice as far as along the other.
LEAST_SPREAD_PIXELS = 2.0
# Objects are off the screen much of the time, so an axis needs only this many trials.
LEAST_TRIALS = 2
LEAST_CORRELATION = 0.9


def check_addresses(
    game: str, variables: list[Variable] | None = None, steps: int = 3000, trials: int = 30
) -> list[dict[str, Any]]:
    """For each variable, the axis that its name gives and what writing to it did in ``trials`` states of random play.

    :param variables: by default, the game's position variables.
    :return: rows whose ``verdict`` is the first that holds of "moves" (something, along its axis), "too steady" (to be
        probed at all), "follows" (something that it does not move), "other axis" and "unconfirmed".
    """
    if variables is None:
        variables = [v for v in variables_of(game) if set(v.categories) & set(POSITION_CATEGORIES)]
    if not 0 < trials <= steps:
        raise ValueError(f"trials must be from 1 to steps ({steps}), but is {trials}.")
    rng = np.random.default_rng(0)
    chosen = set(rng.choice(steps, trials, replace=False).tolist())
    rams, screens, states, rows = [], [], [], []
    with protocol_env(game) as env:
        ale = env.get_wrapper_attr("ale")
        env.reset(seed=0)
        for step in range(steps):
            if any(env.step(random_action(env, rng))[2:4]):
                env.reset()
            rams.append(ale.getRAM())
            screens.append(ale.getScreen())
            if step in chosen:
                states.append(ale.cloneState())
        centres = _line_centres(np.stack(screens))
        for variable in variables:
            history = np.array(rams)[:, variable.address]
            seen = np.unique(history)
            values = np.unique(np.quantile(seen, np.linspace(0.1, 0.9, N_VALUES), method="nearest"))
            effects = Counter(_effect(ale, state, variable.address, values) for state in states)
            axis = _named_axis(variable.name)
            correlation = _best_correlation(centres[axis], history)
            verdict = _verdict(axis, effects, correlation, entropy_nats(history))
            row = {"game": game, "variable": variable.name, "address": variable.address, "axis": axis}
            rows.append(
                {**row, "verdict": verdict, "trials": dict(sorted(effects.items())), "correlation": correlation}
            )
    return rows


def _named_axis(name: str) -> str:
    return "y" if re.search(r"_y(_?\d+)?$", name) else "x"


def _effect(ale: ale_py.ALEInterface, state: ale_py.ALEState, address: int, values: NDArray[np.uint8]) -> str:
    """What writing each of the values does to the screen: "x", "y", "unclear" or "none"."""

    def screens(value: int) -> NDArray[np.uint8]:
        ale.restoreState(state)
        ale.setRAM(address, value)
        frames = []
        for _ in range(FRAMES_RUN):
            ale.act(ale_py.Action.NOOP)
            frames.append(ale.getScreen())
        return np.stack(frames)

    runs = np.stack([screens(int(value)) for value in values])
    # An object is in a different place in each run, so the median of the runs is the screen without it.
    centres = [np.argwhere(mask).mean(axis=0) for mask in _foreground(runs).max(axis=1) if mask.any()]
    if not centres:
        return "none"
    down, across = np.ptp(centres, axis=0)
    if max(down, across) < max(LEAST_SPREAD_PIXELS, 2 * min(down, across)):
        return "unclear"
    return "y" if down > across else "x"


def _foreground(screens: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return screens != np.sort(screens, axis=0, kind="stable")[len(screens) // 2]


def _line_centres(screens: NDArray[np.uint8]) -> dict[str, NDArray[np.float64]]:
    """The mean x of the foreground in each row and its mean y in each column, (screens, lines); NaN where empty."""
    foreground = _foreground(screens)
    with np.errstate(invalid="ignore"):
        return {
            axis: np.array([mask @ np.arange(mask.shape[1]) / mask.sum(axis=1) for mask in masks])
            for axis, masks in (("x", foreground), ("y", foreground.swapaxes(1, 2)))
        }


def _best_correlation(centres: NDArray[np.float64], history: NDArray[np.uint8]) -> float:
    """The strongest correlation with a byte among the lines that have foreground a quarter of the time or more."""
    best = 0.0
    for line in centres.T:
        shown = ~np.isnan(line)
        if shown.mean() >= 0.25 and np.ptp(line[shown]) and np.ptp(history[shown]):
            best = max(best, abs(np.corrcoef(line[shown], history[shown])[0, 1]))
    return round(float(best), 3)


def _verdict(axis: str, effects: Counter[str], correlation: float, entropy: float) -> str:
    moved = max("xy", key=lambda along: (effects[along], along == axis))
    if effects[moved] >= LEAST_TRIALS and moved == axis:
        return "moves"
    if entropy < LOWEST_ENTROPY_NATS:
        return "too steady"
    if correlation >= LEAST_CORRELATION:
        return "follows"
    return "other axis" if effects[moved] >= LEAST_TRIALS else "unconfirmed"


@dataclass(frozen=True)
class Options:
    """Check that writing to each position variable moves something on the screen along the axis in its name."""

    game: tuple[str, ...] = GAMES
    """One or more games."""
    out: Path = Path("runs/addresses.json")
    """Where to write every variable's verdict."""


def main(options: Options) -> None:
    games = [game_name(typed, GAMES) for typed in options.game]
    rows = [row for game in tqdm(games, unit="game", leave=False, disable=None) for row in check_addresses(game)]
    write_rows(options.out, rows)
    for verdict, count in Counter(row["verdict"] for row in rows).most_common():
        print(f"{verdict}: {count}")
        for game in games if verdict != "moves" else ():
            if names := [row["variable"] for row in rows if (row["game"], row["verdict"]) == (game, verdict)]:
                print(f"  {game}: {', '.join(names)}")


if __name__ == "__main__":
    try:
        main(tyro.cli(Options, prog="python -m probes.addresses"))
    except (ValueError, OSError) as error:
        raise SystemExit(f"Error: {error}") from error
