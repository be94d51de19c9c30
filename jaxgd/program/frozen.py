"""The user's function as it was at one moment, whatever they later do to what it reads.

`Frozen` copies what can be copied. A `Fingerprint` of the trace catches a change in the rest.
"""

import dis
import functools
import sys
import sysconfig
import types
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd.errors import InputError
from jaxgd.inputs.sparse import is_sparse
from jaxgd.program.program import Program
from jaxgd.program.purity import is_filled
from jaxgd.program.source import PACKAGE_FOLDER
from jaxgd.program.tracing import Trace
from jaxgd.results import modules, trees

LIBRARY_FOLDERS = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), PACKAGE_FOLDER)
MAX_OBJECTS = 2000  # copied for one function, in about a millisecond. The rest are only checked
MAX_DEPTH = 40  # well inside Python's limit on recursion
MAX_BYTES = 2**28  # of one array. A larger one is only checked, so that memory does not double
PLAIN = {int, float, complex, bool, str, bytes, type(None), types.ModuleType, np.float64}
CALLABLES = (types.FunctionType, types.MethodType, functools.partial)


class Frozen:
    """`function` with copies of its closure, its defaults and the globals that it reads.

    It pickles as `function` does.

    >>> powers = [2]
    >>> frozen = Frozen(lambda x: x ** powers[0])
    >>> powers[0] = 3
    >>> frozen(5)
    25
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__, self._copy = function, snapshot(function)

    def __call__(self, /, *arguments: Any, **named: Any) -> Any:
        return self._copy(*arguments, **named)

    def __reduce__(self) -> tuple[Any, ...]:
        return Frozen, (self.__wrapped__,)


def snapshot(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """A deep copy of arrays, frames, containers, and the user's own functions and objects.

    `copies` are those that exist already, by the id of each original.
    """
    copier = _Copier()
    copier.copies |= copies or {}
    return copier.copy(value, 0)


class _Copier:
    def __init__(self) -> None:
        self.copies: dict[int, Any] = {}
        self.namespaces: dict[int, dict[str, Any]] = {}

    def copy(self, value: Any, depth: int) -> Any:
        if type(value) in PLAIN:
            return value
        if id(value) not in self.copies:
            if len(self.copies) >= MAX_OBJECTS or depth >= MAX_DEPTH:
                return value
            self.copies[id(value)] = value  # what a cycle finds, unless it is replaced in time
            self.copies[id(value)] = self._new(value, functools.partial(self.copy, depth=depth + 1))
        return self.copies[id(value)]

    def _new(self, value: Any, copy: Callable[[Any], Any]) -> Any:
        kind: Any = type(value)
        if isinstance(value, np.ndarray):
            return value.copy("K") if value.nbytes <= MAX_BYTES else value
        if kind is types.FunctionType:
            return self._function(value, copy)
        if kind is types.MethodType:
            return types.MethodType(copy(value.__func__), copy(value.__self__))
        if kind is functools.partial:
            return functools.partial(copy(value.func), *copy(value.args), **copy(value.keywords))
        if kind in (list, tuple):
            return kind(value if set(map(type, value)) <= PLAIN else map(copy, value))
        if kind is dict:
            return {key: copy(item) for key, item in value.items()}
        if isinstance(value, tuple) and hasattr(kind, "_make"):
            return kind._make(map(copy, value))
        if hasattr(kind, "to_numpy") and (hasattr(kind, "clone") or hasattr(kind, "copy")):
            return value.clone() if hasattr(kind, "clone") else value.copy()
        if is_sparse(value) and hasattr(kind, "tocoo"):  # SciPy's; JAX's cannot be written to
            return value.copy()
        if modules.is_nnx(value):
            _, leaves, treedef = trees.flatten(value)
            return treedef.unflatten(leaves)
        if _is_only_attributes(kind):
            twin = self.copies[id(value)] = kind.__new__(kind)
            vars(twin).update({name: copy(item) for name, item in vars(value).items()})
            return twin
        return value

    def _function(self, function: Any, copy: Callable[[Any], Any]) -> Any:
        """Of a library's function, only the functions that it wraps are copied, as in `vmap(f)`."""
        code, old_cells = function.__code__, function.__closure__ or ()
        is_own = not code.co_filename.startswith(LIBRARY_FOLDERS)
        held = {i: cell.cell_contents for i, cell in enumerate(old_cells) if is_filled(cell)}
        if not is_own:
            held = {i: item for i, item in held.items() if isinstance(item, CALLABLES)}
            if not held:
                return function
        scope = function.__globals__
        if is_own:
            basics = {name: scope[name] for name in ("__name__", "__package__") if name in scope}
            scope = self.namespaces.setdefault(id(scope), basics)
        cells = tuple(types.CellType() if i in held else cell for i, cell in enumerate(old_cells))
        twin = self.copies[id(function)] = types.FunctionType(code, scope, closure=cells)
        twin.__defaults__, twin.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        vars(twin).update(vars(function))
        for i, item in held.items():
            cells[i].cell_contents = copy(item)
        if is_own:
            twin.__defaults__ = copy(function.__defaults__)
            twin.__kwdefaults__ = copy(function.__kwdefaults__)
            names, live = _globals_read(code), function.__globals__
            for name in list(live) if names & {"globals", "eval", "exec"} else names:
                if name in live and name not in scope:
                    scope[name] = copy(live[name])
        return twin


@functools.lru_cache(maxsize=1024)
def _globals_read(code: types.CodeType) -> frozenset[str]:
    loads = ("LOAD_GLOBAL", "LOAD_NAME")
    names = frozenset(step.argval for step in dis.get_instructions(code) if step.opname in loads)
    return names.union(*(_globals_read(c) for c in code.co_consts if isinstance(c, types.CodeType)))


@functools.lru_cache(maxsize=1024)
def _is_only_attributes(kind: type) -> bool:
    """Whether this is a class of the user's whose objects hold nothing but their `__dict__`."""

    def is_simple(base: type) -> bool:
        file = getattr(sys.modules.get(base.__module__), "__file__", None) or ""
        special = {"__slots__", "__new__", "__del__"} & vars(base).keys()
        return not (special or file.startswith(LIBRARY_FOLDERS))

    is_plain = kind is not object and kind.__new__ is object.__new__ and kind.__dictoffset__ != 0
    return kind is types.SimpleNamespace or (is_plain and all(map(is_simple, kind.__mro__[:-1])))


class Fingerprint:
    """What a trace computes, apart from its arguments. It is quick to take, and it pickles."""

    def __init__(self, trace: Trace) -> None:
        self._program: Program | None = trace.function.program
        self._form: Any = None
        self._constants = list(map(_checksum, trace.function.data[len(trace.arguments.arrays) :]))

    def form(self) -> Any:
        if self._program is not None:
            self._form, self._program = _plain(self._program.key), None
        return self._form

    def __getstate__(self) -> dict[str, Any]:
        self.form()
        return vars(self)

    def require_same(self, trace: Trace, role: str) -> None:
        """`trace` is a new one on the same arguments, of the function that messages call `role`."""
        now = Fingerprint(trace)
        is_same = self._program == now._program or self.form() == now.form()
        if not is_same or self._constants != now._constants:
            raise InputError(
                f"The {role} no longer computes what it did when this result was made: something "
                "that it reads has changed, such as an attribute of a module or a class. Restore "
                f"that, or pass it to the {role} as an argument and run again."
            )


def _checksum(value: Any) -> int:
    if isinstance(value, jax.Array):
        if not value.is_fully_addressable:
            return 0
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
    return zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)


def _plain(key: Any) -> Any:
    """A program's key without the objects that are new in each trace, such as callbacks."""
    if isinstance(key, tuple):
        return tuple(map(_plain, key))
    if isinstance(key, np.dtype | float | complex):
        return str(key)
    return key if type(key) in (int, bool, str, bytes) else None
