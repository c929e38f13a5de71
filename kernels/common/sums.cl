/* Long sums of floats. Terms that are alike round alike, so the error of a running sum can grow
 * by 1.7e-8 of its value with every term. To stay within 1e-6, float32 terms are summed in short
 * blocks, and the blocks are added up with compensation. */

#define SHORT_TERMS 32

/* Moves `sum` into `total`. What that addition rounds away stays behind in `sum`, unless it is not
 * finite. Both have the scalar or vector type T. */
#define BANK(T, total, sum) \
    do { \
        const T before_ = total, after_ = before_ + sum, rest_ = sum - (after_ - before_); \
        total = after_; \
        sum = rest_ - rest_ == 0 ? rest_ : 0; \
    } while (0)
