"""Results as JSON files that a run fills entry by entry, so that it can resume."""

import json
import os
import platform
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from compressed_replay.storage.files import replacing

FOLDER = Path("docs/results")


def load(name: str, folder: Path = FOLDER) -> dict[str, Any]:
    return json.loads((folder / f"{name}.json").read_text())


def save(name: str, folder: Path, data: dict[str, Any]) -> None:
    with replacing(folder / f"{name}.json") as partial:
        partial.write_text(json.dumps(data, indent=1) + "\n")


def started(name: str, folder: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """What ``folder/name.json`` holds, if anything. Results of other settings are never mixed in."""
    path, settings = folder / f"{name}.json", json.loads(json.dumps(settings))
    data = load(name, folder) if path.exists() else {"hardware": _hardware(), "settings": settings, "results": {}}
    if data["settings"] != settings:
        raise SystemExit(f"{path} holds results for {data['settings']}. Remove it, or choose another --out.")
    return data


def measure(name: str, folder: Path, settings: dict[str, Any], jobs: Mapping[str, Callable[[], Any]]) -> None:
    """Run the jobs that ``folder/name.json`` has no result for."""
    data = started(name, folder, settings)
    for key, job in jobs.items():
        if key not in data["results"]:
            data["results"][key] = job()
            print(key, json.dumps(data["results"][key])[:600], flush=True)
            save(name, folder, data)


def _hardware() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    model = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.processor())
    return f"{model}, {os.cpu_count()} cores"
