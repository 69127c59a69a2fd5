// The native half of a tensor. Everything here is used under the GIL.
#pragma once

#include <nanobind/nanobind.h>

#include <list>
#include <memory>
#include <optional>

#include "machine/clock.h"
#include "machine/host_pool.h"
#include "planning/planner.h"

namespace shunter {

namespace nb = nanobind;

// Python's reference to a buffer. Each counts as a holder, so a write can tell whether anyone would see it.
struct HostBuffer {
  std::shared_ptr<Buffer> buffer;
  bool writable;
};

struct PackedForm {
  PackedForm(PanelForm form_key, Index operand_offset, std::shared_ptr<HostPool> pool, std::shared_ptr<Buffer> buffer)
      : key(form_key), offset(operand_offset), contents(std::move(pool), std::move(buffer)) {}

  PanelForm key;
  Index offset;
  Evictable contents;
};

struct Storage;
struct WeakStorage {
  std::weak_ptr<Storage> target;
};

// The bytes that views share. shunter._memory decides what happens to them.
struct Storage : std::enable_shared_from_this<Storage> {
  Storage() = default;
  Storage(const Storage&) = delete;

  Index size = 0;
  std::shared_ptr<Buffer> host;             // null while the host's copy is stale or being written
  nb::object copies = nb::none();           // the current copies on other devices, if there are any
  nb::object credit = nb::none();           // for each device, the seconds lost so far by not being there
  nb::object derived = nb::none();          // what is kept of the values computed from it; see _execution/derived.py
  std::optional<Evictable> evictable_host;  // if it is such a value
  std::list<PackedForm> packed;
  std::uint64_t version = 0;
  Index uses = 0;  // as weights, at this version
  bool shared = false, writable = true;
  // A pipeline's own weights are held once. Either `only_form` takes the place of `host`, or they are never packed.
  bool is_owned = false, never_packs = false;
  std::optional<std::pair<PanelForm, std::shared_ptr<Buffer>>> only_form;

  WeakStorage weak_reference() { return {weak_from_this()}; }
  bool is_on_host() const { return host || only_form; }
  // Whether its bytes can be changed where they are. A snapshot or a running op would keep the buffer that it holds.
  bool can_overwrite() const {
    return host && writable && copies.is_none() && credit.is_none() && (shared || host.use_count() == 1);
  }
  bool may_overlap(const Storage& other) const { return &other == this || (shared && other.shared); }
  Reuse reuse() const {
    if (shared || never_packs || uses < 0) return Reuse::kFresh;
    return is_owned ? Reuse::kOwned : uses > 0 ? Reuse::kReused : Reuse::kFresh;
  }

  void start_new_version() {
    ++version;
    uses = 0;
    packed.clear();
  }

  std::shared_ptr<Buffer> find_packed(const PanelForm& key, Index offset) const {
    if (only_form && offset == 0 && only_form->first == key) return only_form->second;
    for (const PackedForm& form : packed) {
      if (form.offset == offset && form.key == key) return form.contents.buffer;
    }
    return nullptr;
  }

  // Overlapping views of one storage could each be packed, so the forms' total size is bounded.
  void keep_packed(const PanelForm& key, Index offset, std::shared_ptr<HostPool> pool, std::shared_ptr<Buffer> buffer) {
    Index total = buffer->size;
    const Index most = 2 * std::max(size, buffer->size);
    packed.remove_if(
        [&](const PackedForm& form) { return !form.contents.buffer || (total += form.contents.buffer->size) > most; });
    packed.emplace_front(key, offset, std::move(pool), std::move(buffer));
  }
};

// Storage over an object with the buffer protocol, and the offset of its first element.
std::pair<std::shared_ptr<Storage>, Index> borrow(nb::handle array);

class Launcher;
// A tensor over a NumPy array's own memory; None if kernels cannot read that, or if ops would widen its dtype
// and that is not to be kept.
nb::object share(const Launcher& launcher, nb::handle array, bool keeps_dtype = false);

struct Handle {
  nb::object engine;  // a Launcher
  std::shared_ptr<Storage> storage;
  nb::object layout;  // a Layout
  Index offset;
  nb::object backend;
  Ticks ticks;                     // of the kernel that computed it
  nb::object device = nb::none();  // the id of one that the user put it on
};

}  // namespace shunter
