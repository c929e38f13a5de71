/* The PTX that mma.cl needs, and a slow twin of each for other devices (EMULATED).
 *
 * A Fragment is a warp's 16 x 16 block of a tile. Lane l holds the sums of rows l / 4 and
 * l / 4 + 8, at columns 2 (l % 4) and the next, of a 16 x 8 product.
 */

#include "gemm/half_pairs.cl"

#if EMULATED

typedef struct {
    local const ushort *start;
    int outer_stride, depth_stride;
} Fragment;

INLINE void copy_eight(local ushort *to, global const ushort *from, bool present) {
    for (int i = 0; i < 8; i++) to[i] = present ? from[i] : 0;
}
INLINE void commit_copies(void) {}
#define AWAIT_COPIES(groups_left)

INLINE Fragment load_fragment(local const ushort *start, int pitch, bool along_depth) {
    const Fragment fragment = {start, along_depth ? pitch : 1, along_depth ? 1 : pitch};
    return fragment;
}

INLINE float fragment_cell(Fragment fragment, int outer, int depth) {
    return widen(fragment.start[outer * fragment.outer_stride + depth * fragment.depth_stride]);
}

INLINE void multiply_fragments(float *sums, Fragment rows, Fragment columns, int column_half) {
    const int lane = get_local_id(0) % 32;
    for (int i = 0; i < 4; i++) {
        const int row = lane / 4 + i / 2 * 8, column = column_half * 8 + lane % 4 * 2 + i % 2;
        for (int depth = 0; depth < 16; depth++)
            sums[i] += fragment_cell(rows, row, depth) * fragment_cell(columns, column, depth);
    }
}

#else

/* 8 x 8 quarters: x and y are the low depths, x and z the low outer indices. */
typedef uint4 Fragment;

/* With nothing to read, `from` is not touched and zeros are written. */
INLINE void copy_eight(local ushort *to, global const ushort *from, bool present) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(LOCAL_ADDRESS(to)), "l"(from), "r"(present ? 16 : 0));
}
INLINE void commit_copies(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }
#define AWAIT_COPIES(groups_left) asm volatile("cp.async.wait_group %0;" :: "n"(groups_left) : "memory")

INLINE Fragment load_fragment(local const ushort *start, int pitch, bool along_depth) {
    const uint lane = get_local_id(0) % 32;
    uint x, y, z, w;
    if (along_depth) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
                     : "r"(LOCAL_ADDRESS(start + lane % 16 * pitch + lane / 16 * 8)));
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
                     : "r"(LOCAL_ADDRESS(start + (lane % 8 + lane / 16 * 8) * pitch + (lane & 8))));
    }
    return (Fragment)(x, y, z, w);
}

INLINE void multiply_fragments(float *sums, Fragment rows, Fragment columns, int column_half) {
    const uint low = column_half ? columns.y : columns.x, high = column_half ? columns.w : columns.z;
    asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX_INPUT "." PTX_INPUT ".f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(rows.x), "r"(rows.y), "r"(rows.z), "r"(rows.w), "r"(low), "r"(high));
}

#endif
