/* The depthwise weight gradient. Each chunk of spots gives one part of the sum.
 *
 * A row is the taps that are summed together: all TAPS of axis 2, or else a single tap.
 *
 * LOCAL_BYTES   on a CPU, for two levels of totals of a tile's rows
 */

#include "depthwise/spots.cl"

#define ROW_TAPS (TAPS ? TAPS : 1)
#define EACH_TAP(r) UNROLL for (int r = 0; r < ROW_TAPS; r++)

typedef struct {
    int tap[3];
    bool exists;
} Row;

INLINE Row row_at(const Job *job, int index) {
    const int along = TAPS ? 1 : job->axis[2].taps, wide = job->axis[1].taps;
    const Row row = {{index / along / wide, index / along % wide, index % along},
                     index < job->taps / ROW_TAPS};
    return row;
}

INLINE input_bits fetch_grid(const Job *job, const Spot *spot, global const input_t *grid, long at) {
#if LANES_ON_ROW
    const Axis axis = job->axis[1];
    return fetch_row(grid, job->grid.size, at - spot->position[1] * axis.grid, axis.grid, GRID_STEP,
                     spot->position[1], 1, axis.positions);
#else
    return fetch_input(grid + at, GRID_LANE, WIDTH);
#endif
}

INLINE void add_spot(const Job *job, const Spot *spot, Row taps, int channel, int multiple,
                     global const input_t *source, global const input_t *grid, lanes_t *sums) {
    const Axis deep = job->axis[0], along = job->axis[2];
    const uint depth = source_cell(deep, spot->position[0], taps.tap[0]);
    const uint across = source_cell(job->axis[1], spot->position[1], taps.tap[1]);
    if (depth >= deep.size || !reaches_source(job, across)) return;
    const long row = spot->source + channel * job->source.group + depth * deep.source;
    const long offset = spot->grid + channel * job->grid.group + multiple * job->grid.multiple;
    input_bits factors[RUN];
    EACH_POSITION(j) {
        factors[j] = 0;
        if (HOLDS_POSITION(j)) factors[j] = fetch_grid(job, spot, grid, offset + j * along.grid);
    }
#if TAPS
    const int start = span_start(job, spot);
    EACH_SPAN_CELL(
        EACH_MEETING(i, j)
            sums[TAP_OF(i, j)] = fma(cell, widen_input(factors[j]), sums[TAP_OF(i, j)]);
    )
#else
    input_bits cells[RUN];
    EACH_POSITION(j) {
        const uint at = source_cell(along, spot->position[2] + j, taps.tap[2]);
        cells[j] = 0;
        if (at < along.size) cells[j] = fetch_source(job, source, row + at * along.source, across);
    }
    EACH_POSITION(j) sums[0] = fma(widen_input(cells[j]), widen_input(factors[j]), sums[0]);
#endif
}

INLINE void store_total(const Job *job, const Share *share, Row row, int tap, int channel,
                        global result_t *filter, sum_t total) {
    long at = job->filter_offset + share->chunk * job->part_stride + tap * job->axis[2].filter +
              ((long)channel * job->multiplier + share->multiple) * job->taps;
    UNROLL for (int a = 0; a < 3; a++) at += row.tap[a] * job->axis[a].filter;
    STORE(RESULT, filter + at, total);
}

#define CORRELATE_PARAMETERS \
    global const input_t *restrict source, global const input_t *restrict grid, \
    global result_t *restrict filter, const Job given

#if GROUP > 1

#define BLOCK_SPOTS (1024 / RUN)

GROUP_KERNEL depthwise_weights(CORRELATE_PARAMETERS) {
    local sum_t totals[ROW_TAPS * WIDTH][GROUP + 1];
    const Job *job = &given;
    const Share share = share_of(job);
    const Row row = row_at(job, share.first_row + share.row);
    const int item = get_local_id(0), workers = job->workers.value;
    const int channel = (share.first_packet + share.packet) * WIDTH;
    const bool works = !share.idle && row.exists;
    EACH_TAP(r) EACH_LANE(i) totals[r * WIDTH + i][item] = 0;
    ROLLED for (int index = share.first_spot + share.worker; works && index < share.end_spot;) {
        lanes_t sums[ROW_TAPS];
        EACH_TAP(r) sums[r] = 0;
        const int end = min(index + BLOCK_SPOTS * workers, share.end_spot);
        ROLLED for (; index < end; index += workers) {
            const Spot spot = spot_at(job, index);
            add_spot(job, &spot, row, channel, share.multiple, source, grid, sums);
        }
        EACH_TAP(r) {
            const Lanes block = {sums[r]};
            EACH_LANE(i) totals[r * WIDTH + i][item] += block.lane[i];
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (!works) return;
    const int step = CHANNELS_LAST ? job->tile.value * job->rows.value : 1;
    ROLLED for (int value = share.worker; value < ROW_TAPS * WIDTH; value += workers) {
        sum_t total = 0;
        for (int other = 0; other < workers; other++)
            total += totals[value][item + (other - share.worker) * step];
        store_total(job, &share, row, value / WIDTH, channel + value % WIDTH, filter, total);
    }
}

#else

/* Every packet and row goes through one block of spots while that is in the cache. */
#define BLOCK_SPOTS 16
#define FOLD_BLOCKS 128
#define LEVEL (LOCAL_BYTES / 2 / sizeof(lanes_t))

GROUP_KERNEL depthwise_weights(CORRELATE_PARAMETERS) {
    local lanes_t recent[LEVEL], totals[LEVEL];
    const Job *job = &given;
    const Share share = share_of(job);
    const int packets = packets_in_tile(job, &share);
    const int rows = min(job->rows.value, job->taps / ROW_TAPS - share.first_row);
    const int count = rows * packets * ROW_TAPS;
    ROLLED for (int i = 0; i < count; i++) recent[i] = totals[i] = 0;

    for (int first = share.first_spot, blocks = 1; first < share.end_spot; first += BLOCK_SPOTS, blocks++) {
        Spot spots[BLOCK_SPOTS];
        const int spot_count = min(BLOCK_SPOTS, share.end_spot - first);
        ROLLED for (int s = 0; s < spot_count; s++) spots[s] = spot_at(job, first + s);
        local lanes_t *total = recent;
        ROLLED for (int t = 0; t < rows; t++) {
            const Row row = row_at(job, share.first_row + t);
            ROLLED for (int p = 0; p < packets; p++, total += ROW_TAPS) {
                const int channel = first_channel(job, share.first_packet + p);
                lanes_t sums[ROW_TAPS];
                EACH_TAP(r) sums[r] = 0;
                ROLLED for (int s = 0; s < spot_count; s++)
                    add_spot(job, spots + s, row, channel, share.multiple, source, grid, sums);
                EACH_TAP(r) total[r] += sums[r];
            }
        }
        if (blocks % FOLD_BLOCKS == 0)
            ROLLED for (int i = 0; i < count; i++) totals[i] += recent[i], recent[i] = 0;
    }

    ROLLED for (int i = 0; i < count; i++) {
        const Row row = row_at(job, share.first_row + i / ROW_TAPS / packets);
        const int packet = share.first_packet + i / ROW_TAPS % packets, channel = first_channel(job, packet);
        Lanes total = {totals[i] + recent[i]};
        if (!CHANNELS_LAST) ROLLED for (int lane = 1; lane < WIDTH; lane++) total.lane[0] += total.lane[lane];
        ROLLED for (int lane = packet * PACKET_CHANNELS - channel; lane < PACKET_CHANNELS; lane++)
            store_total(job, &share, row, i % ROW_TAPS, channel + lane, filter, total.lane[lane]);
    }
}

#endif
