"""One fit over rows that several processes hold. Start it once for each process:

python examples/many_hosts.py 127.0.0.1:9876 2 0 &
python examples/many_hosts.py 127.0.0.1:9876 2 1
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxgd

parser = argparse.ArgumentParser()
parser.add_argument("coordinator", help="host:port of process 0")
parser.add_argument("processes", type=int)
parser.add_argument("index", type=int)
options = parser.parse_args()

jax.distributed.initialize(
    coordinator_address=options.coordinator,
    coordinator_bind_address=options.coordinator,
    num_processes=options.processes,
    process_id=options.index,
    cluster_detection_method="deactivate",
)

# Each process makes, or would load, only its own rows.
random = np.random.default_rng(options.index)
t = random.uniform(0, 5, 100_000)
y = 3 * np.exp(-1.3 * t) + random.normal(0, 0.1, t.size)
t, y = jaxgd.shard_rows(t, y)


def decay(t, height, rate):
    return height * jnp.exp(-rate * t)


fit = jaxgd.fit(decay, t, y, {"height": 1, "rate": 1})
if options.index == 0:
    print(fit)
