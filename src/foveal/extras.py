"""What to tell a user whose install lacks an optional package."""

import json
import shlex
from urllib.parse import unquote, urlsplit


def needs_extra(what: str, extra: str) -> str:
    return f"{what} needs the extra `{extra}`: {install_command(extra)}"


def install_command(extra: str) -> str:
    """From where this copy came. By name alone, pip would look for a stranger's package."""
    from importlib import metadata

    try:
        origin = json.loads(metadata.distribution("foveal").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    if "url" not in origin:
        return f"in Foveal's source folder, pip install '.[{extra}]'"
    url = urlsplit(origin["url"])
    if repository := origin.get("vcs_info"):
        source = f"foveal[{extra}] @ {repository['vcs']}+{url.geturl()}@{repository['commit_id']}"
    elif url.scheme == "file":
        source = f"{unquote(url.path)}[{extra}]"
    else:
        source = f"foveal[{extra}] @ {url.geturl()}"
    editable = "-e " if origin.get("dir_info", {}).get("editable") else ""
    return f"pip install {editable}{shlex.quote(source)}"
