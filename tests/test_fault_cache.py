"""The compiler cache stays on, and a killed worker cannot jam it."""

import numpy as np
import pytest
from faulty_driver import FaultyDriver

import gpupool


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "gpupool"


def builder(source="kernel void one(global int *y) { *y = 1; }", folder="."):
    def build():
        """What the kernel writes, and whether the cache had its program."""
        import pyopencl as cl
        import pyopencl.array
        from pyopencl.cache import create_built_program_from_source_cached as build

        # Program.build calls this, except for drivers with a cache of their own, such as PoCL.
        queue = gpupool.current().queue
        program, cached = build(
            queue.context, source, f"-I {folder}".encode(), include_path=[str(folder)]
        )
        y = cl.array.zeros(queue, 1, "int32")
        cl.Kernel(program, "one")(queue, (1,), None, y.data)
        return y.get()[0], cached

    return build


def test_workers_that_build_at_once_on_a_cold_cache_fill_it(cpu, cache):
    with gpupool.Pool([cpu], workers_per_device=3) as pool:
        assert [value for value, _ in pool.run_everywhere(builder())] == [1] * 3
        assert pool.run_everywhere(builder()) == [(1, True)] * 3


def test_a_worker_killed_during_a_build(cpu, cache, tmp_path):
    driver = FaultyDriver(tmp_path, cpu)
    with gpupool.Pool([driver.device]) as pool:
        driver.arm("build", "sigkill")
        assert pool.submit(builder()).result(50) == (1, False)
        assert pool.submit(builder()).result(50) == (1, True)
        assert pool.workers[0].restarts == 1


def test_an_entry_cut_short_by_a_kill_is_built_afresh(cpu, cache):
    with gpupool.Pool([cpu]) as pool:
        pool.submit(builder()).result()
        for length in (0, 10, 16, -1):
            for entry in cache.iterdir():
                entry.write_bytes(entry.read_bytes()[:length])
            assert pool.submit(builder()).result() == (1, False)
            assert pool.submit(builder()).result() == (1, True)


def test_a_changed_header_is_seen(cpu, cache, tmp_path):
    build = builder('#include "n.h"\nkernel void one(global int *y) { *y = N; }', tmp_path)
    with gpupool.Pool([cpu]) as pool:
        for n, cached in [(1, False), (2, False), (1, True)]:
            (tmp_path / "n.h").write_text(f"#define N {n}\n")
            assert pool.submit(build).result() == (n, cached)


def test_a_cache_that_cannot_be_made_is_done_without(cpu, cache, recwarn):
    cache.write_text("a file is in the way")
    with gpupool.Pool([cpu]) as pool:
        assert pool.submit(builder()).result() == (1, False)
    assert not recwarn


def test_a_cached_kernel_keeps_its_own_signature(cpu, cache):
    source = """
    kernel void halve(global const float *x, global float *y) { *y = *x / 2; }
    kernel void add(int n, global long *x) { *x += n; }"""
    halve, add = gpupool.Kernel(source, "halve"), gpupool.Kernel(source, "add", inout="x")
    for damage in (False, True, False):
        with gpupool.Pool([cpu]) as pool:
            assert pool.submit(halve, x=np.float32([3])).result() == [1.5]
            assert pool.submit(add, n=2, x=np.int64([3])).result() == [5]
        for entry in cache.glob("*") if damage else ():
            if entry.suffix != ".program":
                entry.write_bytes(entry.read_bytes()[:-1])
