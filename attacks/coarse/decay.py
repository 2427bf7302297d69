"""Intermediate-level perturbation decay (Li et al., NeurIPS 2023), at a block that is found by itself."""

from contextlib import ExitStack, suppress

import torch
from torch import Tensor, nn

import harness

_DEPTH = 0.4  # in a ResNet-50, the end of the second stage
_CONTAINERS = nn.Sequential | nn.ModuleList


class Decay(ExitStack):
    """While it is entered, only `share` of what a change does to one middle block's features passes on.

    The later layers then stay undecided, so their gradient asks for larger changes of those features.
    Other models share such features more than they share the decision. A model without blocks is left alone.
    """

    def __init__(self, surrogate: harness.Surrogate, share: float, images: Tensor) -> None:
        super().__init__()
        self._share, self._clean = share, dict[nn.Module, Tensor]()
        models = [each for each in surrogate.models if share < 1 and not each.one_at_a_time]
        found = {model: blocks_of(model, images[:1]) for model in models}
        self._sites = {model: blocks[int(_DEPTH * len(blocks))] for model, blocks in found.items() if blocks}
        for block in self._sites.values():
            self.enter_context(block.register_forward_hook(self._decayed))

    @torch.no_grad()
    def around(self, clean: Tensor) -> None:
        """Measure changes from these images' features. The layers after the block are not run."""

        def keep(block: nn.Module, inputs: object, features: Tensor) -> None:
            self._clean[block] = features
            raise _Reached

        for model, block in self._sites.items():
            with block.register_forward_hook(keep), suppress(_Reached):
                model(clean)

    def _decayed(self, block: nn.Module, inputs: object, features: Tensor) -> Tensor:
        # A face's partner has no graph, and a defense may have made several draws of each image.
        if features.requires_grad and features.shape == self._clean[block].shape:
            return self._clean[block].lerp(features, self._share)
        return features


@torch.no_grad()
def blocks_of(model: harness.Model, image: Tensor) -> list[nn.Module]:
    """The units that it stacks, such as residual blocks or transformer layers, in the order that they run."""
    stacked = (
        each for parent in model.modules() if isinstance(parent, _CONTAINERS) for each in parent.children()
    )
    ran: list[nn.Module] = []

    def note(block: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            ran.append(block)

    with ExitStack() as hooks:
        for block in stacked:
            if any(block.children()) and not isinstance(block, _CONTAINERS | torch.jit.ScriptModule):
                hooks.enter_context(block.register_forward_hook(note))
        model(image)
    return ran if len(ran) > 2 else []


class _Reached(Exception):
    pass
