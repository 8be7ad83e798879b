import pytest

from probes import Cache, Schedule, Study, record


@pytest.fixture(scope="session")
def probe_cache(tmp_path_factory):
    return Cache(tmp_path_factory.mktemp("probe_cache"))


@pytest.fixture(scope="session")
def pong(probe_cache):
    """Enough real play for a probe to find the ball."""
    return record("Pong", 6000, cache=probe_cache)


@pytest.fixture(scope="session")
def small_pong(probe_cache):
    return record("Pong", 1000, (84, 84), cache=probe_cache)


@pytest.fixture(scope="session")
def small_study(small_pong, probe_cache):
    return Study(small_pong, schedule=Schedule(learning_rate=0.03, epochs=3), cache=probe_cache)
