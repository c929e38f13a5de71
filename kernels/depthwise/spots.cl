/* What the depthwise kernels share: who takes which cells, and how they are read. See tiling.py.
 *
 * A spot is RUN neighbouring positions of the grid on axis 2, and a packet is the channels that
 * one vector holds. A work-group takes a tile of packets through a chunk of spots.
 *
 * BACKWARD        1 if the grid is dx and the source is dy; else the source is x
 * CHANNELS_LAST   1 if lanes and neighbouring work-items run along the channels; 0, along axis 1
 * TAPS, STRIDE    of axis 2, where a spot's windows then share their loads; TAPS is 0 if they do not
 * SOURCE_STEP, GRID_STEP   elements between lanes, or 0 if that is left to the job
 * MASK            the integer type as wide as a sum
 */

#include "common/lanes.cl"

#define LANES_ON_ROW (!CHANNELS_LAST && WIDTH > 1)
#define PACKET_CHANNELS (CHANNELS_LAST ? WIDTH : 1)
#define EACH_POSITION(j) UNROLL for (int j = 0; j < RUN; j++)
#define NO_CELL 0x80000000u

/* Cell i of the SPAN that a spot reads meets position j through tap TAP_OF(i, j), if that is one. */
#if BACKWARD
#define BEHIND ((TAPS - 1) / STRIDE)
#define SPAN ((RUN - 1) / STRIDE + BEHIND + 1)
#define TAP_OF(i, j) ((j) - ((i) - BEHIND) * STRIDE)
#else
#define SPAN ((RUN - 1) * STRIDE + TAPS)
#define TAP_OF(i, j) ((i) - (j) * STRIDE)
#endif

typedef struct {
    long source, grid;
    int filter, size, positions, taps, dilation, padding;
    Divisor stride, spots;
} Axis;

typedef struct {
    long offset, outer, group, multiple, lane, size;
} View;

typedef struct {
    View source, grid;
    long filter_offset, part_stride;
    Axis axis[3];
    Divisor multiples, tiles, row_tiles; /* the digits of a work-group's number, before its chunk */
    Divisor tile, rows, workers;         /* the digits of a work-item's number */
    Divisor residues;                    /* of axis 1, whose lanes are a stride apart in dx */
    Divisor terms;                       /* of one sum of a forward or backward pass */
    int groups, multiplier, taps, spot_count, chunk_spots, shift;
} Job;

typedef struct {
    int multiple, first_packet, first_row, chunk, first_spot, end_spot;
    int packet, row, worker; /* within the work-group */
    bool idle;
} Share;

typedef struct {
    long source, grid; /* of channel 0; the source's at cell 0 */
    int position[3];
} Spot;

#define HOLDS_POSITION(j) ((uint)(spot->position[2] + (j)) < (uint)job->axis[2].positions)
#define SOURCE_LANE (SOURCE_STEP ? SOURCE_STEP : job->source.lane)
#define GRID_LANE (GRID_STEP ? GRID_STEP : job->grid.lane)

INLINE Share share_of(const Job *job) {
    Share share;
    int group = get_group_id(0), item = get_local_id(0);
    share.multiple = take_digit(&group, job->multiples);
    share.first_row = take_digit(&group, job->row_tiles) * job->rows.value;
    share.first_packet = take_digit(&group, job->tiles) * job->tile.value;
    share.chunk = group;
    share.first_spot = group * job->chunk_spots;
    share.end_spot = share.first_spot + min(job->chunk_spots, job->spot_count - share.first_spot);
    if (CHANNELS_LAST) share.packet = take_digit(&item, job->tile);
    else share.worker = take_digit(&item, job->workers);
    share.row = take_digit(&item, job->rows);
    if (CHANNELS_LAST) share.worker = take_digit(&item, job->workers);
    else share.packet = take_digit(&item, job->tile);
    share.idle = item > 0 || (share.first_packet + share.packet) * PACKET_CHANNELS >= job->groups;
    return share;
}

INLINE int packets_in_tile(const Job *job, const Share *share) {
    return min(job->tile.value, (job->groups - 1) / PACKET_CHANNELS + 1 - share->first_packet);
}

/* A last packet that would be short overlaps the one before, so that every load is whole. */
INLINE int first_channel(const Job *job, int packet) {
    return min(packet * PACKET_CHANNELS, job->groups - PACKET_CHANNELS);
}

INLINE Spot spot_at(const Job *job, int index) {
    Spot spot;
    if (!CHANNELS_LAST) spot.position[1] = take_digit(&index, job->axis[1].spots);
    spot.position[2] = take_digit(&index, job->axis[2].spots) * RUN - job->shift;
    if (CHANNELS_LAST) spot.position[1] = take_digit(&index, job->axis[1].spots);
    spot.position[0] = take_digit(&index, job->axis[0].spots);
    if (LANES_ON_ROW) {
        const int residue = BACKWARD ? take_digit(&spot.position[1], job->residues) : 0;
        spot.position[1] = residue + spot.position[1] * WIDTH * (BACKWARD ? job->axis[1].stride.value : 1);
    }
    spot.source = job->source.offset + index * job->source.outer;
    spot.grid = job->grid.offset + index * job->grid.outer;
    UNROLL for (int a = 0; a < 3; a++) spot.grid += spot.position[a] * job->axis[a].grid;
    return spot;
}

/* Unsigned, so that one comparison finds both edges and far positions may wrap. */
INLINE uint source_cell(Axis axis, uint position, uint tap) {
    if (!BACKWARD) return position * axis.stride.value + tap * axis.dilation - axis.padding;
    const int shifted = position + axis.padding - tap * axis.dilation;
    int quotient = abs(shifted);
    if (take_digit(&quotient, axis.stride)) return NO_CELL;
    return shifted < 0 ? -quotient : quotient;
}

/* The first of the SPAN cells. */
INLINE int span_start(const Job *job, const Spot *spot) {
#if BACKWARD
    return (spot->position[2] + job->axis[2].padding) / STRIDE - BEHIND;
#else
    return spot->position[2] * STRIDE - job->axis[2].padding;
#endif
}

/* Whether any lane may be inside the source on axis 1. */
INLINE bool reaches_source(const Job *job, uint cell) {
    return LANES_ON_ROW ? cell != NO_CELL : cell < job->axis[1].size;
}

#if LANES_ON_ROW

constant uint lane_numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};

OUTLINED lanes_t gather_row(global const input_t *row, long stride, uint cell, uint spacing, uint size) {
    Lanes values;
    ROLLED for (int i = 0; i < WIDTH; i++, cell += spacing)
        values.lane[i] = cell < size ? LOAD(INPUT, row + cell * stride) : 0;
    return values.whole;
}

/* Lane i is cell `cell + i * spacing` of the row at `row`, or zero outside it. Whole vectors are
 * read and masked wherever they lie within the tensor. */
INLINE lanes_t fetch_row(global const input_t *data, long data_size, long row, long stride, int step,
                         uint cell, uint spacing, uint size) {
    const long first = row + (int)cell * stride;
    if (!step || (ulong)first >= (ulong)max(data_size - step * WIDTH + 1, 0L))
        return gather_row(data + row, stride, cell, spacing, size);
    lanes_t values = LOAD_LANES(INPUT, data + first);
    if (step == 2) values = (lanes_t)(values.even, LOAD_LANES(INPUT, data + first + WIDTH).even);
    const VECTOR(uint, WIDTH) cells = cell + PASTE(vload, WIDTH)(0, lane_numbers) * spacing;
    return select((lanes_t)0, values, PASTE(convert_, VECTOR(MASK, WIDTH))(cells < size));
}

#endif

/* The lanes at `cell` of axis 1, where `row` is the offset of its cell 0. */
INLINE input_bits fetch_source(const Job *job, global const input_t *source, long row, uint cell) {
    const Axis axis = job->axis[1];
#if LANES_ON_ROW
    return fetch_row(source, job->source.size, row, axis.source, SOURCE_STEP, cell,
                     BACKWARD ? 1 : axis.stride.value, axis.size);
#else
    return fetch_input(source + (row + cell * axis.source), SOURCE_LANE, WIDTH);
#endif
}

/* Runs `use` with each `cell` i of a spot's span. A GPU issues every load before the first use;
 * a CPU has too few registers for that, and skips the padding instead. */
#define SPAN_HOLDS(i) ((uint)(start + (i)) < (uint)job->axis[2].size)
#if GROUP > 1
#define EACH_SPAN_CELL(use) \
    input_bits span[SPAN]; \
    global const input_t *next = source + (row + across * job->axis[1].source + start * job->axis[2].source); \
    UNROLL for (int i = 0; i < SPAN; i++, next += job->axis[2].source) { \
        span[i] = 0; \
        if (SPAN_HOLDS(i)) span[i] = fetch_input(next, SOURCE_LANE, WIDTH); \
    } \
    UNROLL for (int i = 0; i < SPAN; i++) { \
        const lanes_t cell = widen_input(span[i]); \
        use \
    }
#else
#define EACH_SPAN_CELL(use) \
    UNROLL for (int i = 0; i < SPAN; i++) { \
        if (!SPAN_HOLDS(i)) continue; \
        const lanes_t cell = fetch_source(job, source, row + (start + i) * job->axis[2].source, across); \
        use \
    }
#endif
#define EACH_MEETING(i, j) EACH_POSITION(j) if (TAP_OF(i, j) >= 0 && TAP_OF(i, j) < TAPS)
