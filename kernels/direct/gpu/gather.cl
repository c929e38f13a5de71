/* Depthwise forward and backward-data: each position gathers its own terms.
 *
 * LOOPED         1 if a sum may have more than one block of taps
 * RAGGED         1 if the last block on X may be short
 * SKIPS          1 to branch around rows of padding
 * STAGED         the most channels whose weights a work-group brings into local memory, or 0.
 *                Work-items along the channels would each read another line of the filter
 * ROUNDS_BFLOAT  1 if PTX can round the result
 */

#include "direct/gpu/tiles.cl"
#include "epilogue/epilogue.cl"

#define BLOCK_TERMS (SHORT_SUMS ? SHORT_TERMS : 256)
#define STAGED_AT_ONCE 8 /* a work-item waits once for all of their loads */
#define PITCH (STAGED + WIDTH)
#define EACH_SUM EACH(y, ROWS) EACH(x, RUN) EACH(lane, WIDTH)

typedef sum_t Sums[ROWS][RUN][WIDTH];
typedef VECTOR(ACCUMULATOR(INPUT), WIDTH) lanes_t;
typedef union {
    lanes_t whole;
    sum_t lane[WIDTH];
} Lanes;

/* One block of taps. */
typedef struct {
    global const input_t *filter;
    offset_t offset; /* of the first tap, in channel 0 */
    int taps_x;
    local lanes_t *staged;
} Weights;

INLINE Weights weights_at(const Job *job, const Tile *tile, global const input_t *filter, local lanes_t *staged,
                          int term, const int *tap) {
    Weights weights = {filter, job->filter.offset + term * (offset_t)job->filter.term,
                       RAGGED ? tile->phase[X].taps - tap[X] : TAPS_X, staged};
    EACH(a, 3) {
        const int first = tile->phase[a].tap + tap[a] * (PHASED ? job->axis[a].period : 1);
        weights.offset += first * (offset_t)job->axis[a].filter;
    }
    return weights;
}

INLINE void stage(Weights weights, const Job *job, const Share *share) {
    const int tap = get_local_id(0) % TAPS, step = GROUP / TAPS;
    const int count = min(job->block.value * WIDTH, job->channels - share->first_channel);
    if (get_local_id(0) >= step * TAPS || tap % TAPS_X >= weights.taps_x) return;
    const offset_t stride = job->filter.channel;
    const offset_t start = weights.offset + share->first_channel * stride +
                           tap / TAPS_X * (offset_t)job->axis[Y].filter + tap % TAPS_X * (offset_t)job->axis[X].filter;
    ROLLED for (int first = get_local_id(0) / TAPS; first < count; first += STAGED_AT_ONCE * step) {
        input_t found[STAGED_AT_ONCE];
        int channel[STAGED_AT_ONCE];
        EACH(i, STAGED_AT_ONCE) {
            channel[i] = first + i * step < count ? first + i * step : first;
            found[i] = *AT(const input_t, weights.filter, start, channel[i] * stride);
        }
        EACH(i, STAGED_AT_ONCE) ((local sum_t *)weights.staged)[tap * PITCH + channel[i]] = DECODE(INPUT, found + i);
    }
}

#define STAGE(weights, is_new) \
    if (STAGED) { \
        if (LOOPED) barrier(CLK_LOCAL_MEM_FENCE); \
        if (is_new) stage(weights, job, share); \
        barrier(CLK_LOCAL_MEM_FENCE); \
    }

INLINE Lanes weight(Weights weights, const Job *job, const Share *share, int tap_y, int tap_x) {
    Lanes values;
#if STAGED
    values.whole = weights.staged[(tap_y * TAPS_X + tap_x) * (PITCH / WIDTH) + share->packet];
#else
    const offset_t step_x = (offset_t)job->axis[X].filter * (PHASED && UP_X == 1 ? job->axis[X].period : 1);
    const offset_t tap = weights.offset + tap_y * (offset_t)job->axis[Y].filter + tap_x * step_x;
    EACH(lane, WIDTH) {
        const offset_t channel = ((share->idle ? 0 : share->channel) + lane) * (offset_t)job->filter.channel;
        values.lane[lane] = LOAD(INPUT, AT(const input_t, weights.filter, channel, tap));
    }
#endif
    return values;
}

INLINE void add_block(Sums sums, const Job *job, const Share *share, const Span span, Weights weights, bool is_new) {
    EACH_SPAN_ROW(span, !SKIPS || row_mask(job, &span, row), STAGE(weights, is_new),
        EACH(y, ROWS) if (MEETS_ROW(y)) EACH(tap, TAPS_X) if (tap < weights.taps_x) {
            const Lanes factor = weight(weights, job, share, TAP_Y(y), tap);
            EACH(x, RUN) if (MEETS_CELL(x, tap)) EACH(lane, WIDTH)
                sums[y][x][lane] = MULTIPLY_ADD(INPUT, CELL(x, tap, lane), factor.lane[lane], sums[y][x][lane]);
        })
}

INLINE result_t rounded(sum_t sum) {
    result_t cell;
#if ROUNDS_BFLOAT
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(cell) : "f"(sum));
#else
    ENCODE(RESULT, &cell, sum);
#endif
    return cell;
}

/* A position past the end reads the first one's, so that no load is conditional. */
INLINE sum_t addend_at(const Job *job, const Tile *tile, const Epilogue *epilogue, offset_t row, int x, int lane) {
    const int first = x / GRID_CELLS * GRID_CELLS;
    const offset_t column = has_position(job, tile, X, first) ? first * grid_step(job, X) : 0;
    GridBits bits;
    bits.whole = *AT(const GRID_WORDS, epilogue->addend, row, column);
    return DECODE(RESULT, &bits.cell[x - first][lane]);
}

/* Row by row, or the addends would take registers from every launch. */
INLINE void finish(Sums sums, const Job *job, const Tile *tile, global result_t *grid, const Epilogue *epilogue,
                   const result_t *biases) {
    EACH(y, ROWS) {
        if (y && !has_position(job, tile, Y, y)) return;
        const offset_t row = tile->grid + y * grid_step(job, Y);
        APPLY_EPILOGUE(epilogue, 1, EACH(x, RUN) EACH(lane, WIDTH), sums[y][x][lane], DECODE(RESULT, biases + lane),
                       addend_at(job, tile, epilogue, row, x, lane), row + x * grid_step(job, X) + lane, 0,
                       has_position(job, tile, X, x));
        EACH(i, RUN / GRID_CELLS) {
            GridBits bits;
            EACH(j, GRID_CELLS) EACH(lane, WIDTH) bits.cell[j][lane] = rounded(sums[y][i * GRID_CELLS + j][lane]);
            global GRID_WORDS *words = AT(GRID_WORDS, grid, row, i * GRID_CELLS * grid_step(job, X));
            if (!i || has_position(job, tile, X, i * GRID_CELLS)) *words = bits.whole;
        }
    }
}

#if ROLLS

/* Each row of cells ends one row of sums and begins another. The sums under way move up a place with
 * their first product, so the loop is short and needs no copies. */
INLINE void roll(const Job *job, const Share *share, Tile tile, const Span span, Weights weights, bool is_new,
                 global result_t *grid, const Epilogue *epilogue, const result_t *biases) {
    int row = 0;
    EACH(i, TAPS_Y - 1) row += row == i && !row_mask(job, &span, i);
    SourceBits bits[FETCHES];
    fetch_row(bits, job, &span, row);
    STAGE(weights, is_new)
    if (!tile.exists) return;
    Lanes factors[TAPS_Y][TAPS_X];
    EACH(tap_y, TAPS_Y) EACH(tap, TAPS_X) factors[tap_y][tap] = weight(weights, job, share, tap_y, tap);
    sum_t sums[TAPS_Y + 1][RUN][WIDTH];
    EACH(k, TAPS_Y + 1) EACH(x, RUN) EACH(lane, WIDTH) sums[k][x][lane] = 0;
    ROLLED for (const int end = rows_of(job, &tile) + TAPS_Y - 1; row < end; row++) {
        Cells cells;
        widen_row(cells, bits, job, &span, row);
        /* Without the branch, the compiler puts the loads off until after most of the products. */
        if (row_mask(job, &span, row + 1)) fetch_row(bits, job, &span, row + 1);
        EACH(k, TAPS_Y) EACH(tap, TAPS_X) EACH(x, RUN) EACH(lane, WIDTH)
            sums[k][x][lane] = MULTIPLY_ADD(INPUT, CELL(x, tap, lane), factors[TAPS_Y - 1 - k][tap].lane[lane],
                                            sums[tap ? k : k + 1][x][lane]);
        if (row < TAPS_Y - 1) continue;
        finish(sums, job, &tile, grid, epilogue, biases);
        tile.grid += grid_step(job, Y);
    }
}

#endif

/* A phased tile has its own count of taps on an axis that is not unrolled whole. */
#define EACH_TAP_BLOCK(a, up, length) \
    ROLLED for (tap[a] = 0; tap[a] < (up > 1 ? 1 : tile.phase[a].taps); tap[a] += length)

/* `source` is not restricted, so that its loads stay before the barrier. */
GROUP_KERNEL depthwise(global const input_t *source, global const input_t *restrict filter,
                       global result_t *restrict grid, EPILOGUE_PARAMETERS, const Job given) {
    local lanes_t staged[STAGED ? TAPS * PITCH / WIDTH : 1];
#if GROUP == 1
    if (get_local_id(0)) return; /* never, but it keeps PoCL 7 from peeling the loops: see docs/devices.md */
#endif
    const Job *job = &given;
    const Share share = share_of(job);
    const Epilogue epilogue = EPILOGUE_ARGUMENTS;
    result_t biases[WIDTH] = {0};
    if (epilogue.flags.has_bias && !share.idle) EACH(lane, WIDTH) biases[lane] = bias[share.channel + lane];
    ROLLED for (int step = 0; step < (ROLLS ? 1 : job->steps); step++) {
        const Tile tile = tile_at(job, &share, step);
        int term = 0, tap[3] = {0, 0, 0};
#define BLOCK span_of(job, &tile, source, term, tap), weights_at(job, &tile, filter, staged, term, tap)
#if ROLLS
        roll(job, &share, tile, BLOCK, true, grid, &epilogue, biases);
#else
        Sums sums;
        EACH_SUM sums[y][x][lane] = 0;
#if LOOPED
        Sums totals;
        EACH_SUM totals[y][x][lane] = 0;
        ROLLED for (int terms = 0; term < job->terms; term++)
        EACH_TAP_BLOCK(0, 1, 1) EACH_TAP_BLOCK(Y, UP_Y, TAPS_Y) EACH_TAP_BLOCK(X, UP_X, TAPS_X) {
            add_block(sums, job, &share, BLOCK, true);
            if ((terms += TAPS) < BLOCK_TERMS) continue;
            EACH_SUM BANK(sum_t, totals[y][x][lane], sums[y][x][lane]);
            terms = 0;
        }
        EACH_SUM sums[y][x][lane] += totals[y][x][lane];
#else
        add_block(sums, job, &share, BLOCK, step == 0);
#endif
        if (tile.exists) finish(sums, job, &tile, grid, &epilogue, biases);
#endif
    }
}
