/* The implicit GEMM for any GPU, in OpenCL C 1.2 with no extension.
 *
 * While one tile in local memory is multiplied, the next is on its way through registers.
 * Takes the parameters of geometry.cl and staged.cl, where a vector is 1 or 4 elements, and:
 *
 * ITEM_ROWS, ITEM_COLUMNS   sums per work-item, in runs of four
 * SHORT_SUMS                1 to add short sums into a second set of registers: see sums.cl
 */

#include "common/sums.cl"
#include "gemm/gpu/staged.cl"

typedef PASTE(ACCUMULATOR(INPUT), 4) sum4_t;

#define ROW_ITEMS (ROWS / ITEM_ROWS)
#define COLUMN_ITEMS (COLUMNS / ITEM_COLUMNS)
#define SUMS (ITEM_ROWS * ITEM_COLUMNS)
#define EACH_SUM UNROLL for (int i = 0; i < SUMS; i++)
#define SHORT_STEPS (SHORT_TERMS / DEPTH)

/* Tiles are [depth][outer]. The extra run spreads transposing stores over the banks. */
#define PITCH(X) (X##_OUTER / 4 + 1)

/* Four cells in one aligned access, which vload4 and vstore4 do not promise. 16-bit cells move as
 * words, since compilers split a vector of them. */
#define four_f16 uint2
#define four_bf16 uint2
#define four_f32 float4
#define four_f64 double4
#define four_i8 char4
#define four_i32 int4
#define FOUR(T) union { PASTE(four_, T) whole; STORAGE(T) lane[4]; }
typedef FOUR(INPUT) Fetched;

/* The bits as they are: converting them now would wait for the load, ahead of the multiplies. */
INLINE Fetched fetch(Source source, int width) {
    Fetched bits = {0};
    if (source.present) {
        if (width == 4) bits.whole = *(global const PASTE(four_, INPUT) *)source.address;
        else bits.whole.x = *source.address;
    }
    return bits;
}

INLINE sum4_t widen(Fetched bits) {
    return (sum4_t)(DECODE(INPUT, &bits.lane[0]), DECODE(INPUT, &bits.lane[1]),
                    DECODE(INPUT, &bits.lane[2]), DECODE(INPUT, &bits.lane[3]));
}

INLINE void stash(local sum4_t *tile, int pitch, uint outer, uint depth, sum4_t value, int width, bool along_depth) {
    local sum_t *cell = (local sum_t *)(tile + depth * pitch) + outer;
    if (width == 1) {
        cell[0] = value.x;
    } else if (along_depth) {
        cell[0] = value.x;
        cell[4 * pitch] = value.y;
        cell[8 * pitch] = value.z;
        cell[12 * pitch] = value.w;
    } else {
        tile[depth * pitch + outer / 4] = value;
    }
}

#define FETCH(X, source, values, step) \
    if (HAS_LOAD(X)) UNROLL for (int i = 0; i < LOADS(X); i++) \
        values[i] = fetch(source(&geometry, &tile, &outer, &table, step, i), X##_VECTOR)
#define STASH(X, tiles, values, step) \
    if (HAS_LOAD(X)) UNROLL for (int i = 0; i < LOADS(X); i++) \
        stash(tiles[(step) & 1], PITCH(X), LOAD_OUTER(X, i), LOAD_DEPTH(X, i), widen(values[i]), X##_VECTOR, X##_ALONG_DEPTH)

INLINE void read_runs(sum_t *values, int count, local const sum4_t *line, int spacing) {
    UNROLL for (int i = 0; i < count; i += 4) {
        const sum4_t run = line[i / 4 * spacing];
        values[i] = run.x, values[i + 1] = run.y, values[i + 2] = run.z, values[i + 3] = run.w;
    }
}

INLINE void multiply_tiles(sum_t *sums, local const sum4_t *rows, local const sum4_t *columns) {
    UNROLL for (int depth = 0; depth < DEPTH; depth++) {
        sum_t a[ITEM_ROWS], b[ITEM_COLUMNS];
        read_runs(a, ITEM_ROWS, rows + depth * PITCH(IMAGE), ROW_ITEMS);
        read_runs(b, ITEM_COLUMNS, columns + depth * PITCH(OTHER), COLUMN_ITEMS);
        UNROLL for (int i = 0; i < ITEM_ROWS; i++) {
            /* Back and forth, so that each product shares an operand with the last: a register
             * file that must deliver three new operands stalls. */
            UNROLL for (int n = 0; n < ITEM_COLUMNS; n++) {
                const int j = i % 2 ? ITEM_COLUMNS - 1 - n : n;
                sums[i * ITEM_COLUMNS + j] = MULTIPLY_ADD(INPUT, a[i], b[j], sums[i * ITEM_COLUMNS + j]);
            }
        }
    }
}

INLINE void store_sums(
    const Geometry *g, const Tiling *tiling, const Tile *tile, const Epilogue *epilogue,
    const sum_t *sums, int row_item, int column_item) {
    const int row_step = RESULT_ALONG_ROWS ? RESULT_VECTOR : 1, column_step = RESULT_VECTOR / row_step;
    UNROLL for (int i = 0; i < ITEM_ROWS; i += row_step) {
        const int row = tile->first_row + (i / 4 * ROW_ITEMS + row_item) * 4 + i % 4;
        const Places at = place_row(g, tiling, &tile->phase, row);
        UNROLL for (int j = 0; j < ITEM_COLUMNS; j += column_step) {
            const int column = tile->first_column + (j / 4 * COLUMN_ITEMS + column_item) * 4 + j % 4;
            if (!at.present || column >= g->features) continue;
            const offset_t offset = at.other.offset + column * RESULT_COLUMN_STRIDE(g);
#if RESULT_VECTOR == 1
            store_cell(g, tile, epilogue, sums[i * ITEM_COLUMNS + j], offset, column);
#else
#define FINISHED(v) \
    (RESULT_ALONG_ROWS ? finish(g, tile, epilogue, sums[(i + v) * ITEM_COLUMNS + j], offset + v, column) \
                       : finish(g, tile, epilogue, sums[i * ITEM_COLUMNS + j + v], offset + v, column + v))
            FOUR(RESULT) run;
            UNROLL for (int v = 0; v < 4; v++) {
                const sum_t value = FINISHED(v);
                ENCODE(RESULT, &run.lane[v], value);
            }
            *(global PASTE(four_, RESULT) *)(tile->result + offset) = run.whole;
#endif
        }
    }
}

kernel WORK_GROUP_SIZE(THREADS) void portable_gemm(GEMM_PARAMETERS, const Tiling tiling) {
    local sum4_t image_tiles[2][DEPTH * PITCH(IMAGE)], other_tiles[2][DEPTH * PITCH(OTHER)];
    local DepthTable table;

    const Epilogue epilogue = EPILOGUE_ARGUMENTS;
    const Tile tile = locate_tile(&geometry, &tiling, get_group_id(0), image, other, result);
    const OuterPlaces outer = place_loads(&geometry, &tiling, &tile);

    /* 32 work-items form a block that shares its reads, with eight along the result's memory.
     * Neighbours read the same run in pairs, which local memory serves together. */
    const uint near_items = RESULT_ALONG_ROWS ? ROW_ITEMS : COLUMN_ITEMS, run = min(near_items, 8u);
    const uint far_items = THREADS / near_items, id = get_local_id(0);
    const int near = id / 2 % run + id / (run * far_items) * run;
    const int far = id / 2 / run % (far_items / 2) * 2 + id % 2;
    const int row_item = RESULT_ALONG_ROWS ? near : far, column_item = RESULT_ALONG_ROWS ? far : near;

    sum_t sums[SUMS], blocks[SUMS];
    DECLARE_TOTALS(SUMS);
    Fetched image_values[LOADS(IMAGE)], other_values[LOADS(OTHER)];
    EACH_SUM sums[i] = blocks[i] = 0;

    fill_table(&table, &geometry, &tiling, &tile, 0);
    barrier(CLK_LOCAL_MEM_FENCE);
    refill_table(&table, &geometry, &tiling, &tile, 0);
    FETCH(IMAGE, image_source, image_values, 0);
    FETCH(OTHER, other_source, other_values, 0);

    for (int step = 0; step < tile.steps; step++) {
        STASH(IMAGE, image_tiles, image_values, step);
        STASH(OTHER, other_tiles, other_values, step);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (SHORT_SUMS && step && (uint)step % SHORT_STEPS == 0) EACH_SUM blocks[i] += sums[i], sums[i] = 0;
        if (IS_LONG_SUM(tile) && step && (uint)step % BLOCK_STEPS == 0)
            bank_sums(SHORT_SUMS ? blocks : sums, totals, SUMS, step == BLOCK_STEPS);
        if (step + 1 < tile.steps) {
            refill_table(&table, &geometry, &tiling, &tile, step + 1);
            FETCH(IMAGE, image_source, image_values, step + 1);
            FETCH(OTHER, other_source, other_values, step + 1);
        }
        multiply_tiles(sums, image_tiles[step & 1] + row_item, other_tiles[step & 1] + column_item);
    }
    if (SHORT_SUMS) EACH_SUM sums[i] += blocks[i];
    if (IS_LONG_SUM(tile)) UNROLL for (int i = 0; i < SUMS; i++) sums[i] += totals[i];
    store_sums(&geometry, &tiling, &tile, &epilogue, sums, row_item, column_item);
}
