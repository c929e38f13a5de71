/* Between the tiles of an image and their points: result = DOWN * source * transpose(ACROSS).
 *
 * A step takes WIDTH channels of one tile. Filters and their gradients are images of one tile.
 *
 * TO_POINTS      1 if the image is the source, 0 if it is the result
 * DOWN, ACROSS   the matrices' entries by rows, which the compiler folds into the arithmetic
 * SOURCE_ROWS, SOURCE_COLUMNS, RESULT_ROWS, RESULT_COLUMNS   of a tile
 */

#include "lanes.cl"

/* A GPU keeps a tile in registers, which needs constant indices. A CPU could not hold one anyway. */
#if GROUP > 1
#define EACH_LINE(i, count) UNROLL for (int i = 0; i < count; i++)
#else
#define EACH_LINE(i, count) ROLLED for (int i = 0; i < count; i++)
#endif
#define EACH(i, count) UNROLL for (int i = 0; i < count; i++)

/* Adding to minus zero changes no value, so the first term costs no addition. */
#define COMBINE(sum, weights, values, count) \
    lanes_t sum = -(sum_t)0; \
    EACH(k, count) if (weights[k] != 0) sum = fma((lanes_t)weights[k], values[k], sum);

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
    long point_stride, count;
    Axis axis[2];
    Divisor inner_packets, tiles, outer_packets; /* a step's digits, before its group */
    int channels, steps, has_bias, has_addend, relu;
} Job;

typedef struct {
    long image, points; /* of the first channel; the image's at the tile's first cell */
    uint cell[2];
    int channel, lanes;
} Step;

INLINE Step step_at(const Job *job, index_t index) {
    int packet = next_digit(&index, job->inner_packets);
    int tile = next_digit(&index, job->tiles);
    packet += next_digit(&index, job->outer_packets) * job->inner_packets.value;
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

INLINE lanes_t read_source(const Job *job, const Step *step, global const input_t *source, int row,
                           int column) {
#if TO_POINTS
    input_bits bits = 0;
    if (holds_cell(job, step, 0, row) && holds_cell(job, step, 1, column))
        bits = fetch_input(source + cell_offset(job, step, row, column), job->image.channel, step->lanes);
    return widen_input(bits);
#else
    const long at = step->points + (row * SOURCE_COLUMNS + column) * job->point_stride;
    return widen_input(fetch_input(source + at, 1, step->lanes));
#endif
}

INLINE void transform_tile(const Job *job, const Step *step, global const input_t *source,
                           global result_t *result, global const result_t *bias,
                           global const result_t *addend) {
    const sum_t down[RESULT_ROWS][SOURCE_ROWS] = {DOWN};
    const sum_t across[RESULT_COLUMNS][SOURCE_COLUMNS] = {ACROSS};
    lanes_t halfway[RESULT_ROWS][SOURCE_COLUMNS];
    EACH_LINE(column, SOURCE_COLUMNS) {
        lanes_t cells[SOURCE_ROWS];
        EACH(row, SOURCE_ROWS) cells[row] = read_source(job, step, source, row, column);
        EACH(row, RESULT_ROWS) {
            COMBINE(sum, down[row], cells, SOURCE_ROWS)
            halfway[row][column] = sum;
        }
    }
#if !TO_POINTS
    lanes_t biases = 0;
    if (job->has_bias) biases = load_result(bias + step->channel, 1, step->lanes);
#endif
    EACH_LINE(row, RESULT_ROWS) EACH(column, RESULT_COLUMNS) {
        COMBINE(sum, across[column], halfway[row], SOURCE_COLUMNS)
#if TO_POINTS
        const long at = step->points + (row * RESULT_COLUMNS + column) * job->point_stride;
        store_result(result + at, 1, 0, step->lanes, sum);
#else
        if (!holds_cell(job, step, 0, row) || !holds_cell(job, step, 1, column)) continue;
        const long at = cell_offset(job, step, row, column);
        sum += biases;
        if (job->has_addend) sum += load_result(addend + at, job->image.channel, step->lanes);
        if (job->relu) sum = RELU(sum);
        store_result(result + at, job->image.channel, 0, step->lanes, sum);
#endif
    }
}

GROUP_KERNEL winograd_transform(global const input_t *restrict source, global result_t *restrict result,
                                global const result_t *restrict bias,
                                global const result_t *restrict addend, const Job job) {
    const int steps = GROUP > 1 ? 1 : job.steps;
    const index_t first = (index_t)get_global_id(0) * steps;
    ROLLED for (int i = 0; i < steps && first + i < job.count; i++) {
        Step step = step_at(&job, first + i);
        if (GROUP == 1 && step.lanes == WIDTH && job.image.channel == 1) {
            /* A copy of the code for whole vectors, with no test left in its loads and stores. */
            transform_tile(&job, &step, source, result, bias, addend);
        } else if (step.lanes > 0) {
            transform_tile(&job, &step, source, result, bias, addend);
        }
    }
}
