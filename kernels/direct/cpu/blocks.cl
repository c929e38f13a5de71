/* What the two forms share: the blocks that a convolution is cut into, and the inner loop.
 * See blocking.py.
 *
 * FEATURE_TILE, RUN   sums in registers: features, by positions in a gather and terms otherwise
 * SLIDE               the most steps that share their loads: neighbouring taps, or else positions
 * JOINED_SUMS         sums of a run whose cells are a known distance apart
 * LOCAL_VECTORS       of local memory
 * BLOCK_TERMS         the most in one running sum
 */

#include "direct/cpu/prefetch.cl"

/* The indices of a convolution that are not those of a box. */
#define FEATURES 6
#define TAPS_0 7
#define RANK 10

#define MOST_STEPS 4096 /* terms in a block of a gather, and positions in a box otherwise */
#define BLOCK_STEPS (BLOCK_TERMS / SLIDE)
#define EACH_SUM EACH(f, FEATURE_TILE) EACH(j, RUN)

typedef struct {
    View source, grid;
    Pieces source_pieces, grid_pieces;
    long filter_offset, filter_group, filter_feature, filter_channel, part_stride;
    long boxes, passes; /* of the channels and the taps */
    Axis axis[3];
    int extent[RANK];     /* for one lane */
    int block[RANK];
    int cells[3];         /* of the source, for one box and one block of taps */
    int plane;            /* vectors between two channels of those */
    int grid_at, weights_at; /* in local memory, after the source */
    int groups, chunks;
} Job;

/* Where one block of every index starts, and how long it is. */
typedef struct {
    int first[RANK], count[RANK];
} Block;

INLINE int ceil_div(int count, int size) { return (count + size - 1) / size; }

INLINE void start_at(Block *block, const Job *job, int index, int first) {
    block->first[index] = first;
    block->count[index] = min(job->block[index], job->extent[index] - first);
}

/* Takes the digit of `index` from a block's number. */
INLINE void take_block(Block *block, const Job *job, int index, long *number) {
    const int blocks = ceil_div(job->extent[index], job->block[index]);
    start_at(block, job, index, blocks > 1 ? *number % blocks * job->block[index] : 0);
    if (blocks > 1) *number /= blocks;
}

INLINE void take_box(Block *block, const Job *job, long *number) {
    EACH(axis, 3) take_block(block, job, 2 - axis, number);
    take_block(block, job, IMAGES, number);
}

/* Of the block's first position and tap, in cells times `up`. */
INLINE long window_start(const Job *job, const Block *block, int a) {
    const Axis *axis = job->axis + a;
    return (long)block->first[a] * axis->down + (long)block->first[TAPS_0 + a] * axis->dilation - axis->padding;
}

INLINE long first_cell(const Job *job, const Block *block, int a) {
    const long start = window_start(job, block, a), up = job->axis[a].up;
    return up == 1 ? start : (start > 0 ? start + up - 1 : start) / up;
}

INLINE Box source_box(const Job *job, const Block *block, local lanes_t *memory) {
    const int row = job->cells[2], plane = job->plane;
    Box box = {.pitch = {job->cells[1] * row, row, 1, job->block[CHANNELS] * plane, plane}, .staged = memory};
    EACH(index, 6) box.first[index] = block->first[index], box.count[index] = block->count[index];
    EACH(a, 3) box.first[a] = first_cell(job, block, a), box.count[a] = job->cells[a];
    return box;
}

/* Its rows are `row` vectors long. */
INLINE Box grid_box(const Job *job, const Block *block, local lanes_t *memory, int row) {
    const int plane = block->count[0] * block->count[1] * row | 1; /* odd, to spread over the cache's sets */
    Box box = {.pitch = {block->count[1] * row, row, 1, job->block[FEATURES] * plane, plane},
               .staged = memory + job->grid_at};
    EACH(index, 6) box.first[index] = block->first[index], box.count[index] = block->count[index];
    box.first[CHANNELS] = block->first[FEATURES], box.count[CHANNELS] = block->count[FEATURES];
    return box;
}

INLINE void load_source(global const input_t *source, const Job *job, const Box *box) {
    const int size[3] = {job->axis[0].size, job->axis[1].size, job->axis[2].size};
    load_box(source, &job->source, *box, size);
}

/* Runs `use` for each term of one phase on each axis, with the offsets of its `cell` in a source box
 * and of its `weight` in the filter. The terms of a row of taps are together. */
#define EACH_TERM(job, block, box, phase, use) \
    ROLLED for (int t0 = 0; t0 < phase[0].taps; t0++) \
    ROLLED for (int t1 = 0; t1 < phase[1].taps; t1++) \
    ROLLED for (int channel = 0; channel < (block)->count[CHANNELS]; channel++) \
    ROLLED for (int t2 = 0; t2 < phase[2].taps; t2++) { \
        const int tap[3] = {t0, t1, t2}; \
        int cell = channel * (job)->plane; \
        long weight = ((block)->first[CHANNELS] + channel) * (job)->filter_channel; \
        EACH(a, 3) { \
            cell += (phase[a].cell + tap[a] * (job)->axis[a].advance) * (box)->pitch[a]; \
            const int first = (block)->first[TAPS_0 + a] + phase[a].tap; \
            weight += (first + tap[a] * (job)->axis[a].period) * (job)->axis[a].filter; \
        } \
        use \
    }

INLINE int first_group(const Job *job, const Block *block, int packet) {
    return (block->first[PACKETS] + packet) * (job->source.lane_index == PACKETS ? WIDTH : 1);
}

INLINE long filter_start(const Job *job, const Block *block, int packet, int feature) {
    return job->filter_offset + first_group(job, block, packet) * job->filter_group +
           (block->first[FEATURES] + feature) * job->filter_feature;
}

/* A step is the bytes to its first cell. Where products slide, a whole byte below that counts them:
 * Oclgrind cannot switch on fewer bits. */
INLINE int step_at(int cell, int index, int count) {
    const int bytes = cell * sizeof(lanes_t);
    return SLIDE > 1 ? bytes << 8 | min(count - index, SLIDE) : bytes;
}

/* The cell that sum j meets in product i of a step. */
#define CELL_OF(j, i) ((j) % JOINED_SUMS * SUM_CELLS + (i) * PRODUCT_CELLS)
#define PRODUCT(f, j, i) \
    sums[f][j] = MULTIPLY_ADD(INPUT, ((local const lanes_t *)(first + apart[(j) / JOINED_SUMS]))[CELL_OF(j, i)], \
                              (lanes_t)factors[f * pitch + i], sums[f][j])

/* In the order of the cells, so that each is loaded once and needs one register. */
#define SLIDE_BY(count) \
    EACH(part, RUN / JOINED_SUMS) EACH(cell, CELL_OF(JOINED_SUMS - 1, count - 1) + 1) \
    EACH(i, count) EACH(j, JOINED_SUMS) if (CELL_OF(j, i) == cell) PRODUCT(0, part * JOINED_SUMS + j, i); \
    factors += count;

/* Adds the products of some steps, and returns where their factors end. A feature's are `pitch` after another's. */
INLINE local const FACTOR *multiply(lanes_t sums[FEATURE_TILE][RUN], local const lanes_t *cells, const long *apart,
                                    const int *step, const int *end, local const FACTOR *factors, long pitch) {
    ROLLED for (; step < end; step++) {
#if SLIDE > 1
        local const char *first = (local const char *)cells + (*step >> 8);
        switch ((uchar)*step) {
            case 1: SLIDE_BY(1) break;
            case 2: SLIDE_BY(2) break;
            case 3: SLIDE_BY(3) break;
            case 4: SLIDE_BY(4) break;
            default: SLIDE_BY(5)
        }
#else
        local const char *first = (local const char *)cells + *step;
        /* The inner loop's operands stay in registers, so it is the shorter one. */
        if (FEATURE_TILE > RUN) EACH(f, FEATURE_TILE) EACH(j, RUN) PRODUCT(f, j, 0);
        else EACH(j, RUN) EACH(f, FEATURE_TILE) PRODUCT(f, j, 0);
        factors++;
#endif
    }
    return factors;
}
