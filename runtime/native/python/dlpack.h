#pragma once

#include <nanobind/nanobind.h>

namespace shunter {

void bind_dlpack(nanobind::module_& m);

}  // namespace shunter
