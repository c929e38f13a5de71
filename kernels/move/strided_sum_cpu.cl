/* strided_sum.cl for CPUs. A work-item takes a run of the walk, one piece of a row at a time.
 *
 * RUN     cells per work-item
 * WIDTH   cells in a vector
 */

#include "common/sums.cl"
#include "move/strided_sum.cl"

typedef VECTOR(ACCUMULATOR(SOURCE), WIDTH) sums_t;
typedef VECTOR(ACCUMULATOR(RESULT), WIDTH) values_t;
#define TO_VALUES PASTE(convert_, VECTOR(ACCUMULATOR(RESULT), WIDTH))

/* Declares `sum`, of `parts` values of `term`, which depends on `part`. Zeros keep their sign. */
#define SUM_PARTS(T, term) \
    T sum = parts ? (T)(sum_t)-0.0f : 0, total = sum; \
    for (int part = 0; part < parts; part++) { \
        if (part % 16 == 0 && part) BANK(T, total, sum); \
        sum += term; \
    } \
    sum += total;

/* `count` cells along the first dimension, of which all or none are in the source. */
INLINE void do_cells(global const source_t *source, global result_t *destination,
                     const Epilogue *epilogue, const Job *job, Place at, int count, int parts) {
    global const result_t *bias = epilogue->bias + at.bias, *addend = epilogue->addend;
    const Dimension row = job->walk.dimension[0];
    int i = 0;
    if (row.destination == 1 && (row.source == 1 || parts == 0) && row.bias <= 1) {
        for (; i + WIDTH <= count; i += WIDTH) {
            global const source_t *terms = source + at.source + i;
            SUM_PARTS(sums_t, LOAD_VECTOR(SOURCE, WIDTH, terms + part * job->part_stride))
            values_t value = TO_VALUES(sum);
            APPLY_EPILOGUE(epilogue, WIDTH, , value,
                           row.bias ? LOAD_VECTOR(RESULT, WIDTH, bias + i) : (values_t)LOAD(RESULT, bias),
                           LOAD_VECTOR(RESULT, WIDTH, addend + at.destination + i), at.destination + i, 1, WIDTH);
            STORE_VECTOR(RESULT, WIDTH, destination + at.destination + i, value);
        }
    }
    if (parts == 1 && is_empty(epilogue)) {
        for (; i < count; i++) {
            const value_t value = LOAD(SOURCE, source + at.source + i * row.source);
            STORE(RESULT, destination + at.destination + i * row.destination, value);
        }
    }
    for (; i < count; i++) {
        global const source_t *terms = source + at.source + i * row.source;
        SUM_PARTS(sum_t, LOAD(SOURCE, terms + part * job->part_stride))
        value_t value = sum;
        const long cell = at.destination + i * row.destination;
        APPLY_EPILOGUE(epilogue, 1, , value, LOAD(RESULT, bias + i * row.bias), LOAD(RESULT, addend + cell), cell, 0, 1);
        STORE(RESULT, destination + cell, value);
    }
}

kernel void strided_sum(STRIDED_SUM_PARAMETERS) {
    const Dimension row = job.walk.dimension[0];
    Epilogue epilogue = EPILOGUE_ARGUMENTS;
    if (job.accumulates) epilogue.addend = destination;
    index_t index = (index_t)get_global_id(0) * RUN;
    const index_t end = min((long)index + RUN, job.walk.count);
    while (index < end) {
        const Place at = locate(&job.walk, index, 0);
        const int digit = at.digit[0], stop = row.first + row.length;
        const int edge = digit < row.first ? row.first : digit < stop ? stop : row.count.value;
        const int count = min((index_t)(edge - digit), end - index);
        const int parts = at.inside && holds(row, digit) ? job.parts : 0;
        do_cells(source, destination, &epilogue, &job, at, count, parts);
        index += count;
    }
}
