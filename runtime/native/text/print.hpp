// Numbers to text that reads back to the same bits.
#pragma once

#include "numbers.hpp"

namespace shunter::text {

// Each prints a run of a row-major array's elements that starts at flat index `first`, with the
// punctuation around them, so that the runs of a whole array join into one document.
std::string print_json(std::string_view elements, DType dtype, size_t first,
                       const std::vector<size_t>& shape);
std::string print_csv(std::string_view elements, DType dtype, size_t first, size_t columns, char delimiter);

}  // namespace shunter::text
