/* Register tiles whose left operand is read in place, through a list of the positions that are not padding. */

#include "gemm/cpu/in_place/lookahead.cl"

#define TALL_ROWS 8 /* of a tile with fewer than TILE_VECTORS vectors */
#define FEW_ROWS 4
#define NEXT_TILES_BYTES 88 /* with channels last, this far on is the next line of a position */
#define EACH_ROW UNROLLED for (int m = 0; m < TALL_ROWS; m++) if (m < height)
#define EACH_VECTOR UNROLLED for (int v = 0; v < TILE_VECTORS; v++) if (v < vectors)
#define EACH_SUM EACH_ROW EACH_VECTOR

typedef struct {
    long cell, strip; /* in the left operand, and in bytes along a strip */
} Step;

/* A slice's positions, for the rows whose taps lie in one box. */
typedef struct {
    Step inside[MAX_LANES + 1]; /* no tap is padding */
    int edge[MAX_LANES + 1];    /* some may be */
    int inside_count, edge_count;
} Steps;

typedef struct {
    const Table *rows, *depth;
    const int *image_size;
    global const input_t *left;
    local const vector_t *strips;
    local vector_t *sums; /* `vectors` for each row */
    int vectors, row_step;
    bool resumes, repeats;
    Lookahead ahead[2];
    Steps steps;
} Slice;

OUTLINED void list_every_step(Steps *RESTRICT steps, const Table *RESTRICT depth) {
    const int count = depth->count;
    for (long k = 0; k < count; k++) steps->inside[k] = (Step){depth->offset[0][k], k * sizeof(vector_t)};
    steps->inside_count = count;
    steps->edge_count = 0;
}

/* For the taps from `low` to `high`. If that is one tap, its padding is left out. */
OUTLINED void list_steps(Steps *RESTRICT steps, const Table *RESTRICT depth, const int *low, const int *high,
                         const int *size) {
    int is_inside[MAX_LANES + WIDTH]; /* -1 or 0 */
    const int count = depth->count;
    ROLLED for (int k = 0; k < count; k += WIDTH) {
        WIDE(int) inside = -1;
        UNROLLED for (int axis = 0; axis < 3; axis++) {
            const WIDE(int) cells = LOAD_WIDE(depth->cell[axis] + k);
            inside &= cells >= -low[axis] & cells < size[axis] - high[axis];
        }
        STORE_WIDE(is_inside + k, inside);
    }
    long found = 0, edges = 0;
    _Pragma("unroll 4") for (long k = 0; k < count; found -= is_inside[k++])
        steps->inside[found] = (Step){depth->offset[0][k], k * sizeof(vector_t)};
    if (found < count && (low[0] != high[0] || low[1] != high[1] || low[2] != high[2]))
        _Pragma("unroll 4") for (int k = 0; k < count; edges += 1 + is_inside[k++]) steps->edge[edges] = k;
    steps->inside_count = found;
    steps->edge_count = edges;
}

#define STEP(strip, value) \
    { \
        local const vector_t *column = (local const vector_t *)((local const char *)strips + (strip)); \
        vector_t right[TILE_VECTORS]; \
        EACH_VECTOR right[v] = column[v * STRIP_STRIDE]; \
        EACH_ROW { \
            const vector_t left = (value); \
            EACH_VECTOR own[m][v] = add_product(left, right[v], own[m][v]); \
        } \
    }
#define END_STRETCH \
    if (SHORT_SUMS && slice->repeats) EACH_SUM blocks[m][v] += own[m][v], own[m][v] = 0;

/* The sizes are constants, so the sums stay in registers. Rows past `count` repeat the last. */
INLINE void sum_steps(Slice *slice, int first, int count, int height, int vectors) {
    const Table *rows = slice->rows, *depth = slice->depth;
    const Steps *steps = &slice->steps;
    local const vector_t *strips = slice->strips;
    global const input_t *row[TALL_ROWS];
    EACH_ROW row[m] = slice->left + rows->offset[0][first + min(m, count - 1) * slice->row_step];
    vector_t own[TALL_ROWS][TILE_VECTORS];
    volatile vector_t blocks[TALL_ROWS][TILE_VECTORS]; /* there are no registers for them */
    EACH_SUM own[m][v] = 0;
    if (SHORT_SUMS && slice->repeats) EACH_SUM blocks[m][v] = 0;

    ROLLED for (int done = 0; done < steps->inside_count; done += SHORT_TERMS) {
        UNROLLED for (int i = 0; i < 2; i++) prefetch_some(slice->ahead + i);
        const Step *end = steps->inside + min(done + SHORT_TERMS, steps->inside_count);
        ROLLED for (const Step *step = steps->inside + done; step != end; step++) {
            PREFETCH_NEAR((size_t)(row[0] + step->cell) + NEXT_TILES_BYTES);
            STEP(step->strip, LOAD(INPUT, row[m] + step->cell))
        }
        END_STRETCH
    }
    ROLLED for (int done = 0; done < steps->edge_count; done += SHORT_TERMS) {
        ROLLED for (int i = done; i < min(done + SHORT_TERMS, steps->edge_count); i++) {
            const int k = steps->edge[i];
            int8 inside = vload8(0, lane_numbers) < count; /* such a tile's rows are neighbours */
            UNROLLED for (int axis = 0; axis < 3; axis++)
                inside &= as_uint8(vload8(0, rows->cell[axis] + first) + depth->cell[axis][k]) < (uint)slice->image_size[axis];
            STEP(k * sizeof(vector_t), ((const int *)&inside)[m] ? LOAD(INPUT, row[m] + depth->offset[0][k]) : 0)
        }
        END_STRETCH
    }

    if (SHORT_SUMS && slice->repeats) EACH_SUM own[m][v] = blocks[m][v];
    EACH_ROW if (m < count) {
        local vector_t *sums = slice->sums + (first + m * slice->row_step) * vectors;
        if (slice->resumes) EACH_VECTOR own[m][v] += sums[v];
        EACH_VECTOR sums[v] = own[m][v];
    }
}

INLINE int tile_height(int vectors) { return vectors < TILE_VECTORS ? TALL_ROWS : TILE_ROWS; }

/* Inlined, the pointers of the inner loop would spill. */
ALWAYS_OUTLINED void sum_tile(Slice *RESTRICT slice, int first, int count) {
#define SUM_IF(n) \
    if (n <= TILE_VECTORS && slice->vectors == n) { \
        if (count > FEW_ROWS) sum_steps(slice, first, count, tile_height(n), n); \
        else sum_steps(slice, first, count, FEW_ROWS, n); \
    }
    SUM_IF(4) else SUM_IF(3) else SUM_IF(2) else SUM_IF(1)
}
