// out[row] = sum_i x[row, i] * y[row, i], with one warp for each row and float32 sums.
#include <cuda_fp16.h>
#include <cuda_fp8.h>

template <typename T>
__device__ void row_dots(const T* x, const T* y, float* out, int rows, int length) {
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
  if (row >= rows) return;
  x += (size_t)row * length;
  y += (size_t)row * length;
  float sum = 0;
  for (int i = lane; i < length; i += 32) sum += float(x[i]) * float(y[i]);
  for (int offset = 16; offset; offset /= 2) sum += __shfl_xor_sync(~0u, sum, offset);
  if (lane == 0) out[row] = sum;
}

__global__ void dot_f16(const __half* x, const __half* y, float* out, int rows, int length) {
  row_dots(x, y, out, rows, length);
}

__global__ void dot_fp8(const __nv_fp8_e4m3* x, const __nv_fp8_e4m3* y, float* out, int rows, int length) {
  row_dots(x, y, out, rows, length);
}
