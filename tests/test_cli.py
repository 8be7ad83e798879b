"""The compressed-replay command, as a user runs it."""

import pickle
import re
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

from compressed_replay import CompressedReplayBuffer, PrioritizedReplayBuffer, StreamMemory
from compressed_replay.cli import inspection, random_play
from compressed_replay.cli.commands import main
from compressed_replay.cli.projection import Projector

from .streams import ACTIONS, ATARI, atari, fill, synthetic


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def output(capsys):
    def run(command):
        main(command.split())
        return capsys.readouterr().out

    return run


def refusal(command):
    with pytest.raises(SystemExit) as stop:
        main(command.split())
    assert "\n" not in stop.value.code
    return stop.value.code


def saved(name="pong.replay", kind=CompressedReplayBuffer, n_steps=70, **options):
    buffer = kind(100, ATARI, ACTIONS, "cpu", n_envs=2, **options)
    fill(atari("Pong", n_steps, 2), buffer)
    buffer.save(name)
    return buffer


def test_estimate_reports_a_game_beside_sb3(output):
    text = output("estimate ALE/Pong-v5 --steps 300 --buffer-size 1e5 --max-error 16")
    assert re.search(r"SB3 +56,468.0 +5.65 GB", text)
    assert 10 < float(re.search(r"exact +([\d.]+)", text)[1]) < 60
    assert "max_error=16" in text
    assert "rough" in text


def test_estimate_takes_envs_without_images_and_stops_in_time(output):
    text = output("estimate CartPole-v1 --frame-stack 2 --seconds 0")
    assert "float32 (8,)" in text
    assert "no images" in text
    assert int(re.search(r"From (\d+) steps", text)[1]) < 100


@pytest.mark.parametrize(
    ("typed", "shape"), [("ms_pacman", (4, 84, 84)), ("CarRacing-v3", (3, 96, 96)), ("Blackjack-v1", None)]
)
def test_ids_get_the_wrappers_that_training_would(typed, shape):
    assert random_play.make(typed, None, 0)[0].observation_space.shape == shape


def test_play_ends_an_episode_with_its_last_observation():
    steps = list(random_play.play(random_play.make("CartPole-v1", None, 0)[0], 100, np.inf))
    ends = [next_obs for _, next_obs, _, _, done, _ in steps if done[0]]
    assert len(steps) == 100
    assert ends
    assert all(abs(obs[2]) > 0.2 for obs in ends)  # The pole has fallen.


@pytest.mark.parametrize("game", ["Pong", "MsPacman", "Enduro"])
def test_a_fifth_of_a_stream_predicts_its_size(game):
    projector, full = Projector(3000, ATARI, ACTIONS, []), CompressedReplayBuffer(3000, ATARI, ACTIONS, "cpu")
    fill(atari(game, 600), projector)
    fill(atari(game), full)
    assert projector.projections()[1].nbytes == pytest.approx(full.nbytes, rel=0.4)


def test_noise_is_projected_at_its_full_rate():
    arguments = 4000, spaces.Box(0, 255, (4, 64, 64), np.uint8), ACTIONS
    projector, full = Projector(*arguments, []), CompressedReplayBuffer(*arguments, "cpu")
    fill(synthetic((1, 64, 64), 4, 0, 1000, content="noise"), projector)
    fill(synthetic((1, 64, 64), 4, 0, 4000, content="noise"), full)
    assert projector.projections()[1].nbytes == pytest.approx(full.nbytes, rel=0.1)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("estimate Breakuot", "Did you mean Breakout?"),
        ("estimate cartpole", "Did you mean CartPole-v1?"),
        ("estimate CartPole-v9", "v9"),
        ("estimate Blackjack-v1", "not supported"),
        ("estimate Taxi-v3 --frame-stack 2", "Taxi|stack"),
        ("estimate no_such_module:Env-v0", "no_such_module"),
        ("estimate NeedsArguments-v0", "from its id alone"),
        ("estimate Pong --steps 0", "--steps must be"),
        ("estimate Pong --max-error -1", "--max-error must be"),
        ("inspect missing.replay", "No such file"),
        ("inspect .", "directory|Permission"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_mistakes_give_one_line(command, message, monkeypatch):
    spec = gymnasium.envs.registration.EnvSpec("NeedsArguments-v0", lambda size: None)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    assert re.search(message, refusal(command))


@pytest.mark.parametrize("kind", [CompressedReplayBuffer, PrioritizedReplayBuffer])
def test_inspect_shows_what_can_be_sampled(kind, output):
    buffer = saved(kind=kind, n_steps=70)
    text = output("inspect pong.replay --count 5")
    assert kind.KIND in text
    assert "100 of at most 100" in text
    assert f"actions        0 ({(np.asarray(buffer.actions) == 0).sum()} times)" in text
    cells = inspection.cells(inspection.load(Path("pong.replay"), None), 5)
    assert cells[0].caption.startswith("step 20, env 0")
    assert cells[-1].caption.startswith("step 69, env 1")
    np.testing.assert_array_equal(cells[-1].frames, buffer.observations[19, 1])
    sheet = np.asarray(Image.open("pong.replay.png").convert("L"))
    np.testing.assert_array_equal(sheet[18:102, 4:88], buffer.observations[20, 0][0])


@pytest.mark.parametrize(("shape", "dtype"), [((20, 20), np.float32), ((20, 20, 3), np.uint8), ((3, 20, 20), np.int16)])
def test_inspect_shows_a_stream_memory(shape, dtype, output):
    memory = StreamMemory(shape, dtype, eviction="reservoir")
    memory.add(np.random.default_rng(0).integers(200, size=(6, *shape)), [0, 0, 0, 0, 7, 7])
    memory.save("memory")
    text = output("inspect memory --sheet sheets/memory.png")
    assert "0 (4 times), 7 (2 times)" in text
    assert "eviction='reservoir'" in text
    assert Image.open("sheets/memory.png").height > 80


def test_no_sheet_without_frames(output):
    saved(n_steps=0)
    assert "no sheet" in output("inspect pong.replay")
    assert not Path("pong.replay.png").exists()


def test_only_an_earlier_sheet_of_the_same_file_is_replaced(output):
    saved(), saved("other.png")
    Path("notes.png").write_text("Mine.")
    output("inspect pong.replay"), output("inspect pong.replay")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert "--overwrite" in refusal("inspect pong.replay --sheet notes.png")
    assert "--overwrite" in refusal("inspect other.png --sheet pong.replay.png")
    assert "being inspected" in refusal("inspect other.png --sheet other.png --overwrite")
    assert ".png" in refusal("inspect other.png --sheet pong.replay --overwrite")
    assert before == {path: path.read_bytes() for path in Path().iterdir()}
    output("inspect pong.replay --sheet notes.png --overwrite")
    assert Image.open("notes.png").format == "PNG"


def test_pickles_and_cut_files_are_refused():
    Path("buffer.pkl").write_bytes(pickle.dumps(saved()))
    Path("cut.replay").write_bytes(Path("pong.replay").read_bytes()[:-9])
    assert "load_replay_buffer" in refusal("inspect buffer.pkl")
    assert "damaged" not in refusal("inspect buffer.pkl")
    assert "cut short" in refusal("inspect cut.replay")
