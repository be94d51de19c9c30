"""How a pass over the rows is cut into blocks, and how those are shared among cores."""

import math
from typing import NamedTuple

from jaxgd.accelerate.fusion import MAX_NUMBERS, suits_a_kernel
from jaxgd.accelerate.kernels import IS_OLD_XLA
from jaxgd.program.program import Program
from jaxgd.program.rows import Pass

# Rows to a block.
# In a kernel, so few let the processor fetch the next block while it computes. With fewer, LLVM
# unrolls a short loop and then fails to vectorise it.
SMALL_BLOCK, SMALL_MATRIX_BLOCK = 128, 64
CACHED_BLOCK = 1024  # where each operation is dispatched; its arrays stay in the first cache
ROWS_PER_CORE = 32_768  # where XLA splits each operation among cores; they stay in the second

# Numbers to a row.
NARROW = 8
WIDEST_SHARED = 1024  # up to here, threads on small blocks beat XLA's products with a vector

MATRIX_BLOCK = 2**18  # numbers; products of matrices need this many to run at full speed
WHOLE_MATRIX = 2**21  # numbers; up to here, a product with a vector is quicker than copying blocks
# A thread takes time to wake, and each of its sums to compile. That pays once an array has so many
# numbers, times the square of the sums in all threads.
THREAD_NUMBERS, FEW_SUMS = 128, 4
# The runtime lends one program no more. An older one takes a kernel to write all that it reads.
MOST_THREADS = 1 if IS_OLD_XLA else 4
CORES_PER_THREAD = 4  # that XLA needs, splitting each operation, to match one thread in a kernel
# A kernel does these one number at a time, and gains less than a second core does.
SLOW = {"lgamma", "atan2"}
SLOW |= {"sin", "cos", "tan", "atan", "pow", "digamma"} if IS_OLD_XLA else {"sinh", "cosh", "erfc"}


class Blocking(NamedTuple):
    rows: int
    threads: int = 1
    is_kernel: bool = False


def choose_blocking(
    one: Pass, program: Program, length: int, own: int, cores: int, is_vmapped: bool
) -> Blocking:
    """For a device with `own` of the data's `length` rows, and `cores` to work on them."""
    ops = [*one.row_wise, *one.reductions]
    shapes = [program.avals[slot].shape for op in ops for slot in op.inputs]
    width = max(math.prod(shape) // length for shape in shapes if length in shape)
    names, sums = {op.name for op in ops}, max(len(one.reductions), FEW_SUMS)
    worth = math.isqrt(own * width // THREAD_NUMBERS) // sums
    threads = 2 ** int(math.log2(min(cores, MOST_THREADS, max(worth, 1))))
    unsuited = names if is_vmapped else {op.name for op in ops if not suits_a_kernel(op, program)}
    widest = WIDEST_SHARED if threads > 1 else MAX_NUMBERS // SMALL_MATRIX_BLOCK

    def even(most: int) -> int:
        return -(-own // -(-own // most))

    if "dot_general" in unsuited or width > (NARROW if unsuited else widest):
        is_cached = own * width <= WHOLE_MATRIX and not unsuited
        return Blocking(own if is_cached else even(max(MATRIX_BLOCK // width, 2 * CACHED_BLOCK)))
    busy = 1 if is_vmapped else min(cores, 2 * own // ROWS_PER_CORE)
    if busy > (1 if names & SLOW else threads * CORES_PER_THREAD):
        return Blocking(even(ROWS_PER_CORE * cores))
    if unsuited:
        return Blocking(min(CACHED_BLOCK, own))
    rows = min(SMALL_BLOCK if width == 1 else SMALL_MATRIX_BLOCK, own)
    return Blocking(rows, min(threads, own // rows), rows * width <= MAX_NUMBERS)
