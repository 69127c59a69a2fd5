#include "python/running.h"

#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>
#include <unistd.h>

#include "python/handle.h"

namespace shunter {
namespace {

PyObject* stop_token_variable;  // never freed
unsigned long main_thread;

// Python before 3.14 ends a daemon thread that asks for the GIL during shutdown, by an unwinding that would abort
// the process in nanobind's frames. Such a thread waits here for the exit instead, as 3.14's do.
struct ExitGuard {
  ~ExitGuard() {
    while (is_armed) pause();
  }
  bool is_armed = true;
};

[[gnu::noinline]] void take_gil_back(PyThreadState* state) {
  ExitGuard guard;
  PyEval_RestoreThread(state);
  guard.is_armed = false;
}

nb::object current_token() {
  PyObject* token = nullptr;
  if (PyContextVar_Get(stop_token_variable, nullptr, &token) != 0) throw nb::python_error();
  return nb::steal(token);
}

const std::atomic<bool>* flag_of(const nb::object& token, bool is_trial) {
  return is_trial ? &activity.interrupts_trial : token ? &nb::cast<StopToken&>(token).is_set : nullptr;
}

nb::tuple run_program(const Program& program, const std::vector<std::pair<HostBuffer, Index>>& regions,
                      const HostBuffer& scratch, bool is_trial) {
  if (std::ssize(regions) != program.plan.operand_count()) throw std::invalid_argument("wrong number of operands");
  std::vector<char*> slots;
  for (const auto& [host, offset] : regions) slots.push_back(host.buffer->data + offset);
  slots.push_back(nullptr);
  Outcome outcome;
  Ticks start, end;
  {
    const Running running(program.releases_gil, is_trial);
    const Stop never;
    start = program.clock.now();
    outcome = program.plan.run(slots.data(), scratch.buffer->data, program.is_stoppable ? running.stop() : never);
    end = program.clock.now();
  }
  raise_if_interrupted(outcome);
  return nb::make_tuple(int{outcome.fault}, outcome.value, end > start ? end - start : 1);
}

}  // namespace

Activity activity;

[[gnu::noinline]] nb::object call_python(nb::handle function, std::initializer_list<PyObject*> arguments) {
  ExitGuard guard;
  PyObject* result = PyObject_Vectorcall(function.ptr(), arguments.begin(), arguments.size(), nullptr);
  guard.is_armed = false;
  if (!result) throw nb::python_error();
  return nb::steal(result);
}

Running::Running(bool releases_gil, bool is_trial)
    : token_(releases_gil ? current_token() : nb::object()),
      stop_(flag_of(token_, is_trial),
            releases_gil && PyThread_get_thread_ident() == main_thread ? check_signals : nullptr, this),
      state_(releases_gil ? PyEval_SaveThread() : nullptr) {}

Running::~Running() {
  if (state_) take_gil_back(state_);
}

bool Running::check_signals(void* context) {
  Running& self = *static_cast<Running*>(context);
  take_gil_back(self.state_);
  const bool has_raised = PyErr_CheckSignals() != 0;
  self.state_ = PyEval_SaveThread();
  return has_raised;
}

void bind_running(nb::module_& m) {
  main_thread = nb::cast<unsigned long>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  pthread_atfork(nullptr, nullptr, [] { main_thread = PyThread_get_thread_ident(); });
  stop_token_variable = PyContextVar_New("shunter_stop_token", nullptr);
  m.attr("STOP_TOKEN") = nb::handle(stop_token_variable);
  nb::class_<StopToken>(m, "StopToken")
      .def(nb::init<>())
      .def("set", [](StopToken& self) { self.is_set = true; })
      .def_prop_ro("is_set", [](const StopToken& self) { return self.is_set.load(); });
  nb::class_<Program>(m, "Program")
      .def("__init__",
           [](Program* self, std::string_view set, const std::vector<Index>& words, Clock clock, double seconds,
              Index threads) {
             new (self)
                 Program{Plan(kernel_table(set), words), clock, Program::is_worth_releasing_gil(seconds, threads)};
           })
      .def_prop_ro("scratch_bytes", [](const Program& self) { return self.plan.scratch_bytes(); })
      .def_rw("is_stoppable", &Program::is_stoppable)
      .def("run", run_program);
  nb::class_<Activity>(m, "Activity")
      .def_ro("started", &Activity::started)
      .def_rw("running", &Activity::running)
      .def("begin", &Activity::begin)
      .def("end", &Activity::end)
      .def("begin_trial", [](Activity& self) { self.interrupts_trial = false; });
  m.attr("activity") = nb::cast(&activity, nb::rv_policy::reference);
}

}  // namespace shunter
