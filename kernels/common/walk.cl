/* One index that walks a source, a destination and a bias at once. See strided.py.
 *
 * WIDE   1 if the index needs 64 bits; offsets always have them
 */

#include "common/divisor.cl"

#define MAX_DIMENSIONS 7
#define UNROLL _Pragma("unroll")

/* Types that move bits without looking at them. */
#define storage_b16 ushort
#define accumulator_b16 int
#define load_b16 load_i8
#define store_b16(p, value) (*(p) = (ushort)(value))
#define load_vector_b16 load_vector_i8
#define store_vector_b16(n, p, value) WRITE_CELLS(n, p, convert_ushort##n(value))

#define storage_b64 long
#define accumulator_b64 long
#define load_b64 load_f32
#define store_b64 store_f32
#define load_vector_b64 load_vector_f32
#define store_vector_b64 store_vector_f32

#define decode_b16 load_b16
#define encode_b16 store_b16
#define decode_b64 load_b64
#define encode_b64 store_b64

/* n elements that move in one access, which must be aligned to their whole size. */
#define PACKET(T, n) union { VECTOR(STORAGE(T), n) whole; STORAGE(T) lane[n]; }
#define PACKET_AT(T, n, p) (*(global VECTOR(STORAGE(T), n) *)(p))

#if WIDE
typedef long index_t;
INLINE int next_digit(index_t *index, Divisor radix) {
    const long whole = *index;
    *index = whole / radix.value;
    return whole - *index * radix.value;
}
#else
typedef int index_t;
#define next_digit take_digit
#endif

typedef struct {
    long source, destination, bias;
    Divisor count;
    int first, length, unused;
} Dimension;

typedef struct {
    long source, destination, count;
    Dimension dimension[MAX_DIMENSIONS];
    int rank, unused;
} Walk;

typedef struct {
    long source, destination, bias;
    int digit[2];
    bool inside; /* the source, on every dimension but `unchecked` */
} Place;

INLINE bool holds(Dimension dimension, int digit) {
    return (uint)(digit - dimension.first) < (uint)dimension.length;
}

INLINE Place locate(const Walk *walk, index_t index, int unchecked) {
    Place place = {walk->source, walk->destination, 0, {0, 0}, true};
    UNROLL for (int i = 0; i < MAX_DIMENSIONS; i++) {
        if (i < walk->rank) {
            const Dimension dimension = walk->dimension[i];
            const int digit = next_digit(&index, dimension.count);
            place.source += digit * dimension.source;
            place.destination += digit * dimension.destination;
            place.bias += digit * dimension.bias;
            if (i != unchecked) place.inside &= holds(dimension, digit);
            if (i < 2) place.digit[i] = digit;
        }
    }
    return place;
}
