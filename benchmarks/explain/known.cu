// Twelve kernels, each with one known bottleneck, and for each a twin in which only that is mended.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#define KERNEL extern "C" __global__ void

__device__ int thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

__device__ float warp_sum(float sum) {
  for (int offset = 16; offset; offset /= 2) sum += __shfl_xor_sync(~0u, sum, offset);
  return sum;
}

// Bandwidth: the twin keeps its arrays in bfloat16.
KERNEL add_float(const float4* x, const float4* y, float4* out) {
  const int i = thread_number();
  const float4 a = x[i], b = y[i];
  out[i] = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

struct alignas(16) Pairs { __nv_bfloat162 pair[4]; };

KERNEL add_float_mended(const uint4* x, const uint4* y, uint4* out) {
  const int i = thread_number();
  uint4 a = x[i], b = y[i];
  for (int j = 0; j < 4; ++j) ((Pairs&)a).pair[j] += ((Pairs&)b).pair[j];
  out[i] = a;
}

// Bandwidth: a scale for each row is stored as a whole matrix. The twin reads one a row.
template <bool EXPANDED>
__device__ void scaled_sums(const float4* x, const float4* scales, float* out, int quads) {
  const int row = thread_number() / 32, lane = threadIdx.x % 32;
  const float one = EXPANDED ? 0 : ((const float*)scales)[row];
  float sum = 0;
  for (int i = lane; i < quads; i += 32) {
    const float4 a = x[(size_t)row * quads + i];
    const float4 s = EXPANDED ? scales[(size_t)row * quads + i] : float4{one, one, one, one};
    sum += a.x * s.x + a.y * s.y + a.z * s.z + a.w * s.w;
  }
  sum = warp_sum(sum);
  if (lane == 0) out[row] = sum;
}

KERNEL row_sums(const float4* x, const float4* scales, float* out, int quads) {
  scaled_sums<true>(x, scales, out, quads);
}

KERNEL row_sums_mended(const float4* x, const float4* scales, float* out, int quads) {
  scaled_sums<false>(x, scales, out, quads);
}

// Conversion: a double literal takes each step to float64 and back. The twin's is a float.
template <typename Literal>
__device__ void smooth_all(const float4* x, float4* out, int steps) {
  float4 v = x[thread_number()];
  const Literal keep = 0.9, add = 0.1;
  for (int step = 0; step < steps; ++step) {
    v.x = v.x * keep + add; v.y = v.y * keep + add;
    v.z = v.z * keep + add; v.w = v.w * keep + add;
  }
  out[thread_number()] = v;
}

KERNEL smooth(const float4* x, float4* out, int steps) { smooth_all<double>(x, out, steps); }
KERNEL smooth_mended(const float4* x, float4* out, int steps) { smooth_all<float>(x, out, steps); }

// Conversion: the error of 16 quantisation steps. The twin rounds by adding 1.5 * 2^23.
template <bool CONVERTS>
__device__ void rounding_errors(const float4* x, float* out, float scale) {
  const float4 quad = x[thread_number()];
  const float values[4] = {quad.x, quad.y, quad.z, quad.w};
  float error = 0;
#pragma unroll
  for (int step = 1; step <= 16; ++step)
    for (float value : values) {
      const float scaled = __fmul_rn(value, scale * step);
      const float rounded = CONVERTS ? (float)__float2int_rn(scaled)
                                     : __fadd_rn(__fadd_rn(scaled, 12582912.f), -12582912.f);
      error += fabsf(scaled - rounded);
    }
  out[thread_number()] = error;
}

KERNEL quantise(const float4* x, float* out, float scale) { rounding_errors<true>(x, out, scale); }
KERNEL quantise_mended(const float4* x, float* out, float scale) { rounding_errors<false>(x, out, scale); }

// Narrow loads: a byte a thread. The twin takes 16.
KERNEL mask_bytes(const unsigned char* x, const unsigned char* y, unsigned char* out) {
  const int i = thread_number();
  out[i] = x[i] & y[i];
}

KERNEL mask_bytes_mended(const uint4* x, const uint4* y, uint4* out) {
  const int i = thread_number();
  const uint4 a = x[i], b = y[i];
  out[i] = {a.x & b.x, a.y & b.y, a.z & b.z, a.w & b.w};
}

// Narrow loads: one FP8 number a load. The twin loads 16, and still converts them one by one.
KERNEL fp8_norms(const __nv_fp8_e4m3* x, float* out, int length) {
  const int row = thread_number() / 32, lane = threadIdx.x % 32;
  float sum = 0;
  for (int i = lane; i < length; i += 32) {
    const float value = float(x[(size_t)row * length + i]);
    sum += value * value;
  }
  sum = warp_sum(sum);
  if (lane == 0) out[row] = sum;
}

KERNEL fp8_norms_mended(const uint4* x, float* out, int length) {
  const int row = thread_number() / 32, lane = threadIdx.x % 32;
  float sum = 0;
  for (int i = lane; i < length / 16; i += 32) {
    const uint4 packed = x[(size_t)row * (length / 16) + i];
    for (int j = 0; j < 16; ++j) {
      const float value = float(((const __nv_fp8_e4m3*)&packed)[j]);
      sum += value * value;
    }
  }
  sum = warp_sum(sum);
  if (lane == 0) out[row] = sum;
}

// Bank conflicts: each lane walks its own row of a table. The twin pads each row by one word.
template <int PITCH>
__device__ void project_rows(const float* table, const float4* x, float4* out) {
  __shared__ float rows[32][PITCH];
  for (int i = threadIdx.x; i < 32 * 31; i += blockDim.x) rows[i / 31][i % 31] = table[i];
  __syncthreads();
  const float4 v = x[thread_number()];
  float4 sum = {};
#pragma unroll 1
  for (int k = 0; k < 31; ++k) {
    const float c = rows[threadIdx.x % 32][k];
    sum = {sum.x * v.x + c, sum.y * v.y + c, sum.z * v.z + c, sum.w * v.w + c};
  }
  out[thread_number()] = sum;
}

KERNEL polynomials(const float* table, const float4* x, float4* out) { project_rows<32>(table, x, out); }
KERNEL polynomials_mended(const float* table, const float4* x, float4* out) { project_rows<33>(table, x, out); }

// Spills: 64 sums under a cap of 32 registers. The twin has no cap.
__device__ __forceinline__ void many_moments(const float4* x, float* out, int steps) {
  float sums[64] = {};
  for (int step = 0; step < steps; ++step) {
    const float4 v = x[step * gridDim.x * blockDim.x + thread_number()];
#pragma unroll
    for (int j = 0; j < 64; ++j) sums[j] = sums[j] * v.x + (j % 2 ? v.y : v.z) * (j + v.w);
  }
  float total = 0;
#pragma unroll
  for (int j = 0; j < 64; ++j) total += sums[j] * sums[63 - j];
  out[thread_number()] = total;
}

KERNEL __launch_bounds__(256, 8) moments(const float4* x, float* out, int steps) { many_moments(x, out, steps); }
KERNEL __launch_bounds__(256) moments_mended(const float4* x, float* out, int steps) { many_moments(x, out, steps); }

// Occupancy: launched with shared memory that it does not need. The twin is launched without.
KERNEL scale(const float4* x, float4* out, float factor) {
  const int first = blockIdx.x * blockDim.x * 8 + threadIdx.x;
  for (int j = 0; j < 8; ++j) {
    const float4 v = x[first + j * blockDim.x];
    out[first + j * blockDim.x] = {v.x * factor, v.y * factor, v.z * factor, v.w * factor};
  }
}

// A ragged wave: one block more than the card has SMs. The twin has the same threads in small blocks.
KERNEL iterate(const float4* x, float4* out, int steps) {
  float4 v = x[thread_number()];
  for (int step = 0; step < steps; ++step)
    v = {v.x * v.x - 0.5f, v.y * v.y - 0.5f, v.z * v.z - 0.5f, v.w * v.w - 0.5f};
  out[thread_number()] = v;
}

// Launch cost: 4,096 numbers a launch. The twin does the work of 64 such launches in one.
KERNEL relu(const float4* x, float4* out) {
  const float4 v = x[thread_number()];
  out[thread_number()] = {fmaxf(v.x, 0), fmaxf(v.y, 0), fmaxf(v.z, 0), fmaxf(v.w, 0)};
}

// The tensor pipe: products in TF32. The twin does as many FLOPs in float16, at twice the rate.
template <bool TF32>
__device__ void products(const uint4* x, float4* out, int depth) {
  const uint4 a = x[thread_number()];
  float4 d[4] = {};
  for (int k = 0; k < depth; k += TF32 ? 8 : 16)
#pragma unroll
    for (int j = 0; j < 4; ++j) {
#define OPERANDS " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
    : "+f"(d[j].x), "+f"(d[j].y), "+f"(d[j].z), "+f"(d[j].w) \
    : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(a.x + j), "r"(a.y)
      if (TF32) asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32" OPERANDS);
      else asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32" OPERANDS);
    }
  for (int j = 1; j < 4; ++j) d[0] = {d[0].x + d[j].x, d[0].y + d[j].y, d[0].z + d[j].z, d[0].w + d[j].w};
  out[thread_number()] = d[0];
}

KERNEL multiply(const uint4* x, float4* out, int depth) { products<true>(x, out, depth); }
KERNEL multiply_mended(const uint4* x, float4* out, int depth) { products<false>(x, out, depth); }
