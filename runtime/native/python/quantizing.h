#pragma once

#include <nanobind/nanobind.h>

namespace shunter {

void bind_quantizing(nanobind::module_& m);

}  // namespace shunter
