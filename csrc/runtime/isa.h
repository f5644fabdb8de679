// Run-time choice of the instruction set.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace foveal {

struct Isa {
  std::string name;
  Kernels kernels;
  bool (*enable)() = nullptr;  // Asks the system for leave to use it, if that is needed.
};

// The instruction sets that this processor runs. The first is the default.
std::vector<Isa> supported_isas();

// How a core reads memory fastest, as measured on Skylake, Zen 4 and Zen 2 in that order.
enum class Reading { kStreamsPrefetched, kOneStream, kStreams };
Reading best_reading();

}  // namespace foveal
