/* The 16-bit INPUT type as tensor-core kernels handle it: raw bits, two to a register. */

#include "gemm/geometry.cl"

#define is_half_f16 1
#define INPUT_IS_HALF PASTE(is_half_, INPUT)
#define is_float_f32 1
#define INPUT_IS_FLOAT PASTE(is_float_, INPUT)
#define RESULT_IS_FLOAT PASTE(is_float_, RESULT)

#if EMULATED

INLINE float widen(ushort bits) {
#if INPUT_IS_HALF
    return vload_half(0, (const half *)&bits);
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

#define LOCAL_ADDRESS(pointer) ((uint)(size_t)(pointer))

INLINE uint round_pair(float low, float high) {
    uint pair;
    asm("cvt.rn." PTX_INPUT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

#endif

/* Two neighbouring cells of the result's type, at an even offset. */
INLINE float2 load_aligned_pair(global const result_t *cells) {
#if EMULATED
    return LOAD_VECTOR(RESULT, 2, cells);
#elif RESULT_IS_FLOAT
    return *(global const float2 *)cells;
#else
    const uint pair = *(global const uint *)cells;
#if INPUT_IS_HALF
    float low, high;
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }" : "=f"(low), "=f"(high) : "r"(pair));
    return (float2)(low, high);
#else
    return (float2)(as_float(pair << 16), as_float(pair & 0xFFFF0000));
#endif
#endif
}

INLINE void store_pair(global result_t *cells, float low, float high) {
#if EMULATED
    STORE(RESULT, cells, low);
    STORE(RESULT, cells + 1, high);
#elif RESULT_IS_FLOAT
    *(global float2 *)cells = (float2)(low, high);
#else
    *(global uint *)cells = round_pair(low, high);
#endif
}
