/* What happens to a sum before its one rounding: a bias, an addend, a ReLU and then a chain, which
 * is any expression. The first three are flags at run time. See epilogue.py.
 *
 * RESULT   element type of the result, the bias and the addend
 *
 * The rest come from `Epilogue.compiled_into`, and only with a chain:
 *
 * CHAIN_VECTORS(X)    X(n) for each vector width that the kernel uses
 * CHAIN_NUMBERS       32-bit words of the expression's numbers
 * CHAIN_OPERANDS      tensors that it reads
 * EACH_OPERAND(X, n)  X(n, index, element type, 1 if it is laid out like the result) for each
 * CHAIN_DIGITS        that an offset in the result is split into, to find the other operands' cells
 * CHAIN_OFFSET        int or long: holds an offset in the result or in any operand
 */

#include "common/divisor.cl"

#define EPILOGUE_LANES(n) VECTOR(ACCUMULATOR(RESULT), n)

#ifndef CHAIN_VECTORS
#define HAS_CHAIN 0
#define CHAIN_NUMBERS 0
#define CHAIN_OPERANDS 0
#define EACH_OPERAND(X, n)
#else
#define HAS_CHAIN 1
#endif

typedef struct {
    int has_bias, has_addend, relu;
} EpilogueFlags;

#if CHAIN_NUMBERS
typedef struct {
    uint word[CHAIN_NUMBERS];
} ChainNumbers;
#define IF_NUMBERS(X) X(ChainNumbers, numbers)
#else
#define IF_NUMBERS(X)
#endif

#if CHAIN_OPERANDS
typedef struct {
    long count, result, operand[CHAIN_OPERANDS]; /* its values, and its stride in each tensor */
    Divisor by_result;
    int unused;
} ChainDigit;

typedef struct {
    long result, operand[CHAIN_OPERANDS]; /* offsets of the first cell */
    ChainDigit digit[CHAIN_DIGITS];       /* outermost first */
} ChainLayout;
#define IF_OPERANDS(X) X(ChainLayout, layout)
#else
#define IF_OPERANDS(X)
#endif

#define OPERAND_FIELD(n, i, T, alike) global const STORAGE(T) *operand##i;
#define OPERAND_PARAMETER(n, i, T, alike) , global const STORAGE(T) *restrict chain_operand##i
#define OPERAND_ARGUMENT(n, i, T, alike) , chain_operand##i
#define CHAIN_FIELD(type, name) type name;
#define CHAIN_PARAMETER(type, name) , const type chain_##name
#define CHAIN_ARGUMENT(type, name) , chain_##name

typedef struct {
    global const STORAGE(RESULT) *bias, *addend;
    EpilogueFlags flags;
    EACH_OPERAND(OPERAND_FIELD, 1)
    IF_NUMBERS(CHAIN_FIELD)
    IF_OPERANDS(CHAIN_FIELD)
} Epilogue;

/* A kernel declares the first, and starts with `const Epilogue epilogue = EPILOGUE_ARGUMENTS;`. */
#define EPILOGUE_PARAMETERS \
    global const STORAGE(RESULT) *restrict bias, global const STORAGE(RESULT) *restrict addend, \
    const EpilogueFlags epilogue_flags \
    EACH_OPERAND(OPERAND_PARAMETER, 1) IF_NUMBERS(CHAIN_PARAMETER) IF_OPERANDS(CHAIN_PARAMETER)
#define EPILOGUE_ARGUMENTS \
    {bias, addend, epilogue_flags \
     EACH_OPERAND(OPERAND_ARGUMENT, 1) IF_NUMBERS(CHAIN_ARGUMENT) IF_OPERANDS(CHAIN_ARGUMENT)}

INLINE bool is_empty(const Epilogue *epilogue) {
    return !(HAS_CHAIN | epilogue->flags.has_bias | epilogue->flags.has_addend | epilogue->flags.relu);
}

/* For code that counts channels from `channel`, and the result's cells from `offset`. */
INLINE Epilogue epilogue_from(Epilogue epilogue, long channel, long offset) {
    epilogue.bias += channel;
    epilogue.addend += offset;
#if CHAIN_OPERANDS
    epilogue.layout.result -= offset;
#endif
    return epilogue;
}

/* Applies `*epilogue` to `value`, which holds `n` sums, for each turn of the loop header EACH. That
 * may be empty. Flags are tested outside the loops, so that the loads are in flight together.
 *
 * bias_value, addend_value   load those for `value`; they are evaluated only if there are any
 * at, step, count            `count` lanes belong to cells of the result, `step` apart from offset
 *                            `at` on. The step is not negative, and the count may be zero
 */
#define APPLY_EPILOGUE(epilogue, n, EACH, value, bias_value, addend_value, at, step, count) \
    do { \
        if ((epilogue)->flags.has_bias) { EACH value += (bias_value); } \
        if ((epilogue)->flags.has_addend) { EACH value += (addend_value); } \
        APPLY_ACTIVATION(epilogue, n, EACH, value, at, step, count); \
    } while (0)

/* The rest, for a kernel whose sums start from the bias and the addend. */
#define APPLY_ACTIVATION(epilogue, n, EACH, value, at, step, count) \
    do { \
        if ((epilogue)->flags.relu) { EACH value = value < 0 ? 0 : value; } /* max() drops NaN */ \
        APPLY_CHAIN(epilogue, n, EACH, value, at, step, count) \
    } while (0)

#if HAS_CHAIN
#include "epilogue/chain.cl"
#else
#define APPLY_CHAIN(epilogue, n, EACH, value, at, step, count)
#endif
