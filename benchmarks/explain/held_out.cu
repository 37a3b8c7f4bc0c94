// Six more kernels and their mended twins. explain's rules were fixed before these were written,
// and must never be fitted to them.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#define KERNEL extern "C" __global__ void

__device__ int thread_number() { return blockIdx.x * blockDim.x + threadIdx.x; }

// Bank conflicts: a transpose through a square tile. The twin pads the tile.
template <int PITCH>
__device__ void transpose_tile(const float* x, float* out, int n) {
  __shared__ float tile[32][PITCH];
  const int left = blockIdx.x * 32, top = blockIdx.y * 32;
  for (int j = 0; j < 32; j += 8)
    tile[threadIdx.y + j][threadIdx.x] = x[(top + threadIdx.y + j) * n + left + threadIdx.x];
  __syncthreads();
  for (int j = 0; j < 32; j += 8)
    out[(left + threadIdx.y + j) * n + top + threadIdx.x] = tile[threadIdx.x][threadIdx.y + j];
}

KERNEL transpose(const float* x, float* out, int n) { transpose_tile<32>(x, out, n); }
KERNEL transpose_mended(const float* x, float* out, int n) { transpose_tile<33>(x, out, n); }

// Narrow loads: a gated activation, one bfloat16 at a time. The twin takes eight.
template <int WIDTH>
__device__ void gate_all(const __nv_bfloat16* gates, const __nv_bfloat16* x, __nv_bfloat16* out, int n) {
  struct alignas(2 * WIDTH) Some { __nv_bfloat16 at[WIDTH]; };
  for (int i = thread_number(); i < n / WIDTH; i += gridDim.x * blockDim.x) {
    const Some gate = ((const Some*)gates)[i];
    Some value = ((const Some*)x)[i];
    for (int j = 0; j < WIDTH; ++j) value.at[j] = fmaxf(gate.at[j], 0) * float(value.at[j]);
    ((Some*)out)[i] = value;
  }
}

KERNEL gated(const __nv_bfloat16* g, const __nv_bfloat16* x, __nv_bfloat16* out, int n) { gate_all<1>(g, x, out, n); }
KERNEL gated_mended(const __nv_bfloat16* g, const __nv_bfloat16* x, __nv_bfloat16* out, int n) { gate_all<8>(g, x, out, n); }

// Spills: a filter's ring of past inputs is indexed at run time, so it lives on the stack. The twin
// unrolls by the ring's length.
template <int UNROLL>
__device__ void filter_columns(const float* x, float* out, int steps) {
  const int columns = gridDim.x * blockDim.x;
  float past[16] = {};
  for (int start = 0; start < steps; start += 16)
#pragma unroll UNROLL
    for (int step = 0; step < 16; ++step) {
      past[step] = x[(start + step) * columns + thread_number()];
      float sum = 0;
#pragma unroll
      for (int tap = 0; tap < 16; ++tap) sum += past[(step - tap) & 15] * (1.f / (tap + 1));
      out[(start + step) * columns + thread_number()] = sum;
    }
}

KERNEL filter(const float* x, float* out, int steps) { filter_columns<1>(x, out, steps); }
KERNEL filter_mended(const float* x, float* out, int steps) { filter_columns<16>(x, out, steps); }

// Occupancy: a block keeps a row in shared memory, and is launched with one warp. The twin has eight.
KERNEL softmax(const float4* x, float4* out, int quads) {
  extern __shared__ float4 row[];
  __shared__ float sums[8];
  float sum = 0;
  for (int i = threadIdx.x; i < quads; i += blockDim.x) {
    const float4 v = x[blockIdx.x * quads + i];
    const float4 e = row[i] = {__expf(v.x), __expf(v.y), __expf(v.z), __expf(v.w)};
    sum += e.x + e.y + e.z + e.w;
  }
  for (int offset = 16; offset; offset /= 2) sum += __shfl_xor_sync(~0u, sum, offset);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = sum;
  __syncthreads();
  sum = 0;
  for (int warp = 0; warp < blockDim.x / 32; ++warp) sum += sums[warp];
  const float scale = __fdividef(1, sum);
  for (int i = threadIdx.x; i < quads; i += blockDim.x)
    out[blockIdx.x * quads + i] = {row[i].x * scale, row[i].y * scale, row[i].z * scale, row[i].w * scale};
}

// A ragged wave: 36 large blocks leave most SMs idle. The twin has the same threads in small blocks.
KERNEL potentials(const float4* bodies, float* out, int count) {
  const float4 me = bodies[thread_number()];
  float sum = 0;
  for (int i = 0; i < count; ++i) {
    const float4 other = bodies[i];
    const float dx = other.x - me.x, dy = other.y - me.y, dz = other.z - me.z;
    sum += other.w * rsqrtf(dx * dx + dy * dy + dz * dz + 0.01f);
  }
  out[thread_number()] = sum;
}

// Conversion: 4-bit weights become float16 one by one. The twin lays two at a time under the
// exponent of 1024, and subtracts that.
template <bool CONVERTS>
__device__ void nibble_norms(const uint4* weights, float* out, int quads) {
  const int row = thread_number() / 32, lane = threadIdx.x % 32;
  __half2 sum = {};
  for (int i = lane; i < quads; i += 32) {
    const uint4 quad = weights[row * quads + i];
    const unsigned words[4] = {quad.x, quad.y, quad.z, quad.w};
    for (unsigned word : words)
      for (int shift = 0; shift < 16; shift += 4) {
        const unsigned bits = (word >> shift & 0x000f000f) | 0x64006400;
        const __half2 pair = CONVERTS
            ? __half2{__uint2half_rn(word >> shift & 15), __uint2half_rn(word >> (shift + 16) & 15)}
            : (const __half2&)bits - __float2half2_rn(1024);
        sum = __hfma2(pair, pair, sum);
      }
  }
  out[thread_number()] = float(sum.x + sum.y);
}

KERNEL nibbles(const uint4* weights, float* out, int quads) { nibble_norms<true>(weights, out, quads); }
KERNEL nibbles_mended(const uint4* weights, float* out, int quads) { nibble_norms<false>(weights, out, quads); }
