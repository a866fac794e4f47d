/* Signed overflow and division by zero are undefined in C, so these keep clear of both. */

static inline $U magnitude_$T($T a) { return a < 0 ? -($U)a : ($U)a; }

static inline $T fmod_$T($T a, $T b) { return a % (magnitude_$T(b) <= 1 ? 1 : b); }

static inline $T remainder_$T($T a, $T b)
{
    $T rest = fmod_$T(a, b);
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

static inline $T floor_divide_$T($T a, $T b)
{
    if (magnitude_$T(b) <= 1)
        return ($U)a * ($U)b;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static inline $T power_$T($T a, $T b)
{
    $U result = 1, square = a;
    for ($U bits = b; bits; bits >>= 1, square *= square)
        result *= bits & 1 ? square : 1;
    return result;
}

static inline $U gcd_$T($T a, $T b)
{
    $U divisor = magnitude_$T(a), next = magnitude_$T(b);
    while (next) {
        $U rest = divisor % next;
        divisor = next;
        next = rest;
    }
    return divisor;
}

static inline $T lcm_$T($T a, $T b)
{
    return magnitude_$T(a) / max(gcd_$T(a, b), ($U)1) * magnitude_$T(b);
}
