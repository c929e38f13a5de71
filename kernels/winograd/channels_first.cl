/* On a CPU, moves a tile whose channels are not neighbours to or from private memory.
 *
 * Where a row is contiguous, four cells of each channel move at once and are transposed in registers.
 */

#include "winograd/tiles.cl"

#if WIDTH >= 4

typedef union {
    lanes_t whole;
    VECTOR(ACCUMULATOR(INPUT), 4) quad[WIDTH / 4];
} Quads;

INLINE bool has_quads(const Job *job, const Step *step) {
    return step->lanes == WIDTH && job->axis[1].stride == 1 && job->axis[1].spacing == 1;
}

/* Rotates the bits of each element's index in four vectors by one. Twice sorts quads by cell, and
 * log2(WIDTH) times undoes that. */
INLINE void unzip(Quads *lines) {
    const lanes_t a = lines[0].whole, b = lines[1].whole, c = lines[2].whole, d = lines[3].whole;
    lines[0].whole = (lanes_t)(a.even, b.even);
    lines[1].whole = (lanes_t)(c.even, d.even);
    lines[2].whole = (lanes_t)(a.odd, b.odd);
    lines[3].whole = (lanes_t)(c.odd, d.odd);
}

#endif

#define QUAD(i) lines[(i) / (WIDTH / 4)].quad[(i) % (WIDTH / 4)]

INLINE void load_tile(const Job *job, const Step *step, global const input_t *image, lanes_t *tile) {
    ROLLED for (int row = 0; row < SOURCE_ROWS; row++, tile += SOURCE_COLUMNS) {
#if WIDTH >= 4
        const long at = cell_offset(job, step, row, 0), channel = job->image.channel;
        if (has_quads(job, step) && holds_cell(job, step, 0, row) && at >= 0 &&
            at + (WIDTH - 1) * channel + SOURCE_COLUMNS + 3 <= job->image_size) {
            UNROLL for (int first = 0; first < SOURCE_COLUMNS; first += 4) {
                Quads lines[4];
                EACH_LANE(i) QUAD(i) = LOAD_VECTOR(INPUT, 4, image + at + i * channel + first);
                unzip(lines), unzip(lines);
                EACH(j, 4) if (first + j < SOURCE_COLUMNS)
                    tile[first + j] = holds_cell(job, step, 1, first + j) ? lines[j].whole : 0;
            }
            continue;
        }
#endif
        ROLLED for (int column = 0; column < SOURCE_COLUMNS; column++)
            tile[column] = load_cell(job, step, image, row, column);
    }
}

INLINE void store_tile(const Job *job, const Step *step, global result_t *image,
                       const Epilogue *epilogue, lanes_t biases, const lanes_t *tile) {
    ROLLED for (int row = 0; row < RESULT_ROWS; row++, tile += RESULT_COLUMNS) {
#if WIDTH >= 4 && RESULT_COLUMNS == 4
        if (has_quads(job, step) && holds_cell(job, step, 0, row) && holds_cell(job, step, 1, 3)) {
            Quads lines[4];
            EACH(j, 4) lines[j].whole = tile[j];
            UNROLL for (int pass = 1; pass < WIDTH; pass *= 2) unzip(lines);
            const long at = cell_offset(job, step, row, 0), channel = job->image.channel;
            const Lanes bias = {biases};
            APPLY_EPILOGUE(epilogue, 4, EACH_LANE(i), QUAD(i), bias.lane[i],
                           LOAD_VECTOR(RESULT, 4, epilogue->addend + at + i * channel), at + i * channel, 1, 4);
            EACH_LANE(i) STORE_VECTOR(RESULT, 4, image + at + i * channel, QUAD(i));
            continue;
        }
#endif
        ROLLED for (int column = 0; column < RESULT_COLUMNS; column++)
            store_cell(job, step, image, epilogue, biases, row, column, tile[column]);
    }
}
