"""The ``compressed-replay`` command."""

import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import gymnasium
import tyro
from tqdm import tqdm

from ..checks import real_number, whole_number
from ..remote import make_credentials
from . import conversion, inspection, random_play, sheets
from .projection import Projection, Projector

Count = Annotated[float, tyro.conf.arg(metavar="N")]  # A float, so that 1e6 will do.

_MISTAKES = (ValueError, OSError, ImportError, MemoryError, NotImplementedError, gymnasium.error.Error)
_SHORT_STEPS = 10_000


def estimate(
    env_id: Annotated[str, tyro.conf.arg(metavar="ENV_ID")],
    /,
    buffer_size: Count = 1_000_000,
    max_error: tuple[float, ...] = (8, 32),
    frame_stack: int | None = None,
    steps: Count = 20_000,
    seconds: float = 60,
    seed: int = 0,
) -> None:
    """Play at random for a short while, and estimate the memory that a full buffer would need.

    Args:
        env_id: A gymnasium id such as CarRacing-v3 or my_package:MyEnv-v0, or an Atari game such as Pong.
        buffer_size: The transitions that the full buffer holds.
        max_error: The lossy settings to try beside the exact one; 0 tries none.
        frame_stack: The observations in a stack. By default 4 for Atari games, and 1 for others.
        steps: The most steps to play. More give a better estimate.
        seconds: The longest time to play for.
        seed: Of the env and the actions.
    """
    size, steps = whole_number("--buffer-size", buffer_size), whole_number("--steps", steps)
    bounds = sorted({real_number("--max-error", bound, 0, 1e30) for bound in max_error} - {0})
    seconds, seed = real_number("--seconds", seconds, 0, float("inf")), whole_number("--seed", seed, 0, 2**32 - 1)
    depth = None if frame_stack is None else whole_number("--frame-stack", frame_stack)
    env, title = random_play.make(env_id, depth, seed)
    with closing(env):
        projector = Projector(size, env.observation_space, env.action_space, bounds)
        n_steps = min(steps, size)
        transitions = random_play.play(env, n_steps, seconds)
        for transition in tqdm(transitions, "Playing", n_steps, leave=False, unit=" steps", disable=None):
            projector.add(*transition)
    print(f"{title}\nObservations: {inspection.describe_space(env.observation_space)}")
    print(f"From {projector.n_steps:,} steps of random play, for a buffer of {size:,} transitions:\n")
    _print_projections(projector.projections(), size)
    print("", *projector.refusals, sep="\n")
    if projector.n_steps < min(_SHORT_STEPS, size):
        print("So few steps give only a rough estimate. Raise --steps or --seconds.")
    print("Leave room: a buffer grows for a time after it wraps, and a trained agent sees more varied frames.")


def _print_projections(projections: list[Projection], size: int) -> None:
    print(f"{'':16}{'B a transition':>15}{'Full buffer':>13}{'SB3 / this':>12}")
    for name, nbytes, note in projections:
        cells = ""
        if nbytes is not None:
            ratio = (projections[0].nbytes or 0) / nbytes
            cells = f"{nbytes / size:15,.1f}{inspection.size_text(nbytes):>13}{ratio:12,.{0 if ratio >= 100 else 1}f}"
        print(f"{name:16}{cells}  {note}".rstrip())


def inspect(
    file: Annotated[Path, tyro.conf.arg(metavar="FILE")],
    /,
    sheet: Path | None = None,
    count: int = 24,
    overwrite: bool = False,
    distortion: str | None = None,
) -> None:
    """Show what a saved buffer or stream memory holds, and write a sheet of its frames.

    Args:
        file: Written by save(). Pickles are never opened.
        sheet: The PNG file to write. By default FILE.png, beside the file.
        count: The observations on the sheet, spread from oldest to newest; 0 writes no sheet.
        overwrite: Replace the PNG file even if it is not an earlier sheet of this file.
        distortion: The import path of the file's distortion function, if it has one and you trust it.
    """
    file, count = file.expanduser(), whole_number("--count", count, 0, 1000)
    saved = inspection.load(file, distortion)
    print(f"{file} ({inspection.size_text(file.stat().st_size)})")
    for name, text in inspection.describe(saved).items():
        print(f"  {name:15}{text}")
    if cells := inspection.cells(saved, count):
        target = sheet.expanduser() if sheet else file.with_name(f"{file.name}.png")
        sheets.write(cells, target, file, overwrite)
        print(f"Wrote the frames of {len(cells)} of them to {target}")
    elif count:
        print("It holds no images, so there is no sheet.")


def convert(
    source: Annotated[Path, tyro.conf.arg(metavar="SOURCE")],
    target: Annotated[Path, tyro.conf.arg(metavar="TARGET")],
    /,
    skip_infos: bool = False,
    distortion: str | None = None,
) -> None:
    """Convert a folder of Minari or Dopamine to a replay's file, or such a file to a folder of Minari.

    Args:
        source: A Minari data set, a folder of Dopamine's checkpoints, or a file written by save().
        target: The new file, or for Minari the new folder, with a name such as pong-v0. It must not exist.
        skip_infos: Leave out the infos of a Minari data set that is read.
        distortion: The import path of the file's distortion function, if it has one and you trust it.
    """
    n_steps = conversion.convert(source.expanduser(), target.expanduser(), not skip_infos, distortion)
    print(f"Wrote {n_steps:,} steps to {target}")


def credentials(folder: Path, /) -> None:
    """Make the files with which a learner and its actors on other machines know each other.

    Args:
        folder: Where to write learner.pem and actor.pem.
    """
    learner, actor = make_credentials(folder)
    print(f"Keep {learner} with the learner, and copy {actor} to each actor. Both are secrets.")


def main(arguments: Sequence[str] | None = None) -> None:
    commands: dict[str, Any] = {
        "estimate": estimate,
        "inspect": inspect,
        "convert": convert,
        "credentials": credentials,
    }
    try:
        tyro.extras.subcommand_cli_from_dict(
            commands,
            prog="compressed-replay",
            description="Estimate a buffer's memory, inspect or convert a saved one, or make credentials for actors.",
            args=arguments,
            config=(tyro.conf.FlagCreatePairsOff,),
        )
    except _MISTAKES as error:
        sys.exit(f"compressed-replay: {' '.join(str(error).split())}")
    except KeyboardInterrupt:
        sys.exit(130)
