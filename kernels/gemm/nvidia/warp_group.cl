/* What every user of Hopper's wgmma needs, with twins for other devices (EMULATED).
 *
 * WIDTH                               columns in one instruction
 * SUM_REGISTERS, SUM_OPERANDS(sums)   its WIDTH / 2 sums as `asm` text and operands
 * OPERAND_REGISTERS                   the text of the operands that follow them
 */

#include "gemm/nvidia/half_pairs.cl"

#define BLOCK_BYTES 8192

/* Operands lie in lines of 64 or 128 bytes, whose 16-byte chunks are permuted by their address. */
INLINE uint swizzle(uint address, int line_bytes) { return address ^ (address >> 3 & (line_bytes - 16)); }

#if EMULATED

INLINE void begin_multiplies(void) {}
INLINE void commit_multiplies(void) {}
#define AWAIT_MULTIPLIES(groups_left)
INLINE void pin_sums(sum_t *sums) {}
INLINE void publish_local_writes(void) {}
INLINE void meet_warp(void) { barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE); }
INLINE uint from_first_lane(uint value) { return value; }

#define EACH_QUAD_SLOT(i) for (int i = 0; i < 4; i++)
INLINE void store_quad_slot(global ushort *cells, bool exists, const uint *pairs, int i) {
    if (exists) vstore2(as_ushort2(pairs[i]), get_local_id(0) % 4, cells);
}
INLINE uint4 trade_in_quad(uint4 pairs) { return pairs; }
INLINE uint4 load_quad_slots(global const ushort *cells, int count) {
    uint pairs[4];
    for (int i = 0; i < 4; i++) pairs[i] = 8 * i < count ? as_uint(vload2(get_local_id(0) % 4, cells + 8 * i)) : 0;
    return vload4(0, pairs);
}

#else

/* Hidden from the first compile, whose target lacks the instruction. See scheduler/device/ptx.py. */
#define DEFERRED(text) "//DEFERRED " text
#define TEXT_(value) #value
#define TEXT(value) TEXT_(value)

/* Swizzled lines without gaps, and a block every BLOCK_BYTES. A slice is 32 bytes
 * of each line, or 16 whole lines if the operand is transposed. */
INLINE ulong operand_descriptor(uint address, int line_bytes, bool transposed, int slice) {
    const uint low = (address >> 4) + slice * (transposed ? 128 : 2) + ((transposed ? BLOCK_BYTES >> 4 : 1) << 16);
    return upsample((line_bytes == 128 ? 1u : 2u) << 30 | 8 * line_bytes >> 4, low);
}

INLINE void begin_multiplies(void) { asm volatile(DEFERRED("wgmma.fence.sync.aligned;") ::: "memory"); }
INLINE void commit_multiplies(void) { asm volatile(DEFERRED("wgmma.commit_group.sync.aligned;") ::: "memory"); }
#define AWAIT_MULTIPLIES(groups_left) \
    asm volatile(DEFERRED("wgmma.wait_group.sync.aligned " TEXT(groups_left) ";") ::: "memory")

/* Keeps the compiler from moving uses of the sums across a fence or a wait. */
INLINE void pin_sums(sum_t *sums) { asm volatile("" : SUM_OPERANDS(sums) :: "memory"); }

/* Makes this work-item's writes visible to the tensor cores and the copy engine. */
INLINE void publish_local_writes(void) { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/* A barrier for some whole warps. Number 0 is the work-group's. */
INLINE void meet(uint number, uint items) { asm volatile("bar.sync %0, %1;" :: "r"(number), "r"(items) : "memory"); }

INLINE void meet_warp(void) { asm volatile("bar.warp.sync -1;" ::: "memory"); }

/* Tells the compiler that the whole warp has this value, so it can stay in a uniform register. */
INLINE uint from_first_lane(uint value) {
    asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(value));
    return value;
}

INLINE uint swap_lanes(uint value, int lane_bit) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(lane_bit));
    return value;
}

/* Transposes the words of four neighbouring lanes. */
INLINE uint4 trade_in_quad(uint4 v) {
    const bool odd = get_local_id(0) & 1, upper = get_local_id(0) & 2;
    const uint a = swap_lanes(odd ? v.x : v.y, 1), b = swap_lanes(odd ? v.z : v.w, 1);
    v = odd ? (uint4)(a, v.y, b, v.w) : (uint4)(v.x, a, v.z, b);
    const uint c = swap_lanes(upper ? v.x : v.z, 2), d = swap_lanes(upper ? v.y : v.w, 2);
    return upper ? (uint4)(c, d, v.z, v.w) : (uint4)(v.x, v.y, c, d);
}

/* Four lanes each hold one pair of four slots of eight 16-bit cells. They trade them until each has
 * a whole slot, number i, and store that at `cells`. */
#define EACH_QUAD_SLOT(i) for (int i = get_local_id(0) % 4, once = 1; once; once = 0)
INLINE void store_quad_slot(global ushort *cells, bool exists, const uint *pairs, int i) {
    const uint4 slot = trade_in_quad((uint4)(pairs[0], pairs[1], pairs[2], pairs[3]));
    if (exists) *(global uint4 *)cells = slot;
}

/* The reverse, of the first `count` cells, in two steps so that many loads can be in flight. */
INLINE uint4 load_quad_slots(global const ushort *cells, int count) {
    const int first = get_local_id(0) % 4 * 8;
    uint x = 0, y = 0, z = 0, w = 0;
    asm("{ .reg .pred p; setp.lt.s32 p, %5, %6; @p ld.global.v4.u32 {%0, %1, %2, %3}, [%4]; }"
        : "+r"(x), "+r"(y), "+r"(z), "+r"(w) : "l"(cells + first), "r"(first), "r"(count));
    return (uint4)(x, y, z, w);
}

#endif
