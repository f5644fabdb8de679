// Shares the cores fairly among the threads that run ops, such as the engines of several models.
#pragma once

namespace foveal {

// A recursive lock for the whole process, whichever pool an op runs on. It is held for one op.
//
// Callers that compete get equal time, in turns of many ops: a switch wakes a thread and empties
// the caches. A plain mutex would go back to its last holder nearly every time.
struct Turn {
  Turn();
  ~Turn();
  Turn(const Turn&) = delete;
};

}  // namespace foveal
