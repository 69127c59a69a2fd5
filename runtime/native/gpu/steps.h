// The launches of one call, as shunter._backends.gpu.plan makes them. Each number in them is a register's.
#pragma once

#include <algorithm>
#include <bit>

#include "gpu/session.h"

namespace shunter {

// Where a slot begins. Without a buffer it is a number, and `offset` has its bits.
struct DeviceRegion {
  DeviceBuffer* buffer;
  Index offset;
};

struct DeviceStep {
  using Register = std::int32_t;
  // An operand's lowest, first and one past its highest byte in a slot.
  struct Place {
    Index slot;
    Register low, first, high;
    int itemsize;
  };

  Index kernel;  // among those that it is issued with
  Register groups, microseconds;
  std::vector<Place> places;
  std::vector<Register> words, more_words;  // those after the operands' starts

  void issue(Session& session, const Index* registers, const DeviceKernel* kernels, const DeviceRegion* slots) const {
    constexpr int kOutput = kBuffers - 1, kFirstStride = 8, kNumberFlags = 29;  // see shaders/common/map.kernel
    Dispatch dispatch;
    dispatch.kernel = kernels[kernel];
    dispatch.groups = registers[groups];
    if (!dispatch.groups) return;
    const auto fill = [&](const std::vector<Register>& numbers, std::int32_t* next, std::int32_t* end) {
      for (Register number : numbers) *next++ = static_cast<std::int32_t>(registers[number]);
      std::fill(next, end, 0);
    };
    fill(words, dispatch.words + kBuffers, dispatch.words + kWords);
    if (dispatch.is_fused()) fill(more_words, dispatch.words + kWords + kMoreBuffers, std::end(dispatch.words));

    for (int at = 0; at < dispatch.window_count(); ++at) {
      // Every binding has to be valid, so one that is not needed is the output's.
      const bool is_given = at < std::ssize(places), is_number = is_given && !slots[places[at].slot].buffer;
      if (is_number) {
        const Index bits = slots[places[at].slot].offset;
        dispatch.words[kFirstStride + 4 * at] = static_cast<std::int32_t>(bits);
        dispatch.words[kFirstStride + 4 * at + 1] = static_cast<std::int32_t>(bits >> 32);
        dispatch.words[kNumberFlags] |= 1 << at;
      }
      const Place& place = places[is_given && !is_number ? at : kOutput];
      const auto [buffer, offset] = slots[place.slot];
      // A window is aligned, and ends on 16 bytes for vector loads.
      const Index start = (offset + registers[place.low]) & -kWindowAlignment;
      dispatch.windows[at] = {buffer, buffer->start + start, (offset + registers[place.high] - start + 15) & -16};
      const Index first = (offset + registers[place.first] - start) >> std::countr_zero(unsigned(place.itemsize));
      dispatch.words[at < kBuffers ? at : kWords + at - kBuffers] = static_cast<std::int32_t>(first);
    }
    session.launch(dispatch, registers[microseconds]);
  }
};

}  // namespace shunter
