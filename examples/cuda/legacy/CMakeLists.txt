cmake_minimum_required(VERSION 3.18)
project(scale LANGUAGES C CXX)
find_package(CUDA REQUIRED)

cuda_add_executable(scale ../scale.cu OPTIONS -arch=sm_80)
target_link_libraries(scale ${CUDA_CUBLAS_LIBRARIES} ${CUDA_curand_LIBRARY} ${CUDA_cusparse_LIBRARY})
