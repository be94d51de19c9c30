"""From an operation, or an exception, back to the line of the user's code."""

import linecache
import os
import sysconfig
import traceback
from collections.abc import Iterable
from types import CodeType

from jaxgd.program.libraries import JAX_FOLDER
from jaxgd.program.program import Op

PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_NEVER_THE_USER = (PACKAGE_FOLDER, JAX_FOLDER, "<frozen")
_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def call_site(op: Op) -> tuple[CodeType, int] | None:
    """The code object and instruction, in the user's function, that made `op`."""
    if op.source.traceback is None:
        return None
    frames = list(zip(*op.source.traceback.raw_frames()))
    index = _innermost_of_user(code.co_filename for code, _ in frames)
    return None if index is None else frames[index]


def line_of(op: Op) -> str:
    """Where an operation was written, as ", at model.py:12, `return jnp.log(x)`"."""
    if (site := call_site(op)) is None:
        return ""
    code, instruction = site
    line = next(n for start, end, n in code.co_lines() if start <= instruction < end)
    return _quoted(code.co_filename, line or code.co_firstlineno)


def line_of_error(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)[::-1]
    index = _innermost_of_user(frame.filename for frame in frames)
    return "" if index is None else _quoted(frames[index].filename, frames[index].lineno or 0)


def _innermost_of_user(files: Iterable[str]) -> int | None:
    """The first frame outside all libraries, or else the first outside JAX, above jaxgd's own."""
    candidates: list[tuple[bool, int]] = []
    for index, file in enumerate(files):
        if file.startswith(PACKAGE_FOLDER) and candidates:
            break
        if not file.startswith(_NEVER_THE_USER):
            candidates.append((file.startswith(_LIBRARIES), index))
    return min(candidates)[1] if candidates else None


def _quoted(file: str, line: int) -> str:
    text = linecache.getline(file, line).strip()
    name = os.path.basename(file)
    is_cell = name.removesuffix(".py").isdigit()  # Jupyter names each cell's file by a hash
    return (f", on line {line} of the cell" if is_cell else f", at {name}:{line}") + (
        f", `{text}`" if text else ""
    )
