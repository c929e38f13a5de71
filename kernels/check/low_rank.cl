/* Writes a tensor that is a matrix of low rank, or tells whether it differs from one.
 *
 * RESULT   the tensor's type
 * STRIP    the rows that one work-item takes
 *
 * Cell (row, column) is the sum over t of left[t][row] * right[t][column].
 */

#include "epilogue/epilogue.cl"

#define MATRIX \
    global const float *left, global const float *right, long rows, long columns, int terms
#define EACH_ROW(row) \
    for (long first = get_global_id(1) * STRIP; first < rows; first += get_global_size(1) * STRIP) \
        for (long row = first; row < min(first + STRIP, rows); row++)

INLINE float cell(MATRIX, long row, long column) {
    float sum = 0;
    for (int t = 0; t < terms; t++)
        sum += left[t * rows + row] * right[t * columns + column];
    return sum;
}

kernel void write_low_rank(global STORAGE(RESULT) *tensor, MATRIX) {
    long column = get_global_id(0);
    if (column >= columns)
        return;
    EACH_ROW(row) {
        float value = cell(left, right, rows, columns, terms, row, column);
        STORE(RESULT, tensor + row * columns + column, value);
    }
}

kernel void clear_verdict(global int *differs) {
    *differs = 0;
}

kernel void compare_low_rank(global const STORAGE(RESULT) *tensor, MATRIX, EPILOGUE_PARAMETERS,
                             float relative, float absolute, global int *differs) {
    const Epilogue epilogue = EPILOGUE_ARGUMENTS;
    long column = get_global_id(0);
    if (column >= columns)
        return;
    bool close = true;
    EACH_ROW(row) {
        ACCUMULATOR(RESULT) sum = cell(left, right, rows, columns, terms, row, column);
        APPLY_EPILOGUE(&epilogue, 1, , sum, 0, 0, 0, 0, 1);
        const float wanted = sum;
        float got = LOAD(RESULT, tensor + row * columns + column);
        close &= fabs(got - wanted) <= relative * fabs(wanted) + absolute; /* false for NaN */
    }
    if (!close)
        atomic_or(differs, 1);
}
