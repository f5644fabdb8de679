"""Which Foveal this is. The build writes `_version.py`, from pyproject.toml and git."""

from foveal._version import BUILD as BUILD

# A build is `1.2.3+g4dd1559ab`, then a date if files were changed. Without git it has no commit.
__version__, _, _local = BUILD.partition("+g")
COMMIT = _local.partition(".")[0] or None
