"""The worker's one context. This is the object that `gpupool.current()` gives."""

from __future__ import annotations

import contextlib
import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.tools

from gpupool.devices import quirks
from gpupool.devices.info import DeviceInfo
from gpupool.tasks.kernel import separate_includes, split_options
from gpupool.transport.messages import Setup
from gpupool.transport.status import PHASE, Phase
from gpupool_worker import cache
from gpupool_worker.faults import DeviceLost, translate
from gpupool_worker.timing import Sampler

_INCLUDE = Path(quirks.__file__).parent.parent / "include"
_CACHED_PROGRAMS = 256
_TEST_SOURCE = "kernel void echo(global int *out, int value) { *out = value; }"


class Program:
    """A built program. Its kernels are attributes, each made once."""

    def __init__(self, program: Any, recipe: tuple[str, tuple[str, ...]]) -> None:
        self.program, self._recipe = program, recipe  # other names are left for kernels
        self._opened: dict[str, Any] = {}  # what `Kernel` tasks share, by kernel name

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        value = vars(self)[name] = getattr(self.program, name)
        return value


class Device:
    def __init__(self, setup: Setup, page: memoryview) -> None:
        self.device: DeviceInfo = setup.device
        self.address = self.device.address
        self.index = setup.worker
        self.state: dict[Any, Any] = {}
        self.block: slice | None = None
        self.page, self.sampler = page, Sampler(setup.traced)
        self.in_place = self.device.kind == "cpu" and not self.device.simulator
        self.queue_seen = False  # until then, a plain callable cannot have left work on it
        os.environ["PYOPENCL_CTX"] = "{}:{}".format(*self.address)
        cache.install()

        try:
            self.handle: Any = cl.get_platforms()[self.address[0]].get_devices()[self.address[1]]
        except (cl.Error, IndexError):
            raise DeviceLost("did not find its device") from None
        self.context: Any = cl.Context([self.handle])
        # Code written for one process then shares the worker's context, and makes none per task.
        vars(cl)["create_some_context"] = lambda *args, **kwargs: self.context
        self.timed = self.new_queue()  # for a Kernel's launches, unless they are small
        self.untimed = cl.CommandQueue(self.context)
        self.compute = self.timed if self.in_place else self.untimed  # the tasks' own
        self.allocator = self.new_pool()
        self.options = tuple(setup.build_options)
        self._options = (*include(_INCLUDE), *quirks.build_options(self.device), *self.options)
        self._programs: OrderedDict[tuple[str, tuple[str, ...]], Program] = OrderedDict()

        self._test_buffer = cl.Buffer(self.context, cl.mem_flags.READ_WRITE, 4)
        self._test_value = 0
        try:
            self._test_kernel = cl.Kernel(cl.Program(self.context, _TEST_SOURCE).build(), "echo")
        except cl.Error as error:
            raise DeviceLost(f"could not build a test kernel: {translate(error)}") from None
        if not self.works():
            raise DeviceLost("failed a test launch")

    @property
    def queue(self) -> Any:
        self.queue_seen = True
        return self.compute

    def new_queue(self) -> Any:
        timed = cl.command_queue_properties.PROFILING_ENABLE
        return cl.CommandQueue(self.context, properties=timed)

    def new_pool(self) -> Any:
        # An allocation that is put off would fail where the pool cannot free anything for it.
        allocator: Any = pyopencl.tools.ImmediateAllocator(self.new_queue())
        return pyopencl.tools.MemoryPool(allocator)

    def build(self, source: str, options: str | Sequence[str] = ()) -> Program:
        if isinstance(source, os.PathLike):
            source = Path(source).read_text(encoding="utf-8", errors="replace")
        recipe = (source, split_options(options))
        if program := self._programs.get(recipe):
            self._programs.move_to_end(recipe)
            return program
        program = self._programs[recipe] = Program(self.compile(*recipe), recipe)
        if len(self._programs) > _CACHED_PROGRAMS:
            self._programs.popitem(last=False)
        return program

    def program_of(self, kernel: Any) -> Program | None:
        """The program from `build` that this kernel is an attribute of."""
        programs = self._programs.values()
        return next((p for p in programs if vars(p).get(kernel.function_name) is kernel), None)

    def compile(self, source: str, options: Sequence[str], cached: bool = True) -> Any:
        program: Any = cl.Program(self.context, source.removeprefix("\ufeff"))
        with self.phase(Phase.BUILD):
            try:
                return program.build(
                    [*self._options, *_with_aliases(options)], cache_dir=None if cached else False
                )
            except cl.Error as error:
                raise translate(error) from None

    def works(self) -> bool:
        """Whether a real launch gives the right answer."""
        self._test_value += 1
        echoed = np.zeros(1, np.int32)
        with self.phase(Phase.WAIT), contextlib.suppress(cl.Error):
            self._test_kernel.set_arg(0, self._test_buffer)
            self._test_kernel.set_arg(1, np.int32(self._test_value))
            cl.enqueue_nd_range_kernel(self.compute, self._test_kernel, (1,), None)
            cl.enqueue_copy(self.compute, echoed, self._test_buffer)
        return bool(echoed[0] == self._test_value)

    @contextlib.contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        before, self.page[PHASE] = self.page[PHASE], phase
        try:
            yield
        finally:
            self.page[PHASE] = before


def include(folder: Path) -> tuple[str, ...]:
    """Options that add an include folder. Drivers disagree on how to quote a space."""
    if any(character.isspace() or character in "\"'" for character in str(folder)):
        return "-I", _alias(folder)
    return "-I", str(folder)


def _with_aliases(options: Sequence[str]) -> list[str]:
    folders, others = separate_includes(options)
    return [*(word for folder in folders for word in include(folder)), *others]


_aliases: dict[Path, str] = {}


def _alias(folder: Path) -> str:
    if folder not in _aliases:
        _aliases[folder] = f"/proc/self/fd/{os.open(folder, os.O_PATH)}"
    return _aliases[folder]
