"""The paths that Python, TensorFlow and a C compiler must read in order to work.

A process that runs a user's model may read only these and the model's own files.
"""

from __future__ import annotations

import glob
import os
import sys

_UNDER_A_PREFIX = ("bin", "include", "lib", "lib64", "libexec", "share", "pyvenv.cfg")
_OF_CODE = (".py", ".so", "__pycache__", ".dist-info", ".egg-info")
_FILES_OF_PACKAGES = ("*/__init__.py", "*/*/__init__.py", "*.libs/*", "*.dist-info/METADATA")
_OF_THE_SYSTEM = ("/proc", "/sys", "/dev/random", "/etc/ld.so.cache", "/etc/localtime", "/etc/os-release")


def _linked(place: str) -> list[str]:
    """The places that a site-packages folder links to. Some installers link each package, and some each file."""
    links = [entry.path for entry in os.scandir(place) if entry.is_symlink()]
    if not os.path.islink(os.path.join(place, "tensorflow", "__init__.py")):
        return links
    files = (glob.glob(os.path.join(glob.escape(place), pattern)) for pattern in _FILES_OF_PACKAGES)
    return [*links, *{os.path.dirname(os.path.realpath(file)) for some in files for file in some}]


def _code_in(place: str) -> list[str]:
    """The code in a folder on the search path. The folder may be a user's project, whose other files stay closed."""
    if not os.path.isdir(place):
        return [place]
    if place.endswith("-packages") or os.path.isdir(os.path.join(place, "tensorflow")):
        return [place, *_linked(place)]
    entries = glob.glob(os.path.join(glob.escape(place), "*"))
    return [one for one in entries if one.endswith(_OF_CODE) or os.path.isfile(os.path.join(one, "__init__.py"))]


def readable() -> list[str]:
    """The paths to allow. No prefix is allowed whole, because a project often lies under one, such as /usr/src."""
    prefixes = ["/", "/usr", "/usr/local", sys.prefix, sys.base_prefix]
    found = [os.path.join(prefix, name) for prefix in prefixes for name in _UNDER_A_PREFIX]
    found += [one for place in listable() for one in _code_in(place)]
    # An editable install may be on no search path, but what the server has imported of it says where it is.
    packages = [vars(one).get("__path__") for name, one in list(sys.modules.items()) if one and "." not in name]
    found += [place for places in packages if isinstance(places, list) for place in places]
    libraries = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    found += [one for place in libraries for one in glob.glob(os.path.join(glob.escape(place), "*.so*"))]
    return [place for place in [*found, *_OF_THE_SYSTEM] if os.path.isabs(place)]


def listable() -> list[str]:
    """The folders in which Python looks for modules."""
    return [place for place in sys.path if os.path.isabs(place)]
