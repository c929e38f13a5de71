/* lines[matrix][position][row] = the cells of that position's window in that row of the image,
 * channels fastest, with zeros up to the line's length. See unfold.py.
 *
 * A work-group passes a tile of rows through local memory, so that both sides move in order.
 * The walk counts tiles of positions, then tiles of rows, then the matrices.
 *
 * TYPE, WIDTH   an element type of the right size, and the cells in a packet of 16 bytes
 * GROUP         work-items in a group
 * CAPACITY      cells of local memory
 */

#include "common/walk.cl"

#define LOADS 4 /* that a work-item has in flight */

typedef STORAGE(TYPE) cell_t;

typedef struct {
    Walk walk;
    Divisor inner_channels; /* the channels if they are the image's inner index, else 1 */
    Divisor tile_cells, tile_rows, packets;
    int tile_positions, pitch, channels, window, step, positions, stored_rows;
    int height, width, top, left, stride, row_stride, cell_stride, channel_stride, unused;
} Job;

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void unfold(global const cell_t *restrict image, global cell_t *restrict lines, const Job job) {
    local cell_t tile[CAPACITY];
    const int item = get_local_id(0);
    const Place at = locate(&job.walk, get_group_id(0), -1);
    const int first_position = at.digit[0] * job.tile_positions;
    const int first_row = at.digit[1] * job.tile_rows.value;
    const int top = first_row - job.top, left = first_position * job.stride - job.left;
    image += at.source;
    lines += at.destination;

    const int count = job.tile_rows.value * job.tile_cells.value * job.channels;
    for (int first = item; first < count; first += LOADS * GROUP) {
        cell_t loaded[LOADS];
        int place[LOADS];
        UNROLL for (int i = 0; i < LOADS; i++) {
            int index = first + i * GROUP;
            int channel = take_digit(&index, job.inner_channels);
            const int cell = take_digit(&index, job.tile_cells);
            const int row = take_digit(&index, job.tile_rows);
            channel += index;
            const int h = top + row, w = left + cell;
            place[i] = row * job.pitch + cell * job.channels + channel;
            loaded[i] = 0;
            const bool inside = (uint)h < (uint)job.height && (uint)w < (uint)job.width;
            if (first + i * GROUP < count && inside)
                loaded[i] =
                    image[h * job.row_stride + w * job.cell_stride + channel * job.channel_stride];
        }
        UNROLL for (int i = 0; i < LOADS; i++)
            if (first + i * GROUP < count) tile[place[i]] = loaded[i];
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    const int positions = min(job.tile_positions, job.positions - first_position);
    const int packets = positions * job.tile_rows.value * job.packets.value;
    for (int next = item; next < packets; next += GROUP) {
        int position = next;
        const int packet = take_digit(&position, job.packets);
        const int row = take_digit(&position, job.tile_rows);
        local const cell_t *cells = tile + row * job.pitch + position * job.step + packet * WIDTH;
        const int filled = job.window - packet * WIDTH;
        PACKET(TYPE, WIDTH) line;
        UNROLL for (int i = 0; i < WIDTH; i++) line.lane[i] = i < filled ? cells[i] : 0;
        const int stored = (position * job.stored_rows + row) * job.packets.value + packet;
        if (first_row + row < job.stored_rows)
            PACKET_AT(TYPE, WIDTH, lines + stored * WIDTH) = line.whole;
    }
}
