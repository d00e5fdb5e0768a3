"""The matrix products of a dense layer on a small batch.

Each function binds its tensors and returns the call, so that a loop pays for the checks only once.
The call runs thin_products.c where that applies, and torch's own product elsewhere.
"""

import ctypes
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

Call = Callable[[], object]
_MOST_EXAMPLES = 32  # On larger batches, BLAS is as fast.
_FEWEST_COLUMNS = 16  # The width of a tile.
_WEIGHTS_FOR_THREADS = 2**17  # With fewer, waking a thread costs more than it saves.
_COMPILER = ("gcc", "-O2", "-mavx2", "-mfma", "-fopenmp", "-shared", "-fPIC")


def bind_linear(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> Call:
    """out ``[batch, rows]`` = x ``[batch, columns]`` · weightᵀ + bias"""
    rows, columns = weight.shape
    fits = (out.shape, x.shape[1:], bias.shape) == ((len(x), rows), (columns,), (rows,))
    if not (fits and _is_thin(len(x), columns, out, x, weight, bias)):
        return partial(torch.addmm, bias, x, weight.T, out=out)
    return _bound("linear", out, x, weight, bias, len(x), rows, columns, _threads(rows * columns))


def bind_add_product(
    out: Tensor, a: Tensor, b: Tensor, scale: float = 1.0, factors: Tensor | None = None
) -> Call:
    """out += scale · a·b, value by value times any factors. One axis of ``a`` is the batch."""
    (rows, depth), columns = a.shape, b.shape[1]
    like_out = [out] if factors is None else [out, factors]
    fits = len(b) == depth and all(tensor.shape == (rows, columns) for tensor in like_out)
    is_alike = a.is_cpu and a.dtype == b.dtype
    if fits and is_alike and _is_thin(min(rows, depth), columns, b, *like_out):
        sizes = *a.stride(), rows, depth, columns, _threads(max(rows, depth) * columns)
        return _bound("add_product", out, a, b, factors, float(scale), *sizes)
    if factors is None:
        return partial(out.addmm_, a, b, alpha=scale)
    return lambda: out.addcmul_(a @ b, factors, value=scale)


def _is_thin(examples: int, columns: int, *tensors: Tensor) -> bool:
    is_plain = all(t.is_cpu and t.dtype == torch.float32 and t.is_contiguous() for t in tensors)
    return (
        is_plain and examples <= _MOST_EXAMPLES and columns >= _FEWEST_COLUMNS and bool(library())
    )


def _threads(weights: int) -> int:
    return torch.get_num_threads() if weights >= _WEIGHTS_FOR_THREADS else 1


def _bound(name: str, *arguments: Tensor | float | None) -> Call:
    def in_c(value: Tensor | float | None) -> object:
        if isinstance(value, int | float):
            return ctypes.c_long(value) if isinstance(value, int) else ctypes.c_float(value)
        return None if value is None else ctypes.c_void_p(value.data_ptr())

    call = partial(getattr(library(), name), *map(in_c, arguments))
    vars(call)["tensors"] = arguments  # Their memory must live as long as the addresses.
    return call


@cache
def library() -> ctypes.CDLL | None:
    """The C code, compiled in half a second; ``None`` without gcc or AVX2."""
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return None
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        source, compiled = Path(__file__).with_suffix(".c"), f"{folder}/thin_products.so"
        try:
            subprocess.run([*_COMPILER, source, "-o", compiled], check=True, capture_output=True)
            return ctypes.CDLL(compiled)
        except (OSError, subprocess.CalledProcessError):
            return None
