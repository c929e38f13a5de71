/* destination = the source with a border. View 1 is the source, at index 0 of the padded axes.
 *
 * AXES     padded axes. Counter i is the coordinate in the source on axis i
 * MODE     CONSTANT, REFLECT, EDGE or WRAP
 * ACROSS   the padded axis that the lanes lie along, or -1
 */

#include "map/traversal.cl"

#define CONSTANT 0
#define REFLECT 1
#define EDGE 2
#define WRAP 3

#define COORDINATE(axis) at.of[2 + (axis)]

typedef struct {
    long size[AXES], stride[AXES];
    ulong fill;
} Job;

INLINE bool is_inside(index_t coordinate, index_t size) {
    return coordinate >= 0 && coordinate < size;
}

/* The cell that stands for a coordinate. With CONSTANT, any that can be read. */
INLINE index_t folded(index_t coordinate, index_t size) {
    if (MODE == CONSTANT || MODE == EDGE) return clamp(coordinate, (index_t)0, size - 1);
    const index_t period = MODE == WRAP ? size : max(2 * size - 2, (index_t)1);
    if (coordinate < 0) coordinate += period;
    else if (coordinate >= period) coordinate -= period;
    if (!is_inside(coordinate, period)) coordinate = (coordinate % period + period) % period;
    return coordinate < size ? coordinate : period - coordinate;
}

INLINE Bits1 padded(SOURCES const Traversal *walk, const Job *job, Offsets at) {
    Bits1 bits;
    EACH_LANE bits.lane[i] = (cell1)job->fill;
    index_t offset = at.of[1];
    UNROLL for (int axis = 0; axis < AXES; axis++) {
        if (axis == ACROSS) continue;
        if (MODE == CONSTANT && !is_inside(COORDINATE(axis), job->size[axis])) return bits;
        offset += folded(COORDINATE(axis), job->size[axis]) * (index_t)job->stride[axis];
    }
#if ACROSS < 0
    return fetch1(view1, offset, walk->lane_stride[1]);
#else
    const index_t first = COORDINATE(ACROSS), size = job->size[ACROSS];
    const index_t stride = job->stride[ACROSS];
    if (first >= 0 && first + WIDTH <= size) {
#if GROUP == 1
        if (stride == 1) {
            PREFETCH_AHEAD(view1 + offset + first);
            bits.whole = load_row1(view1 + offset + first);
            return bits;
        }
#endif
        EACH_LANE bits.lane[i] = view1[AT(offset + (first + i) * stride)];
        return bits;
    }
    EACH_LANE if (MODE != CONSTANT || is_inside(first + i, size))
        bits.lane[i] = view1[AT(offset + folded(first + i, size) * stride)];
    return bits;
#endif
}

KERNEL pad(VIEW_PARAMETERS, const Job job) {
    const Traversal *walk = &traversal;
    SWEEP(Bits1, padded(PASS_SOURCES walk, &job, at), widen1(fetched))
}
