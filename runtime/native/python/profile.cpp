#include "python/profile.h"

#include <nanobind/stl/shared_ptr.h>

namespace shunter {

nb::list ProfileRows::list() const {
  // A copy, since making Python's objects may let another thread add a row.
  const std::vector<std::pair<Key, Row>> rows(rows_.begin(), rows_.end());
  nb::list listed;
  for (const auto& [key, row] : rows) {
    nb::list shapes;
    for (Index at = 1; at < key.size(); at += 1 + key[at]) shapes.append(to_python(key.part(at + 1, at + 1 + key[at])));
    listed.append(nb::make_tuple(row.kind, shapes, row.reason, row.tally));
  }
  return listed;
}

}  // namespace shunter
