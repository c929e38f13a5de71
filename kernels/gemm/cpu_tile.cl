/* Register tiles: TILE_ROWS broadcast values times up to TILE_VECTORS vectors, and their stores. */

#include "gemm/cpu_index.cl"

#define EACH_ROW UNROLLED for (int m = 0; m < TILE_ROWS; m++)
#define EACH_VECTOR UNROLLED for (int v = 0; v < TILE_VECTORS; v++) if (v < vectors)
#define EACH_SUM EACH_ROW EACH_VECTOR
#define LOAD_RESULTS(p) WITH_WIDTH(LOAD_VECTOR, RESULT, WIDTH, p)
#define STORE_RESULTS(p, value) WITH_WIDTH(STORE_VECTOR, RESULT, WIDTH, p, value)

/* What the tiles of one block share. The pointers are those of the group and the split part. */
typedef struct {
    global result_t *result;
    global const result_t *bias, *addend;
    local const vector_t *strips; /* the right operand: one vector of columns for each depth */
    const Table *rows, *columns, *depth;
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
    int packed_step, first, count;
    bool is_packed;
} TileRows;

INLINE void store_element(const Block *block, long offset, int bias_index, sum_t sum) {
    if (block->has_bias) sum += LOAD(RESULT, block->bias + bias_index);
    if (block->has_addend) sum += LOAD(RESULT, block->addend + offset);
    if (block->relu) sum = RELU(sum);
#if ADDS_ATOMICALLY
    if (block->atomic) {
        add_atomically(block->result + offset, sum);
        return;
    }
#endif
    STORE(RESULT, block->result + offset, sum);
}

/* Stores one vector of columns of a tile that is ragged, scattered or atomic. */
OUTLINED void store_ragged(const Block *shared, const TileRows *rows, int j,
                           local const vector_t *sums) {
    const Block block = *shared;
    const long *columns = block.columns->offset[1] + j * WIDTH;
    const int lanes = min(block.columns->count - j * WIDTH, WIDTH);
    const bool plain = !(block.has_bias | block.has_addend | block.relu | block.atomic);
    ROLLED for (int m = 0; m < rows->count; m++) {
        const long row = block.rows->offset[1][rows->first + m];
        local const sum_t *sum = (local const sum_t *)(sums + m);
        if (plain) {
            ROLLED for (int lane = 0; lane < lanes; lane++)
                STORE(RESULT, block.result + (row + columns[lane]), sum[lane]);
            continue;
        }
        ROLLED for (int lane = 0; lane < lanes; lane++) {
            const int bias_index = block.bias_by_row ? block.first_row + rows->first + m
                                                     : block.first_column + j * WIDTH + lane;
            store_element(&block, row + columns[lane], bias_index, sum[lane]);
        }
    }
}

/* Stores one contiguous vector of columns. */
INLINE void store_vectors(const Block *block, const TileRows *rows, int j,
                          local const vector_t *sums) {
    const long column = block->columns->offset[1][j * WIDTH];
    ROLLED for (int m = 0; m < rows->count; m++) {
        const long offset = block->rows->offset[1][rows->first + m] + column;
        vector_t sum = sums[m];
        if (block->has_bias)
            sum += block->bias_by_row
                       ? (vector_t)LOAD(RESULT, block->bias + block->first_row + rows->first + m)
                       : LOAD_RESULTS(block->bias + block->first_column + j * WIDTH);
        if (block->has_addend) sum += LOAD_RESULTS(block->addend + offset);
        if (block->relu) sum = RELU(sum);
        STORE_RESULTS(block->result + offset, sum);
    }
}

#define ACCUMULATE(left) \
    ROLLED for (long k = 0; k < depth; k++) { \
        vector_t right[TILE_VECTORS]; \
        EACH_VECTOR right[v] = strips[v * strip_stride + k]; \
        EACH_SUM tile[m][v] = MULTIPLY_ADD(INPUT, (vector_t)(left), right[v], tile[m][v]); \
    }

/* `vectors` is a constant, so that the tile lives in registers. */
INLINE void multiply_tile(const Block *block, const TileRows *rows, int j, int vectors,
                          local vector_t *sums) {
    const long depth = block->depth->count, strip_stride = block->strip_stride;
    local const vector_t *strips = block->strips + j * strip_stride;
    vector_t tile[TILE_ROWS][TILE_VECTORS];
    EACH_SUM tile[m][v] = 0;
    if (!READS_IN_PLACE || rows->is_packed) {
        const long step = rows->packed_step;
        ACCUMULATE(rows->packed[m][k * step])
    } else {
        const long *offset = block->depth->offset[0];
        ACCUMULATE(LOAD(INPUT, rows->in_place[m] + offset[k]))
    }
    if (block->resumes) EACH_SUM tile[m][v] += sums[v * TILE_ROWS + m];
    EACH_SUM sums[v * TILE_ROWS + m] = tile[m][v];
}

/* One row of tiles. `sums` holds TILE_ROWS vectors for each vector of columns. */
OUTLINED void multiply_tiles(const Block *block, const TileRows *rows, local vector_t *sums) {
    for (int j = 0; j < block->vectors;) {
        const int left = block->vectors - j;
        const int vectors = left >= TILE_VECTORS ? TILE_VECTORS : min(left, 2);
        local vector_t *tile_sums = sums + j * TILE_ROWS;
        if (vectors == TILE_VECTORS) multiply_tile(block, rows, j, TILE_VECTORS, tile_sums);
        else if (TILE_VECTORS > 2 && vectors == 2) multiply_tile(block, rows, j, 2, tile_sums);
        else multiply_tile(block, rows, j, 1, tile_sums);
        if (block->finishes) {
            ROLLED for (int v = j; v < j + vectors; v++) {
                if (block->contiguous[v]) store_vectors(block, rows, v, sums + v * TILE_ROWS);
                else store_ragged(block, rows, v, sums + v * TILE_ROWS);
            }
        }
        j += vectors;
    }
}
