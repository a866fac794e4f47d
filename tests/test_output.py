"""What tasks print, log and warn reaches the caller. What compilers mutter does not."""

import contextlib
import ctypes
import io
import logging
import os
import sys
import threading
import time
import warnings

import numpy as np
import pytest
from conftest import eventually

import gpupool


class Odd(UserWarning):
    def __init__(self, value, unit):
        super().__init__(f"{value} {unit}")


def test_prints_arrive_before_the_result(pool, capsys):
    def task(n):
        print("out", n, "é")
        print("err", n, file=sys.stderr, end="")

    for n in range(50):
        pool.submit(task, n).result()
        assert capsys.readouterr() == (f"out {n} é\n", f"err {n}")


def test_native_code_and_kernels_print_too(pool, capsys):
    pool.submit(lambda: ctypes.CDLL(None).printf(b"from C\n")).result()
    assert capsys.readouterr().out == "from C\n"
    kernel = gpupool.Kernel('kernel void k(global const int *x) { printf("x is %d\\n", x[0]); }')
    pool.submit(kernel, np.array([7], np.int32)).result()
    assert eventually(lambda: "x is 7" in capsys.readouterr().out)


def test_much_output_arrives_whole(pool, capsys):
    pool.submit(print, "é" * 1_000_000).result()
    assert capsys.readouterr().out == "é" * 1_000_000 + "\n"


def test_a_stream_that_is_narrow_or_closed_does_no_harm(pool):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii")) as stream:
        pool.submit(print, "café").result()
        assert stream.buffer.getvalue() == b"caf\\xe9\n"
        stream.close()
        assert pool.submit(lambda: print("lost") or 1).result() == 1


def test_lines_of_several_workers_stay_whole(cpu, capsys, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    with gpupool.Pool([cpu, cpu]) as pool:
        pool.run_everywhere(lambda: [print("a", "b", "c") for _ in range(5000)])
    assert set(capsys.readouterr().out.splitlines()) == {"a b c"}


def test_last_words_arrive_before_the_crash(cpu, capsys):
    with gpupool.Pool([cpu], retries=0, initializer=print, initargs=["hello"]) as pool:
        pool.submit(lambda: print("goodbye") or os._exit(1)).exception()
        assert capsys.readouterr().out.startswith("hello\ngoodbye\n")


def test_a_slow_screen_holds_the_task_back(cpu, tmp_path):
    go, sizes = threading.Event(), []

    class Screen(io.StringIO):
        def write(self, text):
            go.wait()
            sizes.append(len(text))

    def task():
        for megabyte in range(32):
            print("x" * ((1 << 20) - 1))
            (tmp_path / str(megabyte)).touch()

    with contextlib.redirect_stdout(Screen()), gpupool.Pool([cpu]) as pool:
        pool.submit(task)
        assert eventually((tmp_path / "2").exists)
        time.sleep(0.5)
        printed = len(list(tmp_path.iterdir()))
        go.set()
    assert printed < 8 and sum(sizes) == 32 << 20


def test_a_chatty_task_does_not_hold_back_other_results(cpu):
    class Screen(io.StringIO):
        def write(self, text):
            time.sleep(0.002)

    def chatter():
        while True:
            print("still here")
            time.sleep(0.001)

    with contextlib.redirect_stdout(Screen()), gpupool.Pool([cpu, cpu]) as pool:
        pool.submit(chatter)
        assert [pool.submit(abs, -n).result(60) for n in range(5)] == list(range(5))
        pool.terminate()


def test_logs_go_through_the_callers_loggers(pool, caplog):
    def task():
        log = logging.getLogger("camera")
        log.info("frame %d of 100%%", 3, extra={"gain": 2.5, "lock": threading.Lock()})
        try:
            raise KeyError("lens")
        except KeyError:
            log.exception("failed")

    pool.submit(task).result()
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    assert "KeyError: 'lens'" in caplog.text
    caplog.clear()
    with caplog.at_level(logging.INFO, "camera"):
        pool.submit(task).result()
    info = caplog.records[0]
    assert (info.name, info.getMessage(), info.gain) == ("camera", "frame 3 of 100%", 2.5)
    assert (info.funcName, info.process) == ("task", pool.workers[0].pid)


def test_debug_logs_arrive_if_they_were_enabled_first(cpu, caplog):
    with caplog.at_level(logging.DEBUG, "camera"), gpupool.Pool([cpu]) as pool:
        pool.submit(lambda: logging.getLogger("camera").debug("detail")).result()
    assert caplog.messages == ["detail"]


def test_a_huge_record_keeps_both_its_ends(pool, caplog):
    text = "start" + "\N{SNOWMAN}" * 1_000_000 + "end"
    extra = {f"field{n}": text for n in range(10)}
    pool.submit(lambda: logging.getLogger("camera").error(text, extra=extra)).result()
    (message,) = caplog.messages
    assert message.startswith("start") and message.endswith("end") and "[...]" in message


def test_warnings_keep_their_class_and_place(pool):
    def task(warning):
        warnings.warn(warning(), stacklevel=1)

    for _ in range(2):
        with pytest.warns(Odd, match="^3 volts$") as caught:
            pool.submit(task, lambda: Odd(3, "volts")).result()
        assert (caught[0].filename, caught[0].lineno) == (
            __file__,
            task.__code__.co_firstlineno + 1,
        )
    with pytest.warns(DeprecationWarning, match="old"):
        pool.submit(task, lambda: DeprecationWarning("old")).result()
    with pytest.warns(RuntimeWarning, match="divide by zero"):
        pool.submit(np.log, np.zeros(1)).result()


def test_the_callers_filters_apply(every):
    def task():
        for _ in range(10_000):
            warnings.warn("again", stacklevel=1)

    with warnings.catch_warnings(record=True, action="default") as caught:
        every.run_everywhere(task)
        assert len(caught) == 1
    with warnings.catch_warnings(record=True, action="always") as caught:
        warnings.filterwarnings("ignore", module=__name__)
        every.run_everywhere(task)
        assert not caught


def test_a_terminal_shows_what_tasks_say_and_no_chatter(script, device):
    done = script(f'''
        import logging, uuid, warnings, numpy as np, gpupool

        def source():  # new each time, so that no cache hides the compiler
            return """#warning mutter
            kernel void k%s(global const int *x, global int *y) {{ y[0] = 1.5; x[0] == 1; }}
            """ % uuid.uuid4().hex

        def task():
            import pyopencl as cl
            gpupool.current().build(source())
            cl.Program(gpupool.current().context, source()).build()
            print("printed")
            logging.getLogger("mine").info("logged")
            warnings.warn("warned", DeprecationWarning)

        logging.basicConfig(level=logging.INFO)
        with gpupool.Pool([{device.index}]) as pool:
            pool.submit(gpupool.Kernel(source()), np.ones(1, np.int32)).result()
            pool.submit(gpupool.on_device(lambda x: x * x), np.ones(3)).result()
            pool.submit(task).result()
    ''')
    assert done.stdout == "printed\n"
    logged, warned, line = done.stderr.splitlines()
    assert logged == "INFO:mine:logged" and warned.endswith("DeprecationWarning: warned")
    assert line.strip() == 'warnings.warn("warned", DeprecationWarning)'


@pytest.mark.third_party_leaks
def test_a_notebook_shows_output_in_the_cell_that_ran_the_task(cpu, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    cells = [
        f"""import logging, warnings, numpy as np, gpupool
def task(word):
    print("printed", word)
    logging.getLogger("mine").warning("logged %s", word)
    warnings.warn("warned " + word)
    return np.ones(1 << 20)
pool = gpupool.Pool([{cpu.index}])
pool.submit(task, "first").result();""",
        "pool.map(task, ['second'] * 20);",
        "pool.submit(task, 'third').result();",
        "pool.stats()",
        "pool.close()",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    client = nbclient.NotebookClient(
        notebook, timeout=120, resources={"metadata": {"path": tmp_path}}
    )
    client.km = client.create_kernel_manager()
    client.km.transport, client.km.ip = "ipc", str(tmp_path / "k")
    client.execute(cleanup_kc=True)

    words = ["first", "second", "third"]
    for cell, word in zip(notebook.cells, words, strict=False):
        text = "".join(output["text"] for output in cell.outputs)
        assert all(f"{verb} {word}" in text for verb in ("printed", "logged", "warned")), text
        assert [each for each in words if each in text.replace(str(tmp_path), "")] == [word]
    (table,) = notebook.cells[3].outputs
    assert "<td>22</td>" in table["data"]["text/html"] and not notebook.cells[4].outputs


@pytest.mark.filterwarnings("ignore:.*non-empty logs")
def test_a_compilers_output_can_be_asked_for(cpu, monkeypatch):
    monkeypatch.setenv("PYOPENCL_COMPILER_OUTPUT", "1")
    source = f"#warning mutter\nkernel void k{time.time_ns()}(global int *y) {{}}"
    with gpupool.Pool([cpu]) as pool, pytest.warns(UserWarning, match="mutter"):
        pool.submit(gpupool.Kernel(source, shape=1, grid=1)).result()
