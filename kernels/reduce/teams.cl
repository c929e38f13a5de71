/* Teams of work-items, each of which folds the terms of one packet of results. See teams.py.
 *
 * The traversal's first KEPT_RANK axes number the teams, and the others number the terms.
 * On a CPU a team is one work-item, which serves several packets in turn.
 *
 * TOTAL   the scalar type of what is folded, and INDEX the signed integer of its size
 * ALONG   1 if the lanes lie along the terms, so that they too are folded; else along the results
 * BATCH   terms whose loads are in flight together, and which are added before a total is
 */

#include "common/sums.cl"
#include "map/traversal.cl"

#define FIRST_TERM (LANE - 1) /* counts the terms before this part of a split reduction */

typedef VECTOR(TOTAL, WIDTH) totals_t;
typedef LANES(TOTAL) Totals;
typedef VECTOR(INDEX, WIDTH) indices_t;
#if ALONG
typedef TOTAL folded_t;
#else
typedef totals_t folded_t;
#endif

typedef struct {
    long terms, part_terms;
    long ahead;       /* cells from a term of view 1 to one that will soon be needed */
    int sharer_bits;  /* a team has 2^sharer_bits work-items */
    int turns;
} Teams;

typedef struct {
    Offsets at;
    index_t first, end; /* the team's terms */
    int rank, size;     /* of the work-item in its team, and of the team */
    bool is_live;
} Member;

#if GROUP > 1
#define EACH_TURN for (int turn = 0; turn < 1; turn++)
#define EACH_OF_BATCH(steps) UNROLL for (int b = 0; b < BATCH; b++)
#else
#define OWN_TURNS (int)min((long)teams.turns, walk->count - (long)get_global_id(0) * teams.turns)
#define EACH_TURN for (int turn = 0, turns = OWN_TURNS; turn < turns; turn++)
#define EACH_OF_BATCH(steps) \
    _Pragma("nounroll") for (int b = 0; b < min((index_t)BATCH, steps - batch); b++)
#endif
#define EACH_BATCH(steps) _Pragma("nounroll") for (index_t batch = 0; batch < steps; batch += BATCH)

/* For a pass that adds nothing up, and so on a CPU needs no batches. */
#if GROUP > 1
#define EACH_STRETCH EACH_BATCH
#define EACH_OF_STRETCH EACH_OF_BATCH
#else
#define EACH_STRETCH(steps) for (index_t batch = 0; batch < 1; batch++)
#define EACH_OF_STRETCH(steps) _Pragma("nounroll") for (index_t b = 0; b < steps; b++)
#endif

/* Neighbouring work-items must read neighbouring cells. Those with no result repeat the last. */
INLINE Member member_of(const Traversal *walk, const Teams *teams, int turn) {
    const int item = get_local_id(0), bits = GROUP > 1 ? teams->sharer_bits : 0;
    const int per_group = GROUP >> bits;
    Member member;
    member.size = 1 << bits;
    member.rank = GROUP == 1 ? 0 : ALONG ? item & (member.size - 1) : (item << bits) / GROUP;
    const index_t index = GROUP == 1 ? (index_t)get_global_id(0) * teams->turns + turn
        : (index_t)get_group_id(0) * per_group + (ALONG ? item >> bits : item & (per_group - 1));
    member.is_live = index < (index_t)walk->count;
    member.at = advanced(origin(walk), walk, 0, KEPT_RANK, min(index, (index_t)walk->count - 1));
    if (!ALONG) member.at = pulled_back(member.at, walk);
    member.first = member.at.of[FIRST_TERM];
    member.end = min(member.first + (index_t)teams->part_terms, (index_t)teams->terms);
    return member;
}

INLINE index_t steps_of(const Member *member, const Teams *teams) {
    return (member->end - member->first + member->size - 1) >> (GROUP > 1 ? teams->sharer_bits : 0);
}

typedef struct {
    Offsets at;
    int repeats; /* the leading lanes that another step also takes; if SKEWED, a bit for each such lane */
} Term;

#if GROUP == 1 && ALONG && WIDTH > 1

#define CONTIGUOUS_BIT(v, T, lie, words) | (lie == CONTIGUOUS) << v

/* Short rows are bound by this arithmetic. So it has no branch, and strides of 1 are constants. */
INLINE Term term_of(const Traversal *walk, const Member *member, index_t step) {
    const index_t index = member->first + step;
    const index_t run = KEPT_RANK + 1 < RANK ? quotient(index, &walk->axis[KEPT_RANK]) : 0;
    const index_t wanted = (index - run * (index_t)walk->axis[KEPT_RANK].count) * WIDTH;
    const index_t cell = min(wanted, (index_t)walk->lane_count - WIDTH);
    Term term = {advanced(member->at, walk, KEPT_RANK + 1, RANK, run), wanted - cell};
    UNROLL for (int v = 0; v < VIEWS; v++) {
        if ((0 EACH_VIEW(CONTIGUOUS_BIT)) >> v & 1) term.at.of[v] += cell;
        else if (MOVES(-1) >> v & 1) term.at.of[v] += cell * walk->lane_stride[v];
    }
    return term;
}

#else

/* Past the end this is the last term again, so that its loads need no branch. */
INLINE Term term_of(const Traversal *walk, const Member *member, index_t step) {
    const index_t index = member->first + step * member->size + member->rank;
    const bool is_past = GROUP > 1 && index >= member->end;
    const Offsets at = advanced(member->at, walk, KEPT_RANK, RANK, is_past ? member->end - 1 : index);
    Term term;
#if SKEWED
    term.at = stepped(at, walk, -1, -(at.of[1] & (WIDTH - 1)));
    const index_t first = term.at.of[LANE], left = (index_t)walk->lane_count - first;
    const int before = max(-first, (index_t)0), held = is_past ? 0 : clamp(left, (index_t)0, (index_t)WIDTH);
    term.repeats = (((1 << WIDTH) - (1 << held)) | ((1 << before) - 1));
#else
    term.at = ALONG ? pulled_back(at, walk) : at;
    term.repeats = is_past ? WIDTH : ALONG ? overhang(at, walk) : 0;
#endif
    return term;
}

#endif

INLINE indices_t lane_numbers(void) {
    LANES(INDEX) numbers;
    EACH_LANE numbers.lane[i] = i;
    return numbers.whole;
}

INLINE totals_t counted_once(totals_t values, int repeats, TOTAL neutral) {
    if (SKEWED) {
        Totals each = {values};
        EACH_LANE if (repeats >> i & 1) each.lane[i] = neutral;
        return each.whole;
    }
    if (GROUP > 1) return repeats ? (totals_t)neutral : values;
    if (RARELY(repeats)) values = lane_numbers() < (indices_t)repeats ? (totals_t)neutral : values;
    return values;
}

INLINE totals_t read_term(SOURCES const Traversal *walk, Offsets at) {
    Fetched fetched;
    Totals values;
    BODY_READS(FETCH)
    EVALUATE(BODY, values)
    return values.whole;
}

#if SKEWED
/* A tensor's end may cut its last packet short. FETCH_WHOLE then takes the one before, which keeps
 * it in bounds with no branch, and FETCH_CUT the cells that there are. */
#define LAST_WHOLE(v) ((walk->size[v] & -WIDTH) - WIDTH)
#define IS_CUT(v) | (LIE##v == CONTIGUOUS && at.of[v] > LAST_WHOLE(v))
#define FETCH_WHOLE(v) \
    fetched.bits##v = fetch##v(view##v, LIE##v == CONTIGUOUS ? min(at.of[v], LAST_WHOLE(v)) : at.of[v], 0);
#define FETCH_CUT(v) \
    EACH_LANE fetched.bits##v.lane[i] = view##v[AT(min(at.of[v] + i * (LIE##v == CONTIGUOUS), walk->size[v] - 1))];
#define FETCH_IN_BOUNDS(name) \
    if (RARELY(0 name##_READS(IS_CUT))) { name##_READS(FETCH_CUT) } else { name##_READS(FETCH) }

/* Other rows' cells read as `neutral`. A branch among the loads would make each wait for the one
 * before, so a cut packet is mended after them. */
INLINE void read_batch(SOURCES const Traversal *walk, const Member *member, index_t batch,
                       TOTAL neutral, totals_t *read) {
    uint cuts = 0;
    EACH_OF_BATCH() {
        const Term term = term_of(walk, member, batch + b);
        const Offsets at = term.at;
        Fetched fetched;
        Totals values;
        if (0 BODY_READS(IS_CUT)) cuts |= 1u << b;
        BODY_READS(FETCH_WHOLE)
        EVALUATE(BODY, values)
        read[b] = counted_once(values.whole, term.repeats, neutral);
    }
    _Pragma("nounroll") while (RARELY(cuts)) {
        const int cut = 31 - clz(cuts);
        cuts ^= 1u << cut;
        const Term term = term_of(walk, member, batch + cut);
        const Offsets at = term.at;
        Fetched fetched;
        Totals values;
        BODY_READS(FETCH_CUT)
        EVALUATE(BODY, values)
        const totals_t mended = counted_once(values.whole, term.repeats, neutral);
        EACH_OF_BATCH() read[b] = b == cut ? mended : read[b];
    }
}

/* READ_BATCH comes before the loop over a batch, in which READ is the values of `term`. */
#define READ_BATCH(neutral) \
    totals_t read[BATCH]; \
    read_batch(PASS_SOURCES walk, member, batch, neutral, read);
#define READ read[b]
#else
#define FETCH_IN_BOUNDS(name) name##_READS(FETCH)
#define READ_BATCH(neutral)
#define READ read_term(PASS_SOURCES walk, term.at)
#endif

#if GROUP > 1

#define DECLARE_SHARES local folded_t shares[GROUP];
#define EACH_DISTANCE(member) \
    for (int distance = ALONG ? 1 : GROUP / (member)->size; \
         distance < (ALONG ? (member)->size : GROUP); distance *= 2)

/* The value of the work-item whose number differs in the bit `distance`. */
INLINE folded_t exchanged(folded_t value, int distance, local folded_t *shares) {
#ifdef __NV_CL_C_VERSION
    if (distance < 32) {
        union { folded_t whole; uint word[sizeof(folded_t) / 4]; } words = {value};
        UNROLL for (int i = 0; i < sizeof(folded_t) / 4; i++)
            asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;"
                         : "+r"(words.word[i]) : "r"(distance));
        return words.whole;
    }
#endif
    barrier(CLK_LOCAL_MEM_FENCE);
    shares[get_local_id(0)] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    /* Without `volatile`, PoCL 7.1 loses the first of two exchanges in a loop. */
    return ((volatile local folded_t *)shares)[get_local_id(0) ^ distance];
}

#else
#define DECLARE_SHARES local folded_t *const shares = 0;
#define EACH_DISTANCE(member) for (int distance = 0; false;)
#define exchanged(value, distance, shares) (value)
#endif

#define HALVE(n, fold, from, to) const VECTOR(TOTAL, n) to = fold(from.lo, from.hi);
#define fold_lanes_1(fold, v) folded_t folded = v;
#define fold_lanes_2(fold, v) HALVE(1, fold, v, one) fold_lanes_1(fold, one)
#define fold_lanes_4(fold, v) HALVE(2, fold, v, two) fold_lanes_2(fold, two)
#define fold_lanes_8(fold, v) HALVE(4, fold, v, four) fold_lanes_4(fold, four)
#define fold_lanes_16(fold, v) HALVE(8, fold, v, eight) fold_lanes_8(fold, eight)
#if ALONG
#define FOLD_LANES PASTE(fold_lanes_, WIDTH)
#else
#define FOLD_LANES fold_lanes_1
#endif

#define FOLD_WITH(fold, distance) { \
    const folded_t other = exchanged(folded, distance, shares); \
    folded = fold(folded, other); \
}

/* FOLD_TEAM gives the whole team's fold of `folded` to every member, in a fixed order. */
#if ALONG && GROUP > 1 && defined(__NV_CL_C_VERSION) && !defined(SPARES_REGISTERS)
/* The warps' folds meet once in local memory, and each warp then folds them all. That is faster than
 * the loop, but takes more registers. */
#define FOLD_LANES_OF_WARP(fold, count) \
    UNROLL for (int distance = 1; distance < 32; distance *= 2) if (distance < (count)) FOLD_WITH(fold, distance)
#define FOLD_TEAM(fold) \
    FOLD_LANES_OF_WARP(fold, member->size) \
    if (member->size > 32) { \
        const int item = get_local_id(0), warps = member->size / 32; \
        barrier(CLK_LOCAL_MEM_FENCE); \
        if (item % 32 == 0) shares[item / 32] = folded; \
        barrier(CLK_LOCAL_MEM_FENCE); \
        folded = shares[(item / 32 & -warps) + (item & (warps - 1))]; \
        FOLD_LANES_OF_WARP(fold, warps) \
    }
#else
#define FOLD_TEAM(fold) EACH_DISTANCE(member) FOLD_WITH(fold, distance)
#endif

#define DEFINE_FOLD(name, fold) \
    INLINE totals_t name(totals_t values, const Member *member, local folded_t *shares) { \
        FOLD_LANES(fold, values) \
        FOLD_TEAM(fold) \
        return (totals_t)folded; \
    }

#define ADD(a, b) ((a) + (b))

/* A GPU adds a batch's lanes at once, which saves registers and steps. */
#if GROUP > 1
typedef folded_t running_t;
#else
typedef totals_t running_t;
#endif

typedef struct {
    running_t total, rest;
} Sum;

INLINE void accumulate(Sum *sum, totals_t batch) {
#if GROUP > 1
    FOLD_LANES(ADD, batch)
    sum->rest += folded;
#else
    sum->rest += batch;
#endif
    BANK(running_t, sum->total, sum->rest);
}

INLINE totals_t total_of(Sum sum, const Member *member, local folded_t *shares) {
#if GROUP > 1
    folded_t folded = sum.total;
    FOLD_TEAM(ADD)
#else
    FOLD_LANES(ADD, sum.total)
#endif
    return (totals_t)folded;
}
