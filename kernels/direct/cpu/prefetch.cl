/* Fetches the cache lines of a later box a few at a time, so that memory is read while the arithmetic
 * runs. Boxes are alike, so one list of offsets serves them all. Addresses outside a tensor do no harm.
 */

#include "direct/cpu/boxes.cl"

#define MOST_LINES 2048
#define MOST_AT_ONCE 64

/* A box as runs of neighbouring bytes: one for each value of the indices, lanes included. */
typedef struct {
    long stride[6];
    int count[6];
    int bytes;
    int at_once; /* lines for each tile of sums */
} Pieces;

typedef struct {
    size_t start;
    int next, count, at_once;
    int offset[MOST_LINES + MOST_AT_ONCE];
} Lines;

OUTLINED void list_lines(Lines *lines, const Pieces *pieces) {
    int count = 0, digit[6] = {0, 0, 0, 0, 0, 0}, index = 0;
    long start = 0;
    while (index < 6 && count < MOST_LINES) {
        ROLLED for (int byte = 0; byte < pieces->bytes && count < MOST_LINES; byte += CACHE_LINE)
            lines->offset[count++] = start + byte;
        ROLLED for (index = 0; index < 6 && ++digit[index] == pieces->count[index]; index++)
            start -= (digit[index] - 1) * pieces->stride[index], digit[index] = 0;
        if (index < 6) start += pieces->stride[index];
    }
    lines->at_once = pieces->at_once;
    lines->next = lines->count = count;
    ROLLED for (int i = 0; i < MOST_AT_ONCE; i++) lines->offset[count + i] = 0;
}

INLINE void start_lines(Lines *lines, size_t tensor, long cell_bytes, const View *view, Box box) {
    EACH(axis, 3) if (axis != view->lane_index) box.first[axis] = max(box.first[axis], 0L);
    lines->start = tensor + (view->offset + first_offset(view->stride, &box)) * cell_bytes;
    lines->next = 0;
}

INLINE void prefetch_some(Lines *lines) {
    if (lines->next >= lines->count) return;
    const int *offset = lines->offset + lines->next, *end = offset + lines->at_once;
    const size_t start = lines->start;
    ROLLED for (; offset < end; offset += 2) PREFETCH(start + offset[0], 2), PREFETCH(start + offset[1], 2);
    lines->next += lines->at_once;
}
