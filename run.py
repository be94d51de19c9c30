"""Sets up a virtual environment in .venv, and runs a script or module in it.

python run.py examples/line_fit.py
python run.py -m pytest
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

root = Path(__file__).resolve().parent
home = Path(os.environ.get("JAXGD_VENV", root / ".venv"))
python = home / ("Scripts" if os.name == "nt" else "bin") / "python"
extras = {"pytest": "[test]", "benchmarks": "[benchmark]"}
wanted = "".join(extra for name, extra in extras.items() if name in sys.argv[1:3])

if not home.exists():
    venv.create(home, with_pip=True)
subprocess.run([python, "-m", "pip", "install", "-q", "-e", f"{root}{wanted}"], check=True)
sys.exit(subprocess.run([python, *sys.argv[1:]]).returncode)
