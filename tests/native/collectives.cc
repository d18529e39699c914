// Runs the collectives with a thread for each rank, for the sanitizers to watch. The ranks share
// one mapping, because the thread sanitizer would not connect two.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <numeric>
#include <ranges>
#include <source_location>
#include <thread>
#include <utility>

#include "exchanges.h"
#include "ledger.h"
#include "reductions.h"
#include "shards.h"

namespace {

using namespace hvdtape;
using namespace std::chrono_literals;
using std::size_t;
using Bytes = std::vector<std::byte>;
using Floats = std::vector<float>;

void require(bool holds, std::source_location where = std::source_location::current()) {
  if (holds) return;
  std::fprintf(stderr, "Line %u does not hold.\n", where.line());
  std::abort();
}

template <class Work>
void in_threads(size_t count, Work work) {
  std::vector<std::jthread> threads;
  threads.reserve(count);
  for (size_t index = 0; index < count; ++index) threads.emplace_back(work, index);
}

std::vector<std::unique_ptr<Group>> make_host(size_t size, Group::Seconds silence_limit = 0s) {
  const auto segment = std::make_shared<Segment>(Segment::create_file(), size);
  std::vector<std::int64_t> members(size);
  std::iota(members.begin(), members.end(), 0);
  std::vector<std::unique_ptr<Group>> groups;
  groups.reserve(size);
  for (size_t rank = 0; rank < size; ++rank) {
    groups.push_back(std::make_unique<Group>(segment, rank, members, silence_limit));
  }
  return groups;
}

template <class Work>
void on_ranks(size_t size, Work work) {
  const auto groups = make_host(size, 60s);
  in_threads(size, [&](size_t rank) { work(*groups[rank]); });
}

// Small whole numbers, which every format but int8 holds and sums exactly.
Floats values_of(size_t rank, size_t length) {
  Floats values(length);
  for (size_t i = 0; i < length; ++i) values[i] = static_cast<float>((i * (rank + 3)) % 17);
  return values;
}

void require_sum(const Floats& found, size_t ranks, Format format) {
  Floats total(found.size());
  for (size_t rank = 0; rank < ranks; ++rank) {
    std::ranges::transform(total, values_of(rank, total.size()), total.begin(), std::plus());
  }
  const float allowed = format == Format::kInt8 ? 0.3F * static_cast<float>(ranks) : 0;
  for (size_t i = 0; i < total.size(); ++i) require(std::abs(found[i] - total[i]) <= allowed);
}

Operand in_place(Floats& values) {
  const auto bytes = std::as_writable_bytes(std::span(values));
  return {.input = bytes.data(), .result = bytes.data(), .bytes = bytes.size()};
}

Arithmetic sum_in(Format format, size_t rank) {
  return {.format = format,
          .operation = Operation::kSum,
          .factor = 1,
          .divisor = 1,
          .seed = static_cast<std::uint32_t>(rank)};
}

constexpr Format kFormats[] = {Format::kFloat32, Format::kFp16, Format::kBf16, Format::kInt8};

Allocate into(Bytes& result) {
  return [&result](size_t bytes) {
    result.resize(bytes);
    return result.data();
  };
}

Bytes message(size_t from, size_t to) { return {from * (to + 1) * 40'001, std::byte(from + to)}; }

// One after another with no barrier between, as in a job.
void test_one_host(Group& group) {
  for (const Format format : kFormats) {
    std::vector<Floats> tensors;
    for (const size_t length : {1, 0, 255, 257, 150'001}) {
      tensors.push_back(values_of(group.rank(), length));
    }
    std::vector<Operand> operands(tensors.size());
    std::ranges::transform(tensors, operands.begin(), in_place);
    allreduce(group, sum_in(format, group.rank()), operands);
    Bytes gathered;
    allgather(group, message(group.rank(), 0), into(gathered));
    Bytes own, expected, all;
    std::vector<size_t> lengths;
    const auto append = [](Bytes& whole, const Bytes& part) {
      whole.insert(whole.end(), part.begin(), part.end());
      return part.size();
    };
    for (size_t peer = 0; peer < group.size(); ++peer) {
      lengths.push_back(append(own, message(group.rank(), peer)));
      append(expected, message(peer, group.rank()));
      append(all, message(peer, 0));
    }
    Bytes swapped;
    alltoall(group, own, lengths, into(swapped));
    std::vector<size_t> ranks(group.size());
    const size_t rank = group.rank();
    allgather_short(group, std::as_bytes(std::span(&rank, 1)),
                    reinterpret_cast<std::byte*>(ranks.data()));
    require(std::ranges::equal(ranks, std::views::iota(size_t{0}, group.size())));
    require(gathered == all && swapped == expected);
    for (const Floats& tensor : tensors) require_sum(tensor, group.size(), format);
  }
}

// Rank 0 owns nothing, and each other a stretch that is longer than the one before.
void test_owners(Group& group) {
  const auto start_of = [](size_t rank) { return rank < 2 ? 0 : rank * rank * 20'001; };
  for (const Format format : kFormats) {
    Floats values = values_of(group.rank(), start_of(group.size()));
    const Operand whole = in_place(values);
    Ownership pieces(group.size());
    for (size_t rank = 1; rank < group.size(); ++rank) {
      const size_t first = start_of(rank) * sizeof(float);
      const size_t rest = (start_of(rank + 1) * sizeof(float)) - first - 12;
      pieces[rank] = {
          {.input = whole.input + first, .result = whole.result + first, .bytes = 12},
          {.input = whole.input + first + 12, .result = whole.result + first + 12, .bytes = rest}};
    }
    reduce_to_owners(group, sum_in(format, group.rank()), pieces);
    for (Operand& piece : pieces[group.rank()]) piece.result = nullptr;
    share_from_owners(group, pieces);
    require_sum(values, group.size(), format);
  }
}

// Ranks 0 to 2 share a host, and rank 3 has its own. Copies stand for the engine.
void test_two_hosts(Format format) {
  constexpr size_t kRanks = 4;
  const auto groups = make_host(3);
  const std::vector<std::int64_t> shared{0, 1, 2, 0}, alone(kRanks);
  const auto group_of = [&](size_t rank) { return rank < 3 ? groups[rank].get() : nullptr; };
  std::vector<std::vector<Floats>> tensors(kRanks);
  std::vector<Blocks> blocks;
  for (size_t rank = 0; rank < kRanks; ++rank) {
    for (const size_t length : {3, 100'001, 0, 255})
      tensors[rank].push_back(values_of(rank, length));
    std::vector<Operand> operands(tensors[rank].size());
    std::ranges::transform(tensors[rank], operands.begin(), in_place);
    blocks.emplace_back(operands, sizeof(float));
  }
  const auto shards = cut_evenly(rows_of(blocks[0], 0, blocks[0].count()), kRanks);
  const auto rows_for = [&](size_t rank) {
    return cargoes_of(shards, rank < 3 ? shared : alone, group_of(rank));
  };
  std::vector<Bytes> cargoes(kRanks);
  in_threads(kRanks, [&](size_t rank) {
    cargoes[rank].resize(encoded_bytes(rows_for(rank)[rank % 3], format));
    scatter(group_of(rank), sum_in(format, rank), rows_for(rank), blocks[rank],
            cargoes[rank].data());
  });
  std::vector<size_t> taken(kRanks);
  for (size_t owner = 0; owner < kRanks; ++owner) {
    const size_t bytes = encoded_bytes(shards[owner], format);
    const auto take = [&](size_t rank) {
      return &cargoes[rank][std::exchange(taken[rank], taken[rank] + bytes)];
    };
    std::byte* const places[] = {take(owner % 3), take(3)};
    const std::byte* const parts[] = {places[0], places[1]};
    sum_parts(sum_in(format, owner), shards[owner], parts, format, places[0]);
    std::copy_n(places[0], bytes, places[1]);
  }
  in_threads(kRanks, [&](size_t rank) {
    gather(group_of(rank), format, rows_for(rank), cargoes[rank].data(), blocks[rank]);
  });
  for (const Floats& tensor : tensors[0]) require_sum(tensor, kRanks, format);
  require(std::cmp_equal(std::ranges::count(tensors, tensors[0]), kRanks));
}

void require_error(Group& group, size_t length, const char* text) {
  try {
    Floats values(length);
    allreduce(group, sum_in(Format::kFloat32, 0), {in_place(values)});
  } catch (const Error& error) {
    require(std::string(error.what()).find(text) != std::string::npos);
    return;
  }
  require(false);
}

void test_faults() {
  on_ranks(2, [](Group& group) {
    require_error(group, 1000 * (group.rank() + 1), "different parts of a collective");
    require_error(group, 1000, "different parts of a collective");
  });
  on_ranks(2, [](Group& group) {
    if (group.rank() == 0) require_error(group, 10, "Rank 1 has left");
    std::this_thread::sleep_for(20ms);
    group.leave(Error(Code::kUnknown, ""));
  });
  const auto groups = make_host(2);
  in_threads(2, [&](size_t index) {
    if (index == 0) require_error(*groups[0], 10, "from the watchdog");
    std::this_thread::sleep_for(20ms);
    groups[0]->leave(Error(Code::kUnknown, "from the watchdog"));
  });
}

void test_ledger() {
  Ledger ledger;
  ledger.set_recording(true);
  in_threads(4, [&ledger](size_t /*index*/) {
    for (int call = 0; call < 100; ++call) {
      const std::int64_t ticket = ledger.begin_wait(7, true);
      require(ledger.totals().waiting_in == 7);
      const Header header = ledger.header({});
      ledger.keep_headers({&header, 1});
      ledger.end_wait(ticket);
      ledger.end_wait(ticket);
      ledger.count(1, 1, 2);
    }
  });
  const Ledger::Totals totals = ledger.totals();
  require(totals.calls_begun == 400 && totals.bytes_sent == 800 && totals.waiting_in == -1);
  std::vector<Ledger::Span> spans(300);
  require(ledger.take_spans(spans) == 300);
  require(ledger.take_spans(spans) == 100);
}

}  // namespace

int main() {
  for (const size_t size : {2, 3, 5}) on_ranks(size, test_one_host);
  for (const size_t size : {2, 3, 5}) on_ranks(size, test_owners);
  for (const Format format : kFormats) test_two_hosts(format);
  test_faults();
  test_ledger();
  std::puts("all hold");
}
