/* The implicit GEMM on NVIDIA's tensor cores from sm_80, for float16, bfloat16 and TF32 in any layout.
 *
 * Operands are copied asynchronously, STAGES - 1 steps ahead, but for single 16-bit elements,
 * which pass through registers. Takes the parameters of geometry.cl and staged.cl, and:
 *
 * WARP_ROWS, WARP_COLUMNS   one warp's share of the tile, in multiples of 16
 * STAGES                    tiles in local memory
 * HAS_TF32_CONVERSION       1 from sm_90, which rounds to TF32 in one instruction
 * EMULATED                  1 to use the primitives' portable twins
 */

#include "gemm/staged.cl"
#include "gemm/mma_primitives.cl"

#define ROW_BLOCKS (WARP_ROWS / 16)
#define COLUMN_BLOCKS (WARP_COLUMNS / 8)
#define SUMS (ROW_BLOCKS * COLUMN_BLOCKS * 4)
#define BLOCK_SUMS(sums, i, j) ((sums) + ((i) * COLUMN_BLOCKS + (j)) * 4)

/* Tiles keep the orientation of memory. The extra cells spread a fragment over all banks. */
#define PITCH(X) (X##_ALONG_DEPTH ? DEPTH + PACKET : X##_OUTER + 8)
#define CELLS(X) (PITCH(X) * (X##_ALONG_DEPTH ? X##_OUTER : DEPTH))
#define CELL(X, outer, depth) (X##_ALONG_DEPTH ? (outer) * PITCH(X) + (depth) : (depth) * PITCH(X) + (outer))
#define DESTINATION(X, tiles, stage, i) (tiles[stage] + CELL(X, LOAD_OUTER(X, i), LOAD_DEPTH(X, i)))

#define IS_COPIED(X) (X##_VECTOR == PACKET || sizeof(input_t) == 4)

/* The table is read first: a read of local memory between two copies would stall the second. */
#define FETCH(X, source, tiles, values, step, stage) \
    if (HAS_LOAD(X)) { \
        Source from[LOADS(X)]; \
        UNROLL for (int i = 0; i < LOADS(X); i++) from[i] = source(&geometry, &tile, &outer, &table, step, i); \
        UNROLL for (int i = 0; i < LOADS(X); i++) { \
            if (IS_COPIED(X)) start_copy(DESTINATION(X, tiles, stage, i), from[i].address, X##_VECTOR, from[i].present); \
            else values[i] = from[i].present ? *from[i].address : 0; \
        } \
    }
#define STASH(X, tiles, values, stage) \
    if (!IS_COPIED(X) && HAS_LOAD(X)) UNROLL for (int i = 0; i < LOADS(X); i++) \
        *DESTINATION(X, tiles, stage, i) = values[i];

INLINE void multiply_tiles(float *sums, local const input_t *rows, local const input_t *columns) {
    UNROLL for (int depth = 0; depth < DEPTH; depth += SLICE) {
        Fragment a[ROW_BLOCKS];
        UNROLL for (int i = 0; i < ROW_BLOCKS; i++)
            a[i] = load_fragment(rows + CELL(IMAGE, 16 * i, depth), PITCH(IMAGE), IMAGE_ALONG_DEPTH, false);
        UNROLL for (int j = 0; j < COLUMN_BLOCKS; j += 2) {
            const Fragment b = load_fragment(columns + CELL(OTHER, 8 * j, depth), PITCH(OTHER), OTHER_ALONG_DEPTH, true);
            UNROLL for (int i = 0; i < ROW_BLOCKS; i++) {
                multiply_fragments(BLOCK_SUMS(sums, i, j), a[i], b, 0);
                multiply_fragments(BLOCK_SUMS(sums, i, j + 1), a[i], b, 1);
            }
        }
    }
}

INLINE void store_sums(
    const Geometry *g, const Tiling *tiling, const Tile *tile, const float *sums, int warp_row, int warp_column) {
    const int lane = get_local_id(0) % 32;
    UNROLL for (int i = 0; i < 2 * ROW_BLOCKS; i++) {
        const Places at = place_row(g, tiling, &tile->phase, tile->first_row + warp_row + 8 * i + lane / 4);
        UNROLL for (int j = 0; j < COLUMN_BLOCKS; j++) {
            const int column = tile->first_column + warp_column + 8 * j + lane % 4 * 2;
            if (!at.present || column >= g->features) continue;
            const float *pair = BLOCK_SUMS(sums, i / 2, j) + i % 2 * 2;
            const offset_t offset = at.other.offset + column * RESULT_COLUMN_STRIDE(g);
#if RESULT_VECTOR == 2
            store_pair(tile->result + offset, finish(g, tile, pair[0], offset, column),
                       finish(g, tile, pair[1], offset + 1, column + 1));
#else
            store_cell(g, tile, pair[0], offset, column);
            if (column + 1 < g->features) store_cell(g, tile, pair[1], offset + RESULT_COLUMN_STRIDE(g), column + 1);
#endif
        }
    }
}

kernel WORK_GROUP_SIZE(THREADS) void mma_gemm(GEMM_PARAMETERS, const Tiling tiling) {
    local input_t image_tiles[STAGES][CELLS(IMAGE)] __attribute__((aligned(16)));
    local input_t other_tiles[STAGES][CELLS(OTHER)] __attribute__((aligned(16)));
    local DepthTable table;

    const Tile tile = locate_tile(&geometry, &tiling, image, other, result, bias, addend);
    const OuterPlaces outer = place_loads(&geometry, &tiling, &tile);
    const uint warp = get_local_id(0) / 32;
    const int warp_row = warp % (ROWS / WARP_ROWS) * WARP_ROWS;
    const int warp_column = warp / (ROWS / WARP_ROWS) * WARP_COLUMNS;

    float sums[SUMS];
    DECLARE_TOTALS(SUMS);
    input_t image_values[LOADS(IMAGE)], other_values[LOADS(OTHER)];
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = 0;
    fill_table(&table, &geometry, &tiling, &tile, 0);

    /* The first STAGES - 1 rounds only load. A round loads into the stage that the last one read. */
    int load_stage = 0;
    for (int step = 1 - STAGES; step < tile.steps; step++) {
        const int load_step = step + STAGES - 1, stage = load_stage + 1 == STAGES ? 0 : load_stage + 1;
        AWAIT_COPIES(STAGES - 2);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (load_step < tile.steps) {
            refill_table(&table, &geometry, &tiling, &tile, load_step);
            FETCH(IMAGE, image_source, image_tiles, image_values, load_step, load_stage)
            FETCH(OTHER, other_source, other_tiles, other_values, load_step, load_stage)
        }
        commit_copies();
        if (step > 0 && (uint)step % BLOCK_STEPS == 0) bank_sums(sums, totals, SUMS, step == BLOCK_STEPS);
        if (step >= 0) {
            multiply_tiles(sums, image_tiles[stage] + CELL(IMAGE, warp_row, 0),
                           other_tiles[stage] + CELL(OTHER, warp_column, 0));
        }
        if (load_step < tile.steps) {
            STASH(IMAGE, image_tiles, image_values, load_stage)
            STASH(OTHER, other_tiles, other_values, load_stage)
        }
        load_stage = stage;
    }
    if (IS_LONG_SUM(tile)) UNROLL for (int i = 0; i < SUMS; i++) sums[i] += totals[i];
    store_sums(&geometry, &tiling, &tile, sums, warp_row, warp_column);
}
