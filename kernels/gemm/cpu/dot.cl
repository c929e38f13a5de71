/* Words of two bfloat16 or four int8 channels as element types, and their products. See dot.py.
 *
 * DOT_INSTRUCTION   if defined, the CPU's own. Without it, a portable twin runs
 */

#include "common/types.cl"

/* A word is aligned only as its channels are. Its bits travel in the type of the sums. */
typedef uint loose_word __attribute__((aligned(1)));
typedef PASTE(uint, WIDTH) loose_words __attribute__((aligned(1)));

#define storage_bf16x2 loose_word
#define accumulator_bf16x2 float
#define load_bf16x2(p) as_float(*(p))
#define load_vector_bf16x2(n, p) as_float##n(*(global const loose_words *)(p))
#define is_word_bf16x2 2

#define storage_i8x4 loose_word
#define accumulator_i8x4 int
#define load_i8x4(p) as_int(*(p))
#define load_vector_i8x4(n, p) as_int##n(*(global const loose_words *)(p))
#define is_word_i8x4 4

#define WORD_CHANNELS PASTE(is_word_, INPUT)

/* The int8 instruction takes its left bytes as unsigned, so packing adds 128 to each by flipping
 * its top bit. A tile's sums start from minus what that adds. */
#if WORD_CHANNELS == 4
#define HAS_FLIP 1
#define FLIP_BITS as_int(0x80808080u)
#define FLIPPED(value, bits) ((value) ^ (bits))
#else
#define HAS_FLIP 0
#define FLIP_BITS 0
#define FLIPPED(value, bits) (value)
#endif

#if WORD_CHANNELS

typedef VECTOR(ACCUMULATOR(INPUT), WIDTH) words_t;
#define AS_WORDS(type) PASTE(as_##type, WIDTH)

INLINE words_t add_product(words_t left, words_t right, words_t sums) {
#if defined(DOT_INSTRUCTION) && WIDTH == 8 /* its encoding reaches only 16 registers */
    __asm__(DOT_INSTRUCTION " %2, %1, %0" : "+x"(sums) : "x"(left), "x"(right));
#elif defined(DOT_INSTRUCTION)
    __asm__(DOT_INSTRUCTION " %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
#elif WORD_CHANNELS == 2
    const PASTE(uint, WIDTH) a = AS_WORDS(uint)(left), b = AS_WORDS(uint)(right);
    sums = fma(AS_WORDS(float)(a & 0xFFFF0000), AS_WORDS(float)(b & 0xFFFF0000), sums);
    sums = fma(AS_WORDS(float)(a << 16), AS_WORDS(float)(b << 16), sums);
#else
    _Pragma("unroll 1") for (int shift = 0; shift < 32; shift += 8) {
        const words_t signed_byte = AS_WORDS(int)(AS_WORDS(uint)(right) << (24 - shift)) >> 24;
        sums = AS_WORDS(int)(AS_WORDS(uint)(sums) + AS_WORDS(uint)((left >> shift & 0xFF) * signed_byte));
    }
#endif
    return sums;
}

#else
#define add_product(left, right, sums) MULTIPLY_ADD(INPUT, left, right, sums)
#endif
