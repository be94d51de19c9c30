"""Decides when a compile repays its wait: by counted work, never by the clock.

Work runs from Python until the time that this is reckoned to have lost, over all calls on the same
program, would have paid for a compile. So no job takes over twice as long as it had to.
"""

import functools
import math
import sys
from collections.abc import Hashable
from dataclasses import dataclass

from jaxgd.program.program import Program
from jaxgd.runtime import forks
from jaxgd.runtime.cache import MAX_COMPILED

# Microseconds, as measured on one CPU core. Only their ratios matter.
FUNCTION_COMPILE, FUNCTION_COMPILE_PER_OP = 40_000, 500
LOOP_COMPILE, LOOP_COMPILE_PER_OP = 100_000, 3000  # for each operation of the cost, before autodiff
TURN, TURN_PER_NUMBER = 30, 2e-3  # what a turn of a loop loses by running from Python
CALL_AS_WORK = 30_000  # numbers, for a call that XLA hands to its threads
SQUARED_FROM = 2000  # operations; XLA's time for a longer program grows as its square
MOST_OPS = 50  # a longer cost is compiled by itself, so that its length no longer slows the loop
ENDLESS = 1e13  # microseconds

forced: bool | None = None  # for tests: True runs all that it can from Python, and False nothing


@dataclass
class Account:
    """`balance` is what a compile would take, less what doing without has lost, at `price` a go."""

    balance: float
    price: float

    def affordable(self, ahead: float) -> int:
        """How many more goes to take from Python, with about so many `ahead`. Once 0, always 0."""
        if forced is not None or forks.has_lost_threads:
            return 0 if forced is False else sys.maxsize
        if self.price * ahead >= self.balance:
            self.balance = 0
            return 0
        return math.ceil(min(self.balance / self.price, sys.maxsize) if self.price else sys.maxsize)

    @property
    def microseconds_left(self) -> float:
        return ENDLESS if forced or forks.has_lost_threads else min(self.balance, ENDLESS)

    def charge(self, goes: float, microseconds: float = 0) -> None:
        self.balance -= self.price * goes + microseconds


def _bulk(operations: int) -> float:
    return operations * (1 + operations / SQUARED_FROM)


def function_account(operations: int, price: float) -> Account:
    return Account(FUNCTION_COMPILE + FUNCTION_COMPILE_PER_OP * _bulk(operations), price)


@functools.lru_cache(maxsize=MAX_COMPILED)
def work_between_calls(program: Program, leaves: int) -> int:
    """What a turn loses, as numbers computed, if only its evaluation of `program` is compiled.

    That is the call itself, passes over the parameters, and what a loop would do only once.
    """
    params = program.inputs[:leaves]
    varying = program.downstream(params)
    fixed = sum(program.work_of(op) for op in program.ops if varying.isdisjoint(op.inputs))
    return CALL_AS_WORK + 4 * sum(program.avals[slot].size for slot in params) + fixed


@functools.lru_cache(maxsize=MAX_COMPILED)
def loop_account(key: Hashable, operations: int, work: int, weight: float) -> Account:
    """For a loop on a cost of so many `operations`, and so much `work`.

    A turn is `weight` times one of plain descent. Its code grows more slowly than that.
    """
    price = weight * (TURN + min(operations, MOST_OPS) + TURN_PER_NUMBER * work)
    return Account(
        weight**0.5 * (LOOP_COMPILE + LOOP_COMPILE_PER_OP * _bulk(10 * operations) / 10), price
    )
