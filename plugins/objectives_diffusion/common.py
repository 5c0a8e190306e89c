"""What both kinds of block diffusion share."""

from typing import Self

from pydantic import model_validator

from objectives_core import Demonstrations, Model, Objective


class Denoising(Objective):
    schema = Demonstrations

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        levels = dict(self)
        if levels["min_noise"] > levels["max_noise"]:
            raise ValueError("min_noise cannot be above max_noise")
        return self


def closing_stop(reply: list[int], policy: Model) -> list[int]:
    """The stop token to fill a block with; none if the reply was cut before its own."""
    # A chat template may put a line break after it.
    return [token for token in reply[-2:] if token in policy.stop_ids][-1:]
