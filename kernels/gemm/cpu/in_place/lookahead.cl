/* Prefetches a block whose offsets are those of one table plus those of another, a few lines at a time. */

#include "gemm/cpu/index.cl"

#define MOST_AT_ONCE 40

/* A table's offsets as runs of near cells, in bytes. */
typedef struct {
    long first[MAX_LANES], length[MAX_LANES], bytes;
    int count;
} Runs;

typedef struct {
    const Runs *outer, *inner;
    size_t base, next, end;
    int outer_at, inner_at, at_once;
} Lookahead;

/* Offsets join a run if they lie less than a line and `reach` bytes after it. */
OUTLINED void find_near_runs(Runs *RESTRICT runs, const long *offset, int count, long cell_bytes, long reach) {
    const long gap = (reach + CACHE_LINE) / cell_bytes;
    long bytes = 0;
    int found = 0;
    ROLLED for (int i = 0; i < count; found++) {
        const long first = offset[i];
        ROLLED for (i++; i < count && (ulong)(offset[i] - offset[i - 1]) <= gap;) i++;
        runs->first[found] = first * cell_bytes;
        bytes += runs->length[found] = (offset[i - 1] - first) * cell_bytes;
    }
    runs->count = found;
    runs->bytes = bytes;
}

/* Spreads the block over `turns` calls of `prefetch_some`. Addresses outside the tensor do no harm. */
INLINE void look_at(Lookahead *ahead, size_t base, const Runs *outer, const Runs *inner, int turns) {
    const long pieces = outer->count * inner->count;
    const long lines = (outer->bytes * inner->count + inner->bytes * outer->count) / CACHE_LINE + pieces;
    const int at_once = min(lines * 9 / 8 / turns + 1, (long)MOST_AT_ONCE);
    *ahead = (Lookahead){outer, inner, base, 1, 0, 0, 0, pieces ? at_once : 0};
}

INLINE void prefetch_some(Lookahead *ahead) {
    size_t next = ahead->next;
    ROLLED for (int left = ahead->at_once; left > 0; left--, next += CACHE_LINE) {
        if (next > ahead->end) {
            if (ahead->inner_at == ahead->inner->count) ahead->inner_at = 0, ahead->outer_at++;
            if (ahead->outer_at == ahead->outer->count) {
                ahead->at_once = 0;
                return;
            }
            const int i = ahead->outer_at, j = ahead->inner_at++;
            next = ahead->base + ahead->outer->first[i] + ahead->inner->first[j];
            ahead->end = next + ahead->outer->length[i] + ahead->inner->length[j];
            next &= -CACHE_LINE;
        }
        PREFETCH(next);
    }
    ahead->next = next;
}
