"""Settings of a host, which its environment variables give."""

import math
import os

from mindone_opensora.base.errors import UserError


def positive_number(variable: str, default: float) -> float:
    try:
        number = float(os.environ.get(variable) or default)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise UserError(f"{variable} is not a number above 0.", f"Unset it for the default of {default:g}.")
    return number
