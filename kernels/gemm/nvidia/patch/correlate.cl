/* A CORRELATE on patches. Each team of work-groups makes one split part of the filter.
 *
 * A term is eight channels of one tap, and eight terms make a stack of 64 rows. Their slots lie
 * anywhere in the patch, so they reach the tensor cores through registers. The grid's tile has a
 * slot for each position of a block, and zeros where there is none. A worker's warp-groups take
 * the stacks in turn. Takes the parameters of patch.cl, and:
 *
 * STACKS   for one warp-group
 */

#include "gemm/nvidia/patch/patch.cl"

typedef struct {
    int slot, filter_offset, channels, grid_slot;
} Term;

/* Adds the products of one stack and one block of positions. `shifts` are the slots of the warp's two terms. */
INLINE void multiply_block(float *sums, local const uint4 *memory, const Job *job, uint image, uint2 shifts, uint grid) {
    const uint lane = get_local_id(0) % 32;
#if EMULATED
    const Operand columns = {grid + (8 << 16), job->grid.plane_slots};
    for (int i = 0; i < SUMS; i++) for (int depth = 0; depth < 64; depth++) {
        sums[i] += slot_cell(memory, image + (i & 2 ? shifts.y : shifts.x) + depth / 8 * job->run_slots + depth % 8, lane / 4) *
                   operand_cell(memory, columns, true, SUM_COLUMN(i), depth);
    }
#else
    /* Each lane names one slot of four 8 x 8 blocks: the two terms at one run, then at the next. */
    const uint first = image + (lane & 8 ? shifts.y : shifts.x) + lane / 16 * job->run_slots + lane % 8;
    uint x[4], y[4], z[4], w[4];
    UNROLL for (int i = 0; i < 4; i++) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x[i]), "=r"(y[i]), "=r"(z[i]), "=r"(w[i])
                     : "r"(LOCAL_ADDRESS(memory + first + 2 * i * job->run_slots)) : "memory");
    }
    pin_sums(sums);
    begin_multiplies();
    UNROLL for (int i = 0; i < 4; i++) {
        const Operand columns = {grid + 16 * i + (8 << 16), job->grid.plane_slots};
        asm volatile(MULTIPLY("1") : SUM_OPERANDS(sums)
                     : "r"(x[i]), "r"(y[i]), "r"(z[i]), "r"(w[i]), "l"(descriptor_of(memory, columns)));
    }
    commit_multiplies();
    AWAIT_MULTIPLIES(0);
    pin_sums(sums);
#endif
}

kernel void patch_correlate(
    global const input_t *restrict image, global const input_t *restrict grid, global result_t *restrict result,
    global const uint4 *restrict tables, const Job job) {
    local uint4 memory[LOCAL_SLOTS] __attribute__((aligned(128)));
    const Role role = find_role(&job);
#define LOAD_TILE(index, stage) \
    if ((index) < job.tile_count) { \
        const Tile tile = locate_tile(&job, index); \
        load_window(memory, stage_slot(&job, role, stage), image, &job, &job.image, role, tile, 0, IMAGE_LANES); \
        load_window(memory, stage_slot(&job, role, stage), grid, &job, &job.grid, role, tile, role.first_column, OTHER_LANES); \
    }

    /* `passes` stacks make a tile of rows. */
    const int warp_groups = job.worker_items.value / 128, warp_group = from_first_lane(role.item / 128);
    const int first_stack = role.row_tile * job.passes + warp_group;
    const int end_stack = min((role.row_tile + 1) * job.passes, job.terms.value / 8);
#define EACH_STACK UNROLL for (int s = 0; s < STACKS; s++) if (first_stack + s * warp_groups < end_stack)
#define TERM(h) ((local const Term *)(memory + job.term_table))[8 * (first_stack + s * warp_groups) + role.item / 32 % 4 * 2 + (h)]

    float sums[STACKS][SUMS];
    UNROLL for (int i = 0; i < STACKS * SUMS; i++) sums[i / SUMS][i % SUMS] = 0;
    prepare_memory(memory, tables, &job, role);
    LOAD_TILE(tile_of(&job, role, role.team), 0)
    int stage = 0;
    EACH_TURN(&job, role) {
        const int index = tile_of(&job, role, turn), next = index + job.teams * job.workers;
        finish_loads();
        MEET_WORKER(&job, role);
        if (job.stages > 1) LOAD_TILE(next, stage ^ 1)
        if (index < job.tile_count) EACH_STACK {
            const uint start = stage_slot(&job, role, stage);
            const uint2 shifts = (uint2)(TERM(0).slot, TERM(1).slot);
            const uint planes = start + job.grid.first_slot + TERM(0).grid_slot;
            _Pragma("unroll 1") for (int block = 0; block < job.blocks; block++) {
                const uint first = ((local const uint *)(memory + job.block_table))[block];
                multiply_block(sums[s], memory, &job, start + first, shifts, planes + 64 * block);
            }
        }
        if (EMULATED || job.stages == 1) MEET_WORKER(&job, role);
        if (job.stages == 1) LOAD_TILE(next, 0)
        stage ^= job.stages - 1;
    }

    /* The first worker adds the others' sums in their order. */
    const int items = job.worker_items.value;
    local float *others = (local float *)(memory + job.table_slots) + role.item;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (role.worker) EACH_STACK UNROLL for (int i = 0; i < SUMS; i++) others[(((role.worker - 1) * STACKS + s) * SUMS + i) * items] = sums[s][i];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (role.worker) return;
    result += job.filter_offset + role.set * job.filter_set_stride + role.team * job.split_stride;
    EACH_STACK {
        _Pragma("unroll 1") for (int other = 0; other < job.workers - 1; other++)
            UNROLL for (int i = 0; i < SUMS; i++) sums[s][i] += others[((other * STACKS + s) * SUMS + i) * items];
        const Term terms[2] = {TERM(0), TERM(1)};
        UNROLL for (int i = 0; i < SUMS; i++) {
            const int channel = role.item % 32 / 4, feature = role.first_column + SUM_COLUMN(i);
            if (channel >= terms[i / 2 % 2].channels || feature >= job.features) continue;
            const int offset = terms[i / 2 % 2].filter_offset + channel * job.filter_channel_stride + feature * job.filter_feature_stride;
            STORE(RESULT, result + offset, sums[s][i]);
        }
    }
}
