/* Spreads dense channels-first planes over larger ones, with zeros between the cells.
 *
 * TYPE, WIDTH      an element type of the right size, and the cells in a packet of a row
 * GROUP, PACKETS   work-items in a group, and packets for each
 * RANK             spatial axes
 */

#include "common/walk.cl"

typedef STORAGE(TYPE) cell_t;

typedef struct {
    long offset; /* of the destination */
    Divisor size[3], stride[3]; /* the innermost axis first, with its size in packets */
    int positions[3], packets;
} Job;

kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
void insert_zeros(global const cell_t *restrict source, global cell_t *restrict destination, const Job job) {
    const int first = get_group_id(0) * (GROUP * PACKETS) + get_local_id(0);
    PACKET(TYPE, WIDTH) packet[PACKETS];
    UNROLL for (int p = 0; p < PACKETS; p++) {
        int index = first + p * GROUP, row = 0, pitch = job.positions[0];
        bool is_met = index < job.packets;
        const int start = take_digit(&index, job.size[0]) * WIDTH;
        UNROLL for (int axis = 1; axis < RANK; axis++) {
            int position = take_digit(&index, job.size[axis]);
            is_met &= !take_digit(&position, job.stride[axis]);
            row += position * pitch;
            pitch *= job.positions[axis];
        }
        packet[p].whole = 0;
        if (is_met) UNROLL for (int i = 0; i < WIDTH; i++) {
            int position = start + i;
            if (!take_digit(&position, job.stride[0])) packet[p].lane[i] = source[index * pitch + row + position];
        }
    }
    UNROLL for (int p = 0; p < PACKETS; p++) {
        const int index = first + p * GROUP;
        if (index < job.packets) PACKET_AT(TYPE, WIDTH, destination + job.offset + index * WIDTH) = packet[p].whole;
    }
}
