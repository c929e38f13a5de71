/* Where a step's tile lies in the image and among the points. See transform.py. */

#include "common/lanes.cl"
#include "epilogue/epilogue.cl"

#define EACH(i, count) UNROLL for (int i = 0; i < count; i++)

/* Cell i of tile (residue, q) is `first + residue + (q * step + i) * spacing`. */
typedef struct {
    long stride;
    int size, first, step, spacing;
    Divisor residues, tiles;
} Axis;

typedef struct {
    long offset, outer, group, channel;
} View;

typedef struct {
    View image, points; /* the outer index of the points counts tiles */
    long point_stride, count, image_size;
    Axis axis[2];
    Divisor inner_packets, tiles, outer_packets; /* a step's digits, before its group; one of the packets is 1 */
    int channels, steps, unused;
} Job;

typedef struct {
    long image, points; /* of the first channel; the image's at the tile's first cell */
    uint cell[2];
    int channel, lanes;
} Step;

INLINE Step step_at(const Job *job, index_t index) {
    int packet = next_digit(&index, job->inner_packets);
    int tile = next_digit(&index, job->tiles);
    packet += next_digit(&index, job->outer_packets);
    const int group = index, channel = packet * WIDTH;
    Step step;
    step.channel = group * job->channels + channel;
    step.lanes = WIDTH == 1 ? 1 : min(job->channels - channel, WIDTH);
    step.points = tile * job->points.outer + group * job->points.group + channel * job->points.channel;
    step.image = job->image.offset + group * job->image.group + channel * job->image.channel;
    UNROLL for (int a = 1; a >= 0; a--) {
        const Axis axis = job->axis[a];
        const int residue = take_digit(&tile, axis.residues);
        step.cell[a] = axis.first + residue + take_digit(&tile, axis.tiles) * axis.step * axis.spacing;
        step.image += (int)step.cell[a] * axis.stride;
    }
    step.image += tile * job->image.outer;
    return step;
}

INLINE bool holds_cell(const Job *job, const Step *step, int a, uint i) {
    return step->cell[a] + i * job->axis[a].spacing < job->axis[a].size;
}

INLINE long cell_offset(const Job *job, const Step *step, int row, int column) {
    return step->image + row * (job->axis[0].spacing * job->axis[0].stride) +
           column * (job->axis[1].spacing * job->axis[1].stride);
}

INLINE lanes_t load_cell(const Job *job, const Step *step, global const input_t *image, int row, int column) {
    const bool inside = holds_cell(job, step, 0, row) & holds_cell(job, step, 1, column);
    if (GROUP == 1 && !inside) return 0;
    /* A branch would keep a GPU from issuing a tile's loads together, so padding reads some cell. */
    const long at = inside ? cell_offset(job, step, row, column) : job->image.offset;
    const lanes_t values = widen_input(fetch_input(image + at, job->image.channel, step->lanes));
    return inside ? values : 0;
}

/* `biases` are those of the step's channels, if there are any. */
INLINE void store_cell(const Job *job, const Step *step, global result_t *image, const Epilogue *epilogue,
                       lanes_t biases, int row, int column, lanes_t sum) {
    if (!holds_cell(job, step, 0, row) || !holds_cell(job, step, 1, column)) return;
    const long at = cell_offset(job, step, row, column), channel = job->image.channel;
    APPLY_EPILOGUE(epilogue, WIDTH, , sum, biases, load_result(epilogue->addend + at, channel, step->lanes),
                   at, channel, step->lanes);
    store_result(image + at, channel, 0, step->lanes, sum);
}
