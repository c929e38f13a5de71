/* Division by a value known only at run time, for numerators in [0, 2^31). See divisor.py. */

#include "common/types.cl"

typedef struct {
    int value;
    uint multiplier, shift;
} Divisor;

INLINE int divide(int numerator, Divisor by) {
    return (mul_hi((uint)numerator, by.multiplier) + (uint)numerator) >> by.shift;
}

/* Returns the remainder and leaves the quotient: one digit of a mixed-radix index. */
INLINE int take_digit(int *index, Divisor radix) {
    const int whole = *index;
    *index = divide(whole, radix);
    return whole - *index * radix.value;
}
