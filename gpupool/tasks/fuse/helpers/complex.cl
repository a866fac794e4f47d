#undef GPUPOOL_COMPLEX_VECTOR
#define GPUPOOL_COMPLEX_VECTOR 1
#include <gpupool/complex.h>

static inline bool isnan_$T($T z) { return isnan(z.x) || isnan(z.y); }

/* NumPy orders complex numbers by real part, then by imaginary part. */
static inline bool less_$T($T a, $T b)
{
    return a.x == b.x ? a.y < b.y : a.x < b.x && !isnan(a.y) && !isnan(b.y);
}

static inline bool less_equal_$T($T a, $T b) { return less_$T(a, b) || all(a == b); }

static inline $T sign_$T($T z)
{
    if (isinf(z.x))
        return isinf(z.y) ? ($T)(NAN) : ($T)(sign(z.x), 0);
    if (isinf(z.y))
        return ($T)(0, sign(z.y));
    $R size = ${C}_abs(z);
    return size == 0 ? ($T)(0) : z / size;
}

static inline $T reciprocal_$T($T z) { return ${C}_div(($T)(1, 0), z); }

static inline $T scalar_power_$T($T a, $T b)
{
    if (b.x == 2 && b.y == 0)
        return ${C}_mul(a, a);
    return b.x == 0.5f && b.y == 0 ? ${C}_sqrt(a) : ${C}_pow(a, b);
}

static inline $T expm1_$T($T z)
{
    $R sine = sin(z.y / 2);
    return ($T)(expm1(z.x) * cos(z.y) - 2 * sine * sine, exp(z.x) * sin(z.y));
}

static inline $T log1p_$T($T z) { return ${C}_log(($T)(1 + z.x, z.y)); }

/* (even cosh x, odd sinh x), with no early overflow, and with zero times anything zero. */
static inline $T hyperbolic_$T($R x, $R even, $R odd)
{
    $R root = exp(fabs(x) / 2);
    $T product = fabs(x) > 64 ? ($T)(even, sign(x) * odd) * (root / 2) * root
                              : ($T)(even * cosh(x), odd * sinh(x));
    return ($T)(even == 0 ? even : product.x, odd == 0 || (x == 0 && isnan(odd)) ? 0 : product.y);
}

static inline $T cosh_$T($T z)
{
    return isinf(z.x) && !isfinite(z.y) ? ($T)(INFINITY, NAN)
                                        : hyperbolic_$T(z.x, cos(z.y), sin(z.y));
}

static inline $T sinh_$T($T z)
{
    return isinf(z.x) && !isfinite(z.y) ? ($T)(INFINITY, NAN)
                                        : hyperbolic_$T(z.x, sin(z.y), cos(z.y)).yx;
}

static inline $T tanh_$T($T z)
{
    if (isinf(z.x))
        return ($T)(sign(z.x), 0);
    $R sine = sin(z.y), cosine = cos(z.y), s = sinh(z.x);
    $T result = fabs(z.x) > 22 ? ($T)(isfinite(z.y) ? sign(z.x) : NAN,
                                      4 * sine * cosine * exp(-2 * fabs(z.x)))
                               : ($T)(s * cosh(z.x), sine * cosine) / (s * s + cosine * cosine);
    return ($T)(z.x == 0 ? z.x : result.x, z.y == 0 ? z.y : result.y);
}

/* Beyond this the inverse functions equal their asymptotes, and squares may overflow. */
static inline bool is_huge_$T($T z) { return fmax(fabs(z.x), fabs(z.y)) > 0x1p30f; }

/* Kahan's formulas, in which the sign of zero picks the side of a branch cut. */
static inline $T arccos_$T($T z)
{
    if (is_huge_$T(z)) {
        $T w = ${C}_log(z);
        return ($T)(fabs(w.y), -copysign(w.x + M_LN2$F, z.y));
    }
    $T m = ${C}_sqrt(($T)(1 - z.x, -z.y)), p = ${C}_sqrt(($T)(1 + z.x, z.y));
    return ($T)(z.x == 0 ? M_PI_2$F : 2 * atan2(m.x, p.x), asinh(p.x * m.y - p.y * m.x));
}

static inline $T arcsin_$T($T z)
{
    if (is_huge_$T(z))
        return ($T)(atan2(z.x, fabs(z.y)), -arccos_$T(z).y);
    $T m = ${C}_sqrt(($T)(1 - z.x, -z.y)), p = ${C}_sqrt(($T)(1 + z.x, z.y));
    return ($T)(z.x == 0 ? z.x : atan2(z.x, m.x * p.x - m.y * p.y), asinh(m.x * p.y - m.y * p.x));
}

static inline $T arccosh_$T($T z)
{
    $T w = arccos_$T(z);
    return ($T)(fabs(w.y), isnan(z.y) ? w.x : copysign(w.x, z.y));
}

static inline $T arctanh_$T($T z)
{
    if (is_huge_$T(z)) {
        $T w = any(isinf(z)) ? ($T)(0) : reciprocal_$T(z / 2) / 2;
        return ($T)(w.x, isnan(z.y) ? NAN : copysign(M_PI_2$F, z.y) + w.y);
    }
    $R x = fabs(z.x), gap = hypot(1 - x, z.y);
    $R real = gap < 0.5f ? (log(hypot(1 + x, z.y)) - log(gap)) / 2 : log1p(4 * x / (gap * gap)) / 4;
    return ($T)(x == 0 ? z.x : copysign(real, z.x),
                atan2(2 * z.y, (1 - x) * (1 + x) - z.y * z.y) / 2);
}
