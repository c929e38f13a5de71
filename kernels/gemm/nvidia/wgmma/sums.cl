/* A consumer's sums in gemm.cl: which cells they are, and what they start from. */

#include "gemm/nvidia/wgmma/tiles.cl"

#define BLOCK_SUMS (COLUMNS / 2)
#define SUMS (CONSUMER_BLOCKS * BLOCK_SUMS)

/* This lane's two cells in each eighth of a block of columns. Absent cells repeat a present one,
 * so that no load is conditional and all can be in flight together. */
INLINE sum_pair_t load_pair(global const result_t *line, Span columns, offset_t stride, int eighth) {
    const int column = 8 * eighth + get_local_id(0) % 4 * 2;
    global const result_t *first = line + (column < columns.count ? columns.offset + column * stride : 0);
#if RESULT_VECTOR > 1
    return load_aligned_pair(first);
#else
    return (sum_pair_t)(LOAD(RESULT, first), LOAD(RESULT, column + 1 < columns.count ? first + stride : first));
#endif
}

/* Of sum i in a block of rows. The two sums of a pair, and the two rows of a bias, share a load. */
#define SUM_COLUMN(i) ((i) / 4 % 8 * 8 + (int)get_local_id(0) % 4 * 2 + (i) % 2)
#define SUM_STRIDE (RESULT_VECTOR > 1 ? 1 : COLUMN_STRIDE(g))

INLINE sum_t bias_of(const Geometry *g, const Tile *tile, global const result_t *bias, int i) {
#if RESULT_VECTOR > 1 && !RESULT_IS_WIDE && !EMULATED
    /* A predicate lets all the loads share one address, where choosing each one's would spill. */
    const int first = tile->first_column + get_local_id(0) % 4 * 2;
    uint bits = 0;
    asm("{ .reg .pred p; setp.lt.s32 p, %2, %3; @p ld.global.nc.u32 %0, [%1]; }"
        : "+r"(bits) : "l"(bias + first + i / 4 * 8), "r"(i / 4 * 8), "r"(g->features - first));
    const float2 pair = widen_pair(bits);
#else
    const int feature = tile->first_column + i / 32 * 64;
    const Span features = {feature, g->features - feature};
    const sum_pair_t pair = load_pair(bias, features, 1, i / 4 % 8);
#endif
    return i % 2 ? pair.y : pair.x;
}

INLINE sum_t addend_of(const Geometry *g, global const result_t *addend, Span row, Span columns, int i) {
    const sum_pair_t pair = load_pair(addend + (row.count ? row.offset : 0), columns, SUM_STRIDE, i / 4 % 8);
    return i % 2 ? pair.y : pair.x;
}

/* This lane's two rows in block i of its consumer, and the blocks of columns. */
typedef struct {
    Span rows[2], columns[COLUMN_BLOCKS];
} Cells;

INLINE Span warp_row(const Geometry *g, const Tiling *tiling, const Tile *tile, int warp, int i, int row) {
    return result_row(g, tiling, tile, warp / 4 * CONSUMER_BLOCKS + i, warp % 4 * 16 + row);
}

INLINE Cells locate_cells(const Geometry *g, const Tiling *tiling, const Tile *tile, int warp, int i) {
    Cells at;
    UNROLL for (int h = 0; h < 2; h++) at.rows[h] = warp_row(g, tiling, tile, warp, i, get_local_id(0) % 32 / 4 + 8 * h);
    UNROLL for (int j = 0; j < COLUMN_BLOCKS; j++) at.columns[j] = result_columns(g, tiling, tile, j);
    return at;
}

#define EACH_SUM UNROLL for (int i = 0; i < BLOCK_SUMS; i++)

#if RESULT_VECTOR == 8 && !RESULT_IS_WIDE

/* Loads of 16 bytes take a quarter of the cache's time that loads of pairs would. */
INLINE void load_addend(const Geometry *g, global const result_t *addend, const Cells *at, float *sums) {
    uint4 slots[COLUMNS / 16];
    UNROLL for (int i = 0; i < COLUMNS / 16; i++) {
        const Span row = at->rows[i % 2], columns = at->columns[0];
        const int column = i / 2 * 32;
        slots[i] = load_quad_slots(addend + (row.offset + columns.offset) + column, (row.count ? columns.count : 0) - column);
    }
    UNROLL for (int i = 0; i < COLUMNS / 16; i++) {
        const uint4 traded = trade_in_quad(slots[i]);
        const uint pairs[4] = {traded.x, traded.y, traded.z, traded.w};
        UNROLL for (int k = 0; k < 4; k++) {
            const float2 pair = widen_pair(pairs[k]);
            float *s = sums + i / 2 * 16 + 4 * k + i % 2 * 2;
            s[0] = pair.x, s[1] = pair.y;
        }
    }
}

#else

INLINE void load_addend(const Geometry *g, global const result_t *addend, const Cells *at, sum_t *sums) {
    EACH_SUM sums[i] = addend_of(g, addend, at->rows[i / 2 % 2], at->columns[i / 32], i);
}

#endif

/* The addend and the bias come first: then their loads overlap the first step's, and have the
 * sums' registers to land in. */
INLINE void start_from_terms(const Geometry *g, const Tiling *tiling, const Tile *tile, const Epilogue *epilogue, sum_t *sums, int warp) {
    UNROLL for (int block = 0; block < CONSUMER_BLOCKS; block++, sums += BLOCK_SUMS) {
        const Cells at = locate_cells(g, tiling, tile, warp, block);
        if (epilogue->flags.has_addend) load_addend(g, epilogue->addend + result_start(g, tile), &at, sums);
        if (epilogue->flags.has_bias) EACH_SUM sums[i] += bias_of(g, tile, epilogue->bias + tile->group * g->features, i);
    }
}
