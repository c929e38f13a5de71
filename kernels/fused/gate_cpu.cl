/* Squeeze-and-excitation with a work-item for each tile. See gate.cl. */

#include "fused/gate.cl"

#define BLOCK 8 /* positions that are added up in registers */

GROUP_KERNEL squeeze(SQUEEZE_PARAMETERS) {
    const Tile tile = own_tile(&job);
    lanes_t totals[MOST_COLUMNS], rests[MOST_COLUMNS];
    for (int column = 0; column < tile.columns; column++) totals[column] = rests[column] = 0;
    for (int first = 0; first < tile.positions; first += BLOCK) {
        const int count = min(BLOCK, tile.positions - first);
        global const input_t *cells = x + tile.start + (long)first * CHANNELS;
        for (int column = 0; column < tile.columns; column++, cells += WIDTH) {
            lanes_t sum = 0;
            if (count == BLOCK) UNROLL for (int i = 0; i < BLOCK; i++) sum += LANES_AT(cells + i * CHANNELS);
            else ROLLED for (int i = 0; i < count; i++) sum += LANES_AT(cells + i * CHANNELS);
            rests[column] += sum;
            BANK(lanes_t, totals[column], rests[column]);
        }
    }
    for (int unit = 0; unit < job.hidden; unit++) {
        global const input_t *row = weights + (long)unit * CHANNELS + tile.channel;
        lanes_t sum = 0;
        for (int column = 0; column < tile.columns; column++)
            sum = MULTIPLY_ADD(INPUT, totals[column], LANES_AT(row + column * WIDTH), sum);
        parts[get_group_id(0) * job.hidden + unit] = sum_of_lanes(sum);
    }
}

GROUP_KERNEL excite(EXCITE_PARAMETERS) {
    const Tile tile = own_tile(&job);
    const int count = job.spans * job.slices;
    parts += tile.sample * count * job.hidden;
    lanes_t gates[MOST_COLUMNS], rests[MOST_COLUMNS];
    for (int column = 0; column < tile.columns; column++) {
        gates[column] = job.has_second_bias ? LANES_AT(second_bias + tile.channel + column * WIDTH) : 0;
        rests[column] = 0;
    }
    for (int first = 0; first < job.hidden; first += SHORT_TERMS) {
        for (int unit = first; unit < min(first + SHORT_TERMS, job.hidden); unit++) {
            float sum = 0, rest = 0;
            for (int part = 0; part < count; part++) {
                rest += parts[part * job.hidden + unit];
                BANK(float, sum, rest);
            }
            const lanes_t hidden = hidden_unit(&job, sum, first_bias, unit);
            global const input_t *row = weights + (long)unit * CHANNELS + tile.channel;
            for (int column = 0; column < tile.columns; column++)
                rests[column] = MULTIPLY_ADD(INPUT, hidden, LANES_AT(row + column * WIDTH), rests[column]);
        }
        for (int column = 0; column < tile.columns; column++) BANK(lanes_t, gates[column], rests[column]);
    }
    for (int column = 0; column < tile.columns; column++)
        gates[column] = PASTE(gate_, WIDTH)(gates[column], job.gate_numbers);
    for (int position = 0; position < tile.positions; position++) {
        long at = tile.start + (long)position * CHANNELS;
        for (int column = 0; column < tile.columns; column++, at += WIDTH)
            store_result(y + at, 1, 0, WIDTH, GATED(gates[column], at));
    }
}
