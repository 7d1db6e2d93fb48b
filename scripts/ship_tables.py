"""Sweep the built-in ops on this GPU, and write the tables that ship with them."""

import sys

import workbench as wb
from serving_kernels.runtime._tables import shipped

if __name__ == "__main__":
    for name in sys.argv[1:] or wb.ops:
        sweep = wb.sweep(wb.ops[name])
        print(sweep, sweep.export(shipped[name] / f"{sweep.machine.arch}.json"), sep="\n", flush=True)
