// Run-time choice of the instruction set.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace foveal {

struct Isa {
  std::string name;
  const Kernels* kernels;
};

// The instruction sets that this processor runs. The first is the default.
std::vector<Isa> supported_isas();

// Whether a core reads memory fastest as one stream, as AMD's do. Intel's need several.
bool prefers_one_stream();

}  // namespace foveal
