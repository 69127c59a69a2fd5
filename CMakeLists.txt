cmake_minimum_required(VERSION 3.20)
project(shunter LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

option(SHUNTER_PYTHON "Build the Python extension modules" ON)
option(SHUNTER_TESTS "Build the native tests" OFF)
option(SHUNTER_WERROR "Treat warnings as errors" OFF)

add_library(shunter_warnings INTERFACE)
target_compile_options(shunter_warnings INTERFACE -Wall -Wextra -Wshadow $<$<BOOL:${SHUNTER_WERROR}>:-Werror>)

if(SHUNTER_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
endif()

enable_testing()
add_subdirectory(runtime/native)
add_subdirectory(runtime/native/text)
if(SHUNTER_TESTS)
  add_subdirectory(tests/native)
endif()
