/* The depthwise weight gradient for small filters, channels last, with both operands read in place.
 *
 * A work-item sums a block of packets over a chunk of rows, all packets at each piece of a row.
 *
 * DOWN            the stride on axis 2
 * TILE_ROWS       of the filter, whose sums are in registers together: up to 3
 * LOCAL_VECTORS   for the sums and the totals of a block
 */

#include "direct/cpu/rows.cl"

#define MOST_TERMS 50 /* in one running sum: see launch.py */
#define EACH_SUM EACH(r, height) EACH(tap, TAPS)

/* Positions of one row. From `low` to before `high`, no tap is padding. */
typedef struct {
    long first, low, high, end;
} Piece;

/* What a packet prefetches as it goes: the cells that the next row, or the next piece, adds. */
typedef struct {
    size_t source, grid;
    long source_step, source_row, grid_step;
} Ahead;

/* `height` is a constant, so that the sums stay in registers. */
INLINE void add_piece(local lanes_t *kept, const Axis *along, const Piece *piece, const Rows *rows, int row,
                      int height, global const input_t *source, global const input_t *grid, Ahead ahead) {
    lanes_t sums[TILE_ROWS][TAPS];
    global const input_t *cells[TILE_ROWS];
    const long apart = along->dilation * along->source, step = DOWN * along->source, grid_step = along->grid;
    EACH(r, height) cells[r] = source + rows->source[row + r] + (piece->first * DOWN - along->padding) * along->source;
    EACH_SUM sums[r][tap] = kept[rows->weights[row + r] + tap];
    grid += rows->grid + piece->first * grid_step;
#define ADD_UNTIL(end, is_inside) \
    ROLLED for (const long stop = end; x < stop; x++, grid += grid_step, ahead.grid += ahead.grid_step) { \
        PREFETCH(ahead.grid, 3); \
        EACH(j, DOWN) { \
            EACH(i, DOWN) PREFETCH(ahead.source + i * ahead.source_row, 3); \
            ahead.source += ahead.source_step; \
        } \
        const lanes_t factor = LOAD_LANES(INPUT, grid); \
        EACH(tap, TAPS) if (is_inside) EACH(r, height) \
            sums[r][tap] = MULTIPLY_ADD(INPUT, LOAD_LANES(INPUT, cells[r] + tap * apart), factor, sums[r][tap]); \
        EACH(r, height) cells[r] += step; \
    }
#define IS_INSIDE ((ulong)(x * DOWN - along->padding + (long)tap * along->dilation) < along->size)
    long x = piece->first;
    ADD_UNTIL(piece->low, IS_INSIDE)
    ADD_UNTIL(piece->high, true)
    ADD_UNTIL(piece->end, IS_INSIDE)
    EACH_SUM kept[rows->weights[row + r] + tap] = sums[r][tap];
}

/* Memory is fastest when read in order, so where a block has whole pixels a packet's share is
 * neighbouring lines, and not its own. */
INLINE Ahead look_ahead(const Job *job, const Piece *piece, const Rows *rows, size_t source, size_t grid, int channel) {
    const Axis *wide = job->axis + 1, *along = job->axis + 2;
    const long count = piece->end - piece->first, bytes = sizeof(input_t);
    const bool is_whole = job->blocks == 1 && along->source == job->groups && along->grid == job->groups;
    const bool has_rows = wide->positions > 1;
    const long cell = (piece->first + (has_rows ? 0 : count)) * DOWN - along->padding;
    source += (rows->source[rows->count - 1] + cell * along->source + has_rows * wide->source) * bytes;
    grid += (rows->grid + piece->first * along->grid + (has_rows ? wide->grid : count * along->grid)) * bytes;
    return (Ahead){source + channel * bytes * (is_whole ? count * DOWN : 1), grid + channel * bytes * (is_whole ? count : 1),
                   (is_whole ? WIDTH : along->source) * bytes, (wide->down > 1) * wide->source * bytes,
                   (is_whole ? WIDTH : along->grid) * bytes};
}

INLINE void bank(local lanes_t *sums, int count) {
    ROLLED for (int i = 0; i < count; i++) BANK(lanes_t, sums[count + i], sums[i]);
}

SINGLE_KERNEL depthwise_weights_in_place(global const input_t *restrict source, global const input_t *restrict grid,
                                         global result_t *restrict filter, const Job given) {
    local lanes_t sums[LOCAL_VECTORS];
    const Job *job = &given;
    const Axis *deep = job->axis, *wide = job->axis + 1, *along = job->axis + 2;
    const long block = get_global_id(0) % job->blocks, chunk = get_global_id(0) / job->blocks;
    const int packets = (job->groups + WIDTH - 1) / WIDTH, taps = deep->taps * wide->taps * TAPS;
    const int first_packet = block * packets / job->blocks, end_packet = (block + 1) * packets / job->blocks;
    const int sum_count = (end_packet - first_packet) * taps;
    ROLLED for (int i = 0; i < 2 * sum_count; i++) sums[i] = 0;

    const long reach = (long)along->size + along->padding - (TAPS - 1L) * along->dilation;
    const long low = (along->padding + DOWN - 1L) / DOWN, high = (reach + DOWN - 1) / DOWN;
    const long pieces = (along->positions + MOST_TERMS - 1L) / MOST_TERMS, length = (along->positions + pieces - 1) / pieces;
    const long first_row = chunk * job->rows / job->chunks, count = (chunk + 1) * job->rows / job->chunks - first_row;
    int y = first_row % wide->positions, z = first_row / wide->positions % deep->positions, terms = 0;
    long image = first_row / wide->positions / deep->positions;
    ROLLED for (long done = 0; done < count; done++) {
        Rows rows;
        find_rows(&rows, job, image, z, y);
        if (++y == wide->positions && (y = 0, ++z == deep->positions)) z = 0, image++;
        ROLLED for (long x = 0; x < along->positions && rows.count; x += length) {
            const long end = min(x + length, (long)along->positions);
            const Piece piece = {x, min(low, end), min(high, end), end};
            if ((terms += end - x) > MOST_TERMS) bank(sums, sum_count), terms = end - x;
            ROLLED for (int packet = first_packet; packet < end_packet; packet++) {
                const int channel = first_channel(job, packet);
                const Ahead ahead = look_ahead(job, &piece, &rows, (size_t)source, (size_t)grid, channel);
                local lanes_t *kept = sums + (packet - first_packet) * taps;
                ROLLED for (int row = 0; row < rows.count; row += TILE_ROWS)
                    EACH(height, TILE_ROWS) if (min(rows.count - row, TILE_ROWS) == height + 1)
                        add_piece(kept, along, &piece, &rows, row, height + 1, source + channel, grid + channel, ahead);
            }
        }
    }

    filter += job->filter_offset + chunk * job->groups * taps;
    local const lanes_t *sum = sums;
    ROLLED for (int packet = first_packet; packet < end_packet; packet++)
    ROLLED for (int z = 0; z < deep->taps; z++)
    ROLLED for (int y = 0; y < wide->taps; y++)
    ROLLED for (int x = 0; x < TAPS; x++, sum++) {
        const Lanes total = {*sum + sum[sum_count]};
        const long tap = z * deep->filter + y * wide->filter + x * along->filter, channel = first_channel(job, packet);
        ROLLED for (int i = 0; i < WIDTH; i++) STORE(RESULT, filter + (tap + (channel + i) * job->filter_group), total.lane[i]);
    }
}
