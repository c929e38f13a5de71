/* A queue of cache lines that the next block will read. The register tiles fetch them a few at a
 * time, so that memory is read while the arithmetic runs.
 */

#include "gemm/cpu/index.cl"

#define QUEUE_LENGTH (CLANG_ON_CPU ? 6144 : 0)
#define PREFETCH_STEPS (16 / TILE_VECTORS) /* of the depth, in one pass of the inner loop */
#define PREFETCH_LINES 2 /* in each pass: one would fall behind a result of few columns */
#define LINES(steps) ((steps) / (PREFETCH_STEPS / PREFETCH_LINES))

typedef struct {
    long next, count;
    size_t address[QUEUE_LENGTH + LINES(MAX_LANES)];
} Queue;

/* Ends the queue with a tile's worth of cached addresses, so the inner loop tests nothing. */
INLINE void end_queue(Queue *queue, long count) {
    queue->count = count;
    for (int i = 0; i < LINES(MAX_LANES); i++) queue->address[count + i] = (size_t)queue;
}

/* Queues a block of an operand, or as much as fits. Addresses outside the tensor do no harm. */
OUTLINED void enqueue(Queue *RESTRICT queue, const Source *source, const Operand *operand,
                      const Index *index, const int *extent, int first, int count,
                      const Table *depth, int depth_side) {
    Table free;
    tabulate(&free, index, extent, 0, first, count);
    if (queue->next == queue->count) queue->next = queue->count = 0;
    const bool along = operand->along_depth;
    const long *lines = along ? free.offset[0] : depth->offset[depth_side];
    const long *lanes = along ? depth->offset[depth_side] : free.offset[0];
    const int line_count = along ? free.count : depth->count;
    const int lane_count = along ? depth->count : free.count;
    const int gap = CACHE_LINE / sizeof(input_t) / operand->step;
    const int per_line = ceil_div(lane_count, gap);
    const int fitting = min(line_count, (int)(QUEUE_LENGTH - queue->count) / max(per_line, 1));
    const size_t group_start = (size_t)source->data + source->offset * sizeof(input_t);
    size_t *address = queue->address + queue->count;
    ROLLED for (int line = 0; line < fitting; line++) {
        const size_t start = group_start + lines[line] * sizeof(input_t);
        ROLLED for (long lane = 0; lane < lane_count; lane += gap)
            *address++ = start + lanes[lane] * sizeof(input_t);
    }
    end_queue(queue, queue->count + fitting * per_line);
}
