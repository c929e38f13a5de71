/* destination = the source's cell `index` strides further on, or zero if there is no such cell.
 *
 * View 1 is the source and view 2 the indices. A negative index counts from the end.
 */

#include "map/traversal.cl"

typedef struct {
    long length, stride;
} Job;

INLINE Bits1 gathered(SOURCES const Traversal *walk, const Job *job, Offsets at) {
    const Lanes2 indices = {widen2(fetch2(view2, at.of[2], walk->lane_stride[2]))};
    Bits1 bits;
    bits.whole = 0;
    UNROLL for (int i = 0; i < (LIE2 == SAME ? 1 : WIDTH); i++) {
        const ulong index = indices.lane[i] + (indices.lane[i] < 0 ? job->length : 0);
        if (index >= (ulong)job->length) continue;
        const index_t cell = at.of[1] + (index_t)index * (index_t)job->stride;
        if (LIE2 == SAME) PREFETCH_AHEAD(view1 + cell);
        if (LIE2 == SAME) bits = fetch1(view1, cell, walk->lane_stride[1]);
        else bits.lane[i] = view1[AT(cell + i * (index_t)walk->lane_stride[1])];
    }
    return bits;
}

KERNEL gather(VIEW_PARAMETERS, const Job job) {
    const Traversal *walk = &traversal;
    SWEEP(Bits1, gathered(PASS_SOURCES walk, &job, at), widen1(fetched))
}
