"""Writes the files that `docker compose up` needs to run a Collector, Prometheus
with our alerts, Jaeger, and Grafana with our dashboards. The Kubernetes
manifests are among them.

If a file in DIR differs from ours, nothing is written without --keep or
--force.

example:
  opscope stack monitoring && cd monitoring && docker compose up

exit status: 0, or 2 if files differ or cannot be written.
"""

# setup.py runs this file to learn what a wheel must carry, so it imports nothing else of ours.
import argparse
import os
import shlex
import sys
from pathlib import Path

PACKAGED_FOLDER = "stack_files"
_GUIDES = ("backend", "alerts", "slowdown", "kubernetes")
_PATTERNS = (
    *("docker-compose.yml", *(f"docs/guides/{name}.md" for name in _GUIDES)),
    *("collector/Dockerfile", "collector/*.yml"),
    *("collector/rules/*.yml", "collector/overlays/*.yml", "collector/kubernetes/**/*.yml"),
    *("grafana/provisioning/*/*.yml", "grafana/dashboards/*.json", "grafana/dashboards/*.yml"),
)
_DEMO_BEGINS = b"\n  # The demo profile "


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="the folder, made if missing")
    existing = parser.add_mutually_exclusive_group()
    existing.add_argument("--keep", action="store_true", help="leave files that differ from ours")
    existing.add_argument("--force", action="store_true", help="replace files that differ")


def run(chosen: argparse.Namespace) -> int:
    folder: Path = chosen.folder
    files = stack_files(_source())
    present = [name for name in files if (folder / name).exists()]
    differing = [name for name in present if (folder / name).read_bytes() != files[name]]
    if differing and not (chosen.keep or chosen.force):
        raise ValueError(
            f"{folder} has its own {', '.join(differing)}; nothing was written"
            " (--keep leaves those, and --force replaces them)"
        )
    umask = os.umask(0o022)  # the containers' users must read these, and they hold no secret
    try:
        for name, content in files.items():
            if name not in present or (chosen.force and name in differing):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(content)
    finally:
        os.umask(umask)
    for name in differing:
        print("Replaced" if chosen.force else "Kept your", name, file=sys.stderr)
    print(f"cd {shlex.quote(str(folder))} && docker compose up")
    return 0


def stack_files(root: Path) -> dict[str, bytes]:
    paths = (path for pattern in _PATTERNS for path in sorted(root.glob(pattern)))
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
    if "docker-compose.yml" not in files:
        raise ValueError(f"the stack's files are not in {root}: install otel-opscope again")
    files["docker-compose.yml"] = files["docker-compose.yml"].partition(_DEMO_BEGINS)[0]
    return files


def _source() -> Path:
    package = Path(__file__).resolve().parents[1]
    packaged = package / PACKAGED_FOLDER
    return packaged if packaged.is_dir() else package.parents[1]  # an editable install's clone
