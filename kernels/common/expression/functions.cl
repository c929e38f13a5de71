/* The functions that expressions call. rendering.py copies in those that a program needs.
 *
 * T           the type of the values: a scalar or a vector
 * S           one lane of it
 * I, U        the signed and unsigned integers of T's size and width
 * N           the width, or nothing for a scalar
 * IS_SCALAR   1 or 0
 *
 * The polynomials are minimax fits. They choose without branches, so they vectorise.
 */

/* ---- Any type ---- */

T larger_T(T a, T b) {
    return (a > b) | (a != a) ? a : b;
}

T smaller_T(T a, T b) {
    return (a < b) | (a != a) ? a : b;
}

/* The bounds are usually numbers, so their test leaves the loop. */
T clip_T(T x, T low, T high) {
    const T raised = x < low ? low : x, lowered = raised > high ? high : raised;
    return (low != low) | (high != high) ? low + high : lowered;
}

T relu6_T(T x) {
    const T positive = x < 0 ? (T)0 : x;
    return positive > 6 ? (T)6 : positive;
}

/* ---- Integers ---- */

/* Dividing by 0, or the least value by -1, would stop a CPU. */
T quotient_T(T a, T b) {
    const I negates = (b < 0) & (b == (T)-1);
    const T quotient = a / ((b == 0) | negates ? (T)1 : b);
    return b == 0 ? (T)0 : negates ? as_T(-as_U(a)) : quotient;
}

T rest_T(T a, T b) {
    return b == 0 ? (T)0 : as_T(as_U(a) - as_U(quotient_T(a, b)) * as_U(b));
}

T floor_quotient_T(T a, T b) {
    const T rest = rest_T(a, b);
    return quotient_T(a, b) - ((rest != 0) & ((rest ^ b) < 0) ? (T)1 : (T)0);
}

T floor_rest_T(T a, T b) {
    const T rest = rest_T(a, b);
    return rest + ((rest != 0) & ((rest ^ b) < 0) ? b : (T)0);
}

T integer_power_T(T base, T exponent) {
    U result = 1, square = as_U(base), bits = as_U(exponent);
    for (int i = 0; i < 8 * (int)sizeof(S); i++, bits >>= 1, square *= square)
        result = (bits & 1) != 0 ? result * square : result;
    return (exponent < 0) & (abs(base) != 1) ? (T)0 : as_T(result);
}

/* OpenCL takes a shift modulo the type's bits, and NumPy does not. */
T shift_left_T(T a, T b) {
    return as_U(b) < (U)(8 * sizeof(S)) ? as_T(as_U(a) << as_U(b)) : (T)0;
}

T shift_right_T(T a, T b) {
    return as_U(b) < (U)(8 * sizeof(S)) ? a >> b : a < 0 ? (T)-1 : (T)0;
}

/* Hides where a value came from. PoCL 7.1 loses the upper bits of a vector of ulong that it
 * converts to floats, if they were the sign of a short. */
T opaque_T(T x) {
    volatile T copy = x;
    return copy;
}

/* ---- float and double ---- */

/* The remainder with the divisor's sign. */
T modulo_T(T a, T b) {
    const T rest = fmod(a, b);
    return (rest != 0) & ((rest < 0) != (b < 0)) ? rest + b : rest;
}

T floor_divide_T(T a, T b) {
    const T rest = fmod(a, b), quotient = rint((a - rest) / b);
    return b == 0 ? a / b : (rest != 0) & ((rest < 0) != (b < 0)) ? quotient - 1 : quotient;
}

/* pow() may miss by a last bit, which shows where the result is an integer. */
T real_power_T(T base, T exponent) {
    const T power = pow(base, exponent);
    const I is_whole = (base == rint(base)) & (exponent == rint(exponent)) & (exponent >= 0);
    return is_whole ? rint(power) : power;
}

/* Lane by lane: in PoCL 7.1's vector forms, one huge angle spoils the small ones beside it. */
T sin_T(T x) {
    union { T whole; S lane[vec_step(T)]; } angles = {x};
    for (int i = 0; i < vec_step(T); i++) angles.lane[i] = sin(angles.lane[i]);
    return angles.whole;
}

T cos_T(T x) {
    union { T whole; S lane[vec_step(T)]; } angles = {x};
    for (int i = 0; i < vec_step(T); i++) angles.lane[i] = cos(angles.lane[i]);
    return angles.whole;
}

T tan_T(T x) {
    union { T whole; S lane[vec_step(T)]; } angles = {x};
    for (int i = 0; i < vec_step(T); i++) angles.lane[i] = tan(angles.lane[i]);
    return angles.whole;
}

/* A double with float's 24 bits, of which the last is set if any lower one was. Rounding that to
 * half gives what rounding the double would. */
T round_to_odd_T(T x) {
    const U low = (U)0x1FFFFFFF;
    return as_T((as_U(x) | ((as_U(x) & low) + low)) & ~low);
}

/* ---- float ---- */

T round_half_T(T x) {
    ushortN bits;
    vstore_halfN_rte(x, 0, (private half *)&bits);
    return vload_halfN(0, (const private half *)&bits);
}

T round_bfloat_T(T x) {
    const U bits = as_U(x);
    return x != x ? x : as_T((bits + 0x7FFFu + (bits >> 16 & 1u)) & 0xFFFF0000u);
}

/* OpenCL lets division and sqrt() miss by a few bits, but 49 / 7 must be 7. */
T divide_T(T a, T b) {
#if defined(__x86_64__) || defined(__aarch64__)
    return a / b;
#elif defined(__NV_CL_C_VERSION) && IS_SCALAR
    T quotient;
    asm("div.rn.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
    return quotient;
#else
    const T rough = a / b, better = rough + fma(-rough, b, a) / b;
    return isfinite(better) & (rough != 0) ? better : rough;
#endif
}

T root_T(T x) {
#if defined(__x86_64__) || defined(__aarch64__)
    return sqrt(x);
#elif defined(__NV_CL_C_VERSION) && IS_SCALAR
    T root;
    asm("sqrt.rn.f32 %0, %1;" : "=f"(root) : "f"(x));
    return root;
#else
    const T rough = sqrt(x), better = rough + fma(-rough, rough, x) / (2 * rough);
    return isfinite(better) ? better : rough;
#endif
}

/* 1 / x to about a last bit, for x >= 1. */
T inverse_T(T x) {
#if defined(__NV_CL_C_VERSION) && IS_SCALAR
    T inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(x));
    return inverse;
#else
    return 1 / x;
#endif
}

/* On a CPU: 2^n * e^r with |r| <= ln(2) / 2. The two factors of 2^n reach subnormals and
 * infinity. Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits. */
T exp_T(T x) {
#if defined(__x86_64__) || defined(__aarch64__)
    x = x < -105.0f ? (T)-105.0f : x;
    x = x > 89.0f ? (T)89.0f : x;
    const T shifted = fma(x, (T)M_LOG2E_F, (T)0x1.8p23f), n = shifted - 0x1.8p23f;
    const T r = fma(n, (T)1.9046542e-9f, fma(n, (T)-0.6931472f, x));
    T p = fma((T)0.0013814542f, r, (T)0.0083687445f);
    p = fma(p, r, (T)0.04166839f);
    p = fma(p, r, (T)0.16666521f);
    p = fma(p, r, (T)0.49999994f);
    p = fma(fma(p, r, (T)1), r, (T)1);
    const U biased = as_U(shifted) - (0x4B400000u - 2 * 127u), first = biased >> 1;
    return p * as_T(first << 23) * as_T((biased - first) << 23);
#else
    return exp(x);
#endif
}

T sigmoid_T(T x) {
    const T small = exp_T(-fabs(x));
    return (x < 0 ? small : (T)1) * inverse_T(1 + small);
}

T tanh_T(T x) {
    const T size = fabs(x), square = x * x;
    T p = fma((T)-0.0057047866f, square, (T)0.020638919f);
    p = fma(p, square, (T)-0.053739667f);
    p = fma(p, square, (T)0.13331442f);
    p = fma(p, square, (T)-0.3333328f);
    const T outer = fma((T)-2, inverse_T(1 + exp_T(2 * size)), (T)1);
    return copysign(size < 0.625f ? fma(p * square, size, size) : outer, x);
}

/* Past 1, the polynomial is log(erfc(x)). */
T erf_T(T x) {
    const T size = fabs(x), square = x * x, past = (size > 4 ? (T)4 : size) - 1;
    T p = fma((T)7.8536556e-05f, square, (T)-0.0008010137f);
    p = fma(p, square, (T)0.0051883217f);
    p = fma(p, square, (T)-0.02685381f);
    p = fma(p, square, (T)0.112835854f);
    p = fma(p, square, (T)-0.37612626f);
    p = fma(p, square, (T)0.12837917f);
    T q = fma((T)0.00018558092f, past, (T)-0.0018261925f);
    q = fma(q, past, (T)0.009890937f);
    q = fma(q, past, (T)-0.04150072f);
    q = fma(q, past, (T)-0.8431183f);
    q = fma(q, past, (T)-2.6389668f);
    q = fma(q, past, (T)-1.8496056f);
    return copysign(size < 1 ? fma(p, size, size) : 1 - exp_T(q), x);
}

/* 1 + erf() would lose the lower tail, which is exp(-x^2 / 2) times a polynomial in
 * t = 1 / (1 + 0.3 |x|). The rounding error of x^2 is put back. */
T normal_cdf_T(T x) {
    const T size = fabs(x) > 15 ? (T)15 : fabs(x), square = size * size;
    const T t = inverse_T(fma(size, (T)0.3f, (T)1));
    T p = fma((T)0.0050000646f, t, (T)0.012919239f);
    p = fma(p, t, (T)-0.11343854f);
    p = fma(p, t, (T)0.16002935f);
    p = fma(p, t, (T)-0.024251746f);
    p = fma(p, t, (T)0.11709834f);
    p = fma(p, t, (T)0.10258059f);
    p = fma(p, t, (T)0.120415516f);
    p = fma(p, t, (T)0.11964723f) * t;
    const T tail = fma(p * -0.5f, fma(size, size, -square), p) * exp_T(square * -0.5f);
    return x < 0 ? tail : 1 - tail;
}

/* ---- float, for results of 16 bits. Those below 2^-126 may become zero. ---- */

T rough_exp2_T(T x) {
#if defined(__NV_CL_C_VERSION) && IS_SCALAR
    T power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
#else
    return exp_T(x * M_LN2_F);
#endif
}

T rough_exp_T(T x) {
#if defined(__NV_CL_C_VERSION) && IS_SCALAR
    return rough_exp2_T(x * M_LOG2E_F);
#else
    return exp_T(x);
#endif
}

T rough_sigmoid_T(T x) {
    return inverse_T(1 + rough_exp_T(-x));
}

/* The polynomial is log2 of the tail. */
T rough_normal_cdf_T(T x) {
    const T size = fmin(fabs(x), (T)15);
    T p = fma((T)3.1026623e-08f, size, (T)-1.9586723e-06f);
    p = fma(p, size, (T)5.2854128e-05f);
    p = fma(p, size, (T)-0.00080624357f);
    p = fma(p, size, (T)0.007815965f);
    p = fma(p, size, (T)-0.052136555f);
    p = fma(p, size, (T)-0.46062085f);
    p = fma(p, size, (T)-1.1504f);
    const T tail = rough_exp2_T(fma(p, size, (T)-1));
    return x < 0 ? tail : 1 - tail;
}
