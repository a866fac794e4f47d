"""The recipes in docs/ecosystem.md, on every device, with their plans kept per worker."""

import ast

import numpy as np
import pytest
from test_docs import ROOT, code_of

import gpupool


@pytest.fixture(scope="module")
def recipes():
    """The page's own functions."""
    page = ast.parse(code_of((ROOT / "docs/ecosystem.md").read_text()))
    page.body = [node for node in page.body if isinstance(node, ast.FunctionDef)]
    names = {"__name__": "__main__", "np": np, "gpupool": gpupool}
    exec(compile(page, "docs/ecosystem.md", "exec"), names)
    return names


def plans(pool, key):
    """For each worker, the identity of what it keeps under a key."""
    found = pool.run_everywhere(lambda: key in (s := gpupool.current().state) and id(s[key]))
    assert all(found)
    return found


@pytest.mark.parametrize("length", [256, 100])
def test_fft(pool, recipes, length):
    pytest.importorskip("reikna")
    noise = np.random.default_rng(0).standard_normal((6, 8, 4 * length), np.float32)
    signals = noise.view(np.complex64)[..., ::2]
    key = ("fft", signals[0].shape, signals.dtype)
    pool.submit(recipes["fft"], signals[0]).result()
    before, untouched = plans(pool, key), signals.copy()
    np.testing.assert_allclose(pool.map(recipes["fft"], signals), np.fft.fft(signals), atol=1e-3)
    np.testing.assert_array_equal(signals, untouched)
    assert plans(pool, key) == before


def test_scan(every, recipes):
    rows = [np.random.default_rng(n).integers(99, size=n, dtype=np.int32) for n in (1, 7, 70_001)]
    every.run_everywhere(recipes["running_total"], rows[0])
    before = plans(every, ("scan", rows[0].dtype))
    for got, row in zip(every.map(recipes["running_total"], rows * 4), rows * 4, strict=True):
        np.testing.assert_array_equal(got, np.cumsum(row))
    assert plans(every, ("scan", rows[0].dtype)) == before


def test_random_numbers_depend_on_the_task_alone(pool, recipes):
    calls = [(seed, stream, 50_000) for seed in (1, 2) for stream in range(3)]
    draws = np.array(pool.starmap(recipes["uniform"], calls))
    before = plans(pool, "philox")
    np.testing.assert_array_equal(pool.starmap(recipes["uniform"], calls[::-1]), draws[::-1])
    assert plans(pool, "philox") == before
    assert draws.min() >= 0 and draws.max() <= 1
    np.testing.assert_allclose(draws.mean(axis=1), 0.5, atol=0.01)
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(len(calls)), atol=0.03)
    assert np.isin(draws[0], draws[1]).mean() < 0.02  # not one stream, shifted


def test_a_new_worker_builds_its_own_plan(cpu, recipes):
    with gpupool.Pool([cpu], max_tasks_per_worker=1) as pool:
        first, second = pool.starmap(recipes["uniform"], [(1, 0, 100)] * 2)
        assert pool.workers[0].restarts
    np.testing.assert_array_equal(first, second)
