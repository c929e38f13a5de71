/* strided_sum.cl for GPUs. A work-item takes WIDTH neighbours along the walk's second dimension,
 * which `job.lanes` describes cell by cell, and moves them as one packet where the strides allow.
 *
 * GROUP    work-items in a group
 * WIDTH    cells per work-item
 * SHARED   1 if the group is 2^column_bits columns wide and each row sums a share of the parts
 */

#include "move/strided_sum.cl"

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void strided_sum(STRIDED_SUM_PARAMETERS) {
    const int item = get_local_id(0);
    const int columns = SHARED ? 1 << job.column_bits : GROUP;
    const int rows = SHARED ? GROUP >> job.column_bits : 1;
    const int row = SHARED ? item >> job.column_bits : 0;
    const index_t index = (index_t)get_group_id(0) * columns + (item & (columns - 1));
    const bool live = index < job.walk.count;
    const Place at = locate(&job.walk, index, 1);
    const Dimension lanes = job.lanes;
    const int start = at.digit[1] * WIDTH;

    sum_t sum[WIDTH];
    UNROLL for (int i = 0; i < WIDTH; i++) sum[i] = 0;
    if (live && at.inside) {
        if (job.source_packets && holds(lanes, start) && holds(lanes, start + WIDTH - 1)) {
            #pragma unroll 4
            for (int part = row; part < job.parts; part += rows) {
                PACKET(SOURCE, WIDTH) packet;
                const long first = at.source + part * job.part_stride;
                packet.whole = PACKET_AT(SOURCE, WIDTH, source + first);
                UNROLL for (int i = 0; i < WIDTH; i++) {
                    const sum_t term = DECODE(SOURCE, &packet.lane[i]);
                    sum[i] = part == row ? term : sum[i] + term; /* 0 + -0 would lose the sign */
                }
            }
        } else {
            for (int part = row; part < job.parts; part += rows) {
                const long first = at.source + part * job.part_stride;
                UNROLL for (int i = 0; i < WIDTH; i++) {
                    const long cell = first + i * lanes.source;
                    const sum_t term = holds(lanes, start + i) ? LOAD(SOURCE, source + cell) : 0;
                    sum[i] = part == row ? term : sum[i] + term;
                }
            }
        }
    }

#if SHARED
    local sum_t shares[WIDTH][GROUP];
    UNROLL for (int i = 0; i < WIDTH; i++) shares[i][item] = sum[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (row == 0) {
        #pragma unroll 4
        for (int other = item + columns; other < GROUP; other += columns)
            UNROLL for (int i = 0; i < WIDTH; i++) sum[i] += shares[i][other];
    }
#endif
    if (!live || row > 0) return;

    const int count = lanes.count.value - start;
    const bool whole = job.destination_packets && count >= WIDTH;
    value_t value[WIDTH];
    UNROLL for (int i = 0; i < WIDTH; i++) value[i] = (value_t)sum[i];
    const Epilogue epilogue = EPILOGUE_ARGUMENTS;
    global const result_t *other = (job.accumulates ? destination : addend) + at.destination;
    PACKET(RESULT, WIDTH) packet = {0};
    if (epilogue.flags.has_addend && whole) packet.whole = PACKET_AT(RESULT, WIDTH, other);
    else if (epilogue.flags.has_addend)
        UNROLL for (int i = 0; i < WIDTH; i++) if (i < count) packet.lane[i] = other[i * lanes.destination];
    APPLY_EPILOGUE(&epilogue, 1, UNROLL for (int i = 0; i < WIDTH; i++) if (i < count), value[i],
                   LOAD(RESULT, bias + at.bias + i * lanes.bias), DECODE(RESULT, &packet.lane[i]),
                   at.destination + i * lanes.destination, 0, 1);
    UNROLL for (int i = 0; i < WIDTH; i++) ENCODE(RESULT, &packet.lane[i], value[i]);
    if (whole) {
        PACKET_AT(RESULT, WIDTH, destination + at.destination) = packet.whole;
    } else {
        UNROLL for (int i = 0; i < WIDTH; i++)
            if (i < count) destination[at.destination + i * lanes.destination] = packet.lane[i];
    }
}
