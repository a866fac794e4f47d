"""What happens to the caller: Ctrl-C, exit, fork, SIGKILL, and tight limits."""

import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil
import pytest
from conftest import eventually
from faulty_driver import FaultyDriver, alive

import gpupool

PRELUDE = f"""
import os, signal, sys, time
from pathlib import Path
import numpy as np
import gpupool
sys.path.append({str(Path(__file__).parent)!r})
from faulty_driver import TRICKY, freeze, wait_for

def stuck(*_):
    Path("running").touch()
    freeze()
"""


def program(source):
    return PRELUDE + textwrap.dedent(source)


class Caller(subprocess.Popen):
    """A script in a process group of its own, as a shell would start it."""

    def __init__(self, source, folder):
        self.running = folder / "running"
        (folder / "script.py").write_text(program(source))
        super().__init__(
            [sys.executable, "script.py"],
            cwd=folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            process_group=0,
            # A test run in the background would pass on its deafness to Ctrl-C.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def descendants(self):
        """Its processes, once a task has said that it is running."""
        assert eventually(lambda: self.running.exists() or self.poll() is not None, 90)
        assert self.poll() is None, self.stdout.read()
        self.running.unlink()
        return psutil.Process(self.pid).children(recursive=True)

    def press_ctrl_c(self):
        os.killpg(self.pid, signal.SIGINT)

    def output(self):
        return self.communicate(timeout=60)[0]


@pytest.fixture
def start(tmp_path):
    callers = []

    def start(source):
        callers.append(Caller(source, tmp_path))
        return callers[-1]

    yield start
    for caller in callers:
        with caller:
            caller.kill()


def all_gone(processes):
    return bool(processes) and eventually(lambda: not any(map(alive, processes)))


WAITS = {
    "map": "pool.map(stuck, range(50))",
    "imap": "list(pool.imap(stuck, range(50)))",
    "result": "pool.submit(stuck).result()",
    "batch": "with pool.batch() as batch: batch.map(stuck, range(50))",
    "map_blocks": "pool.map_blocks(stuck, np.ones(50), block=1)",
    "run_everywhere": "pool.run_everywhere(stuck)",
}


@pytest.mark.parametrize("wait", [WAITS["map"], "pool.submit(stuck)"], ids=["call", "close"])
def test_one_ctrl_c_ends_a_script(start, wait):
    caller = start(f"with gpupool.Pool('cpu') as pool:\n    {wait}")
    workers = caller.descendants()
    caller.press_ctrl_c()
    assert caller.output().rstrip().endswith("KeyboardInterrupt")
    assert caller.returncode == -signal.SIGINT
    assert all_gone(workers)


def test_ctrl_c_stops_each_kind_of_wait_and_leaves_the_pool_usable(start):
    caller = start(f"""
        with gpupool.Pool("cpu", stall_timeout=None) as pool:
            for wait in {list(WAITS.values())}:
                try:
                    exec(wait)
                except KeyboardInterrupt:
                    print(pool.submit(abs, -1).result(), end="")
    """)
    for _ in WAITS:
        caller.descendants()
        caller.press_ctrl_c()
    assert caller.output() == "1" * len(WAITS)


def test_ctrl_c_at_any_moment_of_a_busy_call_leaves_the_pool_usable(script):
    script(
        program("""
        import faulthandler, random, threading
        faulthandler.dump_traceback_later(100, exit=True)
        random.seed(0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        arrays = [np.full(size, 3, np.int32) for size in [16] * 30 + [1 << 17] * 2]

        def batch():
            with pool.batch() as batch:
                batch.map(TRICKY, arrays)

        calls = [
            lambda: pool.map(TRICKY, arrays),
            lambda: list(pool.imap(TRICKY, arrays)),
            lambda: [pool.submit(TRICKY, x).result() for x in arrays],
            lambda: pool.map_blocks(TRICKY, arrays[-1], block=1 << 13),
            batch,
        ]
        with gpupool.Pool("cpu") as pool:
            for call in calls * 150:
                assert (pool.submit(TRICKY, arrays[-1]).result() == 6).all()
                try:
                    # Again after a while, since Python drops one that lands in a finalizer.
                    signal.setitimer(signal.ITIMER_REAL, random.uniform(0.0001, 0.003), 3)
                    while True:
                        call()
                except KeyboardInterrupt:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            # Ctrl-C inside Thread.start can leave a thread listed that never began.
            while any(t.name == "gpupool-feed" and t.is_alive() for t in threading.enumerate()):
                time.sleep(0.01)
        """)
    )


@pytest.mark.parametrize("stage", ["load", "start"])
def test_ctrl_c_while_a_driver_hangs(start, cpu, tmp_path, monkeypatch, stage):
    driver = FaultyDriver(tmp_path, cpu)
    driver.arm(stage, "freeze")
    monkeypatch.setenv("OCL_ICD_VENDORS", driver.library)
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
    caller = start("gpupool.Pool('cpu', start_timeout=1000).start()")
    assert eventually(lambda: not driver.faults_left(stage), 60)
    workers = psutil.Process(caller.pid).children()
    caller.press_ctrl_c()
    assert caller.output().rstrip().endswith("KeyboardInterrupt")
    assert all_gone(workers)


@pytest.mark.third_party_leaks
def test_interrupting_a_notebook_stops_the_kernel_and_keeps_the_pool(tmp_path):
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel(cwd=tmp_path)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(60)

        def outcome():
            while (reply := client.get_shell_msg(timeout=90))["msg_type"] != "execute_reply":
                pass
            return reply["content"].get("ename", reply["content"]["status"])

        client.execute(program("pool = gpupool.Pool('cpu'); pool.map(TRICKY, [np.int32([1])])"))
        assert outcome() == "ok"
        (worker,) = psutil.Process(manager.provisioner.pid).children()
        before = worker.cpu_times().user
        client.execute("pool.map(TRICKY, [np.int32([-2])])", stop_on_error=False)
        assert eventually(lambda: worker.cpu_times().user > before + 0.3, 60)
        manager.interrupt_kernel()
        assert outcome() == "KeyboardInterrupt"
        assert all_gone([worker])
        client.execute("assert pool.map(TRICKY, [np.int32([4])]) == [8]")
        assert outcome() == "ok"
        workers = psutil.Process(manager.provisioner.pid).children()
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert all_gone(workers)


def test_exit_without_close_stops_the_work_and_says_so(start, tmp_path):
    caller = start("""
        pool = gpupool.Pool("cpu")
        pool.submit(stuck)
        stream = pool.imap(abs, iter(int, 1))
        wait_for(Path("go"))
    """)
    workers = caller.descendants()
    (tmp_path / "go").touch()
    (line,) = caller.output().splitlines()
    assert "unfinished" in line
    assert caller.returncode == 0
    assert all_gone(workers)


def test_exit_with_an_idle_pool_is_silent(script):
    done = script(
        "import gpupool; pool = gpupool.Pool('cpu'); pool.map(abs, [1])", env={"PYTHONDEVMODE": "1"}
    )
    assert done.stdout + done.stderr == ""


def test_a_pool_that_is_dropped_finishes_its_work_and_goes(cpu):
    pool = gpupool.Pool([cpu])
    worker, future = psutil.Process(pool.workers[0].pid), pool.submit(time.sleep, 0.2)
    del pool
    assert future.result() is None
    assert all_gone([worker])


def test_an_exception_leaves_the_block_at_once(cpu):
    with pytest.raises(ZeroDivisionError), gpupool.Pool([cpu]) as pool:
        futures = [pool.submit(time.sleep, 1000) for _ in range(3)]
        raise ZeroDivisionError
    assert all(isinstance(future.exception(0), gpupool.PoolClosedError) for future in futures)


def test_the_thread_that_made_the_pool_ends(cpu):
    pool = gpupool.Pool([cpu])
    thread = threading.Thread(target=pool.start)
    thread.start()
    thread.join()
    with pool:
        assert pool.map(abs, [-1]) == [1]
        assert pool.workers[0].restarts == 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_caller_leaves_nothing(start, private_tmp, number):
    before = os.listdir(private_tmp)
    caller = start("""
        import subprocess, warnings

        warnings.simplefilter("ignore", DeprecationWarning)  # of fork with threads
        pool = gpupool.Pool("cpu", workers_per_device=2).start()
        if (copy := os.fork()) == 0:  # it inherits the caller's descriptors, and outlives it
            time.sleep(1000)
        print(copy, flush=True)
        pool.submit(TRICKY, np.int32([-2]))
        pool.submit(lambda x: stuck(subprocess.Popen(["sleep", "1000"])), pool.zeros(1 << 20))
        time.sleep(1000)
    """)
    processes = caller.descendants()
    copy = psutil.Process(int(caller.stdout.readline()))
    try:
        processes.remove(copy)
        assert len(processes) >= 3
        files = [m.path for process in processes if alive(process) for m in maps(process)]
        assert not [path for path in files if path.startswith("/dev/shm") and os.path.exists(path)]
        caller.send_signal(number)
        assert all_gone(processes)
    finally:
        copy.kill()
    assert os.listdir(private_tmp) == before


def maps(process):
    try:
        return process.memory_maps()
    except psutil.NoSuchProcess:  # a compiler's helper
        return []


def test_a_suspended_job_is_not_a_hang(start, tmp_path):
    caller = start("""
        def task():
            Path("running").touch()
            wait_for(Path("go"))
            Path("go").unlink()

        with gpupool.Pool("cpu", stall_timeout=2, retries=0) as pool:
            pool.options(task_timeout=2).submit(task).result()
            pool.submit(task).result()
            print(pool.workers[0].restarts)
    """)
    for _ in range(2):
        job = [psutil.Process(caller.pid), *caller.descendants()]
        for process in job:
            process.suspend()
        time.sleep(2.5)
        (tmp_path / "go").touch()
        for process in job:
            process.resume()
    assert caller.output() == "0\n"


def test_a_forked_copy_is_refused_and_cleans_nothing_up(script):
    done = script(
        program("""
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # forking with threads

        with gpupool.Pool("cpu") as pool:
            shared, table = pool.asarray(np.ones(4)), pool.broadcast(np.ones(4))
            assert pool.submit(np.dot, shared, table).result() == 4
            future = pool.submit(wait_for, Path("go"))
            stream = pool.imap(abs, range(-3, 0))
            if os.fork() == 0:
                signal.alarm(40)
                for call in (lambda: pool.map(abs, [1]), future.result, lambda: next(stream)):
                    try:
                        call()
                    except gpupool.GpuPoolError as error:
                        assert "forked" in str(error)
                    else:
                        sys.exit("the call was not refused")
                del shared, table, stream
                with gpupool.Pool("cpu") as own:
                    assert own.map(abs, [-1]) == [1]
                sys.exit(0)  # through the block's exit and the interpreter's
            assert os.wait()[1] == 0
            Path("go").touch()
            assert future.result() is None and list(stream) == [3, 2, 1]
            assert pool.submit(np.dot, shared, table).result() == 4
            assert pool.workers[0].restarts == 0
        """)
    )
    assert done.stderr == ""


def test_many_results_under_a_low_limit_on_open_files(script):
    script(
        program("""
        import resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with gpupool.Pool("cpu") as pool:
            small = pool.map(lambda n: np.full(8, n), range(10_000))
            large = pool.map(lambda n: np.full(1 << 16, n), range(400))
            for n in range(400):
                assert pool.submit(np.sum, pool.asarray([n])).result() == n
        assert all(x[2:4].tolist() == [n, n] for xs in (small, large) for n, x in enumerate(xs))
        """)
    )


def test_running_out_of_descriptors_for_a_while_does_not_retire_the_device(script):
    script(
        program("""
        import resource
        with gpupool.Pool("cpu") as pool:
            limits = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (12, limits[1]))
            os.kill(pool.workers[0].pid, signal.SIGKILL)
            time.sleep(0.5)
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            assert pool.map(abs, [-1]) == [1]
        """)
    )


def test_a_small_dev_shm_is_enough():
    shrink = [
        "unshare",
        "-Urm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m none /dev/shm && "$@"',
        "-",
    ]
    if subprocess.run([*shrink, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    source = """
        x = np.ones(50_000_000, np.int32)
        with gpupool.Pool("cpu") as pool:
            for argument in (x, pool.asarray(x)):
                assert pool.map(TRICKY, [argument])[0].sum() == 2 * x.size
    """
    subprocess.run([*shrink, sys.executable, "-c", program(source)], check=True, timeout=120)


def test_a_long_tmpdir(script, tmp_path):
    folder = tmp_path / ("long " * 40)
    folder.mkdir()
    source = "with gpupool.Pool('cpu') as pool: assert pool.map(TRICKY, [np.int32([4])]) == [8]"
    script(program(source), env={"TMPDIR": str(folder)})
    assert list(folder.iterdir()) == []


def test_ctrl_c_while_a_calls_thread_starts_stays_ctrl_c(pool, monkeypatch):
    def interrupted(state):  # before the wait has its lock back
        raise KeyboardInterrupt

    def start(thread):
        condition = threading.Condition(threading.Lock())
        with condition:
            condition._acquire_restore = interrupted
            condition.wait(0)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", start)
        pool.imap(abs, range(3))
    assert list(pool.imap(abs, range(3))) == [0, 1, 2]
