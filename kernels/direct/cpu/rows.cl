/* What the depthwise kernels that read in place share: their job, and its rows.
 *
 * TAPS   on axis 2
 */

#include "direct/cpu/vectors.cl"

#define MOST_ROWS 25

typedef struct {
    long source_offset, source_image, grid_offset, grid_image, filter_offset, filter_group;
    long rows; /* of the grid, in the whole batch */
    Axis axis[3];
    int groups, blocks, chunks, unused;
} Job;

/* The rows of the source that one row of the grid meets. */
typedef struct {
    long grid, source[MOST_ROWS];
    int weights[MOST_ROWS], count;
} Rows;

INLINE void find_rows(Rows *rows, const Job *job, long image, int z, int y) {
    const Axis *deep = job->axis, *wide = job->axis + 1;
    const Phase planes = phase_at(deep, z), lines = phase_at(wide, y);
    rows->grid = job->grid_offset + image * job->grid_image + z * deep->grid + y * wide->grid;
    const long first = job->source_offset + image * job->source_image;
    rows->count = 0;
    ROLLED for (int i = 0; i < planes.taps; i++)
    ROLLED for (int j = 0; j < lines.taps; j++) {
        const ulong plane = planes.cell + (long)i * deep->advance, line = lines.cell + (long)j * wide->advance;
        if (plane >= deep->size || line >= wide->size) continue;
        const int row = (planes.tap + i * deep->period) * wide->taps + lines.tap + j * wide->period;
        rows->source[rows->count] = first + plane * deep->source + line * wide->source;
        rows->weights[rows->count++] = row * TAPS;
    }
}

/* A last packet that would be short overlaps the one before. */
INLINE int first_channel(const Job *job, int packet) { return min(packet * WIDTH, job->groups - WIDTH); }
