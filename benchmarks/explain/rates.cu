// Kernels that each load one resource, from which the rates in explain's model are taken.
#define KERNEL extern "C" __global__ void
#define UNROLLED _Pragma("unroll")

__device__ int thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

// 32 copies of one PTX statement an iteration, in 8 independent chains. %0 is read and written.
#define PIPE(name, ptx)                                                            \
  KERNEL name(unsigned* out, int steps) {                                          \
    unsigned v[8], other = threadIdx.x * steps;                                    \
    UNROLLED for (int j = 0; j < 8; ++j) v[j] = threadIdx.x * 977 + j * steps;     \
    _Pragma("unroll 4") for (int step = 0; step < steps; ++step)                   \
      UNROLLED for (int j = 0; j < 8; ++j)                                         \
        asm volatile("{ .reg .b16 l, h; " ptx " }" : "+r"(v[j]) : "r"(other));     \
    UNROLLED for (int j = 1; j < 8; ++j) v[0] ^= v[j];                             \
    out[thread_number()] = v[0];                                                   \
  }

PIPE(float_fma, "fma.rn.f32 %0, %0, %1, %1;")
PIPE(half_fma, "fma.rn.f16x2 %0, %0, %1, %1;")
PIPE(integer_multiply, "mad.lo.u32 %0, %0, %0, %1;")
PIPE(permute, "prmt.b32 %0, %0, %1, %0;")
PIPE(exponential, "ex2.approx.ftz.f32 %0, %0;")
PIPE(half_to_float, "mov.b32 {l, h}, %0; cvt.f32.f16 %0, h;")
PIPE(fp8_to_half, "mov.b32 {l, h}, %0; cvt.rn.f16x2.e4m3x2 %0, l;")
PIPE(float_to_fp8, "cvt.rn.satfinite.e4m3x2.f32 l, %0, %1; mov.b32 %0, {l, l};")
PIPE(float_to_bf16, "cvt.rn.bf16x2.f32 %0, %0, %1;")
PIPE(int_to_float, "cvt.rn.f32.s32 %0, %0;")
PIPE(float_to_int, "cvt.rni.s32.f32 %0, %0;")
PIPE(shuffle, "shfl.sync.bfly.b32 %0, %0, 1, 31, -1;")

__device__ unsigned fold(unsigned v) { return v; }
__device__ unsigned fold(uint2 v) { return v.x ^ v.y; }
__device__ unsigned fold(uint4 v) { return v.x ^ v.y ^ v.z ^ v.w; }

// Each warp reads `count` elements a lane, `DEPTH` at a time, from a row of its own. Lanes lie
// `stride` elements apart. With a `pitch` of 0 all warps read the same row, which stays in L1.
template <typename T, int DEPTH>
__device__ void read_rows(const T* x, unsigned* out, int count, int pitch, int stride, int mask) {
  const T* row = x + (size_t)(thread_number() / 32) * pitch + threadIdx.x % 32 * stride;
  unsigned sum = 0;
#pragma unroll 1
  for (int i = 0; i < count; i += DEPTH) {
    const T* at = row + (i & mask) * 32;
    UNROLLED for (int j = 0; j < DEPTH; ++j) sum += fold(at[j * 32]);
  }
  if (threadIdx.x % 32 == 0 || sum == 0x12345678) out[thread_number() / 32] = sum;
}

#define READ(T, bytes, depth)                                                                 \
  KERNEL read_##bytes##_##depth(const T* x, unsigned* out, int n, int pitch, int stride, int mask) { \
    read_rows<T, depth>(x, out, n, pitch, stride, mask);                                      \
  }
#define READS(T, bytes) READ(T, bytes, 1) READ(T, bytes, 4) READ(T, bytes, 16)

READS(unsigned char, 1)
READS(unsigned short, 2)
READS(unsigned, 4)
READS(uint4, 16)

#define SHARED(T, bytes)                                                       \
  KERNEL shared_##bytes(unsigned* out, int steps, int stride) {                \
    __shared__ T tile[1024];                                                   \
    tile[threadIdx.x] = T{threadIdx.x};                                        \
    __syncthreads();                                                           \
    unsigned sum = 0;                                                          \
    _Pragma("unroll 1") for (int i = 0; i < steps; i += 8)                     \
      UNROLLED for (int j = 0; j < 8; ++j)                                     \
        sum += fold(tile[threadIdx.x % 32 * stride + (i & 8) * 32 + j * 32]);  \
    out[thread_number()] = sum;                                                \
  }

SHARED(unsigned, 4)
SHARED(uint2, 8)
SHARED(uint4, 16)

// All warps add to the same `spread` words, `stride` apart, or to their own if `spread` is large.
#define ATOMIC(T)                                                           \
  KERNEL atomic_##T(T* out, int spread, int stride) {                       \
    atomicAdd(out + (thread_number() & spread - 1) * stride, threadIdx.x);  \
  }

ATOMIC(float)
ATOMIC(unsigned)

// Every block reads the same array, each from a place of its own, so all but one find it in L2.
KERNEL reread(const uint4* x, unsigned* out, int count, int steps) {
  unsigned sum = 0;
#pragma unroll 4
  for (int step = 0; step < steps; ++step)
    sum += fold(x[(blockIdx.x * 7919 + step) * blockDim.x + threadIdx.x & count - 1]);
  out[thread_number()] = sum;
}

KERNEL strided_load(const unsigned* x, unsigned* out, int stride) {
  out[thread_number()] = x[thread_number() * stride];
}

// A transpose with 4,096 columns: each lane touches a line of its own, and every byte is used.
KERNEL column_load(const unsigned* x, unsigned* out) {
  out[thread_number()] = x[thread_number() % 4096 * 4096 + thread_number() / 4096];
}

KERNEL column_store(const unsigned* x, unsigned* out) {
  out[thread_number() % 4096 * 4096 + thread_number() / 4096] = x[thread_number()];
}

KERNEL fill_16(uint4* out) { out[thread_number()] = {threadIdx.x}; }
KERNEL copy_16(const uint4* x, uint4* out) { out[thread_number()] = x[thread_number()]; }
KERNEL copy_4(const unsigned* x, unsigned* out) { out[thread_number()] = x[thread_number()]; }
KERNEL nothing() {}
