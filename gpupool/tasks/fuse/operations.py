"""The table of ufuncs. The tracer, the tests and the list in the docs all read it.

Code is keyed by dtype kinds: b, i, u, f and c, and m for int64 mixed with uint64. `{0}` and `{1}`
are the operands, and `dtypes.instantiate` explains the `$` names. Functions named `..._$T` are in
the helpers folder.
"""

import sys
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

Code: TypeAlias = str | tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Operation:
    """An expression per result, by dtype kind, and how far off a conforming device may be."""

    code: dict[str, tuple[str, ...]]
    ulps: int
    complex_ulps: int
    # For these kinds a small result is a difference, so its error is in ulps of 1.
    cancels: str


def _op(ulps: int = 0, complex_ulps: int = 0, cancels: str = "", **code: Code) -> Operation:
    by_kind = {
        kind: (results,) if isinstance(results, str) else results
        for kinds, results in code.items()
        for kind in kinds
    }
    return Operation(by_kind, ulps, complex_ulps, cancels)


def _comparison(sign: str, c: str) -> Operation:
    signs, bits = f"({{1}} < 0) {sign} ({{0}} < 0)", f"(ulong){{0}} {sign} (ulong){{1}}"
    return _op(biuf=f"{{0}} {sign} {{1}}", m=f"{{0}} < 0 || {{1}} < 0 ? {signs} : {bits}", c=c)


def _logical(sign: str) -> Operation:
    return _op(
        biuf=f"({{0}} != 0) {sign} ({{1}} != 0)", c=f"any({{0}} != 0) {sign} any({{1}} != 0)"
    )


def _first_if(comparison: str, or_nan: str) -> Operation:
    sign, operands = (">", "{1}, {0}") if comparison == "greater" else ("<", "{0}, {1}")
    return _op(
        biu=f"{{0}} {sign} {{1}} ? {{0}} : {{1}}",
        f=f"{{0}} {sign} {{1}} || isnan({or_nan}) ? {{0}} : {{1}}",
        c=f"less_equal_$T({operands}) || isnan_$T({or_nan}) ? {{0}} : {{1}}",
    )


UFUNCS: dict[str, Operation] = {
    # Arithmetic
    "add": _op(b="{0} | {1}", iu="($U){0} + ($U){1}", fc="{0} + {1}"),
    "subtract": _op(iu="($U){0} - ($U){1}", fc="{0} - {1}"),
    "multiply": _op(
        0, 2, b="{0} & {1}", iu="($U){0} * ($U){1}", f="{0} * {1}", c="${C}_mul({0}, {1})"
    ),
    "divide": _op(3, 8, f="{0} / {1}", c="${C}_div({0}, {1})"),
    "floor_divide": _op(iuf="floor_divide_$T({0}, {1})"),
    "remainder": _op(iuf="remainder_$T({0}, {1})"),
    "divmod": _op(iuf=("floor_divide_$T({0}, {1})", "remainder_$T({0}, {1})")),
    "fmod": _op(iu="fmod_$T({0}, {1})", f="fmod({0}, {1})"),
    "negative": _op(iu="-($U){0}", fc="-{0}"),
    "positive": _op(biufc="{0}"),
    "absolute": _op(0, 4, b="{0}", iu="magnitude_$T({0})", f="fabs({0})", c="${C}_abs({0})"),
    "fabs": _op(f="fabs({0})"),
    "sign": _op(
        0,
        8,
        iu="({0} > 0) - ({0} < 0)",
        f="isnan({0}) ? {0} : ({0} > 0) - ({0} < 0)",
        c="sign_$T({0})",
    ),
    "heaviside": _op(f="isnan({0}) ? {0} : {0} == 0 ? {1} : {0} > 0"),
    "conjugate": _op(iuf="{0}", c="${C}_conj({0})"),
    "square": _op(0, 2, iu="($U){0} * ($U){0}", f="{0} * {0}", c="${C}_mul({0}, {0})"),
    "reciprocal": _op(
        3, 8, iu="magnitude_$T({0}) == 1 ? {0} : 0", f="1 / {0}", c="reciprocal_$T({0})"
    ),
    "power": _op(16, 64, iu="power_$T({0}, {1})", f="pow({0}, {1})", c="${C}_pow({0}, {1})"),
    "float_power": _op(16, 64, f="pow({0}, {1})", c="${C}_pow({0}, {1})"),
    "sqrt": _op(3, 8, f="sqrt({0})", c="${C}_sqrt({0})"),
    "cbrt": _op(2, f="cbrt({0})"),
    "hypot": _op(4, f="hypot({0}, {1})"),
    "gcd": _op(iu="gcd_$T({0}, {1})"),
    "lcm": _op(iu="lcm_$T({0}, {1})"),
    # Comparison
    "equal": _comparison("==", c="all({0} == {1})"),
    "not_equal": _comparison("!=", c="any({0} != {1})"),
    "less": _comparison("<", c="less_$T({0}, {1})"),
    "less_equal": _comparison("<=", c="less_equal_$T({0}, {1})"),
    "greater": _comparison(">", c="less_$T({1}, {0})"),
    "greater_equal": _comparison(">=", c="less_equal_$T({1}, {0})"),
    "maximum": _first_if("greater", or_nan="{0}"),
    "minimum": _first_if("less", or_nan="{0}"),
    "fmax": _first_if("greater", or_nan="{1}"),
    "fmin": _first_if("less", or_nan="{1}"),
    # Logic and bits
    "logical_and": _logical("&"),
    "logical_or": _logical("|"),
    "logical_xor": _logical("^"),
    "logical_not": _op(biuf="{0} == 0", c="all({0} == 0)"),
    "bitwise_and": _op(biu="{0} & {1}"),
    "bitwise_or": _op(biu="{0} | {1}"),
    "bitwise_xor": _op(biu="{0} ^ {1}"),
    "invert": _op(b="!{0}", iu="~{0}"),
    "left_shift": _op(iu="($U){1} < $BITS ? ($U){0} << {1} : 0"),
    "right_shift": _op(iu="($U){1} < $BITS ? {0} >> {1} : -({0} < 0)"),
    "bitwise_count": _op(iu="popcount(magnitude_$T({0}))"),
    # Rounding and representation
    "rint": _op(fc="rint({0})"),
    "floor": _op(biu="{0}", f="floor({0})"),
    "ceil": _op(biu="{0}", f="ceil({0})"),
    "trunc": _op(biu="{0}", f="trunc({0})"),
    "modf": _op(f=("copysign(isinf({0}) ? 0 : {0} - trunc({0}), {0})", "trunc({0})")),
    "frexp": _op(f=("mantissa_$T({0})", "exponent_$T({0})")),
    "ldexp": _op(f="ldexp({0}, (int)clamp((long){1}, -4096L, 4096L))"),
    "isnan": _op(biu="0", f="isnan({0})", c="isnan_$T({0})"),
    "isinf": _op(biu="0", f="isinf({0})", c="any(isinf({0}))"),
    "isfinite": _op(biu="1", f="isfinite({0})", c="all(isfinite({0}))"),
    "signbit": _op(f="signbit({0})"),
    "copysign": _op(f="copysign({0}, {1})"),
    "nextafter": _op(f="nextafter({0}, {1})"),
    "spacing": _op(f="nextafter({0}, ($T)({0} < 0 ? -INFINITY : INFINITY)) - {0}"),
    # Exponentials and logarithms
    "exp": _op(3, 16, f="exp({0})", c="${C}_exp({0})"),
    "exp2": _op(3, 16, f="exp2({0})", c="${C}_exp({0} * M_LN2$F)"),
    "expm1": _op(3, 32, cancels="c", f="expm1({0})", c="expm1_$T({0})"),
    "log": _op(3, 16, f="log({0})", c="${C}_log({0})"),
    "log2": _op(3, 16, f="log2({0})", c="${C}_log({0}) * M_LOG2E$F"),
    "log10": _op(3, 16, f="log10({0})", c="${C}_log({0}) * M_LOG10E$F"),
    "log1p": _op(2, 16, cancels="c", f="log1p({0})", c="log1p_$T({0})"),
    "logaddexp": _op(8, cancels="f", f="logaddexp_$T({0}, {1})"),
    "logaddexp2": _op(8, cancels="f", f="logaddexp2_$T({0}, {1})"),
    # Trigonometry
    "sin": _op(4, 16, f="sin({0})", c="sinh_$T({0}.yx).yx"),
    "cos": _op(4, 16, f="cos({0})", c="cosh_$T(($T)(-{0}.y, {0}.x))"),
    "tan": _op(5, 32, f="tan({0})", c="tanh_$T({0}.yx).yx"),
    "sinh": _op(4, 16, f="sinh({0})", c="sinh_$T({0})"),
    "cosh": _op(4, 16, f="cosh({0})", c="cosh_$T({0})"),
    "tanh": _op(5, 32, f="tanh({0})", c="tanh_$T({0})"),
    "arcsin": _op(4, 32, f="asin({0})", c="arcsin_$T({0})"),
    "arccos": _op(4, 32, f="acos({0})", c="arccos_$T({0})"),
    "arctan": _op(5, 32, f="atan({0})", c="arctanh_$T({0}.yx).yx"),
    "arcsinh": _op(4, 32, f="asinh({0})", c="arcsin_$T({0}.yx).yx"),
    "arccosh": _op(4, 32, f="acosh({0})", c="arccosh_$T({0})"),
    "arctanh": _op(5, 32, f="atanh({0})", c="arctanh_$T({0})"),
    "arctan2": _op(6, f="atan2({0}, {1})"),
    "deg2rad": _op(2, f="{0} * (M_PI$F / 180)"),
    "radians": _op(2, f="{0} * (M_PI$F / 180)"),
    "rad2deg": _op(2, f="{0} * (180 / M_PI$F)"),
    "degrees": _op(2, f="{0} * (180 / M_PI$F)"),
}

SCIPY_UFUNCS: dict[str, Operation] = {
    "erf": _op(16, f="erf({0})"),
    "erfc": _op(16, f="erfc({0})"),
    "ndtr": _op(20, f="ndtr_$T({0})"),
    "expit": _op(8, f="1 / (1 + exp(-{0}))"),
    "gamma": _op(16, f="tgamma({0})"),
    "gammaln": _op(32, cancels="f", f="isinf({0}) ? {0} : lgamma({0})"),
}

TABLES = {"numpy": UFUNCS, "scipy.special": SCIPY_UFUNCS}

# What NumPy itself does for `power` when the exponent is a scalar.
SCALAR_POWER = _op(iu="power_$T({0}, {1})", fc="scalar_power_$T({0}, {1})")


def find(ufunc: np.ufunc) -> Operation | None:
    """Whoever holds a SciPy ufunc has imported SciPy, so this never has to."""
    name = ufunc.__name__
    for module, table in TABLES.items():
        if name in table and getattr(sys.modules.get(module), name, None) is ufunc:
            return table[name]
    return None
