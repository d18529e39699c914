// Reductions among the ranks of one host. One rank works out each block's result, and all decode
// its row, so all get the same bits.
#pragma once

#include "terms.h"

namespace hvdtape {

void allreduce(Group& group, const Arithmetic& arithmetic, std::vector<Operand> operands);

// An allreduce's first half. All pieces need an input, and this rank's own a result.
void reduce_to_owners(Group& group, const Arithmetic& arithmetic, const Ownership& pieces);

// Its second half, which keeps every bit. This rank's own pieces need an input, and may have a
// result. All others need one.
void share_from_owners(Group& group, const Ownership& pieces);

}  // namespace hvdtape
