/* Which blocks make up each tile and step of gemm.cl, and where they lie in their tensors.
 *
 * Positions are cut into boxes of 64, with a power of two on each axis and on the batch. Terms are
 * cut into chunks: one line of the channels of one tap.
 *
 *               a block of rows   a block of columns   a step
 *   GATHER      a box             64 features or 32    a chunk
 *   otherwise   64 features       a chunk              a box
 *
 * The image's and the grid's maps are [channel, axes from the innermost, batch, group]. The
 * filter's is [contiguous index, tap, other index, group].
 */

#include "gemm/nvidia/wgmma/primitives.cl"

#define ROW_BLOCKS (CONSUMERS * CONSUMER_BLOCKS)
#define COLUMN_BLOCKS ((COLUMNS + 63) / 64)
#define STAGE_BYTES (ROW_BLOCKS * BLOCK_BYTES + COLUMNS * 128)

typedef struct {
    MapFields rows, columns;
    Divisor column_tiles, row_tiles, groups, chunks, boxes[3];
    int box_shift[4]; /* log2 of a box's extent on each axis, then on the batch */
    int last_box[4];  /* the furthest start at which a box has no absent positions */
    int image_step[3]; /* the map's coordinates per position */
    int tap_step[3], first_tap[9]; /* the filter map's coordinates per tap, and for each phase */
    int box_count, split_steps, tile_count;
    int primed_steps; /* that the consumers copy while the maps are built */
    int step_bytes, unused; /* that the engine copies */
} Tiling;

typedef struct {
    Phase phase;
    int first_tap, group, split, first_row_block, first_column, first_step, steps;
} Tile;

/* Phases come one after another, so that each work-group gets its share of the long ones. */
INLINE Tile locate_tile(const Geometry *g, const Tiling *tiling, int index) {
    Tile tile;
    tile.first_column = take_digit(&index, tiling->column_tiles) * COLUMNS;
    tile.first_row_block = take_digit(&index, tiling->row_tiles) * ROW_BLOCKS;
    tile.group = take_digit(&index, tiling->groups);
    tile.split = PHASES > 1 ? 0 : index;
    tile.phase = select_phase(g, index);
    tile.first_tap = 0;
    UNROLL for (int i = 0; i < PHASES; i++) tile.first_tap |= tiling->first_tap[i] & -(PHASES == 1 || index == i);
#if GATHER
    tile.first_step = tile.split * tiling->split_steps;
    tile.steps = clamp(tile.phase.tap_count * tiling->chunks.value - tile.first_step, 0, tiling->split_steps);
#else
    /* Split parts take the boxes in turn, so that overlapping windows are read at about the same time. */
    tile.first_step = tile.split;
    tile.steps = tiling->split_steps - (tile.split + (tiling->split_steps - 1) * g->splits >= tiling->box_count);
#endif
    return tile;
}

/* A box's first position. Boxes past the end lie past the batch. */
typedef struct {
    int position[RANK], image;
} Box;

INLINE Box locate_box(const Tiling *tiling, int index) {
    Box box;
    UNROLL for (int axis = RANK - 1; axis >= 0; axis--)
        box.position[axis] = take_digit(&index, tiling->boxes[axis]) << tiling->box_shift[axis];
    box.image = index << tiling->box_shift[3];
    return box;
}

/* The engine is slow to fill absent lines, so a box of rows that passes the end moves back. */
INLINE Box moved_back(const Tiling *tiling, Box box) {
    UNROLL for (int axis = 0; axis < RANK; axis++) box.position[axis] = min(box.position[axis], tiling->last_box[axis]);
    box.image = min(box.image, tiling->last_box[3]);
    return box;
}

typedef struct {
    int channel, tap[RANK];
} Chunk;

/* Chunks past the end lie past the channels. A GATHER takes a tap's chunks from the last, so that a
 * ragged one, which would slow the engine, is among the primed steps. */
INLINE Chunk locate_chunk(const Geometry *g, const Tiling *tiling, const Tile *tile, int index) {
    Chunk chunk;
    const int number = take_digit(&index, tiling->chunks);
    chunk.channel = (GATHER ? tiling->chunks.value - 1 - number : number) * LINE_CELLS;
    UNROLL for (int axis = RANK - 1; axis >= 0; axis--) chunk.tap[axis] = take_digit(&index, tile->phase.taps[axis]);
    if (!GATHER && index) chunk.channel = tiling->chunks.value * LINE_CELLS;
    return chunk;
}

INLINE Corner grid_corner(const Tile *tile, Box box, int channel) {
    Corner corner = {{channel}};
    UNROLL for (int axis = 0; axis < RANK; axis++) corner.at[RANK - axis] = box.position[axis];
    corner.at[RANK + 1] = box.image;
#if RANK < 3
    corner.at[RANK + 2] = tile->group;
#endif
    return corner;
}

INLINE Corner image_corner(const Geometry *g, const Tiling *tiling, const Tile *tile, Box box, Chunk chunk) {
    UNROLL for (int axis = 0; axis < RANK; axis++) {
        box.position[axis] = box.position[axis] * tiling->image_step[axis] +
                             chunk.tap[axis] * g->dilation[axis] + tile->phase.origin[axis];
    }
    return grid_corner(tile, box, chunk.channel);
}

/* What stays the same through a tile's steps. */
typedef struct {
#if GATHER
    Box boxes[ROW_BLOCKS];
#else
    Chunk chunks[COLUMN_BLOCKS];
#endif
} Blocks;

INLINE Blocks locate_blocks(const Geometry *g, const Tiling *tiling, const Tile *tile) {
    Blocks blocks;
#if GATHER
    UNROLL for (int i = 0; i < ROW_BLOCKS; i++) blocks.boxes[i] = moved_back(tiling, locate_box(tiling, tile->first_row_block + i));
#else
    UNROLL for (int i = 0; i < COLUMN_BLOCKS; i++)
        blocks.chunks[i] = locate_chunk(g, tiling, tile, (uint)tile->first_column / 64 + i);
#endif
    return blocks;
}

typedef struct {
    global const input_t *rows, *columns;
    global uchar *descriptors; /* of their maps */
} Operands;

#define ROW_BOX {64, ROW_LINE_BYTES, 1, FLAT_BOXES ? 1 : RANK + 1, ROW_VECTOR}
#if GATHER
#define COLUMN_BOX {COLUMNS_TRANSPOSED ? 64 : COLUMNS, COLUMN_LINE_BYTES, 2, 2, COLUMN_VECTOR}
#else
#define COLUMN_BOX {64, COLUMN_LINE_BYTES, 1, FLAT_BOXES ? 1 : RANK + 1, COLUMN_VECTOR}
#endif

#define LOAD_BOX(side, number, form, to, corner, streams) \
    if (by_engine) load_box(memory, to, operands.descriptors + number * MAP_BYTES, corner, arrival, streams); \
    else copy_box(memory, to, &tiling->side, operands.side, corner, form)

/* Starts the copies of one step into the stage at `to`: the row blocks, then the column blocks.
 * The engine tells the barrier at `arrival`. Without it, this takes a warp-group. */
INLINE void load_step(
    const Geometry *g, const Tiling *tiling, const Tile *tile, const Blocks *blocks, Operands operands,
    int step, local uchar *memory, uint to, bool by_engine, uint arrival) {
    const BoxForm row_box = ROW_BOX, column_box = COLUMN_BOX;
    const uint columns_to = to + ROW_BLOCKS * BLOCK_BYTES;
#if GATHER
    const Chunk chunk = locate_chunk(g, tiling, tile, tile->first_step + step);
    UNROLL for (int i = 0; i < ROW_BLOCKS; i++) {
        const Corner corner = image_corner(g, tiling, tile, blocks->boxes[i], chunk);
        LOAD_BOX(rows, 0, row_box, to + i * BLOCK_BYTES, corner, false);
    }
    int tap = tile->first_tap;
    UNROLL for (int axis = 0; axis < RANK; axis++) tap += chunk.tap[axis] * tiling->tap_step[axis];
    UNROLL for (int i = 0; i < (COLUMNS_TRANSPOSED ? COLUMN_BLOCKS : 1); i++) {
        const int feature = tile->first_column + 64 * i;
        const Corner corner = {{COLUMNS_TRANSPOSED ? feature : chunk.channel, tap,
                                COLUMNS_TRANSPOSED ? chunk.channel : feature, tile->group}};
        LOAD_BOX(columns, 1, column_box, columns_to + i * BLOCK_BYTES, corner, false);
    }
#else
    /* With one tap no cell is read again later, so the cache is better spent on the split parts. */
    const bool streams = tile->phase.tap_count == 1;
    const Box box = locate_box(tiling, tile->first_step + step * g->splits);
    UNROLL for (int i = 0; i < ROW_BLOCKS; i++) {
        const Corner corner = grid_corner(tile, box, (tile->first_row_block + i) * 64);
        LOAD_BOX(rows, 0, row_box, to + i * BLOCK_BYTES, corner, streams);
    }
    UNROLL for (int i = 0; i < COLUMN_BLOCKS; i++) {
        const Corner corner = image_corner(g, tiling, tile, box, blocks->chunks[i]);
        LOAD_BOX(columns, 1, column_box, columns_to + i * BLOCK_BYTES, corner, streams);
    }
#endif
}

/* Where a row, or a block of columns, lies in the result; `count` is how much of it exists. */
typedef struct {
    offset_t offset;
    int count;
} Span;

#if GATHER
#define COLUMN_STRIDE(g) (offset_t)(g)->grid.channel
#else
#define COLUMN_STRIDE(g) (offset_t)(g)->filter.channel
#endif

INLINE long result_start(const Geometry *g, const Tile *tile) {
    const long start = GATHER ? g->grid.offset + tile->group * g->grid.group + tile->phase.grid_offset
                              : g->filter.offset + tile->group * g->filter.group + tile->phase.filter_offset;
    return MERGES ? start : start + tile->split * g->split_stride;
}

INLINE Span result_row(const Geometry *g, const Tiling *tiling, const Tile *tile, int block, int row) {
#if GATHER
    const Box own = locate_box(tiling, tile->first_row_block + block), box = moved_back(tiling, own);
    Span span = {0, 1};
    UNROLL for (int axis = RANK - 1; axis >= 0; axis--) {
        const int position = box.position[axis] + (row & ((1 << tiling->box_shift[axis]) - 1));
        row >>= tiling->box_shift[axis];
        span.count &= position >= own.position[axis] && position < tile->phase.positions[axis];
        span.offset += position * (offset_t)g->grid.axis[axis];
    }
    span.count &= box.image + row >= own.image && box.image + row < g->batch;
    span.offset += (box.image + row) * (offset_t)g->grid.outer;
#else
    const int feature = (tile->first_row_block + block) * 64 + row;
    const Span span = {feature * (offset_t)g->filter.outer, feature < g->features};
#endif
    return span;
}

INLINE Span result_columns(const Geometry *g, const Tiling *tiling, const Tile *tile, int block) {
#if GATHER
    const int feature = tile->first_column + 64 * block;
    const Span span = {feature * (RESULT_VECTOR > 1 ? 1 : COLUMN_STRIDE(g)), g->features - feature};
#else
    const Chunk chunk = locate_chunk(g, tiling, tile, (uint)tile->first_column / 64 + block);
    Span span = {chunk.channel * COLUMN_STRIDE(g), g->channels.value - chunk.channel};
    UNROLL for (int axis = 0; axis < RANK; axis++) span.offset += chunk.tap[axis] * (offset_t)g->filter.axis[axis];
#endif
    return span;
}
