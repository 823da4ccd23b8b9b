"""Tells whether this process is a tensor-parallel rank other than the first.

Such ranks run the same steps on the same tokens, so only the first one counts. They are found by
their device mesh: parallelism that is written by hand looks like replicas.
"""

from typing import Any

from torch import nn

_TENSOR_PARALLEL = ("tp", "tensor", "tensor_parallel", "model", "mp")


def is_follower(model: nn.Module) -> bool:
    parts = list(model.modules())
    meshes = {id(mesh): mesh for part in parts for mesh in _meshes(part)}
    # FSDP shards weights too, but each of its ranks has tokens of its own.
    is_data_parallel = any(hasattr(part, "_get_fsdp_state") for part in parts)
    for mesh in meshes.values():
        names = mesh.mesh_dim_names or ["tp" if mesh.ndim == 1 and not is_data_parallel else ""]
        for name, place in zip(names, mesh.get_coordinate() or (), strict=False):
            if place and name.lower() in _TENSOR_PARALLEL:
                return True
    return False


def _meshes(module: nn.Module) -> list[Any]:
    held = [getattr(each, "device_mesh", None) for each in module._parameters.values()]
    held.append(vars(module).get("_device_mesh"))  # where transformers keeps it
    return [each for each in held if hasattr(each, "get_coordinate")]
