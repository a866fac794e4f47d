"""A batch owns its tasks: when the block is left, none runs and no error is lost."""

import concurrent.futures as futures
import itertools
import pickle
import threading
import time

import numpy as np
import pytest
from conftest import eventually

import gpupool
from gpupool import BatchError, GpuPoolError, PoolClosedError


def slow_inverse():
    return lambda x: time.sleep(0.02) or 1 / x


def test_leaving_waits_for_every_task(every):
    with every.batch() as batch:
        first = batch.submit(slow_inverse(), x=4)
        rest = batch.map(slow_inverse(), [1, 2] * 5)
    assert [future.result(0) for future in (first, *rest)] == batch.results
    assert (batch.results, batch.errors) == ([0.25, *[1, 0.5] * 5], [])


def test_an_empty_batch(pool):
    with pool.batch() as batch:
        assert batch.map(abs, []) == []
    assert batch.results == batch.errors == []


def test_a_result_may_be_used_inside_the_block(pool):
    with pool.batch() as batch:
        size = batch.submit(abs, -3).result()
        batch.submit(np.ones, size)
    assert batch.results[1].tolist() == [1, 1, 1]


def test_the_first_failure_cancels_what_has_not_started(pool, device, tmp_path):
    def task(n):
        (tmp_path / str(n)).touch()
        time.sleep(0.05)
        return 1 / (n - 2)

    with pytest.raises(BatchError, match=r"1 of 200 tasks failed") as caught, pool.batch() as batch:
        jobs = batch.map(task, range(200))
    assert list(caught.value.exceptions) == batch.errors == [jobs[2].exception()]
    assert f"item 2 on {device}" in batch.errors[0].__notes__[0]
    assert batch.results[:3] == [-0.5, -1, None]
    assert jobs[-1].cancelled()
    pool.submit(int).result()
    ran = {int(path.name) for path in tmp_path.iterdir()}
    assert ran == {n for n, job in enumerate(jobs) if not job.cancelled()}


def test_a_failure_ends_the_reading_of_a_generator(pool):
    with pytest.raises(BatchError), pool.batch() as batch:
        batch.map(lambda n: 1 / n, (time.sleep(0.01) or n for n in range(2000)))
    assert len(batch.results) < 2000


def test_on_error_continue_runs_the_rest_and_raises_every_failure(every):
    items = [1, 0, "a", threading.Lock(), 2] * 20
    with pytest.raises(BatchError, match="60 of 100") as caught:  # noqa: SIM117
        with every.batch(on_error="continue") as batch:
            batch.map(lambda x: 1 / x, items)
    assert batch.results == [1, None, None, None, 0.5] * 20
    assert list(map(type, batch.errors)) == [ZeroDivisionError, TypeError, TypeError] * 20
    assert len(pickle.loads(pickle.dumps(caught.value)).exceptions) == 60


def test_except_star_sorts_the_failures(pool):
    seen = []
    try:
        with pool.batch(on_error="continue") as batch:
            batch.map(lambda x: 1 / x, [0, "a", 0])
    except* ZeroDivisionError as group:
        seen.append((type(group), len(group.exceptions)))
    except* TypeError as group:
        seen.append((type(group), len(group.exceptions)))
    assert seen == [(BatchError, 2), (BatchError, 1)]


def test_reading_a_failed_result_inside_the_block_still_gives_one_batch_error(pool):
    with pytest.raises(BatchError) as caught, pool.batch() as batch:
        jobs = batch.map(slow_inverse(), [0] + [1] * 100)
        jobs[-1].result()  # cancelled because the first one failed
    assert list(map(type, caught.value.exceptions)) == [ZeroDivisionError]
    with pytest.raises(BatchError) as caught, pool.batch() as batch:
        batch.submit(slow_inverse(), 0).result()
    assert list(map(type, caught.value.exceptions)) == [ZeroDivisionError]


def test_an_exception_in_the_block_cancels_the_rest_and_mentions_failures(pool):
    with pytest.raises(KeyError, match="1 of 201"), pool.batch(on_error="continue") as batch:
        batch.submit(slow_inverse(), 0).exception()
        jobs = batch.map(slow_inverse(), [1] * 200)
        raise KeyError
    assert all(job.done() for job in jobs)
    assert jobs[-1].cancelled()
    assert len(batch.errors) == 1


def test_a_cancelled_task_is_no_failure(pool):
    with pool.batch() as batch:
        jobs = batch.map(slow_inverse(), [1] * 50)
        assert all(job.cancel() for job in jobs[:-40:-1])
    assert (batch.results, batch.errors) == ([1] * 11 + [None] * 39, [])


def test_a_failure_leaves_other_work_alone(every):
    outside = [every.submit(slow_inverse(), 2) for _ in range(10)]
    with every.batch() as outer:
        outer.map(slow_inverse(), [1] * 10)
        with pytest.raises(BatchError), every.batch() as inner:
            inner.submit(slow_inverse(), 0)
    assert outer.results == [1] * 10
    assert [future.result() for future in outside] == [0.5] * 10


def test_threads_may_add_to_one_batch(every):
    with every.batch() as batch, futures.ThreadPoolExecutor(4) as threads:
        jobs = list(threads.map(lambda n: batch.submit(abs, -n), range(1000)))
    assert [job.result(0) for job in jobs] == sorted(batch.results) == list(range(1000))


def test_a_batch_follows_its_views_options(every):
    worker = every.workers[-1]
    with every.options(device=worker).batch() as batch:
        batch.map(lambda _: gpupool.current().index, range(30))
    assert set(batch.results) == {worker.index}


def test_misuse_is_refused(pool):
    with pytest.raises(ValueError, match='"raise" or "continue"'):
        pool.batch(on_error="ignore")
    batch = pool.batch()
    with pytest.raises(GpuPoolError, match="inside `with"):
        batch.submit(abs, 1)
    with batch:
        with pytest.raises(TypeError, match="must be callable"):
            batch.submit(3)
        with pytest.raises(ValueError, match="different lengths"):
            batch.map(max, [1], [1, 2])
        with pytest.raises(GpuPoolError, match=r"only once.*pool\.batch\(\)"), batch:
            pass
    with pytest.raises(GpuPoolError, match="inside `with"):
        batch.map(abs, itertools.count())
    with pytest.raises(GpuPoolError, match="only once"), batch:
        pass
    assert batch.results == []


def test_terminating_the_pool_ends_the_batch(cpu):
    with gpupool.Pool([cpu]) as pool, pytest.raises(BatchError) as caught, pool.batch() as batch:
        jobs = batch.map(time.sleep, [60] * 3)
        assert eventually(jobs[0].running)
        threading.Thread(target=pool.terminate).start()
    assert set(map(type, caught.value.exceptions)) == {PoolClosedError}


def test_closing_the_pool_inside_the_block_finishes_the_batch(cpu):
    with gpupool.Pool([cpu]) as pool, pool.batch() as batch:
        batch.map(slow_inverse(), [1, 2])
        pool.close()
    assert batch.results == [1, 0.5]
