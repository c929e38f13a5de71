/* destination = epilogue(sum of the source's parts), cell by cell.
 *
 * With one part that is a copy or a cast, and with none a fill. See strided_sum.py.
 *
 * SOURCE, RESULT   element types
 */

#include "common/walk.cl"
#include "epilogue/epilogue.cl"

typedef STORAGE(SOURCE) source_t;
typedef STORAGE(RESULT) result_t;
typedef ACCUMULATOR(SOURCE) sum_t;
typedef ACCUMULATOR(RESULT) value_t;

typedef struct {
    Walk walk;
    long part_stride;
    int parts;
    int accumulates; /* the addend is the destination itself */
    /* The rest is for strided_sum_gpu.cl. */
    int column_bits, source_packets, destination_packets, unused;
    Dimension lanes;
} Job;

#define STRIDED_SUM_PARAMETERS \
    global const source_t *restrict source, global result_t *restrict destination, \
    EPILOGUE_PARAMETERS, const Job job
