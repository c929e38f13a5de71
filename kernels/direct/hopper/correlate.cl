/* The depthwise weight gradient as the diagonals of products.
 *
 * A warp takes eight channels. A product sums over 16 positions: its rows are the channels of the
 * source under two neighbouring taps, and its columns those of the grid. Only the sums that pair a
 * channel with itself are kept, so a NaN stays in its channel.
 */

#include "direct/hopper/ring.cl"

#define SPAN SPAN_OF(PIXELS, 0)
#define SLOT (DOWN * ROW_OF(SPAN) + ROW_OF(PIXELS))
#define TAP_PAIRS ((TAPS + 1) / 2)
#define OWN_CHANNEL (ITEM % 32 / 4)

/* Four blocks of eight pixels. Each `lane` names one pixel's `octet`. */
#if EMULATED

typedef struct {
    float cell[32];
} Blocks;
#define NO_BLOCKS (Blocks){{0}}

#define LOAD_BLOCKS(blocks, octet) \
    EACH(lane, 32) (blocks).cell[lane] = widened(((local const uint *)(octet))[OWN_CHANNEL / 2], OWN_CHANNEL % 2);

INLINE void add_diagonals(float sums[4], const Blocks *cells, const Blocks *factors, int high) {
    EACH(tap, 2) EACH(i, 16)
        sums[2 * tap + OWN_CHANNEL % 2] += cells->cell[i / 8 * 16 + tap * 8 + i % 8] * factors->cell[16 * high + i];
}

#else

typedef uint4 Blocks;
#define NO_BLOCKS 0

#define LOAD_BLOCKS(blocks, octet) \
    { \
        const uint lane = ITEM % 32; \
        uint x, y, z, w; \
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];" \
                     : "=r"(x), "=r"(y), "=r"(z), "=r"(w) : "r"(LOCAL_ADDRESS(octet))); \
        blocks = (uint4)(x, y, z, w); \
    }

INLINE void add_diagonals(float sums[4], const Blocks *cells, const Blocks *factors, int high) {
    multiply(sums, *cells, high ? factors->hi : factors->lo);
}

#endif

/* The turn's cells meet the last AGES rows of the grid. */
INLINE void add_turn(float sums[TAPS][TAP_PAIRS][4], Blocks factors[AGES][PIXELS / 32], local const uint4 *slot,
                     bool is_padding) {
    EACH(part, PIXELS / 32) {
        EACH(i, AGES - 1) factors[AGES - 1 - i][part] = factors[AGES - 2 - i][part];
        LOAD_BLOCKS(factors[0][part], slot + DOWN * ROW_OF(SPAN) + PLACE(lane, ITEM / 32, 1) + 32 * part * OCTETS)
    }
    if (is_padding) return;
    EACH(fresh, DOWN) EACH(run, PIXELS / 16) EACH(pair, TAP_PAIRS) {
#define PIXEL ((lane / 16 * 8 + lane % 8) * DOWN + 2 * pair + (2 * pair + 1 < TAPS ? lane / 8 % 2 : 0))
        Blocks cells;
        LOAD_BLOCKS(cells, slot + fresh * ROW_OF(SPAN) + PLACE(PIXEL, ITEM / 32, DOWN) + 16 * run * DOWN * OCTETS)
        EACH(age, AGES) if (age * DOWN + fresh < TAPS)
            add_diagonals(sums[age * DOWN + fresh][pair], &cells, &factors[age][run / 2], run % 2);
    }
}

GROUP_KERNEL depthwise_diagonals(global const ushort *restrict source, global const ushort *restrict grid,
                                 global result_t *restrict filter, const Job given) {
    local uint4 ring[SLOTS * SLOT];
    const Job *job = &given;
    int part = get_group_id(0);
    const int first_channel = take_digit(&part, job->blocks) * OCTETS * 8;
    float sums[TAPS][TAP_PAIRS][4];
    EACH(y, TAPS) EACH(pair, TAP_PAIRS) EACH(i, 4) sums[y][pair][i] = 0;
    ROLLED for (int step = 0; step < job->steps; step++) {
        const int first = (part * job->steps + step) * PIXELS;
        MOVED_PIXELS(cells, job->source, first * DOWN, SPAN);
        MOVED_PIXELS(positions, job->grid, first, PIXELS);
        Blocks factors[AGES][PIXELS / 32];
        EACH(age, AGES) EACH(i, PIXELS / 32) factors[age][i] = NO_BLOCKS;
        EACH_TURN(0, job->turns, COPY_SOURCE
                  COPY_ROW(slot + DOWN * ROW_OF(SPAN), grid, job->grid, positions, PIXELS, 1, next, next < job->grid.strip_rows),
                  , add_turn(sums, factors, slot, turn < job->first_turn);)
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    const int channel = first_channel + ITEM / 32 * 8 + OWN_CHANNEL;
    if (ITEM % 4 != OWN_CHANNEL / 2 || channel >= job->channels) return;
    filter += (uint)(job->filter + part * job->part_stride + channel * job->filter_channel);
    EACH(y, TAPS) EACH(x, TAPS) {
        const float even = sums[y][x / 2][x % 2 * 2], odd = sums[y][x / 2][x % 2 * 2 + 1];
        STORE(RESULT, filter + y * job->filter_row + x * job->filter_column, OWN_CHANNEL % 2 ? odd : even);
    }
}
