/* pool.cl for CPUs. A work-item takes up to `chunk` positions of one row of the result.
 * Vectors lie along `inner`, or along the row if `inner` is one.
 */

#include "reduce/pool.cl"

typedef VECTOR(ACCUMULATOR(TYPE), WIDTH) values_t;

INLINE values_t load_spaced(global const cell_t *p, int step) {
    if (step == 1) return LOAD_VECTOR(TYPE, WIDTH, p);
    if (step == 2)
        return (values_t)((LOAD_VECTOR(TYPE, WIDTH, p)).even,
                          (LOAD_VECTOR(TYPE, WIDTH, p + WIDTH - 1)).odd);
    union { values_t whole; value_t lane[WIDTH]; } values;
    UNROLL for (int i = 0; i < WIDTH; i++) values.lane[i] = LOAD(TYPE, p + (long)i * step);
    return values.whole;
}

/* Defines a function that pools the planes x rows x columns cells from `corner`. */
#define DEFINE_WINDOW(name, type, load) \
    INLINE type name(global const cell_t *corner, const Job *job, int planes, int rows, \
                     int columns, int step) { \
        type total = START, part = START; \
        int room = BLOCK; \
        for (int plane = 0; plane < planes; plane++) { \
            for (int row = 0; row < rows; row++) { \
                global const cell_t *p = corner + cell_at(job, 0, plane, row, 0); \
                _Pragma("nounroll") for (int i = 0; i < columns; i++, p += job->inner) { \
                    const type value = load; \
                    part = COMBINE(part, value); \
                    if (AVERAGE && --room == 0) total += part, part = 0, room = BLOCK; \
                } \
            } \
        } \
        total = AVERAGE ? total + part : part; \
        FINISH(type, total, job) \
        return total; \
    }

DEFINE_WINDOW(one_window, value_t, LOAD(TYPE, p))
DEFINE_WINDOW(windows, values_t, load_spaced(p, step))

kernel void pool(global const cell_t *restrict source, global cell_t *restrict result,
                 const Job job) {
    const Axis axis = job.axis[2];
    index_t outer = get_global_id(0);
    const int start = next_digit(&outer, job.columns) * job.chunk;
    const int stop = min(start + job.chunk, axis.positions);
    result += (long)outer * axis.positions * job.inner;
    const Span rows = span_of(job.axis[1], next_digit(&outer, job.rows));
    const Span planes = span_of(job.axis[0], next_digit(&outer, job.planes));
    source += cell_at(&job, outer, planes.first, rows.first, 0);

    /* Before this position, no window reaches the padding at the end of the row. */
    const int reach = axis.size + axis.padding - axis.taps;
    const int clear = reach < 0 ? 0 : min(reach / axis.stride + 1, stop);
    for (int position = start; position < stop;) {
        const int lead = min(position, clear - WIDTH);
        if (job.inner == 1 && position < clear && lead >= start &&
            lead * axis.stride >= axis.padding) {
            global const cell_t *corner = source + (lead * axis.stride - axis.padding);
            const values_t values =
                windows(corner, &job, planes.count, rows.count, axis.taps, axis.stride);
            STORE_VECTOR(TYPE, WIDTH, result + lead, values);
            position = lead + WIDTH;
            continue;
        }
        const Span columns = span_of(axis, position);
        global const cell_t *corner = source + (long)columns.first * job.inner;
        global cell_t *to = result + (long)position * job.inner;
        if (job.inner >= WIDTH) {
            for (int next = 0; next < job.inner; next += WIDTH) {
                const int i = min(next, job.inner - WIDTH); /* the last vector may overlap */
                const values_t values =
                    windows(corner + i, &job, planes.count, rows.count, columns.count, 1);
                STORE_VECTOR(TYPE, WIDTH, to + i, values);
            }
        } else {
            for (int i = 0; i < job.inner; i++) {
                const value_t value =
                    one_window(corner + i, &job, planes.count, rows.count, columns.count, 1);
                STORE(TYPE, to + i, value);
            }
        }
        position++;
    }
}
