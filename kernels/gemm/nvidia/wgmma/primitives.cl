/* The PTX that gemm.cl needs beside tensor_map.cl, and slow twins for other devices (EMULATED).
 *
 * An operand is made of blocks of 64 lines, as the copy engine leaves them. A line runs along the depth,
 * or if a 16-bit operand is transposed along the rows or columns. In a warp-group's 64 x WIDTH
 * product, lane l of warp w has sums[4 j + 2 h + e] for row 16 w + 8 h + l / 4 and column
 * 8 j + 2 (l % 4) + e.
 */

#include "gemm/nvidia/wgmma/box_copy.cl"
#include "gemm/nvidia/ring.cl"

#define ROW_LINE_BYTES (32 * SLICES)
#define COLUMN_LINE_BYTES (COLUMNS_TRANSPOSED ? 128 : ROW_LINE_BYTES)
#define LINE_CELLS (128 / CELL_BYTES)
#define SLICE_CELLS (32 / CELL_BYTES)

#if EMULATED

INLINE sum_t operand_cell(local const uchar *memory, uint start, int line_bytes, bool transposed, int outer, int depth) {
    const uint offset = transposed ? outer / 64 * BLOCK_BYTES + depth * 128 + outer % 64 * 2 : outer * line_bytes + depth * CELL_BYTES;
    const input_t cell = *(local const input_t *)(memory + swizzle(start + offset, line_bytes));
    return CELL_BYTES == 4 ? cell : widen(cell);
}

INLINE void multiply_slice(sum_t *sums, local const uchar *memory, uint rows, uint columns, int slice) {
    const int lane = get_local_id(0) % 32, warp = get_local_id(0) / 32 % 4;
    for (int i = 0; i < WIDTH / 2; i++) {
        const int row = 16 * warp + i / 2 % 2 * 8 + lane / 4, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
        for (int depth = SLICE_CELLS * slice; depth < SLICE_CELLS * (slice + 1); depth++) {
            sums[i] += operand_cell(memory, rows, ROW_LINE_BYTES, ROWS_TRANSPOSED, row, depth) *
                       operand_cell(memory, columns, COLUMN_LINE_BYTES, COLUMNS_TRANSPOSED, column, depth);
        }
    }
}

#else

#if INPUT_IS_FLOAT
#define MULTIPLY_FORM "k8.f32.tf32.tf32"
#define OPTIONS ", 1, 1"
#elif INPUT_IS_BYTE
#define MULTIPLY_FORM "k32.s32.s8.s8"
#define OPTIONS ""
#else
#define MULTIPLY_FORM "k16.f32." PTX_INPUT "." PTX_INPUT
#define OPTIONS ", 1, 1, " TEXT(ROWS_TRANSPOSED) ", " TEXT(COLUMNS_TRANSPOSED)
#endif

/* Starts adding the products of one slice of the depth. */
INLINE void multiply_slice(sum_t *sums, local const uchar *memory, uint rows, uint columns, int slice) {
    asm volatile(DEFERRED("wgmma.mma_async.sync.aligned.m64n" TEXT(WIDTH) MULTIPLY_FORM
                          " {" SUM_REGISTERS "}, " OPERAND_REGISTERS ", 1" OPTIONS ";")
                 : SUM_OPERANDS(sums)
                 : "l"(operand_descriptor(LOCAL_ADDRESS(memory) + rows, ROW_LINE_BYTES, ROWS_TRANSPOSED, slice)),
                   "l"(operand_descriptor(LOCAL_ADDRESS(memory) + columns, COLUMN_LINE_BYTES, COLUMNS_TRANSPOSED, slice)));
}

#endif
