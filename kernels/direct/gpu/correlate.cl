/* The depthwise weight gradient. A work-group sums one block of taps over one chunk of tiles.
 *
 * MOST_CHANNELS   of a work-group
 * PASS            sums of each work-item that go through local memory together
 */

#include "direct/gpu/tiles.cl"

#define BLOCK_STEPS (ROLLS ? 4 : SHORT_SUMS ? SHORT_TERMS : 1024 / (ROWS * RUN))
#define SUMS (TAPS * WIDTH)
#define ADD_PRODUCTS(tap_y, factor) \
    EACH(x, RUN) EACH(lane, WIDTH) EACH(tap_x, TAPS_X) { \
        sum_t *sum = sums + ((tap_y) * TAPS_X + tap_x) * WIDTH + lane; \
        *sum = fma(CELL(x, tap_x, lane), factor, *sum); \
    }

typedef GridBits GridRow[RUN / GRID_CELLS];

/* Zeros unless the row `is_held`. */
INLINE void fetch_grid_row(GridRow bits, const Job *job, const Tile *tile, global const input_t *grid, int y,
                           bool is_held) {
    const offset_t row = tile->grid + y * grid_step(job, Y);
    EACH(i, RUN / GRID_CELLS) {
        global const GRID_WORDS *words = AT(const GRID_WORDS, grid, row, i * GRID_CELLS * grid_step(job, X));
        EACH(w, sizeof *bits / 4) bits[i].word[w] = 0;
        if (is_held & has_position(job, tile, X, i * GRID_CELLS)) bits[i].whole = *words;
    }
}

#define GRID_VALUE(bits, x, lane) DECODE(INPUT, &(bits)[(x) / GRID_CELLS].cell[(x) % GRID_CELLS][lane])

#if ROLLS

/* Each row of cells meets the last TAPS_Y rows of the grid. */
INLINE void add_tile(sum_t sums[SUMS], const Job *job, const Tile *tile, const Span span, global const input_t *grid) {
    const int rows = rows_of(job, tile);
    SourceBits bits[FETCHES];
    GridRow next;
    sum_t factors[TAPS_Y][RUN][WIDTH];
    EACH(k, TAPS_Y) EACH(x, RUN) EACH(lane, WIDTH) factors[k][x][lane] = 0;
    fetch_row(bits, job, &span, 0);
    fetch_grid_row(next, job, tile, grid, 0, rows > 0);
    ROLLED for (int row = 0; row < (rows ? rows + TAPS_Y - 1 : 0); row++) {
        Cells cells;
        widen_row(cells, bits, job, &span, row);
        EACH(x, RUN) EACH(lane, WIDTH) {
            UNROLL for (int k = TAPS_Y - 1; k > 0; k--) factors[k][x][lane] = factors[k - 1][x][lane];
            factors[0][x][lane] = GRID_VALUE(next, x, lane);
        }
        fetch_row(bits, job, &span, row + 1);
        fetch_grid_row(next, job, tile, grid, row + 1, row + 1 < rows);
        if (row_mask(job, &span, row)) EACH(k, TAPS_Y) ADD_PRODUCTS(k, factors[k][x][lane])
    }
}

#else

INLINE void add_tile(sum_t sums[SUMS], const Job *job, const Tile *tile, const Span span, global const input_t *grid) {
    GridRow factors[ROWS];
    EACH(y, ROWS) fetch_grid_row(factors[y], job, tile, grid, y, tile->exists & has_position(job, tile, Y, y));
    EACH_SPAN_ROW(span, true, , EACH(y, ROWS) if (MEETS_ROW(y)) ADD_PRODUCTS(TAP_Y(y), GRID_VALUE(factors[y], x, lane)))
}

#endif

/* Adds `count` sums of every worker to `totals`, which is laid out as [sum][packet]. What
 * rounding loses goes back to worker 0. */
INLINE void add_workers(local sum_t *totals, const Job *job, local sum_t *passed, int count) {
    const int block = job->block.value, workers = job->workers.value;
    ROLLED for (int index = get_local_id(0); index < count * block; index += GROUP) {
        int sum = index;
        const int packet = take_digit(&sum, job->block), step = CHANNELS_LAST ? block : 1;
        local sum_t *values = passed + sum * (GROUP + 1) + (CHANNELS_LAST ? packet : packet * workers);
        sum_t chains[4] = {0, 0, 0, 0};
        ROLLED for (int worker = 0; worker < workers; worker += 8)
            EACH(i, 8) if (worker + i < workers) chains[i % 4] += values[(worker + i) * step];
        values[0] = (chains[0] + chains[1]) + (chains[2] + chains[3]);
        BANK(sum_t, totals[index], values[0]);
    }
}

GROUP_KERNEL depthwise_weights(global const input_t *restrict source, global const input_t *restrict grid,
                               global result_t *restrict filter, const Job given) {
    local sum_t passed[PASS * (GROUP + 1)], totals[TAPS * MOST_CHANNELS];
    const Job *job = &given;
    const Share share = share_of(job);
    const int item = get_local_id(0), block = job->block.value;
    const int across = job->sweep[X].tap_blocks, down = job->sweep[Y].tap_blocks;
    const int tap[3] = {share.tap_block / across / down, share.tap_block / across % down * TAPS_Y,
                        share.tap_block % across * TAPS_X};
    ROLLED for (int index = item; index < SUMS * block; index += GROUP) totals[index] = 0;

    sum_t sums[SUMS];
    EACH(i, SUMS) sums[i] = 0;
    ROLLED for (int first = 0; first < job->steps; first += BLOCK_STEPS) {
        ROLLED for (int step = first; step < min(first + BLOCK_STEPS, job->steps); step++) {
            const Tile tile = tile_at(job, &share, step);
            sum_t fresh[SUMS];
            EACH(i, SUMS) fresh[i] = SHORT_SUMS ? 0 : sums[i];
            add_tile(fresh, job, &tile, span_of(job, &tile, source, 0, tap), grid);
            EACH(i, SUMS) sums[i] = SHORT_SUMS ? sums[i] + fresh[i] : fresh[i];
        }
        EACH(pass, (SUMS + PASS - 1) / PASS) {
            EACH(i, PASS) if (pass * PASS + i < SUMS) passed[i * (GROUP + 1) + item] = sums[pass * PASS + i];
            barrier(CLK_LOCAL_MEM_FENCE);
            add_workers(totals + pass * PASS * block, job, passed, min(PASS, SUMS - pass * PASS));
            barrier(CLK_LOCAL_MEM_FENCE);
            EACH(i, PASS) if (pass * PASS + i < SUMS)
                sums[pass * PASS + i] = share.worker == 0 ? passed[i * (GROUP + 1) + item] : 0;
        }
    }

    filter += job->filter.offset + share.chunk * job->part_stride + tap[0] * job->axis[0].filter;
    const int count = min(block * WIDTH, job->channels - share.first_channel) * TAPS;
    ROLLED for (int index = item; index < count; index += GROUP) {
        const int channel = index / TAPS, within_block = index % TAPS;
        const int tap_y = tap[Y] + within_block / TAPS_X, tap_x = tap[X] + within_block % TAPS_X;
        const index_t at = (share.first_channel + channel) * (index_t)job->filter.channel +
                           tap_y * (index_t)job->axis[Y].filter + tap_x * (index_t)job->axis[X].filter;
        if (tap_x < job->axis[X].taps)
            STORE(RESULT, filter + at, totals[(within_block * WIDTH + channel % WIDTH) * block + channel / WIDTH]);
    }
}
