// Quick ways to tensors' values on the host, where Python's own steps would take longer than the work.
#pragma once

#include <nanobind/nanobind.h>

namespace shunter {

void bind_host_values(nanobind::module_& m);

}  // namespace shunter
