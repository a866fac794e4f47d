/* complex64_t and, on devices with doubles, complex128_t, laid out as in NumPy.
 *
 * The types are structs, so that `a * b` does not compile into a product of parts. For drivers
 * that fail on structs, -DGPUPOOL_COMPLEX_VECTOR=1 makes them float2 and double2. Code that uses
 * only the functions below works in both layouts.
 */
#ifndef GPUPOOL_COMPLEX_H
#define GPUPOOL_COMPLEX_H

#ifndef GPUPOOL_COMPLEX_VECTOR
#ifdef GPUPOOL_FRAGILE_STRUCTS
#define GPUPOOL_COMPLEX_VECTOR 1
#else
#define GPUPOOL_COMPLEX_VECTOR 0
#endif
#endif

/* The second half of this file is included once for each precision. */
#define GP_REAL float
#define GP_PAIR float2
#define GP_LIMIT(name) FLT_##name
#define GP(name) complex64_##name
#include <gpupool/complex.h>

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#define GP_REAL double
#define GP_PAIR double2
#define GP_LIMIT(name) DBL_##name
#define GP(name) complex128_##name
#include <gpupool/complex.h>
#endif

#elif defined(GP_PAIR)

#if GPUPOOL_COMPLEX_VECTOR
typedef GP_PAIR GP(t);
#else
typedef struct { GP_REAL x, y; } GP(t);
#endif

static inline GP(t) GP(new)(GP_REAL real, GP_REAL imag)
{
    GP(t) z;
    z.x = real;
    z.y = imag;
    return z;
}

static inline GP_REAL GP(real)(GP(t) z) { return z.x; }
static inline GP_REAL GP(imag)(GP(t) z) { return z.y; }
static inline GP_REAL GP(abs)(GP(t) z) { return hypot(z.x, z.y); }
static inline GP_REAL GP(angle)(GP(t) z) { return atan2(z.y, z.x); }
static inline GP(t) GP(neg)(GP(t) z) { return GP(new)(-z.x, -z.y); }
static inline GP(t) GP(conj)(GP(t) z) { return GP(new)(z.x, -z.y); }
static inline GP(t) GP(scale)(GP(t) z, GP_REAL k) { return GP(new)(z.x * k, z.y * k); }
static inline GP(t) GP(add)(GP(t) a, GP(t) b) { return GP(new)(a.x + b.x, a.y + b.y); }
static inline GP(t) GP(sub)(GP(t) a, GP(t) b) { return GP(new)(a.x - b.x, a.y - b.y); }

static inline GP(t) GP(mul)(GP(t) a, GP(t) b)
{
    return GP(new)(a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x);
}

/* Smith's method, which never squares b and so does not overflow early. */
static inline GP(t) GP(div)(GP(t) a, GP(t) b)
{
    if (b.x == 0 && b.y == 0)
        return GP(scale)(a, INFINITY);
    if (fabs(b.x) >= fabs(b.y)) {
        GP_REAL ratio = b.y / b.x;
        return GP(scale)(GP(new)(a.x + a.y * ratio, a.y - a.x * ratio), 1 / (b.x + b.y * ratio));
    }
    GP_REAL ratio = b.x / b.y;
    return GP(scale)(GP(new)(a.x * ratio + a.y, a.y * ratio - a.x), 1 / (b.y + b.x * ratio));
}

static inline GP(t) GP(exp)(GP(t) z)
{
    if (isinf(z.x) && !isfinite(z.y))
        return z.x < 0 ? GP(new)(0, 0) : GP(new)(z.x, NAN);
    /* exp(x) can overflow where exp(x) cos(y) does not, so a large one is applied in halves. */
    bool large = z.x > 64;
    GP_REAL first = exp(large ? z.x / 2 : z.x), second = large ? first : 1;
    return GP(new)(cos(z.y) * first * second, z.y == 0 ? z.y : sin(z.y) * first * second);
}

/* The even power of two that takes z away from overflow and from the subnormal numbers. */
static inline int GP(rescaling_)(GP(t) z)
{
    GP_REAL size = fmax(fabs(z.x), fabs(z.y));
    return size > GP_LIMIT(MAX) / 4 ? -2 : size < GP_LIMIT(MIN) * 4 ? 64 : 0;
}

static inline GP(t) GP(log)(GP(t) z)
{
    int shift = GP(rescaling_)(z);
    GP_REAL size = hypot(ldexp(z.x, shift), ldexp(z.y, shift));
    /* Near the unit circle, rounding |z| would lose the digits that matter. */
    GP_REAL big = maxmag(z.x, z.y), small = minmag(z.x, z.y);
    GP_REAL real = size > 0.75f && size < 1.5f
        ? log1p((big - 1) * (big + 1) + small * small) / 2
        : log(size) - shift * log((GP_REAL)2);
    return GP(new)(real, GP(angle)(z));
}

static inline GP(t) GP(sqrt)(GP(t) z)
{
    if (isinf(z.y))
        return GP(new)(INFINITY, z.y);
    if (z.x == 0 && z.y == 0)
        return GP(new)(0, z.y);
    int shift = GP(rescaling_)(z);
    GP_REAL x = ldexp(z.x, shift), y = ldexp(z.y, shift);
    GP_REAL big = ldexp(sqrt((fabs(x) + hypot(x, y)) / 2), -shift / 2);
    GP_REAL small = fabs(z.y) / (2 * big);
    return x < 0 ? GP(new)(small, copysign(big, z.y)) : GP(new)(big, copysign(small, z.y));
}

static inline GP(t) GP(pow)(GP(t) a, GP(t) b)
{
    if (b.x == 0 && b.y == 0)
        return GP(new)(1, 0);
    if (a.x == 0 && a.y == 0)
        return b.x > 0 ? GP(new)(0, 0) : GP(new)(NAN, NAN);
    if (b.y != 0 || b.x != trunc(b.x) || fabs(b.x) >= 100)
        return GP(exp)(GP(mul)(b, GP(log)(a)));
    /* Small whole powers are products, so that i squared is exactly -1. */
    int n = (int)fabs(b.x);
    GP(t) power = a;
    for (int bit = 30 - clz(n); bit >= 0; bit--) {
        power = GP(mul)(power, power);
        if (n >> bit & 1)
            power = GP(mul)(power, a);
    }
    return b.x < 0 ? GP(div)(GP(new)(1, 0), power) : power;
}

#undef GP_REAL
#undef GP_PAIR
#undef GP_LIMIT
#undef GP
#endif
