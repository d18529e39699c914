#include "ops.h"

#include "call_ops.h"
#include "host_ops.h"
#include "nccl_ops.h"

namespace hvdtape {
namespace {

constexpr Op kOps[] = {
    {.name = "HvdtapeBegin", .run = begin_wait, .is_pure = true},
    {.name = "HvdtapeMark", .run = mark_inputs_ready, .is_pure = true},
    {.name = "HvdtapeCompare", .run = compare_headers, .is_pure = true},
    {.name = "HvdtapeAgree", .run = agree},
    {.name = "HvdtapeExpect", .run = expect_headers},
    {.name = "HvdtapeEnter", .run = agree_in_program, .runs_in_xla = true},
    {.name = "HvdtapeFactor", .run = read_join_factor, .runs_in_xla = true},
    {.name = "HvdtapeEnd", .run = end_call},
    {.name = "HvdtapeLeave", .run = count_call, .runs_in_xla = true},
    {.name = "HvdtapeCalls", .run = read_calls},
    {.name = "HvdtapeUpdate", .run = count_update, .runs_in_xla = true},
    {.name = "HvdtapeDue", .run = is_check_due},
    {.name = "HvdtapeCheck", .run = note_check, .runs_in_xla = true},
    {.name = "HvdtapeRaise", .run = raise_failed_check},
    {.name = "HvdtapeAllreduce", .run = reduce_tensors, .runs_in_xla = true},
    {.name = "HvdtapeSend", .run = start_reduction, .runs_in_xla = true},
    {.name = "HvdtapeReceive", .run = await_reduction, .runs_in_xla = true},
    {.name = "HvdtapeReduce", .run = reduce_parts, .runs_in_xla = true},
    {.name = "HvdtapeSendparts", .run = start_parts, .runs_in_xla = true},
    {.name = "HvdtapeReceiveparts", .run = await_parts, .runs_in_xla = true},
    {.name = "HvdtapeShare", .run = share_parts, .runs_in_xla = true},
    {.name = "HvdtapeAllgather", .run = gather_values, .runs_in_xla = true},
    {.name = "HvdtapeAlltoall", .run = swap_values, .runs_in_xla = true},
    {.name = "HvdtapeScatter", .run = make_cargo},
    {.name = "HvdtapeGather", .run = unload_cargo},
    // A rank that is alone on its host waits for nobody in these, so they may run in any order.
    {.name = "HvdtapeEncode", .run = make_cargo, .is_pure = true},
    {.name = "HvdtapeDecode", .run = unload_cargo, .is_pure = true},
    {.name = "HvdtapeSum", .run = sum_shard, .is_pure = true},
    {.name = "HvdtapeSettle", .run = settle_transfers},
    {.name = "HvdtapeStart", .run = start_transfers, .runs_in_xla = true, .is_on_device = true},
    {.name = "HvdtapeDone", .run = await_transfers, .runs_in_xla = true, .is_on_device = true},
    {.name = "HvdtapeRecall", .run = recall_phase, .is_pure = true, .is_on_device = true},
    {.name = "HvdtapeNote", .run = note_phase, .is_on_device = true},
};

}  // namespace

std::span<const Op, kOpCount> all_ops() { return kOps; }

}  // namespace hvdtape
