/* destination = the maximum or the mean of each window of the source. A maximum keeps NaN.
 *
 * View 1 is the source, at index 0 of the pooled axes. Counter i is where the window starts on
 * axis i. There are always three such axes; lanes that lie along one lie along the last.
 *
 * AVERAGE         1 for the mean; else LOWEST is what a maximum starts from
 * REAL            the scalar type of values, and MASK the signed integer of its size
 * AXES            how many of the three axes, from the last, are in use
 * TAPS0 to 2      the window's size if it is small enough to unroll, or else 0
 * STEP, DILATION  of the last axis if the lanes lie along it; else STEP is 0
 * HAS_MAX_NAN     1 if the device has NVIDIA's max.NaN
 */

#include "common/sums.cl"
#include "map/traversal.cl"

typedef struct {
    long stride;
    int size, taps, dilation;
    int low, high; /* a mean counts the taps from `low` to before `high` */
    int unused;
} Window;

typedef struct {
    Window axis[3];
    long source_size;
} Job;

#define START(i) (int)at.of[2 + (i)]
#define TAPS(i) (TAPS##i ? TAPS##i : job->axis[i].taps)
#define IS_INSIDE(i, cell) ((uint)(cell) < (uint)job->axis[i].size)
#define OFFSET(i, cell) (clamp(cell, 0, job->axis[i].size - 1) * (index_t)job->axis[i].stride)
#define LAST_DILATION (STEP ? DILATION : job->axis[2].dilation)
#if TAPS0
#define EACH_TAP(i, tap) UNROLL for (int tap = 0; tap < TAPS##i; tap++)
#else
#define EACH_TAP(i, tap) for (int tap = 0; tap < job->axis[i].taps; tap++)
#endif
#if AVERAGE
#define NEUTRAL 0
#else
#define NEUTRAL LOWEST
#endif

typedef VECTOR(int, WIDTH) cells_t;

INLINE values1 larger(values1 a, values1 b) {
#if HAS_MAX_NAN && defined(__NV_CL_C_VERSION)
    Lanes1 result = {a};
    const Lanes1 other = {b};
    EACH_LANE asm("max.NaN.f32 %0, %0, %1;" : "+f"(result.lane[i]) : "f"(other.lane[i]));
    return result.whole;
#else
    return (a > b) | (a != a) ? a : b;
#endif
}

INLINE cells_t lane_cells(int first) {
    LANES(int) cells;
    EACH_LANE cells.lane[i] = i * STEP;
    return first + cells.whole;
}

/* One tap of each lane's window, in the row at `offset`. Padding gives NEUTRAL. */
INLINE values1 read_tap(SOURCES const Traversal *walk, const Job *job, index_t offset, int cell,
                        bool is_inside) {
    Lanes1 values;
#if STEP == 0
    is_inside &= IS_INSIDE(2, cell);
    if (GROUP == 1 && !is_inside) return (values1)NEUTRAL;
    values.whole = widen1(fetch1(view1, offset + OFFSET(2, cell), walk->lane_stride[1]));
    return is_inside ? values.whole : (values1)NEUTRAL;
#else
#if GROUP == 1 && STEP <= 2
    /* Whole vectors may reach into the neighbouring rows, but never out of the tensor. */
    const long first = (long)offset + cell;
    if (job->axis[2].stride == 1 && first >= 0 && first + STEP * WIDTH <= job->source_size) {
        values1 row = load_row1(view1 + first);
        if (STEP == 2) row = (values1)(row.even, load_row1(view1 + first + WIDTH).even);
        if (cell >= 0 && cell + (WIDTH - 1) * STEP < job->axis[2].size) return row;
        const cells_t cells = lane_cells(cell), inside = (cells >= 0) & (cells < job->axis[2].size);
        return PASTE(convert_, VECTOR(MASK, WIDTH))(inside) ? row : (values1)NEUTRAL;
    }
#endif
#if GROUP == 1 && STEP <= 2
    _Pragma("nounroll") for (int i = 0; i < WIDTH; i++) {
#else
    EACH_LANE {
#endif
        const REAL value = load1(view1, offset + OFFSET(2, cell + i * STEP));
        values.lane[i] = is_inside && IS_INSIDE(2, cell + i * STEP) ? value : NEUTRAL;
    }
    return values.whole;
#endif
}

#if AVERAGE

INLINE int counted(const Window *window, int start, int taps) {
    const int last = start + (taps - 1) * window->dilation;
    if (start >= window->low && last < window->high) return taps;
    int count = 0;
    for (int cell = start; cell <= last; cell += window->dilation)
        count += cell >= window->low && cell < window->high;
    return count;
}

/* A device's division may be inexact. The second step makes the mean of equal cells exact. */
INLINE values1 mean_of(values1 total, const Job *job, Offsets at) {
    const REAL rows = (REAL)counted(&job->axis[0], START(0), TAPS(0)) *
                      (REAL)counted(&job->axis[1], START(1), TAPS(1));
#if STEP
    cells_t columns = 0;
    EACH_TAP(2, tap) {
        const cells_t cells = lane_cells(START(2) + tap * DILATION);
        columns -= (cells >= job->axis[2].low) & (cells < job->axis[2].high);
    }
    const values1 count = rows * PASTE(convert_, VECTOR(REAL, WIDTH))(columns), share = 1 / count;
#else
    const REAL cells = rows * (REAL)counted(&job->axis[2], START(2), TAPS(2));
    const values1 count = cells, share = 1 / cells;
#endif
    const values1 guess = total * share, better = fma(fma(-guess, count, total), share, guess);
    return better == better ? better : guess;
}

#endif

INLINE values1 pooled(SOURCES const Traversal *walk, const Job *job, Offsets at) {
    values1 total = NEUTRAL, rest = 0;
    EACH_TAP(0, plane) EACH_TAP(1, row) {
        const int z = START(0) + plane * job->axis[0].dilation;
        const int y = START(1) + row * job->axis[1].dilation;
        const bool is_inside = (AXES < 3 || IS_INSIDE(0, z)) && (AXES < 2 || IS_INSIDE(1, y));
        if ((GROUP == 1 || !TAPS0) && !is_inside) continue;
        const index_t offset = at.of[1] + (AXES < 3 ? 0 : OFFSET(0, z)) + (AXES < 2 ? 0 : OFFSET(1, y));
        EACH_TAP(2, column) {
            const int x = START(2) + column * LAST_DILATION;
            const values1 term = read_tap(PASS_SOURCES walk, job, offset, x, is_inside);
#if !AVERAGE
            total = larger(total, term);
#elif TAPS0
            total += term;
#else
            rest += term;
            BANK(values1, total, rest);
#endif
        }
    }
#if AVERAGE
    return mean_of(total, job, at);
#else
    return total;
#endif
}

KERNEL pool(VIEW_PARAMETERS, const Job job) {
    const Traversal *walk = &traversal;
    SWEEP(values1, pooled(PASS_SOURCES walk, &job, at), fetched)
}
