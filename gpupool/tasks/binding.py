"""Matching a call's arguments to a kernel's parameters. Runs in the worker, with no driver."""

from __future__ import annotations

import functools
import inspect
import math
import operator
import reprlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpupool.tasks import by_shape
from gpupool.tasks.kernel import Call, Kernel, Local
from gpupool.tasks.parameters import Parameter
from gpupool.transport.parcels import NUMPY_SCALARS, exactly
from gpupool.transport.segments import Array, Shape
from gpupool.transport.tables import is_native

_KNOWN_CALLS = 4096
_FIXED = frozenset([type(None), int, tuple])


class Output(NamedTuple):
    shape: Shape
    dtype: np.dtype[Any]


class Launch(NamedTuple):
    arguments: list[Any]  # by parameter: an array, an Output, a Local, or a scalar's bytes
    grid: Shape
    local: Shape | None
    finish: Callable[..., Any] | None
    repeats: bool = False  # it would be the same for other arrays of these shapes and dtypes


class Binding:
    """Turns calls of one kernel into launches."""

    def __init__(
        self,
        kernel: Kernel,
        name: str,
        parameters: Sequence[Parameter],
        is_broadcast: Callable[[Array], bool],
    ) -> None:
        self.kernel, self.name, self.parameters = kernel, name, parameters
        self._is_broadcast = is_broadcast
        self._by_name = {parameter.name: parameter for parameter in parameters}
        writable = [p.name for p in parameters if p.space == "global" and not p.const]
        out = kernel.out
        if out is None:
            out = tuple(name for name in writable if name not in kernel.inout)
        self._check_names("out", out, writable, "non-const global pointers")
        self._check_names("inout", kernel.inout, set(writable) - set(out), "writable inputs")
        self._check_names("dtypes", kernel.dtypes, self._by_name, "parameters")
        if isinstance(kernel.shape, Mapping):
            self._check_names("shape", kernel.shape, out, "outputs")
        for key, dtype in kernel.dtypes.items():
            if not dtype.itemsize or self._by_name[key].size % dtype.itemsize:
                raise self._error(self._by_name[key], f"dtypes gives it {dtype}, of another size")

        self._outputs = [p for p in parameters if p.name in out]
        self._inputs = [p for p in parameters if p.name not in out]
        self._arrays = [p for p in self._inputs if p.space in ("global", "constant")]
        self._others = [p for p in self._inputs if p not in self._arrays]
        self._input_names = [p.name for p in self._inputs]
        self.returned = [i for i, p in enumerate(parameters) if p.name in (*out, *kernel.inout)]
        self._lanes: dict[tuple[str, np.dtype[Any]], int] = {}
        self._indexes = {parameter.name: index for index, parameter in enumerate(parameters)}
        self._varies = callable(kernel.local) and not by_shape.cache_key(kernel.local)
        self._known: dict[Hashable, tuple[list[Any], list[tuple[int, int]], Shape, Any]] = {}

    def bind(self, call: Call) -> Launch:
        """Calls that differ only in their arrays' content are worked out once."""
        key = self._key(call)
        if known := self._known.get(key):
            arguments, arrays, grid, local = known
            given = (*call.args, *call.kwargs.values())
            arguments = arguments.copy()
            for index, position in arrays:
                arguments[index] = given[position]
            return Launch(arguments, grid, local, call.finish, True)
        launch = self._work_out(call, key is not None)
        if launch.repeats:
            if len(self._known) >= _KNOWN_CALLS:
                self._known.clear()
            given = (*call.args, *call.kwargs.values())
            if sum(type(value) is np.ndarray for value in given) > len(self._arrays):
                return launch._replace(repeats=False)  # a vector's content counts
            names = [name for name in self._input_names if name not in call.kwargs]
            positions = {name: at for at, name in enumerate((*names, *call.kwargs))}
            arrays = [(self._indexes[p.name], positions[p.name]) for p in self._arrays]
            arguments = [None if type(x) is np.ndarray else x for x in launch.arguments]
            self._known[key] = (arguments, arrays, launch.grid, launch.local)
        return launch

    def _key(self, call: Call) -> Hashable:
        """All that a launch depends on; None if that may be more, as with most functions."""
        shapes = call.shape if type(call.shape) is dict else {None: call.shape}
        if self._varies:
            return None
        key: list[Any] = [tuple(shapes), *call.kwargs]
        for extent in (call.grid, *shapes.values()):
            if type(extent) in _FIXED:
                key.append(extent)
            elif code := by_shape.cache_key(extent):
                key.append(code)
            else:
                return None
        for value in (*call.args, *call.kwargs.values()):
            kind = type(value)
            if kind is np.ndarray and value.ndim and value.flags.c_contiguous:
                if not is_native(value.dtype):
                    return None
                key.append((value.shape, value.dtype, self._is_broadcast(value)))
            elif kind in (int, float) or kind in NUMPY_SCALARS:
                key.append(exactly(value))
            elif code := by_shape.cache_key(value):
                key.append(code)
            else:
                return None
        return tuple(key)

    def _work_out(self, call: Call, has_key: bool) -> Launch:
        values = self._assign(call)
        lead: Shape | None = None  # the shape, in elements, of the first array
        for parameter in self._arrays:
            is_table = parameter.space == "constant" or self._is_broadcast(values[parameter.name])
            shape = self._elements(parameter, values)
            if is_table:
                continue
            if lead is None:
                lead, leader = shape, parameter.name
            elif call.grid is None and shape != lead and math.prod(shape) != math.prod(lead):
                raise ValueError(
                    f"{self.name}: '{leader}' has {math.prod(lead)} elements and "
                    f"'{parameter.name}' has {math.prod(shape)}. Give the Kernel a grid=, or pass "
                    "a table as pool.broadcast(array)."
                )
        if lead is None and self._arrays:  # a sweep over scalars, say
            lead = self._elements(self._arrays[0], values)
        scope = _Scope(self, call, values, lead, has_key)
        arguments = values.copy()
        for parameter in self._outputs:
            arguments[parameter.name] = scope.output(parameter)
        for parameter in self._others:
            arguments[parameter.name] = self._by_value(parameter, scope.value(parameter.name))
        grid = (math.prod(scope.lead()),) if call.grid is None else scope.extent(call.grid, "grid")
        local = None if self.kernel.local is None else scope.extent(self.kernel.local, "local")
        if local is not None and len(local) != len(grid):
            raise ValueError(
                f"{self.name}: local is {local} and grid is {grid}, but they need the same number "
                "of dimensions. The default grid is flat."
            )
        in_order = [arguments[name] for name in self._by_name]
        return Launch(in_order, grid, local, call.finish, scope.repeats)

    def _assign(self, call: Call) -> dict[str, Any]:
        names = self._input_names
        passed_outputs = [p.name for p in self._outputs if p.name in call.kwargs]
        if call.kwargs and not passed_outputs:
            self._check_names("a keyword", call.kwargs, names, "inputs")
            names = [name for name in names if name not in call.kwargs]
        if passed_outputs or len(call.args) != len(names):
            wanted = f"{self.name} takes {len(self._inputs)} arguments "
            wanted += f"({', '.join(self._input_names)}), not {len(call.args) + len(call.kwargs)}."
            if not passed_outputs and len(call.args) < len(names):
                raise TypeError(f"{wanted} Missing: {', '.join(names[len(call.args) :])}.")
            if outputs := passed_outputs or [p.name for p in self._outputs]:
                wanted += (
                    f" The pool makes the outputs ({', '.join(map(repr, outputs))}). To pass an "
                    f"array that the kernel changes, use Kernel(..., inout={outputs[0]!r}); to "
                    "pass one that it only reads, declare it const or use "
                    f"Kernel(..., out={outputs[-1]!r})."
                )
            raise TypeError(wanted)
        return dict(zip(names, call.args, strict=True), **call.kwargs)

    def _elements(self, parameter: Parameter, values: dict[str, Any]) -> Shape:
        """Check an array argument, convert its layout, and give its shape in elements."""
        array = values[parameter.name]
        if not isinstance(array, np.ndarray):
            advice = "Pass a NumPy array."
            if np.isscalar(array):
                advice = "To run a kernel over one long array, use pool.map_blocks(kernel, array)."
            raise self._error(parameter, f"the argument is of type {type(array).__name__}", advice)
        array = values[parameter.name] = for_device(array)
        lanes = self._lanes_in(parameter, array.dtype)
        return array.shape if lanes == 1 else self._without_lanes(parameter, array.shape, lanes)

    def _lanes_in(self, parameter: Parameter, dtype: np.dtype[Any]) -> int:
        if lanes := self._lanes.get((parameter.name, dtype)):
            return lanes
        wanted = self.kernel.dtypes.get(parameter.name)
        if wanted is None:
            wanted, lanes = parameter.dtype, parameter.lanes_in(dtype)
        elif dtype == wanted:
            lanes = parameter.size // dtype.itemsize or 1
        if not lanes:
            advice = f"Pass an array with a structured dtype of {parameter.size} bytes."
            if wanted is not None:
                spelled = f"np.{wanted}" if wanted.isbuiltin else repr(wanted)
                advice = f"Pass {parameter.name}.astype({spelled})."
            raise self._error(parameter, f"the array is {dtype}", advice)
        self._lanes[parameter.name, dtype] = lanes
        return lanes

    def _without_lanes(self, parameter: Parameter, shape: Shape, lanes: int) -> Shape:
        if shape[-1:] != (lanes,):
            advice = f"Its last axis must have length {lanes}"
            advice += ", since OpenCL pads 3 to 4." if shape[-1:] == (3,) and lanes == 4 else "."
            raise self._error(parameter, f"the array's shape is {shape}", advice)
        return shape[:-1]

    def _output_dtype(self, parameter: Parameter, values: dict[str, Any]) -> np.dtype[Any]:
        if parameter.name in self.kernel.dtypes:
            return self.kernel.dtypes[parameter.name]
        if parameter.dtype is None or parameter.lanes > 1:
            for other in self._arrays:  # a float2 output is complex if a float2 input is
                if other.type_name == parameter.type_name:
                    dtype: np.dtype[Any] = values[other.name].dtype
                    if parameter.lanes_in(dtype):
                        return dtype
        if parameter.dtype is None:
            advice = f"Give it one: Kernel(..., dtypes={{{parameter.name!r}: dtype}})."
            raise self._error(parameter, "no NumPy dtype follows from that", advice)
        return parameter.dtype

    def _by_value(self, parameter: Parameter, value: Any) -> Local | bytes:
        if parameter.space == "local":
            if not isinstance(value, Local):
                advice = "Pass gpupool.Local(nbytes)."
                raise self._error(parameter, "it points to local memory", advice)
            return value
        try:
            return parameter.encode(value, self.kernel.dtypes.get(parameter.name))
        except (TypeError, ValueError) as error:
            is_array = isinstance(value, np.ndarray) and value.ndim
            shown = f"an array of shape {value.shape}" if is_array else reprlib.repr(value)
            message = self._error(parameter, f"{shown} does not fit: {error}").args[0]
            raise type(error)(message) from None

    def _error(self, parameter: Parameter, problem: str, advice: str = "") -> TypeError:
        return TypeError(
            f"{self.name}: parameter '{parameter.name}' is {parameter.declared}, "
            f"but {problem}. {advice}".strip()
        )

    def _check_names(self, where: str, names: Any, allowed: Any, what: str) -> None:
        for name in names:
            if name not in allowed:
                raise TypeError(
                    f"{self.name}: {where} names '{name}', which is not one of its {what} "
                    f"({', '.join(sorted(allowed)) or 'it has none'})."
                )


class _Scope:
    """One call's values by name, which functions given for scalars and extents may ask for."""

    def __init__(
        self,
        binding: Binding,
        call: Call,
        values: dict[str, Any],
        lead: Shape | None,
        repeats: bool,
    ) -> None:
        self._binding, self._call, self._values, self._lead = binding, call, values, lead
        self._resolving: list[str] = []
        self.repeats = repeats  # until a function needs an array's content

    def lead(self) -> Shape:
        if self._lead is None:
            raise TypeError(
                f"{self._binding.name} has no input array to take a size from. "
                "Give the Kernel shape= and grid=."
            )
        return self._lead

    def value(self, name: str) -> Any:
        if name in self._values and not callable(self._values[name]):
            return self._values[name]
        if name in self._resolving:
            raise TypeError(f"{self._binding.name}: '{name}' is computed from itself.")
        self._resolving.append(name)
        if name in self._values:
            value = self._values[name] = self._apply(self._values[name])
        else:  # an output: it has a shape, but no content yet
            shape, dtype = self.output(self._binding._by_name[name])
            value = np.broadcast_to(np.zeros((), dtype), shape)
        self._resolving.pop()
        return value

    def output(self, parameter: Parameter) -> Output:
        binding, given = self._binding, self._call.shape
        dtype = binding._output_dtype(parameter, self._values)
        lanes = binding._lanes_in(parameter, dtype)
        if given is not None and isinstance(given, Mapping):
            given = given.get(parameter.name)
        if given is None:
            return Output(self.lead() if lanes == 1 else (*self.lead(), lanes), dtype)
        shape = self.extent(given, "shape")
        if lanes > 1:
            binding._without_lanes(parameter, shape, lanes)
        return Output(shape, dtype)

    def extent(self, given: Any, what: str) -> Shape:
        if callable(given):
            given = self._apply(given)
        try:
            lengths = given if isinstance(given, tuple) or np.ndim(given) else (given,)
            extent = tuple(map(operator.index, lengths))
        except TypeError:
            extent = (-1,)
        if min(extent, default=0) < 0 or (what != "shape" and not 1 <= len(extent) <= 3):
            count = "" if what == "shape" else "one to three "
            raise ValueError(
                f"{self._binding.name}: {what} must be {count}whole numbers that are not "
                f"negative, but it is {given!r}."
            )
        return extent

    def _apply(self, function: Callable[..., Any]) -> Any:
        known = self._binding._by_name
        required, optional = _named_parameters(function)
        self._binding._check_names("a function", required, known, "parameters")
        arguments = {name: self.value(name) for name in required + optional if name in known}
        if self.repeats and (value := by_shape.result(function, arguments)) is not None:
            return value
        self.repeats = False
        return function(**arguments)


@functools.lru_cache(256)
def _named_parameters(function: Callable[..., Any]) -> tuple[list[str], list[str]]:
    named = [
        parameter
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    required = [parameter.name for parameter in named if parameter.default is parameter.empty]
    return required, [parameter.name for parameter in named if parameter.name not in required]


def for_device(array: Array) -> Array:
    """The array as a device needs it, C-contiguous and native-endian; itself if it is already."""
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise TypeError(
            "a device has no masked arrays, and dropping the mask would change the answer. "
            "Pass x.filled(value), or x.data and np.ma.getmaskarray(x)."
        )
    if array.dtype.hasobject:
        raise TypeError(f"an array of dtype {array.dtype} cannot go to a device. Use astype.")
    if array.flags.c_contiguous and is_native(array.dtype):
        return array
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")
