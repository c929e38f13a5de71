/* The implicit GEMM in TF32 on Hopper, for float32 operands in any layout.
 *
 * wgmma cannot transpose 32-bit operands. So the image reaches it through registers, from a tile
 * in either orientation, and the other operand is copied into lines along the depth. The image is
 * rounded to TF32 on the way; the tensor cores truncate the other operand.
 * Takes the parameters of warp_tiles.cl and warp_group.cl, with DEPTH 32, and:
 *
 * STAGES   tiles in local memory
 * LAG      1 to leave half a step's multiplies running across the barrier, which costs a stage
 */

#include "gemm/nvidia/warp_tiles.cl"
#include "gemm/nvidia/warp_group.cl"

#define AHEAD (STAGES - 1 - LAG)
#define OTHER_CELL(column, depth) (swizzle(((column) * DEPTH + (depth)) * 4, 128) / 4)

/* Starts adding a warp's 16 rows times every column, over the depths of one slice. */
INLINE void multiply_slice(float *sums, Fragment rows, local const float *columns, int slice) {
#if EMULATED
    const int lane = get_local_id(0) % 32;
    for (int i = 0; i < WIDTH / 2; i++) {
        const int row = i / 2 % 2 * 8 + lane / 4, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
        for (int depth = 0; depth < SLICE; depth++) {
            const uint bits = as_uint(columns[OTHER_CELL(column, slice * SLICE + depth)]);
            sums[i] += fragment_cell(rows, row, depth) * as_float(bits & 0xFFFFE000);
        }
    }
#else
    asm volatile(DEFERRED("wgmma.mma_async.sync.aligned.m64n" TEXT(WIDTH) "k8.f32.tf32.tf32"
                          " {" SUM_REGISTERS "}, " OPERAND_REGISTERS ", 1, 1, 1;")
                 : SUM_OPERANDS(sums)
                 : "r"(rows.x), "r"(rows.y), "r"(rows.z), "r"(rows.w),
                   "l"(operand_descriptor(LOCAL_ADDRESS(columns), 128, false, slice)));
#endif
}

/* Two slices. One half's registers are refilled while the other's multiplies run. */
INLINE void multiply_half(float *sums, local const float *rows, local const float *columns, int first_slice) {
    Fragment a[2 * ROW_BLOCKS];
    UNROLL for (int i = 0; i < 2 * ROW_BLOCKS; i++) {
        local const float *start = rows + CELL(IMAGE, i % ROW_BLOCKS * 16, (first_slice + i / ROW_BLOCKS) * SLICE);
        a[i] = load_fragment(start, PITCH(IMAGE), IMAGE_ALONG_DEPTH, false);
#if !EMULATED
        asm volatile("" :: "r"(a[i].x), "r"(a[i].y), "r"(a[i].z), "r"(a[i].w)); /* ready before the fence */
#endif
    }
    begin_multiplies();
    UNROLL for (int i = 0; i < 2 * ROW_BLOCKS; i++)
        multiply_slice(BLOCK_SUMS(sums, i % ROW_BLOCKS, 0), a[i], columns, first_slice + i / ROW_BLOCKS);
    commit_multiplies();
}

/* The table is read first: a read of local memory between two copies would stall the second. */
#define FETCH(X, source, tile_cells, CELL_OF) \
    UNROLL for (int first = 0; first < LOADS(X); first += 8) { \
        Source from[8]; \
        UNROLL for (int i = first; i < first + 8 && i < LOADS(X); i++) \
            from[i - first] = source(&geometry, &tile, &outer, &table, load_step, i); \
        UNROLL for (int i = first; i < first + 8 && i < LOADS(X); i++) { \
            start_copy(tile_cells + CELL_OF(LOAD_OUTER(X, i), LOAD_DEPTH(X, i)), from[i - first].address, \
                       X##_VECTOR, from[i - first].present); \
        } \
    }
#define IMAGE_CELL(row, depth) CELL(IMAGE, row, depth)
#define LOAD_STEP() \
    if (load_step < tile.steps) { \
        refill_table(&table, &geometry, &tiling, &tile, load_step); \
        FETCH(IMAGE, image_source, image_tiles[load_stage], IMAGE_CELL) \
        FETCH(OTHER, other_source, other_tiles[load_stage], OTHER_CELL) \
    } \
    commit_copies(); \
    load_step++, load_stage = load_stage + 1 == STAGES ? 0 : load_stage + 1

kernel WORK_GROUP_SIZE(THREADS) void wgmma_tf32_gemm(GEMM_PARAMETERS, const Tiling tiling) {
    local float other_tiles[STAGES][COLUMNS * DEPTH] __attribute__((aligned(1024)));
    local float image_tiles[STAGES][CELLS(IMAGE)] __attribute__((aligned(16)));
    local DepthTable table;

    const Epilogue epilogue = EPILOGUE_ARGUMENTS;
    const Tile tile = locate_tile(&geometry, &tiling, image, other, result, &epilogue);
    const OuterPlaces outer = place_loads(&geometry, &tiling, &tile);
    const int warp_row = get_local_id(0) / 32 * WARP_ROWS;

    int load_step = 0, load_stage = 0;
    fill_table(&table, &geometry, &tiling, &tile, 0);
    barrier(CLK_LOCAL_MEM_FENCE);
    _Pragma("unroll 1") for (int i = 0; i < AHEAD; i++) { LOAD_STEP(); }

    float sums[SUMS];
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = 0;
    UNROLL for (int i = 0; i < ROW_BLOCKS; i++) pin_sums(BLOCK_SUMS(sums, i, 0));
    _Pragma("unroll 1") for (int step = 0, stage = 0; step < tile.steps; step++) {
        AWAIT_COPIES(AHEAD - 1);
        publish_local_writes();
        barrier(CLK_LOCAL_MEM_FENCE);
        local const float *rows = image_tiles[stage] + CELL(IMAGE, warp_row, 0);
        multiply_half(sums, rows, other_tiles[stage], 0);
        AWAIT_MULTIPLIES(1);
        multiply_half(sums, rows, other_tiles[stage], 2);
        LOAD_STEP();
        AWAIT_MULTIPLIES(LAG);
        stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
    AWAIT_MULTIPLIES(0);
    UNROLL for (int i = 0; i < ROW_BLOCKS; i++) pin_sums(BLOCK_SUMS(sums, i, 0));
    store_sums(&geometry, &tiling, &tile, sums, warp_row, 0);
}
