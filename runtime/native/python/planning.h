// The planner, for Python.
#pragma once

#include <nanobind/nanobind.h>

#include <bit>

#include "planning/planner.h"

namespace shunter {

// To Python, a form is its numbers.
using FormNumbers = std::array<Index, sizeof(PanelForm) / sizeof(Index)>;
inline PanelForm form_of(const FormNumbers& numbers) { return std::bit_cast<PanelForm>(numbers); }
nanobind::object key_of(const PanelForm& form);

void bind_planning(nanobind::module_& m);

}  // namespace shunter
