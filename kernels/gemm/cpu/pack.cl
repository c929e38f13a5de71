/* Copies blocks of an operand into local memory, converted and with zeros for padding.
 *
 * A block is lines by lanes, and an element's offset is its line's plus its lane's. The lanes are
 * cut once into pieces, each one masked vector load, and every line then reuses the cut.
 */

#include "common/squares.cl"
#include "gemm/cpu/index.cl"

typedef WIDE(MASK) mask_t;
#define AS_MASK WIDE(PASTE(as_, MASK))
#define AS_VECTOR WIDE(PASTE(as_, ACCUMULATOR(INPUT)))
#define TO_MASK WIDE(PASTE(convert_, MASK))
#define MAX_PERIOD 64

/* Piece j < vectors starts vector j. The later ones fill in vectors that span several runs. */
typedef struct {
    mask_t whole[MAX_LANES], clipped[MAX_LANES];
    long start[MAX_LANES], low, high;
    int vector[MAX_LANES];
    int vectors, count, step;
    int clipped_at[3], has_clipped;
    const Table *lanes;
    const long *offset;
} Pieces;

OUTLINED void cut(Pieces *pieces, const Table *lanes, int side, int step) {
    const int vectors = ceil_div(lanes->count, WIDTH);
    const WIDE(int) numbers = LOAD_WIDE(lane_numbers);
    int count = vectors;
    long low = LONG_MAX, high = LONG_MIN;
    for (int j = 0; j < vectors; j++) {
        const long *offset = lanes->offset[side] + j * WIDTH;
        const int filled = min(lanes->count - j * WIDTH, WIDTH);
        const bool single = filled == WIDTH && evenly_spaced(offset, step);
        for (int lane = 0; lane < filled;) {
            const int piece = lane ? count++ : j;
            const long start = offset[lane] - lane * step;
            int end = single ? WIDTH : lane + 1;
            while (end < filled && offset[end] == start + end * step) end++;
            pieces->start[piece] = start;
            pieces->vector[piece] = j;
            pieces->whole[piece] = TO_MASK(numbers >= lane & numbers < end);
            low = min(low, start);
            high = max(high, start + WIDTH * step);
            lane = end;
        }
    }
    pieces->vectors = vectors;
    pieces->count = count;
    pieces->step = step;
    pieces->low = low;
    pieces->high = high;
    pieces->has_clipped = 0;
    pieces->lanes = lanes;
    pieces->offset = lanes->offset[side];
}

INLINE bool same_cell(const Table *lines, int line, int x, int y, int z) {
    return lines->cell[0][line] == x & lines->cell[1][line] == y & lines->cell[2][line] == z;
}

/* Masks that leave out the padding of one line. They serve later lines of the same tap. */
INLINE void clip(Pieces *pieces, const Table *lines, int line, const int *size) {
    int *at = pieces->clipped_at;
    if (pieces->has_clipped && same_cell(lines, line, at[0], at[1], at[2])) return;
    pieces->has_clipped = 1;
    UNROLLED for (int axis = 0; axis < 3; axis++) at[axis] = lines->cell[axis][line];
    for (int piece = 0; piece < pieces->count; piece++) {
        WIDE(int) inside = -1;
        UNROLLED for (int axis = 0; axis < 3; axis++) {
            const int *cells = pieces->lanes->cell[axis] + pieces->vector[piece] * WIDTH;
            inside &= WIDE(as_uint)(LOAD_WIDE(cells) + at[axis]) < (uint)size[axis];
        }
        pieces->clipped[piece] = pieces->whole[piece] & TO_MASK(inside);
    }
}

/* Masking the bits, unlike multiplying, also removes a NaN. */
INLINE mask_t load_piece(global const input_t *from, int step, mask_t mask) {
    const vector_t first = LOAD_VECTOR(INPUT, WIDTH, from);
    if (step == 1) return AS_MASK(first) & mask;
    const vector_t second = LOAD_VECTOR(INPUT, WIDTH, from + WIDTH);
    return AS_MASK(EVERY_OTHER(vector_t, first, second, 0)) & mask;
}

INLINE void copy_line(local vector_t *RESTRICT to, int stride, global const input_t *from,
                      const Pieces *RESTRICT pieces, const mask_t *RESTRICT masks, int step, int flip) {
    const int vectors = pieces->vectors, count = pieces->count;
    ROLLED for (long j = 0; j < vectors; j++)
        to[j * stride] = AS_VECTOR(FLIPPED(load_piece(from + pieces->start[j], step, masks[j]), flip));
    ROLLED for (int j = vectors; j < count; j++) {
        local vector_t *vector = to + pieces->vector[j] * stride;
        *vector = AS_VECTOR(AS_MASK(*vector) ^ load_piece(from + pieces->start[j], step, masks[j]));
    }
}

/* For the few lines where a vector load would leave the tensor. */
OUTLINED void copy_line_by_element(local vector_t *to, int stride, const Source *source,
                                   long offset, const Pieces *pieces, const mask_t *masks) {
    ROLLED for (int piece = 0; piece < pieces->count; piece++) {
        const int j = pieces->vector[piece];
        if (piece == j) to[j * stride] = FLIPPED(0, source->flip);
        ROLLED for (int lane = 0; lane < WIDTH; lane++)
            if (((const MASK *)(masks + piece))[lane])
                ((local sum_t *)(to + j * stride))[lane] =
                    FLIPPED(LOAD(INPUT, source->data + (offset + pieces->offset[j * WIDTH + lane])), source->flip);
    }
}

/* After how many lines the first one's cell comes again, as it does when taps vary fastest. */
INLINE int cell_period(const Table *lines, int first, int count) {
    const int x = lines->cell[0][first], y = lines->cell[1][first], z = lines->cell[2][first];
    for (int period = 1; period < min(count, MAX_PERIOD); period++)
        if (same_cell(lines, first + period, x, y, z)) return period;
    return 1;
}

/* Vector j of line `first + i` goes to `to[i * line_stride + j * vector_stride]`. */
OUTLINED void pack(local vector_t *to, int line_stride, int vector_stride, const Source *source,
                   const Table *lines, int side, int first, int count, Pieces *pieces) {
    const Source from = *source;
    const int period = from.padded ? cell_period(lines, first, count) : 1;
    for (int residue = 0; residue < period; residue++) {
        for (int i = residue; i < count; i += period) {
            local vector_t *line = to + i * line_stride;
            const long offset = from.offset + lines->offset[side][first + i];
            const mask_t *masks = pieces->whole;
            if (from.padded) {
                const int place = locate(lines, first + i, pieces->lanes, from.image_size);
                if (place == OUTSIDE) {
                    ROLLED for (int j = 0; j < pieces->vectors; j++) line[j * vector_stride] = FLIPPED(0, from.flip);
                    continue;
                }
                if (place == CROSSING) {
                    clip(pieces, lines, first + i, from.image_size);
                    masks = pieces->clipped;
                }
            }
            if (offset + pieces->low < 0 || offset + pieces->high > from.size)
                copy_line_by_element(line, vector_stride, source, offset, pieces, masks);
            else if (pieces->step == 1)
                copy_line(line, vector_stride, from.data + offset, pieces, masks, 1, from.flip);
            else
                copy_line(line, vector_stride, from.data + offset, pieces, masks, 2, from.flip);
        }
    }
}

/* Turns WIDTH lines of `vectors` vectors into one strip, a square at a time. */
OUTLINED void transpose(local vector_t *RESTRICT strip, local const vector_t *RESTRICT lines,
                        int line_stride, int vectors) {
    ROLLED for (int j = 0; j < vectors; j++) {
        vector_t square[WIDTH];
        UNROLLED for (int i = 0; i < WIDTH; i++) square[i] = lines[i * line_stride + j];
        TRANSPOSE_SQUARE(vector_t, square)
        UNROLLED for (int i = 0; i < WIDTH; i++) strip[j * WIDTH + i] = square[i];
    }
}
