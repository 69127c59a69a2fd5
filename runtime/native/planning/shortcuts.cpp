// Each instruction is a pass over its block, which for a quick op costs more than the arithmetic. So some runs of
// instructions have one kernel, which gives the same bits.
#include "planning/expression.h"

namespace shunter {
namespace {

// A kernel whose name is a formula, such as "minimum(maximum(a,b),c)". Its inputs are a, b and c.
struct Shortcut {
  Index opcode;
  Sizes terms;  // in the order of the name: an opcode, or the complement of an input's number
};

const std::vector<Shortcut>& shortcuts() {
  static const std::vector<Shortcut>& all = *[] {
    auto* found = new std::vector<Shortcut>;  // never freed, since threads outlive static destructors
    for (Index opcode = 0; opcode < kKernelTables[0]->elementwise_count; ++opcode) {
      std::string_view rest = kernel_of(opcode).name;
      if (!rest.ends_with(')')) continue;
      Sizes& terms = found->emplace_back(Shortcut{opcode, {}}).terms;
      for (std::size_t end; !rest.empty(); rest.remove_prefix(end + 1)) {
        end = rest.find_first_of("(,)");
        if (end) terms.push_back(end == 1 ? ~Index{rest[0] - 'a'} : opcode_of(rest.substr(0, end)));
      }
    }
    return found;
  }();
  return all;
}

}  // namespace

void Expression::take_shortcuts() {
  bool has_changed = false;
  for (Index at = std::ssize(instructions_) - 1; at > 0; --at) has_changed |= narrow_at(at) || join_at(at);
  if (has_changed) drop_unread();
}

bool Expression::join_at(Index last) {
  const Index loads = std::ssize(inputs_);
  for (const auto& [opcode, terms] : shortcuts()) {
    if (terms[0] != instructions_[last].opcode) continue;
    Sizes inputs, pending{loads + last};  // the registers that the next terms stand for, the first at the back
    const auto matches = [&](Index term) {
      const Index value = pending.pop_back();
      if (term < 0) {
        while (inputs.size() <= ~term) inputs.push_back(-1);
        return inputs[~term] < 0 ? (inputs[~term] = value, true) : inputs[~term] == value;
      }
      if (value < loads || instructions_[value - loads].opcode != term) return false;
      const Sizes& read = instructions_[value - loads].inputs;
      for (Index i = read.size(); i-- > 0;) pending.push_back(read[i]);
      return true;
    };
    if (!std::ranges::all_of(terms, matches) || !kernel_of(opcode).by_dtype[dtypes_[inputs[-1]]]) continue;
    instructions_[last] = {opcode, inputs};
    return true;
  }
  return false;
}

// An op on float16 or uint8 widens its inputs, and then narrows its result unless that is a mask.
bool Expression::narrow_at(Index last) {
  const Index loads = std::ssize(inputs_);
  const auto is_a_cast = [&](Index value) {
    return value >= loads && instructions_[value - loads].opcode < kDTypeCount;
  };
  const bool gives_mask = !is_a_cast(loads + last);
  const Index value = gives_mask ? loads + last : instructions_[last].inputs[0];
  if (value < loads || is_a_cast(value) || gives_mask != (dtypes_[value] == kBool)) return false;
  Instruction op = instructions_[value - loads];
  if (op.inputs.size() != 2 || !std::ranges::all_of(op.inputs, is_a_cast)) return false;
  const Index wide = dtypes_[op.inputs[0]];
  for (Index& input : op.inputs) input = instructions_[input - loads].inputs[0];
  const Index narrow = dtypes_[op.inputs[0]];
  const bool is_usual = (narrow == kFloat16 && wide == kFloat32) || (narrow == kUint8 && wide == kInt32);
  if (!is_usual || dtypes_[op.inputs[1]] != narrow || (!gives_mask && dtypes_[loads + last] != narrow)) return false;
  if (!kernel_of(op.opcode).by_dtype[narrow]) return false;
  instructions_[last] = op;
  return true;
}

void Expression::drop_unread() {
  const Index loads = std::ssize(inputs_), count = std::ssize(instructions_);
  Sizes is_read = Sizes::filled(loads + count, false), numbers = Sizes::counting(loads + count);
  is_read[-1] = true;
  for (Index at = count; at-- > 0;) {
    for (Index input : instructions_[at].inputs) is_read[input] |= is_read[loads + at];
  }
  Index kept = 0;
  for (Index at = 0; at < count; ++at) {
    if (!is_read[loads + at]) continue;
    for (Index& input : instructions_[at].inputs) input = numbers[input];
    instructions_[kept] = instructions_[at];
    dtypes_[loads + kept] = dtypes_[loads + at];
    numbers[loads + at] = loads + kept++;
  }
  instructions_.resize(kept);
  dtypes_ = dtypes_.part(0, loads + kept);
}

}  // namespace shunter
