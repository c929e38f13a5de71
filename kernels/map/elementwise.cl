/* destination = activation(sum of the source's parts + bias + addend), cell by cell.
 *
 * With one part that is a copy or a cast, and with none a fill. See elementwise.py.
 *
 * SOURCE, RESULT   element types; the bias and the addend have the result's
 */

#include "common/walk.cl"

typedef STORAGE(SOURCE) source_t;
typedef STORAGE(RESULT) result_t;
typedef ACCUMULATOR(SOURCE) sum_t;
typedef ACCUMULATOR(RESULT) value_t;

typedef struct {
    Walk walk;
    long part_stride;
    int parts, has_bias, has_addend, accumulates, relu;
    /* The rest is for elementwise_gpu.cl. */
    int column_bits, source_packets, destination_packets;
    Dimension lanes;
} Job;

#define ELEMENTWISE_PARAMETERS \
    global const source_t *restrict source, global result_t *restrict destination, \
    global const result_t *restrict bias, global const result_t *restrict addend, const Job job
