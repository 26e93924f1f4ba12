"""A SIMD addition of four words at once, for kernels that numba does not vectorise by itself."""

from collections.abc import Callable
from typing import Any, cast

import numba
from llvmlite import ir
from numba.extending import intrinsic

from fl_chain.sharing.field import P, Words

LANES = 4


def _fold_and_add(_: Any, total: Any, at: Any, words: Any, start: Any) -> Any:
    """Generates the code of `fold_and_add(total, at, words, start)`, which does

    total[at : at + 4] = fold(total[at : at + 4]) + words[start : start + 4]

    The arrays must be contiguous, and no bounds are checked. LLVM picks whatever vector
    instructions the processor has.
    """
    vector = ir.VectorType(ir.IntType(64), LANES)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def pointer(array: int) -> Any:
            data = context.make_array(signature.args[array])(context, builder, values[array]).data
            return builder.bitcast(builder.gep(data, [values[array + 1]]), vector.as_pointer())

        old = builder.load(pointer(0), align=8)
        low, high = builder.and_(old, vector(P)), builder.lshr(old, vector(61))
        added = builder.add(builder.add(low, high), builder.load(pointer(2), align=8))
        builder.store(added, pointer(0), align=8)

    return numba.void(total, numba.int64, words, numba.int64), generate


fold_and_add = cast(Callable[[Words, int, Words, int], None], intrinsic(_fold_and_add))
