/* The INPUT type as tensor-core kernels handle it. 16-bit values are raw bits, two to a register.
 *
 * EMULATED              1 to use the primitives' portable twins
 * HAS_TF32_CONVERSION   1 from sm_90, which rounds to TF32 in one instruction
 */

#include "gemm/geometry.cl"

#define is_half_f16 1
#define INPUT_IS_HALF PASTE(is_half_, INPUT)
#define is_float_f32 1
#define INPUT_IS_FLOAT PASTE(is_float_, INPUT)
#define is_byte_i8 1
#define INPUT_IS_BYTE PASTE(is_byte_, INPUT)
#define is_wide_f32 1
#define is_wide_i32 1
#define RESULT_IS_WIDE PASTE(is_wide_, RESULT)

typedef VECTOR(ACCUMULATOR(INPUT), 2) sum_pair_t;

#ifndef UNROLL
#if EMULATED
#define UNROLL
#else
#define UNROLL _Pragma("unroll")
#endif
#endif

#if EMULATED

INLINE sum_t widen(ushort bits) {
#if INPUT_IS_HALF
    return vload_half(0, (const half *)&bits);
#elif INPUT_IS_BYTE
    return (char)bits;
#else
    return as_float((uint)bits << 16);
#endif
}

INLINE float round_to_tf32(float cell) {
    return isnan(cell) ? cell : as_float((as_uint(cell) + 0x1000) & 0xFFFFE000);
}

INLINE uint round_pair(float low, float high) {
#if INPUT_IS_HALF
    uint pair;
    vstore_half2_rte((float2)(low, high), 0, (half *)&pair);
    return pair;
#else
    return BFLOAT_BITS(as_uint(low)) | BFLOAT_BITS(as_uint(high)) << 16;
#endif
}

#else

#if INPUT_IS_HALF
#define PTX_INPUT "f16"
#else
#define PTX_INPUT "bf16"
#endif

#if INPUT_IS_BYTE
#define SUM_OPERAND(sum) "+r"(sum)
#else
#define SUM_OPERAND(sum) "+f"(sum)
#endif

#define LOCAL_ADDRESS(pointer) ((uint)(size_t)(pointer))

/* Tensor cores would truncate, which biases a sum. */
INLINE float round_to_tf32(float cell) {
    uint bits;
#if HAS_TF32_CONVERSION
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(cell));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(cell));
#endif
    return as_float(bits);
}

INLINE uint round_pair(float low, float high) {
    uint pair;
    asm("cvt.rn." PTX_INPUT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

#endif

INLINE float2 widen_pair(uint pair) {
#if !INPUT_IS_HALF
    return (float2)(as_float(pair << 16), as_float(pair & 0xFFFF0000));
#elif EMULATED
    return vload_half2(0, (const half *)&pair);
#else
    float low, high;
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }" : "=f"(low), "=f"(high) : "r"(pair));
    return (float2)(low, high);
#endif
}

/* Two neighbouring cells of the result's type, at an even offset. */
INLINE sum_pair_t load_aligned_pair(global const result_t *cells) {
#if EMULATED
    return LOAD_VECTOR(RESULT, 2, cells);
#elif RESULT_IS_WIDE
    return *(global const sum_pair_t *)cells;
#else
    return widen_pair(*(global const uint *)cells);
#endif
}

INLINE void store_pair(global result_t *cells, sum_t low, sum_t high) {
#if EMULATED
    STORE(RESULT, cells, low);
    STORE(RESULT, cells + 1, high);
#elif RESULT_IS_WIDE
    *(global sum_pair_t *)cells = (sum_pair_t)(low, high);
#else
    *(global uint *)cells = round_pair(low, high);
#endif
}
