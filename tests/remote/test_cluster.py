import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from compressed_replay.remote import place_actors

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def test_no_cluster_is_started_unasked():
    with pytest.raises(RuntimeError, match=r"ray\.init"):
        place_actors(print, 1)


def test_ray_restarts_an_actor_that_is_killed(tmp_path):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], check=False).returncode:
        pytest.skip("Ray is only run in a network namespace of its own, and none can be made here.")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")  # Without one, Ray asks cloud metadata services.
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    environment |= {"HOME": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2])}
    environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = [*ISOLATED, sys.executable, "-m", "tests.remote.ray_cluster", str(tmp_path)]
    assert subprocess.run(command, env=environment, timeout=240, check=False).returncode == 0
