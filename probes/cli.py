"""The command line: ``python -m probes``."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import tyro

from compressed_replay.atari import game_name
from probes import plots, report
from probes.cache import Cache
from probes.choices import Choice, parse_choices
from probes.encoders import dqn_encoder, random_cnn
from probes.features import Pixels, View
from probes.labels import GAMES, PAPER_GAMES
from probes.linear import Schedule
from probes.recording import record
from probes.report import Row
from probes.study import Study


@dataclass(frozen=True)
class Options:
    """Measure how much game state linear probes can read from frames, before and after compression."""

    game: tuple[str, ...]
    """One or more games, or "all" for the 22 of the AtariARI paper."""
    steps: int = 50_000
    """Steps of random play to collect."""
    out: Path = Path("runs/probes")
    """The folder for probes.json and the pictures. Several games get a folder each inside it."""
    settings: tuple[str, ...] = ("exact", "max_error=32,force", "downscale")
    """Any of exact, max_error=N, max_mse=X (add ",force" to force the neural levels), jpeg=QUALITY and
    downscale=FACTOR. jpeg or downscale alone matches the size of the buffer setting before it. reshuffled trains
    on the originals again in another order, to show how much F1 moves by chance."""
    size: Literal["210x160", "84x84"] = "210x160"
    """The protocol's frames, or the agent's."""
    features: str = "pixels"
    """What the probes read: pixels, random_cnn, or the path of a DQN's .zip file."""
    seed: int = 0
    """Decides the play, the split and the order of batches."""
    cache: Path | None = None
    """The folder for recordings, reconstructions and probes; by default, cache inside the output folder."""
    schedule: Annotated[Schedule, tyro.conf.arg(name="")] = field(default_factory=Schedule)


def run(options: Options) -> None:
    names = [name for typed in options.game for name in (PAPER_GAMES if typed.lower() == "all" else [typed])]
    games = list(dict.fromkeys(game_name(name, GAMES) for name in names))
    if not games:
        raise ValueError(f"Name at least one game. Known games: {', '.join(GAMES)}.")
    choices = parse_choices(options.settings)
    height, width = map(int, options.size.split("x"))
    view = _view(options.features, (height, width), options.seed)
    cache = Cache(options.cache or options.out / "cache")
    options.out.mkdir(parents=True, exist_ok=True)
    rows: list[Row] = []
    for game in games:
        recording = record(game, options.steps, (height, width), options.seed, cache)
        folder = options.out / game if len(games) > 1 else options.out
        rows += _probe_game(Study(recording, view, options.schedule, options.seed, cache), choices, folder)
        report.write_rows(options.out / "probes.json", rows)
        del recording  # Gigabytes: free them before the next game's arrive.
    print(f"Wrote {options.out / 'probes.json'}")


def _view(features: str, shape: tuple[int, int], seed: int) -> View:
    if features == "pixels":
        return Pixels()
    if features == "random_cnn":
        return random_cnn(shape, seed)
    if features.endswith(".zip"):
        return dqn_encoder(Path(features), shape)
    raise ValueError(f"features must be pixels, random_cnn or the path of a DQN's .zip file, but is {features!r}.")


def _probe_game(study: Study, choices: list[Choice], folder: Path) -> list[Row]:
    split = study.split
    print(
        f"{study.recording.game}: {len(split.train):,} training, {len(split.validation):,} validation and "
        f"{len(split.test):,} test frames; {len(study.variables)} of {len(study.recording.variables)} variables",
        flush=True,
    )
    results = [study.original(), study.majority()]
    bytes_to_match = 0.0
    for choice in choices:
        results.append(choice.probe(study, bytes_to_match))
        row = results[-1].row
        if choice.uses_buffer:
            bytes_to_match = row["bytes_per_frame"]
        print(f"  {row['setting']}: {row['bytes_per_frame']:,.1f} B a frame, F1 {report.points(row['f1'])}", flush=True)
    rows = [result.row for result in results]
    report.write_rows(folder / "probes.json", rows)
    plots.plot_f1(rows, folder / "f1.png")
    plots.plot_frames(results, folder / "frames.png")
    print(f"\n{report.variables_table(rows)}\n\n{report.settings_table(rows)}\n", flush=True)
    return rows


def main(arguments: list[str] | None = None) -> None:
    try:
        run(tyro.cli(Options, args=arguments, prog="python -m probes"))
    except (ValueError, OSError) as error:
        raise SystemExit(f"Error: {error}") from error
    except KeyboardInterrupt:
        raise SystemExit("Interrupted. The same command resumes after the last finished play or probe.") from None
