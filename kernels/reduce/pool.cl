/* The maximum or the mean of each window of source[outer, depth, height, width, inner].
 *
 * TYPE      the element type
 * AVERAGE   1 for the mean, in which padding counts as zeros; 0 for the maximum, which keeps NaN
 * LOWEST    what a maximum starts from
 * WIDTH     cells that a work-item takes at a time
 */

#include "common/walk.cl"

typedef STORAGE(TYPE) cell_t;
typedef ACCUMULATOR(TYPE) value_t;

typedef struct {
    int size, positions, taps, stride, padding;
} Axis;

typedef struct {
    long count;
    Axis axis[3];
    Divisor across, planes, rows, columns;
    int inner, chunk, sharer_bits;
} Job;

/* The cells of a window that are not padding. */
typedef struct {
    int first, count;
} Span;

INLINE Span span_of(Axis axis, int position) {
    const int start = position * axis.stride - axis.padding, first = max(start, 0);
    const Span span = {first, min(start + axis.taps, axis.size) - first};
    return span;
}

INLINE long cell_at(const Job *job, long outer, int plane, int row, int column) {
    const long line = (outer * job->axis[0].size + plane) * job->axis[1].size + row;
    return (line * job->axis[2].size + column) * job->inner;
}

/* Long sums are taken in blocks of this many terms, which keeps their rounding error small. */
#define BLOCK 1024

#if AVERAGE
#define START 0
#define COMBINE(total, value) ((total) + (value))
/* A device's division may be inexact. The second step makes the mean of equal cells exact. */
#define FINISH(type, total, job) { \
    const value_t taps = (value_t)((job)->axis[0].taps * (job)->axis[1].taps * (job)->axis[2].taps); \
    const type share = 1 / taps, guess = total * share; \
    const type better = fma(fma(guess, (type)(-taps), total), share, guess); \
    total = better == better ? better : guess; \
}
#else
#define START LOWEST
#define COMBINE(total, value) ((value) > (total) || (value) != (value) ? (value) : (total))
#define FINISH(type, total, job)
#endif
