/* The product for groups of a few channels, channels last, on a CPU.
 *
 * One group uses only part of each cache line, so a work-item takes many groups together. It walks
 * through the positions RUN at a time, and copies their windows for SPAN neighbouring channels.
 * A packet is WIDTH features of one group. The arguments and the other parameters are cpu/gemm.cl's,
 * but `product.groups` counts blocks of groups.
 *
 * RUN    positions whose sums, or whose gradients, stay in registers
 * SPAN   channels that are copied together: a multiple of WIDTH, and at least one group
 */

#include "gemm/cpu/item.cl"
#include "gemm/cpu/prefetch.cl"

#define EACH_POSITION UNROLLED for (int m = 0; m < RUN; m++)
#define WINDOW_CELL(tap, m, channel) windows[((tap) * RUN + (m)) * SPAN + (channel)]
#define CHANNELS 2 /* in Product.extent */
#define FOLD_RUNS 32
#define PADDING LONG_MIN

typedef struct {
    Table positions, terms;       /* offsets in the image, and then in the grid or the filter */
    long source[MAX_LANES * RUN / 2]; /* of each tap and position; a tap has two terms or more */
    long ahead;                   /* from one run's cells to the next one's, more or less */
    int channels, taps, first_group, groups, packets; /* the last counts those of one group */
} Walk;

INLINE void start_walk(Walk *walk, const Product *product, const Item *item, const Index *terms,
                       int all_groups, int block_groups) {
    const int *origin = item->phase->origin;
    tabulate(&walk->terms, terms, item->extent, (int4)(origin[0], origin[1], origin[2], 0), 0,
             index_count(terms, item->extent));
    walk->channels = product->extent[CHANNELS];
    walk->taps = walk->terms.count / walk->channels;
    walk->first_group = item->group * block_groups;
    walk->groups = min(all_groups - walk->first_group, block_groups);
    walk->packets = product->extent[FEATURES] / WIDTH;
}

/* Finds the windows of up to RUN positions. Those past the end are all padding. */
INLINE void start_run(Walk *walk, const Product *product, const Item *item, const Index *index,
                      int first, int count) {
    const Table *positions = &walk->positions, *terms = &walk->terms;
    tabulate(&walk->positions, index, item->extent, 0, first, min(count, RUN));
    walk->ahead = RUN * index->stride[0][0];
    ROLLED for (int tap = 0, term = 0; tap < walk->taps; tap++, term += walk->channels) {
        long *source = walk->source + tap * RUN;
        ROLLED for (int m = 0; m < positions->count; m++) {
            bool inside = true;
            UNROLLED for (int axis = 0; axis < 3; axis++)
                inside &= (uint)positions->cell[axis][m] + terms->cell[axis][term] <
                          (uint)product->size[axis];
            source[m] = inside ? positions->offset[0][m] + terms->offset[0][term] : PADDING;
        }
        ROLLED for (int m = positions->count; m < RUN; m++) source[m] = PADDING;
    }
}

/* Copies the windows of as many groups from `group` on as fit a span. */
INLINE void copy_windows(local sum_t *RESTRICT windows, const Walk *RESTRICT walk,
                         global const input_t *image, long offset, int group) {
    const int count = min(walk->groups - group, SPAN / walk->channels) * walk->channels;
    offset += (long)(walk->first_group + group) * walk->channels;
    ROLLED for (int i = 0; i < walk->taps * RUN; i++, windows += SPAN) {
        local vector_t *to = (local vector_t *)windows;
        if (walk->source[i] == PADDING) {
            UNROLLED for (int j = 0; j < SPAN / WIDTH; j++) to[j] = 0;
            continue;
        }
        global const input_t *from = image + (offset + walk->source[i]);
        UNROLLED for (int j = 0; j < SPAN; j += CACHE_LINE / sizeof(input_t))
            PREFETCH((size_t)from + (walk->ahead + j) * sizeof(input_t));
        if (count == SPAN) {
            UNROLLED for (int j = 0; j < SPAN / WIDTH; j++)
                to[j] = LOAD_VECTOR(INPUT, WIDTH, from + j * WIDTH);
        } else {
            ROLLED for (int j = 0; j < count; j++) windows[j] = LOAD(INPUT, from + j);
        }
    }
}

/* Runs `use` for each lane of each term of each packet, with `cell` its offset in the filter and
 * `value` its place in `vectors`. */
#define EACH_WEIGHT(vectors, group_stride, feature_stride, use) \
    local sum_t *value = (local sum_t *)(vectors); \
    ROLLED for (int group = 0; group < walk.groups; group++) \
    ROLLED for (int packet = 0; packet < walk.packets; packet++) \
    ROLLED for (int term = 0; term < walk.terms.count; term++) \
    UNROLLED for (int lane = 0; lane < WIDTH; lane++, value++) { \
        const long cell = (walk.first_group + group) * (group_stride) + \
                          (packet * WIDTH + lane) * (feature_stride) + walk.terms.offset[1][term]; \
        use; \
    }

INLINE void sum_windows(vector_t *sums, const Walk *walk, local const sum_t *windows,
                        local const vector_t *weights) {
    volatile vector_t blocks[RUN]; /* there are no registers for them */
    const bool is_long = SHORT_SUMS && walk->terms.count > SHORT_TERMS + SHORT_TERMS / 2;
    EACH_POSITION sums[m] = 0;
    if (is_long) EACH_POSITION blocks[m] = 0;
    ROLLED for (long tap = 0, terms = 0; tap < walk->taps; tap++, terms += walk->channels) {
        if (is_long && terms + walk->channels > SHORT_TERMS) {
            EACH_POSITION blocks[m] += sums[m], sums[m] = 0;
            terms = 0;
        }
        ROLLED for (long channel = 0; channel < walk->channels; channel++) {
            const vector_t weight = *weights++;
            EACH_POSITION
                sums[m] = MULTIPLY_ADD(INPUT, (vector_t)WINDOW_CELL(tap, m, channel), weight, sums[m]);
        }
    }
    if (is_long) EACH_POSITION sums[m] += blocks[m];
}

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void
gather_groups_cpu(global const input_t *image, global const input_t *filter, global result_t *grid,
                  EPILOGUE_PARAMETERS, const Product product, int all_groups, int block_groups) {
    const Epilogue epilogue = EPILOGUE_ARGUMENTS;
    local vector_t memory[LOCAL_VECTORS];
    Item item;
    find_item(&item, &product, get_global_id(0));
    if (item.rows <= 0) return;
    Walk walk;
    start_walk(&walk, &product, &item, &product.depth, all_groups, block_groups);
    local sum_t *windows = (local sum_t *)memory;
    local vector_t *weights = memory + walk.taps * RUN * SPAN / WIDTH;
    EACH_WEIGHT(weights, product.right.group_stride, product.columns.stride[0][0],
                *value = LOAD(INPUT, filter + (item.phase->right_offset + cell)))

    const int span_groups = SPAN / walk.channels;
    const long ahead = RUN * product.rows.stride[1][0];
    for (int done = 0; done < item.rows; done += RUN) {
        start_run(&walk, &product, &item, &product.rows, item.first_row + done, item.rows - done);
        for (int group = 0, place = 0; group < walk.groups; group++, place++) {
            if (place == span_groups) place = 0;
            if (!place) copy_windows(windows, &walk, image, item.phase->left_offset, group);
            const long number = walk.first_group + group;
            for (int packet = 0; packet < walk.packets; packet++) {
                vector_t sums[RUN];
                sum_windows(sums, &walk, windows + place * walk.channels,
                            weights + (group * walk.packets + packet) * walk.terms.count);
                const long offset = item.phase->result_offset +
                                    number * product.result_group_stride + packet * WIDTH;
                const long *row = walk.positions.offset[1], feature = (number * walk.packets + packet) * WIDTH;
                APPLY_EPILOGUE(&epilogue, WIDTH, EACH_POSITION if (m < walk.positions.count), sums[m],
                               LOAD_VECTOR(RESULT, WIDTH, bias + feature),
                               LOAD_VECTOR(RESULT, WIDTH, addend + (offset + row[m])), offset + row[m], 1, WIDTH);
                EACH_POSITION if (m < walk.positions.count) {
                    const long at = offset + row[m];
                    STORE_VECTOR(RESULT, WIDTH, grid + at, sums[m]);
                    PREFETCH((size_t)grid + (at + ahead) * sizeof(result_t));
                }
            }
        }
    }
}

INLINE void add_products(local vector_t *RESTRICT sums, const Walk *walk,
                         local const sum_t *RESTRICT windows, const vector_t *gradients) {
    ROLLED for (long tap = 0; tap < walk->taps; tap++)
    ROLLED for (long channel = 0; channel < walk->channels; channel++) {
        vector_t chains[2] = {0, 0}; /* one would wait for each of its additions */
        EACH_POSITION chains[m % 2] =
            MULTIPLY_ADD(INPUT, (vector_t)WINDOW_CELL(tap, m, channel), gradients[m], chains[m % 2]);
        *sums++ += chains[0] + chains[1];
    }
}

OUTLINED void fold(local vector_t *totals, local vector_t *sums, int count) {
    ROLLED for (int i = 0; i < count; i++) BANK(vector_t, totals[i], sums[i]);
}

kernel __attribute__((reqd_work_group_size(1, 1, 1))) void
correlate_groups_cpu(global const input_t *image, global const input_t *grid,
                     global result_t *filter, const Product product, int all_groups,
                     int block_groups) {
    local vector_t memory[LOCAL_VECTORS];
    Item item;
    find_item(&item, &product, get_global_id(0));
    Walk walk;
    start_walk(&walk, &product, &item, &product.rows, all_groups, block_groups);
    const int count = walk.groups * walk.packets * walk.terms.count;
    local sum_t *windows = (local sum_t *)memory;
    local vector_t *sums = memory + walk.taps * RUN * SPAN / WIDTH, *totals = sums + count;
    ROLLED for (int i = 0; i < 2 * count; i++) sums[i] = 0;

    const int span_groups = SPAN / walk.channels;
    const long ahead = RUN * product.depth.stride[1][0];
    for (int run = 0, left = item.depth; left > 0; run++, left -= RUN) {
        start_run(&walk, &product, &item, &product.depth, item.first_depth + run * RUN, left);
        for (int group = 0, place = 0; group < walk.groups; group++, place++) {
            if (place == span_groups) place = 0;
            if (!place) copy_windows(windows, &walk, image, item.phase->left_offset, group);
            for (int packet = 0; packet < walk.packets; packet++) {
                const long offset = item.phase->right_offset + packet * WIDTH +
                                    (walk.first_group + group) * product.right.group_stride;
                vector_t gradients[RUN];
                EACH_POSITION {
                    gradients[m] = 0;
                    if (m >= walk.positions.count) continue;
                    const long at = offset + walk.positions.offset[1][m];
                    gradients[m] = LOAD_VECTOR(INPUT, WIDTH, grid + at);
                    PREFETCH((size_t)grid + (at + ahead) * sizeof(input_t));
                }
                add_products(sums + (group * walk.packets + packet) * walk.terms.count, &walk,
                             windows + place * walk.channels, gradients);
            }
        }
        if ((run + 1) % FOLD_RUNS == 0 || left <= RUN) fold(totals, sums, count);
    }
    const long offset = item.phase->result_offset + item.split * product.split_stride;
    EACH_WEIGHT(totals, product.result_group_stride, product.columns.stride[1][0],
                STORE(RESULT, filter + (offset + cell), *value))
}
