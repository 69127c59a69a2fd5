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

# The commit, for `shunter --version`. An sdist has no .git, so it carries the file on to its wheel.
set(SHUNTER_COMMIT "" CACHE STRING "The commit that is built, for sources that lack .git")
set(commit "${SHUNTER_COMMIT}")
if(NOT commit AND EXISTS "${PROJECT_SOURCE_DIR}/.git")
  execute_process(COMMAND git describe --always --dirty --abbrev=40 --exclude=*
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" OUTPUT_VARIABLE commit ERROR_QUIET)
elseif(NOT commit AND EXISTS "${PROJECT_SOURCE_DIR}/commit.txt")
  file(READ "${PROJECT_SOURCE_DIR}/commit.txt" commit)
endif()
if(SKBUILD_STATE STREQUAL "sdist")
  file(WRITE "${PROJECT_SOURCE_DIR}/commit.txt" "${commit}")
elseif(SKBUILD_STATE STREQUAL "wheel")
  file(WRITE "${PROJECT_BINARY_DIR}/commit.txt" "${commit}")
  install(FILES "${PROJECT_BINARY_DIR}/commit.txt" DESTINATION shunter_service)
endif()

enable_testing()
add_subdirectory(runtime/native)
add_subdirectory(runtime/native/text)
if(SHUNTER_TESTS)
  add_subdirectory(tests/native)
endif()
