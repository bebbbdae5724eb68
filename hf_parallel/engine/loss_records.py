"""What a loss may keep on the model, and so must be taken back with it: counters, running means and queues."""

from collections.abc import Callable

from hf_parallel.parallelize.model import ParallelModel
from hf_parallel.utils.bookmark import Bookmark, bookmark


def with_models_records(model: ParallelModel, others: Bookmark) -> Bookmark:
    """Those of the modules that lie around its backbones and blocks."""
    structure = model.structure
    inside = {*model.backbones.inside, *(part for block in structure.blocks for part in block.modules())}
    around = [module for module in dict.fromkeys([model.module, *structure.names]) if module not in inside]

    def note() -> Callable[[], None]:
        rewinds = [others(), *(bookmark(vars(module), depth=1) for module in around)]
        buffers = [
            (module, name, x, x.detach().clone())
            for module in around
            for name, x in module.named_buffers(recurse=False)
        ]

        def rewind() -> None:
            for each in rewinds:
                each()
            for module, name, buffer, values in buffers:
                buffer.data.copy_(values)
                setattr(module, name, buffer)

        return rewind

    return note
