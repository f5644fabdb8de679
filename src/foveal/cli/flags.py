from foveal.flags import *  # noqa: F403
