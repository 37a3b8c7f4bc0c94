#define KERNEL extern "C" __global__ void

__device__ float table[4096];

KERNEL grid_stride(const float* x, float* out, size_t n) {
  for (size_t i = blockIdx.x * (size_t)blockDim.x + threadIdx.x; i < n; i += (size_t)gridDim.x * blockDim.x)
    out[i] = 2 * x[i];
}

KERNEL nest(float* out, float v, int outer, int inner) {
  for (int i = 0; i < outer; ++i) {
    for (int j = 0; j < inner; ++j) v = fmaf(v, v, 1.f);
    v = fmaf(v, v, 2.f);
  }
  *out = v;
}

KERNEL doubling(float* out, float v, int n) {
  for (int i = 1; i < n; i *= 2) v = fmaf(v, v, 1.f);
  *out = v;
}

KERNEL triangle(float* out, float v) {
  for (int i = 0; i < blockIdx.x; ++i) v = fmaf(v, v, 1.f);
  out[blockIdx.x] = v;
}

KERNEL by_lane(float* out, float v) {
  for (int i = 0; i < 10 * threadIdx.x; ++i) v = fmaf(v, v, 1.f);
  out[threadIdx.x] = v;
}

KERNEL one_warp_works(float* out, float v, int n) {
  if (threadIdx.x / 32 < 3)
    for (int i = 0; i < n; ++i) v = fmaf(v, v, 1.f);
  out[threadIdx.x] = v;
}

KERNEL until_small(const float* x, float* out) {
  float v = x[threadIdx.x];
  while (v > 1e-3f) v = fmaf(v, v, -1e-4f);
  out[threadIdx.x] = v;
}

KERNEL gather(const float4* x, const int* where, float4* out) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = x[where[i]];
}

KERNEL strided(const float* x, float* out, int stride) {
  const size_t i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = x[i * stride];
}

KERNEL tile_2d(const float* x, float* out, int width) {
  const int i = (blockIdx.y * blockDim.y + threadIdx.y) * width + blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = x[i] + table[threadIdx.x];
}

KERNEL banks(float* out, int stride) {
  __shared__ float tile[2048];
  tile[threadIdx.x] = threadIdx.x;
  __syncthreads();
  out[threadIdx.x] = tile[threadIdx.x * stride];
}

KERNEL indexed_array(const int* x, float* out, int n) {
  float counts[64] = {};
  for (int i = 0; i < n; ++i) counts[(i * 7 + threadIdx.x) % 64] += 1;
  out[blockIdx.x * blockDim.x + threadIdx.x] = counts[x[0] % 64];
}

KERNEL scalars(float* out, char small, double wide, long long count) {
  if (threadIdx.x < count) out[(int)threadIdx.x + small] = wide;
}

namespace outer {
template <int N>
__global__ void __launch_bounds__(64) templated(float* out) { *out = N; }
template __global__ void templated<1>(float*);
template __global__ void templated<2>(float*);
__global__ void mangled(float* out) { *out = 1; }
}  // namespace outer

KERNEL naive_product(const float* a, const float* b, float* out, int n) {
  const int row = blockIdx.y * blockDim.y + threadIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
  float sum = 0;
  for (int k = 0; k < n; ++k) sum += a[row * n + k] * b[k * n + column];
  out[row * n + column] = sum;
}

KERNEL neighbours(const float* x, float* out) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = x[i] + x[i + 1] + x[i + 2];
}

KERNEL tally(const float* x, float* out, int mask) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  atomicAdd(out + (i & mask), x[i]);
}
