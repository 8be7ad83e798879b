import numpy as np
import pytest

from probes import Cache, Schedule, Study, cache, record


def test_an_entry_serves_its_own_key_only(tmp_path):
    values = [Cache(tmp_path).fetch("x", key, lambda n=n: {"n": np.array(n)})["n"] for n, key in enumerate("aba")]
    assert values == [0, 1, 0]


@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: data[:-9] + b"!" + data[-8:]])
def test_a_damaged_entry_is_computed_again(tmp_path, damage):
    arrays = {"noise": np.random.default_rng(0).random(1000)}
    Cache(tmp_path).fetch("x", 0, lambda: arrays)
    (path,) = tmp_path.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(UserWarning, match="damaged"):
        np.testing.assert_array_equal(Cache(tmp_path).fetch("x", 0, lambda: arrays)["noise"], arrays["noise"])


def test_an_interrupted_write_leaves_nothing(tmp_path, monkeypatch):
    def interrupted(path, arrays):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(cache, "_write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        Cache(tmp_path).fetch("x", 0, dict)
    assert not list(tmp_path.iterdir())


def test_a_second_run_repeats_no_work_unless_a_setting_differs(small_study, probe_cache, monkeypatch):
    first = small_study.original().row
    monkeypatch.setattr("probes.recording._play", None)
    monkeypatch.setattr("probes.study.train", None)
    recording = record("pong", 1000, (84, 84), cache=probe_cache)
    assert Study(recording, schedule=small_study.schedule, cache=probe_cache).original().row["f1"] == first["f1"]
    with pytest.raises(TypeError, match="not callable"):
        record("pong", 1000, (84, 84), seed=1, cache=probe_cache)
    with pytest.raises(TypeError, match="not callable"):
        Study(recording, schedule=Schedule(epochs=2), cache=probe_cache).original()
