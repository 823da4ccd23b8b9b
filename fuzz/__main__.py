"""Fuzzes each target in a process of its own, for a set time. Exits with 1 if any finds a fault.

A fuzzed file must be refused with an error of our own, or else pass through every writer and
exporter and survive saving. An input that fails is kept in `build/fuzz`: replay it with
`fuzz.engine`, and add its kind to `tests/formats/test_fuzz_findings.py`.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from fuzz.targets import TARGETS

parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
parser.add_argument("targets", nargs="*", help=f"any of {', '.join(TARGETS)}; default: all")
parser.add_argument("--seconds", type=int, default=60, help="for each target; default: 60")
parser.add_argument("--folder", type=Path, default=Path("build/fuzz"), help="corpora and findings")
chosen = parser.parse_args()
if unknown := set(chosen.targets) - set(TARGETS):
    parser.error(f"no target is called {min(unknown)!r}")
if chosen.seconds < 1:
    parser.error("--seconds must be at least 1")

failed = False
for name in chosen.targets or TARGETS:
    corpus, log = chosen.folder / name, chosen.folder / f"{name}.log"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(TARGETS[name].seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = [f"-max_total_time={chosen.seconds}", f"-artifact_prefix={corpus}-"]
    options += ["-timeout=20", "-max_len=16384", "-print_final_stats=1"]
    with log.open("w") as output:
        command = [sys.executable, "-m", "fuzz.engine", name, corpus, *options]
        status = subprocess.call(command, stdout=output, stderr=output)
    runs = log.read_text(errors="replace").partition("number_of_executed_units:")[2].split()[:1]
    print(f"{name}: FAILED, see {log}" if status else f"{name}: no fault in {runs[0]} inputs")
    failed |= bool(status)
sys.exit(failed)
