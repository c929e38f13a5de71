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
INLINE void pin_sums(float *sums) {}
INLINE void publish_local_writes(void) {}

#else

/* Hidden from the first compile, whose target lacks the instruction. See scheduler/ptx.py. */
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
INLINE void pin_sums(float *sums) { asm volatile("" : SUM_OPERANDS(sums) :: "memory"); }

/* Makes this work-item's writes visible to the tensor cores and the copy engine. */
INLINE void publish_local_writes(void) { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

#endif
