"""Checks the topology of -H a:2,b:2, and that four ranks give the one-process result."""

import socket

import hvdtape as hvd
from tests.models import assert_same_weights, batches, compiled, mlp, regression

hvd.init(timeout=120)
rank = hvd.rank()
assert (hvd.size(), hvd.local_size(), hvd.cross_size()) == (4, 2, 2)
assert (hvd.local_rank(), hvd.cross_rank()) == (rank % 2, rank // 2)
assert socket.gethostname() == "aabb"[rank]

data = regression(37)
model, reference = hvd.distribute(compiled(mlp(rank))), compiled(mlp())
model.fit(batches(*hvd.shard(data), size=4), epochs=2, verbose=0, shuffle=False)
reference.fit(batches(*data, size=16), epochs=2, verbose=0, shuffle=False)
assert_same_weights(model, reference)
print(f"rank {rank} on {socket.gethostname()} has the one-process result")
