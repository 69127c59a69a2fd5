// The calls that are planned and ready. Python decides some, one by one. The others are planned here when they are
// first met, with the variant that Python chose for calls of about their size, or else with the best guess.
#pragma once

#include "planning/planner.h"
#include "python/profile.h"
#include "python/running.h"

namespace shunter {

// One planned call, and the times that it has taken.
struct Launch {
  nb::object backend;  // its name
  double flops, bytes;
  double seconds = 0;                          // that it is expected to take
  std::shared_ptr<Program> program = nullptr;  // null unless the kernel is native
  std::optional<PanelForm> packing = {};       // the form that it reads the weights in
  std::shared_ptr<Tally> row = nullptr;        // of the profile
  bool is_pythons = true;                      // whether Python made it
  bool is_doubted = false;                     // whether there are measurements that Python has not weighed yet
  std::uint64_t calls = 0;                     // since the last review
  Ticks fastest = 0;                           // likewise
  std::uint64_t review_calls = 0;              // Python looks again when both of these are reached
  Ticks review_at = 0;
};

// The calls of one op or group on certain dtypes, under one selector, whatever their sizes.
struct Family {
  struct Backend {
    Target target;
    nb::object name, profile_kind;
  };
  // For a bucket of sizes.
  struct Choice {
    Index backend = 0;
    std::optional<Variant> variant = {};  // none for the best guess
    double correction = 1;                // of the estimate
    double python_from_seconds = 0;       // an eager call that should take longer is left to Python
    nb::object reason = {};
  };

  std::vector<Backend> backends;  // the widest first
  bool may_pack;
  Index python_from_elements;  // an eager call with an operand this large is left to Python
  Choice otherwise;
  std::unordered_map<std::uint64_t, Choice> choices = {};

  const Target& target_of(const Launch& launch) const {
    return std::ranges::find_if(backends, [&](const Backend& each) { return each.name.is(launch.backend); })->target;
  }
  static std::uint64_t bucket(const Problem& problem, Reuse reuse) {
    return bucket_of(problem) << 2 | static_cast<int>(reuse);
  }
};

class Launches {
 public:
  Launches(Clock clock, std::size_t most_rows) : rows(most_rows), clock_(clock) {}

  // `words` are a Problem's, and are made into its key. Null if `may_decline`, and Python should decide this call.
  // A new launch is remembered only if it `may_recur`.
  std::shared_ptr<Launch> find(const std::shared_ptr<Family>& family, PlanWords& words, Reuse reuse, bool may_decline,
                               bool may_recur);
  // Python's decision for this very call, and for others in its bucket. A launch without a program sends it to Python.
  void adopt(const std::shared_ptr<Family>& family, std::vector<Index> words, Reuse reuse,
             std::shared_ptr<Launch> launch, Family::Choice choice);
  // For each launch of this call that has run and that Python did not make: its backend, if it packs, its best time.
  nb::list times_of(const std::vector<Index>& words) const;
  // Has Python look at its launches again, and drops the others.
  void doubt();
  void clear();

  std::uint64_t epoch = 0;   // changes whenever a launch that was handed out may have been replaced
  std::uint64_t doubts = 0;  // how often Python has been asked to look again
  ProfileRows rows;
  Timeline timeline;

 private:
  static constexpr std::size_t kMostOfPythons = 4096, kMostOfOurs = 1024;

  struct Entry {
    std::shared_ptr<Family> family;  // whose address is in the key
    std::shared_ptr<Launch> launch;
  };

  std::shared_ptr<Launch> make(const Family& family, const Problem& problem, Reuse reuse, bool may_decline);

  Clock clock_;
  std::unordered_map<std::vector<Index>, Entry, WordsHash, WordsEqual> pythons_, ours_;
};

}  // namespace shunter
