/* The sums of BODY's and of SECOND's values over some axes, in one pass over their operands.
 *
 * The second sums are stored `plane` cells after the first.
 */

#include "reduce/teams.cl"

#define FETCH_AHEAD(v) if (LIE##v == CONTIGUOUS) PREFETCH(view##v + at.of[v] + teams.ahead);

KERNEL paired_sums(VIEW_PARAMETERS, const Teams teams, const long plane) {
    const Traversal *walk = &traversal;
    DECLARE_SHARES
    EACH_TURN {
        const Member member = member_of(walk, &teams, turn);
        const index_t steps = steps_of(&member, &teams);
        Sum firsts = {(running_t)0, (running_t)0}, seconds = firsts;
        EACH_BATCH(steps) {
            totals_t first_part = 0, second_part = 0;
            EACH_OF_BATCH(steps) {
                const Term term = term_of(walk, &member, batch + b);
                const Offsets at = term.at;
                Fetched fetched;
                Totals first, second;
                BODY_READS(FETCH)
                SECOND_READS(FETCH)
                SECOND_READS(FETCH_AHEAD)
                EVALUATE(BODY, first)
                EVALUATE(SECOND, second)
                first_part += counted_once(first.whole, term.repeats, 0);
                second_part += counted_once(second.whole, term.repeats, 0);
            }
            accumulate(&firsts, first_part);
            accumulate(&seconds, second_part);
        }
        const totals_t first = total_of(firsts, &member, shares);
        const totals_t second = total_of(seconds, &member, shares);
        if (!member.is_live || member.rank > 0) continue;
        store0(view0, member.at.of[0], walk->lane_stride[0], first);
        store0(view0, member.at.of[0] + (index_t)plane, walk->lane_stride[0], second);
    }
}
