/* Copies into local memory that pass no register (cp.async), and a twin for other devices (EMULATED). */

#include "gemm/nvidia/half_pairs.cl"

#define PACKET (16 / (int)sizeof(input_t)) /* elements in 16 bytes */

#if EMULATED

INLINE void start_copy(local input_t *to, global const input_t *from, int count, bool present) {
    for (int i = 0; i < count; i++) to[i] = present ? from[i] : 0;
}
INLINE void commit_copies(void) {}
#define AWAIT_COPIES(groups_left)

#else

#ifndef PACKET_CACHE
#define PACKET_CACHE "cg"
#endif
/* Copies a packet, half of one, or one float. If it is not present, `from` is left alone and zeros are written. */
#define COPY(cache, bytes) \
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async." cache ".shared.global [%0], [%1], " bytes ", p; }" \
                 :: "r"(LOCAL_ADDRESS(to)), "l"(from), "r"((uint)present))
INLINE void start_copy(local input_t *to, global const input_t *from, int count, bool present) {
    if (count == PACKET) COPY(PACKET_CACHE, "16");
    else if (count == PACKET / 2) COPY("ca", "8");
    else COPY("ca", "4");
}
INLINE void commit_copies(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }
#define AWAIT_COPIES(groups_left) asm volatile("cp.async.wait_group %0;" :: "n"(groups_left) : "memory")

#endif
