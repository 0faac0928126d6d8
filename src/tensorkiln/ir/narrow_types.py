"""Types that NumPy lacks. Importing `ml_dtypes` can take most of a second, so a cached model does without this."""

import ml_dtypes
import numpy as np

from tensorkiln.ir.types import DType

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
