/* What the depthwise kernels share: who takes which tile, and how it is read. See tiling.py.
 *
 * A tile is ROWS x RUN positions of WIDTH channels, on axes 1 (Y) and 2 (X). A work-item reads the
 * span of cells that it meets through TAPS_Y x TAPS_X taps once, and keeps it in registers. A packet
 * is the tile's channels. A work-group takes a block of packets through a chunk of tiles.
 *
 * INPUT, RESULT, GRID      element types
 * CHANNELS_LAST            1 if neighbouring work-items take neighbouring packets; 0, tiles
 * UP_*, DOWN_*, LEAD_*     cell i of the span meets position j through tap i * UP - j * DOWN - LEAD
 * ROLLS                    1 if a tile is a strip of the job's length, taken row by row. ROWS is then 1
 * PHASED                   1 if the taps that a tile meets depend on where it is
 * SOURCE_WIDTH             WIDTH, or 1 if all channels of a packet read the same cell
 * SOURCE_PACK, GRID_PACK   cells of a row in one aligned access; 0 if they are not neighbours
 * SOURCE_WORDS, GRID_WORDS integer types of those accesses: compilers split vectors of halves
 * AHEAD                    rows that are fetched before the first is used
 * SHORT_SUMS               1 if running sums must be short: see sums.cl
 */

#include "direct/window.cl"

#define X 2
#define Y 1
#define TAPS (TAPS_Y * TAPS_X)
#define SPAN_OF(positions, A) ((((positions) - 1) * DOWN_##A + LEAD_##A + TAPS_##A - 1) / UP_##A + 1)
#define SPAN_Y SPAN_OF(ROWS, Y)
#define SOURCE_CELLS (SOURCE_PACK ? SOURCE_PACK : 1)
#define GRID_CELLS (GRID_PACK ? GRID_PACK : 1)
#define FETCHES ((SPAN_OF(RUN, X) + SOURCE_CELLS - 1) / SOURCE_CELLS)
#define GROUP_KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void

typedef STORAGE(INPUT) input_t;
typedef STORAGE(RESULT) result_t;
typedef STORAGE(GRID) grid_t;
typedef ACCUMULATOR(INPUT) sum_t;

#define BITS(type, WORDS, cells, lanes) \
    union { \
        uint word[(sizeof(WORDS) + 3) / 4]; \
        WORDS whole; \
        type cell[cells][lanes]; \
    }
typedef BITS(input_t, SOURCE_WORDS, SOURCE_CELLS, SOURCE_WIDTH) SourceBits;
typedef BITS(grid_t, GRID_WORDS, GRID_CELLS, WIDTH) GridBits;

/* An address is the tensor's plus one unsigned sum, which takes two instructions. Compilers widen
 * each term of a signed one, and take up to ten. */
#if WIDE
typedef ulong offset_t;
#else
typedef uint offset_t;
#endif
#define AT(type, tensor, row, column) ((global type *)((tensor) + (offset_t)((row) + (column))))

/* How tiles cover an axis. With dilation, positions share cells only if they are `spacing` apart. */
typedef struct {
    Divisor spacing, tiles;
    int cell_step;  /* between the cells of a span */
    int tap_blocks; /* of TAPS_Y or TAPS_X taps; on axis 0, of one */
} Sweep;

typedef struct {
    long offset, image, channel, term;
} View;

typedef struct {
    View source, grid, filter; /* `channel` steps through the grid's channels */
    long part_stride;
    Axis axis[3];
    Sweep sweep[3];
    Divisor multiplier;         /* the grid's channels that read one of the source */
    Divisor tap_blocks, blocks; /* the digits of a work-group's number, before its chunk */
    Divisor block, workers;     /* the digits of a work-item's number */
    int channels, terms;        /* of the grid; of the source, for each of those */
    int tiles, steps;           /* in all; for each work-item */
    int rows;                   /* of a tile */
} Job;

typedef struct {
    int tap_block, chunk, first_channel; /* of the work-group */
    int packet, worker, channel;
    bool idle;
} Share;

typedef struct {
    offset_t source, grid; /* the source's at cell 0, the grid's at the first position */
    index_t position[3];
    Phase phase[3];
    bool exists;
} Tile;

INLINE Share share_of(const Job *job) {
    Share share;
    int group = get_group_id(0), item = get_local_id(0);
    share.tap_block = take_digit(&group, job->tap_blocks);
    share.first_channel = take_digit(&group, job->blocks) * job->block.value * WIDTH;
    share.chunk = group;
    if (CHANNELS_LAST) share.packet = take_digit(&item, job->block), share.worker = item;
    else share.worker = take_digit(&item, job->workers), share.packet = item;
    share.channel = share.first_channel + share.packet * WIDTH;
    share.idle = share.worker >= job->workers.value || share.packet >= job->block.value ||
                 share.channel >= job->channels;
    return share;
}

INLINE Tile tile_at(const Job *job, const Share *share, int step) {
    Tile tile;
    int index = (share->chunk * job->steps + step) * job->workers.value + share->worker;
    tile.exists = !share->idle && index < job->tiles;
    tile.grid = (offset_t)job->grid.offset + share->channel * (offset_t)job->grid.channel;
    UNROLL for (int a = X; a >= 0; a--) {
        const Axis *axis = job->axis + a;
        const Divisor spacing = job->sweep[a].spacing;
        const int length = a == X ? RUN : a == 0 ? 1 : ROLLS ? job->rows : ROWS;
        const int up = a == X ? UP_X : a == Y ? UP_Y : 1, lead = a == X ? LEAD_X : a == Y ? LEAD_Y : 0;
        int along = take_digit(&index, job->sweep[a].tiles);
        const int residue = take_digit(&along, spacing);
        const index_t position = residue + (index_t)along * spacing.value * length;
        const Phase plain = {0, axis->taps, (position * axis->down - axis->padding - lead) >> (up - 1)};
        tile.position[a] = position;
        tile.exists &= position < axis->positions; /* some residues have fewer tiles */
        tile.phase[a] = PHASED && up == 1 && axis->up > 1 ? phase_at(axis, position) : plain;
        tile.grid += position * (offset_t)axis->grid;
    }
    tile.grid += index * (offset_t)job->grid.image;
    tile.source = (offset_t)job->source.offset + index * (offset_t)job->source.image +
                  divide(share->channel, job->multiplier) * (offset_t)job->source.channel;
    return tile;
}

/* The rows of a strip that the grid has. */
INLINE int rows_of(const Job *job, const Tile *tile) {
    const int after = job->axis[Y].positions - 1 - tile->position[Y];
    return tile->exists ? min(divide(after, job->sweep[Y].spacing) + 1, job->rows) : 0;
}

/* All ones if the index is from 0 to below `count`. Compilers would repeat a comparison at each use. */
INLINE offset_t mask_of(offset_t index, int count) {
    return (index_t)((index - count) & ~index) >> (8 * sizeof(index_t) - 1);
}

/* The cells that a tile meets through one block of taps. Padding is read from cell 0 and masked:
 * a branch for each load would need more predicates than there are. */
typedef struct {
    global const input_t *source;
    offset_t first_row, plane, column[FETCHES];
    uint mask[FETCHES];
} Span;

INLINE Span span_of(const Job *job, const Tile *tile, global const input_t *source, int term, const int *tap) {
    Span span;
    offset_t cell[3];
    EACH(a, 3) cell[a] = tile->phase[a].cell + (offset_t)tap[a] * job->axis[a].advance;
    const bool exists = tile->exists && cell[0] < job->axis[0].size;
    const offset_t plane = term * (offset_t)job->source.term + cell[0] * (offset_t)job->axis[0].source;
    span.source = source;
    span.plane = exists ? tile->source + plane : job->source.offset;
    span.first_row = cell[Y];
    EACH(i, FETCHES) {
        const offset_t column = cell[X] + i * (offset_t)(SOURCE_PACK ? SOURCE_PACK : job->sweep[X].cell_step);
        const offset_t mask = mask_of(column, exists ? job->axis[X].size : 0);
        span.mask[i] = mask;
        span.column[i] = column * (SOURCE_PACK ? 1 : (offset_t)job->axis[X].source) & mask;
    }
    return span;
}

INLINE offset_t row_of(const Job *job, const Span *span, int row) {
    return span->first_row + (offset_t)row * job->sweep[Y].cell_step;
}

INLINE offset_t row_mask(const Job *job, const Span *span, int row) {
    return mask_of(row_of(job, span, row), job->axis[Y].size);
}

/* Fetching is apart from widening, so that many loads can be in flight. */
INLINE void fetch_row(SourceBits *bits, const Job *job, const Span *span, int row) {
    const offset_t offset = row_of(job, span, row) * (offset_t)job->axis[Y].source & row_mask(job, span, row);
    EACH(i, FETCHES) {
        bits[i].word[0] = 0;
        bits[i].whole = *AT(const SOURCE_WORDS, span->source, span->plane + offset, span->column[i]);
    }
}

typedef sum_t Cells[FETCHES * SOURCE_CELLS][SOURCE_WIDTH];

INLINE void widen_row(Cells cells, const SourceBits *bits, const Job *job, const Span *span, int row) {
    const uint mask = row_mask(job, span, row);
    EACH(i, FETCHES) {
        SourceBits kept = bits[i];
        EACH(w, sizeof kept / 4) kept.word[w] &= span->mask[i] & mask;
        EACH(j, SOURCE_CELLS) EACH(lane, SOURCE_WIDTH)
            cells[i * SOURCE_CELLS + j][lane] = DECODE(INPUT, &kept.cell[j][lane]);
    }
}

/* Runs `use` for each `row` of the span for which `is_wanted`, with its `cells` as sums. `meanwhile` runs
 * once, while the first rows are on their way. */
#define EACH_SPAN_ROW(span, is_wanted, meanwhile, use) \
    SourceBits bits[SPAN_Y][FETCHES]; \
    EACH(row, SPAN_Y) if (row < AHEAD) fetch_row(bits[row], job, &span, row); \
    meanwhile \
    EACH(row, SPAN_Y) { \
        if (row + AHEAD < SPAN_Y) fetch_row(bits[row + AHEAD], job, &span, row + AHEAD); \
        if (!(is_wanted)) continue; \
        Cells cells; \
        widen_row(cells, bits[row], job, &span, row); \
        use \
    }

/* Inside `use`: the tap through which the row meets row `y` of the tile, and the cell that position
 * `x` meets through `tap`. */
#define TAP_Y(y) (row * UP_Y - (y) * DOWN_Y - LEAD_Y)
#define MEETS_ROW(y) (TAP_Y(y) >= 0 && TAP_Y(y) < TAPS_Y)
#define MEETS_CELL(x, tap) (((x) * DOWN_X + (tap) + LEAD_X) % UP_X == 0)
#define CELL(x, tap, lane) cells[((x) * DOWN_X + (tap) + LEAD_X) / UP_X][(lane) % SOURCE_WIDTH]

INLINE bool has_position(const Job *job, const Tile *tile, int a, int i) {
    const index_t spacing = a == X && GRID_PACK ? 1 : job->sweep[a].spacing.value;
    return tile->position[a] + i * spacing < job->axis[a].positions;
}

INLINE offset_t grid_step(const Job *job, int a) {
    return a == X && GRID_PACK ? 1 : job->sweep[a].spacing.value * (offset_t)job->axis[a].grid;
}
