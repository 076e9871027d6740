"""Times jreplay beside its peers on JAX's default device, and compiles for devices that are absent.

A peer or a compiler that is not installed is skipped.
"""

import argparse
import json
from pathlib import Path

from tqdm import tqdm

from benchmarks import report
from benchmarks.suites import SUITES, Effort


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--rounds", type=int, default=31, help="turns that each contender gets")
    parser.add_argument("--tiny", action="store_true", help="only check that the benchmark runs")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"))
    args = parser.parse_args(arguments)
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    effort = Effort(rounds=1, shrink=256) if args.tiny else Effort(args.rounds)
    args.out.mkdir(parents=True, exist_ok=True)

    results = {"setting": report.setting()}
    print(report.table([results["setting"]]))
    for name in args.only:
        results[name] = list(tqdm(SUITES[name](effort), name, leave=False, unit="case"))
        table = report.table(results[name]) if results[name] else "Skipped: a package is missing."
        print(f"\n{SUITES[name].__doc__}\n\n{table}", flush=True)
        (args.out / "result.json").write_text(json.dumps(results, indent=2) + "\n")
    if "scaling" in results:
        report.plot_scaling([results], args.out / "scaling.png")
    print(f"\nWrote the results to {args.out}")


if __name__ == "__main__":
    main()
