from typing import TYPE_CHECKING

import nstar

if TYPE_CHECKING:
    from torch import Tensor


@nstar.loss("mse")
def mse(predicted: "Tensor", y: "Tensor") -> "Tensor":
    """Half the squared error."""
    return 0.5 * (predicted - y) ** 2
