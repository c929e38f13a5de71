/* The PTX that wgmma.cl needs beside tensor_map.cl, and slow twins for other devices (EMULATED).
 *
 * An operand is made of blocks of 64 lines, as load_box leaves them. A line runs along the depth,
 * or if a 16-bit operand is transposed along the rows or columns. In a warp-group's 64 x WIDTH
 * product, lane l of warp w has sums[4 j + 2 h + e] for row 16 w + 8 h + l / 4 and column
 * 8 j + 2 (l % 4) + e.
 */

#include "gemm/nvidia/tensor_map.cl"

#define ROW_LINE_BYTES (32 * SLICES)
#define LINE_CELLS (128 / CELL_BYTES)
#define SLICE_CELLS (32 / CELL_BYTES)

#if EMULATED

#define UNROLL

INLINE float operand_cell(local const uchar *memory, uint start, int line_bytes, bool transposed, int outer, int depth) {
    const uint offset = transposed ? outer / 64 * BLOCK_BYTES + depth * 128 + outer % 64 * 2 : outer * line_bytes + depth * CELL_BYTES;
    const input_t cell = *(local const input_t *)(memory + swizzle(start + offset, line_bytes));
    return CELL_BYTES == 4 ? cell : widen(cell);
}

INLINE void multiply_slice(float *sums, local const uchar *memory, uint rows, uint columns, int slice) {
    const int lane = get_local_id(0) % 32, warp = get_local_id(0) / 32 % 4;
    for (int i = 0; i < WIDTH / 2; i++) {
        const int row = 16 * warp + i / 2 % 2 * 8 + lane / 4, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
        for (int depth = SLICE_CELLS * slice; depth < SLICE_CELLS * (slice + 1); depth++) {
            sums[i] += operand_cell(memory, rows, ROW_LINE_BYTES, ROWS_TRANSPOSED, row, depth) *
                       operand_cell(memory, columns, 128, COLUMNS_TRANSPOSED, column, depth);
        }
    }
}

INLINE void store_quad(global ushort *cells, int count, uint4 pairs) {
    const uint values[4] = {pairs.x, pairs.y, pairs.z, pairs.w};
    for (int i = 0; i < 4 && 8 * i < count; i++) vstore2(as_ushort2(values[i]), get_local_id(0) % 4, cells + 8 * i);
}

#else

#define UNROLL _Pragma("unroll")

#if INPUT_IS_FLOAT
#define MULTIPLY_FORM "k8.f32.tf32.tf32"
#define TRANSPOSES ""
#else
#define MULTIPLY_FORM "k16.f32." PTX_INPUT "." PTX_INPUT
#define TRANSPOSES ", " TEXT(ROWS_TRANSPOSED) ", " TEXT(COLUMNS_TRANSPOSED)
#endif

/* Starts adding the products of one slice of the depth. */
INLINE void multiply_slice(float *sums, local const uchar *memory, uint rows, uint columns, int slice) {
    asm volatile(DEFERRED("wgmma.mma_async.sync.aligned.m64n" TEXT(WIDTH) MULTIPLY_FORM
                          " {" SUM_REGISTERS "}, " OPERAND_REGISTERS ", 1, 1, 1" TRANSPOSES ";")
                 : SUM_OPERANDS(sums)
                 : "l"(operand_descriptor(LOCAL_ADDRESS(memory) + rows, ROW_LINE_BYTES, ROWS_TRANSPOSED, slice)),
                   "l"(operand_descriptor(LOCAL_ADDRESS(memory) + columns, 128, COLUMNS_TRANSPOSED, slice)));
}

INLINE uint swap_lanes(uint value, int lane_bit) {
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(value) : "r"(lane_bit));
    return value;
}

/* Stores the first `count`, a multiple of 8, of 32 cells. Four lanes each hold one pair of every
 * eight, and trade them until each has a whole eight: 16 bytes. */
INLINE void store_quad(global ushort *cells, int count, uint4 v) {
    const uint lane = get_local_id(0) % 4;
    const bool odd = lane & 1, upper = lane & 2;
    const uint a = swap_lanes(odd ? v.x : v.y, 1), b = swap_lanes(odd ? v.z : v.w, 1);
    v = odd ? (uint4)(a, v.y, b, v.w) : (uint4)(v.x, a, v.z, b);
    const uint c = swap_lanes(upper ? v.x : v.z, 2), d = swap_lanes(upper ? v.y : v.w, 2);
    v = upper ? (uint4)(c, d, v.z, v.w) : (uint4)(v.x, v.y, c, d);
    if ((int)(8 * lane) < count) ((global uint4 *)cells)[lane] = v;
}

/* Tells the compiler that the whole warp has this value, so it can stay in a uniform register. */
INLINE uint from_first_lane(uint value) {
    asm volatile("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(value));
    return value;
}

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

/* Bounded, so that a fault fails the launch and does not hang the GPU. */
INLINE void await_barrier(uint address, uint parity) {
    asm volatile("{ .reg .pred p; .reg .u32 tries; mov.u32 tries, 0;\n"
                 "again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @p bra done;\n"
                 "add.u32 tries, tries, 1; setp.lt.u32 p, tries, 0x1000000; @p bra again; trap;\n"
                 "done: }" :: "r"(address), "r"(parity) : "memory");
}

#define GIVE_REGISTERS(left) asm volatile(DEFERRED("setmaxnreg.dec.sync.aligned.u32 " TEXT(left) ";"))
#define TAKE_REGISTERS(total) asm volatile(DEFERRED("setmaxnreg.inc.sync.aligned.u32 " TEXT(total) ";"))

#endif
