/* The weight gradient. A work-item sums one block of the filter over one chunk of the boxes.
 *
 * STEP   cells between two positions, if they slide
 */

#define FACTOR lanes_t
#define SUM_CELLS 1
#define PRODUCT_CELLS STEP

#include "direct/cpu/blocks.cl"

#define PREFETCH_STEPS (25 / SLIDE)

/* Totals are laid out as [packet][feature][term], each beside what its rounding has lost. */
typedef struct {
    lanes_t total, lost;
} Total;

typedef struct {
    int count[3], steps;
    int step[MOST_STEPS], position[MOST_STEPS];
} Positions;

OUTLINED void list_positions(Positions *list, const Job *job, const Block *block, const Box *source) {
    int steps = 0, position = 0;
    EACH(a, 3) list->count[a] = block->count[a];
    ROLLED for (int z = 0; z < block->count[0]; z++)
    ROLLED for (int y = 0; y < block->count[1]; y++, position += block->count[2]) {
        const int row = z * job->axis[0].down * source->pitch[0] + y * job->axis[1].down * source->pitch[1];
        ROLLED for (int x = 0; x < block->count[2]; x += SLIDE, steps++) {
            list->step[steps] = step_at(row + x * job->axis[2].down, x, block->count[2]);
            list->position[steps] = position + x;
        }
    }
    list->steps = steps;
}

OUTLINED void sum_box(local Total *totals, const Job *job, const Box *grid, const Box *source, const Positions *list,
                      const int *term_steps, int terms, Lines *lines) {
    const int length = ceil_div(list->steps, ceil_div(list->steps, BLOCK_STEPS));
    /* Every term goes through one block of positions while that is in the cache. */
    ROLLED for (int packet = 0; packet < grid->count[PACKETS]; packet++)
    ROLLED for (int first = 0; first < list->steps; first += length)
    ROLLED for (int feature = 0; feature < grid->count[CHANNELS]; feature += FEATURE_TILE)
    ROLLED for (int term = 0; term < terms; term += RUN) {
        lanes_t sums[FEATURE_TILE][RUN];
        long apart[RUN];
        local Total *total = totals + (packet * job->block[FEATURES] + feature) * terms + term;
        local const lanes_t *factors =
            grid->staged + packet * grid->pitch[PACKETS] + feature * grid->pitch[CHANNELS] + list->position[first];
        EACH(j, RUN / JOINED_SUMS) apart[j] = term_steps[term / JOINED_SUMS + j];
        EACH_SUM sums[f][j] = total[f * terms + j].lost;
        const int end = min(first + length, list->steps);
        ROLLED for (int step = first; step < end; step += PREFETCH_STEPS) {
            EACH(i, 2) prefetch_some(lines + i);
            factors = multiply(sums, source->staged + packet * source->pitch[PACKETS], apart, list->step + step,
                               list->step + min(step + PREFETCH_STEPS, end), factors, grid->pitch[CHANNELS]);
        }
        EACH_SUM {
            BANK(lanes_t, total[f * terms + j].total, sums[f][j]);
            total[f * terms + j].lost = sums[f][j];
        }
    }
}

INLINE void store_total(global result_t *weight, const Job *job, int group, lanes_t total) {
    Lanes sums = {total};
    if (job->source.lane_index == PACKETS) {
        ROLLED for (int i = 0; i < min(job->groups - group, WIDTH); i++)
            STORE(RESULT, weight + i * job->filter_group, sums.lane[i]);
        return;
    }
    UNROLL for (int count = WIDTH / 2; count; count /= 2) EACH(i, count) sums.lane[i] += sums.lane[i + count];
    STORE(RESULT, weight, sums.lane[0]);
}

SINGLE_KERNEL direct_weights(global const input_t *restrict source, global const input_t *restrict grid,
                             global result_t *restrict filter, const Job given) {
    local lanes_t memory[LOCAL_VECTORS];
    const Job *job = &given;
    Block block = {0};
    long number = get_global_id(0);
    ROLLED for (int index = PACKETS; index < RANK; index++)
        if (index != IMAGES) take_block(&block, job, index, &number);
    const long chunk = number, end = (chunk + 1) * job->boxes / job->chunks;

    const Box layout = source_box(job, &block, memory);
    Phase phase[3];
    EACH(a, 3) phase[a].tap = phase[a].cell = 0, phase[a].taps = block.count[TAPS_0 + a];
    /* A row of taps is filled up to whole joined sums, and the terms to whole runs. */
    int term_steps[MOST_STEPS + RUN], terms = 0;
    EACH_TERM(job, &block, &layout, phase, if (t2 % JOINED_SUMS == 0) term_steps[terms++] = cell * sizeof(lanes_t);)
    while (terms % (RUN / JOINED_SUMS)) term_steps[terms++] = 0;
    terms *= JOINED_SUMS;
    local Total *totals = (local Total *)(memory + job->weights_at);
    ROLLED for (int i = 0; i < block.count[PACKETS] * job->block[FEATURES] * terms; i++)
        totals[i].total = totals[i].lost = 0;

    Positions list;
    list.count[0] = list.count[1] = list.count[2] = 0;
    Lines lines[2];
    list_lines(lines, &job->source_pieces), list_lines(lines + 1, &job->grid_pieces);
    long box = number = chunk * job->boxes / job->chunks;
    take_box(&block, job, &number);
    while (box < end) {
        const Box cells = source_box(job, &block, memory), factors = grid_box(job, &block, memory, block.count[2]);
        const int positions[3] = {job->axis[0].positions, job->axis[1].positions, job->axis[2].positions};
        if (list.count[0] != block.count[0] || list.count[1] != block.count[1] || list.count[2] != block.count[2])
            list_positions(&list, job, &block, &cells);
        load_source(source, job, &cells);
        load_box(grid, &job->grid, factors, positions);
        number = ++box;
        take_box(&block, job, &number);
        if (box < end) {
            start_lines(lines, (size_t)source, sizeof(input_t), &job->source, source_box(job, &block, memory));
            start_lines(lines + 1, (size_t)grid, sizeof(input_t), &job->grid, grid_box(job, &block, memory, 0));
        }
        sum_box(totals, job, &factors, &cells, &list, term_steps, terms, lines);
    }

    ROLLED for (int packet = 0; packet < block.count[PACKETS]; packet++)
    ROLLED for (int feature = 0; feature < block.count[FEATURES]; feature++) {
        local const Total *total = totals + (packet * job->block[FEATURES] + feature) * terms;
        global result_t *first = filter + (filter_start(job, &block, packet, feature) + chunk * job->part_stride);
        const int row = ceil_div(phase[2].taps, JOINED_SUMS) * JOINED_SUMS;
        EACH_TERM(job, &block, &layout, phase,
                  store_total(first + weight, job, first_group(job, &block, packet), total[t2].total);
                  if (t2 + 1 == phase[2].taps) total += row;)
    }
}
