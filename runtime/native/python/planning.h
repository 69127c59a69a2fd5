// The planner, for Python.
#pragma once

#include <nanobind/nanobind.h>

#include "planning/planner.h"

namespace shunter {

// A form's numbers, as a tuple.
nanobind::object key_of(const PanelForm& form);

void bind_planning(nanobind::module_& m);

}  // namespace shunter
