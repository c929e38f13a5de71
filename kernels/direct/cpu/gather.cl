/* Forward and backward-data. For each box of positions, a work-item loads the source, sums into
 * local memory, and stores the sums. Blocks of channels and of taps are passes over that box.
 *
 * STEP             cells between two positions of a run, or 0 if that is left to the job
 * SHARED_WEIGHTS   1 if the lanes are of one group
 */

#if SHARED_WEIGHTS
#define FACTOR sum_t
#else
#define FACTOR lanes_t
#endif
#define JOINED_SUMS (STEP ? RUN : 1)
#define SUM_CELLS STEP
#define PRODUCT_CELLS 1

#include "direct/cpu/blocks.cl"
#include "epilogue/epilogue.cl"

#define MOST_UP 64

/* What follows from a block of the filter. Boxes start at multiples of `up`, so it serves them all. */
typedef struct {
    Phase phase[3][MOST_UP];
    int residues[3], terms;
    int step[MOST_STEPS]; /* phase after phase */
} Terms;

#define EACH_PHASE(terms) \
    ROLLED for (residue[0] = 0; residue[0] < (terms)->residues[0]; residue[0]++) \
    ROLLED for (residue[1] = 0; residue[1] < (terms)->residues[1]; residue[1]++) \
    ROLLED for (residue[2] = 0; residue[2] < (terms)->residues[2]; residue[2]++)
#define PHASES(terms) {(terms)->phase[0][residue[0]], (terms)->phase[1][residue[1]], (terms)->phase[2][residue[2]]}

/* Weights are laid out as [packet][feature][term]. Those of a feature that only fills a tile repeat the last. */
OUTLINED void load_filter(Terms *terms, local FACTOR *weights, global const input_t *filter, const Job *job,
                          const Block *block, const Box *box) {
    ROLLED for (int a = 0; a < 3; a++) {
        Axis axis = job->axis[a];
        axis.taps = block->count[TAPS_0 + a];
        axis.padding = box->first[a] * axis.up - window_start(job, block, a);
        terms->residues[a] = min(axis.up, job->extent[a]);
        ROLLED for (int i = 0; i < terms->residues[a]; i++) terms->phase[a][i] = phase_at(&axis, i);
    }
    long offsets[MOST_STEPS];
    int count = 0, steps = 0, residue[3];
    EACH_PHASE(terms) {
        const Phase phase[3] = PHASES(terms);
        EACH_TERM(job, block, box, phase, offsets[count++] = weight;
                  if (t2 % SLIDE == 0) terms->step[steps++] = step_at(cell, t2, phase[2].taps);)
    }
    terms->terms = count;
    ROLLED for (int packet = 0; packet < block->count[PACKETS]; packet++) {
        const int groups = job->groups - first_group(job, block, packet);
        ROLLED for (int feature = 0; feature < job->block[FEATURES]; feature++) {
            const int real = min(feature, block->count[FEATURES] - 1);
            global const input_t *first = filter + filter_start(job, block, packet, real);
            ROLLED for (int term = 0; term < count; term++) {
#if SHARED_WEIGHTS
                *weights++ = LOAD(INPUT, first + offsets[term]);
#else
                *weights++ = load_weights(first + offsets[term], job->filter_group, groups);
#endif
            }
        }
    }
}

/* The `runs` runs of one row and phase, for a tile of features. */
INLINE void sum_row(local lanes_t *out, const Job *job, const Box *grid, local const lanes_t *cells, const int *begin,
                    const int *end, local const FACTOR *weights, long pitch, int runs, bool is_first_pass,
                    Lines *lines) {
    const long down = STEP ? STEP : job->axis[2].down, up = job->axis[2].up, plane = grid->pitch[CHANNELS];
    long apart[RUN];
    EACH(j, RUN) apart[j] = j * down * sizeof(lanes_t);
    ROLLED for (; runs > 0; runs--, cells += RUN * down, out += RUN * up) {
        lanes_t sums[FEATURE_TILE][RUN];
        EACH_SUM sums[f][j] = 0;
        EACH(i, 2) prefetch_some(lines + i);
        local const FACTOR *factors = weights;
        bool is_fresh = is_first_pass;
        ROLLED for (const int *step = begin;; step += BLOCK_STEPS, is_fresh = false) {
            const bool is_last = end - step <= BLOCK_STEPS;
            factors = multiply(sums, cells, apart, step, is_last ? end : step + BLOCK_STEPS, factors, pitch);
            if (is_fresh) EACH_SUM out[f * plane + j * up] = sums[f][j], sums[f][j] = 0;
            else if (is_last) EACH_SUM out[f * plane + j * up] += sums[f][j];
            else EACH_SUM BANK(lanes_t, out[f * plane + j * up], sums[f][j]);
            if (is_last) break;
        }
    }
}

OUTLINED void sum_box(const Job *job, const Box *grid, const Box *source, const Terms *terms,
                      local const FACTOR *all_weights, bool is_first_pass, Lines *lines) {
    const Axis *deep = job->axis, *wide = job->axis + 1, *along = job->axis + 2;
    ROLLED for (int packet = 0; packet < grid->count[PACKETS]; packet++) {
        local const FACTOR *weights = all_weights + packet * job->block[FEATURES] * terms->terms;
        const int *steps = terms->step;
        int residue[3];
        EACH_PHASE(terms) {
            const Phase phase[3] = PHASES(terms);
            const int row_terms = source->count[CHANNELS] * phase[2].taps, rows = phase[0].taps * phase[1].taps;
            const int row_steps = source->count[CHANNELS] * ceil_div(phase[2].taps, SLIDE);
            const int runs = ceil_div(grid->count[2] - residue[2], RUN * along->up);
            /* Rows of taps that meet only padding are left out. */
            const bool skips = phase[0].taps == 1 && wide->advance == 1 && job->source.lane_index != 1;
            ROLLED for (int z = residue[0], depth = 0; z < grid->count[0]; z += deep->up, depth += deep->down)
            ROLLED for (int y = residue[1], row = 0; y < grid->count[1]; y += wide->up, row += wide->down) {
                const long top = source->first[1] + row + phase[1].cell;
                const int begin = skips ? clamp(-top, 0L, (long)rows) : 0;
                const int end = skips ? clamp(wide->size - top, 0L, (long)rows) : rows;
                local const lanes_t *cells = source->staged + packet * source->pitch[PACKETS] +
                                             depth * source->pitch[0] + row * source->pitch[1];
                local lanes_t *out =
                    grid->staged + packet * grid->pitch[PACKETS] + z * grid->pitch[0] + y * grid->pitch[1] + residue[2];
                ROLLED for (int feature = 0; feature < grid->count[CHANNELS]; feature += FEATURE_TILE)
                    sum_row(out + feature * grid->pitch[CHANNELS], job, grid, cells, steps + begin * row_steps,
                            steps + end * row_steps, weights + feature * terms->terms + begin * row_terms, terms->terms,
                            runs, is_first_pass, lines);
            }
            steps += rows * row_steps, weights += rows * row_terms;
        }
    }
}

INLINE lanes_t load_result(global const result_t *cells, long stride, int count) {
    if (stride == 1 && count == WIDTH) return LOAD_LANES(RESULT, cells);
    Lanes values;
    EACH(i, WIDTH) values.lane[i] = LOAD(RESULT, cells + min(i, count - 1) * stride);
    return values.whole;
}

OUTLINED void finish_segment(const Epilogue *epilogue, const Job *job, const Box *box, int lanes) {
    const View *view = &job->grid;
    const Line line = line_of(view, box);
    const long features = job->extent[FEATURES], bias_lane = SHARED_WEIGHTS ? 0 : features;
    const long bias_stride[6] = {0, 0, 0, (SHARED_WEIGHTS ? 1 : WIDTH) * features, 1, 0};
    const long bias_step = bias_stride[view->order[BOX_RANK - 1]];
    lanes_t biases = 0;
    EACH_LINE(view, box, bias_stride, ROLLED for (long i = 0; i < line.count; i++) {
        if (epilogue->flags.has_bias && (!i || bias_step))
            biases = load_result(epilogue->bias + other + i * bias_step, bias_lane, lanes);
        const long cell = at + i * line.stride;
        lanes_t value = staged[i * line.pitch];
        APPLY_EPILOGUE(epilogue, WIDTH, , value, biases, load_result(epilogue->addend + cell, view->lane, lanes), cell,
                       view->lane, lanes);
        staged[i * line.pitch] = value;
    })
}

/* Lanes from `lanes` on are stored where the last one is, and before it. */
OUTLINED void store_segment(global result_t *tensor, const View *view, const Box *box, int lanes) {
    const Line line = line_of(view, box);
    long lane[WIDTH];
    EACH(i, WIDTH) lane[i] = min(i, lanes - 1) * view->lane;
    if (view->lane == 1 && lanes == WIDTH) {
        EACH_LINE(view, box, view->stride,
            ROLLED for (long i = 0; i < line.count; i++)
                store_lanes(tensor + at + i * line.stride, staged[i * line.pitch]);)
    } else if (line.stride == 1 && line.count >= 4) {
#define STORE_FOUR_CELLS(quad, part) \
    EACH(row, 4) STORE_VECTOR(RESULT, 4, tensor + at + i + lane[quad + 3 - row], rows[3 - row].part);
        EACH_LINE(view, box, view->stride, EACH_SQUARE(i, line.count) {
            lanes_t square[WIDTH];
            EACH(j, WIDTH) square[j] = staged[(i + j) * line.pitch];
            TRANSPOSE_SQUARE(lanes_t, square)
            EACH(j, WIDTH) store_lanes(tensor + at + i + lane[WIDTH - 1 - j], square[WIDTH - 1 - j]);
        } EACH_FOUR(i, line.count) {
            lanes_t rows[4];
            EACH(row, 4) rows[row] = staged[(i + row) * line.pitch];
            transpose(rows);
            EACH_QUAD_DOWN(STORE_FOUR_CELLS)
        })
    } else {
        EACH_LINE(view, box, view->stride, ROLLED for (long i = 0; i < line.count; i++) {
            local const sum_t *values = (local const sum_t *)(staged + i * line.pitch);
            EACH(j, WIDTH) STORE(RESULT, tensor + at + i * line.stride + lane[WIDTH - 1 - j], values[WIDTH - 1 - j]);
        })
    }
}

/* Returns the number of the block of the filter, if a box has only one pass. */
INLINE long find_block(Block *block, const Job *job, long box, long pass) {
    take_box(block, job, &box);
    const long filter_block = box;
    take_block(block, job, FEATURES, &box);
    take_block(block, job, PACKETS, &box);
    EACH(a, 3) take_block(block, job, TAPS_0 + 2 - a, &pass);
    take_block(block, job, CHANNELS, &pass);
    return filter_block;
}

SINGLE_KERNEL direct(global const input_t *restrict source, global const input_t *restrict filter,
                     global result_t *restrict grid, EPILOGUE_PARAMETERS, const Job given) {
    local lanes_t memory[LOCAL_VECTORS];
    const Job *job = &given;
    const Epilogue epilogue = EPILOGUE_ARGUMENTS;
    local FACTOR *weights = (local FACTOR *)(memory + job->weights_at);
    const long chunk = get_global_id(0), end = (chunk + 1) * job->boxes / job->chunks;
    Terms terms;
    Lines lines[2];
    list_lines(lines, &job->source_pieces), list_lines(lines + 1, &job->grid_pieces);
    Block next;
    long box = chunk * job->boxes / job->chunks, wanted = find_block(&next, job, box, 0), loaded = -1;
    ROLLED for (long pass = 0; box < end;) {
        const Block block = next;
        const int run = RUN * job->axis[2].up;
        const Box cells = source_box(job, &block, memory);
        const Box sums = grid_box(job, &block, memory, ceil_div(block.count[2], run) * run);
        const bool is_first = pass == 0, is_last = ++pass == job->passes;
        if (job->passes > 1 || loaded != wanted) load_filter(&terms, weights, filter, job, &block, &cells);
        load_source(source, job, &cells);
        if (is_last) pass = 0, box++;
        loaded = wanted, wanted = find_block(&next, job, box, pass);
        if (box < end)
            start_lines(lines, (size_t)source, sizeof(input_t), &job->source, source_box(job, &next, memory));
        if (is_first) start_lines(lines + 1, (size_t)grid, sizeof(result_t), &job->grid, sums);
        sum_box(job, &sums, &cells, &terms, weights, is_first, lines);
        if (is_last) EACH_SEGMENT(&job->grid, sums, if (segment.high) {
            if (!is_empty(&epilogue)) finish_segment(&epilogue, job, &part, segment.high);
            store_segment(grid, &job->grid, &part, segment.high);
        })
    }
}
