"""Checks the topology, and that the ranks give the one-process result. The argument has the name
of each rank's host, which is a letter."""

import socket
import sys

import hvdtape as hvd
from tests.support.models import (
    assert_close,
    assert_same_weights,
    batches,
    compiled,
    mlp,
    regression,
)

hvd.init(timeout=300)
rank, hosts = hvd.rank(), sys.argv[1]
size, local = len(hosts), hosts.count("a")
assert (hvd.size(), hvd.local_size(), hvd.cross_size()) == (size, local, size // local)
assert (hvd.cross_rank(), hvd.local_rank()) == divmod(rank, local)
assert socket.gethostname() == hosts[rank]

data = regression(9 * size + 1)
reference = compiled(mlp())
expected = reference.fit(batches(*data, size=4 * size), epochs=2, verbose=0, shuffle=False)
for shards in (False, True):
    model = hvd.distribute(compiled(mlp(rank)), shard_optimizer_state=shards)
    found = model.fit(batches(*hvd.shard(data), size=4), epochs=2, verbose=0, shuffle=False)
    assert_same_weights(model, reference, 1e-5)
    assert_close(found.history["loss"], expected.history["loss"], 1e-5)
print(f"rank {rank} on {socket.gethostname()} has the one-process result")
