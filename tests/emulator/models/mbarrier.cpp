// mbarriers. A load's bytes and an arrival from another block stay under way until a thread waits for them.
#include "machine.h"

namespace emulator {
namespace {

constexpr int MOST_COUNTED = (1 << 20) - 1;
// The state is kept aside. The barrier's own bytes hold this, which shows whether anything has overwritten them.
constexpr u64 BARRIER_MARK = 0x7ffd'7ffd'7ffd'7ffd;

Barrier& find_barrier(Block& block, u32 offset, const char* call) {
  const auto found = block.barriers.find(offset);
  if (found == block.barriers.end())
    fault("%s on barrier %#x of block %u, which is not initialised", call, offset, block.index);
  if (memcmp(shared_bytes(block, offset, 8, call), &BARRIER_MARK, 8))
    fault("%s on barrier %#x of block %u, which has been overwritten", call, offset, block.index);
  return found->second;
}

void end_phase_if_complete(Barrier& barrier) {
  if (barrier.missing_arrivals || barrier.missing_bytes) return;
  ++barrier.phase;
  barrier.missing_arrivals = barrier.arrivals;
  wake(barrier.waiting);
}

bool deliver_arrival(Barrier& barrier) {
  if (!barrier.remote_arrivals) return false;
  --barrier.remote_arrivals;
  arrive(barrier);
  return true;
}

bool deliver_load(Barrier& barrier) {
  if (barrier.loads.empty()) return false;
  barrier.loads.front()();
  barrier.loads.pop_front();
  return true;
}

}  // namespace

void arrive(Barrier& barrier) {
  if (!barrier.missing_arrivals) fault("one arrival too many at %s", describe(barrier).c_str());
  --barrier.missing_arrivals;
  end_phase_if_complete(barrier);
}

void barrier_init(u32 barrier, int arrivals) {
  Block& block = *self->block;
  const u32 offset = shared_offset(barrier);
  if (offset % 8) fault("misaligned barrier %#x", offset);
  if (arrivals < 1 || arrivals > MOST_COUNTED) fault("a barrier for %d arrivals", arrivals);
  memcpy(shared_bytes(block, offset, 8, "barrier_init"), &BARRIER_MARK, 8);
  if (!block.barriers.emplace(offset, Barrier{offset, arrivals, arrivals, self}).second)
    fault("barrier %#x is initialised twice", offset);
}

void publish_barriers() {
  for (auto& [offset, barrier] : self->block->barriers)
    if (barrier.unpublished_by == self) barrier.unpublished_by = nullptr;
}

Barrier& published_barrier(u32 rank, u32 offset, const char* call) {
  if (rank >= cluster.blocks.size()) fault("%s to rank %u, in a cluster of %zu", call, rank, cluster.blocks.size());
  Block& block = cluster.blocks[rank];
  if (!block.running) fault("%s signals block %u, which has exited", call, block.index);
  Barrier& barrier = find_barrier(block, offset, call);
  if (barrier.unpublished_by) fault("%s on barrier %#x of block %u before publish_barriers", call, offset, block.index);
  if (&block != self->block && !barrier.known_to_peers)
    fault("%s on barrier %#x of block %u with no sync_cluster since barrier_init", call, offset, block.index);
  return barrier;
}

void barrier_arrive(u32 address, u32 expected_bytes) {
  Barrier& barrier = find_barrier(*self->block, shared_offset(address), "barrier_arrive");
  barrier.missing_bytes += expected_bytes;
  if (barrier.missing_bytes > MOST_COUNTED) fault("too many bytes expected at %s", describe(barrier).c_str());
  arrive(barrier);
}

void barrier_arrive_in(u32 address, u32 rank) {
  if (rank == self->block->rank)
    barrier_arrive(address, 0);
  else
    ++published_barrier(rank, shared_offset(address), "barrier_arrive_in").remote_arrivals;
}

// The target is spoilt at once, and gets its bytes as late as a load would.
void store_in(u32 rank, u32 target, u32 offset, const u32* words, u32 address) {
  Barrier& barrier = published_barrier(rank, shared_offset(address), "store_in");
  offset += shared_offset(target);
  if (offset % CHUNK) fault("misaligned store_in: shared address %#x", offset);
  char* bytes = overwritten_shared_bytes(cluster.blocks[rank], offset, CHUNK, "store_in");
  memset(bytes, POISON, CHUNK);
  barrier.loads.push_back([bytes, &barrier, sent = std::string(reinterpret_cast<const char*>(words), CHUNK)] {
    memcpy(bytes, sent.data(), CHUNK);
    count_bytes(barrier, CHUNK);
  });
}

void barrier_wait(u32 address, u32 parity) {
  if (parity > 1) fault("barrier_wait for parity %u", parity);
  Barrier& barrier = find_barrier(*self->block, shared_offset(address), "barrier_wait");
  // As on the card, a thread that sleeps through two phases misses both.
  while (barrier.phase % 2 == parity) {
    barrier.waiting.push_back(self);
    self->waits_for = &barrier;
    suspend("barrier_wait");
    self->waits_for = nullptr;
  }
}

void count_bytes(Barrier& barrier, u32 bytes) {
  barrier.missing_bytes -= bytes;
  end_phase_if_complete(barrier);
}

bool deliver_awaited_signal() {
  for (Block& block : cluster.blocks)
    for (auto& [offset, barrier] : block.barriers)
      if (!barrier.waiting.empty() && (deliver_arrival(barrier) || deliver_load(barrier))) return true;
  return false;
}

void settle_barriers() {
  for (Block& block : cluster.blocks)
    for (auto& [offset, barrier] : block.barriers) {
      barrier.known_to_peers = true;
      while (deliver_arrival(barrier)) continue;
    }
}

void check_barriers_at_exit(const Block& block) {
  for (const auto& [offset, barrier] : block.barriers) {
    if (!barrier.loads.empty())
      fault("block %u exits with a TMA load under way to %s", block.index, describe(barrier).c_str());
    if (barrier.remote_arrivals)
      fault("block %u exits while a peer still signals %s", block.index, describe(barrier).c_str());
  }
}

std::string describe(const Barrier& barrier) {
  return text("barrier %#x (phase %llu lacks %d of %d arrivals and %lld bytes)", barrier.offset, barrier.phase,
              barrier.missing_arrivals, barrier.arrivals, barrier.missing_bytes);
}

}  // namespace emulator
