/* A warp's sums of a staged tile on tensor cores: which cells they are, and how they are stored.
 *
 * Takes the parameters of geometry.cl and staged.cl, and:
 *
 * WARP_ROWS, WARP_COLUMNS   the warp's share, in multiples of 16
 * ROW_PAIRS                 1 if a lane's two rows are neighbours, which 32-bit tiles allow;
 *                           it takes that to store pairs along the rows
 */

#include "gemm/gpu/staged.cl"
#include "gemm/nvidia/half_pairs.cl"

#define ROW_BLOCKS (WARP_ROWS / 16)
#define COLUMN_BLOCKS (WARP_COLUMNS / 8)
#define SUMS (ROW_BLOCKS * COLUMN_BLOCKS * 4)
#define BLOCK_SUMS(sums, i, j) ((sums) + ((i) * COLUMN_BLOCKS + (j)) * 4)

/* Of sum i in a block of 16 rows. */
#define ROW_STEP (ROW_PAIRS ? 1 : 8)
#define SUM_ROW(i) ((int)get_local_id(0) % 32 / 4 * (ROW_PAIRS ? 2 : 1) + (i) / 2 % 2 * ROW_STEP)
#define SUM_COLUMN(i) ((i) / 4 * 8 + (int)get_local_id(0) % 4 * 2 + (i) % 2)

/* Sums that are stored together: this far apart, or single if 0. */
#define PAIR_STEP (RESULT_VECTOR == 1 ? 0 : RESULT_ALONG_ROWS ? 2 : 1)

typedef struct {
    offset_t offset[2], stride; /* of the warp's first column in the lane's two rows */
    int columns[2];             /* that exist from there on */
} BlockCells;

#define CELL_OFFSET(at, i) ((at).offset[(i) / 2 % 2] + SUM_COLUMN(i) * (PAIR_STEP == 1 ? 1 : (at).stride))
#define CELL_EXISTS(at, i) (SUM_COLUMN(i) < (at).columns[(i) / 2 % 2])

/* An absent cell reads the first, so that no load is conditional. A pair's sums share one. */
INLINE sum_t load_addend(global const result_t *addend, BlockCells at, int i) {
    const int first = i & ~PAIR_STEP;
    addend += CELL_EXISTS(at, first) ? CELL_OFFSET(at, first) : 0;
    if (!PAIR_STEP) return LOAD(RESULT, addend);
    const sum_pair_t pair = load_aligned_pair(addend);
    return i == first ? pair.x : pair.y;
}

INLINE void store_sums(
    const Geometry *g, const Tiling *tiling, const Tile *tile, const Epilogue *epilogue,
    sum_t *sums, int warp_row, int warp_column) {
    const int first_column = tile->first_column + warp_column;
    UNROLL for (int block = 0; block < ROW_BLOCKS; block++, sums += 4 * COLUMN_BLOCKS) {
        BlockCells at;
        at.stride = RESULT_COLUMN_STRIDE(g);
        UNROLL for (int h = 0; h < 2; h++) {
            const Places row = place_row(g, tiling, &tile->phase, tile->first_row + warp_row + 16 * block + SUM_ROW(2 * h));
            at.offset[h] = row.other.offset + first_column * at.stride;
            at.columns[h] = row.present ? g->features - first_column : 0;
        }
#define EACH_SUM UNROLL for (int i = 0; i < 4 * COLUMN_BLOCKS; i++)
#if FUSED
        APPLY_EPILOGUE(epilogue, 1, EACH_SUM, sums[i],
                       LOAD(RESULT, TILE_BIAS + min(first_column + SUM_COLUMN(i), g->features - 1)),
                       load_addend(TILE_ADDEND, at, i), tile->result_start + CELL_OFFSET(at, i), 0, CELL_EXISTS(at, i));
#endif
        EACH_SUM if (!(i & PAIR_STEP) && CELL_EXISTS(at, i)) {
#if ATOMIC
            add_atomically(tile->result + CELL_OFFSET(at, i), sums[i]);
#elif PAIR_STEP
            store_pair(tile->result + CELL_OFFSET(at, i), sums[i], sums[i + PAIR_STEP]);
#else
            STORE(RESULT, tile->result + CELL_OFFSET(at, i), sums[i]);
#endif
        }
    }
}
