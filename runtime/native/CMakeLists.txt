set(SHUNTER_SETS "" CACHE STRING "Build only these instruction sets; wide512 is the AVX-512 logic on a narrower unit")

# One row for each instruction set: vector bytes, the GEMM register tile (rows, vectors) and compiler flags.
set(scalar 0 3 4 -fno-tree-vectorize -fno-tree-slp-vectorize)
set(sse2 16 4 2)
set(avx2 32 6 2 -mavx2 -mfma -mf16c)
set(avx512 64 8 3 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c -mprefer-vector-width=512)
set(neon 16 6 4)
set(wide512 64 8 3 -Wno-psabi)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(sets scalar sse2 avx2 avx512)
  list(APPEND wide512 -mavx2 -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(sets scalar neon)
else()
  set(sets scalar)
endif()
if(SHUNTER_SETS)
  set(sets ${SHUNTER_SETS})
endif()

# Each set's dot product of bytes. Where the assembler is too old for it, the set does without.
set(avx2_dot "%{vex%} vpdpbusd %%ymm0, %%ymm0, %%ymm0")
set(avx512_dot "vpdpbusd %%zmm0, %%zmm0, %%zmm0")
set(neon_dot ".inst 0x4e809400")
set(wide512_dot "nop")

include(CheckCXXSourceCompiles)
find_package(Threads REQUIRED)
add_library(shunter_kernels STATIC
  machine/host_pool.cpp machine/pages.cpp machine/thread_pool.cpp
  steps/block_program.cpp steps/multiplier.cpp steps/pack.cpp steps/screen.cpp steps/search.cpp steps/sketch.cpp
  steps/elementwise.cpp steps/fold.cpp steps/matmul.cpp steps/plan.cpp steps/select.cpp steps/softmax.cpp
  steps/finish.cpp steps/step.cpp steps/take.cpp steps/scatter.cpp steps/nonzero.cpp steps/scan.cpp steps/sort.cpp
  steps/attention.cpp steps/norm.cpp steps/windows.cpp steps/quantized.cpp steps/bounds.cpp steps/filter.cpp
  steps/small_products.cpp steps/best.cpp steps/bisect.cpp
  ${CMAKE_CURRENT_BINARY_DIR}/tables.cpp)
target_include_directories(shunter_kernels PUBLIC .)
target_link_libraries(shunter_kernels PUBLIC Threads::Threads PRIVATE shunter_warnings)
# Most of a step's time to compile goes to these.
target_precompile_headers(shunter_kernels PRIVATE <algorithm> <atomic> <cmath> <memory> <span> <stdexcept> <vector>)

foreach(name IN LISTS sets)
  set(flags ${${name}})
  list(POP_FRONT flags vector_bytes tile_rows tile_vectors)
  add_library(kernels_${name} OBJECT kernels/table.cpp)
  target_include_directories(kernels_${name} PRIVATE .)
  target_link_libraries(kernels_${name} PRIVATE shunter_warnings)
  target_compile_definitions(kernels_${name} PRIVATE SHUNTER_NAME="${name}" SHUNTER_TABLE=kTable_${name}
    SHUNTER_VECTOR_BYTES=${vector_bytes} SHUNTER_TILE_ROWS=${tile_rows} SHUNTER_TILE_VECTORS=${tile_vectors})
  if(DEFINED ${name}_dot)
    check_cxx_source_compiles("int main() { asm(\"${${name}_dot}\" :); }" SHUNTER_DOT_${name})
    target_compile_definitions(kernels_${name} PRIVATE SHUNTER_BYTE_DOTS=$<BOOL:${SHUNTER_DOT_${name}}>)
  endif()
  # No fast-math: the two math flags only give up errno and traps, which lets loops vectorize.
  target_compile_options(kernels_${name} PRIVATE
    -fwrapv -fno-strict-aliasing -ffp-contract=fast -fno-math-errno -fno-trapping-math -falign-loops=32 ${flags})
  # With this pass, GCC keeps a second copy of an integer tile's sums, and spills it at every step.
  target_compile_options(kernels_${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-gcse>)
  target_sources(shunter_kernels PRIVATE $<TARGET_OBJECTS:kernels_${name}>)
  string(APPEND SHUNTER_TABLE_DECLARATIONS "extern const KernelTable kTable_${name};\n")
  string(APPEND SHUNTER_TABLE_ADDRESSES "&kTable_${name}, ")
endforeach()
configure_file(kernels/tables.cpp.in tables.cpp @ONLY)

if(SHUNTER_PYTHON)
  # Cached timings are keyed by this, so that a changed kernel or planner is measured afresh.
  file(GLOB_RECURSE timed_sources CMakeLists.txt kernels/* steps/* planning/* machine/* ../shunter/_backends/*.py)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${timed_sources})
  set(digests ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION})
  foreach(source IN LISTS timed_sources)
    file(SHA1 ${source} digest)
    list(APPEND digests ${digest})
  endforeach()
  string(SHA1 kernel_version "${digests}")
  set_source_files_properties(python/module.cpp PROPERTIES COMPILE_DEFINITIONS SHUNTER_KERNEL_VERSION="${kernel_version}")

  # Planning is many small functions, which compile sooner and inline better as one unit. A small call waits mostly
  # for their instructions to be fetched, so -O2 is quicker than -O3, here and in the bindings.
  file(GLOB planners CONFIGURE_DEPENDS planning/*.cpp)
  add_library(shunter_planning OBJECT ${planners})
  set_target_properties(shunter_planning PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(shunter_planning PRIVATE -O2 -fwrapv -ffp-contract=off)
  target_link_libraries(shunter_planning PRIVATE shunter_kernels shunter_warnings)

  file(GLOB bindings CONFIGURE_DEPENDS python/*.cpp)
  nanobind_add_module(_native NOMINSIZE NB_SUPPRESS_WARNINGS ${bindings})
  set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_options(_native PRIVATE -O2 -ffp-contract=off)
  target_link_libraries(_native PRIVATE shunter_planning shunter_kernels shunter_warnings)
  install(TARGETS _native DESTINATION shunter)
endif()
