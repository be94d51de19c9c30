"""Where the work runs: one device, rows sharded over many, or a batch split among them."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxgd.errors import InputError, InputTypeError
from jaxgd.problem.arrays import Array, to_array

# Where results live: None for JAX's default device, else one device or a whole mesh.
Home = Sharding | None

SMALL_BYTES = 4096  # a CPU copies this much on every call faster than it can be placed once
HUGE_BYTES = 2**25  # from here on, malloc maps fresh memory for each array
ALIGNMENT = 64  # bytes


def home_of(arrays: Iterable[Any], device: Any = None) -> Home:
    """The mesh of any sharded array, else the named device, else the one that holds the data."""
    placed = [a.sharding for a in arrays if _is_concrete(a) and a.committed]
    meshes = {s.mesh for s in placed if isinstance(s, NamedSharding) and s.num_devices > 1}
    if len(meshes) > 1:
        raise InputError("The data are sharded over different meshes. Use one mesh for all.")
    if meshes:
        if device is not None:
            raise InputError("The data are sharded over a mesh, so leave out device=.")
        return NamedSharding(meshes.pop(), PartitionSpec())
    if device is not None:
        return _alone(_named_device(device))
    return _alone(*placed[0].device_set) if placed else None


def _alone(device: Any) -> Sharding:
    return NamedSharding(Mesh(np.array([device]), ("alone",)), PartitionSpec())


def _named_device(device: Any) -> Any:
    if isinstance(device, str):
        try:
            return jax.local_devices(backend=device)[0]
        except RuntimeError:
            raise InputError(f"JAX has no {device!r} device here, only {jax.devices()}.") from None
    if not isinstance(device, jax.Device):
        raise InputTypeError(
            f"device must be 'cpu', 'gpu' or one of jax.devices(), not {device!r}."
        )
    return device


def _is_concrete(value: Any) -> bool:
    return isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)


def devices_of(home: Home) -> list[Any]:
    if home is not None:
        return sorted(home.device_set, key=lambda device: device.id)
    default = jax.config.jax_default_device
    return [jax.local_devices()[0] if default is None else _named_device(default)]


def on_cpu(home: Home) -> bool:
    return devices_of(home)[0].platform == "cpu"


def is_mesh(home: Home) -> bool:
    return home is not None and home.num_devices > 1


def mesh_of(home: Home) -> Any:
    return home.mesh if isinstance(home, NamedSharding) and is_mesh(home) else None


def splits_only_rows(home: Home, arrays: Iterable[Any], rows: int) -> bool:
    """Whether each device of `home` holds an equal part of the rows, and all of everything else."""
    if (mesh := mesh_of(home)) is None:
        return True
    if len(mesh.axis_names) > 1 or rows % mesh.size:
        return False

    def is_by_rows(array: Array) -> bool:
        part = tuple(n // mesh.size if n == rows else n for n in array.shape)
        return array.sharding.shard_shape(array.shape) in (part, array.shape)

    return all(map(is_by_rows, filter(_is_concrete, arrays)))


def is_one_cpu(home: Home) -> bool:
    return on_cpu(home) and not is_mesh(home)


def is_sharded(array: Any) -> bool:
    return _is_concrete(array) and array.sharding.num_devices > 1


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def describe(home: Home) -> str:
    """Such as "cpu:0", "gpu:1" or "8 x gpu"."""
    first, *others = devices_of(home)
    return f"{len(others) + 1} x {first.platform}" if others else f"{first.platform}:{first.id}"


def place(tree: Any, home: Home) -> Any:
    """Move arrays to their device once, ahead of all the calls that read them."""
    small = SMALL_BYTES if home is None and on_cpu(home) else 0

    def move(array: Any) -> Any:
        if _is_concrete(array):
            stays = home is None or array.sharding.device_set == home.device_set
            return array if stays else jax.device_put(array, home)
        if not isinstance(array, np.ndarray) or array.nbytes <= small:
            return array
        is_huge = array.nbytes >= HUGE_BYTES and is_one_cpu(home)
        return jax.device_put(_aligned_copy(array) if is_huge else array, home)

    return jax.tree.map(move, tree)


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    """One that the CPU device adopts as it is. NumPy's large pages fill far faster than XLA's."""
    room = np.empty(array.nbytes + ALIGNMENT, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, room.data, -room.ctypes.data % ALIGNMENT)
    copy[...] = array
    return copy


def to_host(tree: Any) -> Any:
    """The arrays as NumPy's, with one wait for all. On a CPU this beats `jax.device_get`."""
    leaves, treedef = jax.tree.flatten(tree)
    for leaf in () if jax.default_backend() == "cpu" else filter(_is_concrete, leaves):
        leaf.copy_to_host_async()
    return jax.tree.unflatten(treedef, map(np.asarray, leaves))


def numpy_unless_on(home: Home, array: Array) -> Array:
    """`array` as NumPy's, unless it is already on the one device that is `home`."""
    is_there = _is_concrete(array) and [*array.devices()] == devices_of(home) and not is_mesh(home)
    return array if is_there else np.asarray(array)


def with_automatic_axes(array: Array) -> Array:
    """The same shards on a mesh whose axes XLA manages, so that any cost can be traced on it."""
    sharding = array.sharding if _is_concrete(array) else None
    if not isinstance(sharding, NamedSharding) or AxisType.Explicit not in sharding.mesh.axis_types:
        return array
    automatic = NamedSharding(Mesh(sharding.mesh.devices, sharding.mesh.axis_names), sharding.spec)
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, automatic, shards)


def largest_across_processes(home: Home, values: Sequence[float]) -> Sequence[float]:
    """Lets processes that share a run take the same decision from their own clocks and keys."""
    if home is None or home.is_fully_addressable:
        return values
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(np.array(values, float)).max(axis=0).tolist()


def batch_home(home: Home) -> Home:
    """Where a batch of independent jobs runs: on all devices, unless the data has a home."""
    devices = jax.local_devices()
    if home is not None or len(devices) == 1 or jax.config.jax_default_device is not None:
        return home
    return NamedSharding(Mesh(np.array(devices), ("batch",)), PartitionSpec())


def batch_parts(home: Home) -> int:
    """Into how many equal parts `split_batch` cuts a batch."""
    is_batch = isinstance(home, NamedSharding) and home.mesh.axis_names == ("batch",)
    return len(devices_of(home)) if is_batch else 1


def split_batch(function: Callable[[Any, Any], Any], home: Home) -> Callable[[Any, Any], Any]:
    """`function(shared, batch)` with each device taking its part of the batch's leading axis."""
    if batch_parts(home) == 1:
        return function
    assert isinstance(home, NamedSharding)
    whole, part = PartitionSpec(), PartitionSpec("batch")
    return jax.shard_map(
        function, mesh=home.mesh, in_specs=(whole, part), out_specs=part, check_vma=False
    )


def shard_rows(*arrays: Any, devices: Sequence[Any] | None = None) -> Any:
    """Spread this process's rows over its devices, as its part of arrays that span all processes.

    Call it in every process, each with its own rows, and pass the results to `minimize`, `fit` or
    `regress`. Every device must get the same number of rows. Several arrays give a tuple.
    """
    mesh = Mesh(np.array(jax.devices() if devices is None else devices), ("rows",))
    sharding = NamedSharding(mesh, PartitionSpec("rows"))
    local = [np.asarray(to_array(array, f"array {i}")) for i, array in enumerate(arrays)]
    lengths = sorted({len(array) if array.ndim else 0 for array in local}) or [0]
    count = len(sharding.addressable_devices)
    # Every process learns of a fault in any, so that none is left waiting.
    most, least, uneven = largest_across_processes(
        sharding, [lengths[-1] / count, -lengths[0] / count, lengths[0] % count]
    )
    if most != -least or uneven or not most:
        raise InputError(
            f"Every device needs the same number of rows of every array. This process has "
            f"{' and '.join(map(str, lengths))} rows for {count} devices; over all processes there "
            f"are {-least:g} to {most:g} a device. Drop the odd rows, or pad with rows of weight 0."
        )
    sharded = tuple(jax.make_array_from_process_local_data(sharding, array) for array in local)
    return sharded[0] if len(sharded) == 1 else sharded
