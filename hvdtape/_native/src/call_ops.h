// The ops that keep a call's books, and that compare its header. None reads a step's tensors.
#pragma once

#include "frame.h"

namespace hvdtape {

// Python's part in a call that a graph makes: it logs the call, or finds out why the ranks
// disagree. Returns the length of the error that it has written, or zero if the call goes on.
using Review = std::size_t (*)(std::int64_t ledger, std::int64_t call, bool ranks_disagree,
                               char* error, std::size_t capacity);
void set_review(Review review);

// Around a header that Horovod carries. The results of the first are a ticket and this rank's
// header, and the second takes that ticket. The third takes all headers, and says if they disagree.
void begin_wait(Frame& frame);
void mark_inputs_ready(Frame& frame);
void compare_headers(Frame& frame);

// Exchanges and compares the headers of a call, or of all calls in a program. Result: the ticket.
void agree(Frame& frame);
// The same for Python, with the op's settings. Returns the ticket.
std::int64_t agree_now(const std::int64_t* settings);
// Takes the place of that before a program whose calls each need a header of their own.
void expect_headers(Frame& frame);
// Begins each call in a program. It exchanges headers only after `expect_headers`.
void agree_in_program(Frame& frame);
// Result: the ledger's join factor.
void read_join_factor(Frame& frame);

// Inputs: a ticket or zero, and the bytes that the call has sent.
void end_call(Frame& frame);
// Ends a call in a program, whose cost is in its settings.
void count_call(Frame& frame);
// Result: how many calls have ended.
void read_calls(Frame& frame);

// For the check for drift. The second's result says whether that is due.
void count_update(Frame& frame);
void is_check_due(Frame& frame);

// Input: a float that is zero unless a check has failed. The message follows the settings. A
// program must not fail halfway, so the second op raises the error afterwards.
void note_check(Frame& frame);
void raise_failed_check(Frame& frame);

}  // namespace hvdtape
