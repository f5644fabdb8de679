import sys

from foveal.utils import system

sys.modules[__name__] = system
