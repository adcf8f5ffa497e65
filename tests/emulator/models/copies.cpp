// cp.async. A copy poisons its target when it is issued, and lands only at the wait that covers its group,
// or when its barrier is waited for.
#include <algorithm>

#include "machine.h"

namespace emulator {
namespace {

void start_copy(u32 target, const void* source, int bytes) {
  if (uintptr_t(source) % bytes || target % bytes) fault("misaligned asynchronous copy of %d bytes", bytes);
  char* shared = shared_bytes(*self->block, shared_offset(target), bytes, "asynchronous copy");
  memset(shared, POISON, bytes);
  self->copies.push_back({shared, source, bytes, self->copy_groups});
}

}  // namespace

void copy_async(u32 target, const void* source, int bytes) {
  check_global(uintptr_t(source), bytes, "asynchronous copy");
  start_copy(target, source, bytes);
}

void zero_async(u32 target, int bytes) {
  alignas(CHUNK) static const char zeros[CHUNK] = {};
  start_copy(target, zeros, bytes);
}

void copy_start_async(u32 target, const void* source, int bytes) {
  if (bytes < 0 || bytes > int(CHUNK)) fault("an asynchronous copy of a vector reads %d bytes", bytes);
  if (uintptr_t(source) % CHUNK) fault("misaligned asynchronous copy of a vector");
  if (bytes) check_global(uintptr_t(source), bytes, "asynchronous copy");
  zero_async(target, CHUNK);
  if (bytes) self->copies.push_back({self->copies.back().target, source, bytes, self->copy_groups});
}

void barrier_arrive_after_copies(u32 address) {
  Barrier& barrier = published_barrier(self->block->rank, shared_offset(address), "barrier_arrive_after_copies");
  barrier.loads.push_back([&barrier, copies = std::move(self->copies)] {
    for (const AsyncCopy& copy : copies) memcpy(copy.target, copy.source, copy.bytes);
    arrive(barrier);
  });
  self->copies.clear();
}

void commit_copies() { ++self->copy_groups; }

void wait_for_copies(int pending) {
  auto& copies = self->copies;
  const auto may_wait = [&](const AsyncCopy& copy) { return copy.group + pending >= self->copy_groups; };
  const auto end = std::find_if(copies.begin(), copies.end(), may_wait);
  for (auto copy = copies.begin(); copy != end; ++copy) memcpy(copy->target, copy->source, copy->bytes);
  copies.erase(copies.begin(), end);
}

}  // namespace emulator
