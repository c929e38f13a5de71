/* Hopper's copy engine (TMA). Other devices (EMULATED) have only box_copy.cl.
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
    uint size[5], box[5], step[5];
    uint shifts;     /* a byte for each dimension from the second: log2 of the box's lines along it */
} MapFields;

typedef struct {
    int at[5];
} Corner;

#if EMULATED

INLINE void load_box(local uchar *memory, uint to, global const uchar *descriptor, Corner corner, uint arrival, bool streams) {}

#else

/* By a mask, as a choice of address would copy both structs to private memory. */
#define OWN(field) (first->field ^ ((first->field ^ second->field) & -(long)lane))
#define SET_FIELD(name, operands, ...) \
    asm volatile(DEFERRED("tensormap.replace.tile." name " [%0], " operands ";") :: "r"(draft), __VA_ARGS__ : "memory")
#define SET_CONSTANT(name, value) SET_FIELD(name ".shared::cta.b1024.b32", "%1", "n"(value))
#define SET_DIMENSION(d) \
    SET_FIELD("global_dim.shared::cta.b1024.b32", #d ", %1", "r"((uint)OWN(size[d]))); \
    SET_FIELD("box_dim.shared::cta.b1024.b32", #d ", %1", "r"((uint)OWN(box[d]))); \
    SET_FIELD("element_stride.shared::cta.b1024.b32", #d ", %1", "r"((uint)OWN(step[d])))
#define SET_STRIDE(d) SET_FIELD("global_stride.shared::cta.b1024.b64", #d ", %1", "l"(OWN(stride[d])))

/* The host cannot see device addresses, so a whole warp builds two descriptors in local memory at
 * `drafts`, one in each of its first lanes, and publishes them. Zeros already mean no interleaving,
 * and zero fill. */
INLINE void publish_maps(
    global uchar *descriptors, uint drafts, const MapFields *first, const MapFields *second,
    global const input_t *first_tensor, global const input_t *second_tensor, int first_line_bytes, int second_line_bytes) {
    const uint lane = get_local_id(0) % 32, draft = drafts + lane * MAP_BYTES;
    asm volatile("st.shared.v2.u32 [%0], {0, 0}; bar.warp.sync -1;" :: "r"(drafts + 8 * lane) : "memory");
    if (lane < 2) {
        SET_FIELD("global_address.shared::cta.b1024.b64", "%1", "l"((lane ? second_tensor : first_tensor) + OWN(offset)));
        SET_CONSTANT("rank", 4); /* five dimensions */
        SET_CONSTANT("elemtype", CELL_BYTES == 4 ? 11 : CELL_BYTES - 1); /* TF32, or any 8 or 16 bits */
        if ((lane ? second_line_bytes : first_line_bytes) == 128) SET_CONSTANT("swizzle_mode", 3);
        else SET_CONSTANT("swizzle_mode", 2);
        SET_DIMENSION(0); SET_DIMENSION(1); SET_DIMENSION(2); SET_DIMENSION(3); SET_DIMENSION(4);
        SET_STRIDE(0); SET_STRIDE(1); SET_STRIDE(2); SET_STRIDE(3);
    }
    asm volatile("bar.warp.sync -1;" ::: "memory");
    UNROLL for (int i = 0; i < 2 * MAP_BYTES; i += MAP_BYTES) {
        asm volatile("tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned [%0], [%1], 128;"
                     :: "l"(descriptors + i), "r"(drafts + i) : "memory");
    }
    /* Drop what the engine remembers of earlier descriptors at these addresses, and wait for that. */
    UNROLL for (int i = 0; i < 2 * MAP_BYTES; i += MAP_BYTES)
        asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" :: "l"(descriptors + i) : "memory");
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

#define COPY_BOX(before, qualifier, after) \
    asm volatile("{ " before " cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes" qualifier \
                 " [%0], [%1, {%2, %3, %4, %5, %6}], [%7]" after "; }" \
                 :: "r"(LOCAL_ADDRESS(memory) + to), "l"(descriptor), "r"(corner.at[0]), "r"(corner.at[1]), \
                    "r"(corner.at[2]), "r"(corner.at[3]), "r"(corner.at[4]), "r"(arrival) : "memory")

/* The box's bytes count towards the barrier at `arrival`. One that `streams` is the first to leave the cache. */
INLINE void load_box(local uchar *memory, uint to, global const uchar *descriptor, Corner corner, uint arrival, bool streams) {
    if (streams) COPY_BOX(".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;", ".L2::cache_hint", ", policy");
    else COPY_BOX("", "", "");
}

#endif
