"""With this folder and the repository on PYTHONPATH, every new interpreter has the simulator."""

from tests import simulator

simulator.install()
