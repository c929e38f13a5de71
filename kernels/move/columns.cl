/* Between an image and its columns, which hold each window's cells. See columns.py.
 *
 * A step takes WIDTH channels of one pixel, through all its taps.
 *
 * TO_COLUMNS       1 for im2col, 0 for col2im
 * SOURCE, RESULT   element types; the columns of col2im have an accumulator's
 * RANK             spatial axes; they are the last of the three in a Job
 * GROUP            work-items in a group. With 1, packets need no alignment
 * STEPS            per work-item
 */

#include "common/sums.cl"
#include "common/windows.cl"
#include "epilogue/epilogue.cl"

#define IN_FLIGHT (GROUP > 1 ? 4 : 1) /* taps whose loads are issued before any is used */
#define BLOCK_ROUNDS (SHORT_TERMS / IN_FLIGHT)

typedef struct {
    Divisor pixels; /* what the index counts: cells for col2im, positions for im2col */
    int size, positions, taps, stride, dilation, padding;
    /* With g = gcd(stride, dilation): g, stride / g, dilation / g and its inverse modulo that. */
    Divisor common, period, reach;
    int inverse;
} Window;

typedef struct {
    View image, columns;
    long tap[3], count;
    Window window[3];
    Divisor inner_packets, outer_packets, groups; /* one of the first two is 1 */
    int channels, source_packets, result_packets, unused;
} Job;

typedef struct {
    long image, columns; /* of the first channel, at pixel 0 */
    int pixel[3], channel, lanes;
} Step;

#define EACH_AXIS(a) UNROLL for (int a = 3 - RANK; a < 3; a++)
#define EACH_LANE(i) UNROLL for (int i = 0; i < WIDTH; i++)

typedef VECTOR(STORAGE(SOURCE), WIDTH) loaded_t;
typedef PACKET(RESULT, WIDTH) Stored;

INLINE Step step_at(const Job *job, index_t index) {
    Step step = {0, 0, {0, 0, 0}, 0, 0};
    int packet = next_digit(&index, job->inner_packets);
    UNROLL for (int a = 2; a >= 3 - RANK; a--)
        step.pixel[a] = next_digit(&index, job->window[a].pixels);
    packet += next_digit(&index, job->outer_packets);
    const int group = next_digit(&index, job->groups), channel = packet * WIDTH;
    const View image = job->image, columns = job->columns;
    step.image = image.offset + index * image.outer + group * image.group + channel * image.channel;
    step.columns = index * columns.outer + group * columns.group + channel * columns.channel;
    step.channel = group * job->channels + channel;
    step.lanes = min(job->channels - channel, WIDTH);
    return step;
}

/* Left alone, a CPU's compiler uses a gather instruction, which is several times slower on Zen. */
#if GROUP > 1
#define SINGLY(T, cells) cells
#else
#define SINGLY(T, cells) ((global const volatile STORAGE(T) *)cells)
#endif

/* Lanes past the last channel repeat it, which needs no branch. */
INLINE loaded_t load_lanes(global const STORAGE(SOURCE) *cells, long stride, int lanes,
                           bool packets) {
    if (packets && lanes == WIDTH) return READ_PACKET(SOURCE, cells);
    PACKET(SOURCE, WIDTH) loaded;
    EACH_LANE(i) loaded.lane[i] = SINGLY(SOURCE, cells)[min(i, lanes - 1) * stride];
    return loaded.whole;
}

INLINE void store_lanes(global STORAGE(RESULT) *cells, long stride, int lanes, bool packets,
                        Stored stored) {
    if (packets && lanes == WIDTH) WRITE_PACKET(RESULT, cells, stored.whole);
    else EACH_LANE(i) if (i < lanes) cells[i * stride] = stored.lane[i];
}

#define EACH_STEP(index) \
    for (index_t index = (index_t)get_global_id(0) * STEPS, \
                 end = min((long)index + STEPS, job.count); \
         index < end; index++)

#if TO_COLUMNS

INLINE int cell_of(Window w, int position, int tap) {
    return position * w.stride + tap * w.dilation - w.padding;
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void im2col(global const STORAGE(SOURCE) *restrict image, global STORAGE(RESULT) *restrict columns,
            const Job job) {
    EACH_STEP(index) {
        const Step step = step_at(&job, index);
        long first = step.columns;
        EACH_AXIS(a) first += step.pixel[a] * job.columns.axis[a];
        int tap[2];
        for (tap[0] = 0; tap[0] < (RANK > 2 ? job.window[0].taps : 1); tap[0]++)
        for (tap[1] = 0; tap[1] < (RANK > 1 ? job.window[1].taps : 1); tap[1]++) {
            long from = step.image, to = first;
            bool inside = true;
            UNROLL for (int a = 3 - RANK; a < 2; a++) {
                const int cell = cell_of(job.window[a], step.pixel[a], tap[a]);
                inside &= (uint)cell < (uint)job.window[a].size;
                from += cell * job.image.axis[a];
                to += tap[a] * job.tap[a];
            }
            const Window w = job.window[2];
            for (int base = 0; base < w.taps; base += IN_FLIGHT) {
                Stored cells[IN_FLIGHT];
                UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
                    const int cell = cell_of(w, step.pixel[2], min(base + i, w.taps - 1));
                    cells[i].whole = 0;
                    if (inside && base + i < w.taps && (uint)cell < (uint)w.size)
                        cells[i].whole =
                            load_lanes(image + from + cell * job.image.axis[2],
                                       job.image.channel, step.lanes, job.source_packets);
                }
                UNROLL for (int i = 0; i < IN_FLIGHT; i++)
                    if (base + i < w.taps)
                        store_lanes(columns + to + (base + i) * job.tap[2], job.columns.channel,
                                    step.lanes, job.result_packets, cells[i]);
            }
        }
    }
}

#else

/* The windows that hold a cell, as a count and the column offsets of the first and between two. */
typedef struct {
    int count;
    long first, step;
} Hits;

INLINE Hits hits_of(int cell, Window w, long position_stride, long tap_stride) {
    Hits hits = {0, 0, w.period.value * tap_stride - w.reach.value * position_stride};
    int shifted = cell + w.padding;
    if (take_digit(&shifted, w.common)) return hits;
    int quotient = shifted;
    int tap = take_digit(&quotient, w.period);
    if (w.inverse != 1) tap = (long)tap * w.inverse % w.period.value;
    if (tap >= w.taps || tap * w.reach.value > shifted) return hits;
    const int position = divide(shifted - tap * w.reach.value, w.period);
    const int skipped = position < w.positions ? 0 : divide(position - w.positions, w.reach) + 1;
    hits.count = min(divide(w.taps - 1 - tap, w.period), divide(position, w.reach)) + 1 - skipped;
    hits.first = position * position_stride + tap * tap_stride + skipped * hits.step;
    return hits;
}

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void col2im(global const STORAGE(SOURCE) *restrict columns, global STORAGE(RESULT) *restrict image,
            EPILOGUE_PARAMETERS, const Job job) {
    const Epilogue epilogue = EPILOGUE_ARGUMENTS;
    EACH_STEP(index) {
        const Step step = step_at(&job, index);
        Hits hits[3] = {{1, 0, 0}, {1, 0, 0}, {1, 0, 0}};
        long first = step.columns, cell = step.image;
        EACH_AXIS(a) {
            hits[a] = hits_of(step.pixel[a], job.window[a], job.columns.axis[a], job.tap[a]);
            first += hits[a].first;
            cell += step.pixel[a] * job.image.axis[a];
        }
        loaded_t blocks = 0, block = 0;
        int rounds = 0;
        for (int d = 0; d < hits[0].count; d++)
        for (int h = 0; h < hits[1].count; h++)
        for (int w = 0; w < hits[2].count; w += IN_FLIGHT) {
            const long row = first + d * hits[0].step + h * hits[1].step;
            loaded_t term[IN_FLIGHT];
            UNROLL for (int i = 0; i < IN_FLIGHT; i++) {
                term[i] = 0;
                if (w + i < hits[2].count)
                    term[i] = load_lanes(columns + row + (w + i) * hits[2].step,
                                         job.columns.channel, step.lanes, job.source_packets);
            }
            UNROLL for (int i = 0; i < IN_FLIGHT; i++) block += term[i];
            if (++rounds % BLOCK_ROUNDS == 0) BANK(loaded_t, blocks, block);
        }
        PACKET(SOURCE, WIDTH) total = {blocks + block};
        APPLY_EPILOGUE(&epilogue, 1, EACH_LANE(i) if (i < step.lanes), total.lane[i],
                       LOAD(RESULT, bias + step.channel + i), LOAD(RESULT, addend + cell + i * job.image.channel),
                       cell + i * job.image.channel, 0, 1);
        Stored sums;
        EACH_LANE(i) ENCODE(RESULT, &sums.lane[i], total.lane[i]);
        store_lanes(image + cell, job.image.channel, step.lanes, job.result_packets, sums);
    }
}

#endif
