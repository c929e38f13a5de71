/* destination = BODY(sources), cell by cell. */

#include "map/traversal.cl"

#define FETCH_AHEAD(v) if (LIE##v == CONTIGUOUS) PREFETCH_AHEAD(view##v + at.of[v]);

INLINE Fetched fetch_operands(SOURCES const Traversal *walk, Offsets at) {
    Fetched fetched;
    BODY_READS(FETCH_AHEAD)
    BODY_READS(FETCH)
    return fetched;
}

INLINE values0 evaluated(const Traversal *walk, Fetched fetched) {
    Lanes0 result;
    EVALUATE(BODY, result)
    return result.whole;
}

KERNEL map(VIEW_PARAMETERS) {
    const Traversal *walk = &traversal;
    SWEEP(Fetched, fetch_operands(PASS_SOURCES walk, at), evaluated(walk, fetched))
}
