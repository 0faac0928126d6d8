"""All that differs between OpenCL C and CUDA C++: the definitions that stand before a model's kernels."""

OPENCL = """\
#pragma OPENCL FP_CONTRACT OFF
typedef long i64; typedef ulong u64;
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
#endif
#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define GLOBAL __global
#define SHARED __local
#define THREAD ((int)get_local_id(0))
#define GROUP ((int)get_group_id(0))
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define CLAIM(word, value) (atomic_cmpxchg((volatile __global int *)(word), 0, value) == 0)
#define f32_of_bits(x) as_float((u32)(x))
#define f64_of_bits(x) as_double((u64)(x))
#define bits_of_f32 as_uint
#define bits_of_f64 as_ulong
"""

CUDA = """\
typedef long long i64; typedef unsigned long long u64; typedef double f64;
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define GLOBAL
#define SHARED __shared__ __align__(16)
#define THREAD ((int)threadIdx.x)
#define GROUP ((int)blockIdx.x)
#define BARRIER __syncthreads()
#define CLAIM(word, value) (atomicCAS((int *)(word), 0, value) == 0)
#define f32_of_bits(x) __uint_as_float((u32)(x))
#define f64_of_bits(x) __longlong_as_double((i64)(x))
#define bits_of_f32 __float_as_uint
#define bits_of_f64 __double_as_longlong
"""

TENSOR_CORES = """\
static __device__ __forceinline__ unsigned short half_of(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
static __device__ __forceinline__ void multiply_halves(
    float *sums, const unsigned short *left, const unsigned short *right, int pitch, int lane) {
  const int at = lane / 4 * pitch + lane % 4 * 2;
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(*(const unsigned *)(left + at)), "r"(*(const unsigned *)(left + at + 8 * pitch)),
        "r"(*(const unsigned *)(right + at)));
}
"""
"""In `multiply_halves`, the 32 threads of a warp multiply 16 rows by 8 columns over a depth of 8.

Both operands lie along the depth. Sum `i` of a lane is at row `lane / 4 + i / 2 * 8`, column `lane % 4 * 2 + i % 2`.
"""

COMMON = """\
typedef signed char i8; typedef short i16; typedef int i32; typedef float f32;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32;
"""
