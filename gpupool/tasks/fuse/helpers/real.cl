/* Rounded to nearest even where the device's own division is not: floor() would magnify that. */
static inline $T quotient_$T($T a, $T b)
{
    $T guess = a / b, residual = fma(-guess, b, a), better = guess + residual / b;
    return fabs(fma(-better, b, a)) < fabs(residual) ? better : guess;
}

static inline $T remainder_$T($T a, $T b)
{
    $T rest = fmod(a, b);
    return rest == 0 ? copysign(rest, b) : (rest < 0) != (b < 0) ? rest + b : rest;
}

static inline $T floor_divide_$T($T a, $T b)
{
    if (b == 0)
        return a / b;
    $T rest = fmod(a, b);
    $T nearly = quotient_$T(a - rest, b) - (rest != 0 && (rest < 0) != (b < 0));
    $T whole = floor(nearly);
    return nearly == 0 ? copysign(whole, a / b) : whole + (nearly - whole > 0.5f);
}

/* NumPy's short cuts. Every work-item has the same b, so the branches cost nothing. */
static inline $T scalar_power_$T($T a, $T b)
{
    if (b == 2)
        return a * a;
    if (b == 0.5f)
        return sqrt(a);
    if (b == -1)
        return 1 / a;
    return b == 1 ? a : pow(a, b);
}

static inline $T logaddexp_$T($T a, $T b)
{
    return a == b ? a + M_LN2$F : fmax(a, b) + log1p(exp(-fabs(a - b)));
}

static inline $T logaddexp2_$T($T a, $T b)
{
    return a == b ? a + 1 : fmax(a, b) + log1p(exp2(-fabs(a - b))) * M_LOG2E$F;
}

static inline $T ndtr_$T($T a)
{
    /* The tail magnifies the rounding of t by 2 t^2, so that rounding is taken out again. */
    const $T root = M_SQRT1_2$F, root_error = fma(-root, root, ($T)0.5f) * root;
    $T t = -a * root, t_error = fma(-a, root, -t) - a * root_error;
    return erfc(t) * (t > 1 && t < 30 ? 0.5f - t * t_error : 0.5f);
}

static inline $T mantissa_$T($T a)
{
    int exponent;
    return frexp(a, &exponent);
}

static inline int exponent_$T($T a) { return a == 0 || !isfinite(a) ? 0 : ilogb(a) + 1; }

/* C leaves these undefined out of range; they give what NumPy gives on x86. */
static inline int to_int_$T($T a) { return fabs(a) < 0x1p31f ? (int)a : INT_MIN; }
static inline long to_long_$T($T a) { return fabs(a) < 0x1p63f ? (long)a : LONG_MIN; }
static inline ulong to_ulong_$T($T a)
{
    return a >= 0x1p63f && a < 0x1p64f ? (ulong)a : (ulong)to_long_$T(a);
}
