/* result[part][channel] = the sum of a share of dy[outer][channel][inner]. See channel_sum.py.
 *
 * SOURCE, RESULT   element types
 * CHANNELS_LAST    1 if inner is 1: then a vector holds neighbouring channels, and not terms
 * WIDTH            cells in a vector
 * GROUP            work-items in a group, 2^column_bits wide. With 1, vectors may be short
 */

#include "common/walk.cl"

#define BLOCK_TERMS 64

typedef STORAGE(SOURCE) source_t;
typedef ACCUMULATOR(SOURCE) sum_t;
typedef VECTOR(ACCUMULATOR(SOURCE), WIDTH) sums_t;
typedef union { sums_t whole; sum_t lane[WIDTH]; } Lanes;

typedef struct {
    long outer_stride, term_count, part_terms;
    Divisor vectors;      /* along inner */
    Divisor column_tiles;
    int channels, inner, column_bits;
} Job;

INLINE sums_t load_lanes(global const source_t *cells, int count) {
    Lanes lanes;
#if GROUP > 1
    PACKET(SOURCE, WIDTH) packet;
    packet.whole = PACKET_AT(SOURCE, WIDTH, cells);
    UNROLL for (int i = 0; i < WIDTH; i++) lanes.lane[i] = DECODE(SOURCE, &packet.lane[i]);
#else
    if (count >= WIDTH) return LOAD_VECTOR(SOURCE, WIDTH, cells);
    UNROLL for (int i = 0; i < WIDTH; i++) lanes.lane[i] = i < count ? LOAD(SOURCE, cells + i) : 0;
#endif
    return lanes.whole;
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void channel_sum(global const source_t *restrict source, global STORAGE(RESULT) *restrict result,
                 const Job job) {
    const int item = get_local_id(0), columns = 1 << job.column_bits;
    const int row = item >> job.column_bits, rows = GROUP >> job.column_bits;
    int part = get_group_id(0);
    const int column = take_digit(&part, job.column_tiles) * columns + (item & (columns - 1));
    const int channel = column * (CHANNELS_LAST ? WIDTH : 1);
    const index_t end =
        channel < job.channels ? min((part + 1) * job.part_terms, job.term_count) : 0;
    source += (long)channel * job.inner;

    /* Blocks are added with Kahan's correction, so the error does not grow with their number. */
    sums_t total = 0, excess = 0;
    for (index_t first = part * job.part_terms + row; first < end; first += BLOCK_TERMS * rows) {
        const index_t stop = min(first + BLOCK_TERMS * rows, end);
        sums_t block = -excess;
#if GROUP > 1
        #pragma unroll 4
#endif
        for (index_t term = first; term < stop; term += rows) {
            index_t outer = term;
            const int cell = CHANNELS_LAST ? 0 : next_digit(&outer, job.vectors) * WIDTH;
            const int left = CHANNELS_LAST ? job.channels - channel : job.inner - cell;
            block += load_lanes(source + outer * job.outer_stride + cell, left);
        }
        const sums_t next = total + block;
        excess = isfinite(next) ? (next - total) - block : 0;
        total = next;
    }

    Lanes sums = {total};
#if CHANNELS_LAST
#define KEPT WIDTH
#else
#define KEPT 1
    UNROLL for (int i = 1; i < WIDTH; i++) sums.lane[0] += sums.lane[i];
#endif
#if GROUP > 1
    local sum_t shares[KEPT][GROUP];
    UNROLL for (int i = 0; i < KEPT; i++) shares[i][item] = sums.lane[i];
    for (int half_way = GROUP / 2; half_way >= columns; half_way /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < half_way)
            UNROLL for (int i = 0; i < KEPT; i++) shares[i][item] += shares[i][item + half_way];
    }
    UNROLL for (int i = 0; i < KEPT; i++) sums.lane[i] = shares[i][item];
#endif
    UNROLL for (int i = 0; i < KEPT; i++)
        if (row == 0 && channel + i < job.channels)
            STORE(RESULT, result + (long)part * job.channels + channel + i, sums.lane[i]);
}
