/* strided_sum_gpu.cl for a plain copy or a fill with zeros. With so little to do for a packet,
 * a work-item must have several in flight to keep the memory busy.
 *
 * GROUP, WIDTH   as there
 * PACKETS        per work-item
 */

#include "move/strided_sum.cl"

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void copy(STRIDED_SUM_PARAMETERS) {
    const Dimension lanes = job.lanes;
    const index_t first = (index_t)get_group_id(0) * (GROUP * PACKETS) + (int)get_local_id(0);
    PACKET(SOURCE, WIDTH) packet[PACKETS];
    long target[PACKETS];
    int count[PACKETS];
    UNROLL for (int p = 0; p < PACKETS; p++) {
        const Place at = locate(&job.walk, first + p * GROUP, 1);
        const int start = at.digit[1] * WIDTH;
        const bool live = first + p * GROUP < job.walk.count;
        target[p] = at.destination;
        count[p] = live ? lanes.count.value - start : 0;
        packet[p].whole = 0;
        if (!live || !at.inside || !job.parts) continue;
        if (job.source_packets && holds(lanes, start) && holds(lanes, start + WIDTH - 1)) {
            packet[p].whole = PACKET_AT(SOURCE, WIDTH, source + at.source);
        } else {
            UNROLL for (int i = 0; i < WIDTH; i++)
                if (holds(lanes, start + i))
                    packet[p].lane[i] = source[at.source + i * lanes.source];
        }
    }
    UNROLL for (int p = 0; p < PACKETS; p++) {
        if (job.destination_packets && count[p] >= WIDTH) {
            PACKET_AT(RESULT, WIDTH, destination + target[p]) = packet[p].whole;
        } else {
            UNROLL for (int i = 0; i < WIDTH; i++)
                if (i < count[p])
                    destination[target[p] + i * lanes.destination] = packet[p].lane[i];
        }
    }
}
