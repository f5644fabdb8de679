"""The command that a missing extra gives. `.ci/installs` pastes it into real environments."""

import json
import shlex
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import pytest

from foveal.utils.extras import install_command

PIP = [sys.executable, "-m", "pip", "install"]
METADATA = """Name: foveal
Requires-Dist: numpy>=2.0
Requires-Dist: av<99,>=15; extra == "media"
Requires-Dist: pillow-heif>=1; sys_platform == "linux" and extra == "media"
Requires-Dist: torch>=2.5; extra == "torch"
"""
PACKAGES = ["av<99,>=15", 'pillow-heif>=1; sys_platform == "linux"']
GIT = {"vcs_info": {"vcs": "git", "commit_id": "c0ffee", "requested_revision": "main"}}


@pytest.fixture
def command(tmp_path, monkeypatch):
    """From where a copy was installed to the words of its command, as a shell reads them."""

    def words(origin, installer="pip"):
        (tmp_path / "METADATA").write_text(METADATA)
        (tmp_path / "INSTALLER").write_text(f"{installer}\n")
        if origin:
            (tmp_path / "direct_url.json").write_text(json.dumps(origin))
        monkeypatch.setattr(metadata, "distribution", lambda _: metadata.Distribution.at(tmp_path))
        return shlex.split(install_command("media"))

    return words


@pytest.mark.parametrize(
    ("name", "details", "flags"),
    [
        ("Al's source", {"dir_info": {}}, []),
        ("foveal", {"dir_info": {"editable": True}}, ["-e"]),
        ("foveal-0.1.0-cp311-cp311-linux_x86_64.whl", {"archive_info": {}}, []),
        ("foveal-0.1.0.tar.gz", {"archive_info": {}}, []),
    ],
)
def test_a_local_source_is_named_while_it_is_there(command, tmp_path, name, details, flags):
    path = tmp_path / name
    origin = {"url": path.as_uri(), **details}
    assert command(origin) == [*PIP, *PACKAGES]
    path.touch()
    assert command(origin) == [*PIP, *flags, f"{path}[media]"]


@pytest.mark.parametrize(
    ("origin", "url"),
    [
        ({"url": "https://example.org/f.git", **GIT}, "git+https://example.org/f.git@c0ffee"),
        ({"url": "file:///", **GIT}, "git+file://localhost/@c0ffee"),
        (
            {"url": "ssh://git@example.org/all", "subdirectory": "f", **GIT},
            "git+ssh://git@example.org/all@c0ffee#subdirectory=f",
        ),
        ({"url": "https://example.org/f.whl", "archive_info": {}}, "https://example.org/f.whl"),
    ],
)
def test_a_url_gives_the_same_copy_again(command, origin, url):
    assert command(origin) == [*PIP, f"foveal[media] @ {url}"]


def test_with_no_known_source_the_packages_are_named(command):
    assert command(None) == [*PIP, *PACKAGES]


def test_uv_installs_into_what_it_made(command):
    assert command(None, "uv") == ["uv", "pip", "install", "--python", sys.executable, *PACKAGES]


def test_a_copy_that_was_never_installed_names_its_folder(monkeypatch):
    def missing(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "distribution", missing)
    *pip, source = shlex.split(install_command("media"))
    project = Path(source.removesuffix("[media]")) / "pyproject.toml"
    assert pip == PIP and tomllib.loads(project.read_text())["project"]["name"] == "foveal"
