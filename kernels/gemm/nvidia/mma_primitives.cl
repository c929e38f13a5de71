/* The PTX that mma.cl needs, and a slow twin of each for other devices (EMULATED).
 *
 * A Fragment is a warp's block of a tile: 16 rows or columns by SLICE depths.
 * Lane l holds the sums of rows l / 4 and l / 4 + 8, at columns 2 (l % 4) and the next,
 * of a 16 x 8 product.
 */

#include "gemm/nvidia/half_pairs.cl"

#define PACKET (16 / (int)sizeof(input_t)) /* elements in 16 bytes */
#define SLICE (2 * PACKET)

#if EMULATED

typedef struct {
    local const input_t *start;
    int outer_stride, depth_stride;
    bool paired;
} Fragment;

INLINE void start_copy(local input_t *to, global const input_t *from, int count, bool present) {
    for (int i = 0; i < count; i++) to[i] = present ? from[i] : 0;
}
INLINE void commit_copies(void) {}
#define AWAIT_COPIES(groups_left)

INLINE Fragment load_fragment(local const input_t *start, int pitch, bool along_depth, bool of_columns) {
    const Fragment fragment = {start, along_depth ? pitch : 1, along_depth ? 1 : pitch, ROW_PAIRS && !of_columns};
    return fragment;
}

INLINE float fragment_cell(Fragment fragment, int outer, int depth) {
    if (fragment.paired) outer = outer % 8 * 2 + outer / 8;
    const input_t cell = fragment.start[outer * fragment.outer_stride + depth * fragment.depth_stride];
#if INPUT_IS_FLOAT
    return round_to_tf32(cell);
#else
    return widen(cell);
#endif
}

INLINE void multiply_fragments(float *sums, Fragment rows, Fragment columns, int column_half) {
    const int lane = get_local_id(0) % 32;
    for (int i = 0; i < 4; i++) {
        const int row = lane / 4 + i / 2 * 8, column = column_half * 8 + lane % 4 * 2 + i % 2;
        for (int depth = 0; depth < SLICE; depth++)
            sums[i] += fragment_cell(rows, row, depth) * fragment_cell(columns, column, depth);
    }
}

#else

/* Quarters, in the order that the instruction wants: down the rows first, or the depth of columns. */
typedef uint4 Fragment;

/* Copies a packet or one float. If it is not present, `from` is left alone and zeros are written. */
#define COPY(cache, bytes) \
    asm volatile("{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async." cache ".shared.global [%0], [%1], " bytes ", p; }" \
                 :: "r"(LOCAL_ADDRESS(to)), "l"(from), "r"((uint)present))
INLINE void start_copy(local input_t *to, global const input_t *from, int count, bool present) {
    if (count == PACKET) COPY("cg", "16");
    else COPY("ca", "4");
}
INLINE void commit_copies(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }
#define AWAIT_COPIES(groups_left) asm volatile("cp.async.wait_group %0;" :: "n"(groups_left) : "memory")

#if INPUT_IS_FLOAT
#define MMA_FORM "m16n8k8.row.col.f32.tf32.tf32.f32"
/* Tensor cores would truncate, which biases a sum. */
INLINE uint as_operand(uint bits) {
#if HAS_TF32_CONVERSION
    asm("cvt.rn.tf32.f32 %0, %0;" : "+r"(bits));
#else
    asm("cvt.rna.tf32.f32 %0, %0;" : "+r"(bits));
#endif
    return bits;
}
#else
#define MMA_FORM "m16n8k16.row.col.f32." PTX_INPUT "." PTX_INPUT ".f32"
#define as_operand(bits) (bits)
#endif

INLINE Fragment load_fragment(local const input_t *start, int pitch, bool along_depth, bool of_columns) {
    const uint lane = get_local_id(0) % 32, line = lane % 8;
    const uint high_outer = lane >> (of_columns ? 4 : 3) & 1, high_depth = lane >> (of_columns ? 3 : 4) & 1;
    uint x, y, z, w;
    if (along_depth) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
                     : "r"(LOCAL_ADDRESS(start + (line + 8 * high_outer) * pitch + PACKET * high_depth)));
    } else {
#if INPUT_IS_FLOAT
        local const uint *line = (local const uint *)start + lane % 4 * pitch;
        if (ROW_PAIRS && !of_columns) {
            const uint2 low = ((local const uint2 *)line)[lane / 4], high = ((local const uint2 *)(line + 4 * pitch))[lane / 4];
            x = low.x, y = low.y, z = high.x, w = high.y;
        } else {
            line += lane / 4;
            x = line[0], y = line[of_columns ? 4 * pitch : 8], z = line[of_columns ? 8 : 4 * pitch], w = line[4 * pitch + 8];
        }
#else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
                     : "r"(LOCAL_ADDRESS(start + (line + 8 * high_depth) * pitch + 8 * high_outer)));
#endif
    }
    return (Fragment)(as_operand(x), as_operand(y), as_operand(z), as_operand(w));
}

INLINE void multiply_fragments(float *sums, Fragment rows, Fragment columns, int column_half) {
    const uint low = column_half ? columns.z : columns.x, high = column_half ? columns.w : columns.y;
    asm("mma.sync.aligned." MMA_FORM " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(rows.x), "r"(rows.y), "r"(rows.z), "r"(rows.w), "r"(low), "r"(high));
}

#endif
