"""ClusterPool on a real Dask cluster of worker processes, on loopback."""

import asyncio
import concurrent.futures
import contextlib
import functools
import os
import signal
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import pytest
from conftest import eventually

import gpupool

distributed = pytest.importorskip("distributed")

import dask.array as da  # noqa: E402

from gpupool.dask import ClusterPool  # noqa: E402
from gpupool.dask.cluster import Cluster  # noqa: E402
from gpupool.dask.registrar import share  # noqa: E402

# Dask keeps threads, sockets and a resource tracker. `client` checks what gpupool leaves.
pytestmark = [
    pytest.mark.third_party_leaks,
    pytest.mark.filterwarnings("ignore:Port 8787 is already in use"),
]

KERNEL = gpupool.Kernel("""
    kernel void affine(global const float *x, global const float *b, global float *y) {
        size_t i = get_global_id(0);
        y[i] = 2 * x[i] + b[i];
    }""")
KINDS = {
    "plain": lambda x, b: 2 * x + b,
    "on_device": gpupool.on_device(lambda x, b: 2 * x + b),
    "kernel": KERNEL,
    "fuse": gpupool.fuse(lambda x, b: 2 * x + b),
}
every_kind = pytest.mark.parametrize("task", KINDS.values(), ids=KINDS)


def ramp(length, start=0):
    return np.arange(start, start + length, dtype=np.float32)


def local_cluster(workers):
    return distributed.LocalCluster(
        n_workers=workers,
        threads_per_worker=2,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        memory_limit=0,
    )


def traces(client):
    """What the pools on a cluster hold, on its scheduler and on its workers."""
    scheduler = client.cluster.scheduler
    names = [*scheduler.plugins, *scheduler.worker_plugins, *scheduler.handlers]
    found = [name for name in names if name.startswith("gpupool")]

    def on_worker(dask_worker):
        plugins = [name for name in dask_worker.plugins if name.startswith("gpupool")]
        return plugins + [child.pid for child in psutil.Process().children()]

    return found + [each for held in client.run(on_worker).values() for each in held]


@pytest.fixture(scope="module")
def spare_cluster():
    with local_cluster(2) as cluster, distributed.Client(cluster, set_as_default=False) as client:
        yield client


@pytest.fixture
def client(spare_cluster):
    """A cluster of two Dask workers with no pool, which a test may harm."""
    spare_cluster.wait_for_workers(2, timeout=60)
    before = set(threading.enumerate())
    yield spare_cluster
    assert eventually(
        lambda: not [t for t in {*threading.enumerate()} - before if "gpup" in t.name]
    )
    assert eventually(lambda: not traces(spare_cluster)), traces(spare_cluster)


@pytest.fixture(scope="module")
def shared():
    with (
        local_cluster(2) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        ClusterPool(client, devices="cpu") as pool,
    ):
        yield pool, client


@pytest.fixture
def cluster_pool(shared):
    return shared[0]


@pytest.fixture
def compute(shared):
    return functools.partial(shared[1].compute, sync=True)


def where(_=None):
    time.sleep(0.05)
    return os.getppid(), os.getpid()


def wait_for_file(path):
    Path(f"{path}.pid").write_text(f"{os.getpid()}\n")
    while not os.path.exists(path):
        time.sleep(0.01)


def pid_waiting_for(path):
    note = Path(f"{path}.pid")
    assert eventually(lambda: note.exists() and note.read_text().endswith("\n"), 60)
    return int(note.read_text())


def gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


@every_kind
def test_every_call_takes_every_kind_of_task(cluster_pool, task):
    pool, xs, b = cluster_pool, [ramp(100, start) for start in range(20)], ramp(100, 7)
    bs, expected = [b] * len(xs), [2 * x + b for x in xs]
    with pool.batch() as batch:
        batch.map(task, xs, bs)
    for got in (
        pool.map(task, xs, bs),
        pool.map(task, xs, pool.broadcast(b)),
        pool.map(functools.partial(task, b=b), xs),
        pool.starmap(task, zip(xs, bs, strict=True)),
        list(pool.imap(task, iter(xs), bs)),
        sorted(pool.imap_unordered(task, xs, bs), key=sum),
        [future.result() for future in [pool.submit(task, x, b=b) for x in xs]],
        list(pool.executor.map(task, xs, bs)),
        batch.results,
    ):
        np.testing.assert_array_equal(got, expected, strict=True)

    x, b = ramp(1000), ramp(1000, 5)
    np.testing.assert_array_equal(pool.map_blocks(task, x, b, block=128), 2 * x + b, strict=True)
    joined = pool.map_reduce(task, x, b, combine=np.append, block=128)
    np.testing.assert_array_equal(joined, 2 * x + b, strict=True)


def test_work_reaches_every_dask_worker_even_with_a_broadcast(cluster_pool):
    handle = cluster_pool.broadcast(np.ones(1 << 20))
    places = cluster_pool.map(lambda i, table: where(), range(40), handle)
    assert len(set(places)) == 2


def test_small_rows_share_dask_tasks(shared):
    pool, client = shared
    before = client.cluster.scheduler.n_tasks
    assert pool.map(abs, range(-5000, 0)) == list(range(5000, 0, -1))
    assert client.cluster.scheduler.n_tasks - before < 2500


LAYOUTS = {
    "strided": ramp(60)[::3],
    "fortran": np.asfortranarray(ramp(12).reshape(3, 4)),
    "0-d": np.array(2.5),
    "empty": np.empty((0, 3)),
    "read-only": np.broadcast_to(ramp(4), (3, 4)),
    "big-endian strided": np.arange(10, dtype=">i4")[::2],
    "structured": np.array([(1, 2.5)], "i2,f8"),
    "datetime": np.arange(5).astype("M8[s]"),
    "masked": np.ma.masked_less(ramp(5), 2),
    "object": np.array([None, "a"]),
}


@pytest.mark.parametrize("array", LAYOUTS.values(), ids=LAYOUTS)
def test_layout_does_not_change_the_answer(cluster_pool, array):
    bare = cluster_pool.submit(lambda x: x, array).result()
    nested = cluster_pool.submit(lambda d: [d["x"]], {"x": array}).result()[0]
    for got in (bare, nested):
        assert (type(got), got.dtype, got.shape) == (type(array), array.dtype, array.shape)
        assert got.tolist() == array.tolist()
        assert got.flags.writeable and got.flags.aligned


def test_large_arrays_travel_without_a_warning(cluster_pool):
    x = ramp(5 << 20)
    with warnings.catch_warnings(action="error", category=UserWarning):
        np.testing.assert_array_equal(cluster_pool.submit(np.negative, x).result(), -x)


def test_a_buffer_can_be_reused_and_written_to(cluster_pool):
    def bump(x):
        x += 1
        return x[0]

    buffer, futures = np.zeros(10), []
    for frame in range(30):
        buffer[:] = frame
        futures.append(cluster_pool.submit(bump, buffer))
    assert [future.result() for future in futures] == list(range(1, 31))


def test_a_second_call_sees_a_changed_closure(cluster_pool):
    table = np.zeros(1 << 17)
    for value in (1, 2):
        table[:] = value
        assert cluster_pool.map(lambda i: table[i], range(6)) == [value] * 6


def test_a_broadcast_is_sent_once_and_freed(shared):
    pool, client = shared
    plugins = client.cluster.scheduler.worker_plugins
    before, source = set(plugins), ramp(1000)
    handle = pool.broadcast(source)
    source[:] = 0
    seen = pool.map(lambda i, b: (os.getpid(), id(b), b[i], b.flags.writeable), range(50), handle)
    assert [each[2:] for each in seen] == [(i, False) for i in range(50)]
    assert len({each[:2] for each in seen}) == len({each[0] for each in seen})
    [name] = set(plugins) - before

    pool.release(handle)
    holders = lambda: client.run(lambda dask_worker: name in dask_worker.plugins)  # noqa: E731
    assert eventually(lambda: name not in plugins and not any(holders().values()))
    with pytest.raises(ValueError, match="released"):
        pool.submit(len, handle).result()


def test_writes_that_could_not_arrive_are_refused(cluster_pool):
    shared = gpupool.Pool().zeros(8, np.float32)
    with pytest.raises(TypeError, match=r"cannot write .* x\.copy\(\)"):
        cluster_pool.submit(np.ndarray.fill, shared, 1).result()
    cluster_pool.map_blocks(KERNEL, shared, ramp(8), out=shared, block=3)
    np.testing.assert_array_equal(shared, ramp(8))


def test_an_error_keeps_its_type_and_says_where(cluster_pool):
    def invert(x):
        return 1 / x

    with pytest.raises(ZeroDivisionError) as raised:
        cluster_pool.map(invert, [2, 1, 0, 4])
    assert "invert" in [entry.name for entry in raised.traceback]
    notes = "\n".join(raised.value.__notes__)
    assert "item 2 on device" in notes and "Dask worker tcp://127.0.0.1" in notes

    got = cluster_pool.map(invert, [2, 0, 4], return_exceptions=True)
    assert (got[0], type(got[1]), got[2]) == (0.5, ZeroDivisionError, 0.25)
    with pytest.raises(gpupool.BatchError), cluster_pool.batch(on_error="continue") as batch:
        batch.map(invert, [2, 0, 4])
    assert batch.results == [0.5, None, 0.25]
    with pytest.raises(gpupool.BuildError, match="nonsense"):
        cluster_pool.submit(gpupool.Kernel("kernel void k() { nonsense; }")).result()


def test_what_cannot_travel_fails_alone(cluster_pool):
    class Fragile:
        def __reduce__(self):
            return int, ("no number",)

    got = cluster_pool.map(str, [1, threading.Lock(), Fragile(), 4], return_exceptions=True)
    assert [type(each) for each in got] == [str, TypeError, ValueError, str]


def test_an_endless_input_is_read_a_bounded_way_ahead(cluster_pool):
    source = iter(range(10**9))
    results = cluster_pool.imap(abs, source)
    assert [next(results) for _ in range(5)] == list(range(5))
    results.close()
    assert next(source) < 10_000


def test_a_done_callback_may_submit_and_wait(cluster_pool):
    inner = concurrent.futures.Future()
    cluster_pool.submit(time.sleep, 0.1).add_done_callback(
        lambda _: inner.set_result(cluster_pool.submit(abs, -3).result())
    )
    assert inner.result(60) == 3


def test_a_task_knows_its_block(cluster_pool, compute):
    def positions(x):
        span = gpupool.current().block
        return np.arange(span.start, span.stop)

    for x in (np.zeros(100), da.zeros(100, chunks=30)):
        got = cluster_pool.map_blocks(positions, x, halo=3, boundary="wrap", block=8)
        np.testing.assert_array_equal(compute(got), np.arange(100))


@every_kind
def test_a_dask_array_gives_a_dask_array(cluster_pool, compute, task):
    x, b = ramp(1000), ramp(1000, 3)
    got = cluster_pool.map_blocks(task, da.from_array(x, chunks=300), b)
    assert isinstance(got, da.Array) and (got.dtype, got.chunks) == (
        x.dtype,
        ((300,) * 3 + (100,),),
    )
    np.testing.assert_array_equal(compute(got), 2 * x + b, strict=True)


def smooth(x, radius, axis):
    return sum(np.roll(x, shift, axis) * (shift + 10) for shift in range(-radius, radius + 1))


@pytest.mark.parametrize("boundary", [None, "constant", "reflect", "wrap", "linear_ramp", "median"])
@pytest.mark.parametrize(
    ("shape", "chunks", "axis", "halo", "block"),
    [((41,), 10, 0, 2, 4), ((5, 30), (2, 7), -1, 3, 5), ((20, 3), 2, 0, 5, 1), ((3,), 1, 0, 7, 2)],
)
def test_a_dask_array_gives_what_a_numpy_array_does(
    cluster_pool, compute, shape, chunks, axis, halo, block, boundary
):
    x = np.random.default_rng(0).integers(100, size=shape).astype(float)
    task = functools.partial(smooth, radius=halo, axis=axis)
    cut = {"axis": axis, "halo": halo, "boundary": boundary, "block": block}
    got = compute(cluster_pool.map_blocks(task, da.from_array(x, chunks=chunks), **cut))
    np.testing.assert_array_equal(got, cluster_pool.map_blocks(task, x, **cut), strict=True)
    if boundary:
        widths = [(halo, halo) if each == axis % x.ndim else (0, 0) for each in range(x.ndim)]
        padded = task(np.pad(x, widths, boundary))
        np.testing.assert_array_equal(got, padded.take(range(halo, halo + shape[axis]), axis))


def test_a_dask_array_with_several_results_and_whole_arguments(cluster_pool, compute):
    x, weights = ramp(60).reshape(20, 3), ramp(3)
    product, large = cluster_pool.map_blocks(
        lambda x, weights, limit: (x @ weights, x > limit),
        da.from_array(x, chunks=(6, 3)),
        cluster_pool.broadcast(weights),
        30,
    )
    assert (product.shape, large.shape, large.dtype) == ((20,), (20, 3), bool)
    time.sleep(0.5)  # the broadcast's handle is gone, and the arrays still need it
    np.testing.assert_array_equal(compute(product), x @ weights)
    np.testing.assert_array_equal(compute(large), x > 30)
    assert compute(cluster_pool.map_blocks(np.sin, da.zeros((0, 2)))).shape == (0, 2)


def test_data_on_the_cluster_does_not_pass_through_the_caller(shared, monkeypatch):
    pool, client = shared
    x = client.persist(da.arange(1 << 22, chunks=1 << 19, dtype=np.float64))
    received, read = [], distributed.comm.tcp.from_frames

    async def counting(frames, **options):  # the scheduler is in this process too
        received.append(sum(memoryview(frame).nbytes for frame in frames))
        return await read(frames, **options)

    monkeypatch.setattr(distributed.comm.tcp, "from_frames", counting)
    doubled = pool.map_blocks(lambda x: 2 * x, x, halo=1, boundary="wrap")
    assert client.compute(doubled.sum(), sync=True) == x.size * (x.size - 1)
    assert 0 < sum(received) < x.nbytes / 16


def test_mistakes_are_explained(shared):
    pool, client = shared
    x = da.ones(10, chunks=5)
    with pytest.raises(TypeError, match=r"result\.store"):
        pool.map_blocks(abs, x, out=np.empty(10))
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        pool.map_blocks(abs, x[x > 0])
    with pytest.raises(ValueError, match="use map_reduce"):
        pool.map_blocks(np.sum, x)
    with pytest.raises(TypeError, match=r"devices=\.\.\."):
        pool.options(device="gpu")
    with pytest.raises(TypeError, match=r"distributed\.Client"):
        ClusterPool("tcp://127.0.0.1:8786")
    with pytest.raises(ValueError, match="retries"):
        ClusterPool(client, retries=-1)


@pytest.mark.parametrize("victim", ["dask worker", "device process"])
@pytest.mark.parametrize("lazy", [False, True], ids=["numpy", "dask.array"])
def test_a_killed_process_leaves_the_result_exact(client, tmp_path, victim, lazy):
    gate, x = tmp_path / "gate", ramp(4000)

    def task(x, scale):
        if x[0] == 2000:
            wait_for_file(gate)
        return x * scale

    with ClusterPool(client, devices="cpu") as pool, concurrent.futures.ThreadPoolExecutor() as run:
        source = da.arange(4000, chunks=500, dtype=np.float32) if lazy else x
        scale = pool.broadcast(np.float32([3]))
        job = run.submit(
            lambda: client.compute(pool.map_blocks(task, source, scale, block=100), sync=True)
        )
        try:
            worker = psutil.Process(pid_waiting_for(gate))
            (worker.parent() if victim == "dask worker" else worker).kill()
            assert eventually(lambda: gone(worker.pid))
        finally:
            gate.touch()
        np.testing.assert_array_equal(job.result(), 3 * x, strict=True)
        assert pid_waiting_for(gate) != worker.pid


def test_a_task_can_be_timed_out_aborted_and_terminated(client, tmp_path):
    with ClusterPool(client, devices="cpu") as pool:
        with pytest.raises(gpupool.HangError):
            pool.options(task_timeout=0.3, retries=0).submit(time.sleep, 600).result()

        future = pool.submit(wait_for_file, tmp_path / "abort")
        pid = pid_waiting_for(tmp_path / "abort")
        assert not future.cancel() and future.abort()
        assert eventually(lambda: gone(pid))
        assert pool.map(abs, [-1, -2]) == [1, 2]

        futures = [pool.submit(wait_for_file, tmp_path / "never") for _ in range(30)]
        pid_waiting_for(tmp_path / "never")
        assert futures[-1].cancel()
        pool.terminate()
    assert {type(future.exception(0)) for future in futures[:-1]} == {gpupool.PoolClosedError}


def test_closing_waits_and_options_reach_the_local_pools(client):
    def initializer(value):
        gpupool.current().state["value"] = value

    with ClusterPool(client, devices="cpu", initializer=initializer, initargs=[5]) as pool:
        futures = [pool.submit(lambda: gpupool.current().state["value"]) for _ in range(20)]
        lazy = pool.map_blocks(abs, da.ones(4))
    assert [future.result(0) for future in futures] == [5] * 20
    with pytest.raises(gpupool.PoolClosedError):
        pool.submit(abs, 1)
    with pytest.raises(gpupool.PoolClosedError, match="while it is open"):
        client.compute(lazy, sync=True)


def test_a_pool_that_can_start_nowhere_says_why(client):
    with pytest.raises(gpupool.NoDeviceError, match="no such device"):
        ClusterPool(client, devices="no such device").start()


def test_a_dask_worker_without_a_device_gets_no_work(client, caplog):
    pids = client.run(os.getpid)
    (address, _), (_, good) = pids.items()
    with ClusterPool(client, devices=lambda d: d.kind == "cpu" and os.getpid() == good) as pool:
        assert f"{address} is left out" in caplog.text
        assert {parent for parent, _ in pool.map(where, range(10))} == {good}
        parents = pool.map_blocks(lambda x: x * os.getppid(), da.ones(40, chunks=2))
        assert set(client.compute(parents, sync=True)) == {good}


def test_dask_workers_on_one_host_take_different_devices(client):
    if len(real := gpupool.devices(lambda device: not device.simulator)) < 2:
        pytest.skip("needs two devices")
    with ClusterPool(client, devices=real[:2]) as pool:
        used = set(pool.map(lambda _: (where()[0], gpupool.current().device), range(40)))
    assert len(used) == 2 and {device for _, device in used} == set(real[:2])


@pytest.mark.parametrize("devices", range(1, 9))
@pytest.mark.parametrize("sharers", range(1, 9))
def test_shares_are_even_and_leave_no_device_out(devices, sharers):
    names, taken, sizes = list("abcdefgh"[:devices]), [], []
    for left in range(sharers, 0, -1):
        positions = share(names, taken, left)
        taken += [names[position] for position in positions]
        sizes.append(len(positions))
    assert len(taken) == max(devices, sharers) and set(taken) == set(names)
    for counts in (sizes, [taken.count(name) for name in names]):
        assert max(counts) - min(counts) <= 1


def test_a_killed_caller_leaves_nothing_on_the_cluster(client, script):
    done = script(
        f"""
        import functools, os, time
        import numpy as np
        from distributed import Client
        from gpupool.dask import ClusterPool

        class Point:
            def __init__(self, x):
                self.x = x

        @functools.cache
        def square(x):
            return x * x

        pool = ClusterPool(Client({client.scheduler.address!r}), devices="cpu")
        [point] = pool.map(lambda i, b: Point(square(b[i])), [3], pool.broadcast(np.arange(5)))
        print(type(point) is Point, point.x, flush=True)
        pool.submit(time.sleep, 600)
        time.sleep(0.5)
        os.kill(os.getpid(), 9)
        """,
        check=False,
    )
    assert (done.stdout, done.returncode) == ("True 9\n", -signal.SIGKILL), done.stderr


def test_closing_the_client_fails_the_pools_tasks(client, tmp_path):
    with distributed.Client(client.scheduler.address, set_as_default=False) as own:
        pool = ClusterPool(own, devices="cpu")
        futures = [pool.submit(wait_for_file, tmp_path / "never") for _ in range(10)]
        pid_waiting_for(tmp_path / "never")
    assert {type(future.exception(60)) for future in futures} == {gpupool.PoolClosedError}
    pool.close()


def test_a_wait_for_dask_ends_when_its_client_closes(client):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        with distributed.Client(client.scheduler.address, set_as_default=False) as own:
            begun = threading.Event()
            wait = thread.submit(Cluster(own).call, lambda: begun.set() or asyncio.sleep(600))
            assert begun.wait(60)
        assert isinstance(wait.exception(60), gpupool.PoolClosedError)


def test_machines_may_join_late():
    with (
        local_cluster(0) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        ClusterPool(client, devices="cpu") as pool,
    ):
        table = pool.broadcast(ramp(5))
        early = pool.submit(np.sum, table)
        cluster.scale(1)
        assert early.result(120) == 10
        cluster.scale(2)
        places = set()
        for place, total in pool.imap(lambda _, t: (where(), t.sum()), range(5000), table):
            assert total == 10
            if len(places := places | {place}) == 2:
                break
        assert len(places) == 2
