"""A process forked after JAX has started lacks XLA's threads, and would wait for them for ever.

There, all that can run with NumPy does, and the rest is refused.
"""

import contextlib
import os
import sys
from pathlib import Path

from jaxgd.errors import JaxgdError

_parent_had_threads = False
has_lost_threads = False


def _before_fork() -> None:
    global _parent_had_threads
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # a thread may end meanwhile
            _parent_had_threads |= name.read_text().startswith("tf_")


def _in_child() -> None:
    global has_lost_threads
    has_lost_threads = _parent_had_threads


if sys.platform == "linux":  # elsewhere, workers are spawned by default
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def refuse_if_forked() -> None:
    if has_lost_threads:
        raise JaxgdError(
            "This work must be compiled, which JAX cannot do in a process that was forked after it "
            "started. Start the workers with multiprocessing.get_context('spawn')."
        )
