/* destination = AFTER(the fold of BODY's values over some axes).
 *
 * FOLD      ADD, MULTIPLY, LARGER or SMALLER, with NEUTRAL as its start
 * ROUNDS    1 for a sum of floats
 * FINDS     1 to give AFTER the position of the first extreme, which counter 0 numbers; 2 to give it
 *           the extreme, and store the position in `positions`
 */

#include "reduce/teams.cl"

#define MULTIPLY(a, b) ((a) * (b))
#define LARGER(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define SMALLER(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))

#if FINDS

#define POSITION (FIRST_TERM - 1)
#define beats_LARGER(a, b) ((a) > (b))
#define beats_SMALLER(a, b) ((a) < (b))
#define BEATS(a, b) (PASTE(beats_, FOLD)(a, b) | (((a) != (a)) & ((b) == (b))))

#if ALONG
typedef INDEX position_t;
#define RECAST(type, value) PASTE(as_, type)(value)
#else
typedef indices_t position_t;
#define RECAST(type, value) PASTE(as_, VECTOR(type, WIDTH))(value)
#endif

typedef struct {
    folded_t value;
    position_t position;
} Extreme;

INLINE Extreme earlier_best(Extreme a, Extreme b) {
    const position_t takes_b =
        BEATS(b.value, a.value) | (!BEATS(a.value, b.value) & (b.position < a.position));
    const Extreme best = {takes_b ? b.value : a.value, takes_b ? b.position : a.position};
    return best;
}

/* A repeated term changes nothing. If none beats NEUTRAL, all equal it and position 0 is right. */
INLINE Extreme find(SOURCES const Traversal *walk, const Member *member, index_t steps,
                    index_t ahead, local folded_t *shares) {
    Totals values = {(totals_t)NEUTRAL};
    LANES(INDEX) positions = {(indices_t)0};
    EACH_BATCH(steps) EACH_OF_BATCH(steps) {
        const Offsets at = term_of(walk, member, batch + b).at;
        const totals_t next = read_term(PASS_SOURCES walk, at);
        PREFETCH(view1 + at.of[1] + ahead);
        const indices_t wins = BEATS(next, values.whole);
        const indices_t here = (INDEX)at.of[POSITION] + lane_numbers() * ALONG;
        values.whole = wins ? next : values.whole;
        positions.whole = wins ? here : positions.whole;
    }
#if ALONG
    Extreme best = {values.lane[0], positions.lane[0]};
    UNROLL for (int i = 1; i < WIDTH; i++) {
        const Extreme other = {values.lane[i], positions.lane[i]};
        best = earlier_best(best, other);
    }
#else
    Extreme best = {values.whole, positions.whole};
#endif
    EACH_DISTANCE(member) {
        Extreme other;
        other.value = exchanged(best.value, distance, shares);
        other.position = RECAST(INDEX, exchanged(RECAST(TOTAL, best.position), distance, shares));
        best = earlier_best(best, other);
    }
    return best;
}

#else

DEFINE_FOLD(fold_team, FOLD)

INLINE totals_t fold(SOURCES const Traversal *walk, const Member *member, index_t steps,
                     index_t ahead, local folded_t *shares) {
    Sum sum = {(running_t)0, (running_t)0};
    totals_t total = (totals_t)NEUTRAL;
    EACH_BATCH(steps) {
        totals_t part = (totals_t)NEUTRAL;
        EACH_OF_BATCH(steps) {
            const Term term = term_of(walk, member, batch + b);
            const totals_t values =
                counted_once(read_term(PASS_SOURCES walk, term.at), term.repeats, NEUTRAL);
            part = FOLD(part, values);
            PREFETCH(view1 + term.at.of[1] + ahead);
        }
        if (ROUNDS) accumulate(&sum, part);
        else total = FOLD(total, part);
    }
    return ROUNDS ? total_of(sum, member, shares) : fold_team(total, member, shares);
}

#endif

KERNEL reduction(VIEW_PARAMETERS, const Teams teams, global INDEX *positions) {
    const Traversal *walk = &traversal;
    DECLARE_SHARES
    EACH_TURN {
        const Member member = member_of(walk, &teams, turn);
        const index_t steps = steps_of(&member, &teams);
#if FINDS
        const Extreme best = find(PASS_SOURCES walk, &member, steps, teams.ahead, shares);
        const LANES(INDEX) found = {(indices_t)best.position};
#endif
#if FINDS == 1
        const LANES(INDEX) own = {found.whole};
#elif FINDS == 2
        const Totals own = {(totals_t)best.value};
#else
        const Totals own = {fold(PASS_SOURCES walk, &member, steps, teams.ahead, shares)};
#endif
        if (!member.is_live || member.rank > 0) continue;
        const Offsets at = member.at;
        Fetched fetched;
        Lanes0 result;
        AFTER_READS(FETCH)
        EVALUATE(AFTER, result)
        store0(view0, at.of[0], walk->lane_stride[0], result.whole);
#if FINDS == 2
        UNROLL for (int i = 0; i < (ALONG ? 1 : WIDTH); i++)
            positions[at.of[0] + i * walk->lane_stride[0]] = found.lane[i];
#endif
    }
}
