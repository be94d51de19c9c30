"""Proves, by allow-list, that a Python function is pure, and lists all that it reads.

A function passes if it does only arithmetic, loops and calls, on plain values, small NumPy arrays,
JAX's array functions, optax's, and others that pass. Most small models do. Nothing else does.
"""

import builtins
import dis
import functools
import math
import os
import sys
import types
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jaxgd.program.libraries import JAX_FOLDER
from jaxgd.program.source import PACKAGE_FOLDER

MAX_BYTES = 2**18  # of one array; comparing more would take as long as a trace
MAX_VALUES = 200  # and so would walking more values than this
OPCODES = (
    *("BINARY_", "BUILD_", "CALL", "COMPARE_OP", "CONTAINS_OP", "COPY", "DICT_", "END_FOR"),
    *("FOR_ITER", "GET_ITER", "JUMP", "KW_NAMES", "LIST_", "LOAD_CLOSURE", "LOAD_CONST"),
    *("LOAD_FAST", "LOAD_SMALL_INT", "MAKE_", "MAP_ADD", "NOP", "NOT_TAKEN", "POP_", "PRECALL"),
    *("PUSH_NULL", "RERAISE", "RESUME", "RETURN_", "SET_FUNCTION_ATTRIBUTE", "STORE_FAST"),
    *("STORE_SUBSCR", "SWAP", "TO_BOOL", "UNARY_", "UNPACK_", "YIELD_VALUE"),
)
ATTRIBUTES = {"T", "shape", "size", "ndim", "dtype", "real", "imag", "astype", "reshape", "ravel"}
ATTRIBUTES |= {"sum", "mean", "std", "var", "min", "max", "prod", "cumsum", "dot", "clip", "conj"}
ATTRIBUTES |= {"at", "set", "add", "get", "items", "keys", "values", "append", "squeeze", "flatten"}
BUILTINS = {"abs", "dict", "enumerate", "float", "int", "len", "list", "map", "max", "min", "range"}
BUILTINS |= {"reversed", "sum", "tuple", "zip"}
MODULES = ("jax.numpy", "jax.nn", "jax.scipy.special", "jax.scipy.stats", "jax.scipy.linalg")
IMPURE = ("load", "save", "fromfile", "print", "array_str", "array_repr")  # parts of names there

Read = tuple[bool, str, tuple[str, ...]]  # whether it is a global, its name, and then attributes


class Unproved(Exception):
    pass


class Reader:
    """`reader(value)` is equal for two values only if no pure function can tell them apart.

    A wrapper of ours declares all that its call depends on, as an attribute `reads`.
    """

    def __init__(self) -> None:
        self._left = MAX_VALUES  # which also ends a function that calls itself

    def __call__(self, value: Any) -> Any:
        kind: Any = type(value)
        if (left := self._left) == 0:
            raise Unproved
        self._left = left - 1
        if value is None or kind in (bool, int, str):
            return kind, value
        if kind in (float, complex):
            return kind, repr(value)
        if kind in (tuple, list) or (kind.__module__.startswith("optax.") and _is_named(value)):
            return kind, *map(self, value)
        if id(value) in _pure_functions(len(sys.modules)):
            return id(value)
        if kind is dict:
            return kind, *map(self, value), *map(self, value.values())
        if kind is np.ndarray or (isinstance(value, np.number) and kind is value.dtype.type):
            if value.nbytes <= MAX_BYTES and value.dtype.kind in "biufc":
                return kind, value.dtype, value.shape, value.strides, value.tobytes()
        elif kind is types.FunctionType:
            code = value.__code__
            if code.co_filename.startswith(_optax_folder()):  # which read no state but their own
                closure = value.__closure__ or ()
                cells = [cell.cell_contents for cell in closure if is_filled(cell)]
                return code, *map(self, (cells, value.__defaults__, value.__kwdefaults__))
            if not code.co_filename.startswith(PACKAGE_FOLDER):
                return self._function(value)
            if "reads" in vars(value):
                return code, self(value.reads)
        elif kind.__module__.startswith("jaxgd.") and "reads" in vars(kind):
            return kind, self(value.reads)
        raise Unproved

    def _function(self, function: Any) -> Hashable:
        code = function.__code__
        if (reads := _reads(code)) is None or vars(function):
            raise Unproved
        found = [function.__defaults__, function.__kwdefaults__]
        try:
            for is_global, name, attributes in reads:
                if not is_global:
                    value = function.__closure__[code.co_freevars.index(name)].cell_contents
                elif (value := function.__globals__.get(name, Unproved)) is Unproved:
                    value = function.__builtins__[name]
                while attributes and type(value) is types.ModuleType:
                    value, attributes = vars(value)[attributes[0]], attributes[1:]
                found.append(value if ATTRIBUTES.issuperset(attributes) else Unproved)
        except (KeyError, ValueError):  # a name with no value
            raise Unproved from None
        return code, code.co_filename, *map(self, found)


def is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


def _is_named(value: Any) -> bool:
    return isinstance(value, tuple) and not getattr(value, "__dict__", None)


def _optax_folder() -> tuple[str, ...]:
    """None until it is imported."""
    return tuple(folder + os.sep for folder in getattr(sys.modules.get("optax"), "__path__", ()))


@functools.lru_cache(maxsize=1024)
def _reads(code: types.CodeType) -> tuple[Read, ...] | None:
    """What the code takes from outside itself, or None if it does what is not on the lists."""
    reads: list[Read] = []
    is_chained = False  # whether the top of the stack is the last of `reads`
    for step in dis.get_instructions(code):
        name, is_outer = step.opname, step.argval in code.co_freevars
        is_chained &= not step.is_jump_target
        if name == "LOAD_GLOBAL" or (name == "LOAD_DEREF" and is_outer):
            reads.append((name == "LOAD_GLOBAL", step.argval, ()))
            is_chained = True
        elif name in ("LOAD_ATTR", "LOAD_METHOD") and is_chained:
            reads[-1] = (*reads[-1][:2], (*reads[-1][2], step.argval))
        elif name != "EXTENDED_ARG":
            is_chained = False
            is_attribute = name in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in ATTRIBUTES
            is_own_cell = name in ("LOAD_DEREF", "STORE_DEREF") and not is_outer
            if not (is_attribute or is_own_cell or name.startswith(OPCODES)):
                return None
    for inner in (const for const in code.co_consts if isinstance(const, types.CodeType)):
        if (found := _reads(inner)) is None:
            return None
        reads += [read for read in found if read[0] or read[1] in code.co_freevars]
    return tuple(dict.fromkeys(reads))


_kept: dict[int, Any] = {}  # alive, so that no other object can take one of their ids


@functools.lru_cache(maxsize=1)
def _pure_functions(modules_loaded: int) -> dict[int, Any]:
    """By id. It is made again after an import, which may have brought one of `MODULES`."""
    found: list[Any] = [jax.vmap, np.arange, np.array, np.eye, np.linspace, np.ones, np.zeros]
    found += [vars(builtins)[name] for name in BUILTINS]
    found += [f for f in vars(np).values() if type(f) is np.ufunc]
    found += [f for f in vars(math).values() if type(f) is types.BuiltinFunctionType]
    for module in [name for name in list(sys.modules) if name.startswith(MODULES)]:
        for name, value in vars(sys.modules[module]).items():
            file = value.__code__.co_filename if type(value) is types.FunctionType else JAX_FOLDER
            is_public = not name.startswith("_") and not any(part in name for part in IMPURE)
            if callable(value) and is_public and file.startswith(JAX_FOLDER):
                found.append(value)
    _kept.update({id(function): function for function in found})
    return _kept
