cmake_minimum_required(VERSION 3.18)
set(CMAKE_CUDA_ARCHITECTURES 80)
project(scale LANGUAGES CXX)
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)

add_executable(scale ../scale.cu)
target_link_libraries(scale PRIVATE CUDA::cublas CUDA::curand CUDA::cusparse)
