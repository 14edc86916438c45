# Stands for vcpkg's toolchain file. The first call of vcpkg puts the real one here.
execute_process(COMMAND "@VCPKG_ROOT@/vcpkg" version OUTPUT_QUIET RESULT_VARIABLE _repro_status)
if(NOT _repro_status EQUAL 0)
  message(FATAL_ERROR "The runner's vcpkg could not be fetched.")
endif()
include("${CMAKE_CURRENT_LIST_FILE}")
