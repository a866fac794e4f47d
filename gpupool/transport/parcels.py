"""A value taken apart for travel: its arrays (the leaves), and a skeleton for the rest.

The common values need no pickling, and so run no user code:

    value                   skeleton    leaves
    array                   BARE        (array,)
    (array, 2.5)            TUPLE       (array, 2.5)
    {"a": array, "b": f}    a pickle    (array,)
"""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gpupool.transport import by_value
from gpupool.transport.segments import Access, Array, Broadcast, Ref, segment_of

Skeleton: TypeAlias = int | bytes
BARE, TUPLE, PICKLED = 0, 1, 2

# The coarsest alignment that a table gives a leaf; NVIDIA's sub-buffers need this much.
ALIGN = 512

NUMPY_SCALARS = frozenset(np.dtype(code).type for code in "?bBhHiIlLqQefdFD")
SCALARS = NUMPY_SCALARS | {int, float, bool, complex, type(None), type(...)}
ATOM = object()  # in a form, stands for a leaf that is not copied as an array


def exactly(scalar: Any) -> tuple[type, Any]:
    """Equal only for the same type and bits. By value, 1 == 1.0 == True and 0.0 == -0.0."""
    has_bits = isinstance(scalar, (float, complex, np.generic))
    return type(scalar), np.asarray(scalar).tobytes() if has_bits else scalar


class Parcel:
    """`form` is equal for parcels that can share a run; `nbytes` bounds the staging needed."""

    __slots__ = ("form", "leaves", "nbytes", "refs", "skeleton")

    def __init__(
        self,
        skeleton: Skeleton,
        leaves: Sequence[Any],
        form: list[object],
        nbytes: int,
        refs: tuple[Ref, ...] = (),
    ) -> None:
        self.skeleton = skeleton
        self.leaves = leaves
        self.form = form
        self.nbytes = nbytes
        self.refs = refs

    @classmethod
    def of(cls, skeleton: Skeleton, leaves: Sequence[Any]) -> Parcel:
        """Any leaf with a dtype, other than a scalar or a Ref, is an array to be copied."""
        pickled = isinstance(skeleton, bytes)
        form: list[object] = [PICKLED if pickled else skeleton]
        nbytes = len(skeleton) if isinstance(skeleton, bytes) else 0
        for leaf in leaves:
            copied = hasattr(leaf, "dtype") and not isinstance(leaf, Ref | np.generic)
            form.append(leaf.dtype if copied else ATOM)
            nbytes += leaf.nbytes + ALIGN if copied else 0
            if copied and leaf.dtype.metadata:  # which dtypes do not compare
                form[0] = object()
        return cls(skeleton, leaves, form, nbytes, tuple(x for x in leaves if type(x) is Ref))

    @property
    def reach(self) -> int:
        """The bytes of its shared arrays."""
        return sum(ref.nbytes for ref in self.refs if ref.access < Access.BROADCAST)

    def snapshot(self, copy: Callable[[Array], Array]) -> Parcel:
        """Replace this parcel's arrays with copies."""
        self.leaves = [copy(x) if type(x) is np.ndarray else x for x in self.leaves]
        return self


def flat(skeleton: int, values: Sequence[Any], any_order: bool = False) -> Parcel | None:
    """The parcel for arrays and scalars, or None if a value needs pickling.

    With `any_order`, a Fortran-ordered array need not stay so.
    """
    form: list[object] = [skeleton]
    nbytes = 0
    refs: dict[int, Ref] | None = None
    for value in values:
        kind = type(value)
        if kind is np.ndarray and (
            (base := value.base) is None
            or (type(base) is np.ndarray and base.base is None)  # the usual view, known quickly
            or not (segment := segment_of(value))
        ):
            dtype = value.dtype
            if dtype.hasobject or dtype.metadata:
                return None
            if value.ndim > 1 and not any_order and value.flags.fnc:
                return None
            form.append(dtype)
            nbytes += value.nbytes + ALIGN
            continue
        if kind in SCALARS:
            pass
        elif kind is str or kind is bytes:
            nbytes += len(value)
        elif kind is np.ndarray or kind is Broadcast:
            refs = refs or {}
            refs[len(form) - 1] = value.ref if kind is Broadcast else Ref.to(value, segment)  # type: ignore[arg-type]
        else:
            return None
        form.append(ATOM)
    if refs is None:
        return Parcel(skeleton, values, form, nbytes)
    leaves = [refs.get(position, value) for position, value in enumerate(values)]
    return Parcel(skeleton, leaves, form, nbytes, tuple(refs.values()))


class Pickler(by_value.Pickler):
    """cloudpickle, with every array taken out of band as a leaf."""

    def __init__(self) -> None:
        self._file = io.BytesIO()
        self._leaves: list[Any] = []
        self._markers: dict[int, pickle.PickleBuffer] = {}
        markers = self._markers  # not self: a cycle would keep the leaves until a collection
        super().__init__(self._file, 5, lambda buffer: id(buffer) not in markers)

    def parcel(self, value: object) -> Parcel:
        self.dump(value)
        return Parcel.of(self._file.getvalue(), self._leaves)

    def leaf(self, leaf: object) -> tuple[Any, ...]:
        """A reduction that loads as whatever stands in this leaf's place by then."""
        marker = pickle.PickleBuffer(bytearray())
        self._markers[id(marker)] = marker
        self._leaves.append(leaf)
        return _same, (marker,)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, np.ndarray):
            return self._reduce_array(obj)
        if type(obj) is Broadcast:
            return self.leaf(obj.ref)
        return super().reducer_override(obj)

    def _reduce_array(self, array: Array) -> Any:
        kind = type(array)
        if array.dtype.hasobject:
            return NotImplemented
        if kind is np.ma.MaskedArray:
            masked: Any = array
            return _masked, (masked.data, masked._mask, masked._fill_value, masked.hardmask)
        if kind is not np.ndarray and not isinstance(array, np.memmap):
            if kind.__reduce__ is not np.ndarray.__reduce__ or "__reduce_ex__" in vars(kind):
                return NotImplemented
            state = getattr(array, "__dict__", None)
            return np.ndarray.view, (np.asarray(array), kind), state, None, None, _set_attributes
        if segment := segment_of(array):
            return self.leaf(Ref.to(array, segment))
        if array.flags.fnc:
            return np.transpose, (np.asarray(array).T,)
        return self.leaf(np.asarray(array))


def pack_call(args: Sequence[Any], kwargs: dict[str, Any] | None, any_order: bool) -> Parcel:
    if not kwargs and (parcel := flat(TUPLE, args, any_order)):
        return parcel
    return Pickler().parcel((tuple(args), kwargs or {}))


def unpack_call(skeleton: Skeleton, leaves: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    return by_value.loads(skeleton, leaves) if isinstance(skeleton, bytes) else (leaves, {})


def unpack_result(skeleton: Skeleton, leaves: Sequence[Any]) -> Any:
    if isinstance(skeleton, bytes):
        return by_value.loads(skeleton, leaves)
    return leaves[0] if skeleton == BARE else tuple(leaves)


def _same(leaf: object) -> object:
    return leaf


def restrided(memory: Array, shape: Any, dtype: Any, offset: int, strides: Any) -> Array:
    """A copy of the strided array that lies in `memory`."""
    return np.ndarray(shape, dtype, memory, offset, strides).copy("K")


def _masked(data: Array, mask: Any, fill_value: Any, hard: bool) -> Array:
    return np.ma.MaskedArray(data, mask, fill_value=fill_value, hard_mask=hard)


def _set_attributes(obj: object, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)
