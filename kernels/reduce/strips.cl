/* A CPU's norm of groups of channels that lie last: destination = AFTER(BODY's value, normalised).
 *
 * A work-item takes a strip: some whole groups of channels, at every pixel of an image. So it needs
 * no other's sums, and finds the strip in its cache when it stores. The passes are those of rows.cl.
 * The traversal's axes are a strip's channels, those that number the strips, and the pixels.
 *
 * CENTRES 1 to subtract the mean
 * COLUMNS packets across a strip, at most
 */

#include "common/sums.cl"
#include "map/traversal.cl"

#define PIXELS (RANK - 1)
#define BATCH 8 /* pixels that are added before a total is */

typedef VECTOR(TOTAL, WIDTH) totals_t;
typedef LANES(TOTAL) Totals;

typedef struct {
    totals_t total[COLUMNS], rest[COLUMNS];
} Sums;

#define EACH_COLUMN _Pragma("nounroll") for (int column = 0; column < columns; column++)
#define EACH_BATCH(end) for (index_t batch = 0; batch < end; batch += BATCH)
#define EACH_PIXEL(end) _Pragma("nounroll") for (index_t pixel = batch; pixel < min(batch + BATCH, end); pixel++)
#define PREFETCH_BATCH(v) PREFETCH(view##v + at.of[v] + BATCH * walk->axis[PIXELS].stride[v])
#define READ \
    const Offsets at = stepped(stepped(start, walk, 0, column), walk, PIXELS, pixel); \
    Fetched fetched; \
    Totals values; \
    PREFETCH_BATCH(1); \
    BODY_READS(FETCH) \
    { EVALUATE(BODY, values) }

INLINE void clear(Sums *sums, int columns) {
    EACH_COLUMN sums->total[column] = sums->rest[column] = 0;
}

INLINE void accumulate(Sums *sums, int column, totals_t batch) {
    sums->rest[column] += batch;
    BANK(totals_t, sums->total[column], sums->rest[column]);
}

/* Each channel's total becomes the mean over its group, of `run` channels at so many pixels. */
INLINE void average_groups(Sums *sums, int columns, int run, index_t pixels) {
    TOTAL *const channels = (TOTAL *)sums->total;
    for (int first = 0; first < columns * WIDTH; first += run) {
        TOTAL total = 0, rest = 0;
        for (int i = first; i < first + run; i++) {
            rest += channels[i];
            BANK(TOTAL, total, rest);
        }
        for (int i = first; i < first + run; i++) channels[i] = total / ((TOTAL)pixels * run);
    }
}

KERNEL strips(VIEW_PARAMETERS, const int run, const long sampled, const TOTAL epsilon) {
    if (get_local_id(0)) return; /* or PoCL 7.1 may run a loop's last turn twice */
    const Traversal *walk = &traversal;
    const int columns = walk->axis[0].count;
    const index_t pixels = walk->axis[PIXELS].count, sample = sampled;
    const Offsets start = advanced(origin(walk), walk, 1, PIXELS, get_global_id(0));
    Sums centres, offsets, squares;
    clear(&centres, columns), clear(&offsets, columns), clear(&squares, columns);

#if CENTRES
    EACH_BATCH(sample) EACH_COLUMN {
        totals_t part = 0;
        EACH_PIXEL(sample) {
            READ
            part += values.whole;
        }
        accumulate(&centres, column, part);
    }
    average_groups(&centres, columns, run, sample);
#endif

    EACH_BATCH(pixels) EACH_COLUMN {
        totals_t part = 0, part_squares = 0;
        EACH_PIXEL(pixels) {
            READ
            const totals_t value = values.whole - centres.total[column];
            part += value, part_squares += value * value;
        }
        if (CENTRES) accumulate(&offsets, column, part);
        accumulate(&squares, column, part_squares);
    }
    if (CENTRES) average_groups(&offsets, columns, run, pixels);
    average_groups(&squares, columns, run, pixels);

    totals_t factors[COLUMNS];
    EACH_COLUMN {
        const totals_t variance = squares.total[column] - offsets.total[column] * offsets.total[column];
        factors[column] = rsqrt((variance < 0 ? 0 : variance) + epsilon);
    }
    EACH_BATCH(pixels) EACH_COLUMN EACH_PIXEL(pixels) {
        READ
        const Totals own = {(values.whole - centres.total[column] - offsets.total[column]) * factors[column]};
        Lanes0 result;
        PREFETCH_BATCH(0);
        AFTER_READS(FETCH)
        EVALUATE(AFTER, result)
        store0(view0, at.of[0], walk->lane_stride[0], result.whole);
    }
}
