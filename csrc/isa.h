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

// The instruction sets that this processor runs, fastest first.
std::vector<Isa> supported_isas();

}  // namespace foveal
