/* A norm of groups of channels that lie last, which reads its input once. See bands.py.
 *
 * A work-group keeps a band of an image's pixels in local memory, and publishes each group's sums
 * over it. It waits for the image's other bands, merges all their sums, and stores its own.
 * It then takes the same band of a later image.
 *
 * Nothing promises that those other work-groups are running. So the wait is bounded, and a
 * work-group that gives up sums their bands too. That gives the same bits.
 *
 * The traversal's axes are the channels, those that number the images, and the pixels.
 *
 * CENTRES  1 to subtract the mean
 * STEPS    packets that a work-item can keep
 * RECORDS  bands whose sums a work-item can merge
 * EMULATED 1 for OpenCL C in place of PTX
 */

#define SPARES_REGISTERS
#include "reduce/teams.cl"
#include "common/published.cl"

#define PIXELS (RANK - 1)

typedef struct {
    Divisor run;     /* channels in a group */
    int groups;
    int sharer_bits; /* 2^sharer_bits work-items add up each group */
    int rows;        /* pixels in a step */
    int band;        /* pixels in a band */
    int sample;      /* those of them that give its centre */
    int bands;       /* in an image */
    int crews;       /* images that are worked on at once */
} Job;

/* A record is a centre, the sum and the sum of squares relative to it, and the number of cells. */
#if EMULATED

#define MOST_POLLS 1
INLINE void start_copy(local uint4 *to, global const void *from) { *to = *(global const uint4 *)from; }
INLINE void await_copies(void) {}
INLINE void count_in(global int *counter, int bands) { atomic_add(counter, bands); }
INLINE int read_counter(global int *counter) { return atomic_or(counter, 0); }

#else

#define MOST_POLLS 1024
INLINE void start_copy(local uint4 *to, global const void *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"((uint)(size_t)to), "l"(from) : "memory");
}
INLINE void await_copies(void) { asm volatile("cp.async.wait_all;" ::: "memory"); }
INLINE void count_in(global int *counter, int bands) {
    asm volatile("red.release.gpu.global.add.s32 [%0], %1;" :: "l"(counter), "r"(bands) : "memory");
}
INLINE int read_counter(global int *counter) {
    int count;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count;
}

#endif

/* Announces the records of so many `bands`, and says whether all of the image's came in time. */
INLINE bool meet(global int *counter, int bands, const Job *job, local int *seen) {
    barrier(CLK_GLOBAL_MEM_FENCE);
    if (get_local_id(0) == 0) {
        count_in(counter, bands);
        int count = 0;
        for (int poll = 0; poll < MOST_POLLS && count < job->bands; poll++) count = read_counter(counter);
        *seen = count;
    }
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    return *seen >= job->bands;
}

INLINE float team_sum(float folded, const Member *member, local float *shares) {
    FOLD_TEAM(ADD)
    return folded;
}

/* The sum of all work-items' lanes that lie in `group`. */
INLINE float group_sum(totals_t own, int group, const Job *job, const Member *member,
                       local totals_t *lanes, local float *shares) {
    barrier(CLK_LOCAL_MEM_FENCE);
    lanes[get_local_id(0)] = own;
    barrier(CLK_LOCAL_MEM_FENCE);
    const int run = job->run.value;
    float sum = 0;
    _Pragma("unroll 4") for (int cell = member->rank; cell < job->rows * run; cell += member->size)
        sum += ((local float *)lanes)[(divide(cell, job->run) * (job->groups - 1) + group) * run + cell];
    return team_sum(sum, member, shares);
}

/* Each team offers its group's values, which every lane in that group then takes. */
INLINE void offer(float4 values, const Job *job, const Member *member, local float4 *offers) {
    barrier(CLK_LOCAL_MEM_FENCE);
    if (member->rank == 0) offers[get_local_id(0) >> job->sharer_bits] = values;
    barrier(CLK_LOCAL_MEM_FENCE);
}
#define OFFER_OF_LANE offers[divide(column * WIDTH + i, job.run)]

/* The image's centre, its mean relative to that, and its factor. */
INLINE float4 merged(global uint4 *records, float cells, float epsilon, const Job *job,
                     const Member *member, local float *shares) {
    float4 all[RECORDS];
    UNROLL for (int i = 0; i < RECORDS; i++) {
        const int band = member->rank + i * member->size;
        all[i] = as_float4(read_published(records + min(band, job->bands - 1)));
    }
    UNROLL for (int i = 0; i < RECORDS; i++)
        if (member->rank + i * member->size >= job->bands) all[i].yzw = 0;
    float centre = 0, sum = 0, squares = 0;
#if CENTRES
    UNROLL for (int i = 0; i < RECORDS; i++) centre += (all[i].x * all[i].w + all[i].y) * (1 / cells);
    centre = team_sum(centre, member, shares);
#endif
    UNROLL for (int i = 0; i < RECORDS; i++) {
        const float gap = all[i].x - centre;
        sum += all[i].y + all[i].w * gap;
        squares += all[i].z + gap * (2 * all[i].y + all[i].w * gap);
    }
    const float offset = CENTRES ? team_sum(sum, member, shares) * (1 / cells) : 0;
    const float variance = team_sum(squares, member, shares) * (1 / cells) - offset * offset;
    return (float4)(centre, offset, rsqrt((variance < 0 ? 0 : variance) + epsilon), 0);
}

#define START_OF(image) stepped(advanced(origin(walk), walk, 1, PIXELS, image), walk, 0, column)
#define EACH_STEP(end) _Pragma("unroll 2") for (int slot = item, pixel = first + row; pixel < end; slot += GROUP, pixel += job.rows)
#define START_COPY(start) start_copy(kept + slot, view1 + AT(stepped(start, walk, PIXELS, pixel).of[1]))
#define FETCH_STILL(v) if (!(MOVES(PIXELS) >> v & 1)) FETCH(v)
#define FETCH_MOVING(v) if (v != 1 && MOVES(PIXELS) >> v & 1) FETCH(v)
#define READ_KEPT \
    const Offsets at = stepped(start, walk, PIXELS, pixel); \
    Totals values; \
    fetched.bits1.whole = kept[slot]; \
    BODY_READS(FETCH_MOVING) \
    { EVALUATE(BODY, values) }

KERNEL bands(VIEW_PARAMETERS, const Job job, const float epsilon, global uint4 *all_records, global int *counters) {
    const Traversal *walk = &traversal;
    local uint4 kept[STEPS * GROUP];
    local totals_t lanes[GROUP];
    local float4 *const offers = (local float4 *)lanes;
    local int seen;
    DECLARE_SHARES
    const int item = get_local_id(0), own_band = (int)get_group_id(0) % job.bands;
    const int columns = walk->axis[0].count, pixels = walk->axis[PIXELS].count, column = item % columns;
    const int row = item / columns < job.rows ? item / columns : job.band;
    const int team = item >> job.sharer_bits, group = min(team, job.groups - 1);
    Member member;
    member.size = 1 << job.sharer_bits, member.rank = item & (member.size - 1);

    bool is_copying = false;
    for (int image = (int)get_group_id(0) / job.bands; image < walk->count; image += job.crews) {
        global uint4 *const records = all_records + ((long)image * job.groups + group) * job.bands;
        const Offsets start = START_OF(image), at = start;
        Fetched fetched;
        BODY_READS(FETCH_STILL)

        /* After giving up, this goes round all the bands and ends on its own again. */
        int first, end;
        for (int turn = 0;; turn++) {
            const int band = own_band + turn - (own_band + turn < job.bands ? 0 : job.bands);
            first = band * job.band, end = min(first + job.band, pixels);
            if (turn || !is_copying) EACH_STEP(end) START_COPY(start);
            await_copies();

            float centre = 0, sum = 0;
            Totals centres = {(totals_t)0};
            totals_t sums = 0, squares = 0;
#if CENTRES
            const int sample_end = min(first + job.sample, end);
            EACH_STEP(sample_end) {
                READ_KEPT
                centres.whole += values.whole;
            }
            centre = group_sum(centres.whole, group, &job, &member, lanes, shares);
            centre *= 1 / (float)((sample_end - first) * job.run.value);
            offer((float4)centre, &job, &member, offers);
            EACH_LANE centres.lane[i] = OFFER_OF_LANE.x;
#endif
            EACH_STEP(end) {
                READ_KEPT
                const totals_t value = values.whole - centres.whole;
                sums += value, squares += value * value;
            }
            if (CENTRES) sum = group_sum(sums, group, &job, &member, lanes, shares);
            const float square = group_sum(squares, group, &job, &member, lanes, shares);
            if (member.rank == 0 && team < job.groups)
                publish(records + band, as_uint4((float4)(centre, sum, square, (float)((end - first) * job.run.value))));
            const bool is_own = turn == 0 || turn == job.bands;
            if (is_own && meet(counters + image, turn ? job.bands : 1, &job, &seen)) break;
        }

        AFTER_READS(FETCH_STILL)
        offer(merged(records, (float)pixels * job.run.value, epsilon, &job, &member, shares), &job, &member, offers);
        Totals centres, offsets, factors;
        EACH_LANE {
            const float4 taken = OFFER_OF_LANE;
            centres.lane[i] = taken.x, offsets.lane[i] = taken.y, factors.lane[i] = taken.z;
        }

        /* Each packet makes way for the next image's, so that loads and stores overlap. */
        is_copying = image + job.crews < walk->count;
        const Offsets next = START_OF(is_copying ? image + job.crews : image);
        EACH_STEP(end) {
            READ_KEPT
            const Totals own = {(values.whole - centres.whole - offsets.whole) * factors.whole};
            Lanes0 result;
            AFTER_READS(FETCH_MOVING)
            EVALUATE(AFTER, result)
            store0(view0, at.of[0], walk->lane_stride[0], result.whole);
            if (is_copying) START_COPY(next);
        }
    }
}
