"""What a model must be like for its experts to be dealt out."""

from collections.abc import Sequence

from hf_parallel.distributed.parallel_dims import ParallelDims
from hf_parallel.expert_parallel.local_experts import check_forward
from hf_parallel.modeling.experts import MoeLayer
from hf_parallel.modeling.structure import ModelStructure


def check_experts(structure: ModelStructure, layers: Sequence[MoeLayer], dims: ParallelDims) -> None:
    name = type(structure.model).__name__
    if not layers:
        raise ValueError(f"{name} has no experts on Transformers' experts interface, so only ep_size=1 works for it.")
    if dims.ep > (fewest := min(layer.count for layer in layers)):
        sizes = ", ".join(str(size) for size in dims.ep_sizes() if size <= fewest)
        raise ValueError(f"ep_size={dims.ep} is more than the {fewest} experts of {name}. These sizes work: {sizes}.")
    for layer in layers:
        check_forward(layer.experts, layer.experts.forward)
        if getattr(structure.model, "use_kernels", False) and hasattr(layer.owner, "kernel_layer_name"):
            raise ValueError(
                f"A Hub kernel computes all of {structure.names[layer.owner]}, and would miss the other ranks' experts "
                "under ep_size. Remove use_kernels; experts_implementation can choose a kernel for the experts alone."
            )
        for slot, stack in layer.experts.named_parameters(recurse=False):
            if stack.shape[:1] != (layer.count,):
                raise ValueError(
                    f"{structure.names[layer.experts]}.{slot} is not a stack with one entry for each expert, so "
                    "ep_size cannot deal it out. Use dp_shard_size."
                )
