"""The caller loads no driver, each device has one process, and only this user can reach it."""

import gc
import os
import stat
import sys
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import psutil
from conftest import all_devices

import gpupool


def test_the_caller_never_loads_a_driver(script):
    done = script("""
        import sys, numpy as np, gpupool

        def doubled(x):
            import pyopencl.array
            return {"y": x + x, "sum": pyopencl.array.sum(x), "view": x[::2]}

        def refused():
            import pyopencl as cl
            cl.Buffer(gpupool.current().context, 0, 0)

        x = np.ones(4, np.float32)
        gpupool.devices()
        with gpupool.Pool("all") as pool:
            pool.run_everywhere(gpupool.on_device(doubled), x)
            pool.run_everywhere(gpupool.fuse(lambda x: x + 1), x)
            assert pool.submit(refused).exception()
            assert pool.submit(gpupool.Kernel("kernel void k() { oops; }"), x).exception()
            assert "pyopencl" not in sys.modules
            print(open("/proc/self/maps").read())
    """)
    for library in ("libOpenCL", *map(stem, all_devices())):
        assert library not in done.stdout


def stem(device):
    return Path(device.driver).name.partition(".so")[0] + ".so"


def test_a_worker_loads_only_its_own_driver(pool, device):
    def platforms():
        import pyopencl as cl

        return {platform.name.strip() for platform in cl.get_platforms()}

    assert pool.submit(platforms).result() == {device.platform}
    mapped = Path(f"/proc/{pool.workers[0].pid}/maps").read_text()
    assert {stem(other) for other in all_devices() if stem(other) in mapped} == {stem(device)}


def test_one_process_for_each_device_and_no_other():
    before = set(psutil.Process().children())
    with gpupool.Pool(range(len(all_devices()))) as pool:
        started = {child.pid for child in set(psutil.Process().children()) - before}
        assert [worker.device for worker in pool.workers] == all_devices()
        assert started == {w.pid for w in pool.workers} == set(pool.run_everywhere(os.getpid))
        assert len(started) == len(all_devices())


def test_one_thread_calls_the_driver_and_releases_its_objects(device):
    def spy():
        calls = gpupool.current().state["threads"] = set()

        def note(frame, event, function):
            module = getattr(function, "__module__", None) if event == "c_call" else None
            if "pyopencl" in (module or frame.f_code.co_filename):
                calls.add(threading.current_thread().name)

        getattr(threading, "setprofile_all_threads", sys.setprofile)(note)

    @gpupool.on_device
    def litter(x):
        cycle = [x + x]
        cycle.append(cycle)  # only a collection frees it, and any thread may start one
        threads = gpupool.current().state["threads"]
        weakref.finalize(cycle[0], lambda: threads.add(threading.current_thread().name))
        threads.add(threading.current_thread().name)

    def chatter():
        gc.set_threshold(1, 1, 1)
        litter(gpupool.current().state["x"])
        time.sleep(1)

    with gpupool.Pool([device], initializer=spy) as pool:
        x = np.ones(10, np.float32)
        pool.map(litter, [x] * 200)
        pool.submit(gpupool.on_device(lambda x: gpupool.current().state.update(x=x)), x).result()
        busy = pool.submit(chatter)
        while not busy.done():  # each shared array is announced to the worker's other thread
            pool.submit(len, pool.zeros(1))
            time.sleep(0.05)
        busy.result()
        assert pool.submit(lambda: gpupool.current().state["threads"]).result() == {"MainThread"}


def sockets(pid):
    return psutil.Process(pid).net_connections("all")


def test_no_port_and_no_socket_or_memory_that_another_user_can_open(cpu, private_tmp):
    umask, before = os.umask(0), set(sockets(os.getpid()))
    try:
        with gpupool.Pool([cpu]) as pool:
            pool.map(len, [np.ones(1 << 20), pool.zeros(1 << 20)])
            worker = pool.workers[0].pid
            opened = [*set(sockets(os.getpid())) - before, *sockets(worker)]
            assert {each.family.name for each in opened} == {"AF_UNIX"}
            for address in {each.laddr for each in opened} - {""}:
                assert not address.startswith("@")  # an abstract socket has no permissions
                assert not os.path.exists(address)
            assert not [p for p in Path(private_tmp).rglob("*") if stat.S_ISSOCK(p.stat().st_mode)]
            for pid in (os.getpid(), worker):
                maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
                writable = [line for line in maps if line.split()[1] == "rw-s"]
                assert writable
                assert all(line.endswith("(deleted)") for line in writable), writable
    finally:
        os.umask(umask)
