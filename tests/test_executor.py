"""`pool.executor` with the code that expects a `concurrent.futures.Executor`."""

import asyncio
import concurrent.futures
import contextlib
import os
import time

import numpy as np
import pytest
from conftest import eventually

import gpupool

double = gpupool.fuse(lambda x: 2 * x)


@pytest.fixture
def gate(tmp_path):
    """A context manager that gives a task, which ends only after the block has been left."""

    def wait():
        while not (tmp_path / "open").exists():
            time.sleep(0.01)
        return "opened"

    @contextlib.contextmanager
    def closed():
        try:
            yield wait
        finally:
            (tmp_path / "open").touch()

    return closed


def test_it_is_an_executor(pool):
    with pool.executor as executor:
        assert isinstance(executor, concurrent.futures.Executor)
        assert executor.submit(dict, fn=1, self=2).result() == {"fn": 1, "self": 2}
        assert list(executor.map(pow, [2, 3, 4], [5, 2])) == [32, 9]
        late = executor.submit(time.sleep, 0.2)
    assert late.done()
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)
    assert pool.executor.submit(abs, -1).result() == 1


def test_asyncio_runs_on_while_it_awaits(pool, gate):
    xs = [np.full(8, value, np.float32) for value in range(10)]

    async def main():
        loop, executor = asyncio.get_running_loop(), pool.executor
        with gate() as wait:
            slow = loop.run_in_executor(executor, wait)
            await asyncio.sleep(0.05)
            assert not slow.done()
        assert await slow == "opened"
        with pytest.raises(ZeroDivisionError):
            await asyncio.wrap_future(pool.submit(divmod, 1, 0))
        return await asyncio.gather(*[loop.run_in_executor(executor, double, x) for x in xs])

    np.testing.assert_array_equal(asyncio.run(main()), 2 * np.array(xs))


def test_asyncio_cancels_a_task_that_has_not_started(pool, gate, tmp_path):
    async def main():
        with gate() as wait:
            ahead = [pool.submit(wait) for _ in range(50)]
            future = pool.executor.submit(os.mkdir, tmp_path / "ran")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(asyncio.wrap_future(future), 0.1)
            await asyncio.sleep(0)
            assert future.cancelled()
        await asyncio.gather(*map(asyncio.wrap_future, ahead))

    asyncio.run(main())
    assert not pool.submit(os.path.exists, tmp_path / "ran").result()


def test_wait_and_as_completed(every, gate):
    executor = every.executor
    with gate() as wait:
        slow = executor.submit(wait)
        assert eventually(slow.running)
        failed = executor.submit(divmod, 1, 0)
        for when in (concurrent.futures.FIRST_EXCEPTION, concurrent.futures.FIRST_COMPLETED):
            assert concurrent.futures.wait([slow, failed], 60, when) == ({failed}, {slow})
        in_order = concurrent.futures.as_completed([slow, failed], 60)
        assert next(in_order) is failed
    assert list(in_order) == [slow]


def test_futures_mix_with_those_of_other_executors(pool):
    with concurrent.futures.ThreadPoolExecutor() as threads:
        futures = [each.submit(abs, -n) for n in range(10) for each in (threads, pool.executor)]
        results = [future.result() for future in concurrent.futures.as_completed(futures, 60)]
    assert sorted(results) == sorted([*range(10)] * 2)


def test_shutdown_cancels_only_its_own_futures(pool, gate):
    executor = pool.executor
    with gate() as wait:
        others = [pool.submit(wait) for _ in range(50)]
        own = [executor.submit(abs, n) for n in range(5)]
        executor.shutdown(cancel_futures=True)
        assert all(future.cancelled() for future in own)
        assert concurrent.futures.wait(own, 0).done == set(own)
    assert [future.result() for future in others] == ["opened"] * 50


def test_map_times_out(pool, gate):
    with pool.executor as executor, gate() as wait, pytest.raises(TimeoutError):
        list(executor.map(lambda _: wait(), [1], timeout=0.1))


def test_a_view_keeps_its_options(every):
    worker = every.workers[-1]
    executor = every.options(device=worker).executor
    assert set(executor.map(lambda _: os.getpid(), range(10))) == {worker.pid}


def test_dask_computes_on_it(every):
    dask, da = pytest.importorskip("dask"), pytest.importorskip("dask.array")

    def on_the_device(block):
        import pyopencl.array

        return (pyopencl.array.to_device(gpupool.current().queue, block) * 2).get()

    x = da.arange(1000, chunks=100, dtype=np.float32)
    total, pid = dask.compute(
        x.map_blocks(on_the_device, meta=x._meta).sum(),
        dask.delayed(os.getpid)(),
        scheduler=every.executor,
    )
    assert total == 999_000 and pid in [worker.pid for worker in every.workers]
    with pytest.raises(ZeroDivisionError):
        dask.delayed(divmod)(1, 0).compute(scheduler=every.executor)
