"""`ShardedEmbedding`: a table whose rows are divided between the ranks.

A rank's rows are one Keras variable, which Keras's optimizers update as any other. A lookup fetches
rows from their owners, and its backward pass sends the gradients to them. So a table's gradient
needs no reduction of its own.
"""
