// Runs plans without Python, so that builds for sanitizers and other processors can join the conformance suite.
// It prints a line for each instruction set and an empty line; then it answers replay.py's requests until they end.
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "steps/plan.h"

namespace {

using shunter::Index;
using Block = std::unique_ptr<char, decltype(&std::free)>;

// Of exactly this size, so that ASan sees a step past either end. As a float or a double, the filling is NaN.
Block allocate(Index size) {
  void* data = nullptr;
  if (posix_memalign(&data, shunter::kScratchAlignment, size)) throw std::bad_alloc();
  std::memset(data, 0xff, size);
  return {static_cast<char*>(data), &std::free};
}

void receive(void* data, std::size_t size) {
  if (std::fread(data, 1, size, stdin) != size) throw std::runtime_error("the request is cut short");
}

Index receive_word() {
  Index word;
  receive(&word, sizeof word);
  return word;
}

void describe_sets() {
  for (const shunter::KernelTable* const* entry = shunter::kKernelTables; const auto* table = *entry; ++entry) {
    std::printf("%s %d %d %d %d %d", table->name, static_cast<int>(table->vector_bytes),
                static_cast<int>(table->tile_rows), static_cast<int>(table->tile_vectors),
                table->bytes.quads.multiply_tiles ? 4 : 2, static_cast<int>(table->bytes.quad_bias));
    std::puts("");
  }
  std::puts("");
}

// The request: the plan's length and words; the number of inputs, and of operands that are sent; each operand's size
// and offset, and its bytes if it is sent.
// The answer: the fault, its value, and the outputs' bytes.
void answer(const shunter::KernelTable& kernels) {
  std::vector<Index> words(receive_word());
  receive(words.data(), words.size() * sizeof(Index));
  const shunter::Plan plan(kernels, words);

  const Index inputs = receive_word(), sent = receive_word();
  std::vector<Block> blocks;
  std::vector<Index> sizes;
  std::vector<char*> slots(plan.operand_count() + 1);
  for (Index i = 0; i < plan.operand_count(); ++i) {
    sizes.push_back(receive_word());
    blocks.push_back(allocate(sizes[i]));
    slots[i] = blocks[i].get() + receive_word();
    if (i < sent) receive(blocks[i].get(), sizes[i]);
  }

  const shunter::Outcome outcome = plan.run(slots.data(), allocate(plan.scratch_bytes()).get(), shunter::Stop());
  const Index header[] = {outcome.fault, outcome.value};
  std::fwrite(header, sizeof header, 1, stdout);
  for (Index i = inputs; i < plan.operand_count(); ++i) std::fwrite(blocks[i].get(), 1, sizes[i], stdout);
}

}  // namespace

int main() {
  describe_sets();
  for (Index set; std::fflush(stdout) == 0 && std::fread(&set, sizeof set, 1, stdin) == 1;) {
    answer(*shunter::kKernelTables[set]);
  }
}
