/* Depthwise forward and backward-data: each cell of the grid gathers its own terms.
 *
 * LOCAL_BYTES   for a tile's weights, which channels-last kernels first turn into vectors
 */

#include "depthwise/spots.cl"
#include "epilogue/epilogue.cl"

#define BLOCK_TERMS 256
#define STAGED_AT_ONCE (GROUP > 1 ? 4 : 1) /* a GPU waits once for all of their loads */
#define LINE_CELLS (64 / sizeof(input_t))

/* A GPU reads local memory 16 bytes at a time, so eight lanes lie in two separate runs. */
#if GROUP > 1 && WIDTH == 8
#define PIECES 2
typedef float4 piece_t;
#else
#define PIECES 1
typedef lanes_t piece_t;
#endif
#define PIECE_WIDTH (WIDTH / PIECES)

typedef struct {
    global const input_t *filter; /* of the first channel */
    local const piece_t *staged;  /* of the packet */
} Weights;

/* Odd, so that staging spreads over the banks. */
INLINE int staged_pitch(const Job *job) { return PIECES * job->tile.value | 1; }

INLINE global const input_t *filter_of(const Job *job, global const input_t *filter, int channel, int multiple) {
    return filter + (job->filter_offset + ((long)channel * job->multiplier + multiple) * job->taps);
}

INLINE void stage(const Job *job, const Share *share, global const input_t *filter, local piece_t *staged) {
    const int count = packets_in_tile(job, share) * WIDTH * job->terms.value;
    ROLLED for (int first = get_local_id(0); first < count; first += STAGED_AT_ONCE * GROUP) {
        sum_t values[STAGED_AT_ONCE];
        int cells[STAGED_AT_ONCE];
        UNROLL for (int i = 0; i < STAGED_AT_ONCE; i++) {
            int place = min(first + i * GROUP, count - 1);
            const int term = take_digit(&place, job->terms), packet = place / WIDTH, lane = place % WIDTH;
            const int channel = first_channel(job, share->first_packet + packet) + lane;
            const int piece = term * staged_pitch(job) + lane / PIECE_WIDTH * job->tile.value + packet;
            cells[i] = piece * PIECE_WIDTH + lane % PIECE_WIDTH;
            values[i] = LOAD(INPUT, filter_of(job, filter, channel, share->multiple) + term);
        }
        UNROLL for (int i = 0; i < STAGED_AT_ONCE; i++)
            if (first + i * GROUP < count) ((local sum_t *)staged)[cells[i]] = values[i];
    }
}

INLINE lanes_t weight(const Job *job, Weights weights, int term) {
#if !CHANNELS_LAST
    return LOAD(INPUT, weights.filter + term);
#elif PIECES == 2
    local const piece_t *pieces = weights.staged + term * staged_pitch(job);
    return (lanes_t)(pieces[0], pieces[job->tile.value]);
#else
    return weights.staged[term * staged_pitch(job)];
#endif
}

INLINE void sum_windows(const Job *job, const Spot *spot, global const input_t *source, long plane,
                        Weights weights, lanes_t *sums) {
    const Axis deep = job->axis[0], wide = job->axis[1], along = job->axis[2];
    EACH_POSITION(j) sums[j] = 0;
#if !TAPS
    lanes_t blocks[RUN];
    EACH_POSITION(j) blocks[j] = 0;
    int terms = 0;
#endif
    ROLLED for (int m = 0; m < (BACKWARD ? job->multiplier : 1); m++)
    ROLLED for (int d = 0; d < deep.taps; d++) {
        const uint depth = source_cell(deep, spot->position[0], d);
        if (depth >= deep.size) continue;
        const long row = plane + m * job->source.multiple + depth * deep.source;
        ROLLED for (int w = 0; w < wide.taps; w++) {
            const uint across = source_cell(wide, spot->position[1], w);
            if (!reaches_source(job, across)) continue;
            const int term = m * job->taps + d * deep.filter + w * wide.filter;
#if TAPS
            const int start = span_start(job, spot);
            lanes_t taps[TAPS];
            UNROLL for (int r = 0; r < TAPS; r++) taps[r] = weight(job, weights, term + r * along.filter);
            EACH_SPAN_CELL(
                EACH_MEETING(i, j) sums[j] = MULTIPLY_ADD(INPUT, cell, taps[TAP_OF(i, j)], sums[j]);
            )
#else
            ROLLED for (int r = 0; r < along.taps; r++) {
                input_bits cells[RUN];
                EACH_POSITION(j) {
                    const uint at = source_cell(along, spot->position[2] + j, r);
                    cells[j] = 0;
                    if (at < along.size) cells[j] = fetch_source(job, source, row + at * along.source, across);
                }
                const lanes_t tap = weight(job, weights, term + r * along.filter);
                EACH_POSITION(j) sums[j] = MULTIPLY_ADD(INPUT, widen_input(cells[j]), tap, sums[j]);
                if (++terms % BLOCK_TERMS == 0) EACH_POSITION(j) blocks[j] += sums[j], sums[j] = 0;
            }
#endif
        }
    }
#if !TAPS
    EACH_POSITION(j) sums[j] += blocks[j];
#endif
}

INLINE bool starts_line(int channel) { return channel % LINE_CELLS == 0; }

/* A channel's share of `count` positions, `step` cells apart from `address` on: one line each.
 * Memory is fastest when read in order, so a work-item that will come to every channel takes
 * neighbouring lines, and not the channel's own. */
INLINE void prefetch_share(const Job *job, size_t address, long cell_bytes, long group, long step, int count,
                           int channel) {
    const bool in_order = job->tiles.value == 1 && step == job->groups;
    address += channel * (in_order ? count : group) * cell_bytes;
    UNROLL for (int i = 0; i < count; i++) PREFETCH(address + i * (in_order ? LINE_CELLS : step) * cell_bytes);
}

/* The cells that the next spot is the first to read. A core does not foresee strided loads. */
INLINE void prefetch_next(const Job *job, const Spot *spot, global const input_t *source, int channel) {
#if GROUP == 1 && TAPS
    const Axis deep = job->axis[0], wide = job->axis[1], along = job->axis[2];
    const uint depth = source_cell(deep, spot->position[0], BACKWARD ? 0 : deep.taps - 1);
    const uint across = source_cell(wide, spot->position[1], BACKWARD ? 0 : wide.taps - 1);
    if (depth >= deep.size || across >= wide.size) return;
    source += spot->source + depth * deep.source + across * wide.source +
              (span_start(job, spot) + SPAN) * along.source;
    UNROLL for (int row = 0; row < (BACKWARD ? 1 : STRIDE); row++)
        prefetch_share(job, (size_t)(source - row * wide.source), sizeof(input_t), job->source.group,
                       along.source, BACKWARD ? RUN / STRIDE : RUN * STRIDE, channel);
#endif
}

INLINE void finish(const Job *job, const Spot *spot, int packet, int multiple, lanes_t *sums,
                   global result_t *grid, const Epilogue *epilogue) {
    const int channel = first_channel(job, packet), first = packet * PACKET_CHANNELS - channel;
    int end = WIDTH;
    if (LANES_ON_ROW) {
        const int rest = job->axis[1].positions - spot->position[1];
        if (rest <= 0) return;
        end = min(BACKWARD ? divide(rest - 1, job->axis[1].stride) + 1 : rest, WIDTH);
    }
    lanes_t biases = 0;
    if (epilogue->flags.has_bias) {
        const int multiples = job->multiples.value;
        global const result_t *bias = epilogue->bias + channel * multiples + multiple;
        biases = CHANNELS_LAST ? load_result(bias, multiples, WIDTH) : (lanes_t)LOAD(RESULT, bias);
    }
    const long offset = spot->grid + channel * job->grid.group + multiple * job->grid.multiple;
    const long step = job->axis[2].grid;
    APPLY_EPILOGUE(epilogue, WIDTH, EACH_POSITION(j) if (HOLDS_POSITION(j)), sums[j], biases,
                   load_result(epilogue->addend + offset + j * step, GRID_LANE, end), offset + j * step, GRID_LANE, end);
    grid += offset;
#if GROUP == 1 && CHANNELS_LAST
    if (starts_line(channel))
        prefetch_share(job, (size_t)(grid - channel * job->grid.group + RUN * step), sizeof(result_t),
                       job->grid.group, step, RUN, channel);
#endif
    /* A CPU stores a whole spot without a test, and the others in one short loop. */
    if (GROUP > 1 || (HOLDS_POSITION(0) && HOLDS_POSITION(RUN - 1) && end - first == WIDTH)) {
        EACH_POSITION(j) {
            if (!CHANNELS_LAST) PREFETCH(grid + RUN * step);
            if (GROUP == 1 || HOLDS_POSITION(j)) store_result(grid, GRID_LANE, 0, WIDTH, sums[j]);
            grid += step;
        }
        return;
    }
    lanes_t spilled[RUN];
    EACH_POSITION(j) spilled[j] = sums[j];
    ROLLED for (int j = 0; j < RUN; j++)
        if (HOLDS_POSITION(j)) store_result(grid + j * step, GRID_LANE, first, end, spilled[j]);
}

GROUP_KERNEL depthwise(global const input_t *restrict source, global const input_t *restrict filter,
                       global result_t *restrict grid, EPILOGUE_PARAMETERS, const Job given) {
    const Epilogue epilogue = EPILOGUE_ARGUMENTS;
    local piece_t staged[CHANNELS_LAST ? LOCAL_BYTES / sizeof(piece_t) : 1];
    const Job *job = &given;
    const Share share = share_of(job);
#if CHANNELS_LAST
    stage(job, &share, filter, staged);
#if GROUP > 1
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
#endif
    if (share.idle) return;
    /* Alone in its group, a work-item takes every packet of the tile in turn. */
    const int packets = GROUP > 1 ? 1 : packets_in_tile(job, &share);
    ROLLED for (int index = share.first_spot + share.worker; index < share.end_spot; index += job->workers.value) {
        const Spot spot = spot_at(job, index);
        ROLLED for (int turn = 0; turn < packets; turn++) {
            const int place = share.packet + turn, packet = share.first_packet + place;
            const int channel = first_channel(job, packet);
            const Weights weights = {filter_of(job, filter, channel, share.multiple),
                                     staged + (CHANNELS_LAST ? place : 0)};
            if (CHANNELS_LAST && starts_line(channel)) prefetch_next(job, &spot, source, channel);
            lanes_t sums[RUN];
            sum_windows(job, &spot, source, spot.source + channel * job->source.group, weights, sums);
            finish(job, &spot, packet, share.multiple, sums, grid, &epilogue);
        }
    }
}
