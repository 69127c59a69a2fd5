// The Python face of the text code: shunter._text.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>

#include "csv.hpp"
#include "json.hpp"
#include "print.hpp"

namespace nb = nanobind;
using namespace shunter::text;

namespace {

// Below this, the work is shorter than the wait to get the GIL back.
constexpr size_t kReleaseFromBytes = 16384;

class Buffer {
 public:
  explicit Buffer(nb::handle object, int flags = PyBUF_SIMPLE) {
    if (PyObject_GetBuffer(object.ptr(), &view_, flags) != 0) throw nb::python_error();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(&view_); }
  std::span<std::byte> bytes() const { return {static_cast<std::byte*>(view_.buf), static_cast<size_t>(view_.len)}; }
  std::string_view text() const { return {static_cast<const char*>(view_.buf), static_cast<size_t>(view_.len)}; }

 private:
  Py_buffer view_;
};

template <class Function, class... Args>
auto without_gil(Function function, nb::handle input, const Args&... args) {
  const Buffer buffer(input);
  std::optional<nb::gil_scoped_release> released;
  if (buffer.text().size() >= kReleaseFromBytes) released.emplace();
  return function(buffer.text(), args...);
}

nb::bytes to_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

// Excerpts may be cut in the middle of a character, or be in a code page.
nb::object to_str(const std::string& text) {
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "replace"));
}

void translate_fault(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Fault& fault) {
    const nb::tuple args = nb::make_tuple(fault.problem, fault.place, to_str(fault.excerpt));
    PyErr_SetObject(static_cast<PyObject*>(type), args.ptr());
  }
}

}  // namespace

NB_MODULE(_text, m) {
  PyObject* fault = PyErr_NewException("shunter._text.Fault", nullptr, nullptr);
  m.attr("Fault") = nb::handle(fault);
  nb::register_exception_translator(translate_fault, fault);

  nb::class_<Row>(m, "Row")
      .def_ro("line", &Row::line)
      .def_ro("width", &Row::width)
      .def_ro("fields", &Row::fields)
      .def_ro("marked", &Row::marked)
      .def_ro("quoted", &Row::quoted)
      .def_prop_ro("text", [](const Row& row) { return to_str(row.text); })
      .def_ro("kinds", &Row::kinds)
      .def_prop_ro("cells", [](const Row& row) {
        nb::list cells;
        for (const std::string& cell : row.cells) cells.append(to_str(cell));
        return cells;
      });
  nb::class_<Layout>(m, "Layout").def(nb::init<char, char, bool, size_t, size_t, size_t, size_t, std::string>());
  nb::class_<Table>(m, "Table")
      .def_ro("rows", &Table::rows)
      .def_ro("kinds", &Table::kinds)
      .def_ro("comment_lines", &Table::comment_lines)
      .def_ro("empty_rows", &Table::empty_rows);

  m.def("json_members", [](nb::handle text, size_t limit, const nb::args& checked) {
    return without_gil(json_members, text, limit, nb::cast<std::vector<Span>>(checked));
  });
  m.def("json_measure", [](nb::handle text, size_t max_rank) { return without_gil(json_measure, text, max_rank); });
  m.def("json_fill", [](nb::handle text, nb::handle out, unsigned dtype, bool exact) {
    without_gil(json_fill, text, Target{Buffer(out, PyBUF_WRITABLE).bytes(), DType{dtype}, exact});
  });
  m.def("csv_head", [](nb::handle text, char delimiter, size_t first_line, size_t max_rows, size_t max_cells) {
    return without_gil(csv_head, text, delimiter, first_line, max_rows, max_cells);
  });
  m.def("csv_measure", [](nb::handle text, const Layout& layout) { return without_gil(csv_measure, text, layout); });
  m.def("csv_fill", [](nb::handle text, const Layout& layout, nb::handle out, unsigned dtype, bool exact) {
    without_gil(csv_fill, text, layout, Target{Buffer(out, PyBUF_WRITABLE).bytes(), DType{dtype}, exact});
  });
  m.def("print_json", [](nb::handle elements, unsigned dtype, size_t first, const std::vector<size_t>& shape) {
    return to_bytes(without_gil(print_json, elements, DType{dtype}, first, shape));
  });
  m.def("print_csv", [](nb::handle elements, unsigned dtype, size_t first, size_t columns, char delimiter) {
    return to_bytes(without_gil(print_csv, elements, DType{dtype}, first, columns, delimiter));
  });
}
