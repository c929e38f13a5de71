/* The sums of FIRST's and of SECOND's values over some axes, in one pass over their operands.
 *
 * SHARE           if not 0, the centre is the mean of BODY over at least one in SHARE of a team's
 *                 terms, and the two expressions may read it
 * COMPENSATES     0 if the cells have so few bits that a work-item's roundings do not matter
 * EACH_RESULT(X)  X(number, element type) for each result. Its expression, AFTER and that number,
 *                 may read the centre, the sums and how many cells they cover
 *
 * All results lie as view 0 does, each from a start of its own.
 */

#include "reduce/teams.cl"

/* Expressions know these values as the operands with these numbers. */
#define centre lanes64
#define first_sum lanes65
#define second_sum lanes66
#define cell_count lanes67

#define FETCH_AHEAD(v) if (LIE##v == CONTIGUOUS) PREFETCH(view##v + at.of[v] + teams.ahead);
#define RESULT_PARAMETERS(r, T) , global STORAGE(T) *result##r, const long start##r
#define STORE_RESULT(r, T) { \
    LANES(ACCUMULATOR(T)) values; \
    AFTER##r##_READS(FETCH) \
    EVALUATE(AFTER##r, values) \
    EACH_LANE if (!ALONG || i == 0) \
        STORE(T, result##r + start##r + at.of[0] + i * lane_step, values.lane[i]); \
}

#define ADD_BATCH(repeats) { \
    totals_t first_part = 0, second_part = 0; \
    EACH_OF_BATCH(steps) { \
        const Term term = term_of(walk, &member, batch + b); \
        const Offsets at = term.at; \
        Fetched fetched; \
        Totals first, second; \
        FIRST_READS(FETCH) \
        SECOND_READS(FETCH) \
        SECOND_READS(FETCH_AHEAD) \
        EVALUATE(FIRST, first) \
        EVALUATE(SECOND, second) \
        first_part += counted_once(first.whole, repeats, 0); \
        second_part += counted_once(second.whole, repeats, 0); \
        if (RAGGED) cells -= repeats; \
    } \
    add_to(&firsts, first_part); \
    add_to(&seconds, second_part); \
}

INLINE index_t lanes_of(const Member *member) {
    return (member->end - member->first) * (ALONG ? WIDTH : 1);
}

INLINE void add_to(Sum *sum, totals_t batch) {
#if COMPENSATES || ALONG
    accumulate(sum, batch);
#else
    sum->total += batch;
#endif
}

#if SHARE
/* Where a CPU's packets overlap, a cell counts twice. A centre need only be near the mean. */
INLINE totals_t centre_of(SOURCES const Traversal *walk, const Teams *teams, Member member,
                          local folded_t *shares) {
    const index_t share = (member.end - member.first + SHARE - 1) / SHARE;
    member.end = min(member.end, member.first + max(share, (index_t)member.size * BATCH));
    const index_t steps = steps_of(&member, teams);
    Sum sum = {(running_t)0, (running_t)0};
    EACH_BATCH(steps) {
        totals_t part = 0;
        EACH_OF_BATCH(steps) {
            const Term term = term_of(walk, &member, batch + b);
            const totals_t values = read_term(PASS_SOURCES walk, term.at);
            part += counted_once(values, RAGGED ? 0 : term.repeats, 0);
        }
        add_to(&sum, part);
    }
    return total_of(sum, &member, shares) * (1 / (TOTAL)lanes_of(&member));
}
#endif

KERNEL paired_sums(VIEW_PARAMETERS, const Teams teams EACH_RESULT(RESULT_PARAMETERS)) {
    const Traversal *walk = &traversal;
    DECLARE_SHARES
    EACH_TURN {
        const Member member = member_of(walk, &teams, turn);
#if SHARE
        const Totals centre = {centre_of(PASS_SOURCES walk, &teams, member, shares)};
#endif
        const index_t steps = steps_of(&member, &teams);
        index_t cells = lanes_of(&member);
        Sum firsts = {(running_t)0, (running_t)0}, seconds = firsts;
        /* Batches in which every member has all its terms need no masks. */
        const index_t whole = GROUP > 1 ? (member.end - member.first) >> teams.sharer_bits : 0;
        index_t batch = 0;
        _Pragma("nounroll") for (; batch + BATCH <= whole; batch += BATCH) ADD_BATCH(0)
        _Pragma("nounroll") for (; batch < steps; batch += BATCH) ADD_BATCH(term.repeats)
        const Totals first_sum = {total_of(firsts, &member, shares)};
        const Totals second_sum = {total_of(seconds, &member, shares)};
        const Totals cell_count = {(totals_t)(TOTAL)cells};
        if (!member.is_live || member.rank > 0) continue;
        const Offsets at = member.at;
        const index_t lane_step = LIE0 == CONTIGUOUS ? 1 : walk->lane_stride[0];
        Fetched fetched;
        EACH_RESULT(STORE_RESULT)
    }
}
