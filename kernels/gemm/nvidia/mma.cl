/* The implicit GEMM on NVIDIA's tensor cores from sm_80, for float16, bfloat16 and TF32 in any layout,
 * and for int8 in packets along the depth.
 *
 * Operands are copied asynchronously, STAGES - 1 steps ahead, but for single 16-bit elements,
 * which pass through registers. Takes the parameters of warp_sums.cl and half_pairs.cl, and:
 *
 * STAGES                    tiles in local memory
 */

#include "gemm/nvidia/warp_sums.cl"
#include "gemm/nvidia/mma_primitives.cl"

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

INLINE void multiply_tiles(sum_t *sums, local const input_t *rows, local const input_t *columns) {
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

kernel WORK_GROUP_SIZE(THREADS) void mma_gemm(GEMM_PARAMETERS, const Tiling tiling) {
    local input_t image_tiles[STAGES][CELLS(IMAGE)] __attribute__((aligned(16)));
    local input_t other_tiles[STAGES][CELLS(OTHER)] __attribute__((aligned(16)));
    local DepthTable table;

    const Epilogue epilogue = EPILOGUE_ARGUMENTS;
    const Tile tile = locate_tile(&geometry, &tiling, get_group_id(0), image, other, result);
    const OuterPlaces outer = place_loads(&geometry, &tiling, &tile);
    const uint warp = get_local_id(0) / 32;
    const int warp_row = warp % (ROWS / WARP_ROWS) * WARP_ROWS;
    const int warp_column = warp / (ROWS / WARP_ROWS) * WARP_COLUMNS;

    sum_t sums[SUMS];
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
        if (sizeof(input_t) > 1 && step > 0 && (uint)step % BLOCK_STEPS == 0) bank_sums(sums, totals, SUMS, step == BLOCK_STEPS);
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
    store_sums(&geometry, &tiling, &tile, &epilogue, sums, warp_row, warp_column);
}
