/* WIDTH cells, a stride apart in memory, as one vector of sums.
 *
 * INPUT, RESULT   element types of what is loaded and of what is stored
 * WIDTH           lanes
 * GROUP           work-items in a group. Above 1, lanes that are one cell apart must be aligned
 *                 to their whole size, and all lanes are in use
 */

#include "common/walk.cl"

typedef STORAGE(INPUT) input_t;
typedef STORAGE(RESULT) result_t;
typedef ACCUMULATOR(INPUT) sum_t;
typedef VECTOR(ACCUMULATOR(INPUT), WIDTH) lanes_t;
typedef union {
    lanes_t whole;
    sum_t lane[WIDTH];
} Lanes;

#define ROLLED _Pragma("unroll 1")
#define EACH_LANE(i) UNROLL for (int i = 0; i < WIDTH; i++)
#define GROUP_KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void

/* PoCL ignores prefetch(), and inlines every function that is not marked as used. */
#if GROUP == 1 && defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define PREFETCH(p) __builtin_prefetch((const void *)(size_t)(p))
#define OUTLINED static __attribute__((noinline, used))
#else
#define PREFETCH(p)
#define OUTLINED INLINE
#endif

#if GROUP > 1

/* 16-bit cells move as words: compilers split a vector of eight. */
#define words_f16(n) PASTE(words_of_, n)
#define words_bf16(n) PASTE(words_of_, n)
#define words_f32(n) VECTOR(float, n)
#define words_f64(n) VECTOR(double, n)
#define words_i8(n) VECTOR(char, n)
#define words_i32(n) VECTOR(int, n)
#define words_of_1 ushort
#define words_of_2 uint
#define words_of_4 uint2
#define words_of_8 uint4
#define WORDS(T) PASTE(words_, T)(WIDTH)
#define CELLS(T) union { WORDS(T) whole; STORAGE(T) lane[WIDTH]; }

/* Fetching is apart from widening, so that many loads can be in flight. */
#define DEFINE_LOADS(role, T) \
    typedef WORDS(T) role##_bits; \
    INLINE role##_bits fetch_##role(global const STORAGE(T) *cells, long stride, int count) { \
        if (WIDTH == 1 || stride == 1) return *(global const role##_bits *)cells; \
        CELLS(T) found; \
        EACH_LANE(i) found.lane[i] = cells[i * stride]; \
        return found.whole; \
    } \
    INLINE lanes_t widen_##role(role##_bits bits) { \
        const CELLS(T) found = {bits}; \
        Lanes values; \
        EACH_LANE(i) values.lane[i] = DECODE(T, &found.lane[i]); \
        return values.whole; \
    }

INLINE void store_result(global result_t *cells, long stride, int first, int end, lanes_t sums) {
    const Lanes values = {sums};
    CELLS(RESULT) rounded;
    EACH_LANE(i) ENCODE(RESULT, &rounded.lane[i], values.lane[i]);
    if (WIDTH == 1 || stride == 1) *(global WORDS(RESULT) *)cells = rounded.whole;
    else EACH_LANE(i) cells[i * stride] = rounded.lane[i];
}

#else

#define LOAD_LANES(T, p) LOAD_VECTOR(T, WIDTH, p)

/* Lanes from `count` on repeat the last one, which needs no branch. */
#define DEFINE_LOADS(role, T) \
    typedef lanes_t role##_bits; \
    INLINE lanes_t fetch_##role(global const STORAGE(T) *cells, long stride, int count) { \
        if (stride == 1 && count == WIDTH) return LOAD_LANES(T, cells); \
        Lanes values; \
        EACH_LANE(i) values.lane[i] = LOAD(T, cells + min(i, count - 1) * stride); \
        return values.whole; \
    } \
    INLINE lanes_t widen_##role(lanes_t bits) { return bits; }

OUTLINED void scatter(global result_t *cells, long stride, int first, int end, lanes_t sums) {
    const Lanes values = {sums};
    if (end - first == WIDTH) EACH_LANE(i) STORE(RESULT, cells + i * stride, values.lane[i]);
    else ROLLED for (int i = first; i < end; i++) STORE(RESULT, cells + i * stride, values.lane[i]);
}

/* Stores the lanes from `first` to before `end`. */
INLINE void store_result(global result_t *cells, long stride, int first, int end, lanes_t sums) {
    if (stride == 1 && end - first == WIDTH) STORE_VECTOR(RESULT, WIDTH, cells, sums);
    else scatter(cells, stride, first, end, sums);
}

#endif

DEFINE_LOADS(input, INPUT)
DEFINE_LOADS(result, RESULT)

OUTLINED lanes_t load_result(global const result_t *cells, long stride, int count) {
    return widen_result(fetch_result(cells, stride, count));
}
