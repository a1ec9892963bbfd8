"""Whether torch's profiler runs, as `PROFILER[IS_ON]`. A call would add 3% to a barrier."""

import torch

PROFILER = vars(torch.autograd.profiler)
IS_ON = "_is_profiler_enabled"
