"""For ranks under real launchers: collecting torch's objects is a third of their short lives."""

import atexit
import gc

gc.set_threshold(500_000)
atexit.register(gc.freeze)
