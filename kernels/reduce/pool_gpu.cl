/* pool.cl for GPUs. A work-item takes one packet of WIDTH cells along `inner`.
 *
 * GROUP    work-items in a group
 * SHARED   1 if 2^sharer_bits work-items share each window, as few large windows need
 */

#include "reduce/pool.cl"

#define EACH_LANE UNROLL for (int i = 0; i < WIDTH; i++)

INLINE void take_packet(value_t *values, global const cell_t *p) {
    PACKET(TYPE, WIDTH) packet;
    packet.whole = PACKET_AT(TYPE, WIDTH, p);
    EACH_LANE {
        const value_t value = DECODE(TYPE, &packet.lane[i]);
        values[i] = COMBINE(values[i], value);
    }
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void pool(global const cell_t *restrict source, global cell_t *restrict result, const Job job) {
    const int item = get_local_id(0);
    const int sharers = SHARED ? 1 << job.sharer_bits : 1, packets = GROUP / sharers;
    /* Neighbouring work-items must read neighbouring cells. */
    const int sharer_step = job.inner == 1 ? 1 : packets;
    const int sharer = item / sharer_step % sharers;
    const int place = job.inner == 1 ? item / sharers : item % packets;
    const index_t index = (index_t)get_group_id(0) * packets + place;
    const bool live = index < job.count;

    index_t outer = index;
    const int across = next_digit(&outer, job.across);
    const Span columns = span_of(job.axis[2], next_digit(&outer, job.columns));
    const Span rows = span_of(job.axis[1], next_digit(&outer, job.rows));
    const Span planes = span_of(job.axis[0], next_digit(&outer, job.planes));
    const long corner =
        cell_at(&job, outer, planes.first, rows.first, columns.first) + across * WIDTH;

    value_t total[WIDTH];
    EACH_LANE total[i] = START;
#if SHARED
    const int taps = live ? planes.count * rows.count * columns.count : 0;
    for (int block = 0; block < taps; block += BLOCK * sharers) {
        value_t part[WIDTH];
        EACH_LANE part[i] = START;
        const int stop = min(block + BLOCK * sharers, taps);
        for (int tap = block + sharer; tap < stop; tap += sharers) {
            const int line = tap / columns.count, column = tap % columns.count;
            const long cell = cell_at(&job, 0, line / rows.count, line % rows.count, column);
            take_packet(part, source + corner + cell);
        }
        EACH_LANE total[i] = COMBINE(total[i], part[i]);
    }
    local value_t shares[WIDTH][GROUP];
    for (int apart = sharers / 2; apart > 0; apart /= 2) {
        /* Each round writes cells that no other round touches, so one barrier is enough. */
        if (sharer >= apart && sharer < 2 * apart) EACH_LANE shares[i][item] = total[i];
        barrier(CLK_LOCAL_MEM_FENCE);
        if (sharer < apart) EACH_LANE {
            const value_t value = shares[i][item + apart * sharer_step];
            total[i] = COMBINE(total[i], value);
        }
    }
#else
    for (int plane = 0; live && plane < planes.count; plane++) {
        for (int row = 0; row < rows.count; row++) {
            global const cell_t *line = source + corner + cell_at(&job, 0, plane, row, 0);
            #pragma unroll 3
            for (int column = 0; column < columns.count; column++)
                take_packet(total, line + (long)column * job.inner);
        }
    }
#endif
    if (!live || sharer > 0) return;

    PACKET(TYPE, WIDTH) packet;
    EACH_LANE {
        FINISH(value_t, total[i], &job)
        ENCODE(TYPE, &packet.lane[i], total[i]);
    }
    PACKET_AT(TYPE, WIDTH, result + (long)index * WIDTH) = packet.whole;
}
