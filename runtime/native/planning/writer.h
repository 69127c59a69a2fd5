// Writes a plan as the flat list of integers that steps/ reads. That list is also what exported code carries.
#pragma once

#include <utility>

#include "machine/host_pool.h"
#include "planning/problem.h"
#include "planning/target.h"
#include "steps/step.h"

namespace shunter {

// Fields that are written before the step that they belong to.
class Fields {
 public:
  template <class... Items>
  Fields& add(const Items&... items) {
    (write(items), ...);
    return *this;
  }
  PlanWords& words() { return words_; }

 private:
  void write(Index word) { words_.push_back(word); }
  void write(const Fields& fields) { words_.append(fields.words_); }
  void write(const Strided& x) { add(x.slot, x.offset, x.dtype, x.strides); }
  // A list has its length in front. What is optional is a list of none or one.
  void write(const Sizes& list) {
    write(list.size());
    words_.append(list);
  }
  template <class Item>
  void write(const std::optional<Item>& item) {
    write(item.has_value());
    if (item) write(*item);
  }

  PlanWords words_;
};

class PlanWriter {
 public:
  // One more slot after the operands holds all temporaries.
  PlanWriter(const Target& machine, Index thread_count, Index operand_count) : target(machine), threads(thread_count) {
    steps_.add(operand_count, 0);
  }

  Strided temporary(DType dtype, const Sizes& shape) {
    constexpr Index kAlignment = 256, kMostBytes = Index{1} << 60;
    Index& used = steps_.words()[1];
    if (shape.product() > (kMostBytes - used) / kItemSize[dtype]) throw OverLimit("needs more scratch than can exist");
    const Strided x = Strided{steps_.words()[0], used, dtype}.densely(shape);
    used += round_up(x.size() * x.item(), kAlignment);
    return x;
  }

  // For a lesser step of a plan, which should not wake the pool for a few elements.
  Index threads_for(Index elements) const { return elements >= 4096 ? threads : 1; }

  template <class... Items>
  void add(StepKind kind, Index step_threads, const Items&... fields) {
    steps_.add(static_cast<Index>(kind), step_threads, fields...);
  }

  PlanWords finish() { return steps_.words(); }

  const Target& target;
  const Index threads;

 private:
  Fields steps_;
};

}  // namespace shunter
