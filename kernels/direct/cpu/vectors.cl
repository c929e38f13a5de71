/* The vectors of the direct kernels on a CPU, and their loads and stores at an element's alignment.
 *
 * INPUT, RESULT   element types
 * WIDTH           lanes: 4, 8 or 16
 */

#include "direct/window.cl"

#define SINGLE_KERNEL kernel __attribute__((reqd_work_group_size(1, 1, 1))) void
#define CACHE_LINE 64

/* PoCL inlines every function that is not marked as used, and ignores prefetch(). */
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define OUTLINED static __attribute__((noinline, used))
#define PREFETCH(address, locality) __builtin_prefetch((const void *)(address), 0, locality)
#else
#define OUTLINED INLINE
#define PREFETCH(address, locality) ((void)(address))
#endif

typedef STORAGE(INPUT) input_t;
typedef STORAGE(RESULT) result_t;
typedef ACCUMULATOR(INPUT) sum_t;
typedef VECTOR(ACCUMULATOR(INPUT), WIDTH) lanes_t;
typedef union {
    lanes_t whole;
    sum_t lane[WIDTH];
} Lanes;

#define LOAD_LANES(T, cells) LOAD_VECTOR(T, WIDTH, cells)

INLINE void store_lanes(global result_t *cells, lanes_t values) { STORE_VECTOR(RESULT, WIDTH, cells, values); }

/* One weight of each of `count` groups. Further lanes repeat the last. */
INLINE lanes_t load_weights(global const input_t *first, long stride, int count) {
    Lanes values;
    EACH(i, WIDTH) values.lane[i] = LOAD(INPUT, first + min(i, count - 1) * stride);
    return values.whole;
}
