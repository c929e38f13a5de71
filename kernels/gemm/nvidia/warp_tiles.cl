/* A warp's share of a staged tile on tensor cores: where its operands lie, and how it is stored.
 *
 * Takes the parameters of geometry.cl and staged.cl, and:
 *
 * WARP_ROWS, WARP_COLUMNS   the share, in multiples of 16
 * ROW_PAIRS                 1 if a lane's two rows are neighbours, which 32-bit tiles that run
 *                           along the rows allow; it takes that to store pairs along the rows
 */

#include "gemm/gpu/staged.cl"
#include "gemm/nvidia/mma_primitives.cl"

#define ROW_BLOCKS (WARP_ROWS / 16)
#define COLUMN_BLOCKS (WARP_COLUMNS / 8)
#define SUMS (ROW_BLOCKS * COLUMN_BLOCKS * 4)
#define BLOCK_SUMS(sums, i, j) ((sums) + ((i) * COLUMN_BLOCKS + (j)) * 4)

/* Tiles keep the orientation of memory. The extra cells spread a fragment over all banks. */
#define PITCH(X) (X##_ALONG_DEPTH ? DEPTH + PACKET : X##_OUTER + 8)
#define CELLS(X) (PITCH(X) * (X##_ALONG_DEPTH ? X##_OUTER : DEPTH))
#define CELL(X, outer, depth) (X##_ALONG_DEPTH ? (outer) * PITCH(X) + (depth) : (depth) * PITCH(X) + (outer))

INLINE void store_sums(
    const Geometry *g, const Tiling *tiling, const Tile *tile, const float *sums, int warp_row, int warp_column) {
    const int lane = get_local_id(0) % 32;
    UNROLL for (int i = 0; i < 2 * ROW_BLOCKS; i++) {
        const int row = ROW_PAIRS ? i / 2 * 16 + lane / 4 * 2 + i % 2 : 8 * i + lane / 4;
        const Places at = place_row(g, tiling, &tile->phase, tile->first_row + warp_row + row);
        UNROLL for (int j = 0; j < COLUMN_BLOCKS; j++) {
            const int column = tile->first_column + warp_column + 8 * j + lane % 4 * 2;
            if (!at.present || column >= g->features) continue;
            const float *pair = BLOCK_SUMS(sums, i / 2, j) + i % 2 * 2;
            const offset_t offset = at.other.offset + column * RESULT_COLUMN_STRIDE(g);
#if RESULT_VECTOR == 2 && RESULT_ALONG_ROWS
            UNROLL for (int e = 0; e < 2; e++) {
                const offset_t cell = offset + e * RESULT_COLUMN_STRIDE(g);
                if (i % 2 || column + e >= g->features) continue;
                store_pair(tile->result + cell, finish(g, tile, pair[e], cell, column + e),
                           finish(g, tile, pair[2 + e], cell + 1, column + e));
            }
#elif RESULT_VECTOR == 2
            store_pair(tile->result + offset, finish(g, tile, pair[0], offset, column),
                       finish(g, tile, pair[1], offset + 1, column + 1));
#else
            store_cell(g, tile, pair[0], offset, column);
            if (column + 1 < g->features) store_cell(g, tile, pair[1], offset + RESULT_COLUMN_STRIDE(g), column + 1);
#endif
        }
    }
}
