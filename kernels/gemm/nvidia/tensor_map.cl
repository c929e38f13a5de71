/* Hopper's copy engine (TMA), and a slow twin for other devices (EMULATED).
 *
 * A map describes a five-dimensional tensor of INPUT elements and a box to copy from it. A box
 * lands as swizzled lines of 64 or 128 bytes. Cells outside the tensor arrive as zeros, and float32
 * arrives rounded to TF32.
 */

#include "gemm/nvidia/warp_group.cl"

#define MAP_BYTES 128
#define CELL_BYTES ((int)sizeof(input_t))

typedef struct {
    long offset;     /* elements */
    ulong stride[4]; /* bytes, from the second dimension */
    uint size[5], box[5], step[5], unused;
} MapFields;

typedef struct {
    int at[5];
} Corner;

#if EMULATED

typedef struct {
    MapFields fields;
    global const input_t *start;
} Map;

INLINE void load_box(local uchar *memory, uint to, const Map *map, Corner corner, uint arrival, bool streams) {
    const MapFields *fields = &map->fields;
    const int line_bytes = CELL_BYTES * fields->box[0];
    int lines = 1;
    for (int d = 1; d < 5; d++) lines *= fields->box[d] / fields->step[d];
    for (int line = 0; line < lines; line++) {
        long offset = corner.at[0];
        bool inside = true;
        for (int d = 1, rest = line; d < 5; d++) {
            const int count = fields->box[d] / fields->step[d];
            const int at = corner.at[d] + rest % count * fields->step[d];
            rest /= count;
            inside &= (uint)at < fields->size[d];
            offset += at * (long)(fields->stride[d - 1] / CELL_BYTES);
        }
        for (int i = 0; i < fields->box[0]; i++) {
            const bool present = inside && (uint)(corner.at[0] + i) < fields->size[0];
            const uint address = swizzle(to + line_bytes * line + CELL_BYTES * i, line_bytes);
            const input_t cell = present ? map->start[offset + i] : 0;
            *(local input_t *)(memory + address) = CELL_BYTES == 4 ? round_to_tf32(cell) : cell;
        }
    }
}

#else

typedef struct {
    global uchar *descriptor;
} Map;

#define SET_FIELD(name, operands, ...) \
    asm volatile(DEFERRED("tensormap.replace.tile." name " [%0], " operands ";") :: "r"(draft), __VA_ARGS__ : "memory")
#define SET_CONSTANT(name, value) SET_FIELD(name ".shared::cta.b1024.b32", "%1", "n"(value))
#define SET_DIMENSION(d) \
    SET_FIELD("global_dim.shared::cta.b1024.b32", #d ", %1", "r"(fields->size[d])); \
    SET_FIELD("box_dim.shared::cta.b1024.b32", #d ", %1", "r"(fields->box[d])); \
    SET_FIELD("element_stride.shared::cta.b1024.b32", #d ", %1", "r"(fields->step[d]))
#define SET_STRIDE(d) SET_FIELD("global_stride.shared::cta.b1024.b64", #d ", %1", "l"(fields->stride[d]))

/* The host cannot see device addresses, so a whole warp builds the descriptor in local memory at
 * `draft` and publishes it. Zeros already mean no interleaving, and zero fill. */
INLINE void publish_map(Map map, uint draft, const MapFields *fields, global const input_t *tensor, int line_bytes) {
    const uint lane = get_local_id(0) % 32;
    asm volatile("st.shared.u32 [%0], 0; bar.warp.sync -1;" :: "r"(draft + 4 * lane) : "memory");
    if (lane == 0) {
        SET_FIELD("global_address.shared::cta.b1024.b64", "%1", "l"(tensor + fields->offset));
        SET_CONSTANT("rank", 4); /* five dimensions */
        SET_CONSTANT("elemtype", CELL_BYTES == 4 ? 11 : CELL_BYTES - 1); /* TF32, or any 8 or 16 bits */
        if (line_bytes == 128) SET_CONSTANT("swizzle_mode", 3);
        else SET_CONSTANT("swizzle_mode", 2);
        SET_DIMENSION(0); SET_DIMENSION(1); SET_DIMENSION(2); SET_DIMENSION(3); SET_DIMENSION(4);
        SET_STRIDE(0); SET_STRIDE(1); SET_STRIDE(2); SET_STRIDE(3);
    }
    asm volatile("bar.warp.sync -1; tensormap.cp_fenceproxy.global.shared::cta"
                 ".tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;"
                 :: "l"(map.descriptor), "r"(draft) : "memory");
    /* Drop what the engine remembers of an earlier descriptor at this address, and wait for that. */
    asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;"
                 " cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
                 :: "l"(map.descriptor) : "memory");
}

#define COPY_BOX(before, qualifier, after) \
    asm volatile("{ " before " cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" qualifier \
                 " [%0], [%1, {%2, %3, %4, %5, %6}], [%7]" after "; }" \
                 :: "r"(LOCAL_ADDRESS(memory) + to), "l"(map->descriptor), "r"(corner.at[0]), "r"(corner.at[1]), \
                    "r"(corner.at[2]), "r"(corner.at[3]), "r"(corner.at[4]), "r"(arrival) : "memory")

/* The box's bytes count towards the barrier at `arrival`. One that `streams` is the first to leave the cache. */
INLINE void load_box(local uchar *memory, uint to, const Map *map, Corner corner, uint arrival, bool streams) {
    if (streams) COPY_BOX(".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;", ".L2::cache_hint", ", policy");
    else COPY_BOX("", "", "");
}

#endif
