"""The C code against float64, at every kind of edge of its tiles."""

import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_glorot.models import thin_products
from lightning_glorot.models.thin_products import bind_add_product, bind_linear

SIZES = st.integers(1, 33), st.integers(1, 47), st.integers(1, 70)


def fenced(*shape):
    """Random values with NaN on both sides of them in memory, and a check that those stay."""
    memory = torch.full([torch.Size(shape).numel() + 256], torch.nan)
    values = memory[128:-128].normal_().view(shape)
    return values, lambda: memory[:128].isnan().all() and memory[-128:].isnan().all()


def test_the_c_code_compiles_where_it_should():
    has_avx = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    assert bool(thin_products.library()) == bool(has_avx and shutil.which("gcc"))


@settings(max_examples=150, deadline=None, derandomize=True)
@given(*SIZES, st.booleans())
def test_the_three_products_match_float64_and_stay_inside_their_tensors(
    batch, rows, columns, scaled
):
    torch.manual_seed(0)
    shapes = [(batch, rows)] * 2 + [(batch, columns)] * 2 + [(rows, columns)] * 2 + [(rows,)]
    (y, g, x, of_x, weight, factors, bias), fences = zip(*(fenced(*s) for s in shapes), strict=True)
    w64, g64, x64 = weight.double(), g.double(), x.double()
    expected = [
        x64 @ w64.T + bias,
        of_x + g64 @ w64,
        w64 - 0.3 * (g64.T @ x64) * (factors if scaled else 1),
    ]
    bind_linear(y, x, weight, bias)()
    bind_add_product(of_x, g, weight)()
    bind_add_product(weight, g.T, x, -0.3, factors if scaled else None)()
    torch.testing.assert_close([y, of_x, weight], expected, check_dtype=False, atol=3e-5, rtol=0)
    assert all(is_intact() for is_intact in fences)


@pytest.mark.parametrize(("rows", "columns"), [(301, 509), (4001, 37), (9, 15001)])
def test_the_number_of_threads_changes_no_bit(rows, columns):
    def results(threads):
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        x, g, weight = torch.randn(10, columns), torch.randn(10, rows), torch.randn(rows, columns)
        y, of_x = torch.empty_like(g), torch.zeros_like(x)
        bind_linear(y, x, weight, torch.ones(rows))()
        bind_add_product(of_x, g, weight)()
        bind_add_product(weight, g.T, x)()
        return y, of_x, weight

    if not thin_products.library():
        pytest.skip("needs gcc and AVX2")
    before = torch.get_num_threads()
    try:
        torch.testing.assert_close(results(3), results(1), atol=0, rtol=0)
    finally:
        torch.set_num_threads(before)


def test_without_a_compiler_torch_does_the_work(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(thin_products, "library", thin_products.library.__wrapped__)
    out, x, weight = torch.empty(3, 20), torch.randn(3, 30), torch.randn(20, 30)
    bind_linear(out, x, weight, torch.zeros(20))()
    assert thin_products.library() is None and torch.allclose(out, x @ weight.T, atol=1e-5)


def test_sizes_that_do_not_fit_raise_and_reach_no_c_code():
    with pytest.raises(RuntimeError):
        bind_add_product(torch.zeros(3, 40), torch.zeros(3, 20), torch.zeros(20, 50))()
