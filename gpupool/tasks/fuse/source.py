"""Turns a graph into OpenCL C. No text here comes from the user: names are made from numbers."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache
from importlib.resources import files
from itertools import groupby
from typing import NamedTuple

import numpy as np

from gpupool.tasks.fuse.dtypes import C_TYPES, DType, instantiate, needs_fp64
from gpupool.tasks.fuse.graph import ARRAY_INPUT, SCALAR_INPUT, Node, Output
from gpupool.tasks.fuse.operations import UFUNCS
from gpupool.tasks.fuse.shapes import Axes, broadcast_axes

# In a reduction, a group of LANES work-items takes TILE adjacent elements. Neighbours read
# neighbours, which is what both GPUs and vectorising CPU compilers want.
LANES, TILE = 64, 4096
# OpenCL promises only 1024 bytes of arguments. Beyond this many, scalars travel in arrays.
MAX_SCALARS = 48


class Program(NamedTuple):
    source: str
    inputs: dict[str, int]  # the node behind each array and scalar parameter
    tables: dict[str, list[int]]  # the scalar nodes in each table parameter
    lengths: dict[str, int]  # the axis of the common shape, from the end, behind each length
    dtypes: dict[str, DType]  # of the pointer parameters
    needs_fp64: bool
    is_flat: bool  # element i of each output depends only on element i of each array


@lru_cache(maxsize=256)
def generate(nodes: tuple[Node, ...], outputs: tuple[Output, ...]) -> Program:
    return _Writer(nodes, outputs).program()


class _Writer:
    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Output]) -> None:
        self.nodes, self.outputs = nodes, outputs
        self.live = self._needed_by(outputs)
        self.arrays = [n for n in self.live if nodes[n].code == ARRAY_INPUT]
        self.scalars = [n for n in self.live if nodes[n].code == SCALAR_INPUT]
        self.tables: dict[str, list[int]] = {}
        if len(self.scalars) > MAX_SCALARS:
            for n in self.scalars:
                self.tables.setdefault(f"table_{nodes[n].dtype.name}", []).append(n)
        all_axes = [nodes[n].axes for n in self.arrays + [output.node for output in outputs]]
        reduces = any(output.reduction for output in outputs)
        self.is_flat = len(set(all_axes)) == 1 and not reduces and not self.tables
        common = () if self.is_flat else broadcast_axes(*all_axes)
        self.lengths = {f"n{-axis}": axis for axis in _kept(common)}

    def program(self) -> Program:
        nodes = self.nodes
        arrays = {f"in{n}": n for n in self.arrays}
        scalars = {} if self.tables else {f"in{n}": n for n in self.scalars}
        read = {name: nodes[n].dtype for name, n in arrays.items()}
        read |= {name: nodes[members[0]].dtype for name, members in self.tables.items()}
        written = {f"out{k}": nodes[output.node].dtype for k, output in enumerate(self.outputs)}
        parameters = [
            *(f"global const {C_TYPES[dtype]} *restrict {name}" for name, dtype in read.items()),
            *(f"global {C_TYPES[dtype]} *restrict {name}" for name, dtype in written.items()),
            *(f"const {C_TYPES[nodes[n].dtype]} {name}" for name, n in scalars.items()),
            *(f"const ulong {name}" for name in (["size"] if self.is_flat else self.lengths)),
        ]
        body = "\n".join(_indent(self._body()))
        dtypes = sorted({nodes[n].dtype for n in self.live}, key=str)
        fp64 = any(map(needs_fp64, dtypes))
        source = "\n".join(
            [
                "#pragma OPENCL FP_CONTRACT OFF",
                *(["#pragma OPENCL EXTENSION cl_khr_fp64 : enable"] if fp64 else []),
                *_helpers_for(body, dtypes),
                "kernel void fused(",
                ",\n".join(_indent(parameters)) + ")",
                "{",
                body,
                "}\n",
            ]
        )
        inputs = arrays | scalars
        return Program(
            source, inputs, self.tables, self.lengths, read | written, fp64, self.is_flat
        )

    def _needed_by(self, outputs: Iterable[Output]) -> list[int]:
        needed = {output.node for output in outputs}
        for n in range(max(needed), -1, -1):
            if n in needed:
                needed.update(self.nodes[n].operands)
        return sorted(needed)

    def _body(self) -> Iterator[str]:
        """One block for the outputs of each shape, and another for the reductions over it."""
        blocks: dict[tuple[Axes, bool], dict[int, Output]] = {}
        for k, output in enumerate(self.outputs):
            key = self.nodes[output.node].axes, output.reduction is not None
            blocks.setdefault(key, {})[k] = output
        yield "const size_t item = get_global_id(0);"
        for (axes, reduces), outputs in blocks.items():
            yield from (self._reduction if reduces else self._elementwise)(axes, outputs)

    def _elementwise(self, axes: Axes, outputs: dict[int, Output]) -> Iterator[str]:
        yield f"if (item < {'size' if self.is_flat else _product(_kept(axes))}) {{"
        yield "    const size_t i = item;"
        yield from _indent(self._values(axes, outputs.values()))
        yield from (f"    out{k}[i] = v{output.node};" for k, output in outputs.items())
        yield "}"

    def _reduction(self, axes: Axes, outputs: dict[int, Output]) -> Iterator[str]:
        size = _product(_kept(axes))
        totals = [_total(k, output, self.nodes[output.node].dtype) for k, output in outputs.items()]
        yield f"if (get_group_id(0) * {TILE} < {size}) {{"
        yield f"    const ulong first = get_group_id(0) * {TILE};"
        yield f"    const int count = min({size} - first, {TILE}UL), lane = get_local_id(0);"
        yield from _indent(total.start for total in totals)
        yield f"    for (int done = 0; done < count; done += {LANES}) {{"
        yield "        if (done + lane < count) {"
        yield "            const size_t i = first + done + get_local_id(0);"
        yield from _indent(self._values(axes, outputs.values()), 3)
        yield from _indent((total.update for total in totals), 3)
        yield "        }"
        yield "    }"
        yield from _indent(total.store for total in totals)
        yield "}"

    def _values(self, axes: Axes, outputs: Iterable[Output]) -> Iterator[str]:
        """A variable for each node behind `outputs`, at element `i` of an array with `axes`."""
        in_tables = {
            n: f"{name}[{position}]"
            for name, members in self.tables.items()
            for position, n in enumerate(members)
        }
        for n in self._needed_by(outputs):
            node = self.nodes[n]
            if node.code == ARRAY_INPUT:
                value = f"in{n}[{_index(node.axes, axes)}]"
            elif node.code == SCALAR_INPUT:
                value = in_tables.get(n, f"in{n}")
            else:
                value = node.code.format(*[f"v{operand}" for operand in node.operands])
            if node.dtype.kind == "b":
                value = f"({value}) != 0"
            yield f"const {C_TYPES[node.dtype]} v{n} = {value};"


class _Total(NamedTuple):
    start: str
    update: str
    store: str


def _total(k: int, output: Output, dtype: DType) -> _Total:
    c_type, total, value = C_TYPES[dtype], f"total{k}", f"v{output.node}"
    assert output.reduction is not None
    if output.reduction == "add" and dtype.kind in "fc":
        # Knuth's two-sum keeps what each addition rounds away.
        return _Total(
            f"{c_type} {total} = 0, lost{k} = 0;",
            f"const {c_type} sum{k} = {total} + {value}, taken{k} = sum{k} - {total}; "
            f"lost{k} += ({total} - (sum{k} - taken{k})) + ({value} - taken{k}); "
            f"{total} = sum{k};",
            f"out{k}[item] = isfinite(lost{k}) ? {total} + lost{k} : {total};",
        )
    (code,) = UFUNCS[output.reduction].code[dtype.kind]
    return _Total(
        f"{c_type} {total} = {_identity(output.reduction, dtype)};",
        f"{total} = {instantiate(code, dtype).format(total, value)};",
        f"out{k}[item] = {total};",
    )


def _identity(reduction: str, dtype: DType) -> str:
    if dtype.kind == "b" or reduction == "add":
        return "1" if reduction in ("minimum", "logical_and") else "0"
    if dtype.kind in "fc":
        return "INFINITY" if reduction == "minimum" else "-INFINITY"
    limit = np.iinfo(dtype).max if reduction == "minimum" else np.iinfo(dtype).min
    return f"({C_TYPES[dtype]}){limit % 2**64}UL"


def _kept(axes: Axes) -> list[int]:
    """The axes that are longer than 1, counted from the end."""
    return [axis for axis in range(-len(axes), 0) if axes[axis]]


def _product(axes: Iterable[int]) -> str:
    return "(" + (" * ".join(f"n{-axis}" for axis in axes) or "1") + ")"


def _index(operand: Axes, result: Axes) -> str:
    """Where element `i` of the result is in an operand. Adjacent axes are taken as one."""
    remaining, own = _kept(result), _kept(operand)
    index = ""
    for position, (is_own, group) in enumerate(groupby(_kept(result), own.__contains__)):
        run = list(group)
        remaining = remaining[len(run) :]
        if is_own:
            term = f"i / {_product(remaining)}" if remaining else "i"
            term += f" % {_product(run)}" if position else ""
            index = f"({index}) * {_product(run)} + {term}" if index else term
    return index or "0"


def _helpers_for(body: str, dtypes: Iterable[DType]) -> Iterator[str]:
    """The helper files, instantiated for those types for which `body` calls into them."""
    called = set(re.findall(r"\w+(?=\()", body))
    real_parts = [np.finfo(dtype).dtype for dtype in dtypes if dtype.kind == "c"]
    for dtype in dict.fromkeys([*dtypes, *real_parts]):
        if dtype.kind != "b":
            helpers = _helpers(dtype)
            names = re.findall(r"static inline \w+ (\w+)", helpers)
            if any(name in names or name.startswith(f"{dtype.name}_") for name in called):
                yield helpers


@cache
def _helpers(dtype: DType) -> str:
    name = {"f": "real", "c": "complex"}.get(dtype.kind, "integer")
    return instantiate((files(__package__) / "helpers" / f"{name}.cl").read_text(), dtype)


def _indent(lines: Iterable[str], levels: int = 1) -> Iterator[str]:
    return ("    " * levels + line for line in lines)
