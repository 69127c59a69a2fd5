// The path of an eager call. A rule is an op's sequence for operands of certain dtypes and ranks, whatever their
// sizes. Python makes it once; from then on a call is one lookup and one launch. Anything unusual is left to Python.
#pragma once

#include "python/device_sequence.h"

namespace shunter {

class Rules {
 public:
  struct Key {
    PyObject *op, *selector, *options;
    std::uint64_t size_options;  // a bit for each option whose integers are sizes, and so no part of the key
    Sizes tags = {};             // the operands' dtypes and ranks, and the structure of those options
    std::size_t hash = 0;
    bool operator==(const Key& other) const;
  };
  // On a GPU, a sequence serves the sizes of one bucket, until Python is due to look at its choice again.
  struct OnDevice {
    std::shared_ptr<DeviceSequence> sequence;
    nb::object choice;  // of backend and variant
    Sizes residences;   // where the operands have to be; empty if the choice does not depend on that
    Sizes number_dtypes, constants;
    Ticks review_at;
    std::uint64_t doubts;
  };
  struct Rule {
    std::shared_ptr<Sequence> sequence;  // null if there can be none
    Sizes number_dtypes;                 // by the operand's position
    // A composite op's sequence is a graph's plan. Its further sources are numbers, and Python reviews it as a whole.
    Sizes constants;
    Ticks review_at;
    std::array<nb::object, 3> keeps_key_alive;
    std::vector<OnDevice> on_devices = {};  // the latest first
  };

  Rule* find(const Key& key);
  void add(const Key& key, Rule rule);
  void clear() { table_.clear(); }

 private:
  static constexpr std::size_t kMostRules = 1024;
  struct KeyHash {
    std::size_t operator()(const Key& key) const { return key.hash; }
  };
  std::unordered_map<Key, Rule, KeyHash> table_;
};

void bind_rules(nb::module_& m, nb::class_<Launcher>& launcher);

}  // namespace shunter
