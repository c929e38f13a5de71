/* A ring of STAGES stages in local memory, which producers fill while consumers multiply. */

#include "gemm/nvidia/warp_group.cl"

/* A place in the ring. Each stage has a barrier for being full and one for being free. */
typedef struct {
    uint stage, lap;
} Ring;

INLINE Ring advance(Ring ring) {
    if (++ring.stage == STAGES) ring.stage = 0, ring.lap ^= 1;
    return ring;
}

#if EMULATED

/* Unlike the copy engine, this takes the whole work-group. */
INLINE void copy_bytes(local uchar *to, global const uchar *from, int count, uint arrival) {
    for (int i = 16 * get_local_id(0); i < count; i += 16 * get_local_size(0))
        *(local uint4 *)(to + i) = *(global const uint4 *)(from + i);
}

#else

INLINE bool elect_one_lane(void) {
    uint elected;
    asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
    return elected;
}

INLINE void init_barrier(uint address, uint arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(address), "r"(arrivals) : "memory");
}

INLINE void arrive(uint address) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" :: "r"(address) : "memory");
}

INLINE void arrive_expecting(uint address, uint bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(address), "r"(bytes) : "memory");
}

/* Arrives once this work-item's copies so far have landed. */
INLINE void arrive_after_copies(uint address) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" :: "r"(address) : "memory");
}

/* By the copy engine. The bytes count towards the barrier at `arrival`. */
INLINE void copy_bytes(local uchar *to, global const uchar *from, int count, uint arrival) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 :: "r"(LOCAL_ADDRESS(to)), "l"(from), "r"(count), "r"(arrival) : "memory");
}

/* Bounded, so that a fault fails the launch and does not hang the GPU. It stores to address
 * zero, as `trap` is a way out of the loop that makes the assembler serialise the multiplies. */
INLINE void await_barrier(uint address, uint parity) {
    asm volatile("{ .reg .pred p; .reg .u32 tries; mov.u32 tries, 0;\n"
                 "again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @p bra done;\n"
                 "add.u32 tries, tries, 1; setp.lt.u32 p, tries, 0x1000000; @p bra again; st.volatile.global.u32 [%2], tries;\n"
                 "done: }" :: "r"(address), "r"(parity), "l"(0UL) : "memory");
}

#define GIVE_REGISTERS(left) asm volatile(DEFERRED("setmaxnreg.dec.sync.aligned.u32 " TEXT(left) ";"))
#define TAKE_REGISTERS(total) asm volatile(DEFERRED("setmaxnreg.inc.sync.aligned.u32 " TEXT(total) ";"))

#endif
