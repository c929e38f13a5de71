/* Register tiles: TILE_ROWS broadcast values times up to TILE_VECTORS vectors, and their stores. */

#include "gemm/cpu/prefetch.cl"

#define EACH_ROW UNROLLED for (int m = 0; m < TILE_ROWS; m++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < TILE_VECTORS; v++) if (v < vectors)
#define EACH_SUM EACH_ROW EACH_VECTOR
#define EACH_LANE ROLLED for (int lane = 0; lane < lanes; lane++)
#define LOAD_RESULTS(p) LOAD_VECTOR(RESULT, WIDTH, p)
#define STORE_RESULTS(p, value) STORE_VECTOR(RESULT, WIDTH, p, value)

/* What the tiles of one block share. The pointers are those of the group and the split part. */
typedef struct {
    global result_t *result;
    Epilogue epilogue;
    local const vector_t *strips; /* the right operand: one vector of columns for each depth */
    const Table *rows, *columns, *depth;
    const int *run_ends; /* of the depths that are neighbours in the left operand; 0 if too short */
    int packed_step;     /* between the depths of a packed row: 1 or WIDTH */
    int strip_stride, vectors;
    int first_row, first_column; /* of the tables, for the bias */
    bool bias_by_row, atomic;
    bool resumes, finishes;             /* sums of earlier depths exist; none will follow */
    bool repeats;                       /* values recur in a column of this slice: see `repeats` */
    bool contiguous[MAX_LANES / WIDTH]; /* in the result, for each vector of columns */
} Block;

/* The rows of the left operand for one tile. Those past the end repeat the last. */
typedef struct {
    global const input_t *in_place[TILE_ROWS];
    local const sum_t *packed[TILE_ROWS];
    int first, count;
    int depth; /* zero if the tile sees only padding */
    bool is_packed;
} TileRows;

#define LEAST_MEAN_RUN 16

/* Fills `ends` for Block.run_ends. Runs hold whole passes of the unrolled loop, and leave the rest. */
OUTLINED void find_runs(int *ends, const Table *depth) {
    const long *offset = depth->offset[0];
    const int count = depth->count & -PREFETCH_STEPS;
    int runs = 0;
    ROLLED for (int k = 1; k < count; k++) {
        if (offset[k] == offset[k - 1] + 1) continue;
        if (k % PREFETCH_STEPS || (runs + 2) * LEAST_MEAN_RUN > count) {
            ends[0] = 0;
            return;
        }
        ends[runs++] = k;
    }
    ends[runs] = count;
}

/* The bias for vector j of a row, of which `lanes` exist. */
INLINE vector_t load_bias(const Block *block, int row, int j, int lanes) {
    if (block->bias_by_row) return LOAD(RESULT, block->epilogue.bias + block->first_row + row);
    global const result_t *bias = block->epilogue.bias + block->first_column + j * WIDTH;
    if (lanes == WIDTH) return LOAD_RESULTS(bias);
    vector_t values = 0;
    EACH_LANE ((sum_t *)&values)[lane] = LOAD(RESULT, bias + lane);
    return values;
}

INLINE vector_t load_addend(global const result_t *row, const long *columns, bool contiguous, int lanes) {
    if (contiguous) return LOAD_RESULTS(row + columns[0]);
    vector_t values = 0;
    EACH_LANE ((sum_t *)&values)[lane] = LOAD(RESULT, row + columns[lane]);
    return values;
}

/* Applies the epilogue to one vector of sums and stores it, lane by lane if need be. */
INLINE void store_vector(const Block *block, int row, int j, int lanes, local vector_t *sums) {
    const Epilogue *epilogue = &block->epilogue;
    const long *columns = block->columns->offset[1] + j * WIDTH;
    const long offset = block->rows->offset[1][row], step = lanes > 1 ? columns[1] - columns[0] : 0;
    const bool contiguous = block->contiguous[j];
    local sum_t *sum = (local sum_t *)sums;
    if (CHAIN_OPERANDS && !(lanes == WIDTH && step > 0 && evenly_spaced(columns, step))) {
        const int first = block->bias_by_row ? block->first_row + row : block->first_column + j * WIDTH;
        APPLY_EPILOGUE(epilogue, 1, EACH_LANE, sum[lane],
                       LOAD(RESULT, epilogue->bias + first + (block->bias_by_row ? 0 : lane)),
                       LOAD(RESULT, epilogue->addend + (offset + columns[lane])),
                       offset + columns[lane], 0, 1);
    } else {
        APPLY_EPILOGUE(epilogue, WIDTH, , *sums, load_bias(block, row, j, lanes),
                       load_addend(epilogue->addend + offset, columns, contiguous, lanes),
                       offset + columns[0], step, lanes);
    }

    global result_t *result = block->result + offset;
    if (contiguous) {
        STORE_RESULTS(result + columns[0], *sums);
#if ADDS_ATOMICALLY
    } else if (block->atomic) {
        EACH_LANE add_atomically(result + columns[lane], sum[lane]);
#endif
    } else if (lanes == WIDTH) {
        UNROLLED for (int i = 0; i < WIDTH; i++) STORE(RESULT, result + columns[i], sum[i]);
    } else {
        EACH_LANE STORE(RESULT, result + columns[lane], sum[lane]);
    }
}

/* Stores one vector of columns of a tile that is ragged, scattered or atomic. */
OUTLINED void store_sums(const Block *RESTRICT block, const TileRows *RESTRICT rows, int j,
                         local vector_t *sums) {
    const int lanes = min(block->columns->count - j * WIDTH, WIDTH);
    ROLLED for (int m = 0; m < rows->count; m++)
        store_vector(block, rows->first + m, j, lanes, sums + m);
}

/* Stores a whole, contiguous tile straight from the registers. */
INLINE void store_tile(const Block *block, const TileRows *rows, int j,
                       vector_t tile[TILE_ROWS][TILE_VECTORS]) {
    const int vectors = TILE_VECTORS;
    const long *row = block->rows->offset[1] + rows->first;
    long column[TILE_VECTORS];
    EACH_VECTOR column[v] = block->columns->offset[1][(j + v) * WIDTH];
    const Epilogue *epilogue = &block->epilogue;
    APPLY_EPILOGUE(epilogue, WIDTH, EACH_SUM, tile[m][v], load_bias(block, rows->first + m, j + v, WIDTH),
                   LOAD_RESULTS(epilogue->addend + column[v] + row[m]), column[v] + row[m], 1, WIDTH);
    EACH_SUM STORE_RESULTS(block->result + column[v] + row[m], tile[m][v]);
}

/* A macro, because the left operand may be in either address space. */
#define STEP(left, from, k) \
    { \
        vector_t right[TILE_VECTORS]; \
        EACH_VECTOR right[v] = (from)[v * strip_stride + (k)]; \
        EACH_SUM tile[m][v] = add_product((vector_t)left(k), right[v], tile[m][v]); \
    }
/* Runs `steps` for each stretch of the depth from `first` to before `end`, which is at most
 * `limit`. Short sums start afresh between stretches: a test in the inner loop would cost more. */
#define EACH_STRETCH(from, to, limit, steps) \
    ROLLED for (long first = from, end; first < to; first = end) { \
        end = is_short ? min((long)(limit), (first & -SHORT_TERMS) + SHORT_TERMS) : limit; \
        steps \
        if (is_short && end % SHORT_TERMS == 0 && end != depth) \
            EACH_SUM blocks[m][v] += tile[m][v], tile[m][v] = 0; \
    }
/* `left` counts from `first`. Any other counter costs the loop a register that it does not have. */
#define UNROLLED_STEPS(left) \
    ROLLED for (long k = 0; k != end - first; k += PREFETCH_STEPS) { \
        UNROLLED for (int i = 0; i < PREFETCH_LINES; i++) \
            PREFETCH((next + LINES((ulong)first))[LINES((ulong)k) + i]); \
        UNROLLED for (int i = 0; i < PREFETCH_STEPS; i++) STEP(left, strips + first, k + i) \
    }
#define OTHER_STEPS(left) \
    ROLLED for (ulong k = first; k < end; k++) { \
        PREFETCH(next[LINES(k)]); \
        STEP(left, strips, k) \
    }
#define PACKED_STEPS(left, step) \
    local const sum_t *run[TILE_ROWS]; \
    EACH_ROW run[m] = rows->packed[m] + first * step; \
    UNROLLED_STEPS(left)
#define RUN_STEPS \
    global const input_t *run[TILE_ROWS]; \
    EACH_ROW run[m] = rows->in_place[m] + offset[first]; \
    UNROLLED_STEPS(IN_RUN) \
    run_end += end == *run_end;
/* A load from the table in every step costs about 7%, so the usual cases do without. */
#define PACKED(k) rows->packed[m][(k) * block->packed_step]
#define PACKED_ALONG(k) run[m][k]
#define PACKED_ACROSS(k) run[m][(k) * WIDTH]
#define IN_PLACE(k) LOAD(INPUT, rows->in_place[m] + offset[k])
#define IN_TABLE(k) IN_PLACE(first + (k))
#define IN_RUN(k) LOAD(INPUT, run[m] + (k))

/* `vectors` is a constant, so that the tile lives in registers. True if it was stored from them. */
INLINE bool multiply_tile(const Block *block, const TileRows *rows, int j, int vectors,
                          local vector_t *sums, Queue *queue) {
    if (block->finishes && rows->count == TILE_ROWS) {
        EACH_SUM PREFETCH(block->result + block->columns->offset[1][(j + v) * WIDTH] +
                          block->rows->offset[1][rows->first + m]);
    }

    const long depth = rows->depth, strip_stride = block->strip_stride;
    local const vector_t *strips = block->strips + j * strip_stride;
    vector_t tile[TILE_ROWS][TILE_VECTORS];
    const bool is_short = SHORT_SUMS && block->repeats;
    volatile vector_t blocks[TILE_ROWS][TILE_VECTORS]; /* there are no registers for them */
    EACH_SUM tile[m][v] = HAS_FLIP && depth ? strips[(v + 1) * strip_stride - 1] : 0;
    if (is_short) EACH_SUM blocks[m][v] = 0;
    /* To keep the build short, a narrow tile unrolls only the loops that weight gradients take. */
    const bool is_wide = vectors == TILE_VECTORS;
    const bool unrolls = is_wide || (vectors > 1 && !(rows->is_packed && block->packed_step == 1));
    const long unrolled = unrolls ? depth & -PREFETCH_STEPS : 0;
    const size_t *next = queue->address + queue->next;
    if (!READS_IN_PLACE || rows->is_packed) {
        if (is_wide && block->packed_step == 1) EACH_STRETCH(0, unrolled, unrolled, PACKED_STEPS(PACKED_ALONG, 1))
        else EACH_STRETCH(0, unrolled, unrolled, PACKED_STEPS(PACKED_ACROSS, WIDTH))
        EACH_STRETCH(unrolled, depth, depth, OTHER_STEPS(PACKED))
    } else {
        const long *offset = block->depth->offset[0];
        const int *run_end = block->run_ends;
        if (!is_wide || !*run_end) EACH_STRETCH(0, unrolled, unrolled, UNROLLED_STEPS(IN_TABLE))
        else EACH_STRETCH(0, unrolled, *run_end, RUN_STEPS)
        EACH_STRETCH(unrolled, depth, depth, OTHER_STEPS(IN_PLACE))
    }
    queue->next = min(queue->next + LINES(depth), queue->count);
    if (is_short) EACH_SUM tile[m][v] += blocks[m][v];
    if (block->resumes) EACH_SUM tile[m][v] += sums[v * TILE_ROWS + m];

    bool whole = vectors == TILE_VECTORS && block->finishes && rows->count == TILE_ROWS;
    EACH_VECTOR whole &= block->contiguous[j + v];
    if (whole) store_tile(block, rows, j, tile);
    else EACH_SUM sums[v * TILE_ROWS + m] = tile[m][v];
    return whole;
}

/* One row of tiles. `sums` holds TILE_ROWS vectors for each vector of columns. Inlined, the
 * pointers of the inner loop would spill. */
ALWAYS_OUTLINED void multiply_tiles(const Block *RESTRICT block, const TileRows *RESTRICT rows,
                                    local vector_t *sums, Queue *RESTRICT queue) {
    for (int j = 0, vectors; j < block->vectors; j += vectors) {
        const int left = block->vectors - j;
        vectors = min(left, TILE_VECTORS);
        local vector_t *tile_sums = sums + j * TILE_ROWS;
        bool stored;
        if (vectors == TILE_VECTORS)
            stored = multiply_tile(block, rows, j, TILE_VECTORS, tile_sums, queue);
        else if (TILE_VECTORS > 3 && vectors == 3)
            stored = multiply_tile(block, rows, j, 3, tile_sums, queue);
        else if (TILE_VECTORS > 2 && vectors == 2)
            stored = multiply_tile(block, rows, j, 2, tile_sums, queue);
        else
            stored = multiply_tile(block, rows, j, 1, tile_sums, queue);
        if (stored || !block->finishes) continue;
        ROLLED for (int v = j; v < j + vectors; v++)
            store_sums(block, rows, v, sums + v * TILE_ROWS);
    }
}
