/* The implicit GEMM on Hopper, for 16-bit, int8 and TF32 operands that the copy engine can read.
 *
 * Work-groups stay resident and take tiles in turn. One work-item, the producer, keeps a ring of
 * stages full, running ahead into the next tile; warp-groups of consumers multiply and store.
 * Takes the parameters of geometry.cl and warp_group.cl, and:
 *
 * CONSUMERS            warp-groups that multiply
 * CONSUMER_BLOCKS      blocks of 64 rows for each
 * COLUMNS              of a tile, a multiple of 64
 * SLICES               slices of 32 bytes in a step: 4, or 2 for few channels, which take half lines
 * STAGES               steps in local memory
 * THREADS              the consumers, then the producer's warp or warp-group
 * CONSUMER_REGISTERS   if not 0, the producer's warp-group gives up registers to reach this
 * X_TRANSPOSED         1 if the lines of X, which is ROWS or COLUMNS, do not run along the depth
 * RESULT_VECTOR        8 if the result is contiguous and aligned along the columns, else 1
 * FUSED                1 if there is an epilogue
 */

#include "gemm/nvidia/wgmma_tiles.cl"

#define BLOCK_SUMS (COLUMNS / 2)
#define SUMS (CONSUMER_BLOCKS * BLOCK_SUMS)

/* This lane's two cells in each eighth of a block of columns. Absent cells repeat a present one,
 * so that no load is conditional and all can be in flight together. */
INLINE sum_pair_t load_pair(global const result_t *line, Span columns, offset_t stride, int eighth) {
    const int column = 8 * eighth + get_local_id(0) % 4 * 2;
    global const result_t *first = line + (column < columns.count ? columns.offset + column * stride : 0);
#if RESULT_VECTOR > 1
    return load_aligned_pair(first);
#else
    return (sum_pair_t)(LOAD(RESULT, first), LOAD(RESULT, column + 1 < columns.count ? first + stride : first));
#endif
}

/* Of sum i in a block of rows. The two sums of a pair, and the two rows of a bias, share a load. */
#define SUM_COLUMN(i) ((i) / 4 % 8 * 8 + (int)get_local_id(0) % 4 * 2 + (i) % 2)
#define SUM_STRIDE (RESULT_VECTOR > 1 ? 1 : COLUMN_STRIDE(g))

INLINE sum_t bias_of(const Geometry *g, const Tile *tile, global const result_t *bias, int i) {
    const int feature = (tile->first_column_block + i / 32) * 64;
    const Span features = {feature, g->features - feature};
    const sum_pair_t pair = load_pair(bias, features, 1, i / 4 % 8);
    return i % 2 ? pair.y : pair.x;
}

INLINE sum_t addend_of(const Geometry *g, global const result_t *addend, Span row, Span columns, int i) {
    const sum_pair_t pair = load_pair(addend + (row.count ? row.offset : 0), columns, SUM_STRIDE, i / 4 % 8);
    return i % 2 ? pair.y : pair.x;
}

INLINE void finish_block(const Geometry *g, const Tiling *tiling, const Tile *tile, const Epilogue *epilogue, sum_t *sums, const Span *rows) {
    const long start = result_start(g, tile);
    Span columns[COLUMN_BLOCKS];
    UNROLL for (int j = 0; j < COLUMN_BLOCKS; j++) columns[j] = result_columns(g, tiling, tile, j);
    APPLY_EPILOGUE(epilogue, 1, UNROLL for (int i = 0; i < BLOCK_SUMS; i++), sums[i],
                   bias_of(g, tile, epilogue->bias + tile->group * g->features, i),
                   addend_of(g, epilogue->addend + start, rows[i / 2 % 2], columns[i / 32], i),
                   start + (rows[i / 2 % 2].offset + columns[i / 32].offset + SUM_COLUMN(i) * SUM_STRIDE), 0,
                   rows[i / 2 % 2].count && SUM_COLUMN(i) < columns[i / 32].count);
}

INLINE void store_row(const Geometry *g, global result_t *result, const sum_t *sums, Span row, Span columns) {
    global result_t *cells = result + (row.offset + columns.offset);
    const int quad_lane = get_local_id(0) % 4, count = row.count ? columns.count : 0;
#if RESULT_VECTOR == 1 || ATOMIC
    UNROLL for (int i = 0; i < 16; i++) {
        const int column = i / 2 * 8 + quad_lane * 2 + i % 2;
        if (column >= count) continue;
#if ATOMIC
        add_atomically(cells + column * COLUMN_STRIDE(g), sums[i / 2 * 4 + i % 2]);
#else
        STORE(RESULT, cells + column * COLUMN_STRIDE(g), sums[i / 2 * 4 + i % 2]);
#endif
    }
#elif RESULT_IS_WIDE
    UNROLL for (int j = 0; j < 8; j++) {
        if (8 * j < count) store_pair(cells + 8 * j + quad_lane * 2, sums[4 * j], sums[4 * j + 1]);
    }
#else
    UNROLL for (int first = 0; first < 64; first += 32) {
        const float *s = sums + first / 2;
        const uint pairs[4] = {round_pair(s[0], s[1]), round_pair(s[4], s[5]), round_pair(s[8], s[9]), round_pair(s[12], s[13])};
        EACH_QUAD_SLOT(i) store_quad_slot(cells + first + 8 * i, first + 8 * i < count, pairs, i);
    }
#endif
}

INLINE void store_tile(
    const Geometry *g, const Tiling *tiling, const Tile *tile, global result_t *result, const Epilogue *epilogue,
    sum_t *sums, int consumer) {
    result += result_start(g, tile);
    const int first_row = get_local_id(0) / 32 % 4 * 16 + get_local_id(0) % 32 / 4;
    UNROLL for (int i = 0; i < CONSUMER_BLOCKS; i++, sums += BLOCK_SUMS) {
        const int block = consumer * CONSUMER_BLOCKS + i;
        const Span rows[2] = {result_row(g, tiling, tile, block, first_row), result_row(g, tiling, tile, block, first_row + 8)};
        if (FUSED) finish_block(g, tiling, tile, epilogue, sums, rows);
        UNROLL for (int j = 0; j < 2 * COLUMN_BLOCKS; j++) {
            const Span columns = result_columns(g, tiling, tile, j / 2);
            store_row(g, result, sums + j / 2 * 32 + j % 2 * 2, rows[j % 2], columns);
        }
    }
}

INLINE void multiply_stage(sum_t *sums, local const uchar *memory, uint stage, int consumer) {
    const uint rows = stage + consumer * CONSUMER_BLOCKS * BLOCK_BYTES, columns = stage + ROW_BLOCKS * BLOCK_BYTES;
    begin_multiplies();
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
        UNROLL for (int i = 0; i < SUMS; i += WIDTH / 2)
            multiply_slice(sums + i, memory, rows + i / BLOCK_SUMS * BLOCK_BYTES, columns + i % BLOCK_SUMS * 2 * COLUMN_LINE_BYTES, slice);
    }
    commit_multiplies();
}

#define FULL(stage) (LOCAL_ADDRESS(memory) + STAGES * STAGE_BYTES + 2 * MAP_BYTES + 8 * (stage))
#define FREE(stage) FULL(STAGES + (stage))

#if !EMULATED
INLINE void produce(const Geometry *g, const Tiling *tiling, const Map *maps, local uchar *memory) {
    Ring ring = {0, 1};
    for (int index = get_group_id(0); index < tiling->tile_count; index += get_num_groups(0)) {
        const Tile tile = locate_tile(g, tiling, index);
        const Blocks blocks = locate_blocks(g, tiling, &tile);
        _Pragma("unroll 1") for (int step = 0; step < tile.steps; step++, ring = advance(ring)) {
            await_barrier(FREE(ring.stage), ring.lap);
            arrive_expecting(FULL(ring.stage), 64 * ROW_LINE_BYTES * ROW_BLOCKS + COLUMNS * COLUMN_LINE_BYTES);
            load_step(g, tiling, &tile, &blocks, maps, step, memory, ring.stage * STAGE_BYTES, FULL(ring.stage));
        }
    }
}
#endif

/* `descriptors` has room for two maps per work-group. */
kernel WORK_GROUP_SIZE(THREADS) void wgmma_gemm(GEMM_PARAMETERS, const Tiling tiling, global uchar *descriptors) {
    local uchar memory[STAGES * STAGE_BYTES + 2 * MAP_BYTES + 16 * STAGES] __attribute__((aligned(1024)));
    global const input_t *rows = GATHER ? image : other, *columns = GATHER ? other : image;
#if EMULATED
    const int warp = get_local_id(0) / 32;
    const Map maps[2] = {{tiling.rows, rows + tiling.rows.offset}, {tiling.columns, columns + tiling.columns.offset}};
#else
    const int warp = from_first_lane(get_local_id(0) / 32);
    descriptors += get_group_id(0) * 2 * MAP_BYTES;
    const Map maps[2] = {{descriptors}, {descriptors + MAP_BYTES}};
    const uint drafts = LOCAL_ADDRESS(memory) + STAGES * STAGE_BYTES;
    if (warp == 0) publish_map(maps[0], drafts, &tiling.rows, rows, ROW_LINE_BYTES);
    if (warp == 1) publish_map(maps[1], drafts + MAP_BYTES, &tiling.columns, columns, COLUMN_LINE_BYTES);
    if (warp == 2 && elect_one_lane()) {
        UNROLL for (int i = 0; i < STAGES; i++) init_barrier(FULL(i), 1), init_barrier(FREE(i), 4 * CONSUMERS);
        publish_local_writes();
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    if (warp >= 4 * CONSUMERS) {
#if CONSUMER_REGISTERS
        GIVE_REGISTERS(PRODUCER_REGISTERS);
#endif
        if (warp == 4 * CONSUMERS && elect_one_lane()) produce(&geometry, &tiling, maps, memory);
        return;
    }
#if CONSUMER_REGISTERS
    TAKE_REGISTERS(CONSUMER_REGISTERS);
#endif
#endif

    const Epilogue epilogue = EPILOGUE_ARGUMENTS;
    Ring ring = {0, 0};
    for (int index = get_group_id(0); index < tiling.tile_count; index += get_num_groups(0)) {
        const Tile tile = locate_tile(&geometry, &tiling, index);
        sum_t sums[SUMS];
        UNROLL for (int i = 0; i < SUMS; i++) sums[i] = 0;
        UNROLL for (int i = 0; i < SUMS; i += WIDTH / 2) pin_sums(sums + i);

        /* A stage is freed one step late, so that the tensor cores always have work queued. */
        uint last_stage = 0;
        _Pragma("unroll 1") for (int step = 0; step < tile.steps; step++, ring = advance(ring)) {
#if EMULATED
            barrier(CLK_LOCAL_MEM_FENCE);
            if (get_local_id(0) == 0) {
                const Blocks blocks = locate_blocks(&geometry, &tiling, &tile);
                load_step(&geometry, &tiling, &tile, &blocks, maps, step, memory, ring.stage * STAGE_BYTES, 0);
            }
            barrier(CLK_LOCAL_MEM_FENCE);
#else
            await_barrier(FULL(ring.stage), ring.lap);
#endif
            multiply_stage(sums, memory, ring.stage * STAGE_BYTES, warp / 4);
            AWAIT_MULTIPLIES(1);
#if !EMULATED
            if (step && get_local_id(0) % 32 == 0) arrive(FREE(last_stage));
#endif
            last_stage = ring.stage;
        }
        AWAIT_MULTIPLIES(0);
#if !EMULATED
        if (tile.steps && get_local_id(0) % 32 == 0) arrive(FREE(last_stage));
#endif
        UNROLL for (int i = 0; i < SUMS; i += WIDTH / 2) pin_sums(sums + i);
        store_tile(&geometry, &tiling, &tile, result, &epilogue, sums, warp / 4);
    }
}
