"""Run every benchmark that docs/performance.md reports, one after another."""

import subprocess
import sys

BENCHMARK_NAMES = (
    "ingest",
    "audit",
    "latency",
    "traffic",
    "tour",
    "evidence",
    "large_log",
    "reports",
    "evals",
    "soak",
)

for name in BENCHMARK_NAMES:
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
