"""First calls and imports, each in a new process: the best of five."""

import subprocess
import sys

import jax

from benchmarks.timing import report

SETUP = (
    "import jax, jaxgd; from benchmarks.peers import *; x, y = line_data(); jax.devices()\n"
    "method = jaxgd.gradient_descent(RATE)"
)


def in_new_process(statement, setup=SETUP):
    code = f"{setup}\nimport time\nstart = time.perf_counter()\n{statement}\n"
    code += "print(time.perf_counter() - start)"
    return min(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))


def main():
    ours = in_new_process("jaxgd.minimize(line, START, (x, y), method=method, steps=STEPS)")
    scan = in_new_process("jax.block_until_ready(optax_scan(line, STEPS)(RATE, START, x, y))")
    target = 1 / 1.5 if jax.__version_info__ < (0, 11) else 1 / 2
    report("A, first call", "optax scan, first call", ours, scan, target)
    report("A, first call", "NumPy loop", ours, in_new_process("numpy_loop(x, y, STEPS)"), 2)
    imports = in_new_process("import jaxgd", ""), in_new_process("import jax", "")
    report("import jaxgd (target: 200 ms more)", "import jax", *imports)
