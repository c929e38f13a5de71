/* Transposes matrices tile by tile: destination[column][row] = source[row][column].
 *
 * The walk counts tiles of columns, then tiles of rows, then whatever repeats the matrix.
 *
 * TYPE           an element type of the right size
 * TILE           rows and columns of a tile
 * GROUP          work-items that pass a tile through local memory; with 1, registers do instead
 * LOAD_WIDTH     cells per load, and STORE_WIDTH per store; equal if GROUP is 1
 */

#include "common/walk.cl"

typedef STORAGE(TYPE) cell_t;

typedef struct {
    Walk walk;
    long source_pitch, destination_pitch, source_size;
    int columns, rows, padded_rows; /* rows past the source's are written as zeros */
    int unused;
} Job;

#define TRANSPOSE_PARAMETERS \
    global const cell_t *restrict source, global cell_t *restrict destination, const Job job

#if GROUP > 1

#define LOADS (TILE * TILE / LOAD_WIDTH / GROUP)
#define STORES (TILE * TILE / STORE_WIDTH / GROUP)
/* An odd number of 4-byte banks, so that a column of the tile spreads over them. */
#define PITCH (TILE + (sizeof(cell_t) < 4 ? 4 / sizeof(cell_t) : 1))

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void transpose(TRANSPOSE_PARAMETERS) {
    local cell_t tile[TILE][PITCH];
    const int item = get_local_id(0);
    const Place at = locate(&job.walk, get_group_id(0), -1);
    const int columns = job.columns - at.digit[0] * TILE, first_row = at.digit[1] * TILE;

    /* All loads are issued before the first is needed. */
    PACKET(TYPE, LOAD_WIDTH) loaded[LOADS];
    UNROLL for (int i = 0; i < LOADS; i++) {
        const int cell = (i * GROUP + item) * LOAD_WIDTH, row = cell / TILE, column = cell % TILE;
        loaded[i].whole = 0;
        if (first_row + row < job.rows && column < columns)
            loaded[i].whole =
                PACKET_AT(TYPE, LOAD_WIDTH, source + at.source + row * job.source_pitch + column);
    }
    UNROLL for (int i = 0; i < LOADS; i++) {
        const int cell = (i * GROUP + item) * LOAD_WIDTH, row = cell / TILE, column = cell % TILE;
        UNROLL for (int j = 0; j < LOAD_WIDTH; j++) tile[row][column + j] = loaded[i].lane[j];
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int i = 0; i < STORES; i++) {
        const int cell = (i * GROUP + item) * STORE_WIDTH, column = cell / TILE, row = cell % TILE;
        PACKET(TYPE, STORE_WIDTH) packet;
        UNROLL for (int j = 0; j < STORE_WIDTH; j++) packet.lane[j] = tile[row + j][column];
        const long offset = at.destination + column * job.destination_pitch + row;
        if (first_row + row < job.padded_rows && column < columns)
            PACKET_AT(TYPE, STORE_WIDTH, destination + offset) = packet.whole;
    }
}

#else

#define BLOCK LOAD_WIDTH
typedef VECTOR(STORAGE(TYPE), BLOCK) line_t;

/* Each pass rotates the bits of a cell's index by one, so log2(BLOCK) swap row and column. */
INLINE void transpose_lines(line_t *line) {
    UNROLL for (int pass = 1; pass < BLOCK; pass *= 2) {
        line_t next[BLOCK];
        UNROLL for (int i = 0; i < BLOCK / 2; i++) {
            next[i] = (line_t)(line[2 * i].even, line[2 * i + 1].even);
            next[BLOCK / 2 + i] = (line_t)(line[2 * i].odd, line[2 * i + 1].odd);
        }
        UNROLL for (int i = 0; i < BLOCK; i++) line[i] = next[i];
    }
}

kernel void transpose(TRANSPOSE_PARAMETERS) {
    const Place at = locate(&job.walk, get_global_id(0), -1);
    const int columns = min(job.columns - at.digit[0] * TILE, TILE);
    const int rows = job.rows - at.digit[1] * TILE;
    const int padded_rows = min(job.padded_rows - at.digit[1] * TILE, TILE);
    for (int column = 0; column < columns; column += BLOCK) {
        for (int row = 0; row < padded_rows; row += BLOCK) {
            const long from = at.source + row * job.source_pitch + column;
            global cell_t *to = destination + at.destination + column * job.destination_pitch + row;
            const int width = min(columns - column, BLOCK), filled = min(rows - row, BLOCK);
            const int height = min(padded_rows - row, BLOCK);
            /* A narrow block still loads whole lines, unless that would leave the tensor. */
            const long end = from + (filled - 1) * job.source_pitch + BLOCK;
            if (height == BLOCK && end <= job.source_size) {
                line_t line[BLOCK];
                UNROLL for (int i = 0; i < BLOCK; i++) {
                    line[i] = 0;
                    if (i < filled)
                        line[i] = PASTE(vload, BLOCK)(0, source + from + i * job.source_pitch);
                }
                transpose_lines(line);
                UNROLL for (int i = 0; i < BLOCK; i++)
                    if (i < width) PASTE(vstore, BLOCK)(line[i], 0, to + i * job.destination_pitch);
            } else {
                for (int j = 0; j < height; j++)
                    for (int i = 0; i < width; i++)
                        to[i * job.destination_pitch + j] =
                            j < filled ? source[from + j * job.source_pitch + i] : 0;
            }
        }
    }
}

#endif
