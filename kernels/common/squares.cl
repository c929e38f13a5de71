/* Transposes WIDTH vectors in a CPU's registers.
 *
 * WIDTH   lanes: 4, 8 or 16
 */

#include "common/types.cl"

/* Every other lane of two vectors of type T. From `.even` and `.odd`, Clang makes four times as many shuffles. */
#define EVERY_OTHER_4(first) first, first + 2, first + 4, first + 6
#define EVERY_OTHER_8(first) EVERY_OTHER_4(first), EVERY_OTHER_4(first + 8)
#define EVERY_OTHER_16(first) EVERY_OTHER_8(first), EVERY_OTHER_8(first + 16)
#ifdef __clang__
#define EVERY_OTHER(T, a, b, first) __builtin_shufflevector(a, b, PASTE(EVERY_OTHER_, WIDTH)(first))
#else
#define EVERY_OTHER(T, a, b, first) (first ? (T)(a.odd, b.odd) : (T)(a.even, b.even))
#endif

#define TRANSPOSE_SQUARE(T, square) \
    _Pragma("unroll") for (int round = 1; round < WIDTH; round *= 2) { \
        T turned[WIDTH]; \
        _Pragma("unroll") for (int pair = 0; pair < WIDTH / 2; pair++) { \
            turned[pair] = EVERY_OTHER(T, square[2 * pair], square[2 * pair + 1], 0); \
            turned[pair + WIDTH / 2] = EVERY_OTHER(T, square[2 * pair], square[2 * pair + 1], 1); \
        } \
        _Pragma("unroll") for (int side = 0; side < WIDTH; side++) square[side] = turned[side]; \
    }
