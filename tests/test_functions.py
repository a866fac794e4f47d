"""Any callable is a task, wherever it was defined, and it is sent as it is at each call."""

import functools
import operator

import numpy as np
import pytest


@functools.cache
def importable(n):
    return n + 1


def test_every_sort_of_callable(pool):
    class Adder:
        def __call__(self, n):
            return n + 1

        def method(self, n):
            return self(n)

        @classmethod
        def make(cls, n):
            return cls()(n)

    def recursive(n):
        return 1 if n == 0 else 1 + recursive(n - 1)

    tasks = [Adder(), Adder().method, Adder.make, recursive, importable, (1).__add__]
    tasks += [functools.partial(operator.add, 1), functools.lru_cache(2)(lambda n: n + 1)]
    tasks += [np.vectorize(lambda n: n + 1), functools.partial(np.add, 1), np.poly1d([1, 1])]
    for task in tasks:
        assert pool.map(task, [1, 2]) == [2, 3]
    assert pool.map(lambda task: task(1), tasks) == [2] * len(tasks)
    assert pool.submit(lambda n: lambda m: n + m, 1).result()(2) == 3


@pytest.mark.parametrize("size", [3, 1 << 20])
def test_the_second_call_sees_a_changed_closure_or_array(pool, size):
    offset, table = 0, np.zeros(size)
    closure = lambda: offset + table.sum()  # noqa: E731
    bound = functools.partial(np.sum, table)
    for offset in range(3):
        table[size // 2] = 10 * offset
        assert pool.submit(closure).result() == 11 * offset
        assert pool.submit(bound).result() == 10 * offset
        assert pool.map(np.sum, [table]) == [10 * offset]


def test_an_unchanged_function_is_sent_once(pool, tmp_path):
    class Witness:
        def __reduce__(self):
            return exec, (f"with open({str(tmp_path / 'loads')!r}, 'a') as f: f.write('x')", {})

    witness = Witness()
    task = lambda n: witness or n  # noqa: E731
    for _ in range(3):
        assert pool.map(task, range(100)) == list(range(100))
        assert pool.submit(task, 1).result() == 1
    assert (tmp_path / "loads").read_text() == "x"


def test_hundreds_of_different_functions_at_once(every):
    pending = [every.submit(lambda n=n: n) for n in range(500)]
    assert [future.result() for future in pending] == list(range(500))


def test_partial_gives_each_row_fresh_arguments(pool):
    append = functools.partial(lambda seen, n: seen.append(n) or seen, [])
    assert pool.map(append, range(20)) == [[n] for n in range(20)]


def test_a_script_needs_no_main_guard(script):
    done = script("""
        import dataclasses, enum, functools
        import numpy as np
        import numpy.polynomial.legendre
        import gpupool

        print("main runs")
        SCALE = 2

        def helper(x):
            return SCALE * np.sum(x)

        @functools.cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        class Colour(enum.Enum):
            RED = 1

        @dataclasses.dataclass
        class Box:
            colour: Colour
            def scale(self):
                return SCALE

        class Refused(Exception):
            pass

        def refuse():
            raise Refused

        @gpupool.on_device
        def fetch(x):
            return helper(x.get())

        pool = gpupool.Pool("cpu")
        task = lambda x: helper(x) + numpy.polynomial.legendre.legval(0, [0])
        assert pool.map(task, [np.ones(3)]) == pool.map(fetch, [np.ones(3)]) == [6]
        box = pool.submit(Box, Colour.RED).result()
        assert box == Box(Colour.RED) and box.colour is Colour.RED
        assert pool.submit(Box.scale, box).result() == 2
        assert type(pool.submit(refuse).exception()) is Refused
        SCALE = 3
        assert pool.map(task, [np.ones(3)]) == pool.map(fetch, [np.ones(3)]) == [9]
        assert box.scale() == pool.submit(Box.scale, box).result() == 3
        SCALE = 2
        assert pool.submit(lambda: Box(None).scale()).result() == 2
        def helper(x):
            return -1
        assert pool.map(task, [0]) == [-1]
        assert pool.submit(lambda: fibonacci(90)).result() == 2880067194370816120
        assert pool.submit(fibonacci, 90).result() == 2880067194370816120
    """)
    assert (done.stdout, done.stderr) == ("main runs\n", "")


def test_a_method_follows_a_global_that_changes_back(script):
    script("""
        import gpupool

        class Model:
            def __call__(self):
                return SCALE

        with gpupool.Pool("cpu") as pool:
            for SCALE in (1, 2, 1):
                assert pool.submit(Model()).result() == SCALE
    """)


def test_tasks_see_the_globals_that_the_initializer_set(script):
    script("""
        import gpupool

        model, registry, factor = None, {}, 1

        def load(n):
            global model, queue
            model, queue = n * factor, gpupool.current().queue
            registry["loaded"] = True

        def helper():
            return model * factor

        def task(_):
            return helper(), registry, queue is gpupool.current().queue

        class Predictor:
            def __call__(self, _):
                return helper()

        with gpupool.Pool("cpu", initializer=load, initargs=[7]) as pool:
            assert pool.map(task, [0]) == [(7, {"loaded": True}, True)]
            factor = 2
            assert pool.map(task, [0])[0][0] == 14
            assert pool.map(Predictor(), [0]) == [14]
            assert pool.map(lambda f: f(), [helper]) == [14]
        assert model is None and not registry
    """)


def test_a_pool_may_be_a_global_of_a_module_that_workers_import(script, tmp_path):
    (tmp_path / "library.py").write_text(
        "import gpupool\n"
        "pool = gpupool.Pool('cpu')\n"
        "def square(n): return n * n\n"
        "def nested(n): return pool.map(square, [n])\n"
    )
    script("""
        import psutil, gpupool, library

        assert not psutil.Process().children()
        assert library.pool.map(library.square, [3]) == [9]
        error = library.pool.submit(library.nested, 3).exception()
        assert type(error) is gpupool.GpuPoolError and "task cannot use a pool" in str(error)
        assert len(psutil.Process().children(recursive=True)) == 1
    """)


def test_a_module_on_a_path_added_after_the_start(script, tmp_path):
    (tmp_path / "plugins").mkdir()
    (tmp_path / "plugins/plugin.py").write_text("def answer(): return 42\n")
    script("""
        import sys, gpupool

        with gpupool.Pool("cpu") as pool:
            sys.path.append("plugins")
            import plugin
            assert pool.submit(plugin.answer).result() == 42
    """)


def test_a_caller_that_uses_opencl_itself(script, cpu):
    script(
        """
        import numpy as np, pyopencl as cl, pyopencl.array, gpupool

        context = cl.create_some_context(False)
        x = pyopencl.array.to_device(cl.CommandQueue(context), np.ones(3, np.float32))
        with gpupool.Pool() as pool:
            assert pool.map(gpupool.on_device(lambda x: x + x), [(x + x).get()])[0].sum() == 12
            for call in [(lambda: context,), (id, x), (gpupool.on_device(id), x)]:
                error = pool.submit(*call).exception()
                assert type(error) is TypeError and "inside the task" in str(error), repr(error)
            assert pool.submit(abs, -1).result() == 1
        """,
        env={"OCL_ICD_VENDORS": cpu.driver},
    )
