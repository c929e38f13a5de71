/* destination = AFTER(the fold of BODY's values over some axes).
 *
 * FOLD      ADD, MULTIPLY, LARGER or SMALLER, with NEUTRAL as its start
 * ROUNDS    1 for a sum of floats
 * FINDS     1 to give AFTER the position of the first extreme, which counter 0 numbers; 2 to give it
 *           the extreme, and store the position in `positions`
 * ABREAST   the most turns that a CPU folds side by side, or 0 for one after another
 */

#include "reduce/teams.cl"

#define MULTIPLY(a, b) ((a) * (b))
#define LARGER(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define SMALLER(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))

#if FINDS == 1
typedef LANES(INDEX) Own;
#else
typedef Totals Own;
#endif

#if FINDS

#define POSITION (FIRST_TERM - 1)
#define beats_LARGER(a, b) ((a) > (b))
#define beats_SMALLER(a, b) ((a) < (b))
#define BEYOND PASTE(beats_, FOLD)
#define FURTHER(a, b) (BEYOND(a, b) ? (a) : (b))
#define BEATS(a, b) (BEYOND(a, b) | (((a) != (a)) & ((b) == (b))))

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

INLINE Extreme best_of_team(Extreme best, const Member *member, local folded_t *shares) {
    EACH_DISTANCE(member) {
        Extreme other;
        other.value = exchanged(best.value, distance, shares);
        other.position = RECAST(INDEX, exchanged(RECAST(TOTAL, best.position), distance, shares));
        best = earlier_best(best, other);
    }
    return best;
}

#if ALONG && GROUP > 1

/* Positions cost more instructions than a GPU has for each cell. So the team finds the first packet
 * that holds the extreme, and reads that one again. */
INLINE Extreme find(SOURCES const Traversal *walk, const Member *member, index_t steps,
                    index_t ahead, local folded_t *shares) {
    Extreme best = {NEUTRAL, 0};
    EACH_BATCH(steps) {
        READ_BATCH(NEUTRAL)
        EACH_OF_BATCH(steps) {
            const Term term = term_of(walk, member, batch + b);
            const Totals next = {READ};
            TOTAL value = next.lane[0];
            EACH_LANE if (i) value = FOLD(value, next.lane[i]);
            if (BEATS(value, best.value)) best.value = value, best.position = batch + b;
        }
    }
    best.position = best.position * member->size + member->rank;
    Member alone = *member;
    alone.size = 1, alone.rank = 0;
    const Term term = term_of(walk, &alone, best_of_team(best, member, shares).position);
    const Offsets at = term.at;
    Fetched fetched;
    Totals values;
    FETCH_IN_BOUNDS(BODY)
    EVALUATE(BODY, values)
    if (SKEWED) values.whole = counted_once(values.whole, term.repeats, NEUTRAL);
    best.value = values.lane[0], best.position = 0;
    EACH_LANE if (BEATS(values.lane[i], best.value)) best.value = values.lane[i], best.position = i;
    /* A lane before the row comes first only if every cell is NEUTRAL. */
    best.position = max(best.position + (INDEX)at.of[POSITION], (INDEX)0);
    return best;
}

#else

#define EARLIER(a, b) ((a) < (b) ? (a) : (b))
#define NOWHERE ((INDEX)INT_MAX)

INLINE INDEX first_lane(indices_t positions) {
    const LANES(INDEX) each = {positions};
    INDEX first = NOWHERE;
    EACH_LANE first = EARLIER(first, each.lane[i]);
    return first;
}

/* A repeated term changes nothing. If none beats NEUTRAL, all equal it and position 0 is right.
 * NaNs are noted apart, so that each step waits for only one instruction of the step before. */
INLINE Extreme find(SOURCES const Traversal *walk, const Member *member, index_t steps,
                    index_t ahead, local folded_t *shares) {
    totals_t values = NEUTRAL;
    indices_t positions = 0, first_nan = NOWHERE;
    EACH_STRETCH(steps) EACH_OF_STRETCH(steps) {
        const Offsets at = term_of(walk, member, batch + b).at;
        const totals_t next = read_term(PASS_SOURCES walk, at);
        PREFETCH(view1 + at.of[1] + ahead);
        const indices_t here = (INDEX)at.of[POSITION] + lane_numbers() * ALONG;
        positions = BEYOND(next, values) ? here : positions;
        values = FURTHER(next, values);
        first_nan = next != next ? EARLIER(first_nan, here) : first_nan;
    }
#if ALONG
    Extreme best;
    { FOLD_LANES(FURTHER, values) best.value = folded; }
    best.position = first_lane(values == best.value ? positions : NOWHERE);
    const position_t nan = first_lane(first_nan);
#else
    Extreme best = {values, positions};
    const position_t nan = first_nan;
#endif
    best.value = nan != NOWHERE ? (folded_t)(NEUTRAL - NEUTRAL) : best.value; /* inf - inf */
    best.position = nan != NOWHERE ? nan : best.position;
    return best_of_team(best, member, shares);
}

#endif

#else

DEFINE_FOLD(fold_team, FOLD)

INLINE totals_t fold(SOURCES const Traversal *walk, const Member *member, index_t steps,
                     index_t ahead, local folded_t *shares) {
    Sum sum = {(running_t)0, (running_t)0};
    totals_t total = (totals_t)NEUTRAL;
    EACH_BATCH(steps) {
        totals_t part = (totals_t)NEUTRAL;
        READ_BATCH(NEUTRAL)
        EACH_OF_BATCH(steps) {
            const Term term = term_of(walk, member, batch + b);
            const totals_t values = SKEWED ? READ : counted_once(READ, term.repeats, NEUTRAL);
            part = FOLD(part, values);
            PREFETCH(view1 + term.at.of[1] + ahead);
        }
        if (ROUNDS) accumulate(&sum, part);
        else total = FOLD(total, part);
    }
    return ROUNDS ? total_of(sum, member, shares) : fold_team(total, member, shares);
}

#endif

INLINE void finish(global cell0 *RESTRICT view0, SOURCES const Traversal *walk, Offsets at, Own own) {
    Fetched fetched;
    Lanes0 result;
    AFTER_READS(FETCH)
    EVALUATE(AFTER, result)
    store0(view0, at.of[0], walk->lane_stride[0], result.whole);
}

#if ABREAST

/* Each step takes a term of every turn, so that a CPU reads long rows of results in order. */
KERNEL reduction(VIEW_PARAMETERS, const Teams teams, global INDEX *positions) {
    if (get_local_id(0)) return; /* or PoCL 7.1 may run a loop's last turn twice */
    const Traversal *walk = &traversal;
    Member members[ABREAST];
    totals_t parts[ABREAST];
    Sum sums[ABREAST];
    EACH_TURN {
        members[turn] = member_of(walk, &teams, turn);
        parts[turn] = NEUTRAL, sums[turn].total = sums[turn].rest = 0;
    }
    const index_t steps = steps_of(&members[0], &teams); /* only the last part is shorter */
    EACH_BATCH(steps) {
        EACH_OF_BATCH(steps) {
            EACH_TURN {
                const index_t term = members[turn].first + batch + b;
                if (term >= members[turn].end) continue;
                const Offsets at = advanced(members[turn].at, walk, KEPT_RANK, RANK, term);
                const totals_t values = read_term(PASS_SOURCES walk, at);
                parts[turn] = FOLD(parts[turn], values);
                PREFETCH(view1 + at.of[1] + teams.ahead);
            }
        }
        if (ROUNDS) EACH_TURN accumulate(&sums[turn], parts[turn]), parts[turn] = 0;
    }
    EACH_TURN {
        const Own own = {ROUNDS ? sums[turn].total : parts[turn]};
        finish(view0, PASS_SOURCES walk, members[turn].at, own);
    }
}

#else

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
        const Own own = {found.whole};
#elif FINDS == 2
        const Own own = {(totals_t)best.value};
#else
        const Own own = {fold(PASS_SOURCES walk, &member, steps, teams.ahead, shares)};
#endif
        if (!member.is_live || member.rank > 0) continue;
        finish(view0, PASS_SOURCES walk, member.at, own);
#if FINDS == 2
        UNROLL for (int i = 0; i < (ALONG ? 1 : WIDTH); i++)
            positions[member.at.of[0] + i * walk->lane_stride[0]] = found.lane[i];
#endif
    }
}

#endif
