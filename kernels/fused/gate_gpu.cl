/* Squeeze-and-excitation with a work-group for each tile. See gate.cl.
 *
 * A work-item keeps to one column of the tile, and the group covers some rows at a time. Such a
 * kernel is short, so its time is that of the loads that must wait for one another.
 */

#include "fused/gate.cl"

#define BLOCK 4       /* rows that a work-item loads at once */
#define MOST_TEAMS 16 /* that share the parts of a hidden unit */
#define EACH_IN_GROUP(i, count) for (int i = get_local_id(0); i < (count); i += GROUP)

typedef struct {
    int row, rows, column;
    bool is_busy;
} Seat;

INLINE Seat own_seat(const Tile *tile) {
    const uint item = get_local_id(0), columns = tile->columns;
    const Seat seat = {item / columns, GROUP / columns, item % columns, item / columns < GROUP / columns};
    return seat;
}

/* For a channel of the slice: the sum of what the rows have left in `shares`, by work-item. */
INLINE float sum_of_rows(local const lanes_t *shares, const Tile *tile, int rows, int channel) {
    local const float *cells = (local const float *)shares + channel;
    float sums[BLOCK] = {0};
    for (int row = 0; row < rows; row += BLOCK)
        UNROLL for (int i = 0; i < BLOCK; i++)
            if (row + i < rows) sums[i] += cells[(row + i) * tile->columns * WIDTH];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

GROUP_KERNEL squeeze(SQUEEZE_PARAMETERS) {
    local lanes_t shares[GROUP], totals[MOST_COLUMNS];
    const Tile tile = own_tile(&job);
    const Seat seat = own_seat(&tile);
    x += tile.start + seat.column * WIDTH;
    lanes_t total = 0, sum = 0;
    ROLLED for (int first = seat.row; seat.is_busy && first < tile.positions; first += BLOCK * seat.rows) {
        input_bits loaded[BLOCK];
        UNROLL for (int i = 0; i < BLOCK; i++)
            loaded[i] = fetch_input(x + (long)min(first + i * seat.rows, tile.positions - 1) * CHANNELS, 1, WIDTH);
        UNROLL for (int i = 0; i < BLOCK; i++)
            sum += first + i * seat.rows < tile.positions ? widen_input(loaded[i]) : 0;
        BANK(lanes_t, total, sum);
    }
    shares[get_local_id(0)] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH_IN_GROUP(channel, tile.columns * WIDTH)
        ((local float *)totals)[channel] = sum_of_rows(shares, &tile, seat.rows, channel);
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH_IN_GROUP(unit, job.hidden) {
        global const input_t *row = weights + (long)unit * CHANNELS + tile.channel;
        lanes_t products = 0;
        ROLLED for (int first = 0; first < tile.columns; first += BLOCK) {
            input_bits loaded[BLOCK];
            UNROLL for (int i = 0; i < BLOCK; i++)
                loaded[i] = fetch_input(row + min(first + i, tile.columns - 1) * WIDTH, 1, WIDTH);
            UNROLL for (int i = 0; i < BLOCK; i++)
                if (first + i < tile.columns)
                    products = MULTIPLY_ADD(INPUT, totals[first + i], widen_input(loaded[i]), products);
        }
        parts[get_group_id(0) * job.hidden + unit] = sum_of_lanes(products);
    }
}

GROUP_KERNEL excite(EXCITE_PARAMETERS) {
    local float gathered[MOST_HIDDEN], hidden[MOST_HIDDEN];
    local lanes_t shares[GROUP], gates[MOST_COLUMNS];
    const Tile tile = own_tile(&job);
    const Seat seat = own_seat(&tile);
    const int count = job.spans * job.slices, teams = min(MOST_HIDDEN / job.hidden, MOST_TEAMS);
    parts += tile.sample * count * job.hidden;
    EACH_IN_GROUP(i, teams * job.hidden) {
        float sum = 0;
        _Pragma("unroll 4") for (int at = i; at < count * job.hidden; at += teams * job.hidden) sum += parts[at];
        gathered[i] = sum;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH_IN_GROUP(unit, job.hidden) {
        float sum = 0;
        for (int team = 0; team < teams; team++) sum += gathered[team * job.hidden + unit];
        hidden[unit] = hidden_unit(&job, sum, first_bias, unit);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    const int channel = tile.channel + seat.column * WIDTH;
    lanes_t sum = job.has_second_bias && seat.row == 0 ? LANES_AT(second_bias + channel) : 0;
    for (int unit = seat.row; seat.is_busy && unit < job.hidden; unit += seat.rows)
        sum = MULTIPLY_ADD(INPUT, (lanes_t)hidden[unit], LANES_AT(weights + (long)unit * CHANNELS + channel), sum);
    shares[get_local_id(0)] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH_IN_GROUP(i, tile.columns * WIDTH)
        ((local float *)gates)[i] = gate_1(sum_of_rows(shares, &tile, min(seat.rows, job.hidden), i), job.gate_numbers);
    barrier(CLK_LOCAL_MEM_FENCE);

    const lanes_t own = gates[seat.column];
    const long start = tile.start + seat.column * WIDTH;
    ROLLED for (int first = seat.row; seat.is_busy && first < tile.positions; first += BLOCK * seat.rows) {
        lanes_t values[BLOCK];
        UNROLL for (int i = 0; i < BLOCK; i++)
            values[i] = GATED(own, start + (long)min(first + i * seat.rows, tile.positions - 1) * CHANNELS);
        UNROLL for (int i = 0; i < BLOCK; i++)
            if (first + i * seat.rows < tile.positions)
                store_result(y + start + (long)(first + i * seat.rows) * CHANNELS, 1, 0, WIDTH, values[i]);
    }
}
