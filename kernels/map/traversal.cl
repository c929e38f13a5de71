/* One index that walks any number of strided views, WIDTH cells at a time. See traversal.py.
 *
 * View 0 is the destination. The last ones are counters, which have offsets but no memory.
 *
 * EACH_VIEW(X)   X(number, element type, how its lanes lie, the words of a packet) for each tensor
 * EACH_SOURCE(X) X(number) for each tensor but the destination
 * VIEWS          tensors and counters; SLOTS is that rounded up to even
 * RANK           axes
 * MOVES(axis)    a bit for each view whose stride on that axis may not be 0; axis -1 is the lanes
 * NUMBERS        words for the numbers of expressions
 * WIDTH          lanes in a packet
 * GROUP          work-items in a group. With 1, packets need no alignment
 * RAGGED         1 if the last packet of a row may have to overlap the one before
 * SKEWED         1 if packets are aligned in memory although rows are not, and so reach past their ends
 * STACKED        1 if a work-item's packets lie along the last axis, where some views stand still
 * ROUNDS_BFLOAT  1 if PTX can
 * RESTRICT       nothing if the destination is also read
 *
 * An expression NAME brings NAME_READS(X), with X(number) for each view that it reads, and
 * NAME_CALL(part). Beside views it may read `own`, a value that the kernel has worked out.
 */

#include "common/walk.cl"

#if defined(__clang__) && defined(__x86_64__)
#pragma clang diagnostic ignored "-Wpsabi" /* vectors of two registers fill a cache line */
#define PREFETCH(p) __builtin_prefetch((const void *)(size_t)(p))
#define RARELY(condition) __builtin_expect((condition) != 0, 0)
#else
#define RARELY(condition) (condition)
#define PREFETCH(p)
#endif
/* A CPU's own prefetching stops at each page, and falls behind while it computes. */
#define PREFETCH_AHEAD(p) PREFETCH((global const char *)(p) + 1024)

#define SAME 0
#define CONTIGUOUS 1
#define SCATTERED 2

#define LANE (VIEWS - 1) /* counts cells along the axis of the lanes */
#define EACH_LANE UNROLL for (int i = 0; i < WIDTH; i++)
#define LANES(type) union { VECTOR(type, WIDTH) whole; type lane[WIDTH]; }
#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void

typedef struct {
    long count;
    index_t stride[SLOTS];
    Divisor radix;
    int unused;
} Axis;

typedef struct {
    index_t start[SLOTS], lane_stride[SLOTS];
    index_t size[SLOTS]; /* of each view's tensor */
    long lane_count, count;
    Axis axis[RANK];
    uint numbers[NUMBERS];
} Traversal;

typedef struct {
    index_t of[VIEWS];
} Offsets;

INLINE Offsets stepped(Offsets at, const Traversal *walk, int axis, index_t steps) {
    UNROLL for (int v = 0; v < VIEWS; v++) {
        const index_t stride = axis < 0 ? walk->lane_stride[v] : walk->axis[axis].stride[v];
        if (MOVES(axis) >> v & 1) at.of[v] += steps * stride;
    }
    return at;
}

INLINE index_t quotient(index_t index, const Axis *axis) {
    if (WIDE) return index / axis->count;
    if (GROUP > 1) return divide(index, axis->radix);
    /* PoCL's mul_hi takes four multiplications. */
    return (((ulong)(uint)index * axis->radix.multiplier >> 32) + (uint)index) >> axis->radix.shift;
}

/* Adds the offsets of an index over the axes from `first` to before `end`. */
INLINE Offsets advanced(Offsets at, const Traversal *walk, int first, int end, index_t index) {
    UNROLL for (int i = 0; i < RANK; i++) {
        if (i < first || i >= end) continue;
        const index_t rest = i + 1 < end ? quotient(index, &walk->axis[i]) : 0;
        at = stepped(at, walk, i, index - rest * (index_t)walk->axis[i].count);
        index = rest;
    }
    return at;
}

INLINE Offsets origin(const Traversal *walk) {
    Offsets at;
    UNROLL for (int v = 0; v < VIEWS; v++) at.of[v] = walk->start[v];
    return at;
}

/* How many lanes of a packet would lie past the end of its row. */
INLINE int overhang(Offsets at, const Traversal *walk) {
    return RAGGED ? max(at.of[LANE] + WIDTH - (index_t)walk->lane_count, (index_t)0) : 0;
}

INLINE Offsets pulled_back(Offsets at, const Traversal *walk) {
    const int lanes = overhang(at, walk);
    if (RARELY(lanes)) at = stepped(at, walk, -1, -lanes);
    return at;
}

/* Shows the compiler which offsets are those of the row's start, so that their uses leave the loop. */
INLINE Offsets in_row(Offsets at, Offsets start) {
    UNROLL for (int v = 0; v < VIEWS; v++)
        if (!((MOVES(0) | MOVES(-1)) >> v & 1)) at.of[v] = start.of[v];
    return at;
}

/* For each view: fetchN gives BitsN, widenN turns them into values, and storeN rounds values. */
#if GROUP > 1

#if ROUNDS_BFLOAT && defined(__NV_CL_C_VERSION)
INLINE ushort rounded_bfloat(float value) {
    ushort cell;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(cell) : "f"(value));
    return cell;
}
#undef encode_bf16
#define encode_bf16(p, value) (*(p) = rounded_bfloat(value))
#endif

/* NVIDIA's compiler would widen each term of a signed offset. */
#define AT(offset) (WIDE ? (long)(offset) : (long)(uint)(offset))

/* Fetching is apart from widening, so that many loads can be in flight. */
#define DEFINE_ACCESS(v, T, lie, words) \
    typedef union { words whole; cell##v lane[WIDTH]; } Bits##v; \
    INLINE Bits##v fetch##v(global const cell##v *p, index_t at, index_t stride) { \
        Bits##v bits; \
        if (lie == CONTIGUOUS) bits.whole = *(global const words *)(p + AT(at)); \
        else EACH_LANE bits.lane[i] = p[AT(lie == SAME ? at : at + i * stride)]; \
        return bits; \
    } \
    INLINE values##v widen##v(Bits##v bits) { \
        Lanes##v values; \
        EACH_LANE values.lane[i] = DECODE(T, &bits.lane[i]); \
        return values.whole; \
    } \
    INLINE void store##v(global cell##v *p, index_t at, index_t stride, values##v whole) { \
        const Lanes##v values = {whole}; \
        Bits##v bits; \
        EACH_LANE ENCODE(T, &bits.lane[i], values.lane[i]); \
        if (lie == CONTIGUOUS) *(global words *)(p + AT(at)) = bits.whole; \
        else EACH_LANE if (lie != SAME || i == 0) p[AT(at + i * stride)] = bits.lane[i]; \
    } \
    INLINE void store_all_but##v(global cell##v *p, index_t at, int skipped, values##v whole) { \
        const Lanes##v values = {whole}; \
        EACH_LANE if (!(skipped >> i & 1)) STORE(T, p + AT(at) + i, values.lane[i]); \
    }
#define FETCH_CELL(v, at) view##v[AT(at)]
#define APPLY(result, call) EACH_LANE result.lane[i] = call(lane[i])

#else

#define AT(offset) (offset)
#if WIDTH > 1
#define LOAD_WIDE(T, n, p) LOAD_VECTOR(T, n, p)
#define STORE_WIDE(T, n, p, values) STORE_VECTOR(T, n, p, values)
#else
#define LOAD_WIDE(T, n, p) LOAD(T, p)
#define STORE_WIDE(T, n, p, values) STORE(T, p, values)
#endif

#define DEFINE_ACCESS(v, T, lie, words) \
    typedef Lanes##v Bits##v; \
    INLINE values##v load_row##v(global const cell##v *p) { return LOAD_WIDE(T, WIDTH, p); } \
    INLINE Bits##v fetch##v(global const cell##v *p, index_t at, index_t stride) { \
        Bits##v bits; \
        if (lie == CONTIGUOUS) bits.whole = load_row##v(p + at); \
        else if (lie == SAME) bits.whole = LOAD(T, p + at); \
        else EACH_LANE bits.lane[i] = LOAD(T, p + at + i * stride); \
        return bits; \
    } \
    INLINE values##v widen##v(Bits##v bits) { return bits.whole; } \
    INLINE void store##v(global cell##v *p, index_t at, index_t stride, values##v whole) { \
        const Lanes##v values = {whole}; \
        if (lie == CONTIGUOUS) STORE_WIDE(T, WIDTH, p + at, whole); \
        else EACH_LANE if (lie != SAME || i == 0) STORE(T, p + at + i * stride, values.lane[i]); \
    }
#define FETCH_CELL(v, at) load##v(view##v, at)
#define APPLY(result, call) result.whole = call(whole)

#endif

#define DEFINE_VIEW(v, T, lie, words) \
    typedef STORAGE(T) cell##v; \
    typedef VECTOR(ACCUMULATOR(T), WIDTH) values##v; \
    typedef LANES(ACCUMULATOR(T)) Lanes##v; \
    enum { LIE##v = lie }; \
    INLINE ACCUMULATOR(T) load##v(global const cell##v *p, index_t at) { \
        return LOAD(T, p + AT(at)); \
    } \
    DEFINE_ACCESS(v, T, lie, words)
EACH_VIEW(DEFINE_VIEW)

#define BITS_FIELD(v, T, lie, words) Bits##v bits##v;
typedef struct {
    EACH_VIEW(BITS_FIELD)
} Fetched;

#define SOURCE_PARAMETER(v) global const cell##v *RESTRICT view##v,
#define SOURCE_ARGUMENT(v) view##v,
#define SOURCES EACH_SOURCE(SOURCE_PARAMETER)
#define PASS_SOURCES EACH_SOURCE(SOURCE_ARGUMENT)
#define VIEW_PARAMETERS global cell0 *RESTRICT view0, SOURCES const Traversal traversal

/* These need `walk`, `at` and `fetched` in scope. */
#define FETCH(v) fetched.bits##v = fetch##v(view##v, at.of[v], walk->lane_stride[v]);
#define WIDEN(v) const Lanes##v lanes##v = {widen##v(fetched.bits##v)};
#define EVALUATE(name, result) { name##_READS(WIDEN) APPLY(result, name##_CALL); }

/* The body of a kernel that writes each packet once. `fetch` is an expression of `at` that gives a
 * `Type`, and `finish` an expression of that `fetched` that gives the values to store.
 *
 * `prepare` is statements that come before `fetch`. On a CPU they run once for each row along the
 * first axis, so they may use only the offsets of `at` that stay the same along it.
 *
 * EACH_PACKET is the bare loop, for statements that store for themselves. On a GPU it has one turn.
 *
 * PACKETS   packets that a work-item takes, at most
 */
#define SWEEP(Type, fetch, finish) PREPARED_SWEEP(Type, , fetch, finish)
#if GROUP > 1
#define PREPARED_SWEEP(Type, prepare, fetch, finish) \
    Type all[PACKETS]; \
    index_t places[PACKETS]; \
    const index_t first = get_global_id(0), apart = get_global_size(0), count = walk->count; \
    UNROLL for (int packet = 0; packet < PACKETS; packet++) { \
        if (first + (STACKED ? 0 : packet * apart) >= count) continue; \
        const Offsets at = STACKED \
            ? stepped(advanced(origin(walk), walk, 0, RANK - 1, first), walk, RANK - 1, packet) \
            : advanced(origin(walk), walk, 0, RANK, first + packet * apart); \
        places[packet] = at.of[0]; \
        prepare \
        all[packet] = fetch; \
    } \
    UNROLL for (int packet = 0; packet < PACKETS; packet++) { \
        if (first + (STACKED ? 0 : packet * apart) >= count) continue; \
        const Type fetched = all[packet]; \
        store0(view0, places[packet], walk->lane_stride[0], finish); \
    }
#define EACH_PACKET(prepare, statements) \
    if (get_global_id(0) < walk->count) { \
        const Offsets at = advanced(origin(walk), walk, 0, RANK, get_global_id(0)); \
        prepare \
        statements \
    }
#else
#define PREPARED_SWEEP(Type, prepare, fetch, finish) \
    EACH_PACKET(prepare, \
        PREFETCH_AHEAD(view0 + at.of[0]); \
        const Type fetched = fetch; \
        store0(view0, at.of[0], walk->lane_stride[0], finish);)
#define EACH_PACKET(prepare, statements) \
    EACH_RUN(const Offsets at = start; prepare ALONG_RUN(start, packets, statements))
/* A run is a work-item's part of one row along the first axis: `packets` packets from `start`. */
#define EACH_RUN(statements) \
    index_t index = (index_t)get_global_id(0) * PACKETS; \
    const index_t end = min(index + PACKETS, (index_t)walk->count), length = walk->axis[0].count; \
    for (index_t row = quotient(index, &walk->axis[0]); index < end; row++) { \
        const Offsets start = stepped(advanced(origin(walk), walk, 1, RANK, row), walk, 0, index - row * length); \
        const int packets = min((row + 1) * length, end) - index; \
        index += packets; \
        statements \
    }
#define ALONG_RUN(start, packets, statements) { \
    Offsets ahead = start; \
    _Pragma("nounroll") for (int packet = 0; packet < packets; packet++) { \
        const Offsets at = in_row(pulled_back(ahead, walk), start); \
        statements \
        ahead = stepped(ahead, walk, 0, 1); \
    } \
}
#endif
