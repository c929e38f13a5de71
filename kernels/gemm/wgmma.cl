/* The implicit GEMM on Hopper, for float16 and bfloat16 operands that the copy engine can read.
 *
 * Work-groups stay resident and take tiles in turn. One work-item, the producer, keeps a ring of
 * stages full, running ahead into the next tile; warp-groups of consumers multiply and store.
 * Takes the parameters of geometry.cl and warp_group.cl, and:
 *
 * CONSUMERS            warp-groups that multiply
 * CONSUMER_BLOCKS      blocks of 64 rows for each
 * COLUMNS              of a tile, a multiple of 64
 * SLICES               slices of 16 in a step: 4, or 2 for few channels, whose rows have half lines
 * STAGES               steps in local memory
 * THREADS              the consumers, then the producer's warp or warp-group
 * CONSUMER_REGISTERS   if not 0, the producer's warp-group gives up registers to reach this
 * X_TRANSPOSED         1 if the lines of X, which is ROWS or COLUMNS, do not run along the depth
 * RESULT_VECTOR        8 if the result is contiguous and aligned along the columns, else 1
 * FUSED                1 if there is a bias, an addend or a ReLU
 * EMULATED             1 to use the primitives' portable twins
 */

#include "gemm/wgmma_tiles.cl"

#define BLOCK_SUMS (COLUMNS / 2)
#define SUMS (CONSUMER_BLOCKS * BLOCK_SUMS)

typedef struct {
    global result_t *cells;
    global const result_t *bias, *addend;
} Result;

/* Bias, addend and ReLU on one row's 16 sums of a block of columns, which lie 2 by 2 in `sums`. */
INLINE void finish_row(const Geometry *g, Result to, float *sums, Span row, Span columns, int first_column) {
    const int lane_column = get_local_id(0) % 4 * 2;
    UNROLL for (int i = 0; i < 16; i++) {
        const int column = i / 2 * 8 + lane_column + i % 2;
        const bool present = row.count && column < columns.count;
        float sum = sums[i / 2 * 4 + i % 2];
        if (present && g->has_bias) sum += LOAD(RESULT, to.bias + first_column + column);
        if (present && g->has_addend)
            sum += LOAD(RESULT, to.addend + (row.offset + columns.offset + column * COLUMN_STRIDE(g)));
        sums[i / 2 * 4 + i % 2] = g->relu ? RELU(sum) : sum;
    }
}

INLINE void store_row(const Geometry *g, Result to, const float *sums, Span row, Span columns, local uint *exchange) {
    global result_t *cells = to.cells + (row.offset + columns.offset);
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
#elif RESULT_IS_FLOAT
    UNROLL for (int j = 0; j < 8; j++) {
        if (8 * j < count) store_pair(cells + 8 * j + quad_lane * 2, sums[4 * j], sums[4 * j + 1]);
    }
#else
    /* Four lanes trade pairs until each has eight neighbouring columns: 16 bytes to store. */
    UNROLL for (int first = 0; first < 64; first += 32) {
        const float *s = sums + first / 2;
        const uint4 pairs = (uint4)(round_pair(s[0], s[1]), round_pair(s[4], s[5]),
                                    round_pair(s[8], s[9]), round_pair(s[12], s[13]));
        const uint4 run = transpose_quad(pairs, exchange);
        const int column = first + 8 * quad_lane;
#if EMULATED
        if (column < count) vstore8(as_ushort8(run), 0, cells + column);
#else
        if (column < count) *(global uint4 *)(cells + column) = run;
#endif
    }
#endif
}

INLINE void store_tile(
    const Geometry *g, const Tiling *tiling, const Tile *tile, Result to, float *sums, int consumer,
    local uint *exchange) {
    const long start = result_start(g, tile);
    to.cells += start, to.addend += start, to.bias += tile->group * g->features;
    const int first_row = get_local_id(0) / 32 % 4 * 16 + get_local_id(0) % 32 / 4;
    UNROLL for (int i = 0; i < 2 * CONSUMER_BLOCKS; i++) {
        const Span row = result_row(g, tiling, tile, consumer * CONSUMER_BLOCKS + i / 2, first_row + i % 2 * 8);
        UNROLL for (int block = 0; block < COLUMN_BLOCKS; block++) {
            const Span columns = result_columns(g, tiling, tile, block);
            float *row_sums = sums + i / 2 * BLOCK_SUMS + block * 32 + i % 2 * 2;
            if (FUSED) finish_row(g, to, row_sums, row, columns, (tile->first_column_block + block) * 64);
            store_row(g, to, row_sums, row, columns, exchange);
        }
    }
}

INLINE void multiply_stage(float *sums, local const uchar *memory, uint stage, int consumer) {
    const uint rows = stage + consumer * CONSUMER_BLOCKS * BLOCK_BYTES, columns = stage + ROW_BLOCKS * BLOCK_BYTES;
    begin_multiplies();
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
        UNROLL for (int i = 0; i < SUMS; i += WIDTH / 2)
            multiply_slice(sums + i, memory, rows + i / BLOCK_SUMS * BLOCK_BYTES, columns + i % BLOCK_SUMS * 256, slice);
    }
    commit_multiplies();
}

/* A place in the ring. Each stage has a barrier for being full and one for being free. */
typedef struct {
    uint stage, lap;
} Ring;

INLINE Ring advance(Ring ring) {
    if (++ring.stage == STAGES) ring.stage = 0, ring.lap ^= 1;
    return ring;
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
            arrive_expecting(FULL(ring.stage), 64 * ROW_LINE_BYTES * ROW_BLOCKS + COLUMN_BLOCKS * BLOCK_BYTES);
            load_step(g, tiling, &tile, &blocks, maps, step, memory, ring.stage * STAGE_BYTES, FULL(ring.stage));
        }
    }
}
#endif

/* `descriptors` has room for two maps per work-group. */
kernel WORK_GROUP_SIZE(THREADS) void wgmma_gemm(GEMM_PARAMETERS, const Tiling tiling, global uchar *descriptors) {
    local uchar memory[STAGES * STAGE_BYTES + 2 * MAP_BYTES + 16 * STAGES] __attribute__((aligned(1024)));
    global const ushort *rows = GATHER ? image : other, *columns = GATHER ? other : image;
#if EMULATED
    local uint exchange[THREADS];
    const int warp = get_local_id(0) / 32;
    const Map maps[2] = {{tiling.rows, rows + tiling.rows.offset}, {tiling.columns, columns + tiling.columns.offset}};
#else
    local uint *exchange = 0;
    const int warp = from_first_lane(get_local_id(0) / 32);
    descriptors += get_group_id(0) * 2 * MAP_BYTES;
    const Map maps[2] = {{descriptors}, {descriptors + MAP_BYTES}};
    const uint drafts = LOCAL_ADDRESS(memory) + STAGES * STAGE_BYTES;
    if (warp == 0) publish_map(maps[0], drafts, &tiling.rows, rows, ROW_LINE_BYTES);
    if (warp == 1) publish_map(maps[1], drafts + MAP_BYTES, &tiling.columns, columns, 128);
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

    const Result to = {result, bias, addend};
    Ring ring = {0, 0};
    for (int index = get_group_id(0); index < tiling.tile_count; index += get_num_groups(0)) {
        const Tile tile = locate_tile(&geometry, &tiling, index);
        float sums[SUMS];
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
        store_tile(&geometry, &tiling, &tile, to, sums, warp / 4, exchange);
    }
}
