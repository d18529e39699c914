#include "exchanges.h"

#include <algorithm>
#include <cstring>

#include "signature.h"

namespace hvdtape {
namespace {

using std::size_t;

struct Announcement {
  size_t length;
  size_t longest;
};

// A box is cut into a lane for each of `parts`, and this rank reads lane `own_lane` of every box.
void exchange(Group& group, Collective collective,
              const std::vector<std::span<const std::byte>>& parts, size_t own_lane,
              const Allocate& allocate) {
  Rounds rounds(group, signature(collective));
  const size_t lane_bytes = rounds.slot_bytes() * group.size() / parts.size();
  size_t longest = 0;
  for (const auto& part : parts) longest = std::max(longest, part.size());
  for (size_t lane = 0; lane < parts.size(); ++lane) {
    const Announcement own{.length = parts[lane].size(), .longest = longest};
    std::memcpy(rounds.outbox() + (lane * lane_bytes), &own, sizeof own);
  }
  rounds.post();
  rounds.await();
  std::vector<size_t> starts(1);
  for (size_t rank = 0; rank < group.size(); ++rank) {
    Announcement found{};
    std::memcpy(&found, rounds.inbox(rank) + (own_lane * lane_bytes), sizeof found);
    starts.push_back(starts.back() + found.length);
    longest = std::max(longest, found.longest);
  }
  std::byte* result = allocate(starts.back());
  for (size_t done = 0; done < longest; done += lane_bytes) {
    for (size_t lane = 0; lane < parts.size(); ++lane) {
      if (const size_t length = parts[lane].size(); done < length) {
        std::memcpy(rounds.outbox() + (lane * lane_bytes), &parts[lane][done],
                    std::min(lane_bytes, length - done));
      }
    }
    rounds.post();
    rounds.await();
    for (size_t rank = 0; rank < group.size(); ++rank) {
      if (const size_t length = starts[rank + 1] - starts[rank]; done < length) {
        std::memcpy(result + starts[rank] + done, rounds.inbox(rank) + (own_lane * lane_bytes),
                    std::min(lane_bytes, length - done));
      }
    }
  }
}

}  // namespace

void allgather_short(Group& group, std::span<const std::byte> own, std::byte* result) {
  Rounds rounds(group, signature(Collective::kShortAllgather, {}, own.size()));
  std::ranges::copy(own, rounds.outbox());
  rounds.post();
  rounds.await();
  for (size_t rank = 0; rank < group.size(); ++rank) {
    result = std::copy_n(rounds.inbox(rank), own.size(), result);
  }
}

void allgather(Group& group, std::span<const std::byte> own, const Allocate& allocate) {
  exchange(group, Collective::kAllgather, {own}, 0, allocate);
}

std::vector<std::span<const std::byte>> parts_of(std::span<const std::byte> whole,
                                                 std::span<const size_t> lengths, size_t ranks) {
  std::vector<std::span<const std::byte>> parts;
  for (const size_t length : lengths) {
    if (length > whole.size()) break;
    parts.push_back(whole.first(length));
    whole = whole.subspan(length);
  }
  if (parts.size() != ranks) {
    throw Error(Code::kInvalidArgument, "The parts of an alltoall do not fit its tensor.");
  }
  return parts;
}

void alltoall(Group& group, std::span<const std::byte> own, std::span<const size_t> lengths,
              const Allocate& allocate) {
  exchange(group, Collective::kAlltoall, parts_of(own, lengths, group.size()), group.rank(),
           allocate);
}

}  // namespace hvdtape
