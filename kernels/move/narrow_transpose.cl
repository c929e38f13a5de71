/* transpose.cl for GPUs and matrices with a side that is too short, or too odd, for packets.
 *
 * One view is [long side][short side] without gaps, so a tile of it is one run of whole packets.
 * The other has a line of the long side every `pitch` cells. The walk counts tiles along the long
 * side, then whatever repeats the matrix.
 *
 * TYPE, WIDTH      an element type of the right size, and the cells in a packet of 16 bytes
 * GROUP, PACKETS   work-items in a group, and the most packets that each moves
 * FROM_RUN         1 if the source is the run, 0 if the destination is
 */

#include "common/walk.cl"

typedef STORAGE(TYPE) cell_t;
typedef VECTOR(STORAGE(TYPE), WIDTH) packet_t;

typedef struct {
    Walk walk;
    long pitch;
    Divisor short_side;
    int long_side, tile_length, unused;
} Job;

typedef struct {
    int line, first;
} Spot;

/* Eight neighbours share a line. The next eight take the next line, and so other banks. */
INLINE Spot spot_of(const Job *job, int packet) {
    int block = packet / 8;
    const int line = take_digit(&block, job->short_side);
    const Spot spot = {line, (block * 8 + packet % 8) * WIDTH};
    return spot;
}

#define EACH_PACKET UNROLL for (int i = 0, packet = get_local_id(0); i < PACKETS; i++, packet += GROUP)
#define IN_TILE(spot, j) tile[((spot).first + (j)) * job.short_side.value + (spot).line]
#define RUN_PACKET(packet) ((local packet_t *)tile)[packet]

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void narrow_transpose(global const cell_t *restrict source, global cell_t *restrict destination, const Job job) {
    local cell_t tile[GROUP * PACKETS * WIDTH] __attribute__((aligned(16)));
    const Place at = locate(&job.walk, get_group_id(0), -1);
    const int length = min(job.long_side - at.digit[0] * job.tile_length, job.tile_length);
    const int run = length * job.short_side.value;
    source += at.source;
    destination += at.destination;

    /* All loads are issued before the first is needed. */
    packet_t loaded[PACKETS];
    EACH_PACKET loaded[i] = 0;
#if FROM_RUN
    EACH_PACKET if (packet * WIDTH < run) loaded[i] = PACKET_AT(TYPE, WIDTH, source + packet * WIDTH);
    EACH_PACKET if (packet * WIDTH < run) RUN_PACKET(packet) = loaded[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH_PACKET {
        const Spot spot = spot_of(&job, packet);
        if (spot.first >= length) continue;
        PACKET(TYPE, WIDTH) gathered;
        UNROLL for (int j = 0; j < WIDTH; j++) gathered.lane[j] = IN_TILE(spot, j);
        PACKET_AT(TYPE, WIDTH, destination + spot.line * job.pitch + spot.first) = gathered.whole;
    }
#else
    EACH_PACKET {
        const Spot spot = spot_of(&job, packet);
        if (spot.first < length) loaded[i] = PACKET_AT(TYPE, WIDTH, source + spot.line * job.pitch + spot.first);
    }
    EACH_PACKET {
        const Spot spot = spot_of(&job, packet);
        const PACKET(TYPE, WIDTH) scattered = {loaded[i]};
        if (spot.first < length) UNROLL for (int j = 0; j < WIDTH; j++) IN_TILE(spot, j) = scattered.lane[j];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH_PACKET if (packet * WIDTH < run) PACKET_AT(TYPE, WIDTH, destination + packet * WIDTH) = RUN_PACKET(packet);
#endif
}
