/* Each cell of the destination comes from the cells of the source that tables list for it.
 *
 * View 1 is the source, at index 0 of the listed axes. There are always three of those, and each
 * has a counter: its row of `starts`, which says where its entries in `cells` and `weights` begin.
 * Lanes never lie along such an axis.
 *
 * MODE   BLEND sums the cells by their weights. CHOOSE gives the position of the first largest, or
 *        of the last NaN. ROUTE sums those whose position in view 2 is the destination cell's own
 * AXES   how many of the three axes, from the last, are in use
 * REAL   the scalar type of values, and MASK the signed integer of its size
 */

#include "map/traversal.cl"

#define BLEND 0
#define CHOOSE 1
#define ROUTE 2

typedef struct {
    long stride, choice_stride;
    int first_row;
    int position_step; /* positions count through the axes in C order */
} Listed;

typedef struct {
    Listed axis[3];
} Job;

#define IS_USED(i) ((i) >= 3 - AXES)
#define ROW(i) (int)at.of[LANE - 3 + (i)]
#define EACH_ENTRY(i, entry) \
    for (int entry = IS_USED(i) ? starts[ROW(i)] : 0, end = IS_USED(i) ? starts[ROW(i) + 1] : 1; \
         entry < end; entry++)
#define STEP(i, entry, field) (IS_USED(i) ? cells[entry] * (index_t)job->axis[i].field : 0)
#define OFFSET(field) (STEP(0, z, field) + STEP(1, y, field) + STEP(2, x, field))
#define OWN(i) (IS_USED(i) ? (ROW(i) - job->axis[i].first_row) * job->axis[i].position_step : 0)
#define WEIGHT(i, entry) (MODE == BLEND && IS_USED(i) ? weights[entry] : (REAL)1)
#define READ(v, field) widen##v(fetch##v(view##v, at.of[v] + OFFSET(field), walk->lane_stride[v]))
#define AS_MASK(type, truth) PASTE(convert_, VECTOR(type, WIDTH))(truth)

INLINE values0 from_taps(SOURCES const Traversal *walk, const Job *job, Offsets at,
                         global const int *starts, global const int *cells,
                         global const REAL *weights) {
#if MODE == CHOOSE
    values1 best = -INFINITY;
    values0 chosen = -1;
    EACH_ENTRY(0, z) EACH_ENTRY(1, y) EACH_ENTRY(2, x) {
        const values1 next = READ(1, stride);
        const VECTOR(MASK, WIDTH) wins = (next > best) | (next != next);
        best = wins ? next : best;
        chosen = AS_MASK(int, wins) | (chosen < 0) ? (values0)(int)OFFSET(position_step) : chosen;
    }
    return chosen;
#else
    values1 total = 0;
    EACH_ENTRY(0, z) {
        values1 plane = 0;
        EACH_ENTRY(1, y) {
            values1 row = 0;
            EACH_ENTRY(2, x) {
                values1 next = READ(1, stride);
#if MODE == ROUTE
                const int own = OWN(0) + OWN(1) + OWN(2);
                next = AS_MASK(MASK, READ(2, choice_stride) == own) ? next : (values1)0;
#endif
                row += next * WEIGHT(2, x);
            }
            plane += row * WEIGHT(1, y);
        }
        total += plane * WEIGHT(0, z);
    }
    return total;
#endif
}

KERNEL taps(VIEW_PARAMETERS, global const int *restrict starts, global const int *restrict cells,
            global const REAL *restrict weights, const Job job) {
    const Traversal *walk = &traversal;
    SWEEP(values0, from_taps(PASS_SOURCES walk, &job, at, starts, cells, weights), fetched)
}
