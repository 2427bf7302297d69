"""Running code on torch's meta device, which has shapes and no values. It stands in for a GPU."""

import torch
import torch.fx.experimental._config
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_MAY_MIX = ("to", "copy_", "__getitem__", "__setitem__", "_has_compatible_shallow_copy_type")
torch.fx.experimental._config.meta_nonzero_assume_all_nonzero = True


class ShapesOnly(TorchFunctionMode):
    """Mixing devices raises, as on a GPU. Reading a value, which would wait for a GPU, gives 0 or True."""

    def __init__(self):
        super().__init__()
        self.reads = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        tensors = [each for each in tree_leaves([args, kwargs]) if isinstance(each, torch.Tensor)]
        if not any(each.is_meta for each in tensors):
            return function(*args, **kwargs)
        if name in ("__bool__", "__int__", "__float__", "item", "tolist", "cpu") or (
            name == "to" and "cpu" in args[1:]
        ):
            self.reads += 1
            return function(torch.full_like(args[0], name == "__bool__", device="cpu"), *args[1:], **kwargs)
        if name not in _MAY_MIX and any(each.is_cpu and each.ndim for each in tensors):
            raise RuntimeError(f"{name} got tensors on two devices")
        return function(*args, **kwargs)
