"""The jobs, contenders and figures that sections record and that targets look up."""

LARGE = "1 GiB in arrays of 16 MiB"
MEDIUM = "1 GiB in arrays of 1 MiB"
SMALL = "4,000 arrays of 4 KiB"
NUMPY_LARGE = "NumPy on arrays of 16 MiB"
NUMPY_TINY = "NumPy on 50,000 arrays of 256 B"
ONE_CALL = "one call of 4 KiB at a time"
COMPUTE = "tasks of 5 ms"
START = "start to first result"
COPY = "copying 1 GiB"
WHOLE = "one array of 1 GiB"
FORMULA = "a formula on 1 GiB"
STEPS = "queued steps of 1 ms"
EMPTY_CALLS = "empty calls of an actor"
SHARED = "one shared array of 1 GiB"
ADDED_CPU = {"Kernel": "1 GiB, with and without a CPU", "fuse": "a formula, with and without a CPU"}
TRACED = {MEDIUM: "tracing arrays of 1 MiB", SMALL: "tracing arrays of 4 KiB"}
FILE = "a file ten times memory_limit"
MANY_KERNELS = "20,000 arrays of 4 KiB"
MANY_CALLABLES = "NumPy on 100,000 arrays of 256 B"
MANY_BYTES = "60 arrays of 16 MiB"
MANY_BLOCKS = "1 GiB in blocks"

PLAIN = "plain pyopencl"
REUSING = "plain pyopencl, reusing its results"
SEVERAL = "gpupool callable, more workers"
KERNEL = "gpupool Kernel"
PINNED = "pinned, both ways at once"

DEVICE_TIME = "the device's time for one task"
IDLE = "an idle pool's use of a core"
HELD = "memory that map holds beyond inputs and results"
FILE_HELD = "the pool's memory for that file, against memory_limit"
FLATNESS = "the coordinator's worst cost per task, against that with 1 worker"
NOTICED = "a crash is noticed after"
RECOVERY = "recovery from a crash, against a cold worker's start"
PAUSE = "another worker's longest wait during recovery"
CLUSTER = "tasks of 100 ms: ClusterPool's time against bare Dask's"
SOAK_GROWTH = "soak: growth of the caller's memory after the first part"


def tenth_of(work):
    return f"{work}, a tenth"
