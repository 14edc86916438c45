#include <cublas_v2.h>
#include <curand.h>
#include <cusparse.h>

#include <iostream>

__global__ void scale(float *value, float factor) { *value *= factor; }

int main() {
  int cublas = 0, curand = 0, cusparse = 0;
  cublasGetProperty(MAJOR_VERSION, &cublas);
  curandGetProperty(MAJOR_VERSION, &curand);
  cusparseGetProperty(MAJOR_VERSION, &cusparse);
  std::cout << "CUDA " << CUDART_VERSION / 1000 << '.' << CUDART_VERSION % 1000 / 10 << ", cuBLAS " << cublas
            << ", cuRAND " << curand << ", cuSPARSE " << cusparse << '\n';

  float *value = nullptr;
  if (cudaMallocManaged(&value, sizeof *value) != cudaSuccess) {
    std::cout << "There is no GPU, so the kernel is not run.\n";
    return 0;
  }
  *value = 21;
  scale<<<1, 1>>>(value, 2);
  return cudaDeviceSynchronize() == cudaSuccess && *value == 42 ? 0 : 1;
}
