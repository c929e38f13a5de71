/* Loads and stores for every element type, with no need for cl_khr_fp16.
 *
 * T is f16, bf16, f32, f64, i8 or i32. Memory holds STORAGE(T); values are ACCUMULATOR(T).
 * The vector forms take a width n of 2, 4, 8 or 16 and need only an element's alignment.
 */

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

#define PASTE_(a, b) a##b
#define PASTE(a, b) PASTE_(a, b)
#define INLINE static inline __attribute__((always_inline))

/* Intel's CPU compiler spends most of a build on a version that runs many work-items at once,
 * unless a kernel says that it is written in vectors. Its loop vectoriser is wrong: in nested
 * loops, `table[count++] = ...` can store at any address. */
#ifdef VECTORISES_ITEMS
#define reqd_work_group_size(x, y, z) reqd_work_group_size(x, y, z), vec_type_hint(float16)
#define for _Pragma("clang loop vectorize(disable)") for
#endif

#define STORAGE(T) PASTE(storage_, T)
#define ACCUMULATOR(T) PASTE(accumulator_, T)
#define LOAD(T, p) PASTE(load_, T)(p)
#define STORE(T, p, value) PASTE(store_, T)(p, value)
#define LOAD_VECTOR(T, n, p) PASTE(load_vector_, T)(n, p)
#define STORE_VECTOR(T, n, p, value) PASTE(store_vector_, T)(n, p, value)

/* Scalars or vectors. PoCL does not always fuse a * b + c. */
#define MULTIPLY_ADD(T, a, b, c) PASTE(multiply_add_, ACCUMULATOR(T))(a, b, c)
#ifdef EMULATES_FMA /* in software, as Mesa and Adreno do */
#define multiply_add_float(a, b, c) mad(a, b, c)
#else
#define multiply_add_float(a, b, c) fma(a, b, c)
#endif
#define multiply_add_double(a, b, c) fma(a, b, c)
#define multiply_add_int(a, b, c) ((a) * (b) + (c))

/* n values of a scalar type, where n may be 1. */
#define VECTOR(type, n) PASTE(vector_of_, n)(type)
#define vector_of_1(type) type
#define vector_of_2(type) PASTE(type, 2)
#define vector_of_4(type) PASTE(type, 4)
#define vector_of_8(type) PASTE(type, 8)
#define vector_of_16(type) PASTE(type, 16)

#define storage_f16 ushort
#define accumulator_f16 float
#define load_f16(p) vload_half(0, (global const half *)(p))
#define store_f16(p, value) vstore_half_rte(value, 0, (global half *)(p))
#if defined(__clang__) && defined(__x86_64__)
/* PoCL's vloadn and vstoren move a wide vector in three pieces. */
#define LOOSE_CELLS(n, p) typedef __typeof__(vload##n(0, p)) __attribute__((aligned(1))) loose_cells
#define READ_CELLS(n, p) ({ LOOSE_CELLS(n, p); *(global const loose_cells *)(p); })
#define WRITE_CELLS(n, p, value) ({ LOOSE_CELLS(n, p); *(global loose_cells *)(p) = (value); })
/* PoCL's vload_halfn assumes a whole vector's alignment, and can fault without it. So halves are
 * converted in private memory, in both directions. */
#define load_vector_f16(n, p) ({ \
    const ushort##n halves_ = READ_CELLS(n, p); \
    vload_half##n(0, (private const half *)&halves_); \
})
#define store_vector_f16(n, p, value) ({ \
    ushort##n halves_; \
    vstore_half##n##_rte(value, 0, (private half *)&halves_); \
    WRITE_CELLS(n, p, halves_); \
})
#else
#define READ_CELLS(n, p) vload##n(0, p)
#define WRITE_CELLS(n, p, value) vstore##n(value, 0, p)
#define load_vector_f16(n, p) vload_half##n(0, (global const half *)(p))
#define store_vector_f16(n, p, value) vstore_half##n##_rte(value, 0, (global half *)(p))
#endif

/* Rounds to nearest even. A NaN is replaced, as the carry could turn it into another value. */
#define BFLOAT_BITS(bits) \
    (((bits) & 0x7FFFFFFFu) > 0x7F800000u ? 0x7FC0u : ((bits) + 0x7FFFu + ((bits) >> 16 & 1u)) >> 16)
#define storage_bf16 ushort
#define accumulator_bf16 float
#define load_bf16(p) as_float((uint)*(p) << 16)
#define store_bf16(p, value) (*(p) = (ushort)BFLOAT_BITS(as_uint((float)(value))))
#define load_vector_bf16(n, p) as_float##n(convert_uint##n(READ_CELLS(n, p)) << 16)
#define store_vector_bf16(n, p, value) \
    WRITE_CELLS(n, p, convert_ushort##n(BFLOAT_BITS(as_uint##n(value))))

#define storage_f32 float
#define accumulator_f32 float
#define load_f32(p) (*(p))
#define store_f32(p, value) (*(p) = (value))
#define load_vector_f32(n, p) READ_CELLS(n, p)
#define store_vector_f32(n, p, value) WRITE_CELLS(n, p, value)

#define storage_f64 double
#define accumulator_f64 double
#define load_f64 load_f32
#define store_f64 store_f32
#define load_vector_f64 load_vector_f32
#define store_vector_f64 store_vector_f32

#define storage_i32 int
#define accumulator_i32 int
#define load_i32 load_f32
#define store_i32 store_f32
#define load_vector_i32 load_vector_f32
#define store_vector_i32 store_vector_f32

#define storage_i8 char
#define accumulator_i8 int
#define load_i8(p) ((int)*(p))
#define store_i8(p, value) (*(p) = (char)(value))
#define load_vector_i8(n, p) convert_int##n(READ_CELLS(n, p))
#define store_vector_i8(n, p, value) WRITE_CELLS(n, p, convert_char##n(value))

/* The types that only expressions take. A bool is a u8. */
#define storage_u8 uchar
#define accumulator_u8 int
#define load_u8 load_i8
#define store_u8(p, value) (*(p) = (uchar)(value))
#define load_vector_u8 load_vector_i8
#define store_vector_u8(n, p, value) WRITE_CELLS(n, p, convert_uchar##n(value))

#define storage_i16 short
#define accumulator_i16 int
#define load_i16 load_i8
#define store_i16(p, value) (*(p) = (short)(value))
#define load_vector_i16 load_vector_i8
#define store_vector_i16(n, p, value) WRITE_CELLS(n, p, convert_short##n(value))

#define storage_u16 ushort
#define accumulator_u16 int
#define load_u16 load_i8
#define store_u16(p, value) (*(p) = (ushort)(value))
#define load_vector_u16 load_vector_i8
#define store_vector_u16(n, p, value) WRITE_CELLS(n, p, convert_ushort##n(value))

#define storage_u32 uint
#define accumulator_u32 uint
#define load_u32 load_f32
#define store_u32 store_f32
#define load_vector_u32 load_vector_f32
#define store_vector_u32 store_vector_f32

#define storage_i64 long
#define accumulator_i64 long
#define load_i64 load_f32
#define store_i64 store_f32
#define load_vector_i64 load_vector_f32
#define store_vector_i64 store_vector_f32

#define storage_u64 ulong
#define accumulator_u64 ulong
#define load_u64 load_f32
#define store_u64 store_f32
#define load_vector_u64 load_vector_f32
#define store_vector_u64 store_vector_f32

/* LOAD and STORE for a private cell. Only f16's name an address space. */
#define DECODE(T, p) PASTE(decode_, T)(p)
#define ENCODE(T, p, value) PASTE(encode_, T)(p, value)
#define decode_f16(p) vload_half(0, (const private half *)(p))
#define encode_f16(p, value) vstore_half_rte(value, 0, (private half *)(p))
#define decode_bf16 load_bf16
#define encode_bf16 store_bf16
#define decode_f32 load_f32
#define encode_f32 store_f32
#define decode_f64 load_f64
#define encode_f64 store_f64
#define decode_i8 load_i8
#define encode_i8 store_i8
#define decode_i32 load_i32
#define encode_i32 store_i32
#define decode_u8 load_u8
#define encode_u8 store_u8
#define decode_i16 load_i16
#define encode_i16 store_i16
#define decode_u16 load_u16
#define encode_u16 store_u16
#define decode_u32 load_u32
#define encode_u32 store_u32
#define decode_i64 load_i64
#define encode_i64 store_i64
#define decode_u64 load_u64
#define encode_u64 store_u64
