#include "python/launches.h"

namespace shunter {
namespace {

constexpr std::size_t kKeyExtras = 2;

void make_key(auto& words, const Family* family, Reuse reuse) {
  words.push_back(reinterpret_cast<Index>(family));
  words.push_back(static_cast<Index>(reuse));
}

std::span<const Index> words_in(std::span<const Index> key) { return key.first(key.size() - kKeyExtras); }

Sizes shapes_in_profile(const Problem& problem) {
  Sizes shapes;
  for (const Strided& x : problem.inputs.empty() ? problem.outputs : problem.inputs) {
    shapes.push_back(x.rank());
    shapes.append(x.shape);
  }
  return shapes;
}

}  // namespace

std::shared_ptr<Launch> Launches::find(const std::shared_ptr<Family>& family, PlanWords& key, Reuse reuse,
                                       bool may_decline, bool may_recur) {
  make_key(key, family.get(), reuse);
  if (const auto found = pythons_.find(key); found != pythons_.end()) {
    if (found->second.launch->program) return found->second.launch;
    if (may_decline) return nullptr;
  }
  if (const auto found = may_recur ? ours_.find(key) : ours_.end(); found != ours_.end()) return found->second.launch;
  std::shared_ptr<Launch> launch = make(*family, Problem(words_in(key)), reuse, may_decline);
  if (!launch || !may_recur) return launch;
  if (ours_.size() >= kMostOfOurs) ours_.clear();
  ours_.emplace(std::vector<Index>(key.begin(), key.end()), Entry{family, launch});
  return launch;
}

std::shared_ptr<Launch> Launches::make(const Family& family, const Problem& problem, Reuse reuse, bool may_decline) {
  constexpr double kPlausible = 2.5;  // times the best estimate, for a variant that won at another size in the bucket
  const auto known = family.choices.find(Family::bucket(problem, reuse));
  const Family::Choice& choice = known == family.choices.end() ? family.otherwise : known->second;
  const auto& [target, name, profile_kind] = family.backends[choice.backend];
  const std::vector<Estimated> offered = variants(target, problem, family.may_pack ? reuse : Reuse::kFresh, kPlausible);
  auto chosen = std::ranges::find_if(offered, [&](const Estimated& each) { return each.variant == choice.variant; });
  if (chosen == offered.end()) chosen = std::ranges::min_element(offered, {}, &Estimated::seconds);
  const auto [variant, seconds] = *chosen;

  const auto is_large = [&](const Strided& x) { return x.size() >= family.python_from_elements; };
  const bool has_large = std::ranges::any_of(problem.inputs, is_large) || is_large(problem.result());
  if (may_decline && (has_large || seconds >= choice.python_from_seconds)) return nullptr;

  auto launch = std::make_shared<Launch>(name, problem.flops, problem.bytes, seconds * choice.correction);
  launch->program = std::make_shared<Program>(Plan(kernel_table(target.name), plan(target, problem, variant)), clock_,
                                              Program::is_worth_releasing_gil(seconds, variant.threads));
  if (variant.packs()) launch->packing = packed_form(target, problem, variant);
  ProfileRows::Row& row = rows.find(profile_kind, shapes_in_profile(problem));
  if (!row.reason) row.reason = choice.reason;
  launch->row = row.tally;
  launch->is_pythons = false;
  return launch;
}

void Launches::adopt(const std::shared_ptr<Family>& family, std::vector<Index> key, Reuse reuse,
                     std::shared_ptr<Launch> launch, Family::Choice choice) {
  family->choices[Family::bucket(Problem(key), reuse)] = std::move(choice);
  make_key(key, family.get(), reuse);
  if (pythons_.size() >= kMostOfPythons) clear();
  launch->is_doubted = false;
  Entry& entry = pythons_[key];
  if (entry.launch == launch) return;
  entry = {family, std::move(launch)};
  ++epoch;
}

nb::list Launches::times_of(const std::vector<Index>& words) const {
  std::vector<std::shared_ptr<Launch>> found;
  for (const auto& [key, entry] : ours_) {
    if (entry.launch->calls && std::ranges::equal(words_in(key), words)) found.push_back(entry.launch);
  }
  nb::list times;
  for (const auto& launch : found) {
    times.append(nb::make_tuple(launch->backend, launch->packing.has_value(), launch->fastest));
  }
  return times;
}

void Launches::doubt() {
  for (auto& [key, entry] : pythons_) entry.launch->is_doubted = true;
  ours_.clear();
  ++epoch;
  ++doubts;
}

void Launches::clear() {
  pythons_.clear();
  doubt();
}

}  // namespace shunter
