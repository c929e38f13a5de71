/* Squeeze-and-excitation of channels-last samples: what both devices' kernels share. See gate.py.
 *
 * Both kernels cut a sample into the same tiles, each a span of positions by a slice of channels.
 * The first product is linear, so `squeeze` multiplies each tile's own sums by its slice of the
 * weights, and leaves one part of every hidden unit. `excite` adds the parts up, works out the
 * gates of its slice, and applies them to its tile.
 *
 * INPUT, RESULT, WIDTH, GROUP   as in lanes.cl, with one type for all. WIDTH divides the channels
 * MOST_COLUMNS                  vectors in a slice
 * HAS_OTHER                     1 if the last expression reads one more tensor of x's shape
 *
 * The expressions are rendered as `hidden_1`, `gate_1` or `gate_WIDTH`, and `gated_WIDTH`.
 */

#include "common/lanes.cl"
#include "common/sums.cl"

#define MOST_HIDDEN 256
#define MOST_NUMBERS 8

typedef struct {
    int positions, vectors, hidden; /* of a sample */
    int span, columns;              /* of a tile: its positions and its vectors */
    int spans, slices;
    int has_first_bias, has_second_bias;
    uint hidden_numbers[MOST_NUMBERS], gate_numbers[MOST_NUMBERS], gated_numbers[MOST_NUMBERS];
} Job;

typedef struct {
    long start;  /* of its first cell, in x */
    long sample;
    int channel; /* its first */
    int positions, columns;
} Tile;

typedef global const input_t *restrict source_t;

/* Each matrix of weights has a row of channels for every hidden unit. */
#define SQUEEZE_PARAMETERS source_t x, source_t weights, global float *restrict parts, const Job job
#define EXCITE_PARAMETERS \
    source_t x, source_t other, global const float *restrict parts, source_t first_bias, \
    source_t weights, source_t second_bias, global result_t *restrict y, const Job job

#define LANES_AT(cells) widen_input(fetch_input(cells, 1, WIDTH))
#define CHANNELS (job.vectors * WIDTH)

#if HAS_OTHER
#define GATED(gates, at) PASTE(gated_, WIDTH)(gates, LANES_AT(x + (at)), LANES_AT(other + (at)), job.gated_numbers)
#else
#define GATED(gates, at) PASTE(gated_, WIDTH)(gates, LANES_AT(x + (at)), job.gated_numbers)
#endif

INLINE Tile own_tile(const Job *job) {
    const uint index = get_group_id(0), slice = index % job->slices, rest = index / job->slices;
    const long sample = rest / job->spans;
    const int position = rest % job->spans * job->span, column = slice * job->columns;
    const Tile tile = {
        ((sample * job->positions + position) * job->vectors + column) * WIDTH, sample, column * WIDTH,
        min(job->span, job->positions - position), min(job->columns, job->vectors - column)};
    return tile;
}

INLINE float sum_of_lanes(lanes_t values) {
    Lanes sums = {values};
    UNROLL for (int count = WIDTH / 2; count > 0; count /= 2)
        EACH_LANE(i) if (i < count) sums.lane[i] += sums.lane[i + count];
    return sums.lane[0];
}

/* `sum` is over all parts. Dividing last keeps whole means exact. */
INLINE float hidden_unit(const Job *job, float sum, source_t bias, int unit) {
    const float mean = quotient_1(sum, job->positions, 0);
    return hidden_1(job->has_first_bias ? mean + LOAD(INPUT, bias + unit) : mean, job->hidden_numbers);
}
