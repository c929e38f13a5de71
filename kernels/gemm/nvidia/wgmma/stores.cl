/* How a consumer of gemm.cl applies the activation to its sums, and stores them. */

#include "gemm/nvidia/wgmma/sums.cl"
#if OPERANDS_IN_STEP
#include "gemm/nvidia/wgmma/operands.cl"
#endif

#if BUFFERED

/* The extra bytes spread eight rows over all banks. */
#define BUFFER_PITCH (2 * COLUMNS + 16)
#define BUFFER_BYTES (64 * ROW_BLOCKS * BUFFER_PITCH)

#if RESULT_VECTOR == 4
typedef uint2 packet_t;
#else
typedef ushort packet_t;
#endif

INLINE void buffer_sums(local uchar *buffer, const float *sums) {
    const uint lane = get_local_id(0) % 32;
#if EMULATED
    for (int i = 0; i < BLOCK_SUMS; i += 2)
        *(local uint *)(buffer + (lane / 4 + i % 4 * 4) * BUFFER_PITCH + i / 4 * 16 + lane % 4 * 4) = round_pair(sums[i], sums[i + 1]);
#else
    UNROLL for (int i = 0; i < BLOCK_SUMS; i += 8) {
        const float *s = sums + i;
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     :: "r"(LOCAL_ADDRESS(buffer) + lane % 16 * BUFFER_PITCH + lane / 16 * 16 + 4 * i), "r"(round_pair(s[0], s[1])),
                        "r"(round_pair(s[2], s[3])), "r"(round_pair(s[4], s[5])), "r"(round_pair(s[6], s[7])) : "memory");
    }
#endif
}

/* A warp's 16 rows pass through local memory, so that rows that are not aligned still fill sectors. */
INLINE void store_buffered(
    const Geometry *g, const Tiling *tiling, const Tile *tile, global ushort *result, const float *sums, Span columns,
    local uchar *buffer, int warp, int block) {
    const int lane = get_local_id(0) % 32, count = min(columns.count, COLUMNS);
    buffer += (warp * CONSUMER_BLOCKS + block) * 16 * BUFFER_PITCH;
    result += columns.offset;
    if (block == 0) meet_warp();
    buffer_sums(buffer, sums);
    meet_warp();
    _Pragma("unroll 4") for (int r = 0; r < 16; r++) {
        const Span row = warp_row(g, tiling, tile, warp, block, r);
        UNROLL for (int first = 0; first < COLUMNS; first += 32 * RESULT_VECTOR) {
            const int column = first + lane * RESULT_VECTOR;
            if (row.count && column < count)
                *(global packet_t *)(result + row.offset + column) = *(local const packet_t *)(buffer + r * BUFFER_PITCH + 2 * column);
        }
    }
}

#else

#define BUFFER_BYTES 0

/* Of a block's first `width` columns. */
INLINE void store_row(const Geometry *g, global result_t *result, const sum_t *sums, Span row, Span columns, int width) {
    global result_t *cells = result + (row.offset + columns.offset);
    const int quad_lane = get_local_id(0) % 4, count = row.count ? columns.count : 0;
#if RESULT_VECTOR == 1 || ATOMIC
    UNROLL for (int i = 0; i < 16; i++) {
        const int column = i / 2 * 8 + quad_lane * 2 + i % 2;
        if (4 * i >= width || column >= count) continue;
#if ATOMIC
        add_atomically(cells + column * COLUMN_STRIDE(g), sums[i / 2 * 4 + i % 2]);
#else
        STORE(RESULT, cells + column * COLUMN_STRIDE(g), sums[i / 2 * 4 + i % 2]);
#endif
    }
#elif RESULT_IS_WIDE || RESULT_VECTOR == 4
    UNROLL for (int j = 0; j < 8; j++) {
        const int column = 8 * j + (RESULT_VECTOR == 8 ? 0 : quad_lane * 2);
        if (8 * j < width && column < count) store_pair(cells + 8 * j + quad_lane * 2, sums[4 * j], sums[4 * j + 1]);
    }
#else
    UNROLL for (int first = 0; first < 64; first += 32) {
        if (first >= width) continue;
        const float *s = sums + first / 2;
        const uint pairs[4] = {round_pair(s[0], s[1]), round_pair(s[4], s[5]), round_pair(s[8], s[9]), round_pair(s[12], s[13])};
        EACH_QUAD_SLOT(i) store_quad_slot(cells + first + 8 * i, first + 8 * i < count, pairs, i);
    }
#endif
}

#endif

INLINE void store_tile(
    const Geometry *g, const Tiling *tiling, const Tile *tile, global result_t *result, const Epilogue *epilogue,
    sum_t *sums, local uchar *buffer, int warp) {
    const long start = result_start(g, tile);
    UNROLL for (int block = 0; block < CONSUMER_BLOCKS; block++, sums += BLOCK_SUMS) {
        const Cells at = locate_cells(g, tiling, tile, warp, block);
#if OPERANDS_IN_STEP
        store_with_operands(epilogue, result, start, &at, sums);
        continue;
#elif FUSED
        APPLY_ACTIVATION(epilogue, 1, EACH_SUM, sums[i],
                         start + (at.rows[i / 2 % 2].offset + at.columns[i / 32].offset + SUM_COLUMN(i) * SUM_STRIDE), 0,
                         at.rows[i / 2 % 2].count && SUM_COLUMN(i) < at.columns[i / 32].count);
#endif
#if BUFFERED
        store_buffered(g, tiling, tile, result + start, sums, at.columns[0], buffer, warp, block);
#else
        UNROLL for (int j = 0; j < 2 * COLUMN_BLOCKS; j++)
            store_row(g, result + start, sums + j / 2 * 32 + j % 2 * 2, at.rows[j % 2], at.columns[j / 2], COLUMNS - j / 2 * 64);
#endif
    }
}
