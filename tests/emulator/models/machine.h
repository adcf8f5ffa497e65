// The state of the emulated GPU, which holds one cluster at a time, and what the models offer each other.
#pragma once

#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "emulator/interface.h"
#include "fiber.h"

namespace emulator {

constexpr int WARP = 32, WARPGROUP = 128;  // for NVIDIA's own instructions
constexpr int POISON = 0xff;
constexpr u32 CHUNK = 16;  // the bytes that a swizzle keeps together

struct Range {
  uintptr_t begin = 0, end = 0;

  bool holds(uintptr_t address, size_t bytes) const {
    return address >= begin && address <= end && bytes <= end - address;
  }
};

// The same fields as Grid in device.py.
struct Grid {
  const Kernel* kernel;
  const void* arguments;
  const Range* buffers;  // in order of address
  i64 buffer_count, argument_bytes, blocks, threads, shared_bytes, most_shared_bytes, most_milliseconds;
  i64 lanes;  // of a warp or a wave
};

struct Block;
struct Barrier;

struct AsyncCopy {
  char* target;
  const void* source;
  int bytes;
  size_t group;
};

struct Thread {
  Block* block;
  int index;
  char* stack = nullptr;
  Context context;
  bool exited = false;
  bool has_waited = false;             // for earlier kernels
  const char* waits_in = nullptr;      // the call that it is blocked in
  const Barrier* waits_for = nullptr;  // and the mbarrier, if there is one
  int exchanged = 0;                   // the value that it brings to a meeting of its warp, and then takes away
  int source_lane;                     // of a shuffle
  u32 proxy_fences = 0;
  std::vector<std::function<void()>> stores;  // TMA stores that have not read their source
  std::vector<AsyncCopy> copies;              // that have not landed
  size_t copy_groups = 0;
  bool wgmma_fenced = false;
  size_t products_issued = 0;
  std::vector<size_t> product_groups;  // products_issued at each commit that no wait has passed
};

// Where a fixed set of threads waits until all have come.
struct Meeting {
  int expected = 0;
  const char* call = nullptr;
  int tag = 0;
  std::vector<Thread*> waiting;
};

struct Barrier {
  u32 offset;
  int arrivals, missing_arrivals;
  const Thread* unpublished_by;
  bool known_to_peers = false;
  i64 missing_bytes = 0;
  u64 phase = 0;
  std::vector<Thread*> waiting;
  std::deque<std::function<void()>> loads;  // under way: each copies its box and counts its bytes
  int remote_arrivals = 0;                  // under way from other blocks
};

struct IssuedProduct {
  Product product;
  std::vector<u32> a, b;  // the operands as they were when it was issued
  void* accumulators[WARPGROUP];
};

struct Warpgroup {
  Meeting meeting;
  int registers = 0;
  size_t products_done = 0;
  std::vector<IssuedProduct> products;  // in flight
};

// The last ordinary write to a chunk of shared memory, and how many proxy fences its thread had passed.
struct SharedWrite {
  const Thread* thread = nullptr;
  u32 proxy_fences = 0;
};

struct Block {
  u32 index, rank;
  int running;
  char* dynamic_shared;
  std::vector<Thread> threads;
  Meeting meeting;
  std::vector<Meeting> warps;
  std::vector<Warpgroup> warpgroups;
  std::map<u32, Barrier> barriers;  // by offset in shared memory
  std::vector<SharedWrite> writes;  // by chunk
};

struct Cluster {
  std::vector<Block> blocks;
  Meeting meeting;
};

inline Grid grid;
inline Cluster cluster;
inline Thread* self;  // the running thread; null in the scheduler

// ---- faults.cpp

// Abandons the launch. The message gains the running thread and its source location.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char* format, ...);
[[noreturn]] void abandon_launch(const std::string& message);
__attribute__((format(printf, 1, 2))) std::string text(const char* format, ...);
// The running thread's calls in the kernel, as a line for each that build.py can turn into a source location.
std::string call_stack();
// Runs `work`, and returns the message of its fault, or null.
const char* catch_faults(void (*work)());

// ---- scheduler.cpp

// Blocks the running thread until another wakes it.
void suspend(const char* call);
void wake(std::vector<Thread*>& threads);
// Blocks the running thread until nothing else can happen, which is the latest that a wait may end.
void stall();

// ---- sync.cpp

// The last thread to come gets true at once, and must wake the others. `tag` must be the same in all.
bool gather(Meeting& meeting, const char* call, int tag = 0);
Meeting& own_warp();
Warpgroup& own_warpgroup();
// An exited thread counts as arrived at the cluster's barrier.
void leave_cluster();

// What every lane brought, in the last one to come, and null in the others once that one has woken them.
template <int Lanes, class Brought>
const Brought* meet_in_warp(const char* call, int tag, Brought own) {
  static std::map<const Meeting*, Brought[Lanes]> brought;
  Meeting& warp = own_warp();
  if (warp.expected != Lanes) fault("%s in a warp of %d threads", call, warp.expected);
  Brought* lanes = brought[&warp];
  lanes[self->index % Lanes] = own;
  if (!gather(warp, call, tag)) return nullptr;
  wake(warp.waiting);
  return lanes;
}

// ---- numbers.cpp

// An element as a tensor core takes it.
double value_of(Format format, u32 bits);
// Tensor cores add exact products in a wide format, and then cut the sum short where FADD would round it.
float truncated(double sum, Format format);

// ---- memory.cpp

void lay_out_memory();
void reset_shared_memory(Block& block);
void check_global(uintptr_t address, size_t bytes, const char* access);
// The offset that a shared address names in the running thread's block.
u32 shared_offset(u32 address);
// These bytes of a block's shared memory, which must lie in one array.
char* shared_bytes(Block& block, u32 offset, u32 bytes, const char* access);
// As shared_bytes, for TMA or a tensor core to read: their writers must have passed a proxy fence.
const char* fenced_shared_bytes(Block& block, u32 offset, u32 bytes, const char* access);
// As shared_bytes, for TMA to write, which ends the need for a fence.
char* overwritten_shared_bytes(Block& block, u32 offset, u32 bytes, const char* access);

// Where a swizzle that is `width` bytes wide puts a chunk: address bits 7 and up flip bits 4 and up.
inline u32 swizzled(u32 offset, u32 width) { return offset ^ (offset >> 3 & (width - CHUNK)); }

// ---- mbarrier.cpp

// The barrier at this offset in a block of the cluster, for TMA or another block to signal.
Barrier& published_barrier(u32 rank, u32 offset, const char* call);
void arrive(Barrier& barrier);
void count_bytes(Barrier& barrier, u32 bytes);
// Lands one load or arrival that a thread is waiting for; false if there is none.
bool deliver_awaited_signal();
// What a cluster sync does: peers learn of new barriers, and their arrivals land.
void settle_barriers();
void check_barriers_at_exit(const Block& block);
std::string describe(const Barrier& barrier);

}  // namespace emulator
