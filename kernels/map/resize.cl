/* destination = weighted cells of the source, by tables that resize.py makes for each axis.
 *
 * View 1 is the source, at index 0 of the resized axes. Counter i is the tables' row for axis i.
 *
 * AXES       resized axes
 * TAPS       neighbours on each, from the one in `firsts`. With 1, cells move and have no weights
 * BLENDS     TAPS to the power of the resized axes other than the next two
 * ACROSS     the resized axis that the lanes lie along, or -1
 * SLIDES     a resized axis that a work-item walks along, keeping the rows that it has resized, or -1
 * SLIDES_RUNS 1 if a CPU's work-item walks with a whole run of packets, and not with one at a time
 * NEIGHBOURS 1 if the source's cells are neighbours on ACROSS
 * WINDOWED   1 if, on that axis, a packet's taps are always among WIDTH cells in a row
 * WORDS      1 if instead they are among the eight 16-bit cells of four aligned words, on a GPU
 * REAL       the type of weights
 * ROWS_SHARE_BLENDS   1 if the first axis is not resized, or is that of the lanes
 * VALUE_BITS 32 or 64
 */

#include "map/traversal.cl"

#define ROW(axis) at.of[2 + (axis)]
#define EACH_TAP UNROLL for (int tap = 0; tap < TAPS; tap++)
#define TABLES global const int *restrict firsts, global const REAL *restrict weights

typedef struct {
    long size[AXES], stride[AXES], rows;
    long slide_rows, slide_end, slide_stride; /* of a walk; in the tables; in the destination */
} Job;

#if GROUP > 1 || WIDTH == 1
#define READ_ROWS(type, p) (*(global const VECTOR(type, WIDTH) *)(p))
#else
#define READ_ROWS(type, p) PASTE(vload, WIDTH)(0, p)
#endif

typedef VECTOR(int, WIDTH) cells_t;

typedef struct {
    index_t offset;
    REAL weight;
} Blend;

typedef struct {
    Blend of[BLENDS];
} Blends;

#define EACH_BLEND UNROLL for (int number = 0; number < BLENDS; number++)

/* One choice of a tap on each axis but ACROSS and SLIDES. */
INLINE Blend blend_of(TABLES, const Job *job, Offsets at, int number) {
    Blend blend = {0, 1};
    UNROLL for (int axis = 0; axis < AXES; axis++) {
        if (axis == ACROSS || axis == SLIDES) continue;
        const int tap = number % TAPS, first = firsts[AT(ROW(axis))];
        number /= TAPS;
        const int cell = TAPS == 1 ? first : clamp(first + tap, 0, (int)job->size[axis] - 1);
        blend.offset += cell * (index_t)job->stride[axis];
        if (TAPS > 1) blend.weight *= weights[AT(ROW(axis) + tap * (index_t)job->rows)];
    }
    return blend;
}

INLINE Blends blends_of(TABLES, const Job *job, Offsets at) {
    Blends blends;
    EACH_BLEND blends.of[number] = blend_of(firsts, weights, job, at, number);
    return blends;
}

#if ACROSS >= 0

/* The taps of a packet's lanes on their own axis. */
typedef struct {
    int start; /* of the window */
    cells_t cells[TAPS];
    VECTOR(REAL, WIDTH) weights[TAPS];
} Columns;

INLINE Columns columns_of(TABLES, const Job *job, Offsets at) {
    const cells_t first = READ_ROWS(int, firsts + AT(ROW(ACROSS)));
    const int size = job->size[ACROSS];
    Columns columns;
    columns.start = WINDOWED || WORDS ? min(max(first.s0, 0) & ~WORDS, size - WIDTH) : 0;
    EACH_TAP {
        const cells_t cells = TAPS == 1 ? first : clamp(first + tap, (cells_t)0, (cells_t)(size - 1));
        columns.cells[tap] = cells - columns.start;
        if (TAPS > 1) columns.weights[tap] = READ_ROWS(REAL, weights + AT(ROW(ACROSS) + tap * (index_t)job->rows));
    }
    return columns;
}

#if WORDS

/* Two of a window's cells: `pair` has their numbers in its low bytes. */
INLINE uint picked_pair(uint4 window, uint pair) {
#ifdef __NV_CL_C_VERSION
    const uint bytes = (pair & 0x303) * 0x22 + 0x1010, halves = (pair & 0x404) * 0x11 + 0x3210;
    uint low, high, both;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(low) : "r"(window.x), "r"(window.y), "r"(bytes));
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(high) : "r"(window.z), "r"(window.w), "r"(bytes));
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(both) : "r"(low), "r"(high), "r"(halves));
    return both;
#else
    return as_uint(shuffle(as_ushort8(window), (ushort2)((ushort)(pair & 7), (ushort)(pair >> 8))));
#endif
}

INLINE Bits1 picked(SOURCES const Job *job, index_t offset, cells_t cells) {
    global const uint *words = (global const uint *)(view1 + AT(offset));
    const uint4 window = (uint4)(words[0], words[1], words[2], words[3]);
    const int4 pairs = cells.even + 256 * cells.odd;
    Bits1 bits;
    bits.whole = (uint4)(picked_pair(window, pairs.x), picked_pair(window, pairs.y),
                         picked_pair(window, pairs.z), picked_pair(window, pairs.w));
    return bits;
}

#else

INLINE Bits1 picked(SOURCES const Job *job, index_t offset, cells_t whole) {
    const LANES(int) cells = {whole};
    Bits1 bits;
    EACH_LANE {
        const index_t cell = offset + cells.lane[i] * (index_t)(NEIGHBOURS ? 1 : job->stride[ACROSS]);
        bits.lane[i] = FETCH_CELL(1, cell);
    }
    return bits;
}

#endif

#if WINDOWED
/* PoCL's shuffle() goes lane by lane. */
INLINE values1 permuted(values1 window, cells_t cells) {
#if defined(__clang__) && defined(__AVX2__) && WIDTH == 8 && VALUE_BITS == 32
    return __builtin_astype(__builtin_ia32_permvarsi256(as_int8(window), cells), values1);
#elif defined(__clang__) && defined(__AVX512F__) && WIDTH == 16 && VALUE_BITS == 32
    return __builtin_astype(__builtin_ia32_permvarsi512(as_int16(window), cells), values1);
#elif VALUE_BITS == 32
    return shuffle(window, PASTE(convert_uint, WIDTH)(cells));
#else
    return shuffle(window, PASTE(convert_ulong, WIDTH)(cells));
#endif
}
#endif

#else

typedef struct {
    int start;
} Columns;

INLINE Columns columns_of(TABLES, const Job *job, Offsets at) {
    const Columns none = {0};
    return none;
}

#endif

#if TAPS == 1

INLINE Bits1 sampled(SOURCES const Traversal *walk, const Job *job, Offsets at, Blends blends, Columns columns) {
    const index_t offset = at.of[1] + blends.of[0].offset;
    PREFETCH_AHEAD(view1 + offset + columns.start);
#if ACROSS < 0
    return fetch1(view1, offset, walk->lane_stride[1]);
#elif WINDOWED
    const Bits1 bits = {permuted(load_row1(view1 + offset + columns.start), columns.cells[0])};
    return bits;
#else
    return picked(PASS_SOURCES job, offset + columns.start, columns.cells[0]);
#endif
}
#define Sampled Bits1
#define FINISHED widen1(fetched)

#else

#define BLENDED(total, term) EACH_BLEND { \
    const Blend blend = {at.of[1] + blends.of[number].offset, blends.of[number].weight}; \
    total = number ? fma((values1)blend.weight, term, total) : blend.weight * term; \
}

INLINE values1 sampled(SOURCES const Traversal *walk, const Job *job, Offsets at, Blends blends, Columns columns) {
    values1 total = 0;
    PREFETCH_AHEAD(view1 + at.of[1] + blends.of[BLENDS - 1].offset + columns.start);
#if ACROSS < 0
    BLENDED(total, widen1(fetch1(view1, blend.offset, walk->lane_stride[1])))
#else
#if WINDOWED
    values1 window = 0;
    BLENDED(window, load_row1(view1 + blend.offset + columns.start))
#endif
    EACH_TAP {
#if WINDOWED
        const values1 column = permuted(window, columns.cells[tap]);
#else
        values1 column = 0;
        BLENDED(column, widen1(picked(PASS_SOURCES job, blend.offset + columns.start, columns.cells[tap])))
#endif
        const values1 weight = columns.weights[tap];
        total = tap ? fma(weight, column, total) : weight * column;
    }
#endif
    return total;
}
#define Sampled values1
#define FINISHED fetched

#endif

#define BLENDS_AT blends_of(firsts, weights, &job, at)
#define SAMPLED(blends) sampled(PASS_SOURCES walk, &job, at, blends, columns_of(firsts, weights, &job, at))

/* Where an axis grows, several rows of the destination blend the same ones of the source. */
#if SLIDES >= 0

#define SOURCE_ROW(row) (source + clamp(row, 0, (int)job->size[SLIDES] - 1) * (index_t)job->stride[SLIDES])
#define WALK_END(at) min(at.of[2 + SLIDES] + (index_t)job->slide_rows, (index_t)job->slide_end)

#if SLIDES_RUNS

/* Rows are written in the order of memory, from a ring in the cache. */
INLINE void slide(global cell0 *restrict view0, SOURCES TABLES, const Traversal *walk, const Job *job, Offsets start,
                  int packets) {
    values1 ring[TAPS][PACKETS];
    const index_t source = start.of[1], top = start.of[2 + SLIDES], end = WALK_END(start);
    const Blends blends = blends_of(firsts, weights, job, start);
    int next = firsts[top];
    _Pragma("nounroll") for (index_t row = top; row < end; row++) {
        const int first = firsts[row];
        _Pragma("nounroll") for (next = max(next, first); next < first + TAPS; next++) {
            start.of[1] = SOURCE_ROW(next);
            values1 *kept = ring[next & (TAPS - 1)];
            ALONG_RUN(start, packets,
                kept[packet] = sampled(PASS_SOURCES walk, job, at, blends, columns_of(firsts, weights, job, at));)
        }
        values1 weight[TAPS];
        EACH_TAP weight[tap] = weights[row + tap * (index_t)job->rows];
        ALONG_RUN(start, packets,
            values1 total = weight[0] * ring[first & (TAPS - 1)][packet];
            EACH_TAP if (tap) total = fma(weight[tap], ring[(first + tap) & (TAPS - 1)][packet], total);
            PREFETCH((global const char *)(view0 + at.of[0]) + 4096); /* far, as stores come in bursts */
            store0(view0, at.of[0], walk->lane_stride[0], total);)
        start.of[0] += job->slide_stride;
    }
}

#else

/* A GPU's walk would otherwise wait for memory at each row of the source. Linear blends of whole
 * packets take so few registers that other work-items hide that. */
INLINE void request_row(SOURCES const Job *job, index_t offset, Blends blends, Columns columns) {
#if defined(__NV_CL_C_VERSION) && (ACROSS >= 0 || TAPS > 2)
#if ACROSS >= 0
    offset += (columns.start + columns.cells[0].s0) * (index_t)job->stride[ACROSS];
#endif
    asm volatile("prefetch.global.L1 [%0];" : : "l"(view1 + AT(offset + blends.of[BLENDS - 1].offset)));
#endif
}

INLINE void slide(global cell0 *restrict view0, SOURCES TABLES, const Traversal *walk, const Job *job, Offsets at,
                  Blends blends) {
    values1 window[TAPS];
    EACH_TAP window[tap] = 0;
    const index_t source = at.of[1], end = WALK_END(at);
    const Columns columns = columns_of(firsts, weights, job, at);
    int next = firsts[AT(ROW(SLIDES))];
    _Pragma("nounroll") for (index_t row = ROW(SLIDES); row < end; row++) {
        const int first = firsts[AT(row)];
        REAL weight[TAPS];
        EACH_TAP weight[tap] = weights[AT(row + tap * (index_t)job->rows)];
        _Pragma("nounroll") for (next = max(next, first); next < first + TAPS; next++) {
            at.of[1] = SOURCE_ROW(next);
            request_row(PASS_SOURCES job, SOURCE_ROW(next + 2), blends, columns);
            EACH_TAP if (tap) window[tap - 1] = window[tap];
            window[TAPS - 1] = sampled(PASS_SOURCES walk, job, at, blends, columns);
        }
        values1 total = weight[0] * window[0];
        EACH_TAP if (tap) total = fma((values1)weight[tap], window[tap], total);
        PREFETCH(view0 + at.of[0] + job->slide_rows * job->slide_stride);
        store0(view0, at.of[0], walk->lane_stride[0], total);
        at.of[0] += job->slide_stride;
    }
}

#endif
#endif

KERNEL resize(VIEW_PARAMETERS, TABLES, const Job job) {
    const Traversal *walk = &traversal;
#if SLIDES_RUNS
    EACH_RUN(slide(view0, PASS_SOURCES firsts, weights, walk, &job, start, packets);)
#elif SLIDES >= 0
    EACH_PACKET(, slide(view0, PASS_SOURCES firsts, weights, walk, &job, at, BLENDS_AT);)
#elif ROWS_SHARE_BLENDS
    PREPARED_SWEEP(Sampled, const Blends blends = BLENDS_AT;, SAMPLED(blends), FINISHED)
#else
    SWEEP(Sampled, SAMPLED(BLENDS_AT), FINISHED)
#endif
}
