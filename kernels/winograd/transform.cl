/* Between the tiles of an image and their points: result = DOWN * source * transpose(ACROSS).
 *
 * A step takes WIDTH channels of one tile. Filters and their gradients are images of one tile.
 *
 * TO_POINTS      1 if the image is the source, 0 if it is the result
 * DOWN, ACROSS   the matrices' entries by rows, which the compiler folds into the arithmetic
 * SOURCE_ROWS, SOURCE_COLUMNS, RESULT_ROWS, RESULT_COLUMNS   of a tile
 */

#include "winograd/channels_first.cl"

/* A GPU keeps a tile in registers, which needs constant indices. A CPU can hold only a filter. */
#if GROUP > 1 || SOURCE_ROWS * SOURCE_COLUMNS <= 9 || RESULT_ROWS * RESULT_COLUMNS <= 9
#define EACH_LINE(i, count) UNROLL for (int i = 0; i < count; i++)
#else
#define EACH_LINE(i, count) ROLLED for (int i = 0; i < count; i++)
#endif

/* Adding to minus zero changes no value, so the first term costs no addition. */
#define COMBINE(sum, weights, values, count) \
    lanes_t sum = -(sum_t)0; \
    EACH(k, count) if (weights[k] != 0) sum = fma((lanes_t)weights[k], values[k], sum);

/* With `staged`, the image's cells are in `tile`. */
INLINE void transform_tile(const Job *job, const Step *step, global const input_t *source,
                           global result_t *result, const Epilogue *epilogue, lanes_t biases,
                           bool staged, lanes_t *tile) {
    const sum_t down[RESULT_ROWS][SOURCE_ROWS] = {DOWN};
    const sum_t across[RESULT_COLUMNS][SOURCE_COLUMNS] = {ACROSS};
    lanes_t halfway[RESULT_ROWS][SOURCE_COLUMNS];
    EACH_LINE(column, SOURCE_COLUMNS) {
        lanes_t cells[SOURCE_ROWS];
        EACH(row, SOURCE_ROWS) {
            const int place = row * SOURCE_COLUMNS + column;
#if TO_POINTS
            cells[row] = staged ? tile[place] : load_cell(job, step, source, row, column);
#else
            cells[row] =
                widen_input(fetch_input(source + step->points + place * job->point_stride, 1, step->lanes));
#endif
        }
        EACH(row, RESULT_ROWS) {
            COMBINE(sum, down[row], cells, SOURCE_ROWS)
            halfway[row][column] = sum;
        }
    }
    EACH_LINE(row, RESULT_ROWS) EACH(column, RESULT_COLUMNS) {
        COMBINE(sum, across[column], halfway[row], SOURCE_COLUMNS)
        const int place = row * RESULT_COLUMNS + column;
#if TO_POINTS
        store_result(result + step->points + place * job->point_stride, 1, 0, step->lanes, sum);
#else
        if (staged) tile[place] = sum;
        else store_cell(job, step, result, epilogue, biases, row, column, sum);
#endif
    }
}

#define POINTS (TO_POINTS ? RESULT_ROWS * RESULT_COLUMNS : SOURCE_ROWS * SOURCE_COLUMNS)

/* A CPU's own prefetcher cannot follow as many streams as there are points. */
INLINE void prefetch_points(const Job *job, const Step *step, size_t points) {
    const size_t first = step->points * sizeof(sum_t);
    if (first % 64 >= sizeof(lanes_t)) return;
    EACH(i, POINTS) PREFETCH(points + first + i * job->point_stride * sizeof(sum_t) + 128);
}

GROUP_KERNEL winograd_transform(global const input_t *restrict source, global result_t *restrict result,
                                EPILOGUE_PARAMETERS, const Job job) {
    const Epilogue epilogue = EPILOGUE_ARGUMENTS;
    const int steps = GROUP > 1 ? 1 : job.steps;
    const index_t first = (index_t)get_global_id(0) * steps;
    ROLLED for (int i = 0; i < steps && first + i < job.count; i++) {
        const Step step = step_at(&job, first + i);
        const lanes_t biases = !TO_POINTS && epilogue.flags.has_bias ? load_result(bias + step.channel, 1, step.lanes) : 0;
        if (GROUP > 1 || (step.lanes == WIDTH && job.image.channel == 1)) {
            if (GROUP == 1) prefetch_points(&job, &step, TO_POINTS ? (size_t)result : (size_t)source);
            transform_tile(&job, &step, source, result, &epilogue, biases, false, 0);
        } else {
            lanes_t tile[TO_POINTS ? SOURCE_ROWS * SOURCE_COLUMNS : RESULT_ROWS * RESULT_COLUMNS];
            if (TO_POINTS) load_tile(&job, &step, source, tile);
            transform_tile(&job, &step, source, result, &epilogue, biases, true, tile);
            if (!TO_POINTS) store_tile(&job, &step, result, &epilogue, biases, tile);
        }
    }
}
