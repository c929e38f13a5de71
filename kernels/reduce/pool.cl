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
 * WHOLE_VECTORS   1 if the rows under such lanes can be loaded as vectors. On a GPU, BEFORE is then
 *                 their padding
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

#define LARGER(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))

INLINE REAL larger_cell(REAL a, REAL b) {
#if HAS_MAX_NAN && defined(__NV_CL_C_VERSION)
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return LARGER(a, b);
#endif
}

INLINE values1 larger(values1 a, values1 b) {
    if (GROUP == 1) return LARGER(a, b);
    Lanes1 result = {a};
    const Lanes1 other = {b};
    EACH_LANE result.lane[i] = larger_cell(result.lane[i], other.lane[i]);
    return result.whole;
}

INLINE cells_t lane_cells(int first) {
    LANES(int) cells;
    EACH_LANE cells.lane[i] = i * STEP;
    return first + cells.whole;
}

/* One tap of each lane's window, in the row at `offset`. Padding gives NEUTRAL. */
INLINE values1 read_tap(SOURCES const Traversal *walk, const Job *job, index_t offset, int cell,
                        bool is_inside) {
#if STEP == 0
    is_inside &= IS_INSIDE(2, cell);
    if (GROUP == 1 && !is_inside) return (values1)NEUTRAL;
    Bits1 bits = fetch1(view1, offset + OFFSET(2, cell), walk->lane_stride[1]);
    if (AVERAGE && !is_inside) bits.whole = 0;
    return AVERAGE || is_inside ? widen1(bits) : (values1)NEUTRAL;
#else
    Lanes1 values;
    EACH_LANE {
        const REAL value = load1(view1, offset + OFFSET(2, cell + i * STEP));
        values.lane[i] = is_inside && IS_INSIDE(2, cell + i * STEP) ? value : NEUTRAL;
    }
    return values.whole;
#endif
}

#if AVERAGE

INLINE int counted(const Window *window, int start, int taps) {
    const int last = start + (taps - 1) * window->dilation;
    if (window->dilation == 1) return max(min(last + 1, window->high) - max(start, window->low), 0);
    int count = 0;
    for (int cell = start; cell <= last; cell += window->dilation)
        count += cell >= window->low && cell < window->high;
    return count;
}

/* A device's division may be inexact. The second step makes the mean of equal cells exact. */
INLINE values1 mean_of(values1 total, const Job *job, Offsets at) {
    const REAL rows = (REAL)(AXES < 3 ? 1 : counted(&job->axis[0], START(0), TAPS(0))) *
                      (REAL)(AXES < 2 ? 1 : counted(&job->axis[1], START(1), TAPS(1)));
#if STEP
    values1 count = rows * TAPS(2), share = 1 / (rows * TAPS(2));
    const int last = START(2) + (WIDTH - 1) * STEP + (TAPS(2) - 1) * DILATION;
    if (START(2) < job->axis[2].low || last >= job->axis[2].high) {
        cells_t columns = 0;
        EACH_TAP(2, tap) {
            const cells_t cells = lane_cells(START(2) + tap * DILATION);
            columns -= (cells >= job->axis[2].low) & (cells < job->axis[2].high);
        }
        count = rows * PASTE(convert_, VECTOR(REAL, WIDTH))(columns);
        share = 1 / count;
    }
#else
    const REAL cells = rows * (REAL)counted(&job->axis[2], START(2), TAPS(2));
    const values1 count = cells, share = 1 / cells;
#endif
    const values1 guess = total * share, better = fma(fma(-guess, count, total), share, guess);
    return better == better ? better : guess;
}

#endif

INLINE void fold(values1 *total, values1 *rest, values1 term) {
#if !AVERAGE
    *total = larger(*total, term);
#elif TAPS0
    *total += term;
#else
    *rest += term;
    BANK(values1, *total, *rest);
#endif
}

#define EACH_ROW EACH_TAP(0, plane) EACH_TAP(1, row)
#define LOCATE_ROW \
    const int z = START(0) + plane * job->axis[0].dilation; \
    const int y = START(1) + row * job->axis[1].dilation; \
    const bool is_inside = (AXES < 3 || IS_INSIDE(0, z)) && (AXES < 2 || IS_INSIDE(1, y)); \
    const index_t offset = at.of[1] + (AXES < 3 ? 0 : OFFSET(0, z)) + (AXES < 2 ? 0 : OFFSET(1, y));

INLINE values1 folded_taps(SOURCES const Traversal *walk, const Job *job, Offsets at) {
    values1 total = NEUTRAL, rest = 0;
#if WHOLE_VECTORS /* so this runs only at the two ends of the tensor */
    _Pragma("nounroll") for (int plane = 0; plane < TAPS(0); plane++)
    _Pragma("nounroll") for (int row = 0; row < TAPS(1); row++)
#else
    EACH_ROW
#endif
    {
        LOCATE_ROW
        if ((GROUP == 1 || !TAPS0) && !is_inside) continue;
        PREFETCH_AHEAD(view1 + offset + OFFSET(2, START(2)));
        EACH_TAP(2, column) {
            const int x = START(2) + column * LAST_DILATION;
            fold(&total, &rest, read_tap(PASS_SOURCES walk, job, offset, x, is_inside));
        }
    }
    return total;
}

#if WHOLE_VECTORS && GROUP > 1

#define SPAN ((WIDTH - 1) * STEP + (TAPS2 - 1) * DILATION + 1)
#define FOLD_CELL(total, term) total = AVERAGE ? total + (term) : larger_cell(total, term)

/* After the first BEFORE cells of a row's span come STEP aligned packets, which hold no padding. */
INLINE values1 folded_packets(SOURCES const Job *job, Offsets at) {
    REAL columns[SPAN];
    UNROLL for (int i = 0; i < SPAN; i++) columns[i] = NEUTRAL;
    EACH_ROW {
        LOCATE_ROW
        Lanes1 packets[STEP];
        UNROLL for (int i = 0; i < STEP; i++) {
            Bits1 bits;
            bits.whole = ((global const Bits1 *)(view1 + AT(offset + START(2) + BEFORE)))[i].whole;
            packets[i].whole = widen1(bits);
        }
        UNROLL for (int i = 0; i < SPAN; i++) {
            const bool is_packed = i >= BEFORE && i - BEFORE < STEP * WIDTH;
            const int place = is_packed ? i - BEFORE : 0, cell = START(2) + i;
            const REAL term = is_packed ? packets[place / WIDTH].lane[place % WIDTH]
                                        : load1(view1, offset + clamp(cell, 0, job->axis[2].size - 1));
            if (is_inside && (is_packed || IS_INSIDE(2, cell))) FOLD_CELL(columns[i], term);
        }
    }
    Lanes1 total;
    EACH_LANE {
        total.lane[i] = columns[i * STEP];
        EACH_TAP(2, tap) if (tap) FOLD_CELL(total.lane[i], columns[i * STEP + tap * DILATION]);
    }
    return total.whole;
}

#elif WHOLE_VECTORS

/* Vectors may reach into the neighbouring rows. What they find there is dropped afterwards. */
INLINE values1 folded_vectors(SOURCES const Job *job, Offsets at) {
    values1 columns[TAPS2], total = NEUTRAL;
    EACH_TAP(2, column) columns[column] = NEUTRAL;
    EACH_ROW {
        LOCATE_ROW
        if (!is_inside) continue;
        global const cell1 *p = view1 + offset + START(2);
        if (row + STEP >= TAPS1) PREFETCH_AHEAD(p);
        EACH_TAP(2, column) {
            values1 term = load_row1(p + column * DILATION);
            if (STEP == 2) term = (values1)(term.even, load_row1(p + column * DILATION + WIDTH).even);
            fold(&columns[column], 0, term);
        }
    }
    const int last = START(2) + (WIDTH - 1) * STEP + (TAPS2 - 1) * DILATION;
    if (START(2) < 0 || last >= job->axis[2].size) EACH_TAP(2, column) {
        const cells_t cells = lane_cells(START(2) + column * DILATION);
        const cells_t inside = (cells >= 0) & (cells < job->axis[2].size);
        const values1 term = columns[column];
        columns[column] = PASTE(convert_, VECTOR(MASK, WIDTH))(inside) ? term : (values1)NEUTRAL;
    }
    EACH_TAP(2, column) fold(&total, 0, columns[column]);
    return total;
}

/* The strides are positive. */
INLINE bool stays_in_tensor(const Job *job, Offsets at) {
    long first = (long)at.of[1] + START(2), last = first + (TAPS2 - 1) * DILATION + STEP * WIDTH;
    UNROLL for (int i = 3 - AXES; i < 2; i++) {
        first += OFFSET(i, START(i));
        last += OFFSET(i, START(i) + ((i ? TAPS1 : TAPS0) - 1) * job->axis[i].dilation);
    }
    return first >= 0 && last <= job->source_size;
}

#endif

INLINE values1 pooled(SOURCES const Traversal *walk, const Job *job, Offsets at) {
    values1 total;
#if WHOLE_VECTORS && GROUP > 1
    total = folded_packets(PASS_SOURCES job, at);
#elif WHOLE_VECTORS
    if (stays_in_tensor(job, at)) total = folded_vectors(PASS_SOURCES job, at);
    else total = folded_taps(PASS_SOURCES walk, job, at);
#else
    total = folded_taps(PASS_SOURCES walk, job, at);
#endif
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
