/* A GATHER on patches. The work-group's part of the filter stays in local memory.
 *
 * A worker is one warp-group. It makes a pass over its patch for each group and phase. A term is
 * eight channels of one tap, and a slice is two terms. Takes the parameters of patch.cl, and:
 *
 * FILTER_TRANSPOSED   1 if the filter is copied by slots along its features
 * RESULT_VECTOR       8 if the result is contiguous and aligned along the features, else 1
 * FUSED               1 if there is an epilogue
 */

#include "gemm/nvidia/patch/patch.cl"

typedef struct {
    int first_slice, first_four, slices, result_offset, first_feature, positions[AXES], unused[3];
} Pass;

typedef struct {
    int filter_offset, channels;
} Term;

/* Odd distances let a warp's copies meet every bank. */
#define BLOCK_SLOTS (FILTER_TRANSPOSED ? 9 : 8)
#define TERM_SLOTS (WIDTH / 8 * BLOCK_SLOTS + (FILTER_TRANSPOSED ? 0 : 1))

/* Neighbouring work-items read neighbouring memory. */
INLINE void load_filter(local uint4 *memory, global const input_t *filter, const Job *job, Role role) {
    local const Term *terms = (local const Term *)(memory + job->term_table);
    const int features = job->features - role.first_column;
    filter += job->filter_offset + role.set * job->filter_set_stride + role.first_column * job->filter_feature_stride;
    _Pragma("unroll 2") for (int index = get_local_id(0); index < job->terms.value * WIDTH; index += get_local_size(0)) {
#if FILTER_TRANSPOSED
        const uint block = (uint)index % (WIDTH / 8), channel = (uint)index / (WIDTH / 8) % 8, term = (uint)index / WIDTH;
        const Term from = terms[term];
        start_copy((local input_t *)(memory + job->table_slots + term * TERM_SLOTS + block * BLOCK_SLOTS + channel),
                   filter + (from.filter_offset + channel * job->filter_channel_stride + 8 * block), PACKET,
                   channel < from.channels && 8 * block < features);
#else
        int column = index;
        const int term = take_digit(&column, job->terms);
        const Term from = terms[term];
        const int count = column < features ? from.channels : 0;
        global const input_t *first = filter + (from.filter_offset + column * job->filter_feature_stride);
        local uint4 *slot = memory + job->table_slots + term * TERM_SLOTS + column;
        if (OTHER_LANES) *slot = fetch_lanes(first, job->filter_channel_stride, count, OTHER_LANES);
        else start_copy((local input_t *)slot, first, PACKET, count);
#endif
    }
}

INLINE void multiply_slice(float *sums, local const uint4 *memory, Operand rows, Operand columns) {
#if EMULATED
    for (int i = 0; i < SUMS; i++) for (int depth = 0; depth < 16; depth++) {
        sums[i] += operand_cell(memory, rows, false, SUM_ROW(i), depth) *
                   operand_cell(memory, columns, FILTER_TRANSPOSED, SUM_COLUMN(i), depth);
    }
#else
    asm volatile(MULTIPLY("0, " TEXT(FILTER_TRANSPOSED))
                 : SUM_OPERANDS(sums) : "l"(descriptor_of(memory, rows)), "l"(descriptor_of(memory, columns)));
#endif
}

/* A pass's slices are listed in fours. The table has a spare four, so that each is read one turn early. */
INLINE void multiply_block(float *sums, local const uint4 *memory, const Job *job, local const uint4 *next, int first_slice, int slices, uint start) {
    Operand columns = {job->table_slots + 2 * TERM_SLOTS * first_slice + (TERM_SLOTS << 16), BLOCK_SLOTS};
#define MULTIPLY_SLICE(shift) { \
        const Operand rows = {start + (shift), job->run_slots}; \
        multiply_slice(sums, memory, rows, columns); \
        columns.start += 2 * TERM_SLOTS; \
    }
    uint4 shifts = *next;
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = 0;
    pin_sums(sums);
    begin_multiplies();
    _Pragma("unroll 1") for (; slices >= 4; slices -= 4) {
        const uint4 four = shifts;
        shifts = *++next;
        MULTIPLY_SLICE(four.x) MULTIPLY_SLICE(four.y) MULTIPLY_SLICE(four.z) MULTIPLY_SLICE(four.w)
    }
    _Pragma("unroll 1") for (; slices > 0; slices--, shifts = shifts.yzwx) MULTIPLY_SLICE(shifts.x)
    commit_multiplies();
    AWAIT_MULTIPLIES(0);
    pin_sums(sums);
}

/* Where a lane's two rows lie in the result, and how many of their columns exist. */
typedef struct {
    int offset[2], count[2], stride;
} Rows;

#define CELL_OFFSET(rows, i) ((rows).offset[(i) / 2 % 2] + SUM_COLUMN(i) * (RESULT_VECTOR > 1 ? 1 : (rows).stride))
#define CELL_EXISTS(rows, i) ((RESULT_VECTOR > 1 ? (i) / 4 * 8 : SUM_COLUMN(i)) < (rows).count[(i) / 2 % 2])

/* An absent cell reads the first, so that no load is conditional. A pair's sums share one. */
INLINE float load_cell(global const result_t *cells, int offset, bool exists, int i) {
    if (RESULT_VECTOR == 1) return LOAD(RESULT, cells + (exists ? offset : 0));
    const float2 pair = load_aligned_pair(cells + (exists ? offset - i % 2 : 0));
    return i % 2 ? pair.y : pair.x;
}

INLINE void store_block(global result_t *cells, const float *sums, Rows rows) {
#if RESULT_VECTOR == 1
    UNROLL for (int i = 0; i < SUMS; i++) if (CELL_EXISTS(rows, i)) STORE(RESULT, cells + CELL_OFFSET(rows, i), sums[i]);
#elif RESULT_IS_WIDE || WIDTH == 8
    UNROLL for (int i = 0; i < SUMS; i += 2) if (CELL_EXISTS(rows, i)) store_pair(cells + CELL_OFFSET(rows, i), sums[i], sums[i + 1]);
#else
    /* The slots of the first row, then those of the second, four at a time. */
    UNROLL for (int first = 0; first < WIDTH / 4; first += 4) {
        uint pairs[4];
        UNROLL for (int i = 0; i < 4; i++) {
            const float *pair = sums + (first + i) % (WIDTH / 8) * 4 + (first + i) / (WIDTH / 8) % 2 * 2;
            pairs[i] = round_pair(pair[0], pair[1]);
        }
        EACH_QUAD_SLOT(i) {
            const bool second = first + i >= WIDTH / 8;
            const int column = 8 * (first + i) - (second ? WIDTH : 0);
            store_quad_slot(cells + ((second ? rows.offset[1] : rows.offset[0]) + column),
                            column < (second ? rows.count[1] : rows.count[0]), pairs, i);
        }
    }
#endif
}

INLINE void gather_tile(
    local const uint4 *memory, uint stage, global result_t *result, const Epilogue *epilogue, const Job *job, Role role, Tile tile) {
    const Window *grid = &job->grid;
    const int columns = min(job->features - role.first_column, WIDTH);
    const long start = window_offset(grid, role, tile) + role.first_column * grid->channel_stride;
    _Pragma("unroll 1") for (int p = 0; p < job->passes; p++) {
        const Pass pass = ((local const Pass *)(memory + job->pass_table))[p];
        const int slices = from_first_lane(pass.slices), first_slice = from_first_lane(pass.first_slice);
        const uint end = coordinates_of(grid, tile, pass.positions);
        const long origin = start + pass.result_offset;
        global result_t *cells = result + origin;
        KEEP_WHOLE(cells);
        _Pragma("unroll 1") for (int block = 0; block < job->blocks; block++) {
            float sums[SUMS];
            const uint first = stage + ((local const uint *)(memory + job->block_table))[block];
            multiply_block(sums, memory, job, memory + job->slice_table + pass.first_four, first_slice, slices, first);
            Rows rows;
            rows.stride = grid->channel_stride;
            UNROLL for (int h = 0; h < 2; h++) {
                const uint2 entry = ((local const uint2 *)(memory + grid->table))[64 * block + SUM_ROW(2 * h)];
                rows.offset[h] = entry.x;
                rows.count[h] = lies_between(grid, entry.y, 0, end) ? columns : 0;
            }
#if FUSED
            global const result_t *bias = epilogue->bias + (role.set * grid->channels + pass.first_feature + role.first_column);
            /* Only a phase that has cells in this tile may touch its first one. */
            if (lies_between(grid, grid->guards, 0, end)) {
                APPLY_EPILOGUE(epilogue, 1, UNROLL for (int i = 0; i < SUMS; i++), sums[i],
                               load_cell(bias, SUM_COLUMN(i), (RESULT_VECTOR > 1 ? i / 4 * 8 : SUM_COLUMN(i)) < columns, i),
                               load_cell(epilogue->addend + origin, CELL_OFFSET(rows, i), CELL_EXISTS(rows, i), i),
                               origin + CELL_OFFSET(rows, i), 0, CELL_EXISTS(rows, i));
            }
#endif
            store_block(cells, sums, rows);
        }
    }
}

kernel void patch_gather(
    global const input_t *restrict image, global const input_t *restrict filter, global result_t *restrict result,
    EPILOGUE_PARAMETERS, global const uint4 *restrict tables, const Job job) {
    local uint4 memory[LOCAL_SLOTS] __attribute__((aligned(128)));
    const Epilogue epilogue = EPILOGUE_ARGUMENTS;
    const Role role = find_role(&job);
#define LOAD_TILE(index, stage) \
    if ((index) < job.tile_count) \
        load_window(memory, stage_slot(&job, role, stage), image, &job, &job.image, role, locate_tile(&job, index), 0, IMAGE_LANES)

    prepare_memory(memory, tables, &job, role);
    load_filter(memory, filter, &job, role);
    LOAD_TILE(tile_of(&job, role, role.team), 0);
    finish_loads();
    barrier(CLK_LOCAL_MEM_FENCE);
    int stage = 0;
    EACH_TURN(&job, role) {
        const int index = tile_of(&job, role, turn), next = index + job.teams * job.workers;
        if (job.stages > 1) LOAD_TILE(next, stage ^ 1);
        if (index < job.tile_count) gather_tile(memory, stage_slot(&job, role, stage), result, &epilogue, &job, role, locate_tile(&job, index));
        if (EMULATED || job.stages == 1) MEET_WORKER(&job, role);
        if (job.stages == 1) LOAD_TILE(next, 0);
        finish_loads();
        MEET_WORKER(&job, role);
        stage ^= job.stages - 1;
    }
}
