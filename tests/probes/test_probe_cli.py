import json

import pytest
from PIL import Image

from probes.cli import main

QUICK = ["--steps", "1000", "--size", "84x84", "--learning-rate", "0.03", "--epochs", "3"]


def test_a_run_prints_tables_and_writes_json_and_pictures(tmp_path, probe_cache, capsys):
    settings = ["--settings", "exact", "downscale=12", "jpeg", "reshuffled"]
    main(
        ["--game", "PongNoFrameskip-v4", "--out", str(tmp_path), "--cache", str(probe_cache.folder), *QUICK, *settings]
    )
    original, majority, exact, downscaled, jpeg, reshuffled = json.loads((tmp_path / "probes.json").read_text())
    assert [row["setting"] for row in (original, majority, exact)] == ["original", "majority", "exact"]
    assert 0 < majority["f1"] < original["f1"] == exact["f1"] < 1
    assert downscaled["f1"] < original["f1"] and downscaled["largest_error"] > 32
    assert jpeg["bytes_per_frame"] < 1.1 * exact["bytes_per_frame"] < original["bytes_per_frame"] == 84 * 84
    assert 0 < abs(reshuffled["change"]) < 0.1
    assert reshuffled["trained_on_originals"]["change"] == 0
    printed = capsys.readouterr().out
    for expected in ("| ball_x", "**small_object**", f"{100 * original['f1']:.1f} ("):
        assert expected in printed
    for name in ("f1.png", "frames.png"):
        assert Image.open(tmp_path / name).convert("L").getextrema() == (0, 255)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--game", "pnog"], r"Unknown game 'pnog'. Known games: Asteroids, .* YarsRevenge"),
        (["--game", "pong", "--steps", "10"], "steps must be at least 650"),
        (["--game", "pong", "--settings", "webp=3"], "Unknown setting 'webp=3'. Settings are exact"),
        (["--game", "pong", "--settings", "jpeg=5,force"], "Unknown setting"),
        (["--game", "pong", "--settings", "max_error=1.5"], "whole number from 1 to 255"),
        (["--game", "pong", "--settings", "max_mse=nan"], "max_mse must be a number"),
        (["--game", "pong", "--settings", "jpeg", "exact"], "there is none"),
        (["--game", "pong", "--features", "resnet"], "features must be pixels"),
        (["--game", "pong", "--features", "missing.zip"], "no saved DQN at missing.zip"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(arguments, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        main([*arguments, "--out", str(tmp_path)])
    assert not list(tmp_path.iterdir())
