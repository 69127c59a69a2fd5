#include "python/launcher.h"

#include "python/rules.h"

namespace shunter {

Launcher::Launcher(nb::object type, nb::object selector_variable, nb::object write_lock,
                   std::shared_ptr<HostPool> host_pool, Clock counter, Ticks between_reviews,
                   std::shared_ptr<Launches> planned)
    : tensor_type(std::move(type)),
      selector(std::move(selector_variable)),
      lock(std::move(write_lock)),
      pool(std::move(host_pool)),
      clock(counter),
      launches(std::move(planned)),
      rules(std::make_shared<Rules>()),
      busy_ticks_between_reviews_(between_reviews) {}

void Launcher::record(Launch& launch, Ticks start, Ticks ticks) {
  busy_ticks += ticks;
  launch.fastest = launch.calls++ == 0 ? ticks : std::min(launch.fastest, ticks);
  if (!profiling || !launch.row) return;
  launch.row->add(ticks, launch.flops, launch.bytes);
  launches->timeline.add(launch.row->id, start, ticks);
}

// Calls that Python has not seen are sampled by the time that they take, so what matters most is met first.
bool Launcher::is_due(const Launch& launch) const {
  if (launch.is_doubted) return true;
  if (launch.is_pythons) return launch.calls >= launch.review_calls && clock.now() >= launch.review_at;
  return busy_ticks - reviewed_at_busy_ticks >= busy_ticks_between_reviews_;
}

std::shared_ptr<Buffer> Launcher::pack(Storage& weights, Index offset, Target target, const PanelForm& form) {
  if (form.bytes() > most_packed_at_once || weights.is_owned) return nullptr;
  target.threads = 1;
  const Plan plan(kernel_table(target.name), plan_packing(target, form));
  if (pool->used_bytes() + 2 * (form.bytes() + plan.scratch_bytes()) > pool->limit()) return nullptr;
  const std::shared_ptr<Buffer> packed = pool->allocate(form.bytes(), false),
                                scratch = pool->allocate(plan.scratch_bytes());
  char* slots[] = {weights.host->data + offset, packed->data, nullptr};
  plan.run(slots, scratch->data, Stop());
  weights.keep_packed(form, offset, pool, packed);
  return packed;
}

nb::object Launcher::wrap(std::shared_ptr<Storage> storage, nb::object layout, Index offset, nb::object backend,
                          Ticks ticks, nb::handle type) const {
  nb::object tensor = nb::inst_alloc(type ? type : nb::handle(tensor_type));
  new (nb::inst_ptr<Handle>(tensor))
      Handle{nb::borrow(self), std::move(storage), std::move(layout), offset, std::move(backend), ticks};
  nb::inst_mark_ready(tensor);
  return tensor;
}

}  // namespace shunter
