/* A slice of the right operand in local memory: for each vector of columns, a strip along the depth. */

#include "gemm/cpu/pack.cl"

/* Packs by way of the scratch after the strips, if the operand must be transposed. */
INLINE void pack_right(local vector_t *strips, const Product *product, const Source *source,
                       const Table *columns, const Table *depth, Pieces *pieces) {
    const int strip_stride = product->strip_stride, line_stride = product->line_stride;
    if (!product->right.along_depth) {
        cut(pieces, columns, 0, product->right.step);
        pack(strips, 1, strip_stride, source, depth, 1, 0, depth->count, pieces);
        return;
    }
    local vector_t *scratch = strips + product->scratch_at;
    cut(pieces, depth, 1, product->right.step);
    for (int j = 0; j * WIDTH < columns->count; j++) {
        const int lines = min(columns->count - j * WIDTH, WIDTH);
        pack(scratch, line_stride, 1, source, columns, 0, j * WIDTH, lines, pieces);
        ROLLED for (int i = lines * line_stride; i < WIDTH * line_stride; i++) scratch[i] = 0;
        transpose(strips + j * strip_stride, scratch, line_stride, pieces->vectors);
    }
}

#if HAS_FLIP
/* Where a strip's sums start: minus what the flipped bits will add. */
INLINE vector_t flip_offset(local const vector_t *strip, int depth) {
    vector_t added = 0;
    ROLLED for (int k = 0; k < depth; k++) added += add_product(FLIP_BITS, strip[k], 0);
    return -added;
}
#endif

#if SHORT_SUMS
#define LEAST_REPEATS 4

/* Whether some column keeps returning to one value, other than zero. If none does, rounding errors
 * cancel, and short sums would cost 8% for nothing. Each value is compared with one of its
 * block, in all but the last eight bits. Its place has no period, or padding could hide them all. */
INLINE bool repeats(local const vector_t *strips, int strip_stride, int vectors, int depth) {
    if (depth <= SHORT_TERMS) return false;
    WIDE(int) most = 0;
    ROLLED for (int j = 0; j < vectors; j++) {
        local const WIDE(int) *strip = (local const WIDE(int) *)(strips + j * strip_stride);
        WIDE(int) count = 0;
        ROLLED for (int first = 0, n = 0; first < depth; first += SHORT_TERMS, n++) {
            const int end = min(first + SHORT_TERMS, depth);
            const WIDE(int) probe = strip[min(first + 13 * n * (n + 1) / 2 % SHORT_TERMS, end - 1)];
            const WIDE(int) model = probe << 1 == 0 ? INT_MAX : probe >> 8;
            count += model != INT_MAX; /* it will meet itself */
            _Pragma("unroll 4") for (int k = first; k < end; k++) count -= strip[k] >> 8 == model;
        }
        most = max(most, count);
    }
    return any(most >= LEAST_REPEATS);
}
#endif
