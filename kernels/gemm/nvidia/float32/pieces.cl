/* How float32 values become operands of the tensor cores, and the kernel that packs the other operand.
 *
 * PIECES   3 to split each value into bfloat16 pieces that add up to it; 1 to round it to TF32
 *
 * A step has 32 depths, and lane q of four holds depths 8 q to 8 q + 7 of a row or a column. That is
 * WORDS registers in each piece. The tensor cores find word w of the four lanes in the 16 bytes at
 * 16 w of a column's line.
 */

#include "gemm/gpu/staged.cl"
#include "gemm/nvidia/warp_group.cl"

#define WORDS (PIECES == 1 ? 8 : 4)
#define LINE_BYTES (16 * WORDS)
#define PACKED_COLUMNS 32 /* by one work-group */

/* Lifts the last bit of the least float32 to that of the least bfloat16, so that no split loses any. */
#define PIECE_SCALE 0x1p16f
#define PRODUCT_UNSCALE 0x1p-32f

/* Removes the next piece from eight values, which were multiplied by PIECE_SCALE. */
INLINE void take_piece(float *values, uint *words) {
    UNROLL for (int i = 0; i < 4; i++) {
        words[i] = round_pair(values[2 * i], values[2 * i + 1]);
        values[2 * i] -= as_float(words[i] << 16);
        values[2 * i + 1] -= as_float(words[i] & 0xFFFF0000);
    }
}

INLINE void make_pieces(float *values, uint words[PIECES][WORDS]) {
#if PIECES == 1
    UNROLL for (int i = 0; i < 8; i++) words[0][i] = as_uint(round_to_tf32(values[i]));
#else
    UNROLL for (int i = 0; i < 8; i++) values[i] *= PIECE_SCALE;
    UNROLL for (int piece = 0; piece < PIECES; piece++) take_piece(values, words[piece]);
#endif
}

/* The other operand as [phase and group][step][piece][column][line], with zeros past its ends. */
typedef struct {
    Divisor column_blocks, steps;
    int along_depth; /* of the operand as it was given */
} Packing;

INLINE long packed_piece_bytes(const Packing *packing) {
    return (long)packing->column_blocks.value * PACKED_COLUMNS * LINE_BYTES;
}

INLINE long packed_offset(const Packing *packing, int matrix, int step, int column) {
    return ((long)matrix * packing->steps.value + step) * PIECES * packed_piece_bytes(packing) + (long)column * LINE_BYTES;
}

kernel WORK_GROUP_SIZE(4 * PACKED_COLUMNS) void pack_pieces(
    global const float *restrict other, global uchar *restrict packed, const Geometry geometry,
    const Tiling tiling, const Packing packing) {
    local float block[PACKED_COLUMNS][DEPTH + 1];
    const Geometry *g = &geometry;
    const int item = get_local_id(0);

    /* Neighbouring work-groups read neighbouring memory. */
    int index = get_group_id(0), step = 0;
    if (packing.along_depth) step = take_digit(&index, packing.steps);
    const int first_column = take_digit(&index, packing.column_blocks) * PACKED_COLUMNS;
    if (!packing.along_depth) step = take_digit(&index, packing.steps);
    const int matrix = index, group = take_digit(&index, tiling.groups);
    const Phase phase = select_phase(g, index);
    if (step * DEPTH >= depth_of(g, &phase)) return;
    other += OTHER_VIEW(g).offset + group * OTHER_VIEW(g).group + (GATHER ? phase.filter_offset : phase.grid_offset);

    float values[8];
    Places at = place_depth(g, &tiling, &phase, step * DEPTH + item % 32);
    UNROLL for (int i = 0; i < 8; i++) {
        const int across = item / 32 + 4 * i, column = first_column + (packing.along_depth ? across : item % 32);
        if (!packing.along_depth) at = place_depth(g, &tiling, &phase, step * DEPTH + across);
        values[i] = at.present && column < g->features ? other[at.other.offset + column * OTHER_COLUMN_STRIDE(g)] : 0;
    }
    UNROLL for (int i = 0; i < 8; i++) {
        const int across = item / 32 + 4 * i;
        *(packing.along_depth ? &block[across][item % 32] : &block[item % 32][across]) = values[i];
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    /* A work-item makes whole 16 bytes, so it takes a quarter of the words of all four lanes. */
    const int column = item / 4, quarter = item % 4;
    uint words[PIECES][WORDS];
    UNROLL for (int i = 0; i < 8; i++) values[i] = block[column][i / 2 * 8 + 2 * quarter + i % 2];
    make_pieces(values, words);
    packed += packed_offset(&packing, matrix, step, first_column);
    UNROLL for (int piece = 0; piece < PIECES; piece++) {
        UNROLL for (int i = 0; i < WORDS / 4; i++) {
            const uint *word = words[piece] + i, apart = WORDS / 4;
            const uint offset = swizzle(column * LINE_BYTES + 16 * (apart * quarter + i), LINE_BYTES);
            *(global uint4 *)(packed + piece * packed_piece_bytes(&packing) + offset) =
                (uint4)(word[0], word[apart], word[2 * apart], word[3 * apart]);
        }
    }
}
