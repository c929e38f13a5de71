/* The addressing that all GEMM back ends share; spec.py defines the terms.
 *
 * GATHER    1 to compute the grid, 0 to compute the filter
 * RANK      spatial axes, outermost first
 * PHASES    GATHERs that share the launch
 * INPUT     element type of both operands, as in types.cl
 * RESULT    element type of the result
 * OFFSET    int or long: holds any offset within a view
 * ATOMIC    1 to add split parts atomically
 */

#include "epilogue/epilogue.cl"

typedef STORAGE(INPUT) input_t;
typedef STORAGE(RESULT) result_t;
typedef ACCUMULATOR(INPUT) sum_t;
typedef OFFSET offset_t;

typedef struct {
    long offset, outer, group, channel, axis[3];
} View;

typedef struct {
    long filter_offset, grid_offset;
    int positions[3], origin[3];
    Divisor taps[3];
    int tap_count; /* may be zero, which `taps` cannot say */
} Phase;

typedef struct {
    View image, filter, grid;
    long split_stride;
    Phase phase[PHASES];
    int batch, groups, features, position_count;
    int splits;
    Divisor channels, positions[3];
    int size[3], stride[3], dilation[3];
} Geometry;

/* A required size makes NVIDIA's compiler ignore a limit on registers. */
#ifdef REGISTER_LIMIT
#define WORK_GROUP_SIZE(threads)
#else
#define WORK_GROUP_SIZE(threads) __attribute__((reqd_work_group_size(threads, 1, 1)))
#endif

/* `other` is the filter in a GATHER, and the grid otherwise. */
#define GEMM_PARAMETERS \
    global const input_t *restrict image, global const input_t *restrict other, \
    global result_t *restrict result, EPILOGUE_PARAMETERS, const Geometry geometry

/* OpenCL 1.2 has no floating-point atomics. */
INLINE void add_atomically(volatile global float *cell, float value) {
    volatile global uint *bits = (volatile global uint *)cell;
    uint expected, found = atomic_or(bits, 0u);
    do {
        expected = found;
        found = atomic_cmpxchg(bits, expected, as_uint(as_float(expected) + value));
    } while (found != expected);
}

/* By masks, because an index or a branch makes a GPU copy the argument to private memory. */
#define SELECT_PHASE(field) phase.field ^= (phase.field ^ g->phase[i].field) & -(index == i)
INLINE Phase select_phase(const Geometry *g, int index) {
    Phase phase = g->phase[0];
    _Pragma("unroll") for (int i = 1; i < PHASES; i++) {
        SELECT_PHASE(filter_offset), SELECT_PHASE(grid_offset), SELECT_PHASE(tap_count);
        _Pragma("unroll") for (int axis = 0; axis < RANK; axis++) {
            SELECT_PHASE(positions[axis]), SELECT_PHASE(origin[axis]), SELECT_PHASE(taps[axis].value);
            SELECT_PHASE(taps[axis].multiplier), SELECT_PHASE(taps[axis].shift);
        }
    }
    return phase;
}
