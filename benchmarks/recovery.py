"""Times how long an elastic job takes from a `kill -9` to its next step, on this host."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))
from tests.recovery.cluster import HOSTS, Cluster

KILLS, times = 5, []
with (
    tempfile.TemporaryDirectory() as folder,
    Cluster(Path(folder), HOSTS, "fit", cooldown=True) as cluster,
):
    killed = 0.0
    for number in range(KILLS):
        cluster.wait_for_steps(3, since=killed)
        killed = time.time()
        cluster.workers()[HOSTS[number % 3]].kill()
        cluster.set_hosts([host for host in HOSTS if host != HOSTS[number % 3]])
        times.append(cluster.wait_for_steps(2, since=killed)[0]["time"] - killed)
        cluster.set_hosts(HOSTS)
    cluster.finish()
print(f"Seconds, retracing included: median {statistics.median(times):.1f}, most {max(times):.1f}")
print(f"  => target <= 15: {'met' if max(times) <= 15 else 'MISSED'}")
