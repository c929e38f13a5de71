/* A widening convolution and the depthwise one after it, in float32 on a CPU. See expansion.py.
 *
 * A work-item takes a slice of the channels through a box of the result. The rows of the wide
 * tensor between the two convolutions exist only in a ring, which stays in the nearest caches.
 *
 * WIDTH, VECTORS   lanes in a vector, and vectors in a slice
 * PIXELS           that either convolution keeps in registers
 * TAPS, STRIDE     of the depthwise filter, along both axes
 * RING_COLUMNS     pixels in a row of the ring, padding included
 * STEM_TAPS        0 if the first convolution is 1x1, of a channels-last x. Otherwise it is a
 *                  network's stem: a window of that size and of STEM_STRIDE, over a few planes
 * LINES, PITCH     the rows of x that such a window covers, and the floats in a copy of each
 *
 * The activations are rendered as `expanded_WIDTH` and `filtered_WIDTH`.
 */

#define INPUT f32
#define RESULT f32
#define GROUP 1
#define WIDE 0
#include "common/lanes.cl"
#include "common/sums.cl"

#define MOST_NUMBERS 8
#define SLICE (VECTORS * WIDTH)
#define RING_ROWS (TAPS + 1) /* one more, which a tile of pixels may run into */
#define LINE 16              /* floats in a cache line */
#define EACH_PIXEL(p) UNROLL for (int p = 0; p < PIXELS; p++)
#define EACH_VECTOR(v) UNROLL for (int v = 0; v < VECTORS; v++)

typedef struct {
    int size, padding;      /* of the input, and before it */
    int positions;          /* of the result */
    int box, boxes;         /* positions in a box, and how many there are */
} Axis;

typedef struct {
    Axis down, across;
    int height, width, top, left;   /* a stem's planes, and the padding before them */
    int channels, features, slices; /* a stem's channels are the terms of its window */
    int has_first_bias, has_second_bias;
    uint first_numbers[MOST_NUMBERS], second_numbers[MOST_NUMBERS];
} Job;

/* A box along one axis. */
typedef struct {
    int first, count; /* of its positions */
    int origin;       /* the first cell of the first window, which may be padding */
    int start, end;   /* of the input's cells that it reads */
} Extent;

INLINE Extent take_extent(const Axis *axis, long *index) {
    const int first = *index % axis->boxes * axis->box, count = min(axis->box, axis->positions - first);
    const int origin = first * STRIDE - axis->padding;
    const Extent extent = {first, count, origin, max(origin, 0), min(origin + (count - 1) * STRIDE + TAPS, axis->size)};
    *index /= axis->boxes;
    return extent;
}

INLINE local lanes_t *ring_row(local lanes_t *ring, int row) {
    return ring + (uint)row % RING_ROWS * (RING_COLUMNS * VECTORS);
}

#if STEM_TAPS
typedef local const float *pixel_t;
#define TERM(channel) ((channel) + (uint)(channel) / STEM_TAPS * (PITCH - STEM_TAPS))

/* Copies the cells that a row's windows cover. Those in the padding at its sides stay zero. */
INLINE void copy_lines(const Job *job, global const float *x, int row, const Extent *across, local float *lines) {
    const int origin = across->start * STEM_STRIDE - job->left, start = max(origin, 0);
    const int count = min((across->end - 1) * STEM_STRIDE - job->left + STEM_TAPS, job->width) - start;
    for (int line = 0; line < LINES; line++) {
        const int own = row * STEM_STRIDE - job->top + line % STEM_TAPS;
        const bool is_inside = own >= 0 && own < job->height;
        global const float *cells = x + ((long)(line / STEM_TAPS) * job->height + is_inside * own) * job->width + start;
        local float *copy = lines + line * PITCH + start - origin;
        int i = 0;
        for (; is_inside && i + WIDTH <= count; i += WIDTH) PASTE(vstore, WIDTH)(LOAD_LANES(f32, cells + i), 0, copy + i);
        for (; i < count; i++) copy[i] = is_inside ? cells[i] : 0;
    }
}
#else
typedef global const float *pixel_t;
#define TERM(channel) (channel)
#endif

/* The first convolution of PIXELS pixels. Each step fetches a line from `ahead` into the cache. */
INLINE void expand(const Job *job, const pixel_t *pixels, local lanes_t *const *targets,
                   global const float *weights, const lanes_t *bias, global const float *ahead) {
    for (int first = 0; first < job->channels; first += SHORT_TERMS) {
        const long end = min(first + SHORT_TERMS, job->channels);
        lanes_t sums[PIXELS][VECTORS];
        EACH_PIXEL(p) EACH_VECTOR(v) sums[p][v] = first ? 0 : bias[v];
        ROLLED for (long channel = first; channel < end; channel++, weights += SLICE, ahead += LINE) {
            lanes_t row[VECTORS];
            EACH_VECTOR(v) row[v] = LOAD_LANES(f32, weights + v * WIDTH);
            PREFETCH(ahead);
            EACH_PIXEL(p) EACH_VECTOR(v) sums[p][v] = fma((lanes_t)pixels[p][TERM(channel)], row[v], sums[p][v]);
        }
        if (first) EACH_PIXEL(p) EACH_VECTOR(v) sums[p][v] += targets[p][v];
        if (end < job->channels) EACH_PIXEL(p) EACH_VECTOR(v) targets[p][v] = sums[p][v];
        else EACH_PIXEL(p) EACH_VECTOR(v) targets[p][v] = PASTE(expanded_, WIDTH)(sums[p][v], job->first_numbers);
    }
}

/* One vector of a row of the result, without its first `skipped` lanes. */
INLINE void filter_row(const Job *job, local lanes_t *ring, int top, int count, global const float *weights,
                       lanes_t bias, global float *y, int skipped) {
    const int first_tap = max(-top, 0), end_tap = min(job->down.size - top, TAPS);
    const long features = job->features;
    for (int column = 0; column < count; column += PIXELS) {
        lanes_t sums[PIXELS];
        EACH_PIXEL(p) sums[p] = bias;
        ROLLED for (int tap = first_tap; tap < end_tap; tap++) {
            local const lanes_t *cells = ring_row(ring, top + tap) + column * STRIDE * VECTORS;
            UNROLL for (int i = 0; i < TAPS; i++) {
                const lanes_t weight = LOAD_LANES(f32, weights + (tap * TAPS + i) * features);
                EACH_PIXEL(p) sums[p] = fma(cells[(p * STRIDE + i) * VECTORS], weight, sums[p]);
            }
        }
        EACH_PIXEL(p) sums[p] = PASTE(filtered_, WIDTH)(sums[p], job->second_numbers);
        EACH_PIXEL(p) if (column + p < count) store_result(y + (column + p) * features, 1, skipped, WIDTH, sums[p]);
    }
}

/* `first` is by slice, channel and lane. `second` is by tap and feature. */
GROUP_KERNEL expand_and_filter(global const float *restrict x, global const float *restrict first,
                               global const float *restrict first_bias, global const float *restrict second,
                               global const float *restrict second_bias, global float *restrict y, const Job job) {
    local lanes_t ring[RING_ROWS * RING_COLUMNS * VECTORS], spare[VECTORS];
    long index = get_group_id(0);
    const int slice = index % job.slices;
    index /= job.slices;
    const Extent across = take_extent(&job.across, &index), down = take_extent(&job.down, &index);
    /* The last slice moves back to fit, and stores only what the one before has not. */
    const int feature = min(slice * SLICE, job.features - SLICE), overlap = slice * SLICE - feature;
    const int panel = job.channels * SLICE;
#if STEM_TAPS
    local float lines[LINES * PITCH];
    for (int i = 0; i < LINES * PITCH; i++) lines[i] = 0;
    x += index * job.height * job.width * (LINES / STEM_TAPS);
#else
    x += index * job.down.size * job.across.size * job.channels;
#endif
    y += (index * job.down.positions * job.across.positions + across.first) * job.features + feature;
    first += (long)slice * panel;

    const int used = ((across.count + PIXELS - 1) / PIXELS * PIXELS - 1) * STRIDE + TAPS;
    lanes_t bias[VECTORS];
    EACH_VECTOR(v) {
        bias[v] = job.has_first_bias ? LOAD_LANES(f32, first_bias + feature + v * WIDTH) : 0;
        spare[v] = 0;
    }
    for (int row = 0; row < RING_ROWS; row++) {
        local lanes_t *cells = ring_row(ring, row);
        for (int i = 0; i < (across.start - across.origin) * VECTORS; i++) cells[i] = 0;
        for (int i = (across.end - across.origin) * VECTORS; i < used * VECTORS; i++) cells[i] = 0;
    }

    int row = down.start, column = across.start; /* of the next pixel to expand */
    int fetched = slice + 1 < job.slices ? 0 : panel; /* of the next slice's weights */
    for (int position = 0; position < down.count; position++) {
        const int top = down.origin + position * STRIDE;
        while (row < min(top + TAPS, down.end)) {
            pixel_t pixels[PIXELS];
            local lanes_t *targets[PIXELS];
#if STEM_TAPS
            if (column == across.start) copy_lines(&job, x, row, &across, lines);
            EACH_PIXEL(p) {
                pixels[p] = lines + (column + p - across.start) * STEM_STRIDE;
                targets[p] = column + p < across.end ? ring_row(ring, row) + (column + p - across.origin) * VECTORS : spare;
            }
            if ((column += PIXELS) >= across.end) column = across.start, row++;
#else
            const int end = min(top + RING_ROWS, down.end);
            if (column + PIXELS <= across.end) {
                EACH_PIXEL(p) {
                    pixels[p] = x + ((long)row * job.across.size + column + p) * job.channels;
                    targets[p] = ring_row(ring, row) + (column + p - across.origin) * VECTORS;
                }
                if ((column += PIXELS) == across.end) column = across.start, row++;
            } else {
                EACH_PIXEL(p) {
                    pixels[p] = row < end ? x + ((long)row * job.across.size + column) * job.channels : x;
                    targets[p] = row < end ? ring_row(ring, row) + (column - across.origin) * VECTORS : spare;
                    if (row < end && ++column == across.end) column = across.start, row++;
                }
            }
#endif
            expand(&job, pixels, targets, first, bias, first + (fetched < panel ? panel + fetched : 0));
            fetched = min(fetched + job.channels * LINE, panel);
        }
        global float *results = y + (long)(down.first + position) * job.across.positions * job.features;
        ROLLED for (int v = overlap / WIDTH; v < VECTORS; v++) {
            const int lane = v * WIDTH;
            const lanes_t own = job.has_second_bias ? LOAD_LANES(f32, second_bias + feature + lane) : 0;
            filter_row(&job, ring + v, top, across.count, second + feature + lane, own, results + lane,
                       max(overlap - lane, 0));
        }
    }
}
