// A whole program, as people write one: kernels among host code of every kind.
#include <cuda_runtime.h>
#include <chrono>
#include <iostream>
#include <torch/extension.h>
#include <vector>

#define KERNEL extern "C" __global__ void
#define CHECK(call) \
  do { if (call) std::cerr << "failed {" << '}'; } while (0)

using namespace std;

int launches = 0;
const char* title = "a } in a string";
const int THREADS = 256;
constexpr int twice(int n) { return 2 * n; }
typedef struct alignas(4) { float value; } Factor;
enum Mode { FAST, EXACT };
static float table[] = {1, 2};
void report(const vector<float>& times);

class Timer {
 public:
  Timer() : start_(std::chrono::steady_clock::now()) {}

 private:
  std::chrono::steady_clock::time_point start_;
};

static inline float host_random() { return rand() / float(1'000); }  // an unmatched { here
__host__ __device__ inline uint32_t first(uint32_t block) { return block * twice(THREADS / 2); }

KERNEL scale(float* x, Factor by) {
  x[first(blockIdx.x) + threadIdx.x] *= by.value > -INFINITY ? by.value : 0;
}

namespace ours {
template <class T, int COUNT>
__global__ void fill(T* x) {
  for (int i = 0; i < COUNT; ++i) x[i * 32 + threadIdx.x] = 1;
}

template __global__ void fill<float, 2>(float*);

template <class T>
void launch(T* x) { fill<T, 4><<<1, 32>>>(x); }
}  // namespace ours

int main() {
  float* x;
  CHECK(cudaMalloc(&x, 4096));
#ifdef TRACE
  puts("launching");
#endif
  scale<<<2, THREADS>>>(x, {2});
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("fill", &ours::launch<float>); }
