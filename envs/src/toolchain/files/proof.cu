#include <cmath>
#include <cuda_runtime.h>
#include <iostream>

__global__ void root(float *value) { *value = sqrtf(*value); }

// Running it would need a GPU, so it is only linked.
int main() {
  root<<<1, 1>>>(nullptr);
  std::cout << cudaGetErrorString(cudaGetLastError()) << '\n';
}
