"""Where the work runs: one device, rows sharded over many, or a batch split among them."""

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec, Sharding

from jaxgd.errors import InputError, InputTypeError
from jaxgd.inputs.arrays import Array, to_array
from jaxgd.runtime import forks

# Where results live: None for JAX's default device, else one device or a whole mesh.
OptionalSharding = Sharding | None

SMALL_BYTES = 2**17  # a CPU copies this much on a few calls faster than it can be placed once
ALIGNMENT = 64  # bytes


def sharding_of(arrays: Iterable[Any], device: Any = None) -> OptionalSharding:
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


def devices_of(sharding: OptionalSharding) -> list[Any]:
    if sharding is not None:
        return sorted(sharding.device_set, key=lambda device: device.id)
    default = jax.config.jax_default_device
    return [jax.local_devices()[0] if default is None else _named_device(default)]


def on_cpu(sharding: OptionalSharding) -> bool:
    return devices_of(sharding)[0].platform == "cpu"


def is_mesh(sharding: OptionalSharding) -> bool:
    return sharding is not None and sharding.num_devices > 1


def mesh_of(sharding: OptionalSharding) -> Any:
    return sharding.mesh if isinstance(sharding, NamedSharding) and is_mesh(sharding) else None


def splits_only_rows(sharding: OptionalSharding, arrays: Iterable[Any], rows: int) -> bool:
    """Whether each device holds an equal part of the rows, and all of everything else."""
    if (mesh := mesh_of(sharding)) is None:
        return True
    if len(mesh.axis_names) > 1 or rows % mesh.size:
        return False

    def is_by_rows(array: Array) -> bool:
        part = tuple(n // mesh.size if n == rows else n for n in array.shape)
        return array.sharding.shard_shape(array.shape) in (part, array.shape)

    return all(map(is_by_rows, filter(_is_concrete, arrays)))


def is_one_cpu(sharding: OptionalSharding) -> bool:
    return on_cpu(sharding) and not is_mesh(sharding)


def is_sharded(array: Any) -> bool:
    return _is_concrete(array) and array.sharding.num_devices > 1


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def describe(sharding: OptionalSharding) -> str:
    """Such as "cpu:0", "gpu:1" or "8 x gpu"."""
    first, *others = devices_of(sharding)
    return f"{len(others) + 1} x {first.platform}" if others else f"{first.platform}:{first.id}"


def place(tree: Any, sharding: OptionalSharding) -> Any:
    """Move arrays to their device once, ahead of all the calls that read them."""
    if forks.has_lost_threads:
        return tree
    small = SMALL_BYTES if sharding is None and on_cpu(sharding) else 0

    def move(array: Any) -> Any:
        if _is_concrete(array):
            stays = sharding is None or array.sharding.device_set == sharding.device_set
            return array if stays else jax.device_put(array, sharding)
        if not isinstance(array, np.ndarray) or array.nbytes <= small:
            return array
        return jax.device_put(_aligned_copy(array) if is_one_cpu(sharding) else array, sharding)

    return jax.tree.map(move, tree)


def copies_made(arrays: Iterable[Any], placed: Iterable[Any]) -> dict[int, np.ndarray]:
    """The copies that `place` made of NumPy arrays on one CPU, by the id of each original."""
    return {
        id(array): np.asarray(copy)
        for array, copy in zip(arrays, placed)
        if type(array) is np.ndarray and _is_concrete(copy) and is_one_cpu(copy.sharding)
        if copy.dtype == array.dtype
    }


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


def numpy_unless_on(sharding: OptionalSharding, array: Array) -> Array:
    """`array` as NumPy's, unless it is already on the one device that is `sharding`."""
    is_there = (
        _is_concrete(array) and [*array.devices()] == devices_of(sharding) and not is_mesh(sharding)
    )
    return array if is_there else np.asarray(array)


def with_automatic_axes(array: Array) -> Array:
    """The same shards on a mesh whose axes XLA manages, so that any cost can be traced on it."""
    own = array.sharding if _is_concrete(array) else None
    if not isinstance(own, NamedSharding) or AxisType.Explicit not in own.mesh.axis_types:
        return array
    automatic = NamedSharding(Mesh(own.mesh.devices, own.mesh.axis_names), own.spec)
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, automatic, shards)


def largest_across_processes(
    sharding: OptionalSharding, values: Sequence[float]
) -> Sequence[float]:
    """Lets processes that share a run take the same decision from their own clocks and keys."""
    if sharding is None or sharding.is_fully_addressable:
        return values
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(np.array(values, float)).max(axis=0).tolist()


def batch_sharding(sharding: OptionalSharding) -> OptionalSharding:
    """Where a batch of independent jobs runs: on all devices, unless the data has a sharding."""
    devices = jax.local_devices()
    if sharding is not None or len(devices) == 1 or jax.config.jax_default_device is not None:
        return sharding
    return NamedSharding(Mesh(np.array(devices), ("batch",)), PartitionSpec())


def batch_parts(sharding: OptionalSharding) -> int:
    """Into how many equal parts `split_batch` cuts a batch."""
    is_batch = isinstance(sharding, NamedSharding) and sharding.mesh.axis_names == ("batch",)
    return len(devices_of(sharding)) if is_batch else 1


def split_batch(
    function: Callable[[Any, Any], Any], sharding: OptionalSharding
) -> Callable[[Any, Any], Any]:
    """`function(shared, batch)` with each device taking its part of the batch's leading axis."""
    if batch_parts(sharding) == 1:
        return function
    assert isinstance(sharding, NamedSharding)
    whole, part = PartitionSpec(), PartitionSpec("batch")
    return jax.shard_map(
        function, mesh=sharding.mesh, in_specs=(whole, part), out_specs=part, check_vma=False
    )


def shard_rows(*arrays: Any, devices: Sequence[Any] | None = None) -> Any:
    """Spread this process's rows over its devices, as its part of arrays that span all processes.

    Call it in every process, each with its own rows, and pass the results to `minimize`, `fit` or
    `regress`. Every device must get the same number of rows. Several arrays give a tuple.
    """
    mesh = Mesh(np.array(jax.devices() if devices is None else devices), ("rows",))
    by_rows = NamedSharding(mesh, PartitionSpec("rows"))
    local = [np.asarray(to_array(array, f"array {i}")) for i, array in enumerate(arrays)]
    lengths = sorted({len(array) if array.ndim else 0 for array in local}) or [0]
    count = len(by_rows.addressable_devices)
    # Every process learns of a fault in any, so that none is left waiting.
    most, least, uneven = largest_across_processes(
        by_rows, [lengths[-1] / count, -lengths[0] / count, lengths[0] % count]
    )
    if most != -least or uneven or not most:
        raise InputError(
            f"Every device needs the same number of rows of every array. This process has "
            f"{' and '.join(map(str, lengths))} rows for {count} devices; over all processes there "
            f"are {-least:g} to {most:g} a device. Drop the odd rows, or pad with rows of weight 0."
        )
    sharded = tuple(jax.make_array_from_process_local_data(by_rows, array) for array in local)
    return sharded[0] if len(sharded) == 1 else sharded
