/* destination = the maximum or the mean of each window of the source. A maximum keeps NaN.
 *
 * View 1 is the source, at index 0 of the pooled axes. Counter i is where the window starts on
 * axis i. There are always three such axes; lanes that lie along one lie along the last.
 *
 * AVERAGE         1 for the mean. SAME_COUNT is 1 if every mean counts all its taps
 * LOWEST          what a maximum starts from; for a mean, the lowest finite value
 * REAL            the scalar type of values, and MASK the signed integer of its size
 * AXES            how many of the three axes, from the last, are in use
 * TAPS0 to 2      the window's size if it is small enough to unroll, or else 0
 * ROWS            results in a strip along axis 1, which share the rows of the source that they read
 * ROW_STEP        the stride of that axis if ROWS is above 1. Its dilation is then 1
 * STEP, DILATION  of the last axis if the lanes lie along it; else STEP is 0
 * NEW_COLUMNS     how many columns of a window the one before has not read, and so are prefetched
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
    long row_stride; /* in the destination */
    int ahead[2]; /* bytes to prefetch by, in the destination and in the source */
    int last_row, unused; /* where the last window starts on axis 1 */
} Job;

#define START(i) (int)at.of[2 + (i)]
#define TAPS(i) (TAPS##i ? TAPS##i : job->axis[i].taps)
#define IS_INSIDE(i, cell) ((uint)(cell) < (uint)job->axis[i].size)
#define OFFSET(i, cell) (clamp(cell, 0, job->axis[i].size - 1) * (index_t)job->axis[i].stride)
#define ROW_DILATION (ROWS > 1 ? 1 : job->axis[1].dilation)
#define LAST_DILATION (STEP ? DILATION : job->axis[2].dilation)
#if TAPS0
#define EACH_TAP(i, tap) UNROLL for (int tap = 0; tap < TAPS##i; tap++)
#else
#define EACH_TAP(i, tap) for (int tap = 0; tap < job->axis[i].taps; tap++)
#endif
#define EACH_RESULT UNROLL for (int result = 0; result < ROWS; result++)
#define PREFETCH_IN(view, p) PREFETCH((global const char *)(p) + job->ahead[view])
#define ROLLED _Pragma("nounroll")
#if AVERAGE
#define NEUTRAL 0
#define FOLDED(a, b) ((a) + (b))
#define FOLDED_CELL FOLDED
#else
#define NEUTRAL LOWEST
#define FOLDED larger
#define FOLDED_CELL larger_cell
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

#define ROWS_AGREE (ROWS == 1 || SAME_COUNT)

INLINE int counted(const Window *window, int start, int taps, int dilation) {
    if (SAME_COUNT) return taps;
    const int last = start + (taps - 1) * dilation;
    if (dilation == 1) return max(min(last + 1, window->high) - max(start, window->low), 0);
    int count = 0;
    for (int cell = start; cell <= last; cell += dilation)
        count += cell >= window->low && cell < window->high;
    return count;
}

INLINE REAL rows_counted(const Job *job, int start) {
    return AXES < 2 ? 1 : counted(&job->axis[1], start, TAPS(1), ROW_DILATION);
}

/* The taps that count on the axes where a strip's means agree, and the reciprocal. */
typedef struct {
    values1 count, share;
} Counts;

INLINE Counts counts_at(const Job *job, Offsets at) {
    const REAL planes = AXES < 3 ? 1 : counted(&job->axis[0], START(0), TAPS(0), job->axis[0].dilation);
    const REAL rows = ROWS_AGREE ? planes * rows_counted(job, START(1)) : planes;
#if STEP
    Counts counts = {(values1)(rows * TAPS(2)), (values1)(1 / (rows * TAPS(2)))};
    const int last = START(2) + (WIDTH - 1) * STEP + (TAPS(2) - 1) * DILATION;
    if (!SAME_COUNT && (START(2) < job->axis[2].low || last >= job->axis[2].high)) {
        cells_t columns = 0;
        EACH_TAP(2, tap) {
            const cells_t cells = lane_cells(START(2) + tap * DILATION);
            columns -= (cells >= job->axis[2].low) & (cells < job->axis[2].high);
        }
        counts.count = rows * PASTE(convert_, VECTOR(REAL, WIDTH))(columns);
        counts.share = 1 / counts.count;
    }
#else
    const REAL cells = rows * counted(&job->axis[2], START(2), TAPS(2), LAST_DILATION);
    const Counts counts = {(values1)cells, (values1)(1 / cells)};
#endif
    return counts;
}

/* The share is inexact, so a second step makes the mean of equal cells exact. An infinite total
 * leaves a rest of NaN, which fmax drops. */
INLINE values1 finished(values1 total, const Job *job, Counts counts, int first_row) {
    const REAL rows = ROWS_AGREE ? 1 : rows_counted(job, first_row);
    const values1 share = counts.share * (1 / rows), guess = total * share;
    const values1 rest = fma(-guess, counts.count * rows, total);
    return fma(fmax(rest, (values1)LOWEST), share, guess);
}

#else
typedef int Counts;
#define counts_at(job, at) 0
#define finished(total, job, counts, first_row) (total)
#endif

#define LOCATE_ROW \
    const int z = START(0) + plane * job->axis[0].dilation, y = START(1) + row * ROW_DILATION; \
    const bool is_inside = (AXES < 3 || IS_INSIDE(0, z)) && (AXES < 2 || IS_INSIDE(1, y)); \
    const index_t offset = at.of[1] + (AXES < 3 ? 0 : OFFSET(0, z)) + (AXES < 2 ? 0 : OFFSET(1, y));

typedef struct {
    values1 of[ROWS];
} Strip;

#if !TAPS0

INLINE Strip totals_at(SOURCES const Traversal *walk, const Job *job, Offsets at) {
    values1 total = NEUTRAL, rest = 0;
    EACH_TAP(0, plane) EACH_TAP(1, row) {
        LOCATE_ROW
        if (!is_inside) continue;
        PREFETCH_AHEAD(view1 + offset + OFFSET(2, START(2)));
        EACH_TAP(2, column) {
            const values1 term = read_tap(PASS_SOURCES walk, job, offset, START(2) + column * LAST_DILATION, true);
#if AVERAGE
            rest += term;
            BANK(values1, total, rest);
#else
            total = larger(total, term);
#endif
        }
    }
    const Strip strip = {{total}};
    return strip;
}

#else

INLINE values1 folded_taps(SOURCES const Traversal *walk, const Job *job, index_t offset, int start,
                           bool is_inside) {
    values1 total = NEUTRAL;
    if (GROUP == 1 && !is_inside) return total;
    EACH_TAP(2, column) {
        const int x = start + column * LAST_DILATION;
        if (column < NEW_COLUMNS) PREFETCH_IN(1, view1 + offset + OFFSET(2, x));
        const values1 term = read_tap(PASS_SOURCES walk, job, offset, x, is_inside);
        total = column ? FOLDED(total, term) : term;
    }
    return total;
}

/* A Line is what one row of the source gives to a packet's windows. */
#if WHOLE_VECTORS && GROUP > 1

#define SPAN ((WIDTH - 1) * STEP + (TAPS2 - 1) * DILATION + 1)
#define EACH_CELL UNROLL for (int i = 0; i < SPAN; i++)

typedef struct {
    REAL cell[SPAN];
} Line;

/* After the first BEFORE cells of a row's span come STEP aligned packets, which hold no padding. */
INLINE Line line_at(SOURCES const Traversal *walk, const Job *job, index_t offset, int start, bool is_inside) {
    Lanes1 packets[STEP];
    UNROLL for (int i = 0; i < STEP; i++) {
        Bits1 bits;
        bits.whole = ((global const Bits1 *)(view1 + AT(offset + start + BEFORE)))[i].whole;
        packets[i].whole = widen1(bits);
    }
    Line line;
    EACH_CELL {
        const bool is_packed = i >= BEFORE && i - BEFORE < STEP * WIDTH;
        const int place = is_packed ? i - BEFORE : 0;
        const REAL value = is_packed ? packets[place / WIDTH].lane[place % WIDTH]
                                     : load1(view1, offset + clamp(start + i, 0, job->axis[2].size - 1));
        line.cell[i] = is_inside && (is_packed || IS_INSIDE(2, start + i)) ? value : NEUTRAL;
    }
    return line;
}

INLINE Line joined(Line a, Line b) {
    EACH_CELL a.cell[i] = FOLDED_CELL(a.cell[i], b.cell[i]);
    return a;
}

INLINE values1 across(Line line) {
    Lanes1 total;
    EACH_LANE EACH_TAP(2, tap) {
        const REAL term = line.cell[i * STEP + tap * DILATION];
        total.lane[i] = tap ? FOLDED_CELL(total.lane[i], term) : term;
    }
    return total.whole;
}

#else

typedef values1 Line;
#define joined FOLDED
#define across(line) (line)

#if WHOLE_VECTORS

/* Vectors may reach into the neighbouring rows. What they find there is dropped. */
INLINE Line line_at(SOURCES const Traversal *walk, const Job *job, index_t offset, int start, bool is_inside) {
    values1 total = NEUTRAL;
    global const cell1 *p = view1 + offset + start;
    /* Where several lines share the masks, they cost less than this test. */
    const int last = start + (WIDTH - 1) * STEP + (TAPS2 - 1) * DILATION;
    const bool masks = ROWS * TAPS0 * TAPS1 > 1 || RARELY(start < 0 || last >= job->axis[2].size);
    UNROLL for (int i = 0; i < STEP; i++) PREFETCH_IN(1, p + i * WIDTH);
    EACH_TAP(2, column) {
        values1 term = load_row1(p + column * DILATION);
        if (STEP == 2) term = (values1)(term.even, load_row1(p + column * DILATION + WIDTH).even);
        const cells_t cells = lane_cells(start + column * DILATION);
        const cells_t inside = PASTE(as_, VECTOR(uint, WIDTH))(cells) < (uint)job->axis[2].size;
        if (masks) term = PASTE(convert_, VECTOR(MASK, WIDTH))(inside) ? term : (values1)NEUTRAL;
        total = column ? FOLDED(total, term) : term;
    }
    return is_inside ? total : (values1)NEUTRAL;
}

#else
#define line_at folded_taps
#endif
#endif

#define LINES ((ROWS - 1) * ROW_STEP + TAPS1)

#if WHOLE_VECTORS && GROUP == 1

/* The strides are positive. */
INLINE bool stays_in_tensor(const Job *job, Offsets at) {
    long first = (long)at.of[1] + START(2), last = first + (TAPS2 - 1) * DILATION + STEP * WIDTH;
    UNROLL for (int i = 3 - AXES; i < 2; i++) {
        first += OFFSET(i, START(i));
        last += OFFSET(i, START(i) + ((i ? LINES : TAPS0) - 1) * job->axis[i].dilation);
    }
    return first >= 0 && last <= job->source_size;
}

/* Adds in the order of totals_at, as a row's last packets may overlap. */
INLINE values1 total_at_an_end(SOURCES const Traversal *walk, const Job *job, Offsets at, int first_row) {
    values1 total = NEUTRAL;
    ROLLED for (int row = first_row; row < first_row + TAPS1; row++) {
        values1 line = NEUTRAL;
        ROLLED for (int plane = 0; plane < TAPS0; plane++) {
            LOCATE_ROW
            line = FOLDED(line, folded_taps(PASS_SOURCES walk, job, offset, START(2), is_inside));
        }
        total = FOLDED(total, line);
    }
    return total;
}

#endif

INLINE Strip totals_at(SOURCES const Traversal *walk, const Job *job, Offsets at) {
    Strip strip;
#if WHOLE_VECTORS && GROUP == 1
    if (RARELY(!stays_in_tensor(job, at))) {
        values1 totals[ROWS];
        ROLLED for (int result = 0; result < ROWS; result++)
            totals[result] = total_at_an_end(PASS_SOURCES walk, job, at, result * ROW_STEP);
        EACH_RESULT strip.of[result] = totals[result];
        return strip;
    }
#endif
    Line totals[ROWS];
    UNROLL for (int row = 0; row < LINES; row++) {
        Line line;
        EACH_TAP(0, plane) {
            LOCATE_ROW
            const Line term = line_at(PASS_SOURCES walk, job, offset, START(2), is_inside);
            line = plane ? joined(line, term) : term;
        }
        EACH_RESULT {
            const int tap = row - result * ROW_STEP;
            if (tap >= 0 && tap < TAPS1) totals[result] = tap ? joined(totals[result], line) : line;
        }
    }
    EACH_RESULT strip.of[result] = across(totals[result]);
    return strip;
}

#endif

INLINE Strip pooled(SOURCES const Traversal *walk, const Job *job, Offsets at) {
    const Counts counts = counts_at(job, at);
    Strip strip = totals_at(PASS_SOURCES walk, job, at);
    EACH_RESULT strip.of[result] = finished(strip.of[result], job, counts, START(1) + result * ROW_STEP);
    return strip;
}

INLINE void write_strip(global cell0 *restrict view0, SOURCES const Traversal *walk, const Job *job, Offsets at) {
    const Strip strip = pooled(PASS_SOURCES walk, job, at);
    EACH_RESULT {
        if (result && START(1) + result * ROW_STEP > job->last_row) continue;
        const index_t place = at.of[0] + result * (index_t)job->row_stride;
        PREFETCH_IN(0, view0 + place);
        store0(view0, place, walk->lane_stride[0], strip.of[result]);
    }
}

KERNEL pool(VIEW_PARAMETERS, const Job job) {
    const Traversal *walk = &traversal;
#if ROWS > 1
    EACH_PACKET(, write_strip(view0, PASS_SOURCES walk, &job, at);)
#else
    SWEEP(Strip, pooled(PASS_SOURCES walk, &job, at), fetched.of[0])
#endif
}
