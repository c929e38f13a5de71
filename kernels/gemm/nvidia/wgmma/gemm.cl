/* The implicit GEMM on Hopper, for 16-bit, int8 and TF32 operands whose lines are contiguous.
 *
 * Work-groups stay resident and take tiles in turn. A producer keeps a ring of stages full, running
 * ahead into the next tile; warp-groups of consumers multiply and store. The producer is one
 * work-item that drives the copy engine, or a warp-group that copies by itself.
 * Takes the parameters of geometry.cl and warp_group.cl, and:
 *
 * CONSUMERS            warp-groups that multiply
 * CONSUMER_BLOCKS      blocks of 64 rows for each
 * COLUMNS              of a tile: a multiple of 64, or of 32 if they are not transposed
 * SLICES               slices of 32 bytes in a step: 4, or 2 for few channels, which take half lines
 * STAGES               steps in local memory
 * THREADS              the consumers, then the producer's warp or warp-group
 * CONSUMER_REGISTERS   if not 0, the producer's warp-group gives up registers to reach this
 * ENGINE               1 if the copy engine can read both operands
 * PRIMES               1 if the consumers copy the first steps, while the engine's maps are built
 * X_TRANSPOSED         1 if the lines of X, which is ROWS or COLUMNS, do not run along the depth
 * X_VECTOR             cells in a work-item's copy from X, which is ROW or COLUMN
 * FLAT_BOXES           1 if a box of positions is one run along the only axis
 * RESULT_VECTOR        8 or 4 if the result is contiguous and so aligned along the columns, else 1
 * BUFFERED             1 to store the result through local memory
 * MERGES               1 to add a split's parts here, in `parts`
 * OPERANDS_IN_STEP     1 if operands.cl can load the chain's tensors
 * FUSED                1 if there is an epilogue
 */

#include "gemm/nvidia/wgmma/stores.cl"
#if MERGES
#include "gemm/nvidia/wgmma/parts.cl"
#endif

#define DRAFTS (STAGES * STAGE_BYTES + BUFFER_BYTES)
#define FULL(stage) (LOCAL_ADDRESS(memory) + DRAFTS + 2 * MAP_BYTES + 8 * (stage))
#define FREE(stage) FULL(STAGES + (stage))
#define EACH_TILE(tiling) for (int index = get_group_id(0); index < (tiling)->tile_count; index += get_num_groups(0))

#if EMULATED

INLINE void await_step(const Geometry *g, const Tiling *tiling, const Tile *tile, Operands operands, int step, local uchar *memory, Ring ring) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (get_local_id(0) < 128) {
        const Blocks blocks = locate_blocks(g, tiling, tile);
        load_step(g, tiling, tile, &blocks, operands, step, memory, ring.stage * STAGE_BYTES, false, 0);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

INLINE void free_stage(local uchar *memory, uint stage) {}

#else

/* The consumers and the engine's warp meet once, before the first multiply. */
#define STARTERS (128 * CONSUMERS + 32)

INLINE void await_step(const Geometry *g, const Tiling *tiling, const Tile *tile, Operands operands, int step, local uchar *memory, Ring ring) {
    await_barrier(FULL(ring.stage), ring.lap);
    if (!ENGINE) publish_local_writes();
}

INLINE void free_stage(local uchar *memory, uint stage) {
    if (get_local_id(0) % 32 == 0) arrive(FREE(stage));
}

INLINE int primed_steps(const Geometry *g, const Tiling *tiling) {
    return PRIMES ? min(locate_tile(g, tiling, get_group_id(0)).steps, tiling->primed_steps) : 0;
}

INLINE void prime(const Geometry *g, const Tiling *tiling, Operands operands, local uchar *memory, int consumer) {
    const Tile tile = locate_tile(g, tiling, get_group_id(0));
    const Blocks blocks = locate_blocks(g, tiling, &tile);
    _Pragma("unroll 1") for (int step = consumer; step < primed_steps(g, tiling); step += CONSUMERS)
        load_step(g, tiling, &tile, &blocks, operands, step, memory, step * STAGE_BYTES, false, 0);
    commit_copies();
}

/* From `step` of the first tile on. */
INLINE void produce(const Geometry *g, const Tiling *tiling, Operands operands, local uchar *memory, int step) {
    Ring ring = {step % STAGES, step < STAGES};
    EACH_TILE(tiling) {
        const Tile tile = locate_tile(g, tiling, index);
        const Blocks blocks = locate_blocks(g, tiling, &tile);
        _Pragma("unroll 1") for (; step < tile.steps; step++, ring = advance(ring)) {
            await_barrier(FREE(ring.stage), ring.lap);
            if (ENGINE) arrive_expecting(FULL(ring.stage), tiling->step_bytes);
            load_step(g, tiling, &tile, &blocks, operands, step, memory, ring.stage * STAGE_BYTES, ENGINE, FULL(ring.stage));
            if (!ENGINE) arrive_after_copies(FULL(ring.stage));
        }
        step = 0;
    }
}

/* Takes a whole warp. If the consumers copy every step, no map is built. */
INLINE void drive_engine(const Geometry *g, const Tiling *tiling, Operands operands, local uchar *memory) {
    publish_local_writes();
    meet_warp();
    asm volatile("bar.arrive 1, %0;" :: "n"(STARTERS) : "memory");
    const int primed = primed_steps(g, tiling), lane = get_local_id(0) % 32;
    if (lane < primed) arrive(FULL(lane));
    if (PRIMES && tiling->tile_count == get_num_groups(0) && tiling->split_steps <= tiling->primed_steps) return;
    publish_maps(operands.descriptors, LOCAL_ADDRESS(memory) + DRAFTS, &tiling->rows, &tiling->columns,
                 operands.rows, operands.columns, ROW_LINE_BYTES, COLUMN_LINE_BYTES);
    if (elect_one_lane()) produce(g, tiling, operands, memory, primed);
}

#endif

INLINE void multiply_stage(sum_t *sums, local const uchar *memory, uint stage, int consumer) {
    const uint rows = stage + consumer * CONSUMER_BLOCKS * BLOCK_BYTES, columns = stage + ROW_BLOCKS * BLOCK_BYTES;
    begin_multiplies();
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
        UNROLL for (int i = 0; i < SUMS; i += WIDTH / 2)
            multiply_slice(sums + i, memory, rows + i / BLOCK_SUMS * BLOCK_BYTES, columns + i % BLOCK_SUMS * 2 * COLUMN_LINE_BYTES, slice);
    }
    commit_multiplies();
}

/* Of a tile that has steps. Were the last wait on a path that skips the loop, the assembler would
 * serialise the multiplies. */
INLINE void multiply_tile(
    const Geometry *g, const Tiling *tiling, const Tile *tile, Operands operands, sum_t *sums, local uchar *memory, Ring *ring, int consumer) {
    UNROLL for (int i = 0; i < SUMS; i += WIDTH / 2) pin_sums(sums + i);
    uint last_stage = 0;
    int step = 0;
    _Pragma("unroll 1") do {
        await_step(g, tiling, tile, operands, step, memory, *ring);
        multiply_stage(sums, memory, ring->stage * STAGE_BYTES, consumer);
        /* A stage is freed one step late, so that the tensor cores always have work queued. */
        AWAIT_MULTIPLIES(1);
        if (step) free_stage(memory, last_stage);
        last_stage = ring->stage, *ring = advance(*ring);
    } while (++step < tile->steps);
    AWAIT_MULTIPLIES(0);
    free_stage(memory, last_stage);
    UNROLL for (int i = 0; i < SUMS; i += WIDTH / 2) pin_sums(sums + i);
}

/* `descriptors` has room for two maps per work-group. */
kernel WORK_GROUP_SIZE(THREADS) void wgmma_gemm(GEMM_PARAMETERS, const Tiling tiling, global uchar *descriptors, global uint4 *parts) {
    local uchar memory[DRAFTS + 2 * MAP_BYTES + 16 * STAGES] __attribute__((aligned(1024)));
    const Operands operands = {GATHER ? image : other, GATHER ? other : image, descriptors + get_group_id(0) * 2 * MAP_BYTES};
    const int warp = from_first_lane(get_local_id(0) / 32);
#if !EMULATED
    if (warp == 4 * CONSUMERS && elect_one_lane()) {
        UNROLL for (int i = 0; i < STAGES; i++) init_barrier(FULL(i), ENGINE ? 1 : 128), init_barrier(FREE(i), 4 * CONSUMERS);
    }
    if (!ENGINE) barrier(CLK_LOCAL_MEM_FENCE);
    if (warp >= 4 * CONSUMERS) {
#if CONSUMER_REGISTERS
        GIVE_REGISTERS(PRODUCER_REGISTERS);
#endif
#if ENGINE
        if (warp == 4 * CONSUMERS) drive_engine(&geometry, &tiling, operands, memory);
#else
        produce(&geometry, &tiling, operands, memory, 0);
        commit_copies();
        AWAIT_COPIES(0);
#endif
        return;
    }
    if (PRIMES) prime(&geometry, &tiling, operands, memory, warp / 4);
#if CONSUMER_REGISTERS
    TAKE_REGISTERS(CONSUMER_REGISTERS);
#endif
#endif

    const Epilogue epilogue = EPILOGUE_ARGUMENTS;
    Ring ring = {0, 0};
    EACH_TILE(&tiling) {
        const Tile tile = locate_tile(&geometry, &tiling, index);
#if MERGES
        const Meeting meeting = locate_meeting(&geometry, &tiling, &tile, index, warp, parts);
#endif
        sum_t sums[SUMS];
        UNROLL for (int i = 0; i < SUMS; i++) sums[i] = 0;
        if (FUSED && (!MERGES || tile.split == 0)) start_from_terms(&geometry, &tiling, &tile, &epilogue, sums, warp);
#if OPERANDS_IN_STEP
        UNROLL for (int block = 0; block < CONSUMER_BLOCKS; block++) {
            const Cells at = locate_cells(&geometry, &tiling, &tile, warp, block);
            prefetch_operands(&epilogue, result_start(&geometry, &tile), &at);
        }
#endif
#if ENGINE && !EMULATED
        if (index == get_group_id(0)) {
            if (PRIMES) {
                AWAIT_COPIES(0);
                publish_local_writes();
            }
            meet(1, STARTERS);
        }
#endif
        if (tile.steps) multiply_tile(&geometry, &tiling, &tile, operands, sums, memory, &ring, warp / 4);
#if MERGES
        const Cells at = locate_cells(&geometry, &tiling, &tile, warp, 0);
        const bool is_whole = merge_parts(&geometry, &tile, meeting, sums, at.rows[0].count || at.rows[1].count, (local uint *)(memory + DRAFTS));
#else
        const bool is_whole = true;
#endif
        if (is_whole) store_tile(&geometry, &tiling, &tile, result, &epilogue, sums, memory + STAGES * STAGE_BYTES, warp);
    }
}
