foreach(program replay test_host_pool test_thread_pool)
  add_executable(${program} ${program}.cpp)
  target_link_libraries(${program} PRIVATE shunter_kernels shunter_warnings)
endforeach()

add_test(NAME host_pool COMMAND test_host_pool)
add_test(NAME thread_pool COMMAND test_thread_pool)
