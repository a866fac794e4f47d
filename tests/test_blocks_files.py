"""Arrays in files, read and written block by block."""

import contextlib
from functools import partial

import numpy as np
import pytest

import gpupool

ndimage = pytest.importorskip("scipy.ndimage")

DATA = np.random.default_rng(0).integers(-99, 100, (40, 30, 20)).astype(np.float32)


@pytest.fixture(params=["memmap", "h5py", "zarr"])
def stored(request, tmp_path):
    """Gives a function that opens the array of a name, after storing any data given."""
    with contextlib.ExitStack() as stack:

        def memmap(path, data):
            if data is not None:
                np.save(f"{path}.npy", data)
            return np.load(f"{path}.npy", mmap_mode="r+")

        def h5py(path, data):
            file = stack.enter_context(library.File(path, "a"))
            return file["x"] if data is None else file.create_dataset("x", data=data, chunks=True)

        def zarr(path, data):
            if data is None:
                return library.open_array(path)
            return library.create_array(path, data=data, chunks=(16, 16, 16))

        if request.param != "memmap":
            library = pytest.importorskip(request.param)
        if request.param == "zarr":
            request.applymarker(pytest.mark.third_party_leaks)
        open_array = {"memmap": memmap, "h5py": h5py, "zarr": zarr}[request.param]
        yield lambda name, data=None: open_array(tmp_path / name, data)


class Recorder:
    """The least that counts as an array. It keeps what it is given, as a lazy store would."""

    def __init__(self, data):
        self.data, self.shape, self.dtype = data, data.shape, data.dtype
        self.reads, self.writes = [], []

    def __getitem__(self, index):
        self.reads.append(len(self.data[index]))
        return self.data[index]

    def __setitem__(self, index, value):
        self.writes.append((index, value))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_a_stencil_from_file_to_file(every, stored, axis):
    x, out = stored("x", DATA), stored("y", np.zeros_like(DATA))
    laplace = partial(ndimage.laplace, mode="wrap")
    result = every.map_blocks(laplace, x, axis=axis, halo=1, boundary="wrap", block=7, out=out)
    assert result is out
    np.testing.assert_array_equal(stored("y")[...], laplace(DATA))


def test_a_file_in_place_and_reduced(every, stored):
    x = stored("x", DATA)
    every.map_blocks(gpupool.fuse(lambda x: 2 * x), x, block=7, out=x)
    np.testing.assert_array_equal(x[...], 2 * DATA)
    assert every.map_reduce(np.sum, x, combine=np.add, block=7) == 2 * DATA.sum()


def test_a_file_opened_twice_still_overlaps_itself(every, stored):
    x = stored("x", DATA)
    with pytest.raises(ValueError, match="overlaps"):
        every.map_blocks(np.negative, x, halo=1, block=7, out=stored("x"))
    np.testing.assert_array_equal(x[...], DATA)


@pytest.mark.third_party_leaks
def test_equal_zarr_arrays_in_memory_do_not_overlap(every):
    zarr = pytest.importorskip("zarr")
    x, out = (zarr.create_array({}, shape=(20,), dtype="f8", compressors=None) for _ in "xy")
    every.map_blocks(np.cos, x, halo=1, block=5, out=out)
    np.testing.assert_array_equal(out[...], np.ones(20))


@pytest.mark.parametrize("boundary", ["wrap", "reflect", "maximum", "minimum", "mean"])
def test_no_read_is_longer_than_a_block(every, boundary):
    x, out = Recorder(DATA), Recorder(np.empty_like(DATA))
    roll = partial(np.roll, shift=2, axis=0)
    every.map_blocks(roll, x, halo=2, boundary=boundary, block=3, out=out)
    assert max(x.reads) == 3 + 2 * 2
    assert len(out.writes) == 14
    for index, value in out.writes:
        out.data[index] = value
    np.testing.assert_array_equal(out.data, np.pad(DATA, [(2, 0), (0, 0), (0, 0)], boundary)[:-2])


@pytest.mark.parametrize("method", ["__getitem__", "__setitem__"])
def test_an_error_from_a_file_reaches_the_caller(every, method):
    def fail(*args):
        raise OSError("the disk is gone")

    broken = type("Broken", (Recorder,), {method: fail})
    with pytest.raises(OSError, match="the disk is gone"):
        every.map_blocks(np.negative, broken(DATA), block=3, out=broken(DATA + 0))


def test_work_is_proportional_to_size(every):
    for length in 1000, 4000:
        x, out = Recorder(np.ones(length)), Recorder(np.ones(length))
        every.map_blocks(np.negative, x, block=10, out=out)
        assert sum(x.reads) == sum(len(value) for _, value in out.writes) == length


@pytest.mark.parametrize("library", ["numpy", "h5py"])
def test_a_file_ten_times_the_memory_limit(script, device, library):
    pytest.importorskip(library)
    done = script(f"""
        import os, re, threading, time
        from pathlib import Path
        import numpy as np, {library}, gpupool

        LIMIT = 64 << 20
        SHAPE = (640, 1 << 18)

        def create(name):
            if "{library}" == "h5py":
                return h5py.File(name, "w").create_dataset("x", SHAPE, np.float32)
            return np.memmap(name, np.float32, "w+", shape=SHAPE)

        def held():
            # A file's pages are the kernel's cache, which it takes back when it needs to.
            status = Path("/proc/self/status").read_text()
            return sum(int(n) << 10 for n in re.findall(r"Rss(?:Anon|Shmem):\\s*(\\d+)", status))

        def watch():
            while True:
                samples.append(held())
                time.sleep(0.002)

        x, y = create("x"), create("y")
        for row in range(SHAPE[0]):
            x[row] = np.full(SHAPE[1], row, np.float32)
        affine = gpupool.fuse(lambda x: 2 * x + 1)
        samples = [held()]
        with gpupool.Pool([{device.index}], memory_limit=LIMIT) as pool:
            threading.Thread(target=watch, daemon=True).start()
            pool.map_blocks(affine, x, out=y)
            top = pool.map_reduce(np.max, y, combine=max)
            print((max(samples) - samples[0]) / LIMIT)
        assert top == 2 * SHAPE[0] - 1
        assert all((y[row] == 2 * row + 1).all() for row in range(SHAPE[0]))
        os.remove("x"), os.remove("y")
    """)
    assert 0 < float(done.stdout) < 1
