"""The attention of masked block diffusion, which training and sampling share."""

from dataclasses import dataclass

import torch
from torch import Tensor

from objectives_core import Pattern


@dataclass(frozen=True)
class Blocks:
    size: int
    shift_logits: bool

    def pattern(self, clean: Tensor, noisy: Tensor, places: Tensor) -> Pattern:
        """Predict `clean` at the ascending `places`, each from its noisy block and the clean past.

        Only the blocks that those predictions read are laid out: clean ones, then noisy ones.
        """
        every = torch.arange(len(clean))
        blocks = every // self.size
        clean_places = every[blocks < blocks[places[-1]]]
        noisy_places = every[torch.isin(blocks, blocks[places])]
        positions = torch.cat([clean_places, noisy_places])

        is_noisy = torch.arange(len(positions)) >= len(clean_places)
        query, key = blocks[positions, None], blocks[None, positions]
        same_copy = is_noisy[:, None] == is_noisy[None]
        sees = ((key == query) & same_copy) | ((key < query) & ~is_noisy[None])

        outputs = len(clean_places) + torch.searchsorted(noisy_places, places)
        if self.shift_logits:
            # A block's first token is predicted by the clean token before it.
            outputs = torch.where(places % self.size == 0, places - 1, outputs - 1)
        ids = torch.cat([clean[clean_places], noisy[noisy_places]])
        return Pattern(
            ids=ids, positions=positions, sees=sees, outputs=outputs, targets=clean[places]
        )
