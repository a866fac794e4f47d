"""A device out of memory. Its driver allows 64 MiB, and says it is a GPU so that arrays move."""

import numpy as np
import pytest
from faulty_driver import TRICKY, FaultyDriver

import gpupool


@pytest.fixture(scope="module")
def pool(cpu, tmp_path_factory):
    driver = FaultyDriver(tmp_path_factory.mktemp("driver"), cpu, kind="gpu")
    driver.limit_memory(64 << 20)
    with gpupool.Pool([driver.device], retries=0) as pool:
        yield pool
        assert pool.workers[0].restarts == 0


def mebibytes(size, value=1):
    return np.full(size << 18, value, np.int32)


@pytest.mark.parametrize("task", [TRICKY, gpupool.on_device(lambda x: x + x)])
def test_rows_that_fit_only_one_at_a_time(pool, task):
    results = pool.map(task, [mebibytes(20, n) for n in range(6)])
    assert [(y.min(), y.max()) for y in results] == [(2 * n, 2 * n) for n in range(6)]


def test_cached_buffers_and_broadcasts_make_way(pool):
    table = pool.broadcast(mebibytes(20))
    double = gpupool.on_device(lambda x: x + x)
    pool.submit(double, table).result()

    def allocate():
        return gpupool.current().allocator(50 << 20).size

    assert pool.submit(allocate).result() >= 50 << 20
    assert (pool.submit(double, table).result() == 2).all()


def test_a_row_that_cannot_fit_fails_alone_and_says_what_to_do(pool):
    arrays = [mebibytes(size) for size in (1, 40, 1)]
    before, error, after = pool.map(TRICKY, arrays, return_exceptions=True)
    assert isinstance(error, gpupool.DeviceError)
    assert error.code == -4
    assert "map_blocks" in str(error)
    assert (before == 2).all()
    assert (after == 2).all()
    assert (pool.map_blocks(TRICKY, arrays[1], block=1 << 20) == 2).all()


def test_a_task_that_writes_to_a_shared_array_is_not_run_again(pool):
    def add_one(x):
        x += 1
        gpupool.current().allocator(100 << 20)

    x = pool.zeros(1)
    assert isinstance(pool.submit(add_one, x).exception(), gpupool.DeviceError)
    assert x[0] == 1
