/* Adds a split's parts in the launch that computes them.
 *
 * Each warp leaves its sums in the workspace, and counts itself in. The last of those that share
 * their cells adds all the parts in order, so the bits do not depend on which one that is, and no
 * warp waits for another.
 *
 * Nothing clears the workspace beforehand. So a counter is valid only while its upper 52 bits are a
 * tag, made from its address and the launch's number. The last warp removes the tag.
 */

#include "gemm/nvidia/wgmma/sums.cl"
#include "common/published.cl"

#define COUNT_BITS 12
#define WARP_PART (SUMS / 4 * 32) /* vectors of four sums */
#define PARTS_IN_FLIGHT (64 / SUMS)

#if EMULATED

#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable

INLINE ulong launch_number(void) { return 0; }
INLINE ulong read_counter(global ulong *counter) { return atom_add(counter, 0); }
INLINE void replace_counter(global ulong *counter, ulong old, ulong fresh) { atom_cmpxchg(counter, old, fresh); }
INLINE uint count_in(global ulong *counter) { return atom_inc(counter); }

#else

INLINE ulong launch_number(void) {
    ulong number;
    asm("mov.u64 %0, %%gridid;" : "=l"(number));
    return number;
}
INLINE ulong read_counter(global ulong *counter) {
    ulong value;
    asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(value) : "l"(counter) : "memory");
    return value;
}
INLINE void replace_counter(global ulong *counter, ulong old, ulong fresh) {
    asm volatile("{ .reg .b64 found; atom.relaxed.gpu.global.cas.b64 found, [%0], %1, %2; }" :: "l"(counter), "l"(old), "l"(fresh) : "memory");
}
INLINE uint count_in(global ulong *counter) {
    ulong before;
    asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], 1;" : "=l"(before) : "l"(counter) : "memory");
    return before;
}

#endif

typedef struct {
    global ulong *counter;
    global uint4 *parts; /* this lane's share of the first */
    ulong tag, seen;
} Meeting;

/* Before the sums, so that the counter's read takes no time. `index` is the tile's. */
INLINE Meeting locate_meeting(const Geometry *g, const Tiling *tiling, const Tile *tile, int index, int warp, global uint4 *workspace) {
    const int tiles = tiling->column_tiles.value * tiling->row_tiles.value * tiling->groups.value;
    const long number = (index - tile->split * tiles) * 4L * CONSUMERS + warp;
    Meeting meeting;
    meeting.counter = (global ulong *)workspace + number;
    meeting.parts = workspace + tiles * 2L * CONSUMERS + number * g->splits * WARP_PART + get_local_id(0) % 32;
    meeting.tag = (((size_t)meeting.counter * 0x9E3779B97F4A7C15UL + launch_number()) * 0xD6E8FEB86659FD93UL | 1UL << 63) >> COUNT_BITS << COUNT_BITS;
    meeting.seen = get_local_id(0) % 32 ? meeting.tag : read_counter(meeting.counter);
    return meeting;
}

#define as_sums PASTE(as_, VECTOR(ACCUMULATOR(INPUT), 4))

/* Whether this warp came last, and now has the whole sums. Lanes without `has_rows` move nothing. */
INLINE bool merge_parts(const Geometry *g, const Tile *tile, Meeting meeting, sum_t *sums, bool has_rows, local uint *counts) {
    /* If this fails, another part has put the tag there. */
    if ((meeting.seen ^ meeting.tag) >> COUNT_BITS) replace_counter(meeting.counter, meeting.seen, meeting.tag);
    if (has_rows) UNROLL for (int i = 0; i < SUMS; i += 4) {
        const uint4 part = (uint4)(as_uint(sums[i]), as_uint(sums[i + 1]), as_uint(sums[i + 2]), as_uint(sums[i + 3]));
        publish(meeting.parts + tile->split * WARP_PART + 8 * i, part);
    }
    const bool leads = get_local_id(0) % 32 == 0;
    meet_warp();
    uint before = leads ? count_in(meeting.counter) : 0;
#if EMULATED
    if (leads) counts[get_local_id(0) / 32] = before;
    meet_warp();
    before = counts[get_local_id(0) / 32];
#else
    meet_warp();
    before = from_first_lane(before);
#endif
    if (before % (1 << COUNT_BITS) != g->splits - 1) return false;

    if (leads) replace_counter(meeting.counter, meeting.tag + g->splits, 0);
    UNROLL for (int i = 0; i < SUMS; i++) sums[i] = 0;
    if (has_rows) _Pragma("unroll 1") for (int first = 0; first < g->splits; first += PARTS_IN_FLIGHT) {
        uint4 parts[PARTS_IN_FLIGHT][SUMS / 4];
        UNROLL for (int p = 0; p < PARTS_IN_FLIGHT; p++) {
            UNROLL for (int i = 0; i < SUMS / 4; i++)
                parts[p][i] = first + p < g->splits ? read_published(meeting.parts + (first + p) * WARP_PART + 32 * i) : 0;
        }
        UNROLL for (int p = 0; p < PARTS_IN_FLIGHT; p++) {
            UNROLL for (int i = 0; i < SUMS; i += 4) {
                const VECTOR(ACCUMULATOR(INPUT), 4) part = as_sums(parts[p][i / 4]);
                sums[i] += part.x, sums[i + 1] += part.y, sums[i + 2] += part.z, sums[i + 3] += part.w;
            }
        }
    }
    return true;
}
