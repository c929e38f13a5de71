/* Depthwise forward and backward-data for small filters, channels last. The channels are already
 * vectors in memory, and there is too little arithmetic to pay for a copy.
 *
 * A work-item takes a block of packets through a chunk of runs, all packets at each run.
 *
 * TAPS, UP, DOWN, LEAD   on axis 2, cell i of a run's span meets position j through tap i * UP - j * DOWN - LEAD
 * LOCAL_VECTORS          for the weights of a block
 */

#include "direct/cpu/rows.cl"
#include "epilogue/epilogue.cl"

#define RUN 8
#define SPAN (((RUN - 1) * DOWN + LEAD + TAPS - 1) / UP + 1)
#define TAP_OF(i, j) ((i) * UP - (j) * DOWN - LEAD)

/* Only the cells from `low` to before `high` are inside the source. */
INLINE void add_rows(lanes_t *sums, const Rows *rows, global const input_t *source, long step,
                     local const lanes_t *weights, long low, long high) {
    ROLLED for (int row = 0; row < rows->count; row++) {
        global const input_t *cells = source + rows->source[row];
        local const lanes_t *taps = weights + rows->weights[row];
        lanes_t factors[TAPS];
        EACH(tap, TAPS) factors[tap] = taps[tap];
        EACH(i, SPAN) if (i >= low && i < high) {
            const lanes_t cell = LOAD_LANES(INPUT, cells + i * step);
            EACH(j, RUN) if (TAP_OF(i, j) >= 0 && TAP_OF(i, j) < TAPS)
                sums[j] = MULTIPLY_ADD(INPUT, cell, factors[TAP_OF(i, j)], sums[j]);
        }
    }
}

/* A packet's share of `count` pixels. A core does not foresee strided loads. Memory is fastest when read
 * in order, so where a block has whole pixels the share is neighbouring lines, and not the packet's own. */
INLINE void prefetch_share(size_t pixels, long cell_bytes, long step, int count, int channel, bool is_whole) {
    if (channel * cell_bytes % CACHE_LINE >= WIDTH * cell_bytes) return;
    const long apart = is_whole ? max(CACHE_LINE / cell_bytes, (long)WIDTH) : step;
    pixels += channel * cell_bytes * (is_whole ? count : 1);
    EACH(i, count) PREFETCH(pixels + i * apart * cell_bytes, 3);
}

SINGLE_KERNEL depthwise_in_place(global const input_t *restrict source, global const input_t *restrict filter,
                                 global result_t *restrict grid, EPILOGUE_PARAMETERS, const Job given) {
    local lanes_t weights[LOCAL_VECTORS];
    const Job *job = &given;
    const Epilogue epilogue = EPILOGUE_ARGUMENTS;
    const Axis *deep = job->axis, *wide = job->axis + 1, along = job->axis[2];
    const long block = get_global_id(0) % job->blocks, chunk = get_global_id(0) / job->blocks;
    const int packets = (job->groups + WIDTH - 1) / WIDTH, taps = deep->taps * wide->taps * TAPS;
    const int first_packet = block * packets / job->blocks, end_packet = (block + 1) * packets / job->blocks;
    local lanes_t *weight = weights;
    ROLLED for (int packet = first_packet; packet < end_packet; packet++)
    ROLLED for (int z = 0; z < deep->taps; z++)
    ROLLED for (int y = 0; y < wide->taps; y++)
    ROLLED for (int x = 0; x < TAPS; x++) {
        const long tap = job->filter_offset + z * deep->filter + y * wide->filter + x * along.filter;
        const long group = job->filter_group;
        *weight++ = load_weights(filter + (tap + first_channel(job, packet) * group), group, WIDTH);
    }

    const bool is_whole = job->blocks == 1 && along.source == job->groups && along.grid == job->groups;
    const long first_row = chunk * job->rows / job->chunks, count = (chunk + 1) * job->rows / job->chunks - first_row;
    int y = first_row % wide->positions, z = first_row / wide->positions % deep->positions;
    long image = first_row / wide->positions / deep->positions;
    ROLLED for (long row = 0; row < count; row++) {
        Rows rows;
        find_rows(&rows, job, image, z, y);
        if (++y == wide->positions && (y = 0, ++z == deep->positions)) z = 0, image++;
        ROLLED for (long x = 0; x < along.positions; x += RUN) {
            const long start = (x * DOWN - along.padding - LEAD) / UP, held = along.positions - x;
            const long low = -start, high = along.size - start;
            ROLLED for (int packet = first_packet; packet < end_packet; packet++) {
                const int channel = first_channel(job, packet);
                global const input_t *cells = source + start * along.source;
                const long at = rows.grid + x * along.grid;
                EACH(i, DOWN) if (i < rows.count)
                    prefetch_share((size_t)(cells + rows.source[rows.count - 1 - i] + SPAN * along.source),
                                   sizeof(input_t), along.source, RUN * DOWN / UP, channel, is_whole);
                prefetch_share((size_t)(grid + at + RUN * along.grid), sizeof(result_t), along.grid, RUN, channel,
                               is_whole);
                lanes_t sums[RUN];
                EACH(j, RUN) sums[j] = 0;
                weight = weights + (packet - first_packet) * taps;
                if (low <= 0 && high >= SPAN) add_rows(sums, &rows, cells + channel, along.source, weight, 0, SPAN);
                else add_rows(sums, &rows, cells + channel, along.source, weight, low, high);
#define CELL(j) (at + channel + min((long)(j), held - 1) * along.grid)
                APPLY_EPILOGUE(&epilogue, WIDTH, EACH(j, RUN), sums[j], LOAD_LANES(RESULT, bias + channel),
                               LOAD_LANES(RESULT, addend + CELL(j)), CELL(j), 1, WIDTH);
                EACH(j, RUN) {
                    if (j >= held) break;
                    store_lanes(grid + at + channel + j * along.grid, sums[j]);
                }
            }
        }
    }
}
