/* The PTX that mma.cl needs, and a slow twin of each for other devices (EMULATED).
 *
 * A Fragment is a warp's block of a tile: 16 rows or columns by SLICE depths.
 * Lane l holds the sums of rows l / 4 and l / 4 + 8, at columns 2 (l % 4) and the next,
 * of a 16 x 8 product.
 */

#include "gemm/nvidia/async_copy.cl"

#define SLICE (2 * PACKET)

#if EMULATED

typedef struct {
    local const input_t *start;
    int outer_stride, depth_stride;
    bool paired;
} Fragment;

INLINE Fragment load_fragment(local const input_t *start, int pitch, bool along_depth, bool of_columns) {
    const Fragment fragment = {start, along_depth ? pitch : 1, along_depth ? 1 : pitch, ROW_PAIRS && !of_columns};
    return fragment;
}

INLINE sum_t fragment_cell(Fragment fragment, int outer, int depth) {
    if (fragment.paired) outer = outer % 8 * 2 + outer / 8;
    const input_t cell = fragment.start[outer * fragment.outer_stride + depth * fragment.depth_stride];
#if INPUT_IS_FLOAT
    return round_to_tf32(cell);
#else
    return widen(cell);
#endif
}

INLINE void multiply_fragments(sum_t *sums, Fragment rows, Fragment columns, int column_half) {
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

#if INPUT_IS_FLOAT
#define MMA_FORM "m16n8k8.row.col.f32.tf32.tf32.f32"
#define as_operand(bits) as_uint(round_to_tf32(as_float(bits)))
#else
#if INPUT_IS_BYTE
#define MMA_FORM "m16n8k32.row.col.s32.s8.s8.s32"
#else
#define MMA_FORM "m16n8k16.row.col.f32." PTX_INPUT "." PTX_INPUT ".f32"
#endif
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

INLINE void multiply_fragments(sum_t *sums, Fragment rows, Fragment columns, int column_half) {
    const uint low = column_half ? columns.z : columns.x, high = column_half ? columns.w : columns.y;
    asm("mma.sync.aligned." MMA_FORM " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : SUM_OPERAND(sums[0]), SUM_OPERAND(sums[1]), SUM_OPERAND(sums[2]), SUM_OPERAND(sums[3])
        : "r"(rows.x), "r"(rows.y), "r"(rows.z), "r"(rows.w), "r"(low), "r"(high));
}

#endif
