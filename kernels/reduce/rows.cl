/* Softmax and the norms: destination = AFTER(BODY's value, scaled by the statistics of its row).
 *
 * A team passes over its row three times. It finds a centre: the maximum, or about the mean. It
 * sums the exponentials, or the values and their squares, relative to that centre, so that a large
 * mean costs no precision. Then it stores (value - centre - offset) * factor.
 *
 * FORM    SOFTMAX, LOG_SOFTMAX, NORMALIZE or RMS
 * STAGE   WHOLE does all that. PART stops after the sums, and stores planes of centres, sums,
 *         squares and counts. MERGE reads those, and stores planes of centres, offsets and factors
 * LOWEST  the least finite value
 * CACHE   steps whose values a work-item keeps between the passes, or 0 to read them again
 * SAMPLED the centre of a row that is read again comes from one in so many cells
 */

#if GROUP <= 256
#define SPARES_REGISTERS
#endif
#include "reduce/teams.cl"

#define SOFTMAX 0
#define LOG_SOFTMAX 1
#define NORMALIZE 2
#define RMS 3

#define WHOLE 0
#define PART 1
#define MERGE 2

typedef struct {
    long cells; /* in a row */
    long next_row; /* cells from a term of view 1 to one that the next turn reads */
    long read_plane, stored_plane;
    long copies; /* of a merged result, side by side */
} Job;

/* A NaN reaches the result through the sum. */
#define LARGER(a, b) (GROUP > 1 ? fmax(a, b) : (a) > (b) ? (a) : (b))

#if CACHE && GROUP > 1
#define STEPS CACHE /* and BATCH too, so that the cache stays in registers */
#define SLOT b
#else
#define STEPS steps
#define SLOT (batch + b)
#endif
/* The destination is fetched during the exponentials. A norm's sums wait for memory as it is. */
#define PREFETCHES_EARLY (CACHE && (FORM <= LOG_SOFTMAX || !ALONG))
#define TERM const Term term = term_of(walk, member, batch + b)
#define PLANE(i) widen1(fetch1(view1, term.at.of[1] + (i) * (index_t)job.read_plane, walk->lane_stride[1]))
#define STORE_PLANE(i, values) \
    store0(view0, member->at.of[0] + copy + (i) * (index_t)job.stored_plane, walk->lane_stride[0], values)

DEFINE_FOLD(team_maximum, LARGER)

INLINE totals_t exponential(const Traversal *walk, totals_t power) {
    const Totals own = {power};
    Totals result;
    APPLY(result, EXPONENTIAL_CALL);
    return result.whole;
}

/* The cells in a part's terms. The lanes lie along the first axis of the terms, if along any. */
INLINE TOTAL cells_of(const Traversal *walk, const Member *member) {
    const index_t packets = walk->axis[KEPT_RANK].count, terms = member->end - member->first;
    if (!ALONG) return terms;
    const index_t row_ends = RAGGED ? member->end / packets - member->first / packets : 0;
    return terms * WIDTH - row_ends * (packets * WIDTH - (index_t)walk->lane_count);
}

KERNEL rows(VIEW_PARAMETERS, const Teams teams, const Job job, const TOTAL epsilon) {
    const Traversal *walk = &traversal;
    DECLARE_SHARES
    totals_t cache[CACHE ? CACHE : 1];
    EACH_TURN {
        Member me = member_of(walk, &teams, turn);
        const Member *member = &me;
        const index_t steps = steps_of(member, &teams);

        totals_t centre = 0;
#if FORM <= LOG_SOFTMAX
        centre = LOWEST; /* finite, so that a part of nothing but -inf sums to zero */
        EACH_STRETCH(STEPS) {
            READ_BATCH(-INFINITY)
            EACH_OF_STRETCH(STEPS) {
                TERM;
                const totals_t values = READ;
                if (CACHE) cache[SLOT] = values;
                centre = LARGER(values, centre);
            }
        }
        centre = team_maximum(centre, member, shares);
#elif FORM == NORMALIZE
        /* The mean of a sample is within sqrt(SAMPLED) standard deviations of the whole's. */
        const index_t sample = CACHE && GROUP > 1 ? CACHE : STAGE == MERGE ? steps : (steps + SAMPLED - 1) / SAMPLED;
        Sum first = {(running_t)0, (running_t)0};
        EACH_BATCH(sample) {
            totals_t part = 0;
            EACH_OF_BATCH(sample) {
                TERM;
                const totals_t values = READ;
                if (CACHE && GROUP > 1) cache[SLOT] = values;
                part += STAGE == MERGE ? counted_once(values * PLANE(3), term.repeats, 0) : values;
            }
            accumulate(&first, part);
        }
        const index_t taken = GROUP > 1 ? (sample + BATCH - 1) / BATCH * BATCH : sample;
        const TOTAL sampled = (TOTAL)taken * (TOTAL)(member->size * (ALONG ? WIDTH : 1));
        centre = total_of(first, member, shares) * (1 / (STAGE == MERGE ? (TOTAL)job.cells : sampled));
#endif

        Sum sum = {(running_t)0, (running_t)0}, squares = {(running_t)0, (running_t)0};
        EACH_BATCH(STEPS) {
            totals_t part = 0, part_squares = 0;
#if !CACHE
            READ_BATCH(-INFINITY)
#endif
            EACH_OF_BATCH(STEPS) {
                TERM;
#if CACHE && (FORM <= LOG_SOFTMAX || (FORM == NORMALIZE && GROUP > 1))
                totals_t values = cache[SLOT] - centre;
#else
                totals_t values = READ - centre;
#endif
                PREFETCH(view1 + term.at.of[1] + (CACHE && ALONG ? job.next_row : teams.ahead));
                if (PREFETCHES_EARLY) PREFETCH(view0 + term.at.of[0]);
                if (CACHE && FORM != SOFTMAX) cache[SLOT] = values;
                const indices_t is_largest = values == 0;
                if (FORM <= LOG_SOFTMAX) values = exponential(walk, values);
                if (CACHE && FORM == SOFTMAX) cache[SLOT] = values;
                totals_t square = values * values;
                if (FORM == LOG_SOFTMAX) {
                    /* The largest cells are counted in place of squares: their ones would round
                     * a tiny sum away. */
                    const totals_t ones = STAGE == MERGE ? PLANE(2) : (totals_t)1;
                    const totals_t rest = STAGE == MERGE ? PLANE(1) : (totals_t)0;
                    square = is_largest ? ones : (totals_t)0;
                    values = is_largest ? rest : STAGE == MERGE ? values * (rest + ones) : values;
                } else if (STAGE == MERGE && FORM == SOFTMAX) {
                    values *= PLANE(1);
                } else if (STAGE == MERGE) {
                    square = PLANE(2) + values * (2 * PLANE(1) + PLANE(3) * values);
                    values = PLANE(1) + PLANE(3) * values;
                }
                if (SKEWED) { /* other rows' cells were read as -inf */
                    part += values, part_squares += square;
                } else if (GROUP == 1) {
                    part += counted_once(values, term.repeats, 0);
                    part_squares += counted_once(square, term.repeats, 0);
                } else if (!term.repeats) {
                    part += values, part_squares += square;
                }
            }
            accumulate(&sum, part);
            accumulate(&squares, part_squares);
        }
        const totals_t total = FORM == RMS ? (totals_t)0 : total_of(sum, member, shares);
        const totals_t total_squares =
            FORM == SOFTMAX ? (totals_t)0 : total_of(squares, member, shares);

#if STAGE == PART
        if (member->is_live && member->rank == 0) {
            const int copy = 0;
            STORE_PLANE(0, centre);
            STORE_PLANE(1, total);
            STORE_PLANE(2, total_squares);
            STORE_PLANE(3, (totals_t)cells_of(walk, member));
        }
#else
        const TOTAL share = 1 / (TOTAL)job.cells;
        const Totals totals = {total}, seconds = {total_squares};
        Totals offsets = {(totals_t)0}, factors = {(totals_t)1};
        UNROLL for (int i = 0; i < (ALONG ? 1 : WIDTH); i++) {
            if (FORM == SOFTMAX) factors.lane[i] = 1 / totals.lane[i];
            if (FORM == LOG_SOFTMAX) offsets.lane[i] = log1p(totals.lane[i] + (seconds.lane[i] - 1));
            if (FORM <= LOG_SOFTMAX) continue;
            offsets.lane[i] = totals.lane[i] * share;
            const TOTAL variance = seconds.lane[i] * share - offsets.lane[i] * offsets.lane[i];
            factors.lane[i] = rsqrt((variance < 0 ? 0 : variance) + epsilon);
        }
        const totals_t offset = ALONG ? (totals_t)offsets.lane[0] : offsets.whole;
        const totals_t factor = ALONG ? (totals_t)factors.lane[0] : factors.whole;
#if STAGE == MERGE
        for (int copy = member->rank; member->is_live && copy < job.copies; copy += member->size) {
            STORE_PLANE(0, centre);
            STORE_PLANE(1, offset);
            STORE_PLANE(2, factor);
        }
#else
#if CACHE * WIDTH > 32 && defined(__NV_CL_C_VERSION)
        /* Or else the compiler would keep every term's offsets from the first pass, and spill. */
        asm volatile("shfl.sync.bfly.b32 %0, %0, 0, 31, -1;" : "+r"(me.rank));
#endif
        EACH_STRETCH(STEPS) {
#if !CACHE
            /* On a GPU, a batch's loads must come before its first store. */
            totals_t again[GROUP > 1 ? BATCH : 1];
            READ_BATCH(-INFINITY)
            if (GROUP > 1) EACH_OF_BATCH(STEPS) {
                TERM;
                again[b] = READ;
            }
#endif
            EACH_OF_STRETCH(STEPS) {
                TERM;
#if CACHE
                const totals_t values = cache[SLOT];
#else
                totals_t values = (GROUP > 1 ? again[b] : READ) - centre;
                if (FORM == SOFTMAX) values = exponential(walk, values);
#endif
                if (!PREFETCHES_EARLY) PREFETCH(view0 + term.at.of[0] + teams.ahead);
                const Totals own = {(values - offset) * factor};
                const Offsets at = term.at;
                Fetched fetched;
                Lanes0 result;
                FETCH_IN_BOUNDS(AFTER)
                EVALUATE(AFTER, result)
                if (GROUP == 1 || (member->is_live && term.repeats < (SKEWED ? 1 : WIDTH)))
                    store0(view0, at.of[0], walk->lane_stride[0], result.whole);
#if SKEWED
                else if (member->is_live) store_all_but0(view0, at.of[0], term.repeats, result.whole);
#endif
            }
        }
#endif
#endif
    }
}
