// The native half of an engine: its memory, its planned calls and its profile.
#pragma once

#include "python/handle.h"
#include "python/launches.h"

namespace shunter {

class Rules;

class Launcher {
 public:
  Launcher(nb::object type, nb::object selector_variable, nb::object write_lock, std::shared_ptr<HostPool> host_pool,
           Clock counter, Ticks between_reviews, std::shared_ptr<Launches> planned);

  void record(Launch& launch, Ticks start, Ticks ticks);
  // Whether an eager call should go through Python this time, where the tuner learns of it.
  bool is_due(const Launch& launch) const;
  // Makes a form that is small enough to go unnoticed, if there is room. Else null, and shunter._execution.packer does.
  std::shared_ptr<Buffer> pack(Storage& weights, Index offset, Target target, const PanelForm& form);
  nb::object wrap(std::shared_ptr<Storage> storage, nb::object layout, Index offset, nb::object backend = nb::none(),
                  Ticks ticks = 0, nb::handle type = {}) const;

  nb::handle self;  // the Python object, which owns this
  const nb::object tensor_type, selector, lock;
  const std::shared_ptr<HostPool> pool;
  const Clock clock;
  const std::shared_ptr<Launches> launches;
  const std::shared_ptr<Rules> rules;
  bool profiling = true;
  bool times_every_op = false;            // on a GPU, where otherwise only some are timed
  Index most_packed_at_once = 256 << 10;  // bytes, on a caller's thread
  Ticks busy_ticks = 0;
  Ticks reviewed_at_busy_ticks = 0;  // when Python last decided an eager call

 private:
  const Ticks busy_ticks_between_reviews_;
};

// Holds the lock under which storages' sets of copies change.
class Locked {
 public:
  explicit Locked(const Launcher& launcher) : lock_(launcher.lock) { call_python(lock_.attr("acquire")); }
  Locked(const Locked&) = delete;
  ~Locked() {
    const nb::error_scope pending;  // an interrupt's
    lock_.attr("release")();
  }

 private:
  const nb::handle lock_;
};

}  // namespace shunter
