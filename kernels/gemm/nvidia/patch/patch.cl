/* What both kernels on patches share: where a tile lies, and how its cells reach local memory.
 *
 * Local memory is counted in slots of 16 bytes: eight channels of one cell. A plane holds those
 * channels of a whole patch, so a tap only shifts the first slot that the tensor cores read.
 * The host's tables say where each cell lies, so sizes, strides and the rank need no compile.
 * Work-groups stay resident. Each has several workers, which take tiles at their own pace.
 * Takes the parameters of warp_group.cl, and:
 *
 * LOCAL_SLOTS   of local memory
 * X_LANES       0 if X, which is IMAGE or OTHER, can be copied by slots; else how many channels
 *               to fetch for each, or RAGGED if that varies
 */

/* Past the first cache, the two slots of a sector would be fetched one by one. */
#define PACKET_CACHE "ca"

#include "gemm/nvidia/async_copy.cl"
#include "gemm/nvidia/warp_group.cl"

#define RAGGED 9
#define AXES 4 /* the batch comes first */

/* The part of a tensor that a tile reads or writes.
 *
 * Each of its cells has an entry in a table: an offset in the tensor, and a word of coordinates.
 * A coordinate has a set guard bit above it, so one subtraction compares them all. The cell's slot
 * takes the word's highest bits. */
typedef struct {
    long offset, set_stride;
    int tile_stride[AXES], first_cell[AXES], tile_cells[AXES], extent[AXES], size[AXES], shift[AXES];
    uint guards, slot_shift;
    int table, channels, channel_stride, first_slot, plane_slots;
    Divisor cells, planes;
    int unused;
} Window;

typedef struct {
    Window image, grid;
    long filter_offset, filter_set_stride, split_stride;
    int filter_feature_stride, filter_channel_stride, features;
    Divisor column_tiles, row_tiles, sets; /* which, with a team, tell the work-groups apart */
    Divisor tiles[AXES], worker_items;
    int tile_count, teams, workers, stages;
    int table_slots, filter_slots, stage_slots, zero_slot; /* the last within a stage */
    int block_table, blocks, run_slots; /* a block of rows is eight runs of eight slots, this far apart */
    int term_table, pass_table, passes, slice_table;
    Divisor terms;
    int unused;
} Job;

typedef struct {
    int first_column, row_tile, set, team, worker;
    uint item; /* of the worker */
} Role;

INLINE Role find_role(const Job *job) {
    Role role;
    int index = get_group_id(0);
    role.first_column = take_digit(&index, job->column_tiles) * WIDTH;
    role.row_tile = take_digit(&index, job->row_tiles);
    role.set = take_digit(&index, job->sets);
    role.team = index;
    role.worker = from_first_lane(divide(get_local_id(0), job->worker_items));
    role.item = get_local_id(0) - role.worker * job->worker_items.value;
    return role;
}

/* Every worker has as many turns, so that the twin's barriers can span the work-group. */
#define EACH_TURN(job, role) for (int turn = (role).team; turn < (job)->tile_count; turn += (job)->teams * (job)->workers)

INLINE int tile_of(const Job *job, Role role, int turn) { return turn + role.worker * job->teams; }

INLINE uint stage_slot(const Job *job, Role role, int stage) {
    return job->table_slots + job->filter_slots + (role.worker * job->stages + stage) * job->stage_slots;
}

typedef struct {
    int at[AXES];
} Tile;

INLINE Tile locate_tile(const Job *job, int index) {
    Tile tile;
    UNROLL for (int axis = AXES - 1; axis > 0; axis--) tile.at[axis] = take_digit(&index, job->tiles[axis]);
    tile.at[0] = index;
    return tile;
}

INLINE long window_offset(const Window *window, Role role, Tile tile) {
    long offset = window->offset + role.set * window->set_stride;
    UNROLL for (int axis = 0; axis < AXES; axis++) offset += (long)tile.at[axis] * window->tile_stride[axis];
    return offset;
}

/* The coordinates that cell `cell` of each axis has in a tile's window, or the nearest ones. */
INLINE uint coordinates_of(const Window *window, Tile tile, const int *cell) {
    uint word = 0;
    UNROLL for (int axis = 0; axis < AXES; axis++) {
        const int first = window->first_cell[axis] + tile.at[axis] * window->tile_cells[axis];
        word += min(max(cell[axis] - first, 0), window->extent[axis]) << window->shift[axis];
    }
    return word;
}

INLINE bool lies_between(const Window *window, uint coordinates, uint first, uint end) {
    return (~((coordinates - first) ^ (coordinates - end)) & window->guards) == 0;
}

#if EMULATED
INLINE uint fetch_lane(global const input_t *from, int stride, int lane, bool present) { return present ? from[lane * stride] : 0; }
#define KEEP_WHOLE(pointer)
#else
/* Given this in C, the compiler spends ten instructions on each address. */
INLINE uint fetch_lane(global const input_t *from, int stride, int lane, bool present) {
    uint bits = 0;
    asm("{ .reg .pred p; .reg .u64 a; setp.ne.u32 p, %4, 0; mad.wide.u32 a, %2, %3, %1; @p ld.global.nc.u16 %0, [a]; }"
        : "+r"(bits) : "l"(from), "r"(stride), "r"(2 * lane), "r"((uint)present));
    return bits;
}
#define KEEP_WHOLE(pointer) asm("" : "+l"(pointer))
#endif

/* A slot of the first `count` channels, and then zeros. Unless RAGGED, that is `lanes` or none. */
INLINE uint4 fetch_lanes(global const input_t *from, int stride, int count, const int lanes) {
    uint words[4] = {0};
    UNROLL for (int i = 0; i < 8; i++) if (i < lanes)
        words[i / 2] += fetch_lane(from, stride, i, count > (lanes == RAGGED ? i : 0)) << i % 2 * 16;
    return (uint4)(words[0], words[1], words[2], words[3]);
}

/* Fills a window's planes in a stage, from channel `channel` on, with zeros for what is absent. */
INLINE void load_window(
    local uint4 *memory, uint stage, global const input_t *tensor, const Job *job, const Window *window,
    Role role, Tile tile, int channel, const int lanes) {
    local const uint2 *table = (local const uint2 *)(memory + window->table);
    const int origin[AXES] = {0};
    const uint first = coordinates_of(window, tile, origin), end = coordinates_of(window, tile, window->size);
    const int cells = window->cells.value, items = job->worker_items.value, channels = window->channels - channel;
    tensor += window_offset(window, role, tile) + channel * window->channel_stride;
    memory += stage + window->first_slot;
    if (!lanes) {
        /* Neighbouring work-items take neighbouring planes, and each keeps its own. */
        int cell = role.item;
        const int plane = take_digit(&cell, window->planes), step = divide(items, window->planes);
        if (cell >= step || 8 * plane >= channels) return;
        tensor += 8 * plane, memory += plane * window->plane_slots;
        KEEP_WHOLE(tensor);
        _Pragma("unroll 1") for (; cell < cells; cell += 4 * step) {
            uint2 entries[4];
            UNROLL for (int i = 0; i < 4; i++) entries[i] = table[min(cell + i * step, cells - 1)];
            UNROLL for (int i = 0; i < 4; i++) {
                if (cell + i * step >= cells) continue;
                start_copy((local input_t *)(memory + (entries[i].y >> window->slot_shift)), tensor + entries[i].x, PACKET,
                           lies_between(window, entries[i].y, first, end));
            }
        }
        return;
    }
    const int count = cells * window->planes.value, batch = lanes <= 4 || WIDTH > 32 ? 4 : 2;
    KEEP_WHOLE(tensor);
    _Pragma("unroll 1") for (int index = role.item; index < count; index += batch * items) {
        uint4 values[4];
        uint slots[4];
        UNROLL for (int i = 0; i < 4; i++) if (i < batch) {
            int plane = min(index + i * items, count - 1);
            const uint2 entry = table[lanes <= 4 ? plane : take_digit(&plane, window->cells)];
            if (lanes <= 4) plane = 0; /* the only one */
            const int present = lies_between(window, entry.y, first, end) ? channels - 8 * plane : 0;
            values[i] = fetch_lanes(tensor + (entry.x + 8 * plane * window->channel_stride), window->channel_stride, present, lanes);
            slots[i] = (entry.y >> window->slot_shift) + plane * window->plane_slots;
        }
        UNROLL for (int i = 0; i < 4; i++) if (i < batch && index + i * items < count) memory[slots[i]] = values[i];
    }
}

/* The first thing that a work-group does. Each stage is cleared from `zero_slot` on. */
INLINE void prepare_memory(local uint4 *memory, global const uint4 *tables, const Job *job, Role role) {
    for (int i = get_local_id(0); i < job->table_slots; i += get_local_size(0))
        start_copy((local input_t *)(memory + i), (global const input_t *)(tables + i), PACKET, true);
    commit_copies();
    for (int stage = 0; stage < job->stages; stage++) {
        for (int i = job->zero_slot + role.item; i < job->stage_slots; i += job->worker_items.value)
            memory[stage_slot(job, role, stage) + i] = (uint4)(0, 0, 0, 0);
    }
    AWAIT_COPIES(0);
    barrier(CLK_LOCAL_MEM_FENCE);
}

INLINE void finish_loads(void) {
    commit_copies();
    AWAIT_COPIES(0);
    publish_local_writes();
}

/* An unswizzled operand of the tensor cores: 8 x 8 blocks of cells, which take eight slots each. */
typedef struct {
    uint start;      /* the first slot; from bit 16, the slots to the second block along the depth */
    uint outer_slots; /* between blocks along the rows or columns */
} Operand;

#if EMULATED

#define MEET_WORKER(job, role) barrier(CLK_LOCAL_MEM_FENCE)

INLINE float slot_cell(local const uint4 *memory, uint slot, int lane) {
    return widen(((local const ushort *)(memory + slot))[lane]);
}

/* A slot runs along the depth, or if the operand is transposed along the rows or columns. */
INLINE float operand_cell(local const uint4 *memory, Operand operand, bool transposed, int outer, int depth) {
    const uint block = (operand.start & 0xFFFF) + depth / 8 * (operand.start >> 16) + outer / 8 * operand.outer_slots;
    return slot_cell(memory, block + (transposed ? depth : outer) % 8, (transposed ? outer : depth) % 8);
}

#else

#define MEET_WORKER(job, role) meet(1 + (role).worker, (job)->worker_items.value)

INLINE ulong descriptor_of(local const uint4 *memory, Operand operand) {
    return upsample(operand.outer_slots, operand.start + (LOCAL_ADDRESS(memory) >> 4));
}

#define MULTIPLY(transposes) \
    DEFERRED("wgmma.mma_async.sync.aligned.m64n" TEXT(WIDTH) "k16.f32." PTX_INPUT "." PTX_INPUT \
             " {" SUM_REGISTERS "}, " OPERAND_REGISTERS ", 1, 1, 1, " transposes ";")

#endif

/* A warp-group's sums, as wgmma/primitives.cl describes them. */
#define SUMS (WIDTH / 2)
#define SUM_ROW(i) ((int)get_local_id(0) / 32 % 4 * 16 + (i) / 2 % 2 * 8 + (int)get_local_id(0) % 32 / 4)
#define SUM_COLUMN(i) ((i) / 4 * 8 + (int)get_local_id(0) % 4 * 2 + (i) % 2)
