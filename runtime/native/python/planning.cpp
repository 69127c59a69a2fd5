#include "python/planning.h"

#include "planning/matmul.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "planning/expression.h"
#include "python/layout.h"

namespace shunter {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

Method method_named(std::string_view name) {
  const auto found = std::ranges::find(kMethodNames, name);
  if (found == kMethodNames.end()) throw std::invalid_argument("there is no method " + std::string(name));
  return static_cast<Method>(found - kMethodNames.begin());
}

// The names of the dtypes of which `has` holds.
template <class Has>
nb::list dtype_names(Has has) {
  nb::list names;
  for (Index dtype = 0; dtype < kDTypeCount; ++dtype) {
    if (has(dtype)) names.append(kKernelTables[0]->elementwise[dtype].name);
  }
  return names;
}

nb::dict elementwise_kernels() {
  nb::dict found;
  for (const ElementwiseKernel& kernel :
       std::span(kKernelTables[0]->elementwise, kKernelTables[0]->elementwise_count)) {
    found[kernel.name] = dtype_names([&](Index dtype) { return kernel.by_dtype[dtype]; });
  }
  return found;
}

nb::list fold_kernels() {
  const NumericKernels* numeric = kKernelTables[0]->numeric;
  nb::list found;
  for (Index fold = 0; fold < kFoldCount; ++fold) {
    found.append(nb::make_tuple(kFolds[fold].name, kFolds[fold].combine,
                                dtype_names([&](Index dtype) { return numeric[dtype].fold_rows[fold]; }),
                                dtype_names([&](Index dtype) { return numeric[dtype].scan_rows[fold]; })));
  }
  return found;
}

}  // namespace

nb::object key_of(const PanelForm& form) { return nb::tuple(nb::cast(std::bit_cast<FormNumbers>(form))); }

void bind_planning(nb::module_& m) {
#define SHUNTER_NAME(name) #name,
  m.attr("PROBLEM_KINDS") = std::array{SHUNTER_PROBLEM_KINDS(SHUNTER_NAME)};
  m.attr("PROBLEM_OPTIONS") = std::array{SHUNTER_PROBLEM_OPTIONS(SHUNTER_NAME)};
  m.attr("CALL_SECONDS") = Target::kCallSeconds;
  m.def("opcode_of", opcode_of).def("elementwise_kernels", elementwise_kernels).def("fold_kernels", fold_kernels);
  nb::enum_<Reuse>(m, "Reuse", nb::is_arithmetic())
      .value("FRESH", Reuse::kFresh)
      .value("REUSED", Reuse::kReused)
      .value("OWNED", Reuse::kOwned);
  nb::class_<Problem>(m, "Problem")
      .def("__init__", [](Problem* self, const std::vector<Index>& words) { new (self) Problem(words); })
      .def("screening_obstacle", screening_obstacle);
  nb::class_<Variant>(m, "Variant")
      .def(
          "__init__",
          [](Variant* self, std::string_view method, bool transposed, Index depth, Index columns, Index threads) {
            new (self) Variant{method_named(method), transposed, depth, columns, threads};
          },
          "method"_a, "transposed"_a, "depth"_a = 0, "columns"_a = 0, "threads"_a = 0)
      .def_prop_ro("method", [](const Variant& self) { return kMethodNames[static_cast<int>(self.method)]; })
      .def_prop_ro("packs", &Variant::packs)
      .def_ro("transposed", &Variant::transposed)
      .def_ro("depth", &Variant::depth)
      .def_ro("columns", &Variant::columns)
      .def_ro("threads", &Variant::threads);
  nb::class_<Target>(m, "Planner")
      .def(nb::init<std::string, Index, Index, Index, Index, Index, Index, Index, Index, Index, bool>(), "name"_a,
           "vector_bytes"_a, "tile_rows"_a, "tile_vectors"_a, "byte_terms"_a, "quad_bias"_a, "l1_bytes"_a, "l2_bytes"_a,
           "last_cache_bytes"_a, "threads"_a, "has_quick_l3"_a)
      .def("seconds", &Target::seconds)
      .def("variants",
           [](const Target& self, const Problem& problem, Reuse reuse, double margin) {
             std::vector<Variant> found;
             for (const Estimated& each : variants(self, problem, reuse, margin)) found.push_back(each.variant);
             return found;
           })
      .def("estimate", estimate)
      .def("plan", [](const Target& self, const Problem& problem,
                      const Variant& variant) { return to_python(plan(self, problem, variant)); })
      .def("packed_form", [](const Target& self, const Problem& problem,
                             const Variant& variant) { return key_of(packed_form(self, problem, variant)); })
      .def("plan_packing",
           [](const Target& self, const FormNumbers& form) { return to_python(plan_packing(self, form_of(form))); });
}

}  // namespace shunter
