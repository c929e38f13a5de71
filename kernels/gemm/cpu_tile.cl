/* Register tiles: TILE_ROWS broadcast values times up to TILE_VECTORS vectors, and their stores. */

#include "gemm/cpu_prefetch.cl"

#define EACH_ROW UNROLLED for (int m = 0; m < TILE_ROWS; m++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < TILE_VECTORS; v++) if (v < vectors)
#define EACH_SUM EACH_ROW EACH_VECTOR
#define EACH_LANE ROLLED for (int lane = 0; lane < lanes; lane++)
#define LOAD_RESULTS(p) WITH_WIDTH(LOAD_VECTOR, RESULT, WIDTH, p)
#define STORE_RESULTS(p, value) WITH_WIDTH(STORE_VECTOR, RESULT, WIDTH, p, value)

/* What the tiles of one block share. The pointers are those of the group and the split part. */
typedef struct {
    global result_t *result;
    global const result_t *bias, *addend;
    local const vector_t *strips; /* the right operand: one vector of columns for each depth */
    const Table *rows, *columns, *depth;
    const long *packed_offset; /* of each depth in a packed row: a table takes one register */
    int strip_stride, vectors;
    int first_row, first_column; /* of the tables, for the bias */
    bool has_bias, bias_by_row, has_addend, relu, atomic;
    bool resumes, finishes;             /* sums of earlier depths exist; none will follow */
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

/* Adds the bias and the addend to one vector of sums and stores it, lane by lane if need be. */
INLINE void store_vector(const Block *block, int row, int j, int lanes, local vector_t *sums) {
    const long *columns = block->columns->offset[1] + j * WIDTH;
    const long offset = block->rows->offset[1][row];
    local sum_t *sum = (local sum_t *)sums;
    if (block->has_bias && block->bias_by_row) {
        *sums += LOAD(RESULT, block->bias + block->first_row + row);
    } else if (block->has_bias) {
        global const result_t *bias = block->bias + block->first_column + j * WIDTH;
        if (lanes == WIDTH) *sums += LOAD_RESULTS(bias);
        else { EACH_LANE sum[lane] += LOAD(RESULT, bias + lane); }
    }
    if (block->has_addend) {
        if (block->contiguous[j]) *sums += LOAD_RESULTS(block->addend + (offset + columns[0]));
        else { EACH_LANE sum[lane] += LOAD(RESULT, block->addend + (offset + columns[lane])); }
    }
    if (block->relu) *sums = RELU(*sums);

    global result_t *result = block->result + offset;
    if (block->contiguous[j]) STORE_RESULTS(result + columns[0], *sums);
#if ADDS_ATOMICALLY
    else if (block->atomic) { EACH_LANE add_atomically(result + columns[lane], sum[lane]); }
#endif
    else if (lanes < WIDTH) { EACH_LANE STORE(RESULT, result + columns[lane], sum[lane]); }
    else UNROLLED for (int lane = 0; lane < WIDTH; lane++) STORE(RESULT, result + columns[lane], sum[lane]);
}

/* Stores one vector of columns of a tile that is ragged, scattered or atomic. */
OUTLINED void store_sums(const Block *restrict block, const TileRows *restrict rows, int j,
                         local vector_t *sums) {
    const int lanes = min(block->columns->count - j * WIDTH, WIDTH);
    ROLLED for (int m = 0; m < rows->count; m++)
        store_vector(block, rows->first + m, j, lanes, sums + m);
}

#define STEP(left, k) \
    { \
        vector_t right[TILE_VECTORS]; \
        EACH_VECTOR right[v] = strips[v * strip_stride + (k)]; \
        EACH_SUM tile[m][v] = MULTIPLY_ADD(INPUT, (vector_t)left(k), right[v], tile[m][v]); \
    }
#define ACCUMULATE(left) \
    long k = 0; \
    if (vectors == TILE_VECTORS) { \
        const size_t *next = queue->address + queue->next; \
        ROLLED for (; k < (depth & ~3); k += 4) { \
            PREFETCH(*next); \
            next += next < queue->address + queue->count; \
            UNROLLED for (int i = 0; i < 4; i++) STEP(left, k + i) \
        } \
        queue->next = next - queue->address; \
    } \
    ROLLED for (; k < depth; k++) STEP(left, k)
#define PACKED(k) rows->packed[m][offset[k]]
#define IN_PLACE(k) LOAD(INPUT, rows->in_place[m] + offset[k])

/* `vectors` is a constant, so that the tile lives in registers. True if it was stored from them. */
INLINE bool multiply_tile(const Block *block, const TileRows *rows, int j, int vectors,
                          local vector_t *sums, Queue *queue) {
    const long depth = rows->depth, strip_stride = block->strip_stride;
    local const vector_t *strips = block->strips + j * strip_stride;
    const long *row_offset = block->rows->offset[1] + rows->first;
    const long *column_offset = block->columns->offset[1] + j * WIDTH;
    if (block->resumes) {
        UNROLLED for (int i = 0; i < TILE_ROWS * TILE_VECTORS * sizeof(vector_t); i += CACHE_LINE)
            PREFETCH((size_t)sums + i);
    }
    if (block->finishes) EACH_SUM PREFETCH(block->result + (row_offset[m] + column_offset[v * WIDTH]));

    vector_t tile[TILE_ROWS][TILE_VECTORS];
    EACH_SUM tile[m][v] = 0;
    if (!READS_IN_PLACE || rows->is_packed) {
        const long *offset = block->packed_offset;
        ACCUMULATE(PACKED)
    } else {
        const long *offset = block->depth->offset[0];
        ACCUMULATE(IN_PLACE)
    }
    if (block->resumes) EACH_SUM tile[m][v] += sums[v * TILE_ROWS + m];

    bool whole = vectors == TILE_VECTORS && block->finishes && rows->count == TILE_ROWS;
    EACH_VECTOR whole &= block->contiguous[j + v];
    if (!whole) {
        EACH_SUM sums[v * TILE_ROWS + m] = tile[m][v];
        return false;
    }
    if (block->has_bias && block->bias_by_row) {
         EACH_SUM tile[m][v] += LOAD(RESULT, block->bias + block->first_row + rows->first + m); }
    else if (block->has_bias)
        EACH_SUM tile[m][v] += LOAD_RESULTS(block->bias + block->first_column + (j + v) * WIDTH);
    if (block->has_addend)
        EACH_SUM tile[m][v] += LOAD_RESULTS(block->addend + column_offset[v * WIDTH] + row_offset[m]);
    if (block->relu) EACH_SUM tile[m][v] = RELU(tile[m][v]);
    global result_t *columns[TILE_VECTORS];
    EACH_VECTOR columns[v] = block->result + column_offset[v * WIDTH];
    EACH_SUM STORE_RESULTS(columns[v] + row_offset[m], tile[m][v]);
    return true;
}

/* One row of tiles. `sums` holds TILE_ROWS vectors for each vector of columns.
 *
 * Inlined, its pointers would spill. PoCL drops `noinline`, but leaves a large function alone if it
 * must keep a copy anyway. */
OUTLINED __attribute__((used)) void multiply_tiles(const Block *restrict block,
                                                   const TileRows *restrict rows,
                                                   local vector_t *sums, Queue *restrict queue) {
    for (int j = 0, vectors; j < block->vectors; j += vectors) {
        const int left = block->vectors - j;
        vectors = left >= TILE_VECTORS ? TILE_VECTORS : min(left, 2);
        local vector_t *tile_sums = sums + j * TILE_ROWS;
        bool stored;
        if (vectors == TILE_VECTORS)
            stored = multiply_tile(block, rows, j, TILE_VECTORS, tile_sums, queue);
        else if (TILE_VECTORS > 2 && vectors == 2)
            stored = multiply_tile(block, rows, j, 2, tile_sums, queue);
        else
            stored = multiply_tile(block, rows, j, 1, tile_sums, queue);
        if (stored || !block->finishes) continue;
        ROLLED for (int v = j; v < j + vectors; v++) store_sums(block, rows, v, sums + v * TILE_ROWS);
    }
}
