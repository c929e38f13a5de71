/* One axis of a direct convolution. See spec.py:
 *
 *     cell * up = position * down + tap * dilation - padding
 */

#include "common/sums.cl"
#include "common/walk.cl"

#define ROLLED _Pragma("unroll 1")
#define EACH(i, count) UNROLL for (int i = 0; i < (count); i++)

typedef struct {
    long source, grid, filter; /* strides */
    int size, positions, taps, up, down, dilation, padding;
    int period;  /* between the taps that meet a cell at one position */
    int advance; /* cells between two such taps */
    int inverse; /* of `advance`, modulo `period` */
} Axis;

/* The taps that meet a cell at one position: `taps` of them from `tap` on, the first at `cell`. */
typedef struct {
    int tap, taps;
    index_t cell;
} Phase;

INLINE Phase phase_at(const Axis *axis, index_t position) {
    const index_t start = position * axis->down - axis->padding;
    Phase phase = {0, axis->taps, start};
    if (axis->up == 1) return phase;
    const int common = axis->up / axis->period, gap = (axis->up - start % axis->up) % axis->up;
    phase.tap = (index_t)(gap / common) * axis->inverse % axis->period;
    phase.taps = gap % common || phase.tap >= axis->taps ? 0 : (axis->taps - 1 - phase.tap) / axis->period + 1;
    phase.cell = phase.taps ? (start + (index_t)phase.tap * axis->dilation) / axis->up : 0;
    return phase;
}
