#include "shards.h"

#include "signature.h"

namespace hvdtape {
namespace {

using std::size_t;

// Converts between whole rows, which the kernels need, and rows that lack their padding. In every
// format, the values come first and any scale last.
class ShortRows {
 public:
  explicit ShortRows(Format format) : row_bytes_(kernels_for(format, Operation::kSum).row_bytes) {}

  [[nodiscard]] size_t bytes(const Row& row) const { return value_bytes(row) + scale_bytes(); }

  // Valid until the next use.
  const std::byte* read(const Row& row, const std::byte* from) {
    prefetch_to_read(from, bytes(row));
    if (row.values == kBlock) return from;
    std::byte* const scale = whole_.bytes + row_bytes_ - scale_bytes();
    std::fill(std::copy_n(from, value_bytes(row), whole_.bytes), scale, std::byte{});
    std::copy_n(from + value_bytes(row), scale_bytes(), scale);
    return whole_.bytes;
  }

  // `encode` writes a whole row. This returns the end of the short one.
  template <class Encode>
  std::byte* write(const Row& row, std::byte* to, Encode encode) {
    encode(row.values == kBlock ? to : whole_.bytes);
    if (row.values != kBlock) {
      std::copy_n(whole_.bytes + row_bytes_ - scale_bytes(), scale_bytes(),
                  std::copy_n(whole_.bytes, value_bytes(row), to));
    }
    return to + bytes(row);
  }

 private:
  [[nodiscard]] size_t scale_bytes() const { return row_bytes_ % kBlock; }
  [[nodiscard]] size_t value_bytes(const Row& row) const {
    return row_bytes_ / kBlock * row.values;
  }

  Block whole_{};
  size_t row_bytes_;
};

size_t most_rows(const std::vector<Rows>& cargoes) {
  return std::ranges::max_element(cargoes, {}, &Rows::size)->size();
}

// Those of `count` rows from `first` that exist.
std::span<const Row> window(const Rows& rows, size_t first, size_t count) {
  const auto rest = std::span(rows).subspan(std::min(first, rows.size()));
  return rest.first(std::min(count, rest.size()));
}

}  // namespace

Rows rows_of(Blocks& blocks, size_t first, size_t end) {
  Rows rows;
  rows.reserve(end - first);
  for (size_t block = first; block < end; ++block) {
    rows.push_back({.block = block, .values = blocks.values_in(block)});
  }
  return rows;
}

size_t encoded_bytes(std::span<const Row> rows, Format format) {
  const ShortRows encoded(format);
  size_t bytes = 0;
  for (const Row& row : rows) bytes += encoded.bytes(row);
  return bytes;
}

std::vector<Rows> cut_evenly(const Rows& rows, size_t runs) {
  size_t total = 0;
  for (const Row& row : rows) total += row.values;
  std::vector<Rows> found(runs);
  size_t before = 0;
  for (const Row& row : rows) {
    found[before / divided_up(total, runs)].push_back(row);
    before += row.values;
  }
  return found;
}

std::vector<Rows> cargoes_of(const std::vector<Rows>& shards,
                             std::span<const std::int64_t> couriers, const Group* host) {
  std::vector<Rows> cargoes(host != nullptr ? host->size() : 1);
  for (size_t owner = 0; owner < shards.size(); ++owner) {
    Rows& cargo = cargoes.at(couriers[owner]);
    cargo.insert(cargo.end(), shards[owner].begin(), shards[owner].end());
  }
  return cargoes;
}

// Within the host the terms travel exactly, so a value is still rounded only twice.
void scatter(Group* host, const Arithmetic& arithmetic, const std::vector<Rows>& cargoes,
             Blocks& blocks, std::byte* cargo) {
  ShortRows encoded(arithmetic.format);
  if (host == nullptr) {
    Terms terms(arithmetic, arithmetic.format, blocks);
    for (const Row& row : cargoes.front()) {
      cargo = encoded.write(row, cargo, [&](std::byte* to) { terms.encode(row.block, to); });
    }
    return;
  }
  const Kernels kernels = kernels_for(arithmetic.format, arithmetic.operation);
  Terms terms(arithmetic, exact(arithmetic.format), blocks);
  Rounds rounds(*host, signature(Collective::kScatter, arithmetic.format, blocks.count()));
  const size_t block_bytes = kBlock * kernels.value_bytes;
  const size_t count = rounds.slot_bytes() / block_bytes;
  for (size_t first = 0; first < most_rows(cargoes); first += count) {
    for (size_t peer = 0; peer < host->size(); ++peer) {
      std::byte* to = rounds.outbox() + (peer * rounds.slot_bytes());
      for (const Row& row : window(cargoes[peer], first, peer == host->rank() ? 0 : count)) {
        terms.encode(row.block, to);
        to += block_bytes;
      }
    }
    rounds.post();
    rounds.await();
    size_t offset = host->rank() * rounds.slot_bytes();
    for (const Row& row : window(cargoes[host->rank()], first, count)) {
      const void* total = terms.total(row.block, *host, rounds, offset);
      const std::uint32_t noise = noise_of_row(arithmetic.seed, row.block);
      cargo = encoded.write(row, cargo, [&](std::byte* to) { kernels.encode(total, noise, to); });
      offset += block_bytes;
    }
  }
}

void sum_parts(const Arithmetic& arithmetic, const Rows& shard,
               std::span<const std::byte* const> parts, Format format, std::byte* result) {
  const Kernels kernels = kernels_for(arithmetic.format, arithmetic.operation);
  const Kernels of_result = kernels_for(format, arithmetic.operation);
  ShortRows terms(arithmetic.format);
  ShortRows sums(format);
  Block total;
  size_t offset = 0;
  for (const Row& row : shard) {
    kernels.decode(terms.read(row, parts.front() + offset), total.bytes);
    for (const std::byte* part : parts.subspan(1)) {
      kernels.combine(terms.read(row, part + offset), total.bytes);
    }
    offset += terms.bytes(row);
    result = sums.write(row, result, [&](std::byte* to) {
      encode_result(arithmetic, of_result, total.bytes, row.block, to);
    });
  }
}

void gather(Group* host, Format format, const std::vector<Rows>& cargoes, const std::byte* cargo,
            Blocks& blocks) {
  const Kernels kernels = kernels_for(format, Operation::kSum);
  ShortRows encoded(format);
  const auto unload = [&](std::span<const Row> rows, const std::byte* from) {
    for (const Row& row : rows) {
      blocks.write(row.block, kernels, encoded.read(row, from));
      from += encoded.bytes(row);
    }
  };
  if (host == nullptr) {
    unload(cargoes.front(), cargo);
    return;
  }
  Rounds rounds(*host, signature(Collective::kGather, format, blocks.count()));
  const size_t count = rounds.slot_bytes() * host->size() / kernels.row_bytes;
  for (size_t first = 0; first < most_rows(cargoes); first += count) {
    const size_t bytes = encoded_bytes(window(cargoes[host->rank()], first, count), format);
    std::copy_n(cargo, bytes, rounds.outbox());
    cargo += bytes;
    rounds.post();
    rounds.await();
    for (size_t rank = 0; rank < host->size(); ++rank) {
      unload(window(cargoes[rank], first, count), rounds.inbox(rank));
    }
  }
}

}  // namespace hvdtape
