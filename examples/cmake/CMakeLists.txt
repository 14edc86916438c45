cmake_minimum_required(VERSION 3.16)
project(primes LANGUAGES CXX)

add_library(primes src/primes.cpp)
target_include_directories(primes PUBLIC src)
target_compile_features(primes PUBLIC cxx_std_17)
target_compile_options(primes PUBLIC -Wall -Wextra -Wpedantic -Wconversion -Werror)

enable_testing()
add_executable(primes_test tests/primes_test.cpp)
target_link_libraries(primes_test PRIVATE primes)
add_test(NAME primes COMMAND primes_test)
