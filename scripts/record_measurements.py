"""Run the measure_* scripts, all or those named, and put what each prints into docs/performance.md. Most need a GPU."""

import sys
from pathlib import Path

from scripts._markdown import filled
from scripts._measuring import output_of, require_gpu
from scripts._paths import PERFORMANCE

SCRIPTS = sorted(path.stem for path in Path(__file__).parent.glob("measure_*.py"))


def record(scripts: list[str]) -> None:
    if unknown := set(scripts) - set(SCRIPTS):
        raise SystemExit(f"{min(unknown)} is not one of: {', '.join(SCRIPTS)}")
    if scripts != ["measure_rebalance"]:
        require_gpu()
    for script in scripts:
        print(text := output_of(script), flush=True)
        PERFORMANCE.write_text(filled(PERFORMANCE, script, text))


if __name__ == "__main__":
    record(sys.argv[1:] or SCRIPTS)
